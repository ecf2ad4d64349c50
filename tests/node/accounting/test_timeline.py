"""A run's timeline, from readings to the rows that a reader of its ad gets."""

import random

import pytest
from pytest import approx

from condor_gpu_monitor.common.attributes.job import job_attributes
from condor_gpu_monitor.common.attributes.timeline import encode
from condor_gpu_monitor.common.attributes.timeline_reading import timeline_of
from condor_gpu_monitor.common.model import Span
from condor_gpu_monitor.node.accounting.steps import steps_of
from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.accounting.node import T0, Node, of
from tests.node.accounting.schedule import START, Load, Play, Step, Trouble
from tests.node.accounting.test_schedules import random_load, random_troubles

LONGEST = 750


def published(run, now):
    """The steps, with starts on the monitor's clock. They are held to the ad's other figures."""
    usage = usage_of(run, now)
    ad = {name.lower(): value for name, value in job_attributes(usage, False, now, 0).items()}
    ad["gpusdetailusage"] = {name: it for name, it in ad["gpusdetailusage"].items() if it is not None}
    steps = steps_of(run, usage, now)
    if steps is None:
        assert (usage.average, usage.memory) == (None, None)
        return []
    ad["gpustimelineusage"] = text = encode(steps, 0)
    rows = timeline_of(ad).steps
    assert len(text) + len("170000") <= LONGEST
    assert len(rows) >= (30 if usage.seconds >= 60 else 1)
    assert [row.start for row in rows[1:]] == approx([row.start + row.seconds for row in rows[:-1]])
    assert max((row.memory for row in rows if row.memory is not None), default=None) == ad["gpusmemoryusage"]
    measured = [row for row in rows if row.average is not None]
    seconds = sum(row.seconds for row in measured)
    mean = sum(row.average * row.seconds for row in measured) / seconds if seconds else None
    assert mean == approx(ad["gpusaverageusage"], abs=len(run.holdings) * (0.001 + 0.005 / (seconds or 1)))
    return rows


def uses(rows):
    return [row.average for row in rows]


def test_a_late_batch_is_spread_over_its_steps(node):
    run = node.run("a")
    spans = Span(T0, T0 + 2.5, 0.0), Span(T0 + 2.5, T0 + 6, 1.0), Span(T0 + 6, T0 + 8, 0.25)
    node.read(T0 + 8, None, [(of("a"), 100, None)], spans={"utilization": spans})
    assert uses(published(run, T0 + 8)) == [0, 0, 0.5, 1, 1, 1, 0.25, 0.25]


def test_memory_stays_as_last_seen_between_looks(node):
    run = node.run("a")
    node.read(T0 + 0.5, 0.5, [(of("a"), 100, None)], length=0.5)
    for time in 2.1, 3.7:
        node.ledger.note_as_expected("a", T0 + time)
    node.read(T0 + 5.3, 0.5, [(of("a"), 900, None)], length=4.8)
    node.read(T0 + 6.9, 0.5, [(of("a"), 300, None)], length=1.6)
    node.read(T0 + 14.5, 0.5, [(of("a"), 300, None)], length=7.6)
    memory = [row.memory for row in published(run, T0 + 14.5)]
    assert memory == [100] * 5 + [900, 900] + [None] * 7 + [300]


def test_a_suspension_that_is_found_late_is_missing_but_keeps_its_memory(node):
    run = node.run("a")
    node.steady(4, 1.0, [(of("a"), 500, None)])
    node.steady(3, 0.0, [(of("a"), 500, None)], start=T0 + 4)
    node.ledger.suspend(run, T0 + 4)
    node.steady(2, 1.0, [(of("a"), 500, None)], start=T0 + 7)
    node.ledger.unsuspend(run, T0 + 7)
    rows = published(run, T0 + 9)
    assert uses(rows) == [1] * 4 + [None] * 3 + [1] * 2
    assert {row.memory for row in rows[1:]} == {500}


def test_the_time_between_checkpoints_is_missing(node):
    run = node.run("a")
    node.steady(3, 0.5, [(of("a"), 500, None)])
    run.stop(T0 + 2.5)
    node.steady(3, 0.0, start=T0 + 3)
    node.ledger.resume(run, T0 + 6.25)
    node.steady(2, 1.0, [(of("a"), 200, None)], start=T0 + 6)
    rows = published(run, T0 + 8)
    assert [(row.seconds, row.average) for row in rows] == [
        *[(1, 0.5)] * 2,
        *[(0.5, 0.5), (0.5, None)],
        *[(1, None)] * 3,
        *[(0.25, None), (0.75, 1), (1, 1)],
    ]
    assert [row.memory for row in rows[4:7]] == [None] * 3


