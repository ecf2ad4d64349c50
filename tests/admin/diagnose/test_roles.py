"""The checks of machines that run no GPU job."""

import json

import pytest

from condor_gpu_monitor.admin.diagnose.access_point import check_archive, check_command, check_history
from condor_gpu_monitor.admin.diagnose.finding import attempt, ok
from condor_gpu_monitor.admin.diagnose.pool import check_machines
from condor_gpu_monitor.admin.diagnose.roles import Role, has_gpu_on_bus, roles_of

NOW, DAY, MIB = 1_773_187_200, 86400, 2**20


@pytest.mark.parametrize(
    ("daemons", "local_name", "roles"),
    [
        ("MASTER, schedd", "", [Role.ACCESS_POINT]),
        ("MASTER COLLECTOR NEGOTIATOR", "", [Role.CENTRAL_MANAGER]),
        ("SCHEDD,STARTD,MASTER", "", [Role.EXECUTE, Role.ACCESS_POINT]),
        ("MASTER GPU_STARTD", "GPU_STARTD", [Role.EXECUTE]),
        ("MASTER", "", []),
    ],
)
def test_roles_follow_the_daemons(daemons, local_name, roles):
    assert roles_of({"DAEMON_LIST": daemons}, local_name) == roles


def test_a_startd_that_the_master_does_not_list_counts():
    assert roles_of({"DAEMON_LIST": "MASTER", "STARTD_ADDRESS_FILE": __file__}) == [Role.EXECUTE]


@pytest.mark.parametrize(
    ("vendor", "kind", "is_gpu"),
    [
        ("0x10de", "0x030200", True),
        ("0x1002", "0x120000", True),
        ("0x8086", "0x038000", True),
        ("0x10de", "0x040300", False),  # sound
        ("0x1a03", "0x030000", False),  # a management controller's screen
    ],
)
def test_a_gpu_is_known_on_the_bus_without_its_driver(tmp_path, vendor, kind, is_gpu):
    device = tmp_path / "bus/pci/devices/0000:3b:00.0"
    device.mkdir(parents=True)
    device.with_name("0000:00:00.0").mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    assert has_gpu_on_bus(str(tmp_path)) == is_gpu


def test_the_command_must_be_where_users_look(tmp_path):
    [missing] = check_command(str(tmp_path))
    assert (missing.level, missing.fix.split()[:2]) == ("note", ["ln", "-s"])
    (tmp_path / "condor_gpu_monitor").touch(0o755)
    assert [finding.level for finding in check_command(str(tmp_path))] == ["ok"]


@pytest.mark.parametrize(
    ("ages", "knobs", "level", "words"),
    [
        ([], {}, "note", "keeps 2 MiB, which may be too little"),
        ([], {"MAX_HISTORY_LOG": "max({0, 104857600})", "MAX_HISTORY_ROTATIONS": "20"}, "ok", "2,000 MiB"),
        ([], {"MAX_HISTORY_LOG": "", "MAX_HISTORY_ROTATIONS": ""}, "note", "keeps 40 MiB"),
        ([10], {}, "note", "about 20 days"),
        ([30], {}, "ok", "about 60 days"),
        ([9, 6, 3], {}, "note", "it is full, and reaches back 9 days"),
        ([90, 60, 30], {}, "ok", "reaches back 90 days"),
        ([9, 6, 3], {"ENABLE_HISTORY_ROTATION": "False"}, "ok", "never cut"),
        ([], {"MAX_HISTORY_LOG": "20 MB"}, "note", "is no number"),
        ([], {"MAX_HISTORY_LOG": "large"}, "note", "is no number"),
        ([], {"HISTORY": ""}, "FAIL", "HISTORY is not set"),
    ],
)
def test_how_much_history_is_kept(tmp_path, ages, knobs, level, words):
    """Each file has 1 MiB, and begins so many days ago."""
    for number, age in enumerate(ages, 1):
        name = "history" if number == len(ages) else f"history.2026010{number}T000000"
        (tmp_path / name).write_text(f"Owner = 1\nEnteredCurrentStatus = {NOW - age * DAY}\n".ljust(MIB))
    usual = {"HISTORY": str(tmp_path / "history"), "MAX_HISTORY_LOG": str(MIB), "MAX_HISTORY_ROTATIONS": "2"}
    kept, epochs = check_history({**usual, **knobs}, NOW)
    assert kept.level == level and words in kept.message
    assert epochs.level == "note" and "--only history" in epochs.fix


def slot(machine, health=None):
    return {"machine": machine, **({"gpushealth": health, "gpusmonitorversion": "0.1.0"} if health else {})}


def test_machines_without_the_monitor_are_named():
    ads = [slot("a", "ok"), slot("a"), slot("b", "lost"), *(slot(f"node{n}") for n in range(7))]
    without, ailing = (finding.message for finding in check_machines(ads))
    assert without.startswith("7 of 9 ") and without.endswith(
        ": node0, node1, node2, node3, node4 and 2 more"
    )
    assert ailing.endswith(" on b (lost)")
    assert [finding.level for finding in check_machines(ads[:2])] == ["ok"]


def test_a_check_that_breaks_stops_no_other():
    broken, fine = attempt(lambda: {}["x"], lambda: [ok("pool", "fine")])
    assert (broken.cause, fine.message) == ("check-failed", "fine")


@pytest.mark.parametrize(
    ("age", "schedd", "host", "causes"),
    [
        (300, {}, "", []),
        (3600, {}, "", ["archive-stopped"]),
        (3600, {}, "ap2", []),
        (300, {"failure": "no answer"}, "ap1", ["silent-schedd"]),
        (300, {"failure": "no answer", "is_retired": True}, "", []),
    ],
)
def test_an_archive_that_has_stopped_or_lacks_a_schedd_is_a_fault(tmp_path, age, schedd, host, causes):
    (tmp_path / "manifest.json").write_text(json.dumps({"updated": NOW - age, "schedds": {"ap1": schedd}}))
    knobs = {
        "GPU_MONITOR_ARCHIVE": str(tmp_path),
        "GPU_MONITOR_ARCHIVE_HOST": host,
        "FULL_HOSTNAME": "ap1.a.org",
    }
    assert [finding.cause for finding in check_archive(knobs, NOW) if finding.cause] == causes
