"""What a run's figures say of the time that no one saw."""

import pytest
from pytest import approx

from condor_gpu_monitor.common.attributes.job import job_attributes
from condor_gpu_monitor.common.model import Origin, Span
from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.accounting.node import T0, of

HOLDER = [(of("job"), 1000, None)]


@pytest.mark.parametrize(("unread", "reason"), [(1, None), (4, None), (5, "no-permission")])
def test_memory_may_go_unread_for_five_seconds(node, unread, reason):
    run = node.run("job")
    node.steady(10, 0.0, HOLDER)
    for second in range(11, 11 + unread):
        node.read(T0 + second, 0.0, gauges={}, listed=False, reasons={"memory_used": "no-permission"})
    node.steady(10, 0.0, HOLDER, start=T0 + 10 + unread)
    usage = usage_of(run, T0 + 20 + unread)
    assert (usage.memory, usage.reason, usage.idle_since) == (1000, reason, T0)
    [device] = job_attributes(usage, False, 0, 0)["GPUsDetailUsage"]["Devices"]
    assert device["MemoryGap"] == (unread + 1 if unread > 1 else None)


@pytest.mark.parametrize("seconds", [1.5, 4, 60])
@pytest.mark.parametrize("empty_at", [["start"], ["end"], ["start", "end"]], ids=" and ".join)
def test_memory_that_was_read_only_while_the_job_had_no_process_is_undefined(node, seconds, empty_at):
    """As of another user's job on an Intel GPU, whose processes alone can't be read."""
    run = node.run("job")
    if "start" in empty_at:
        node.read(T0 + 0.1, 0.0, length=0.1)
    for poll in range(1, int(seconds * 2)):
        unread = {"gauges": {}, "listed": False, "reasons": {"memory_used": "no-permission"}}
        node.read(T0 + poll / 2, 0.4, length=0.5, **unread)
    if "end" in empty_at:
        node.read(T0 + seconds, 0.4, length=0.5)
    usage = usage_of(run, T0 + seconds)
    assert (usage.memory, usage.reason) == (None, "no-permission")


def test_a_job_that_takes_no_memory_keeps_its_zero_through_a_failed_poll(node):
    run = node.run("job")
    node.steady(3, 0.0)
    node.read(T0 + 4, 0.0, gauges={}, listed=False, reasons={"memory_used": "no-permission"})
    node.steady(4, 0.0, start=T0 + 4)
    usage = usage_of(run, T0 + 8)
    assert (usage.memory, usage.reason) == (0, None)


@pytest.mark.parametrize("next_look", ["reading", "as expected"])
@pytest.mark.parametrize(("stall", "reason"), [(1.9, None), (2.5, "partial"), (3.4, "partial")])
def test_a_peak_may_hide_while_the_monitor_stands_still(node, stall, reason, next_look):
    run = node.run("job")
    node.steady(100, 0.5, HOLDER)
    if next_look == "as expected":
        node.ledger.note_as_expected("a", T0 + 100 + stall)
    node.read(T0 + 100.1 + stall, 0.5, HOLDER, length=stall + 0.1)
    assert usage_of(run, T0 + 100.1 + stall).reason == reason


def test_a_run_that_began_in_a_stall_is_marked_too(node):
    node.read(T0 - 0.5, 0.0)
    node.read(T0 + 3, 0.5, HOLDER, length=3.5)
    assert usage_of(node.run("job"), T0 + 3).reason == "partial"


def test_a_driver_that_reads_each_gpu_in_turn_is_no_stall(node):
    run = node.run("job", devices="abcdefgh")
    for step in range(1, 81):
        node.read(T0 + step / 2, 0.5, HOLDER, device="abcdefgh"[step % 8], length=4)
    run.stop(T0 + 36)
    usage = usage_of(run, T0 + 40)
    assert (usage.average, usage.reason, usage.devices[0].memory_gap) == (approx(4), None, 4)


@pytest.mark.parametrize(("seconds", "reason"), [(2, "partial"), (20, "partial"), (600, None)])
def test_an_end_that_no_one_saw_matters_to_a_short_run(node, seconds, reason):
    run = node.run("job")
    node.steady(seconds, 0.5, HOLDER, more={"power": 100})
    run.stop_unseen(T0 + seconds, T0 + seconds + 2)
    usage = usage_of(run, T0 + seconds + 2)
    assert (usage.reason, usage.energy) == (reason, None if reason else 100 * seconds)


def test_a_short_run_whose_last_seconds_are_not_read_yet(node):
    run = node.run("job")
    node.read(T0 + 0.4, 0.1, HOLDER, length=0.4)
    run.stop(T0 + 2)
    assert usage_of(run, T0 + 2).reason == "partial"
    node.read(T0 + 2.1, 0.9, length=1.7)
    assert usage_of(run, T0 + 2.1)[3:5] == (approx((0.04 + 1.44) / 2), 1000)
    assert usage_of(run, T0 + 60).reason is None


