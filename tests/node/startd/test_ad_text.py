"""Our ad text, read by HTCondor's own parser, and our parsers of its tools' text."""

import json

import classad2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_gpu_monitor.admin.diagnose.job import explain
from condor_gpu_monitor.common.attributes.text import lines
from condor_gpu_monitor.common.model import SlotJob
from condor_gpu_monitor.common.reasons import MONITOR_REASONS
from condor_gpu_monitor.common.settings import KNOBS, Settings, parse_settings
from condor_gpu_monitor.node.startd.config import parse_dump
from condor_gpu_monitor.node.startd.cron import run_constraint
from condor_gpu_monitor.node.startd.slots import parse_ads, parse_slots
from condor_gpu_monitor.node.startd.tools import ToolError
from tests.support.cache import CHECKOUT

any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from('"\\\n\r-;]=$\0'))
any_json = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["Start", "Devices", "Reason"]), inner)
    ),
    max_leaves=5,
)


def parsed(attributes):
    return classad2.parseOne(lines(attributes), classad2.ParserType.Old)


@given(any_text)
def test_users_text_stays_one_string_on_one_line(text):
    attributes = {"Nested": {"Name": text, "After": 1}, "Last": 2}
    assert len(lines(attributes).encode().split(b"\n")) == 3
    ad = parsed(attributes)
    assert sorted(ad) == ["Last", "Nested"] and sorted(ad["Nested"]) == ["After", "Name"]
    assert len(ad["Nested"]["Name"]) == len(text[:300])


def test_values_keep_their_type():
    values = {"A": 1e-05, "B": 8192, "C": True, "D": "Tesla T4 é", "E": [1, 2], "F": None, "G": float("nan")}
    ad = parsed(values)
    assert [ad.eval(name) for name in values] == [*list(values.values())[:5], *[classad2.Value.Undefined] * 2]


@pytest.mark.parametrize("global_id", ["ap#1.0#5", 'a"p\\#1.0#5'])
def test_a_runs_ad_matches_only_that_run(global_id):
    ad = classad2.ClassAd(
        {"Requirements": classad2.ExprTree(run_constraint(SlotJob(global_id, "1.0", "u", "s"), 100))}
    )
    slots = {
        (global_id, "1.0", 100, "s@node"): True,
        (global_id, "1.0", 100, "node"): True,
        (global_id, "1.0", 100, "other@node"): False,
        (global_id, "1.0", 101, "s@node"): False,
        ("ap#2.0#5", "2.0", 100, "s@node"): False,
    }
    for values, expected in slots.items():
        slot = classad2.ClassAd(dict(zip(("GlobalJobId", "JobId", "JobStart", "Name"), values)))
        assert (slot.matches(ad) or ad.matches(slot)) == expected, values


SLOT_NAMES = [
    "Name",
    "AssignedGPUs",
    "GlobalJobId",
    "JobPid",
    "RemoteUser",
    "JobStart",
    "CondorVersion",
    "SlotType",
    "GPUs_CUDA0",
]


@given(st.lists(st.dictionaries(st.sampled_from(SLOT_NAMES), any_json), max_size=3) | any_json)
def test_any_answer_from_the_startd_is_slots_or_a_named_error(answer):
    try:
        slots = parse_slots(parse_ads(json.dumps(answer)), ["CUDA0"])
    except ToolError as error:
        assert "no list of ads" in str(error)
    else:
        assert all(slot.job_pid is None or slot.job_pid > 0 for slot in slots.slots)


JOB_NAMES = [
    "gpusdetailusage",
    "gpusaverageusage",
    "gpusmemoryusage",
    "gpusreasonusage",
    "jobcurrentstartdate",
    "requestgpus",
]


@given(st.dictionaries(st.sampled_from(JOB_NAMES), any_json))
def test_any_edited_job_ad_gets_an_explanation(ad):
    assert list(explain("1.0", ad))


def test_diagnose_explains_each_documented_reason():
    table = (CHECKOUT / "docs/attributes.md").read_text().split("## Reasons")[1].split("\n## ")[0]
    codes = {
        code
        for row in table.splitlines()
        if row.startswith("| `")
        for code in row.split("|")[1].split("`")[1::2]
    }
    assert codes == MONITOR_REASONS.keys()


def test_a_daemons_prefix_wins_in_any_order():
    text = "# a comment = no\nSTARTD.Log = /startd\nLOG = /plain\nB.LOG = /second\nEMPTY =\n"
    assert parse_dump(text, ("STARTD",))["LOG"] == "/startd"
    assert parse_dump(text, ("STARTD", "b"))["LOG"] == "/second"
    assert parse_dump(text, ())["EMPTY"] == ""


@given(st.sampled_from(sorted(KNOBS)), any_text)
def test_a_bad_knob_is_named_and_keeps_its_default(field, text):
    settings, complaints = parse_settings({KNOBS[field]: text}, Settings())
    assert settings._replace(**{field: getattr(Settings(), field)}) == Settings()
    assert not complaints or (settings == Settings() and complaints[0].startswith(KNOBS[field]))


def test_knobs_as_people_write_them():
    knobs = {"GPU_MONITOR_DCGM": " True ", "GPU_MONITOR_DEVICE_MAP": '"OCL0 = 0000:3b:00.0, OCL1=GPU-1"'}
    expected = Settings(dcgm=True, device_map={"OCL0": "0000:3b:00.0", "OCL1": "GPU-1"})
    assert parse_settings(knobs, Settings()) == (expected, [])


@pytest.mark.parametrize("value", ["[" * 100_000 + "]" * 100_000, "undefined"], ids=["deep", "no JSON"])
def test_an_attribute_of_one_job_that_cannot_be_decoded_hides_no_other(value):
    ads = [
        f'{{\n  "InteractiveJob": {text},\n  "Name": "slot{n}"\n}}' for n, text in enumerate((value, "true"))
    ]
    parsed = parse_ads("[\n" + "\n,\n".join(ads) + "\n]\n")
    assert parsed == [{"name": "slot0"}, {"interactivejob": True, "name": "slot1"}]
