"""A job that is given one GPU and computes on another."""

import pytest
from pytest import approx

from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.accounting.node import T0, of


def play(node, seconds, busy, processes, start=T0):
    """GPU a is left alone, and b has `processes`."""
    for second in range(1, seconds + 1):
        node.read(start + second, 0.0)
        node.read(start + second, busy, processes, device="b")


@pytest.mark.parametrize("weight", [0.7, None])
def test_it_is_named_and_not_idle(node, weight):
    run = node.run("misplaced")
    play(node, 10, 0.7, [(of("misplaced"), 5000, weight)])
    usage = usage_of(run, T0 + 10)
    assert (usage.reason, usage.devices[0].average) == ("wrong-gpu", 0)
    assert {usage.average, usage.recent, usage.idle_seconds, usage.idle_since} == {None}
    assert "b" not in node.ledger.expectations("ab", 0.01), "it is read at each poll"


def test_the_holder_keeps_its_own_figures(node):
    misplaced, holder = node.run("misplaced"), node.run("holder", devices="b")
    play(node, 10, 0.9, [(of("misplaced"), 5000, 0.7), (of("holder"), 800, 0.2)])
    usage = usage_of(holder, T0 + 10)
    assert (usage.average, usage.memory, usage.reason) == (approx(0.2), 800, None)
    assert usage_of(misplaced, T0 + 10).reason == "wrong-gpu"


@pytest.mark.parametrize("weights", [(0.0, 0.9), (None, None)])
def test_a_context_that_is_not_seen_to_compute_accuses_no_one(node, weights):
    run = node.run("misplaced")
    node.run("holder", devices="b")
    play(node, 10, 0.9, [(of("misplaced"), 300, weights[0]), (of("holder"), 800, weights[1])])
    assert usage_of(run, T0 + 10).reason is None


def test_a_long_run_that_moves_to_another_gpu_is_at_once_not_idle(node):
    run = node.run("misplaced")
    play(node, 1000, 0.0, [])
    play(node, 2, 1.0, [(of("misplaced"), 300, 1.0)], start=T0 + 1000)
    assert usage_of(run, T0 + 1002).idle_since is None
    play(node, 30, 0.0, [], start=T0 + 1002)
    usage = usage_of(run, T0 + 1032)
    assert (usage.idle_since, usage.reason) == (T0 + 1002, None)


def test_an_id_that_is_not_resolved_may_name_that_gpu(node):
    run = node.run("job")
    run.holdings.append(Holding("OCL1", 1.0))
    run.holdings[1].note_unresolved("unknown-device")
    play(node, 10, 0.7, [(of("job"), 5000, 0.7)])
    assert usage_of(run, T0 + 10).reason == "unknown-device"
