"""The scheduler, against a made-up driver whose calls take a known time."""

import pytest

from condor_gpu_monitor.node.sampling.poll_scheduler import PollScheduler, PollTask
from condor_gpu_monitor.node.sampling.states import BoardState

CALLS = {PollTask.LIST: 1, PollTask.MEMORY: 1, PollTask.LOOK: 3, PollTask.READ: 8, PollTask.THOROUGH: 18}


class Bench:
    def __init__(self, boards=8, latency=0.0001):
        self.scheduler, self.now, self.latency = PollScheduler("nvml"), 100.0, latency
        self.names = [f"nvidia:{number}" for number in range(boards)]
        self.done = []  # the time, the board and the task
        self.serve()

    def serve(self, until=float("inf"), stuck=()):
        while self.now < until and (chosen := self.scheduler.take(self.now)):
            schedule, task = chosen
            if schedule.name in stuck:
                self.scheduler.set_aside(schedule, self.now)
                self.now += 0.3
                continue
            self.done.append((self.now, schedule.name, task))
            self.now += CALLS[task] * self.latency
            if task is PollTask.LIST:
                self.scheduler.note_listed(self.names, self.now)
            self.scheduler.finish(schedule, task, self.now)

    def poll(self, seconds, every=1.6, stuck=()):
        """Returns whether the whole driver was hung at the end."""
        began, self.done = self.now, []
        for number in range(round(seconds / every)):
            self.now = max(self.now, began + number * every)
            for schedule in self.scheduler.schedules.values():
                schedule.wants_look = True
                schedule.wants_thorough |= number % 5 == 0
            self.serve(began + (number + 1) * every, stuck)
            all_hung = self.scheduler.mark_hung(self.now)
        return all_hung

    def longest_gap(self, *tasks):
        times = [
            [time for time, board, task in self.done if board == n and task in tasks] for n in self.names
        ]
        return max(later - earlier for own in times for earlier, later in zip(own, own[1:]))

    def hung(self):
        return [
            name for name, schedule in self.scheduler.schedules.items() if schedule.state is BoardState.HUNG
        ]


def test_a_quick_driver_gets_all_that_is_asked():
    bench = Bench()
    bench.poll(16)
    tasks = [task for _, name, task in bench.done if name == "nvidia:3"]
    assert tasks == [PollTask.THOROUGH, *[PollTask.LOOK] * 4] * 2 and not bench.scheduler.over_budget


@pytest.mark.parametrize(
    ("latency", "every", "most"),
    [(0.003, 0.5, 0.27), (0.01, 1.6, 0.27), (0.02, 1.6, 0.37), (0.05, 1.6, 0.75)],
)
def test_a_slow_driver_is_spared_but_no_peak_or_sample_is_lost(latency, every, most):
    bench = Bench(latency=latency)
    bench.poll(40, every)
    bench.poll(160, every)
    assert sum(CALLS[task] for *_, task in bench.done) * latency / 160 < most
    assert bench.longest_gap(*PollTask) < 2.4
    assert bench.longest_gap(PollTask.READ, PollTask.THOROUGH) < 11
    assert bench.longest_gap(PollTask.THOROUGH) < 8 * 10, "at least one board in each turn of the ring"


@pytest.mark.parametrize("polls", range(25, 31))
def test_runs_that_end_together_on_a_slow_driver_lose_no_samples(polls):
    bench = Bench(latency=0.05)
    bench.poll(polls * 1.6)
    before = bench.done[-60:]
    for schedule in bench.scheduler.schedules.values():
        schedule.urgent = True
    bench.poll(24)
    assert {name for _, name, task in bench.done if task is PollTask.THOROUGH} == set(bench.names)
    bench.done = before + bench.done
    assert bench.longest_gap(PollTask.READ, PollTask.THOROUGH) < 11.8


def test_a_driver_that_recovers_gets_all_again():
    bench = Bench(latency=0.05)
    bench.poll(40)
    assert bench.scheduler.over_budget
    bench.latency = 0.0001
    bench.poll(16)
    assert not bench.scheduler.over_budget


def test_a_runs_end_comes_before_a_round():
    bench = Bench()
    for schedule in bench.scheduler.schedules.values():
        schedule.wants_thorough = True
    bench.scheduler.schedules["nvidia:7"].urgent = True
    schedule, task = bench.scheduler.take(bench.now)
    assert (schedule.name, task) == ("nvidia:7", PollTask.THOROUGH)


def test_what_is_asked_of_a_busy_board_is_done_when_it_returns():
    bench = Bench(boards=1)
    bench.poll(1.6, stuck=["nvidia:0"])
    schedule = bench.scheduler.schedules["nvidia:0"]
    schedule.urgent = True
    assert bench.scheduler.take(bench.now) is None
    bench.scheduler.finish(schedule, PollTask.READ, bench.now)
    assert bench.scheduler.take(bench.now) == (schedule, PollTask.THOROUGH)


@pytest.mark.parametrize("stuck", [["nvidia:2"], ["nvidia:0", "nvidia:1"]])
def test_a_board_that_others_overtake_is_hung_after_five_seconds(stuck):
    bench = Bench()
    assert not bench.poll(4.8, stuck=stuck) and bench.hung() == []
    assert not bench.poll(6.4, stuck=stuck) and bench.hung() == stuck
    assert not bench.poll(64, stuck=stuck)


def test_behind_a_held_lock_none_is_hung_until_all_are_and_few_threads_queue():
    bench = Bench(boards=16)
    assert not bench.poll(16, stuck=bench.names) and bench.hung() == []
    assert len(bench.scheduler.aside) <= 6
    assert bench.poll(8, stuck=bench.names)


def test_a_driver_has_a_minute_to_start():
    scheduler = PollScheduler("nvml")
    schedule, _ = scheduler.take(0.0)
    scheduler.set_aside(schedule, 0.0)
    assert not scheduler.mark_hung(59.0) and not scheduler.settled
    assert scheduler.mark_hung(61.0) and scheduler.settled
