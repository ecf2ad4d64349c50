"""Whatever befalls the monitor, each figure is within its tolerance, or undefined, or has a reason."""

import random

import pytest
from pytest import approx

from tests.node.accounting.schedule import BUSY_WATTS, IDLE_WATTS, START, Load, Play, Step, Trouble

# The last four carry energy over seconds whose samples a kill or a step of the clock has lost.
SEEDS = [*range(200), 674, 1457, 1665, 4424]


def random_load(chance):
    longest = chance.choice([1, 4, 15, 30])
    return Load(
        [
            Step(
                chance.uniform(0.7, longest),
                chance.choice([0, 1, chance.random()]),
                chance.randrange(1, 9000),
            )
            for _ in range(chance.randint(3, 5))
        ]
    )


def random_troubles(chance, load):
    troubles = []
    for _ in range(chance.choice([1, 1, 2, 3])):
        kind = chance.choice(["stall", "restart", "kill", "clock"])
        time = chance.choice([chance.uniform(START - 2, load.end + 1), load.end - chance.uniform(0, 2)])
        seconds = chance.uniform(0.3, chance.choice([1.5, 3, 6, 25]))
        troubles.append(Trouble(kind, time, seconds * (chance.choice([-1, 1]) if kind == "clock" else 1)))
    return troubles


def check(usage, load, unseen=0.0):
    """`unseen` seconds at the run's end are allowed for, beside the accuracy of docs/accounting.md."""
    seconds, busy = load.end - START, load.busy(START, load.end)
    # The samples at a run's two edges are partly of the time outside it.
    slack = 0.5 + 0.02 * seconds + 0.1 + unseen
    if usage.energy is not None and not (usage.reason and "energy-estimated" in usage.devices[0].reasons):
        joules_slack = (0.5 + 0.05 * seconds + unseen) * (IDLE_WATTS + BUSY_WATTS)
        assert usage.energy == approx(load.joules(START, load.end), abs=joules_slack)
    if usage.reason:
        return
    assert usage.seconds == approx(seconds, abs=slack)
    assert usage.average == approx(busy / seconds, abs=slack / seconds)
    assert usage.idle_seconds == approx(seconds - busy, abs=slack)
    promised = usage.devices[0].memory_gap or 2
    assert promised <= 5
    held = [step.memory for step in load.steps if step.seconds > promised]
    assert max(held, default=0) <= usage.memory <= max(step.memory for step in load.steps)


def test_no_figure_is_wrong_without_a_reason():
    reasons = []
    for seed in SEEDS:
        chance = random.Random(seed)
        load = random_load(chance)
        play = Play(load, random_troubles(chance, load), latency=chance.choice([0, 0.03, 0.4]))
        if play.last:
            print("seed", seed)
            check(play.last, load, play.late_by)
            # The hook can't know what happened since the last poll.
            check(play.at_exit, load, play.late_by + min(2.4, 0.8 + 0.225 * (load.end - START)))
            reasons.append(play.last.reason)
    assert min(reasons.count(None), reasons.count("partial")) > len(SEEDS) / 5


def test_an_undisturbed_run_has_every_figure_and_no_reason():
    for seed in SEEDS[:60]:
        chance = random.Random(seed)
        load = random_load(chance)
        play = Play(load, latency=chance.choice([0, 0.03, 0.4]))
        for usage in play.at_exit, play.last:
            assert (usage.reason, usage.devices[0].memory_gap) == (None, None), seed
            assert None not in (usage.average, usage.memory, usage.energy, usage.idle_seconds), seed
        check(play.last, load)


@pytest.mark.parametrize("kind", ["restart", "kill"])
def test_a_restart_of_two_seconds_costs_nothing(kind):
    load = Load([Step(3, 0.9, 9000), Step(27, 0.3, 500)])
    for second in range(1, 26, 2):
        usage = Play(load, [Trouble(kind, START + second + 0.3, 2)]).last
        assert (usage.reason, usage.energy) == (None, approx(load.joules(START, load.end), rel=0.01)), second
        check(usage, load)


def test_a_stall_of_3_4_seconds_through_a_peak_of_2_5():
    load = Load([Step(20, 0.5, 1000), Step(2.5, 0.5, 9000), Step(20, 0.5, 1000)])
    usage = Play(load, [Trouble("stall", START + 19.5, 3.4)]).last
    assert (usage.memory, usage.reason, usage.average) == (1000, "partial", approx(0.5, abs=0.01))


def test_a_restart_during_a_job_of_two_seconds():
    load = Load([Step(0.5, 0.1, 100), Step(1.5, 0.9, 4000)])
    outlasted = Play(load, [Trouble("restart", START + 0.3, 1.2)]).last
    assert (outlasted.average, outlasted.memory, outlasted.reason) == (approx(0.7, abs=0.05), 4000, None)
    ended = Play(load, [Trouble("restart", START + 0.3, 2)])
    assert (ended.at_exit.reason, ended.last.reason, ended.last.energy) == (
        "not-measured",
        "not-measured",
        None,
    )
