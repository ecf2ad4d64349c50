"""`lease import`, and times as people write them."""

import pytest

from tests.pool.reports.ads import DAY, HOUR, MARCH

CLEAN = (
    "Owner,Machine,GPUs,Start,Expires,Reason\n"
    'user1,node1,"CUDA0,CUDA1",2026-03-01,2026-03-20,thèse\n'
    "user2,node2,CUDA0,2026-03-02 12:00,2026-03-03,demo\n"
)
EXPECTED = {
    "user1": ("node1", ["CUDA0", "CUDA1"], MARCH, MARCH + 19 * DAY, "thèse"),
    "user2": ("node2", ["CUDA0"], MARCH + 36 * HOUR, MARCH + 2 * DAY, "demo"),
}


def dated(*dates):
    text = CLEAN
    for old, new in zip(["2026-03-01", "2026-03-20", "2026-03-02 12:00", "2026-03-03"], dates):
        text = text.replace(old, new)
    return text


SHEETS = {
    "clean": CLEAN,
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "title and empty rows": "GPU bookings,,,,,\n,,,,,\n" + CLEAN + ",,,,,\n\n",
    "other names": CLEAN.replace(
        "Owner,Machine,GPUs,Start,Expires", " user , HOST,GPU ids,Start date,End (UTC)"
    ),
    "more columns": CLEAN.replace("\n", ",x,\n"),
    "day first": dated("01.03.2026", "20.03.2026", "02.03.2026 12:00", "03.03.2026"),
    "month first": dated("3/1/26", "3/20/26", "3/2/26 12:00 PM", "3/3/26"),
    "serial dates": dated("46082", "46101", "46083.5", "46084"),
    "a zone in the header": dated(
        "2026-03-01 02:00", "46101.083333333", "2026-03-02T12:00Z", "2026-03-03 02:00"
    ).replace("Start", "Start (UTC+2)"),
    "called off": CLEAN.replace("Reason", "Reason,Status") + "user3,node1,CUDA0,2026-03-01,1d,x,Cancelled\n",
    "comments": CLEAN + "#user3,node1,CUDA0,2026-03-01,1d,x\n# 2 more to come\n",
    "words": dated("1 Mar 2026", "20-Mar-26", "March 2 2026 12:00", "12h"),
}


def run_import(command, content, *options):
    return command("lease", "import", command.file(content, "leases.csv"), *options)


@pytest.mark.parametrize("sheet", SHEETS)
def test_every_saving_gives_the_same_leases(command, sheet):
    assert run_import(command, SHEETS[sheet]).code == 0
    assert (
        command("lease", "list", "--all", "--json").by(
            "Owner", "Machine", "GPUs", "Start", "Expires", "Reason"
        )
        == EXPECTED
    )


def test_importing_again_adds_nothing_even_after_a_renewal(command):
    run_import(command, CLEAN)
    assert command("lease", "renew", 1, "--for", "1d").code == 0
    assert "Imported 0 lease(s); 2 were there already" in run_import(command, CLEAN).out


def test_two_rows_may_lease_the_same_count_for_different_purposes(command):
    row = "user1,node1,2,2026-03-01,2026-03-15,{}\n".format
    sheet = "Owner,Machine,Count,Start,Expires,Reason\n" + row("paper") + row("class") + row("class")
    assert "Imported 2 lease(s); 1 were there already" in run_import(command, sheet).out
    assert "Imported 0 lease(s); 3 were" in run_import(command, sheet).out


@pytest.mark.parametrize("reason", ["#4711 driver test", "#gpu-team"])
def test_a_reason_may_start_like_a_comment(command, reason):
    sheet = f"Reason,Owner,Machine,GPUs,Start,Expires\n# booked\n{reason},user1,node1,CUDA0,2026-03-01,1d\n"
    assert [row["Reason"] for row in run_import(command, sheet, "--json").json] == [reason]


def test_a_dry_run_changes_nothing(command):
    assert "Would import 2" in run_import(command, CLEAN, "--dry-run").out
    assert command("lease", "log", "--json").json == []


def test_ambiguous_dates_need_their_order(command):
    sheet = dated("01/03/2026", "10/03/2026", "02/03/2026", "03/03/2026")
    assert "--date-order" in run_import(command, sheet).err
    assert run_import(command, sheet, "--date-order", "dmy", "--json").json[0]["Start"] == MARCH


