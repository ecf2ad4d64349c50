"""The NVML source, beneath the real pynvml and inside a running monitor."""

import os
import subprocess

import pytest
from pytest import approx

from condor_gpu_monitor.common.model import MIB
from tests.support.live import standalone
from tests.support.nvidia import (
    A100,
    BUSY_WATTS,
    COUNTERS,
    GRAPHICS,
    H100,
    IDLE_WATTS,
    LINKS,
    SM_PER_BUSY,
    T4,
    Gpus,
    sliced,
)

pytestmark = pytest.mark.node
SPLIT_INSTANCE = [{"size": 3, "ci_size": 1, "gi": 2}, {"size": 3, "ci_size": 2, "gi": 2, "ci": 1}]
BOARDS = {
    "plain": {**T4, "reserve": 900},
    "profiled": H100,
    "junk": {**H100, "junk": 1},
    "no profiler": {**H100, "gpm_error": 999},
    "over 100": {**H100, "sm_scale": 1.294 / 0.3},
    "silent when idle": {**T4, "silent": 1},
    "no ring or energy counter": {**T4, "no_samples": 1},
    "no memory": {**T4, "no_memory": 1},
    "slow ring": {**T4, "period": 1},
    "graphics": T4,
    "split": sliced(H100, *SPLIT_INSTANCE),
    "split and crowded": sliced(H100, *SPLIT_INSTANCE),
}
SLICES = ["part", "idle sibling", "crowded part", "busy sibling"]
UNLOADED = {"silent when idle", "graphics", "split", "split and crowded", "idle sibling"}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("nvml"), [*BOARDS, *SLICES]
    gpus = Gpus(folder, list(BOARDS.values()))
    for number, name in enumerate(names):
        if name not in UNLOADED:
            gpus.load(number, 0.6, 1000, pid=os.getppid() if name == "busy sibling" else None)
    gpus.load(names.index("graphics"), 0.1, 2048, kind=GRAPHICS)
    with standalone(gpus, folder) as monitor:
        devices = {device["id"]: device for device in monitor.devices(after=2)}
    return {name: devices[uuid] for name, uuid in zip(names, gpus.uuids)}


@pytest.mark.parametrize(
    "name", ["plain", "profiled", "no profiler", "over 100", "no ring or energy counter", "slow ring"]
)
def test_use_memory_and_power(seen, name):
    metrics = seen[name]["metrics"]
    assert (metrics["utilization"], metrics["memory_used"]) == (approx(0.6, abs=0.01), 1000)
    assert metrics["power"] == approx(IDLE_WATTS + 0.6 * BUSY_WATTS, rel=0.03)


def test_every_profiling_counter_has_its_own_value(seen):
    expected = {name: 0.6 * SM_PER_BUSY * factor for name, factor in COUNTERS.items()}
    expected.update({name: 0.6 * rate * MIB for name, rate in LINKS.items()})
    assert {name: seen["profiled"]["metrics"][name] for name in expected} == approx(expected, rel=0.02)
    assert not expected.keys() & seen["plain"]["metrics"].keys()


def test_junk_is_missing_not_zero_or_huge(seen):
    assert seen["junk"]["metrics"] == {}
    assert {seen["junk"]["reasons"][name] for name in ("utilization", "memory_used", "sm_activity")} == {
        "bad-values"
    }


@pytest.mark.parametrize(("name", "reason"), [("no profiler", "failing"), ("over 100", "bad-values")])
def test_unusable_sm_activity_is_flagged(seen, name, reason):
    assert "sm_activity" not in seen[name]["metrics"] and seen[name]["reasons"]["sm_activity"] == reason


def test_a_ring_that_stops_when_idle_reads_zero(seen):
    assert seen["silent when idle"]["metrics"]["utilization"] == 0


def test_a_gpu_without_a_memory_figure_reports_the_rest(seen):
    device = seen["no memory"]
    assert "memory_used" not in device["metrics"] and device["reasons"] == {"memory_used": "no-memory-figure"}
    assert device["metrics"]["utilization"] == approx(0.6, abs=0.01)


def test_graphics_memory_counts(seen):
    assert seen["graphics"]["metrics"]["memory_used"] == 2048


def test_compute_instances_get_their_own_memory_and_a_stated_denominator(seen):
    assert [seen[name]["metrics"]["memory_used"] for name in SLICES] == [1000, 0, 1000, 1000]
    part = seen["part"]
    assert (part["profile"], part["share"], part["parent_id"]) == ("1c.3g.30gb", 1 / 7, seen["split"]["id"])
    assert (part["metrics"]["utilization"], part["reasons"]["utilization"]) == (
        approx(0.2, abs=0.01),
        "part-of-instance",
    )
    for name in SLICES[1:]:
        assert "utilization" not in seen[name]["metrics"] and seen[name]["reasons"]["utilization"] == "shared"


def test_newer_drivers_count_each_compute_instance(tmp_path):
    gpus = Gpus(tmp_path, [sliced(H100, *SPLIT_INSTANCE)], per_ci_gpm=1)
    gpus.load(1, 0.9, 100)
    gpus.load(2, 0.2, 200, pid=os.getppid())
    with standalone(gpus, tmp_path) as monitor:
        assert [d["metrics"].get("utilization") for d in monitor.devices()] == [
            None,
            approx(0.9, abs=0.01),
            approx(0.2, abs=0.01),
        ]


def test_reslicing_under_a_running_monitor(tmp_path):
    gpus = Gpus(tmp_path, [sliced(H100, 3, 3), A100])
    gpus.load(2, 0.9, 5000)
    gpus.load(3, 0.4, 300)
    with standalone(gpus, tmp_path) as monitor:
        monitor.devices()
        gpus.unload(2)
        gpus.set(2, present=0)
        fresh = gpus.add_slice(0, size=1, index=0, gi=3)
        gpus.load(fresh, 0.1, 100)
        devices = monitor.devices(after=3)
    use = {device["id"]: device["metrics"]["utilization"] for device in devices if device["parent_id"]}
    assert use == approx({gpus.uuids[3]: 0.4, gpus.uuids[fresh]: 0.1}, abs=0.01)


def test_old_driver_without_a_figure_for_its_reserve(tmp_path):
    gpus = Gpus(tmp_path, [{**H100, "reserve": 900}], old_driver=True, clock="boot")
    load = subprocess.Popen(["sleep", "60"])
    gpus.load(0, 0.5, 1000, pid=load.pid)
    try:
        with standalone(gpus, tmp_path) as monitor:
            [device] = monitor.devices()
    finally:
        load.kill()
        load.wait()
    assert (device["metrics"]["utilization"], device["metrics"]["memory_used"]) == (
        approx(0.5, abs=0.01),
        1000,
    )
    assert "sm_activity" not in device["metrics"]
