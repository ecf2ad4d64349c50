"""Check-ups, from the simulated driver to `status`, the store and an exporter."""

import json
import re

import pytest

from condor_gpu_monitor.admin.diagnose.live import check_monitor
from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.common.model import CHECKED_UP
from condor_gpu_monitor.node.devices.nvidia.checkup import Checkups
from condor_gpu_monitor.node.snapshot import read_snapshot
from tests.support.live import standalone
from tests.support.nvidia import A100, BUSY_WATTS, H100, IDLE_WATTS, T4, Gpus, boot_time, sliced
from tests.support.waiting import wait_for

SICK = {
    "clock_events": 0x48,
    "ecc": 2,
    "pcie_replays": 17,
    "remapped_corrected": 3,
    "remapped_uncorrected": 4,
    "remap_pending": 1,
    "remap_failed": 1,
    "recovery_action": 1,
    "memory_heat": 25,
}


class SilentDriver:
    def maybe(self, *_):
        return None


@pytest.mark.parametrize(
    ("watts", "expected"),
    [
        (lambda second: 100, [0, 5, 25, 45]),
        (lambda second: 100 + second, [0, 5, 25, 45]),
        (lambda second: 100 if second <= 30 else 300, [0, 5, 25, 35, 55]),
        (None, [0, 20, 40]),
    ],
)
def test_check_ups_are_seldom_unless_the_load_changes(watts, expected):
    checkups, joules, times = Checkups(SilentDriver()), 0, []
    for second in range(0, 60, 5):
        joules = watts and joules + 5 * watts(second)
        if checkups.is_due(second, joules):
            checkups.read(None, second, {})
            times.append(second)
    assert times == expected


@pytest.mark.node
def test_each_figure_reaches_status_and_the_store_and_an_xid_lasts_until_a_reset(tmp_path, capsys):
    boards = [{**H100, **SICK}, T4, {**T4, "no_fields": 1}, {**T4, "junk": 1}, sliced(A100, 3)]
    gpus = Gpus(tmp_path, boards, loaded=boot_time() - 3600)
    gpus.load(0, 1.0, 100)

    def command(*words):
        assert main([*words, "--state-dir", str(monitor.folder)]) == 0
        return capsys.readouterr().out

    def unfit():
        return [(d["unfit"] or {}).get("code") for d in read_snapshot(monitor.folder)["devices"]]

    with standalone(gpus, tmp_path) as monitor:
        wait_for((monitor.folder / "snapshot.json").exists, "a snapshot")
        wait_for(lambda: len(unfit()) == 6, "every device")
        gpus.raise_xid(1, 95)
        wait_for(lambda: unfit()[1], "the Xid")
        assert unfit() == ["remap-failed", "xid", None, None, None, None]
        snapshot, status, table = (
            read_snapshot(monitor.folder),
            command("status"),
            command("status", "--health"),
        )
        faults = [f.message for f in check_monitor(snapshot, None, set()) if f.cause == "gpu-unfit"]
        gpus.reset(1)
        gpus.raise_xid(1, 13)  # brings the next check-up forward
        wait_for(lambda: not unfit()[1], "the reset to be seen")
    sick, well, plain, junk, board, piece = (
        {name: value for name, value in device["metrics"].items() if name in CHECKED_UP}
        for device in snapshot["devices"]
    )
    assert sick == {
        **{name: SICK[name] for name in SICK if name in CHECKED_UP},
        "temperature": pytest.approx(70, abs=1),
        "memory_temperature": pytest.approx(100, abs=1),
        "sm_clock": 705,
        "ecc_uncorrected": 2,
        "power_instant": pytest.approx(IDLE_WATTS + BUSY_WATTS, abs=1),
        "throttle_power_cap": 0,
        "throttle_thermal": 1,
        "throttle_hardware": 1,
    }
    assert (well.keys(), junk, piece) == (sick.keys(), {}, {})
    assert "temperature" in plain and "pcie_replays" not in plain
    assert "pcie_replays" in board and "remap_failed" not in board
    for words in (
        "could not be remapped; have the GPU replaced",
        "to 705 MHz",
        "over its limit of 95 C",
        "Xid 95",
    ):
        assert words in status
    assert re.search(r"705 +\d+ +2 +17 +7, pending, failed +heat, brake +reset", table)
    assert len(faults) == 1 and "Xid 95" in faults[0]
    rows = json.loads(command("samples", "--json", "--gpu", "0"))
    assert {name: rows[-1]["metrics"][name] for name in sick} == pytest.approx(sick, abs=1e-3, rel=0.02)