@pytest.mark.parametrize(
    "sheet, cause",
    [
        (CLEAN + "user3,node1,CUDA1,2026-03-05,2026-03-06,x\n", "line 4: CUDA1 of node1 overlaps line 2"),
        (CLEAN + "user3,node3,CUDA1,2026-03-05,,x\n", "line 4: it has no Expires"),
        (CLEAN + "user3,node3,CUDA1,14:00,2026-03-06,x\n", "line 4: its Start, '14:00', has no date"),
        (CLEAN + "user3,node3,CUDA1,March,2026-03-06,x\n", "line 4: Start is 'March', not a date such as"),
        (CLEAN + 'user3,node3,CUDA1,2026-03-05,2026-03-06,"x\nuser4,node4\n', "line 4: its quotes"),
        (dated("13/03/2026", "03/20/2026"), "day first and others with the month first"),
        (CLEAN.replace("Reason", "Colour"), "lacks Reason"),
        (CLEAN.replace("GPUs", "User"), "both mean Owner"),
        (CLEAN.replace("Start", "Start (XYZT)"), "no known time zone"),
        (CLEAN + "user3,node3,CUDA1,2026-03-05,1M,x\n", "minutes or months"),
        (dated("26-03-01", "26-03-20", "26-03-02", "26-03-03"), "could be 2001-03-26 or 2026-03-01"),
        (CLEAN.replace("user2", '"user2,user3"'), "line 3: the owner 'user2,user3' is not one name"),
        (CLEAN.replace("user2", "user2 user3"), "is not one name"),
        (CLEAN.replace("2026-03-20", "2026-03-01"), "give the next day"),
        (CLEAN.replace("node2", "node[2-4]"), "give each machine a row"),
        (CLEAN.replace("node2,CUDA0", "node2,A100"), "to lease by model, give a model and a count"),
        (
            CLEAN.replace("Reason", "Reason,Status").replace("demo", "demo,Maybe"),
            "Status is 'Maybe', not one of",
        ),
        (CLEAN.replace("Reason", "Reason,Repeats").replace("demo", "demo,weekly"), "the column 'Repeats'"),
        ("", "no header row"),
        (CLEAN + " " * 9_000_000, "larger than 8 MiB"),
    ],
    ids=lambda text: text[-30:],
)
def test_one_bad_row_imports_nothing(command, sheet, cause):
    result = run_import(command, sheet)
    assert result.code == 1 and cause in result.err
    assert command("lease", "log", "--json").json == []


@pytest.mark.parametrize(
    "columns, cells, holder",
    [
        ("Team,GPU type,# GPUs", "vision,A100,4", ("vision", "vision")),
        ("# GPUs,GPU type,User,Team", "4E+00,A100,user1,vision", ("user1", "vision")),
        ("Owner,GPU,Count", "user1,A100,4.0", ("user1", None)),
        ("Owner,GPU model,Number of GPUs", "user1,A100,4 GPUs", ("user1", None)),
    ],
)
def test_a_count_of_a_model(command, columns, cells, holder):
    sheet = f"{columns},Machine,Start,Expires,Reason\n{cells},node1,2026-03-01,1d,x\n"
    found = run_import(command, sheet, "--json").by("Machine", "Owner", "Group", "Count", "Model")
    assert found == {"node1": (*holder, 4, "A100")}


@pytest.mark.parametrize(
    "columns, cells, hours",
    [
        ("First day,Last day", "2026-03-01,2026-03-03", (0, 72)),
        ("Start,End (inclusive)", "2026-03-01,2026-03-01", (0, 24)),
        ("Start date,Start time,End date,End time", "2026-03-01,09:00,2026-03-01,17:00", (9, 17)),
        ("Start (DD/MM/YYYY),End", "01/03/2026,02/03/2026", (0, 24)),
    ],
)
def test_ways_to_give_the_period(command, columns, cells, hours):
    sheet = f"Owner,Machine,Count,Reason,{columns}\nuser1,node1,1,x,{cells}\n"
    found = run_import(command, sheet, "--json").by("Owner", "Start", "Expires")
    assert found == {"user1": tuple(MARCH + it * HOUR for it in hours)}


@pytest.mark.parametrize("column, yes, no", [("Status", "Active", "Denied"), ("Approved?", "Yes", "no")])
def test_a_request_that_was_not_granted_is_counted_and_gives_no_lease(command, column, yes, no):
    sheet = CLEAN.replace("Reason", f"Reason,{column},Phone").replace("thèse", f"thèse,{yes}")
    result = run_import(command, sheet.replace("demo", f"demo,{no},x"), "--json")
    assert [row["Owner"] for row in result.json] == ["user1"]
    assert f"1 row(s) whose {column} is '{no}'" in result.err and "'Phone' is ignored" in result.err
