"""Correcting and withdrawing leases, by command and from a sheet."""

import pytest

from tests.leases.test_import import CLEAN, run_import
from tests.pool.reports.ads import DAY, MARCH, gpu, job


def log(command, number):
    return [(row["Action"], row["Reason"]) for row in command("lease", "log", number, "--json").json[1:]]


def listed(command, *fields):
    return command("lease", "list", "--all", "--json").by("Lease", *fields)


def test_a_correction_holds_for_the_whole_lease_and_logs_what_it_replaced(command):
    command.lease("user1", "CUDA0")
    changes = "--owner", "user2", "--gpus", "CUDA1", "--expires", "2026-03-04"
    assert command("lease", "correct", 1, *changes, "--reason", "a typo").code == 0
    assert listed(command, "Owner", "GPUs", "Expires") == {1: ("user2", ["CUDA1"], MARCH + 3 * DAY)}
    ((action, reason),) = log(command, 1)
    assert action == "correct" and reason.startswith(
        "a typo: the owner 'user2' in place of 'user1'; the GPUs"
    )


@pytest.mark.parametrize(
    "change, cause",
    [
        (["--gpus", "CUDA1"], "overlaps lease 2"),
        (["--start", "2026-04-01"], "is not after the start"),
        (["--owner", "user2,user3"], "is not one name"),
        ([], "already has these values"),
    ],
)
def test_a_bad_correction_changes_nothing(command, change, cause):
    command.lease("user1", "CUDA0")
    command.lease("user2", "CUDA1")
    assert cause in command("lease", "correct", 1, *change).err and log(command, 1) == []


def test_a_withdrawn_lease_is_not_billed_and_frees_its_gpus(command):
    def total():
        rates = "--rates", command.file("Model,PerHour\n*,1\n", "rates.csv")
        period = "--since", "2026-03-01", "--until", "2026-03-02", "--allow-partial"
        return command.report(
            "cost", [job(1, "user9", hours=24, gpus=[gpu(0.5, 7)])], *rates, *period, "--json"
        )

    command.lease("user1", "CUDA0")
    assert total().by("Owner", "CostTotal")["user1"] == ("24.00",)
    assert command("lease", "withdraw", 1, "--reason", "never agreed").code == 0
    assert "user1" not in total().by("Owner", "CostTotal")
    assert (listed(command, "Status"), log(command, 1)) == (
        {1: ("withdrawn",)},
        [("withdraw", "never agreed")],
    )
    assert "was withdrawn" in command("lease", "renew", 1, "--for", "1d").err
    assert command.lease("user2", "CUDA0").code == 0


@pytest.mark.parametrize(
    "old, new, field, value",
    [
        ("user2", "user3", "Owner", "user3"),
        ("node2", "node3", "Machine", "node3"),
        ("node2,CUDA0", "node2,CUDA1", "GPUs", ["CUDA1"]),
        ("2026-03-03", "2026-03-05", "Expires", MARCH + 4 * DAY),
        ("2026-03-02 12:00", "2026-03-02", "Start", MARCH + DAY),
        ("demo", "class", "Reason", "class"),
        ("demo", "demo,Cancelled", "Status", "withdrawn"),
    ],
)
def test_a_corrected_sheet_says_what_differs_and_can_apply_it(command, old, new, field, value):
    sheet = CLEAN.replace("Reason", "Reason,Status")
    run_import(command, sheet)
    refused = run_import(command, sheet.replace(old, new))
    assert refused.code == 1 and "line 3: lease 2 " in refused.err and "--update" in refused.err
    assert "Would import 0" in run_import(command, sheet.replace(old, new), "--update", "--dry-run").out
    assert log(command, 2) == []
    assert "and changed 1" in run_import(command, sheet.replace(old, new), "--update").out
    assert run_import(command, sheet.replace(old, new)).code == 0
    leases = listed(command, field)
    assert (len(leases), leases[2], len(log(command, 2)), log(command, 1)) == (2, (value,), 1, [])


def test_a_row_that_resembles_a_lease_can_be_added_as_another(command):
    run_import(command, CLEAN)
    assert "Imported 1" in run_import(command, CLEAN.replace("node2", "node3"), "--add").out
    assert listed(command, "Machine") == {1: ("node1",), 2: ("node2",), 3: ("node3",)}


def test_other_spellings_are_no_change_and_a_withdrawn_lease_does_not_come_back(command):
    run_import(command, CLEAN)
    command("lease", "withdraw", 2)
    result = run_import(command, CLEAN.replace("user1,node1", "User1@example.org,NODE1.example.org"))
    assert "Imported 0" in result.out and "lease 2, which stays withdrawn" in result.err


def test_a_row_at_a_wholly_different_time_is_a_new_lease_with_a_warning(command):
    run_import(command, CLEAN)
    result = run_import(command, CLEAN.replace("2026-03-02 12:00,2026-03-03", "2026-04-02,2026-04-03"))
    assert "Imported 1" in result.out and "line 3 and lease 2" in result.err
