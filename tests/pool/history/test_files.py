"""History files, as sites keep them, give the same result."""

import bz2
import gzip
import json
import lzma
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import classad2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from condor_gpu_monitor.common.attributes.reading import read
from condor_gpu_monitor.pool.ads import classads
from condor_gpu_monitor.pool.ads.classads import AdParser, from_classad
from condor_gpu_monitor.pool.history import files as history_files
from condor_gpu_monitor.pool.history.formats import JobAdParser
from condor_gpu_monitor.pool.history.job_ad import SOURCE_ATTRIBUTES, JobAd
from tests.pool.reports.ads import as_json, job, long, native, restarted, stock


def xml_of(value):
    if isinstance(value, dict):
        return (
            "<c>" + "".join(f'<a n="{name}">{xml_of(item)}</a>\n' for name, item in value.items()) + "</c>\n"
        )
    if isinstance(value, list):
        return f"<l>{''.join(map(xml_of, value))}</l>"
    if value is None or isinstance(value, bool):
        return {None: "<un/>", True: '<b v="t"/>', False: '<b v="f"/>'}[value]
    return "<{0}>{1}</{0}>".format({int: "i", float: "r", str: "s"}[type(value)], value)


def as_xml(ads):
    head = '<?xml version="1.0"?>\n<!DOCTYPE classads SYSTEM "classads.dtd">\n'
    return f"{head}<classads>\n{''.join(map(xml_of, ads[::-1]))}</classads>\n"


HISTORY, EPOCHS = restarted(job(4, at=1, gpus=[1.0]), job(4, at=3, gpus=[0.0]))
ADS = [
    job(1, hours=2, gpus=[1.0, 0.5], Args="*.dat *** x"),
    job(2, gpus=[], at=2),
    stock(3, 0.25, owner="usér2", hours=4),
    *EPOCHS,
    HISTORY,
]
EXPECTED = {"user1": (6, 4, 2, 0), "usér2": (4, 1, 3, 0)}
TRANSFER = "ClusterId = 9\nRequestGpus = 1\nRemoteWallClockTime = 5.0\n*** INPUT ClusterId=9 ProcId=0\n"
FORMS = {
    "native": native(ADS),
    "long": long(ADS),
    "json": as_json(ADS),
    "jsonl": "".join(json.dumps(ad) + "\n" for ad in ADS),
    "xml": as_xml(ADS),
    "two xml files joined": as_xml(ADS[:3]) + as_xml(ADS[3:]),
    "compact json": json.dumps(ADS),
    "two json files joined": as_json(ADS[:3]) + as_json(ADS[3:]),
    "other epoch ads": TRANSFER + native(ADS) + TRANSFER,
    "a condor_q heading": "\n-- Schedd: ap1 : <127.0.0.1:9618>\n" + long(ADS),
    "names in capitals": re.sub(r"(?m)^\w+", lambda name: name[0].upper(), native(ADS)),
    "no spaces": re.sub(r"(?m)^(\w+) = ", r"\1=", native(ADS)),
    "one line without spaces": native(ADS).replace("Owner = ", "Owner="),
    "one line indented": native(ADS).replace("\nOwner = ", "\n \tOwner\t=  "),
    "json with values in quotes": json.dumps(
        [{name: it if type(it) is dict else str(it) for name, it in ad.items()} for ad in ADS]
    ),
    "json with dates in milliseconds": re.sub(r'((?:Date|Status)": \d{10})', r"\g<1>000", json.dumps(ADS)),
    "an expression": re.sub(
        r"GpusProvisioned = (\d)", r"GpusProvisioned = \1 * RequestCpus / 2", native(ADS)
    ),
    "an expression in json": re.sub(
        r'(Provisioned": )(\d)', r'\1"\\/Expr(\2 * RequestCpus / 2)\\/"', as_json(ADS)
    ),
}
SAVINGS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "trimmed": lambda text: text.strip().encode(),
    "trailing spaces": lambda text: text.replace("\n", " \n").encode(),
}


