"""Scans for jobs' new processes between polls, so that short-lived ones on a shared GPU can be traced."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.monitor.tracking.tracer import Tracer
from condor_gpu_monitor.node.runtime.loop import Loop

# A process needs longer than this to set up a context on a GPU.
_EVERY = 0.1
_YOUNG_SECONDS, _AFTER_A_BRIEF_PROCESS = 10.0, 60.0
# It goes on until the next reading of a shared device is overdue.
_LASTS = 3.0
_MOST_AT_ONCE = 200


def newest_pid() -> int:
    """The pid that the kernel gave out last, or 0 where it doesn't say."""
    try:
        with open("/proc/loadavg", "rb", 0) as file:
            return int(file.read(200).rpartition(b" ")[2])
    except (OSError, ValueError):
        return 0


class ProcessScanner:
    def __init__(self, loop: Loop, tracer: Tracer) -> None:
        self._loop, self._tracer = loop, tracer
        self._until = 0.0
        self._last_pid = 0

    def follow(self, holders: Sequence[RunAccount]) -> None:
        """Go on scanning if `holders`, the runs that share a device, need it. Call it after each reading."""
        if len(holders) < 2:
            return
        now = clock.now()
        young = any(now - run.identity.start < _YOUNG_SECONDS for run in holders)
        if young or now - self._tracer.met_brief_process < _AFTER_A_BRIEF_PROCESS:
            self._loop.soon("process scan", _EVERY if now < self._until else 0.0, self._scan)
            self._until = now + _LASTS

    def _scan(self) -> None:
        newest, now = newest_pid(), clock.now()
        after = self._last_pid if self._last_pid <= newest else 0
        self._tracer.note_births(range(max(after, newest - _MOST_AT_ONCE) + 1, newest + 1), now)
        self._last_pid = newest
        if now < self._until:
            self._loop.soon("process scan", _EVERY, self._scan)
