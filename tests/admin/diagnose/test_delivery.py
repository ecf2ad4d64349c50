import pytest

from condor_gpu_monitor.admin.diagnose.delivery import judge_delivery, nested_scratch_is_sound
from condor_gpu_monitor.node.startd.config import NodeConfig

COURIER = {
    "GPU_COURIER": "/usr/bin/env",
    "GPU_COURIER_ENVIRONMENT": "\"PATH='/usr/bin'\"",
    "GPU_COURIER_ARGS": "\"-I -S '/usr/bin/env' '/run/s' '/e' 'condor'\"",
}
LISTED = {"DAEMON_LIST": "MASTER STARTD $(GPU_COURIER_IF_NEEDED)"}
LVM = {**COURIER, "STARTD_ENFORCE_DISK_LIMITS": "true", "GPU_MONITOR_COURIER": "false"}


def judge(version, knobs, route="courier", problem=None, sources=LISTED):
    config = NodeConfig({"CONDOR_VERSION": version, **knobs}, sources=sources)
    snapshot = {"delivery": route, "problems": {"courier": problem} if problem else {}}
    return list(judge_delivery(config, config, snapshot))


@pytest.mark.parametrize(
    ("version", "knobs", "route", "causes"),
    [
        ("23.9.6", COURIER, "courier", []),
        ("23.9.6", {}, "direct", []),
        ("23.9.6", {}, "courier", ["no-courier"]),
        ("23.9.6", {"STARTER_NESTED_SCRATCH": "true"}, "courier", ["no-courier"]),
        ("25.4.0", {"STARTER_NESTED_SCRATCH": "true"}, "direct", []),
        ("25.0.3", {**LVM, "GPU_MONITOR_COURIER": "true"}, "courier", []),
        ("24.0.9", LVM, "courier", []),
        ("24.0.9", {**LVM, "LVM_HIDE_MOUNT": "True"}, "courier", ["hidden-scratch"]),
        ("25.0.3", LVM, "courier", ["hidden-scratch"]),
        ("25.0.3", {**LVM, "LVM_HIDE_MOUNT": "false"}, "courier", []),
        ("25.0.3", {**LVM, "STARTER_NESTED_SCRATCH": "true"}, "direct", []),
        ("25.0.3", {**COURIER, "GPU_COURIER_ENVIRONMENT": ""}, "courier", ["courier-unsafe"]),
        ("25.0.3", {**COURIER, "GPU_COURIER_ARGS": "-I -S /tmp"}, "courier", ["courier-unsafe"]),
    ],
)
def test_faults(version, knobs, route, causes):
    assert [finding.cause for finding in judge(version, knobs, route) if finding.cause] == causes


def test_a_courier_that_does_not_run_is_traced_to_its_cause():
    [failing] = judge("23.9.6", COURIER, problem="it does not answer")
    [unlisted] = judge(
        "23.9.6", COURIER, problem="it is not running", sources={"DAEMON_LIST": "MASTER STARTD"}
    )
    assert "it does not answer" in failing.message and "MasterLog" in failing.fix
    assert "DAEMON_LIST lacks" in unlisted.message and "$(GPU_COURIER_IF_NEEDED)" in unlisted.fix


@pytest.mark.parametrize(("version", "advised"), [("24.0.20", False), ("25.0.2", True)])
def test_a_declined_courier_is_named_with_advice_that_suits_the_release(version, advised):
    [finding] = judge(version, {**COURIER, "GPU_MONITOR_COURIER": "false"}, "startd")
    assert (finding.cause, "stops-early" in finding.message) == (None, True)
    assert ("STARTER_NESTED_SCRATCH" in finding.fix) == advised


def test_the_releases_with_sound_nested_scratch():
    sound = [(24, 12, 14), (25, 0, 2), (25, 2, 1), (25, 14, 1)]
    unsound = [(), (23, 9, 6), (24, 11, 2), (24, 12, 13), (25, 0, 1), (25, 1, 0), (25, 2, 0)]
    assert all(map(nested_scratch_is_sound, sound)) and not any(map(nested_scratch_is_sound, unsound))