@pytest.mark.parametrize(
    "form, saving",
    [
        (form, saving)
        for form in FORMS
        for saving in SAVINGS
        if form in ("native", "long", "json", "xml") or saving == "plain"
    ],
)
def test_every_form_gives_the_same_result(command, monkeypatch, form, saving):
    monkeypatch.setattr(history_files, "BLOCK_BYTES", 997)
    result = command.report("usage", SAVINGS[saving](FORMS[form]), "--json")
    assert result.by("Owner") == EXPECTED
    assert "warning" not in result.err


def test_rotated_and_overlapping_files(command):
    files = [
        command.file(gzip.compress(native(ADS[:3]).encode()), "history.20260301T040000.gz"),
        command.file(ADS[2:], "history"),
        command.file(as_json(ADS), "saved.json"),
        command.file("", "empty"),
    ]
    assert command("report", "usage", "--json", "--history-file", *files).by("Owner") == EXPECTED


@pytest.mark.parametrize("form", [native, long, as_json, as_xml])
@pytest.mark.parametrize("lost", [90, 300, 500])
def test_a_truncated_last_record_is_left_out_with_a_warning(command, form, lost):
    cut = job(9, "user3", at=4)
    result = command.report("usage", form([*ADS, cut] if form is native else [cut, *ADS])[:-lost], "--json")
    assert result.by("Owner") == EXPECTED
    assert "truncated" in result.err and "PARTIAL" in result.err


def test_a_truncated_archive_gives_what_it_holds(command):
    archive = gzip.compress(native([*ADS, job(9, "user3", Padding=os.urandom(2000).hex())]).encode())
    result = command.report("usage", archive[:-1000], "--json")
    assert result.by("Owner") == EXPECTED and "truncated" in result.err


def test_a_record_cut_by_a_crash_lends_nothing_to_the_next(command):
    cut = native([job(8, "user3")]).partition("***")[0]
    result = command.report("usage", cut + native([job(9, "user4", gpus=[]), *ADS]), "--json")
    assert result.by("Owner") == EXPECTED and "truncated" in result.err


def test_a_damaged_detail_is_not_taken_for_a_stock_ad(command):
    result = command.report("usage", native([job(1)]).replace("Devices = {", "Devices = {{"), "--json")
    assert result.by("Owner") == {"user1": (1, 0, 0, 1)} and "1 damaged value" in result.err


def test_files_of_one_ad_each(command):
    files = [
        command.file(native([ad]).partition("*** Offset")[0], f"history.{ad['ClusterId']}.0")
        for ad in ADS[:3]
    ]
    result = command("report", "usage", "--json", "--history-file", *files)
    assert (
        result.by("Owner", "GPUHoursAllocated") == {"user1": (4,), "usér2": (4,)}
        and "warning" not in result.err
    )


@pytest.mark.parametrize(
    "content, cause",
    [
        (" ID OWNER SUBMITTED\n 1.0 user1 3/1 00:00\n", "is not a history file"),
        ('<?xml version="1.0"?>\n<html>', "is not a history file"),
        ("[\nOwner = 1;\n]", "is not a history file"),
        (bytes(range(256)) * 9, "is not a history file"),
        ("[tool]\nname = 1\n", "is not a history file"),
        ('[{"Owner": "user1", "GPUHoursUsed": 1}]', "has no job ads"),
        ('MyType = "Machine"\nGlobalJobId = "ap1#1.0#1"\nAssignedGPUs = "GPU-1"\n\n', "has no job ads"),
        ('001 (002.000.000) Job executing\n\tAssignedGPUs = "GPU-1"\n\tGPUs = 1\n...\n', "has no job ads"),
        ("name = 1\n\n", "has no job ads"),
        ('{"Owner": oops}\n{"Owner": "user1"}\n', "has no job ads"),
        ('Owner = "user1"\nArgs = "' + "x" * 17_000_000, "over 16 MiB"),
    ],
    ids=range(11),
)
def test_other_files_are_refused_even_beside_a_good_one(command, content, cause):
    result = command("report", "usage", "--history-file", command.file(ADS), command.file(content, "other"))
    assert (result.code, result.out) == (1, "") and cause in result.err and "other " in result.err