def test_totals_reach_the_end_of_a_steady_run_before_its_last_reading(node):
    run = node.run("job")
    node.steady(22, 0.6, HOLDER, more={"power": 252})
    for second in range(23, 30):
        node.ledger.note_as_expected("a", T0 + second)
    run.stop(T0 + 30)
    usage = usage_of(run, T0 + 30)
    assert (usage.energy, usage.idle_seconds, usage.reason) == (approx(7560), approx(12), None)


def test_energy_is_not_carried_over_a_change_of_load(node):
    run = node.run("job")
    node.steady(10, 1.0, HOLDER, more={"power": 300})
    node.steady(5, 0.0, HOLDER, start=T0 + 10)
    assert usage_of(run, T0 + 15).energy is None


def test_a_late_reading_of_energy_does_not_bring_in_the_time_after_the_run(node):
    run = node.run("job")
    node.steady(10, 1.0, HOLDER, more={"power": 300})
    node.steady(4, 1.0, HOLDER, start=T0 + 10)
    run.stop(T0 + 14)
    node.read(T0 + 18, None, length=8, more={"power": (300 + 50) / 2})
    assert usage_of(run, T0 + 18).energy == approx(14 * 300)


def test_a_counter_that_was_read_long_before_and_after_the_start(node):
    run = node.run("job")
    node.read(T0 + 2, 0.5, HOLDER, length=4, source="gpm")
    node.steady(8, 1.0, HOLDER, start=T0 + 2, source="gpm")
    assert usage_of(run, T0 + 10).reason == "partial"


def test_energy_that_the_driver_splits_is_called_an_estimate(node):
    run = node.run("job")
    node.steady(5, 0.5, HOLDER, more={"power": 100}, reasons={"power": "energy-estimated"})
    usage = usage_of(run, T0 + 5)
    assert (usage.energy, usage.reason, usage.devices[0].reasons) == (500, None, ("energy-estimated",))


def test_a_mark_keeps_the_figures_and_an_unseen_start_does_not(node):
    run = node.run("job")
    node.steady(5, 0.0, HOLDER, more={"power": 100})
    run.mark("one-node")
    usage = usage_of(run, T0 + 5)
    assert (usage.average, usage.memory, usage.energy, usage.reason) == (0, 1000, 500, "one-node")
    run.miss_start()
    usage = usage_of(run, T0 + 5)
    assert {usage.average, usage.memory, usage.energy, usage.idle_seconds, usage.idle_since} == {None}
    assert usage.reason == "start-unseen"


@pytest.mark.parametrize(("polls", "reason"), [(1, None), (2, "shared")])
def test_memory_that_either_sharer_might_own_for_two_seconds(node, polls, reason):
    run, ours = node.run("first"), (of("first"), 10, 0.0)
    node.run("second")
    node.steady(5, 0.0, [ours])
    node.steady(polls, 0.0, [ours, (Origin(), 9000, 0.0)], start=T0 + 5)
    node.steady(5, 0.0, [ours], start=T0 + 5 + polls)
    usage = usage_of(run, T0 + 10 + polls)
    assert (usage.memory, usage.reason) == (10, reason)


def test_light_sharers_keep_the_batches_in_which_no_sample_caught_them(node):
    runs = node.run("first"), node.run("second")
    for second in range(1, 31):
        weights = (0.06, 0.02) if second % 3 == 1 else (0.0, 0.0)
        node.read(T0 + second, 0.08, [(of("first"), 10, weights[0]), (of("second"), 10, weights[1])])
    usages = [usage_of(run, T0 + 30) for run in runs]
    assert [(u.average, u.reason) for u in usages] == [(approx(0.06), None), (approx(0.02), None)]


def test_the_job_before_takes_nothing_from_one_that_began_just_before_a_restart(node):
    """The driver's samples, and its rough weights of processes, then reach back into that job."""
    run = node.run("job")
    node.read(T0 + 1, 0.6, HOLDER)
    ring = (Span(T0 - 7, T0 - 3, 0.6), Span(T0 - 3, T0, 0.0), Span(T0, T0 + 4, 0.6))
    node.read(
        T0 + 4, processes=[(of("job"), 1000, 0.15), (of("before"), 0, 0.25)], spans={"utilization": ring}
    )
    assert usage_of(run, T0 + 4).average == approx(0.6)


def test_a_sharer_s_part_of_the_samples_that_span_a_restart(node):
    node.run("other", start=T0 - 8)
    run = node.run("job")
    node.read(T0 + 1, 0.8, [(of("job"), 1000, 0.4), (of("other"), 1000, 0.4)])
    ring = (Span(T0 - 8, T0, 0.4), Span(T0, T0 + 4, 0.8))
    node.read(
        T0 + 4, processes=[(of("job"), 1000, 0.4 / 3), (of("other"), 1000, 0.4)], spans={"utilization": ring}
    )
    assert usage_of(run, T0 + 4).average == approx(0.4)
