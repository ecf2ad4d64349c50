"""When a run's processes lived, and when they were suspended.

A self-checkpointing job stops and starts again within one run. A run *works* while it lives and is not
suspended.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from condor_gpu_monitor.common.model import Span

FOREVER = float("inf")
# No reading reaches further back than this.
_MEMORY = 120.0

Interval = tuple[float, float]


def overlap(intervals: Iterable[Interval], start: float, end: float) -> float:
    seconds = 0.0
    for first, last in intervals:
        if first < end and start < last and start < end:
            seconds += (last if last < end else end) - (first if first > start else start)
    return seconds


def clip(spans: Iterable[Span], intervals: Sequence[Interval], after: float) -> list[Span]:
    """The parts of `spans` that lie in `intervals`, from `after` on."""
    return [
        Span(max(start, first, after), min(end, last), value)
        for start, end, value in spans
        for first, last in intervals
        if min(end, last) > max(start, first, after)
    ]


class ProcessTimeline:
    def __init__(self, start: float) -> None:
        self.intervals: list[Interval] = [(start, FOREVER)]
        self.suspensions: list[Interval] = []  # each lies within an interval
        # Of the intervals and the suspensions that are too old to be kept.
        self.earlier_seconds = self.earlier_suspended = 0.0

    @property
    def end(self) -> float | None:
        """When the run's process exited. None while it lives, suspended or not."""
        end = self.intervals[-1][1]
        return None if end == FOREVER else end

    @property
    def suspended(self) -> bool:
        return bool(self.suspensions) and self.suspensions[-1][1] == FOREVER

    def stop(self, time: float) -> float:
        """Record the process's exit, and return the time that took effect, which keeps events in order.

        `resume`, `suspend` and `unsuspend` return the same.
        """
        start = self.intervals[-1][0]
        time = max(time, start)
        self.intervals[-1] = start, time
        self.suspensions = [(first, min(last, time)) for first, last in self.suspensions if first < time]
        return time

    def resume(self, time: float) -> float:
        if self.end is None:
            self.stop(time)
        time = max(time, self.intervals[-1][1])
        self.intervals.append((time, FOREVER))
        self.earlier_seconds += _forget(self.intervals, time)
        return time

    def suspend(self, time: float) -> float:
        time = max(time, self.intervals[-1][0], *[last for _, last in self.suspensions[-1:]])
        self.suspensions.append((time, FOREVER))
        self.earlier_suspended += _forget(self.suspensions, time)
        return time

    def unsuspend(self, time: float) -> float:
        start = self.suspensions[-1][0]
        self.suspensions[-1] = start, max(time, start)
        return max(time, start)

    def working(self) -> Sequence[Interval]:
        if not self.suspensions:
            return self.intervals
        found = []
        for start, end in self.intervals:
            for first, last in self.suspensions:
                if start <= first < end:
                    found.append((start, first))
                    start = last
            found.append((start, end))
        return [(start, end) for start, end in found if start < end]

    def lives_between(self, start: float, end: float) -> bool:
        return any(first <= end and start <= last for first, last in self.intervals)

    def lived_until(self, time: float) -> float:
        return self.earlier_seconds + overlap(self.intervals, -FOREVER, time)

    def suspended_until(self, time: float) -> float:
        return self.earlier_suspended + overlap(self.suspensions, -FOREVER, time)

    def worked_until(self, time: float) -> float:
        return self.lived_until(time) - self.suspended_until(time)

    def worked_between(self, start: float, end: float) -> float:
        return overlap(self.working(), start, end)


def _forget(intervals: list[Interval], now: float) -> float:
    """Drop the intervals that no reading can reach any more, and return their seconds."""
    seconds = 0.0
    while intervals[0][1] < now - _MEMORY:
        start, end = intervals.pop(0)
        seconds += end - start
    return seconds