@pytest.mark.parametrize("form", [long, as_json, as_xml])
def test_a_record_that_is_no_job_s_is_counted(command, form):
    result = command.report("usage", form([*ADS, {"MyType": "Machine", "Name": "slot1"}]), "--json")
    assert result.by("Owner") == EXPECTED and "1 ad(s) are set aside (damaged)" in result.err


def test_an_empty_file_is_named(command):
    assert "none is empty" in command("report", "usage", "--history-file", command.file("", "none")).err


def test_a_search_reply_with_fewer_hits_than_its_total_is_partial(command):
    def report(total, **fields):
        reply = {"hits": {"total": total, "hits": [{"_source": ad} for ad in ADS]}, **fields}
        result = command.report("usage", json.dumps(reply, indent=2), "--json")
        assert result.by("Owner") == EXPECTED
        return result.err

    assert "warning" not in report({"value": 6, "relation": "eq"})
    assert "only 6 of at least 7" in report(7) and "PARTIAL" in report({"value": 6, "relation": "gte"})
    assert "PARTIAL" in report(6, timed_out=True) and "PARTIAL" in report(6, _shards={"failed": 1})


def test_a_constraint_that_names_what_no_ad_has_gets_a_warning(command):
    def warnings(constraint):
        return re.findall(
            r"has the attribute (\w+)", command.report("usage", ADS, "-constraint", constraint).err
        )

    assert warnings("Owner == user1") == ["user1"]
    assert warnings('MY.owner == "a b" || size(Args) > 1e3 && GPUsDetailUsage.Final is true') == []


def test_a_missing_file_and_a_folder(command):
    assert "cannot read absent" in command("report", "usage", "--history-file", "absent").err
    assert "is a folder" in command("report", "usage", "--history-file", ".").err


@pytest.mark.parametrize("form", [native, long, as_json])
def test_large_files_read_in_chunks_give_the_same(command, monkeypatch, form):
    ads = [*ADS, *(job(cluster, "user3", at=4 + cluster / 60) for cluster in range(5, 305))]
    monkeypatch.setattr(history_files, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    files = command.file(form(ads)), command.file(gzip.compress(native(ads[100:]).encode()), "copy.gz")
    result = command("report", "usage", "--json", "--history-file", *files)
    assert result.by("Owner") == {**EXPECTED, "user3": (300, 150, 150, 0)} and "warning" not in result.err
    runs = command("report", "runs", "--json", "--history-file", *files).json
    assert sorted(run["GPUs"] for run in runs) == [1] * 303 + [2]
    refused = command("report", "usage", "--history-file", *files, command.file("nonsense", "other"))
    assert refused.code == 1 and "other is not a history file" in refused.err


@pytest.mark.node
def test_a_pipe_is_read_and_a_terminal_gets_a_progress_bar(command):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "condor_gpu_monitor", "report", "usage", "--json", "--history-file", "-"]
    done = subprocess.run(
        words, input=native(ADS).encode(), stdout=subprocess.PIPE, stderr=theirs, timeout=60
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert b"Reading" in shown
    assert {row["Owner"] for row in json.loads(done.stdout)} == set(EXPECTED)


FRAGMENTS = ["a", "é", " = ", "; ", "[ ", " ]", "{ ", " }", '"', "\\a", ",", ":undefined", "*"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
LITERALS = (
    st.none()
    | st.booleans()
    | st.integers(-(10**9), 10**9)
    | st.integers(0, 9999).map(lambda n: n / 8)
    | TEXTS
)
NESTED = st.dictionaries(st.sampled_from(["Id", "Share"]), LITERALS)
VALUES = LITERALS | st.fixed_dictionaries({"Start": LITERALS, "Devices": st.lists(NESTED, max_size=2)})


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from(["Owner", "owner2", "GPUsDetailUsage", "Unwanted"]), VALUES, min_size=1)
)
def test_the_parser_agrees_with_classad2(fields):
    ad, wanted = classad2.ClassAd(fields), ["Owner", "Owner2", "GPUsDetailUsage"]
    assert AdParser(wanted).from_text(f"\n{ad.printOld()}\n") == from_classad(ad, wanted)


