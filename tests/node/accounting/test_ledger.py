"""The accounting, on made-up readings whose truth is known."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from condor_gpu_monitor.common.model import LOST, Origin, Reading, Span
from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.accounting.node import T0, UID, Node, of


def test_earlier_use_of_a_gpu_is_not_the_jobs(node):
    node.steady(100, 1.0, start=T0 - 100)
    run = node.run("job", devices="ab")
    for device in "ab":
        node.steady(10, 0.5, [(of("job"), 100, None)], device=device)
    assert usage_of(run, T0 + 10).average == approx(1.0)


def test_a_run_that_is_found_late_loses_nothing(node):
    node.read(T0 + 1, 0.9, [(of("job"), 7000, None)])
    node.read(T0 + 2, 0.1, [(of("job"), 10, None)])
    usage = usage_of(node.run("job"), T0 + 2)
    assert (usage.average, usage.memory, usage.coverage) == (approx(0.5), 7000, 1)


def test_busy_for_ten_minutes_then_idle_for_five_hours(node):
    run, holder = node.run("job"), [(of("job"), 40960, None)]
    for second in range(5, 18601, 5):
        node.read(T0 + second, float(second <= 600), holder, length=5)
    usage = usage_of(run, T0 + 18600)
    assert (usage.idle_since, usage.recent, usage.memory) == (T0 + 600, 0, 40960)
    assert (usage.average, usage.idle_seconds) == (approx(600 / 18600), approx(18000))
    assert usage_of(run, T0 + 18660).idle_since is None, "a minute without readings is not idle"


def test_a_gap_lowers_the_coverage_and_breaks_an_idle_stretch(node):
    run = node.run("job")
    node.steady(20, 0.0)
    node.steady(40, None, start=T0 + 20, health=LOST)
    node.steady(20, 0.0, start=T0 + 60)
    usage = usage_of(run, T0 + 80)
    assert (usage.coverage, usage.idle_seconds, usage.idle_since, usage.reason) == (0.5, 40, T0 + 60, "lost")


def test_one_unmeasured_device_leaves_the_sum_undefined(node):
    run = node.run("job", devices="ab")
    node.steady(10, 0.5)
    node.steady(10, None, device="b", reasons={"utilization": "no-counters"})
    usage = usage_of(run, T0 + 10)
    assert (usage.average, usage.idle_seconds, usage.coverage, usage.reason) == (
        None,
        None,
        0.5,
        "no-counters",
    )
    assert usage.devices[0].average == approx(0.5)


def test_a_failed_profiler_leaves_sm_activity_unknown_not_idle(node):
    run = node.run("job")
    node.read(T0 + 1, 1.0, more={"sm_activity": 0.0})
    node.steady(20, 1.0, start=T0 + 1, reasons={"sm_activity": "failing"})
    usage = usage_of(run, T0 + 21)
    assert (usage.average, usage.counters["sm_activity"], usage.devices[0].reasons) == (1, None, ("failing",))


def test_a_doubtful_average_is_marked(node):
    run = node.run("job")
    node.steady(10, 1.0, reasons={"utilization": "idle-power"})
    assert usage_of(run, T0 + 10).reason == "idle-power"


@pytest.mark.parametrize(
    ("origin", "is_ours"),
    [
        (Origin(None, T0 - 5, UID), False),
        (Origin(None, T0 + 1, UID + 1), False),
        (Origin("other", T0 + 1, UID), False),
        (Origin(None, T0 + 1, UID, container="theirs"), False),
        (Origin(None, T0 + 1, UID), True),
        (Origin(), True),
        (Origin(None, T0 + 1, 0, container="ours"), True),
        (Origin("job", T0 + 1, 0), True),
    ],
)
def test_a_process_is_foreign_only_on_evidence(node, origin, is_ours):
    run = node.run("job", container="ours")
    node.steady(10, 0.8, [(of("job"), 3000, 0.5), (origin, 40000, 0.3)])
    usage = usage_of(run, T0 + 10)
    assert (usage.average, usage.memory) == ((approx(0.8), 43000) if is_ours else (approx(0.5), 3000))


def test_memory_that_a_foreign_process_is_giving_back_is_no_peak(node):
    run, ours = node.run("job"), (of("job"), 3000, None)
    node.steady(3, 0.0, [ours, (Origin(None, T0 - 5), 40000, None)])
    node.read(T0 + 4, 0.0, [ours], used=43000)
    node.steady(3, 0.0, [ours], start=T0 + 4)
    assert usage_of(run, T0 + 7).memory == 3000


@pytest.mark.parametrize("seen_before", [True, False])
def test_an_idle_devices_own_memory_is_no_jobs(node, seen_before):
    if seen_before:
        node.read(T0 - 1, 0.0, used=26)
    run = node.run("job")
    node.steady(3, 0.5, [(of("job"), 1000, None)], used=1026)
    node.steady(3, 0.5, [(of("job"), 1000, None)], used=6026, start=T0 + 3)
    assert usage_of(run, T0 + 6).memory == 6000, "1000 listed and 5000 managed"


def test_sharers_that_the_driver_cannot_split_get_memory_and_a_reason(node):
    first, second = node.run("first"), node.run("second", T0 + 2)
    node.steady(2, 0.3, [(of("first"), 100, None)])
    node.steady(20, 0.8, [(of("first"), 100, None), (of("second"), 200, None)], start=T0 + 2)
    for run, memory in (first, 100), (second, 200):
        usage = usage_of(run, T0 + 22)
        assert (usage.average, usage.memory, usage.reason, usage.coverage) == (None, memory, "shared", 0)


def test_a_process_that_either_sharer_might_own_is_given_to_neither(node):
    runs = node.run("first"), node.run("second")
    node.steady(10, 0.8, [(Origin(None, T0 + 1, UID), 500, 0.8)])
    assert [usage_of(run, T0 + 10)[3:5] for run in runs] == [(None, None)] * 2


def test_the_only_mps_client_gets_its_servers_work(node):
    run, server = node.run("job"), Origin(None, T0 - 100, 0, name="nvidia-cuda-mps")
    node.steady(10, 0.7, [(server, 30, 0.7), (of("job"), 1000, 0.0, "mps")])
    assert usage_of(run, T0 + 10)[3:5] == (approx(0.7), 1000)


def test_the_pause_for_a_checkpoint_is_left_out(node):
    run = node.run("job")
    node.steady(10, 1.0)
    run.timeline.stop(T0 + 10)
    node.steady(30, 0.0, start=T0 + 10)
    node.steady(2, 0.5, start=T0 + 40)
    node.ledger.resume(run, T0 + 40)
    node.steady(8, 0.5, start=T0 + 42)
    usage = usage_of(run, T0 + 50)
    assert (usage.seconds, usage.average, usage.coverage) == (20, approx(0.75), approx(1))


def test_energy_is_the_boards_times_the_share_and_needs_most_of_the_run(node):
    run = node.run("job", share=0.25)
    node.steady(10, 0.5, more={"power": 200})
    assert usage_of(run, T0 + 10).energy == approx(500)
    node.steady(30, 0.5, start=T0 + 10)
    assert usage_of(run, T0 + 40).energy is None


def test_managed_memory_that_may_be_a_newcomers_is_not_the_jobs(node):
    node.read(T0 - 1, 0.0)
    run = node.run("job")
    node.steady(5, 0.0, [(of("job"), 3000, None), (Origin(None, T0 + 1, UID + 1), 300, None)], used=43300)
    assert (usage_of(run, T0 + 5).memory, usage_of(run, T0 + 5).reason) == (3000, "shared")


def test_a_peak_may_hide_in_a_gap_that_the_ring_covers(node):
    run = node.run("job")
    node.steady(3, 0.5, [(of("job"), 500, None)])
    node.read(T0 + 12, 0.5, [(of("job"), 500, None)], length=9)
    assert (usage_of(run, T0 + 12).coverage, usage_of(run, T0 + 12).reason) == (1, "partial")


@pytest.mark.parametrize(("seconds", "reason"), [(3, None), (8, LOST)])
def test_a_peak_may_hide_in_a_fault_that_is_a_small_part_of_the_run(node, seconds, reason):
    run, holder = node.run("job"), [(of("job"), 100, None)]
    node.steady(300, 0.5, holder)
    node.steady(seconds, start=T0 + 300, health=LOST)
    node.steady(300, 0.5, holder, start=T0 + 300 + seconds)
    assert usage_of(run, T0 + 600 + seconds).reason == reason


def test_a_failed_listing_does_not_hand_the_job_a_foreign_process(node):
    run = node.run("job")
    node.steady(30, 0.8, [(of("job"), 3000, 0.5), (Origin(None, T0 - 5), 40000, 0.3)])
    for second in 31, 32:
        spans = {"utilization": (Span(T0 + second - 1, T0 + second, 0.8),)}
        node.ledger.add(Reading("a", T0 + second, spans, {"memory_used": 43000}), {})
    assert usage_of(run, T0 + 32)[3:5] == (approx(0.5), 3000)


def test_an_allocation_between_the_two_calls_does_not_move_the_baseline(node):
    node.read(T0 - 1, 0.0, used=869)
    run = node.run("job")
    node.steady(2, 0.5, [(of("job"), 1000, None)], used=1869)
    node.read(T0 + 3, 0.5, [(of("job"), 2000, None)], used=1869)
    node.steady(2, 0.5, [(of("job"), 2000, None)], used=2869, start=T0 + 3)
    assert usage_of(run, T0 + 5).memory == 2000


def test_what_an_empty_slice_has_in_use_is_not_the_jobs(node):
    run = node.run("job", parent="board")
    node.steady(3, 0.5, [(of("job"), 1000, None)], used=1249)
    assert usage_of(run, T0 + 3).memory == 1000


def test_an_empty_idle_device_is_idle_for_all_its_sharers(node):
    runs = node.run("first"), node.run("second")
    node.read(T0 + 1, 0.6)
    node.steady(30, 0.0, start=T0 + 1)
    assert [usage_of(run, T0 + 31).average for run in runs] == [0, 0]


SECONDS = 30
windows = st.tuples(st.floats(0, SECONDS - 1), st.floats(1, SECONDS))
fractions = st.floats(0, 1)
# Each second: whether it was read, whether it is read twice, and the device's and each process's use.
seconds = st.tuples(st.booleans(), st.booleans(), fractions, st.lists(fractions, min_size=4, max_size=4))


@given(
    st.lists(windows, min_size=1, max_size=3),
    st.lists(seconds, min_size=SECONDS, max_size=SECONDS),
    st.booleans(),
)
def test_sharers_never_get_more_than_the_device_did(windows, script, splits):
    node = Node()
    runs = [node.run(str(number), T0 + start) for number, (start, _) in enumerate(windows)]
    for run, (start, length) in zip(runs, windows):
        run.timeline.stop(min(T0 + start + length, T0 + SECONDS))
    for second, (was_read, repeated, busy, weights) in enumerate(script):
        end = T0 + second + 1
        owners = [run.identity.run for run in runs if run.timeline.lives_between(end - 1, end)] + ["no job's"]
        processes = [(of(owner), 100, weight if splits else None) for owner, weight in zip(owners, weights)]
        for _ in range(was_read + (was_read and repeated)):
            node.read(end, busy, processes)

    device_busy = sum(busy for was_read, _, busy, _ in script if was_read)
    usages = [usage_of(run, T0 + SECONDS + 10) for run in runs]
    charged = [
        u.idle_seconds * u.average / (1 - u.average) for u in usages if u.average and u.average < 0.999
    ]
    assert sum(charged) <= device_busy + 1e-6
    assert sum(run.holdings[0].total("utilization").amount for run in runs) <= device_busy + 1e-6
    for usage in usages:
        assert usage.average is None or 0 <= usage.average <= 1
        assert usage.average is not None or usage.reason
        assert usage.memory in (None, 100)


@given(st.integers(1, 4), st.lists(st.tuples(st.booleans(), fractions), min_size=5, max_size=60))
def test_time_not_measured_lowers_the_coverage_and_is_never_idle(gpus, script):
    node, script = Node(), [*script, (True, 0.5)]
    run = node.run("job", devices="abcd"[:gpus])
    for second, (was_read, busy) in enumerate(script):
        for device in "abcd"[:gpus]:
            node.read(T0 + second + 1, busy if was_read else None, device=device)
    read = [busy for was_read, busy in script if was_read]
    usage = usage_of(run, T0 + len(script))
    assert usage.average == approx(gpus * math.fsum(read) / len(read)) and usage.average <= gpus
    assert usage.idle_seconds == approx(gpus * (len(read) - math.fsum(read)), abs=1e-6)
    assert usage.coverage == approx(len(read) / len(script))