def test_a_share_that_cannot_be_split_is_missing(node):
    run, _ = node.run("a", share=0.5), node.run("b", share=0.5)
    for second in range(1, 41):
        weights = (None, None) if second in (11, 12) else (1, 3)
        node.read(T0 + second, 0.8, [(of("a"), 100, weights[0]), (of("b"), 700, weights[1])])
    assert uses(published(run, T0 + 40)) == [0.2] * 10 + [None] * 2 + [0.2] * 28


@pytest.mark.parametrize(("latest", "expected"), [(0.5, [0.5] * 26), (0.0, [0.5] * 10 + [0] * 10)])
def test_samples_still_in_the_driver_are_carried_forward_only_in_a_steady_run(node, latest, expected):
    run = node.run("a")
    node.steady(10, 0.5, [(of("a"), 100, None)])
    node.steady(10, latest, [(of("a"), 100, None)], start=T0 + 10)
    for time in 21.5, 23, 24.5, 25.9:
        node.ledger.note_as_expected("a", T0 + time)
    assert uses(published(run, T0 + 26)) == expected


@pytest.mark.parametrize("kind", ["restart", "kill"])
def test_it_survives_a_restart(kind):
    load = Load([Step(40, 0, 100), Step(60, 0.9, 9000), Step(40, 0.3, 500)])
    play = Play(load, [Trouble(kind, START + 39, 2), Trouble(kind, START + 120, 2)])
    rows = published(play.run, play.now)
    assert uses(rows) == approx([0] * 20 + [0.9] * 30 + [0.3] * 20, abs=0.05)
    # Nothing replays the memory of the round that a kill cuts short.
    assert [rows[number].memory for number in (0, 13, 22, 48, 52, 69)] == [100, 100, 9000, 9000, 500, 500]


def test_whatever_befalls_the_monitor_each_step_is_true_or_missing():
    for seed in range(70):
        print("seed", seed)
        chance = random.Random(seed)
        load = random_load(chance)
        play = Play(load, random_troubles(chance, load), latency=chance.choice([0, 0.03, 0.4]))
        rows = published(play.run, play.now) if play.run else []
        for row in rows if not play.clock_steps else ():
            if row.average is not None and row.seconds == int(row.seconds):
                true = load.busy(row.start, row.start + row.seconds) / row.seconds
                assert row.average == approx(true, abs=0.1)


def test_several_gpus_sharers_gaps_and_suspensions_keep_to_the_runs_figures():
    for seed in range(40):
        print("seed", seed)
        chance, node = random.Random(seed), Node()
        devices = "abc"[: chance.randint(1, 3)]
        run, now = node.run("a", devices=devices), T0
        other_runs = [(of("b"), 50, 1)] if chance.random() < 0.3 and node.run("b") else []
        for _ in range(chance.choice([3, 20, 100])):
            length = chance.uniform(0.2, 8)
            now += length
            for device in devices:
                weight = None if chance.random() < 0.03 else chance.randint(1, 4)
                processes = [(of("a"), chance.uniform(1, 80000), weight), *other_runs * (device == "a")]
                busy = chance.choice([None, 0, 1, *[chance.random()] * 5])
                node.read(now, busy, processes, device=device, length=length)
            event, when = chance.random(), now - chance.uniform(0, 3)
            if run.timeline.end is not None:
                node.ledger.resume(run, when)
            elif run.timeline.suspended and event < 0.5:
                node.ledger.unsuspend(run, when)
            elif event < 0.1 and now > T0 + 10:
                node.ledger.suspend(run, when) if event < 0.06 else run.stop(when)
            if event > 0.9:
                published(run, now)
        published(run, now)


def test_thirty_days_on_eight_gpus_with_a_gap_in_every_step_stay_within_the_size(node):
    run, hours = node.run("a", devices="abcdefgh"), 30 * 24
    for hour in range(3, hours + 1, 3):
        for device in "abcdefgh":
            busy, mib = (1.0, 140_000) if hour <= hours / 2 else (0.25, 35_000)
            node.read(T0 + hour * 3600, busy, [(of("a"), mib, None)], device=device, length=2 * 3600)
    rows = [row for row in published(run, T0 + hours * 3600) if row.average is not None]
    assert len(rows) == 80
    assert {(row.average, row.memory) for row in rows[:39]} == {(8, 140_000)}
    assert {(row.average, row.memory) for row in rows[40:]} == {(2, 35_000)}
