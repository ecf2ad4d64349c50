"""Running sums of a metric over the time that was measured."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.model import Span
from condor_gpu_monitor.node.accounting.timeline import FOREVER, clip

RECENT_MINUTES = 20
# An end or a suspension is reported at most this late.
_REVOCABLE_SECONDS = 20.0


def integral(spans: Iterable[Span]) -> tuple[float, float]:
    """The sum of value times seconds over the spans, and the sum of their seconds."""
    amount = seconds = 0.0
    for start, end, value in spans:
        amount += value * (end - start)
        seconds += end - start
    return amount, seconds


class Total:
    def __init__(self) -> None:
        self.amount = 0.0  # value times seconds
        self.seconds = 0.0
        self.through = 0.0  # spans up to this time have been dealt with, charged or not
        self.latest: list[Span] = []  # what was charged lately; it is not saved

    def add(self, spans: Sequence[Span], through: float) -> None:
        amount, seconds = integral(spans)
        self.amount += amount
        self.seconds += seconds
        self.through = max(self.through, through)
        self.latest += spans
        while self.latest and self.latest[0].end < through - _REVOCABLE_SECONDS:
            del self.latest[0]

    def rewind(self, time: float) -> list[Span]:
        """Take back what was charged after `time`, and return it."""
        taken = clip(self.latest, [(time, FOREVER)], time)
        amount, seconds = integral(taken)
        self.amount, self.seconds = max(0.0, self.amount - amount), round(self.seconds - seconds, 9)
        self.through = min(self.through, time)
        self.latest = clip(self.latest, [(-FOREVER, time)], -FOREVER)
        return taken


class Minute(NamedTuple):
    number: float  # on the monitor's clock
    busy: float
    measured: float


def with_spans(minutes: Sequence[Minute], spans: Sequence[Span], sign: int = 1) -> list[Minute]:
    """The last minutes, with these spans of utilization added to the newest or taken from it."""
    busy, measured = integral(spans)
    number = spans[-1].end // 60
    kept = [minute for minute in minutes if minute.number >= number - RECENT_MINUTES]
    last = kept.pop() if kept and (kept[-1].number == number or sign < 0) else Minute(number, 0.0, 0.0)
    return [*kept, Minute(last.number, last.busy + sign * busy, last.measured + sign * measured)]


def recent_mean(minutes: Iterable[Minute], now: float) -> float | None:
    oldest = now / 60 - RECENT_MINUTES
    busy = measured = 0.0
    for minute in minutes:
        inside = min(1.0, max(0.0, minute.number + 1 - oldest))
        busy += inside * minute.busy
        measured += inside * minute.measured
    return min(1.0, max(0.0, busy / measured)) if measured > 1e-6 else None
