"""When the sampler polls, and what it asks for, with the test in the worker's place."""

import pytest
from pytest import approx

from condor_gpu_monitor.common.model import Device, Reading
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.sampling import sampler as product
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.messages import Report
from condor_gpu_monitor.node.sampling.pace import AWAITED
from tests.node.sampling.rig import Listener


class Link:
    """It answers at once: with a reading unless the GPU is `steady`, and has been given an expectation."""

    steady = over_budget = holds_driver = False
    keeps_up = True

    def __init__(self, loop, log, settings, on_report, on_loss, before_start):
        self.polls, self._loop, self._on_report = [], loop, on_report

    def poll(self, quick=(), thorough=(), expected=None, urgent=()):
        self.polls.append((self._loop.now, bool(thorough), bool(expected)))
        report = Report()
        report.boards = {"nvidia:0": (Device("GPU-1", "T4", "nvidia"),)}
        report.complete, report.settled, report.over_budget = self.keeps_up, True, self.over_budget
        if self.steady and expected and not thorough:
            report.as_expected = {"GPU-1": self._loop.now}
        else:
            report.readings = [Reading("GPU-1", self._loop.now)]
        self._loop.post(lambda: self._on_report(report))

    def stop(self):
        pass


@pytest.fixture
def rig(loop, monkeypatch):
    monkeypatch.setattr(product, "WorkerLink", Link)

    class Rig:
        inventory = Inventory(loop.log, {}, loop.now)
        heard = Listener(inventory)
        sampler = product.Sampler(loop, loop.log, Settings(), inventory, heard)
        link = sampler._worker

        def polls(seconds):
            loop.advance(3)
            Rig.link.polls.clear()
            loop.advance(seconds)
            return Rig.link.polls

    Rig.heard.expected = {"GPU-1": (0.5, 1.0)}
    Rig.sampler.start()
    return Rig


def gaps(times):
    return sorted({round(later - earlier, 3) for earlier, later in zip(times, times[1:])})


@pytest.mark.parametrize(
    ("steady", "over_budget", "start", "gap"),
    [
        (False, False, 990, 1),
        (False, False, 0, 1.6),
        (True, False, 990, 1.6),
        (True, False, AWAITED, 0.5),
        (False, True, AWAITED, 1.6),
    ],
    ids=["changing", "changing but old", "steady", "about to start", "slow driver"],
)
def test_time_between_polls(rig, loop, steady, over_budget, start, gap):
    rig.link.steady, rig.link.over_budget, rig.heard.starts = steady, over_budget, {"GPU-1": start}
    loop.advance(5)
    assert gaps([time for time, *_ in rig.polls(30)]) == [approx(gap)]


def test_a_slow_driver_that_never_catches_up_is_polled_less_often(rig, loop):
    rig.link.over_budget, rig.link.keeps_up, rig.heard.starts = True, False, {"GPU-1": AWAITED}
    assert gaps([time for time, *_ in rig.polls(30)]) == [approx(1.6)]


def test_a_young_run_is_read_at_each_poll_for_eight_seconds(rig, loop):
    start = loop.now
    rig.link.steady, rig.heard.starts = True, {"GPU-1": start}
    assert {(time - start < 8, expected) for time, _, expected in rig.polls(20)} == {
        (True, False),
        (False, True),
    }


@pytest.mark.parametrize(("jobs", "shortest"), [(0, 4.5), (8, 8.2), (100, 8.2)])
def test_rounds_keep_the_snapshot_under_ten_seconds_old(rig, jobs, shortest):
    rig.link.steady, rig.heard.starts = True, dict.fromkeys(range(jobs), 0)
    between = gaps([time for time, thorough, _ in rig.polls(100) if thorough])
    assert shortest <= between[0] and between[-1] < 10


def test_a_paused_monitor_asks_nothing_and_its_rounds_go_on(rig, loop):
    rig.sampler.set_paused(True)
    rig.sampler.look_at(["GPU-1"])
    assert rig.polls(20) == [] and loop.now - rig.heard.rounds[-1][0] < 6
    assert rig.inventory.states["GPU-1"].health == "paused"
