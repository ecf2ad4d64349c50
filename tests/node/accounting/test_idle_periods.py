"""The idle times by which the idle policy marks and holds a job."""

import pytest

from condor_gpu_monitor.common.attributes.job import job_attributes
from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.accounting.node import T0, of

HOLDER = [(of("job"), 1000, None)]


def detail(run, second):
    return job_attributes(usage_of(run, T0 + second), False, T0 + second, -T0)["GPUsDetailUsage"]


def play(node, *phases, device="a", start=0):
    """A phase is its seconds and its use. The readings are 5 s apart."""
    for seconds, busy in phases:
        for _ in range(seconds // 5):
            start += 5
            node.read(T0 + start, busy, HOLDER, device=device, length=5)


@pytest.mark.parametrize("suspended", [False, True])
def test_the_upload_of_a_checkpoint_is_not_idle_time(node, suspended):
    run = node.run("job")
    play(node, (20, 0.9), (10, 0.0))
    if suspended:
        node.ledger.suspend(run, T0 + 30)
    run.stop(T0 + 30 + 3 * suspended)
    play(node, (40, 0.0), start=30)
    node.ledger.resume(run, T0 + 70)
    play(node, (5, 0.0), start=70)
    found = detail(run, 75)
    assert (75 - found["IdleSince"], 75 - found["MostlyIdleSince"]) == (15, 15)


def test_a_moment_of_work_ends_the_idle_time_but_not_the_mostly_idle_time(node):
    run = node.run("job")
    play(node, (60, 0.9), *[(295, 0.0), (5, 1.0)] * 3)
    found = detail(run, 960)
    assert (found["IdleSince"], found["MostlyIdleSince"], found["RecentlyBusy"]) == (None, 60, True)
    play(node, (100, 0.0), start=960)
    found = detail(run, 1060)
    assert (found["IdleSince"], found["MostlyIdleSince"], found["RecentlyBusy"]) == (960, 60, False)
    assert found["PartlyIdleSince"] is None


@pytest.mark.parametrize(("idle", "work"), [(600, 35), (9000, 320)])
def test_real_work_ends_the_mostly_idle_time(node, idle, work):
    run = node.run("job")
    play(node, (idle, 0.0), (work - 10, 1.0))
    assert detail(run, idle + work - 10)["MostlyIdleSince"] == 0
    play(node, (10, 1.0), start=idle + work - 10)
    assert "MostlyIdleSince" not in detail(run, idle + work)


def test_one_idle_gpu_of_two(node):
    run = node.run("job", devices="ab")
    for start in range(0, 100, 5):
        play(node, (5, 0.9), start=start)
        play(node, (5, 0.9 if start < 20 else 0.02), device="b", start=start)
    found = detail(run, 100)
    assert (found["IdleSince"], found["MostlyIdleSince"], found["PartlyIdleSince"]) == (None, None, 20)
    assert [device["MostlyIdleSince"] for device in found["Devices"]] == [None, 20]


@pytest.mark.parametrize(("gap", "idle"), [(10, 40), (60, 20)])
def test_idle_time_is_measured_after_a_gap_and_never_includes_it(node, gap, idle):
    run = node.run("job")
    play(node, (20, 0.0))
    play(node, (20, 0.0), start=20 + gap)
    found = detail(run, 40 + gap)
    assert usage_of(run, T0 + 40 + gap).reason == "partial"
    assert (40 + gap - found["IdleSince"], found["IdleMeasured"]) == (idle, True)


def test_a_gap_hides_no_doubt_of_the_readings(node):
    run = node.run("job")
    node.steady(10, 0.0, HOLDER, start=T0 + 60, reasons={"utilization": "mixed-slices"})
    assert (usage_of(run, T0 + 70).reason, detail(run, 70)["IdleMeasured"]) == ("partial", False)


def test_a_halt_that_may_have_been_a_suspension_is_not_idle_time(node):
    run = node.run("job")
    play(node, (60, 0.0))
    run.flag_working_time()
    play(node, (5, 0.0), start=60)
    assert detail(run, 65)["IdleSince"] == 60
