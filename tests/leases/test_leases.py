"""The `lease` commands, on a real database."""

import shlex
import sqlite3
import subprocess
import sys
import time

import pytest

from condor_gpu_monitor.leases import database
from tests.pool.reports.ads import DAY, HOUR, MARCH, gpu, job

# The start of a command line, for a process of its own.
ADD = [sys.executable, *shlex.split("-m condor_gpu_monitor lease add --machine=node1 --reason=a --for=1d")]
FULL_UUID = "GPU-0000000a-1111-2222-3333-444444444444"


def test_a_lease_s_life_is_logged(command):
    added = command.lease("user1", "GPU-0000000b,GPU-0000000a", "now", "2d", "--json").json
    assert (added["Lease"], added["GPUs"], added["Status"]) == (1, ["GPU-0000000a", "GPU-0000000b"], "active")
    renewed = command("lease", "renew", 1, "--for", "1w", "--reason", "a rebuttal", "-json").json
    assert renewed["Expires"] == added["Start"] + 9 * DAY
    released = command("lease", "release", 1, "--json").json
    assert command("lease", "list", "--json").json == []
    assert command("lease", "list", "--all", "--json").json == [released]
    log = [(row["Action"], row["NewEnd"], row["Reason"]) for row in command("lease", "log", 1, "--json").json]
    assert log == [
        ("add", added["Expires"], "a deadline"),
        ("renew", renewed["Expires"], "a rebuttal"),
        ("release", released["Released"], None),
    ]
    assert "was released" in command("lease", "renew", 1, "--for", "1d").err


@pytest.mark.parametrize(
    "gpus, start, end, machine, refused",
    [
        ("GPU-0000000a", "2026-03-09", "2026-03-11", "node1", True),
        ("GPU-0000000a", "2026-02-01", "2026-04-01", "node1", True),
        ("GPU-0000000b,gpu-0000000A", "2026-03-05", "2026-03-06", "node1", True),
        (FULL_UUID, "2026-03-05", "2026-03-06", "NODE1.example.org", True),
        ("GPU-0000000a", "2026-03-10", "2026-03-11", "node1", False),
        ("GPU-0000000b", "2026-03-05", "2026-03-06", "node1", False),
        ("GPU-0000000a", "2026-03-05", "2026-03-06", "node10", False),
    ],
)
def test_overlaps(command, gpus, start, end, machine, refused):
    command.lease("user1", "GPU-0000000a", "2026-03-01", "2026-03-10")
    result = command.lease("user2", gpus, start, end, "--machine", machine)
    assert (result.code, "overlaps lease 1" in result.err) == (refused, refused)
    assert len(command("lease", "log", "--json").json) == 2 - refused


def test_a_renewal_may_not_overlap_until_the_other_is_released(command):
    command.lease("user1", "CUDA0", "now", "1d")
    command.lease("user2", "CUDA0", "2d", "3d")
    assert "overlaps lease 2" in command("lease", "renew", 1, "--for", "2d").err
    assert "after its present expiry" in command("lease", "renew", 1, "--expires", "1h").err
    command("lease", "release", 2)
    assert command("lease", "renew", 1, "--for", "2d").code == 0


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["user1", "0"], "not a GPU's id"),
        (["user1", "all"], "name the GPUs of node1"),
        ([" "], "the owner is empty"),
        (["x" * 300], "longer than 255"),
        (["\udcff"], "not valid UTF-8"),
        (["user1", "CUDA0", "2026-03-02", "2026-03-01"], "is not after the start"),
        (["user1", "CUDA0", "2026-03-02", "2026-02-30"], "is not a time"),
        (["user1", "CUDA0", "01/02/2026"], "either number could be the month"),
    ],
)
def test_bad_leases_are_refused(command, arguments, cause):
    result = command.lease(*arguments)
    assert result.code == 1 and cause in result.err
    assert command("lease", "log", "--json").json == []


def test_an_unknown_lease(command):
    for words in ["release", 5], ["log", 10**30]:
        assert "there is no lease" in command("lease", *words).err