FIRST_LINES = ['Owner = "a"', "Own = 1", "Other = 2", "ClusterId = 3", "Clusters = 4", 'Cmd = "x"']
OTHER_LINES = [
    ('Owner = "b"', {"owner": "b"}),
    ('OWNER="b"', {"owner": "b"}),
    (' Owner = "b"', {"owner": "b"}),
    ("Owner = undefined", {}),
    ('Owner = strcat("b", 1)', {"owner": "b1"}),
    ('Owners = "b"', {}),
    ('Others = "Owner = 5"', {}),
    ("", {}),
]


@pytest.mark.parametrize("line, expected", OTHER_LINES)
def test_an_ad_that_differs_from_the_usual_layout_in_one_line(monkeypatch, line, expected):
    monkeypatch.setattr(classads, "MISSES_PER_LAYOUT", 1)
    for place in range(len(FIRST_LINES)):
        usual = ["Ox = 0", *FIRST_LINES[1:]] if place else FIRST_LINES
        parser = AdParser(["Owner", "ClusterId"])
        before = parser.from_text("\n" + "\n".join(usual))
        assert before == parser.from_text("\n" + "\n".join(usual)) and before["clusterid"] == 3
        ad = parser.from_text("\n" + "\n".join([*usual[:place], line, *usual[place + 1 :]]))
        assert ad == {**expected, **({} if usual[place] == "ClusterId = 3" else {"clusterid": 3})}


ODD_VALUES = "undefined", "error", "true", "-1", "0.25", "1 + 1", '"Machine"', '"a; b = c"', "{ 1,2 }"
ODD_LINES = [
    *(f"{name} = {value}" for name in ("GPUsCoverageUsage", "RequestGPUs", "MyType") for value in ODD_VALUES),
    *(f"GPUsDetailUsage = [ Start = {value}; Devices = {{ [ Id = {value} ] }} ]" for value in ODD_VALUES),
    "GPUsCoverageUsage = null",
]


@pytest.mark.parametrize("line", ODD_LINES)
def test_a_known_layout_gives_the_job_that_classad2_reads(monkeypatch, line):
    monkeypatch.setattr(classads, "MISSES_PER_LAYOUT", 1)
    usual = "\n" + native([job(1, MyType="Job")]).rpartition("\n***")[0]
    odd = re.sub(rf"(?m)^{line.split()[0]} = .*", lambda _: line, usual)
    assert odd != usual
    parser = JobAdParser(SOURCE_ATTRIBUTES, ())
    for record in usual, usual, odd, odd, usual:
        found = parser.job_from_text(record)
        expected = read(
            from_classad(classad2.parseOne(record, classad2.ParserType.Old), parser.wanted), JobAd
        )
        assert (found if isinstance(found, JobAd) else read(found, JobAd)) == expected
    assert isinstance(found, JobAd)


def test_a_nested_name_in_quotes_cannot_change_the_owner():
    record = """\nClusterId = 1\nOwner = "a"\nGPUsDetailUsage = [ 'x":1},"owner":"b","y":{"z' = 1 ]"""
    assert AdParser(SOURCE_ATTRIBUTES).from_text(record)["owner"] == "a"


def test_half_a_surrogate_pair_in_json_is_an_unknown_character(command):
    file = command.file(json.dumps([job(1, "user\udce9"), job(2, "user\U0001f600")]))
    owners = command("report", "usage", "--json", "--history-file", file).by("Owner", "Runs")
    assert owners == {"user\ufffd": (1,), "user\U0001f600": (1,)}


def test_a_name_that_is_not_utf_8_spoils_only_its_own_value():
    ad = classad2.ClassAd(r"['a\377' = 1; Owner = 2; Nested = ['b\377' = 3]]")
    assert from_classad(ad, ["Owner", "Nested", "Absent"]) == {"owner": 2}
