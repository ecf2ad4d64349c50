"""The parts of a run in which its GPU was throttled."""

from pytest import approx

from condor_gpu_monitor.common.model import Clock
from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.accounting.node import T0

IDLE, CAP, HOT, HARD_HOT, BRAKE = 0x1, 0x4, 0x20, 0x48, 0x88


def throttled(node, run, looks):
    for second, events, mhz in looks:
        node.read(T0 + second, 1.0, clock=Clock(events, mhz))
    return usage_of(run, T0 + second).devices[0].throttled


def test_each_look_stands_for_the_time_since_the_last_and_has_one_cause(node):
    looks = [(10, 0, 1400), (30, HOT | CAP, 1000), (40, HARD_HOT, 700), (50, BRAKE, 500), (100, CAP, 1300)]
    assert throttled(node, node.run("job"), looks) == approx((5, 0.3, 0.1, 0.5, 800))


def test_the_heat_that_the_last_job_left_is_not_this_ones(node):
    assert throttled(node, node.run("job"), [(0.1, HOT, 700), (20, IDLE, 200), (40, 0, 1400)]) is None


def test_a_look_says_little_of_a_long_gap_before_it(node):
    looks = [(90, 0, 1400), (5000, HOT, None)]
    assert throttled(node, node.run("job"), looks) == (2, 0.5, 0, 0, None)


def test_looks_while_it_is_suspended_do_not_count(node):
    run = node.run("job")
    throttled(node, run, [(20, HOT, 700)])
    node.ledger.suspend(run, T0 + 25)
    assert throttled(node, run, [(40, IDLE, 200), (60, IDLE, 200)]) == (1, 1, 0, 0, 700)