def test_text_stays_text(command):
    owner, reason = "x'); DROP TABLE leases;--", '=HYPERLINK("a")\n\x1b[2J, "é"'
    command.lease(owner, "CUDA0", "now", "1d", f"--reason={reason}")
    (row,) = command("lease", "list", "--json", "--owner", owner).json
    assert (row["Owner"], row["Reason"]) == (owner, reason)
    assert all("\x1b" not in command("lease", action).out for action in ("list", "log", "check"))
    exported = command("lease", "list", "--csv").out
    assert "'=HYPERLINK" in exported
    assert command(
        "lease", "import", command.file(exported, "leases.csv"), "--leases", "other.db", "--json"
    ).json == [row]


@pytest.mark.node
def test_of_concurrent_commands_for_one_gpu_one_wins(command):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*ADD, f"--gpus=CUDA{number % 2}"], **pipes) for number in range(8)]
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert sorted(process.returncode for process in processes) == [0, 0, 1, 1, 1, 1, 1, 1]
    assert sum("overlaps lease" in error for error in errors) == 6
    assert sorted(row["GPUs"] for row in command("lease", "list", "--json").json) == [["CUDA0"], ["CUDA1"]]


def test_formats(command, monkeypatch):
    command.lease()
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, ["CREATE TABLE later (x)"]])
        assert command("lease", "release", 1, "--json").json["Owner"] == "user1"
    assert sqlite3.connect("leases.db").execute("PRAGMA user_version").fetchone() == (
        len(database.MIGRATIONS) + 1,
    )
    assert "upgrade condor_gpu_monitor" in command("lease", "list").err


def test_a_file_that_is_no_database_is_left_alone(command):
    command.file("precious " * 100, "leases.db")
    assert "is damaged" in command.lease().err
    assert (command.folder / "leases.db").read_text() == "precious " * 100


def test_leases_are_joined_to_use(command):
    for number in range(5):
        command.lease("user1", f"GPU-{number:08x}", "2026-03-01", "2026-03-01T10:00", "--group", "physics")
    ads = [
        job(1, at=-2, hours=8, gpus=[gpu(1.0, 0)]),
        job(2, hours=4, gpus=[gpu(0.0, 1)]),
        job(3, "user2", hours=3, gpus=[gpu(1.0, 2)]),
        job(4, hours=10, gpus=[gpu(None, 3)]),
        job(5, "user3", hours=12, gpus=[gpu(0.5, 4)], AcctGroup="physics.theory"),
    ]
    fields = (
        "Use",
        "GPUHoursUsed",
        "GPUHoursIdle",
        "GPUHoursUnmeasured",
        "GPUHoursOthers",
        "GPUHoursReservedIdle",
    )
    assert command.report("leases", ads, "--json").by("Lease", *fields) == {
        1: ("used", 6, 0, 0, 0, 4),
        2: ("idle", 0, 4, 0, 0, 6),
        3: ("never-started", 0, 0, 0, 3, 7),
        4: ("unmeasured", 0, 0, 10, 0, 0),
        5: ("used", 5, 5, 0, 0, 0),
    }


def test_a_lease_older_than_the_history_is_not_called_unused(command):
    command.lease()
    result = command.report("leases", [job(9000, at=100)], "--json")
    assert result.by("Lease", "Use", "GPUHoursReservedIdle") == {1: ("unknown", None)}


def test_check(command):
    now = int(time.time())
    assert command("lease", "check") == (0, "", "")
    for owner, number, start, end in [
        (1, 0, -3, 1),
        (2, 1, -3, 9),
        (2, 2, -3, 9),
        (3, 3, -5, -1),
        (4, 4, -3, 9),
        (4, 5, 5, 9),
    ]:
        command.lease(f"user{owner}", f"GPU-{number:08x}", now + start * DAY, now + end * DAY)
    hour = (now - MARCH) / HOUR
    ads = [
        job(1, "user2", at=hour - 60, hours=10, gpus=[gpu(1.0, 2)]),
        job(2, "user1", at=hour - 1, hours=1.1, gpus=[gpu(1.0, 0)]),
        job(3, "user4", at=hour - 20, hours=20.1, gpus=[gpu(1.0, 4)]),
    ]
    result = command("lease", "check", "--csv", "--history-file", command.file(ads))
    found = [(line.split(",")[0], line.split(",")[11]) for line in result.out.splitlines()[1:]]
    assert found == [("1", "expiring"), ("2", "never-started"), ("3", "idle"), ("4", "overdue")]
    text = command("lease", "check", "--owner", "user2", "--history-file", "history")
    assert text.code == 1 and text.out.startswith("user2:\n") and "has been idle for 2d 2h" in text.out
