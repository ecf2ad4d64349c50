"""Keeps one job's `.update.ad` current, and touches it as little as that allows."""

from __future__ import annotations

from collections.abc import Callable

from condor_gpu_monitor.common.attributes.job import NOT_MEASURED
from condor_gpu_monitor.common.attributes.text import lines
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.monitor.delivery.carriers import Carrier
from condor_gpu_monitor.node.runtime.loop import Loop

# If the last figures don't arrive, those in the file lack at most this part of the run.
_LAG, _SHORTEST_GAP, _LONGEST_GAP = 0.5, 1.0, 300.0
# Until the file takes our lines, the wait between tries is this part of the time spent trying.
_PATIENCE, _SHORTEST_WAIT, _LONGEST_WAIT = 0.2, 0.004, 30.0


class JobFile:
    """`may_create()` says whether a new file in the folder would disturb no job."""

    def __init__(self, loop: Loop, carrier: Carrier, starter: int, may_create: Callable[[], bool]) -> None:
        self._loop, self._carrier, self._starter, self._may_create = loop, carrier, starter, may_create
        self._timer = f"file of {starter}"
        self._text = ""
        self._written_at = float("-inf")
        self._failing_since: float | None = None

    @property
    def is_reached(self) -> bool:
        return self._carrier.reaches(self._starter)

    def clear(self) -> None:
        """Overrule what an earlier run or the job's owner left in its ad."""
        self._text = lines(NOT_MEASURED)
        self._append()

    def is_due(self, run_seconds: float, now: float) -> bool:
        return now - self._written_at >= min(max(_LAG * run_seconds, _SHORTEST_GAP), _LONGEST_GAP)

    def write(self, text: str) -> None:
        self._text, self._written_at, self._failing_since = text, clock.now(), None
        self._append()

    def close(self) -> None:
        self._loop.cancel(self._timer)
        self._carrier.forget(self._starter)

    def _append(self) -> None:
        self._carrier.append(self._starter, self._text, self._may_create())
        # The courier answers later, and may lose the request.
        if not self._is_done():
            self._check_later()

    def _is_done(self) -> bool:
        return self._carrier.is_ready and self.is_reached

    def _check_later(self) -> None:
        now = clock.now()
        self._failing_since = self._failing_since or now
        wait = min(max(_PATIENCE * (now - self._failing_since), _SHORTEST_WAIT), _LONGEST_WAIT)
        self._loop.at(self._timer, now + wait, self._check)

    def _check(self) -> None:
        if self._is_done():
            self._failing_since = None
        elif self._carrier.is_ready:
            self._append()
        else:
            self._check_later()
