"""Suspended time is no part of a run's seconds, average, idle time or coverage."""

import pytest
from pytest import approx

from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.accounting.node import T0, of

HOLDER = [(of("job"), 1000, None)]


@pytest.mark.parametrize("late", [0, 1, 4])
def test_a_busy_job_that_is_suspended_for_10_seconds_of_24(node, late):
    run = node.run("job")
    for second in range(1, 25):
        busy = float(not 6 < second <= 16)
        node.read(T0 + second, busy, HOLDER, more={"power": 50 + 200 * busy, "sm_activity": busy / 2})
        if second == 6 + late:
            node.ledger.suspend(run, T0 + 6)
        if second == 16 + late:
            node.ledger.unsuspend(run, T0 + 16)
    usage = usage_of(run, T0 + 24)
    assert (usage.average, usage.recent, usage.counters["sm_activity"]) == approx((1, 1, 0.5))
    assert (usage.seconds, usage.suspended_seconds, usage.idle_seconds) == approx((14, 10, 0))
    assert (usage.coverage, usage.reason, usage.energy) == (approx(1), None, approx(24 * 50 + 14 * 200))


def test_a_suspended_run_is_neither_final_nor_idle(node):
    run = node.run("job")
    node.steady(5, 0.0, HOLDER)
    for _ in range(2):
        node.ledger.suspend(run, T0 + 5)
    node.steady(600, 0.0, HOLDER, start=T0 + 5)
    usage = usage_of(run, T0 + 605)
    assert (usage.final, usage.idle_since, usage.seconds, usage.reason) == (False, None, 5, None)
    assert node.ledger.expectations("a", 0.01)["a"][0] == 0

    for _ in range(2):
        node.ledger.unsuspend(run, T0 + 605)
    node.steady(3, 0.0, HOLDER, start=T0 + 605)
    usage = usage_of(run, T0 + 608)
    assert (T0 + 608 - usage.idle_since, usage.idle_seconds, usage.suspended_seconds) == (8, 8, 600)


def test_a_run_that_is_killed_while_suspended(node):
    run = node.run("job")
    node.steady(5, 0.8, HOLDER)
    node.ledger.suspend(run, T0 + 5)
    node.steady(20, 0.0, HOLDER, start=T0 + 5)
    run.stop(T0 + 25)
    node.ledger.unsuspend(run, T0 + 26)
    usage = usage_of(run, T0 + 90)
    assert (usage.final, usage.average, usage.seconds, usage.suspended_seconds) == (True, approx(0.8), 5, 20)


def test_no_peak_hides_in_a_gap_while_the_job_is_suspended(node):
    run = node.run("job")
    node.steady(5, 0.8, HOLDER)
    node.ledger.suspend(run, T0 + 5)
    node.ledger.unsuspend(run, T0 + 65)
    node.steady(5, 0.8, HOLDER, start=T0 + 65)
    assert usage_of(run, T0 + 70).reason is None


def test_many_suspensions_take_no_more_room(node):
    run = node.run("job")
    for start in range(0, 3000, 10):
        node.steady(2, 1.0, HOLDER, start=T0 + start)
        node.ledger.suspend(run, T0 + start + 2)
        node.ledger.unsuspend(run, T0 + start + 10)
    usage = usage_of(run, T0 + 3000)
    assert (usage.seconds, usage.suspended_seconds, usage.average, usage.reason) == (600, 2400, 1, None)
    assert len(run.timeline.suspensions) < 20
