"""Reads the drivers once, through a worker process that is separate from the monitor's."""

from __future__ import annotations

import os

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, HUNG, OK
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.messages import Fault, Report
from condor_gpu_monitor.node.sampling.worker_link import EVERYTHING, WorkerLink
from condor_gpu_monitor.node.snapshot import read_snapshot

_POLL_EVERY = 0.4
# Counters need two readings, and a ring may take a second to move. DCGM takes longer to start.
_WATCH_SECONDS, _DCGM_WATCH_SECONDS = 1.5, 3.5
# The worker gives its verdict on a driver within a minute. The monitor may have one sooner.
_ASK_MONITOR_AFTER, _DEADLINE = 6.0, 70.0
_FRESH_SECONDS = 30.0


class _Probe:
    def __init__(self, settings: Settings) -> None:
        self.log = Log(os.devnull)
        self.inventory = Inventory(self.log, settings.device_map, clock.now())
        self._settings, self._loop, self._began = settings, Loop(self.log), clock.now()
        self._worker = WorkerLink(self._loop, self.log, settings, self._take, self._lose)
        self._settled_at: float | None = None

    def run(self) -> None:
        self._loop.at("deadline", self._began + _DEADLINE, self._loop.stop)
        self._loop.at("poll", self._began, self._poll)
        try:
            self._loop.run()
        finally:
            self._worker.close()
        for state in self.inventory.states.values():
            state.close_window(self._began)

    def _poll(self) -> None:
        self._loop.at("poll", clock.now() + _POLL_EVERY, self._poll)
        self._worker.poll(urgent=EVERYTHING)
        if self._settled_at is None and clock.now() - self._began > _ASK_MONITOR_AFTER:
            hung = _hung_for_the_monitor(self._settings.state_dir)
            if hung:
                self.inventory.sources.update(hung)
                self._loop.stop()

    def _take(self, report: Report) -> None:
        self.inventory.absorb(report)
        if not self.inventory.settled:
            return
        now = clock.now()
        self._settled_at = self._settled_at or now
        healthy = [state for state in self.inventory.states.values() if state.health == OK]
        enough = _DCGM_WATCH_SECONDS if self._settings.dcgm else _WATCH_SECONDS
        if all((state.updated or 0.0) > self._settled_at + enough for state in healthy):
            self._loop.stop()

    def _lose(self, cause: str) -> None:
        self.inventory.fail_all(FAILING, cause)
        self._loop.stop()


def _hung_for_the_monitor(state_dir: str) -> dict[str, Fault]:
    try:
        snapshot = read_snapshot(state_dir)
    except UserError:
        return {}
    if abs(clock.now() + clock.wall_offset() - snapshot["time"]) > _FRESH_SECONDS:
        return {}
    return {name: Fault(HUNG, s["error"]) for name, s in snapshot["sources"].items() if s["health"] == HUNG}


def probe(settings: Settings) -> tuple[Inventory, str | None]:
    """What the drivers show, and why the worker failed, if it did."""
    look = _Probe(settings)
    look.run()
    unanswered = None if look.inventory.sources else "the worker that reads the drivers did not answer"
    return look.inventory, look.log.problems.get("worker", unanswered)
