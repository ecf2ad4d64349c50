"""Keeps the inventory current: it decides when to poll, asks the worker, and hands on what comes back."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, PAUSED, Reading
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.messages import Report
from condor_gpu_monitor.node.sampling.pace import SLOWEST_POLL, Pace, near_an_edge, round_seconds
from condor_gpu_monitor.node.sampling.worker_link import EVERYTHING, WorkerLink

# A round ends without the readings that are this late.
_ROUND_PATIENCE = 1.5
# The first round has no earlier counters to take differences from, so the second comes soon.
_SECOND_ROUND = 0.3


class Listener(Protocol):
    """What the sampler asks of the monitor, and tells it. All of it runs on the loop."""

    def before_poll(self, now: float) -> None:
        """Called every 0.5 to 1.6 s, also during a pause and however slow the driver is."""

    def job_starts(self) -> Mapping[str, float]:
        """By device id, when its youngest job started, or `pace.AWAITED` if one is about to."""

    def job_count(self) -> int:
        """The number of jobs on the node."""

    def expectations(self, tolerance: float) -> Mapping[str, tuple[float, float]]:
        """By device id, the fields of `model.Expectation`. A device that is left out is always read."""

    def take_readings(self, readings: Sequence[Reading]) -> None:
        """Receive new readings, which the inventory has already. There may be none."""

    def take_as_expected(self, looks: Mapping[str, float]) -> None:
        """These devices had no news at these times. Their next readings cover the time until then."""

    def forget_device(self, device_id: str) -> None:
        """Called when a device has left the inventory."""

    def poll_ended(self) -> None:
        """Called when the worker has answered a request."""

    def round_ended(self) -> None:
        """Called when every device has been read thoroughly, or is late, or the monitor is paused."""

    def before_worker_starts(self) -> None:
        """Called before a new worker loads our files."""


class Sampler:
    def __init__(
        self, loop: Loop, log: Log, settings: Settings, inventory: Inventory, listener: Listener
    ) -> None:
        self.paused = False
        self.warmed_up = False  # there has been a round with counters to take differences from
        self._loop, self._inventory, self._listener = loop, inventory, listener
        self._worker = WorkerLink(
            loop, log, settings, self._take_report, self._worker_lost, listener.before_worker_starts
        )
        self._pace = Pace()
        self._round_due = clock.now()
        self._round_asked: float | None = None
        self._told_let_go = self._had_news = False
        self._expected: Mapping[str, tuple[float, float]] | None = None  # until the next news

    @property
    def holds_driver(self) -> bool:
        """Whether a worker of ours may still have a driver open."""
        return self._worker.holds_driver

    def start(self) -> None:
        self._loop.attempt(self._tick)

    def close(self) -> None:
        self._worker.close()

    def look_at(self, device_ids: Collection[str]) -> None:
        """Read these devices thoroughly, now. It is for a run's start and end."""
        self._expected = None
        if device_ids and not self.paused:
            self._worker.poll(urgent=device_ids)

    def set_paused(self, paused: bool) -> None:
        """Let go of the drivers, or take them up again. Call it from `before_poll`."""
        if paused != self.paused:
            self.paused, self._expected = paused, None
            self._worker.stop()
            self._round_due = 0.0

    def _tick(self) -> None:
        now = clock.now()
        self._loop.at("tick", now + SLOWEST_POLL, self._tick)
        self._listener.before_poll(now)
        starts = self._listener.job_starts()
        young = near_an_edge(starts, now)
        youngest = now - max(starts.values(), default=float("-inf"))
        self._loop.soon("tick", self._pace.poll_seconds(youngest), self._tick)
        thorough: Collection[str] = ()
        if self._round_asked is not None and now > self._round_asked + _ROUND_PATIENCE:
            self._end_round()
        if now >= self._round_due:
            self._round_asked, self._round_due = now, now + round_seconds(self._listener.job_count())
            thorough = EVERYTHING
        if self.paused:
            self._listener.take_readings(self._inventory.fail_all(PAUSED, "the monitor is paused"))
            if self._round_asked is not None or self._told_let_go == self.holds_driver:
                self._end_round()
        else:
            if self._expected is None:
                self._expected = self._listener.expectations(self._pace.tolerance)
            self._worker.poll(
                EVERYTHING, thorough, {n: e for n, e in self._expected.items() if n not in young}
            )

    def _take_report(self, report: Report) -> None:
        inventory, listener = self._inventory, self._listener
        known, was_settled = set(inventory.states) if report.boards else set(), inventory.settled
        readings = inventory.absorb(report)
        listener.take_as_expected(report.as_expected)
        listener.take_readings(readings)
        if readings:
            self._had_news, self._expected = True, None
        # A worker that is polled too often completes no request, so any report counts.
        self._pace.over_budget = report.over_budget
        if report.complete:
            listener.poll_ended()
            steady = bool(report.as_expected) and not self._had_news
            if self._round_asked is None and steady != self._pace.steady:
                self._pace.steady, self._expected = steady, None
            self._had_news = False
        for gone in known - inventory.states.keys():
            listener.forget_device(gone)
        if inventory.settled and not was_settled:
            self._end_round()
            self.warmed_up, self._round_due = True, clock.now() + _SECOND_ROUND
        elif report.complete and inventory.settled and self._round_asked is not None:
            self._end_round()

    def _worker_lost(self, cause: str) -> None:
        self.warmed_up, self._expected = True, None
        self._listener.take_readings(self._inventory.fail_all(FAILING, cause))

    def _end_round(self) -> None:
        self._round_asked, self._told_let_go = None, self.paused and not self.holds_driver
        self._listener.round_ended()
