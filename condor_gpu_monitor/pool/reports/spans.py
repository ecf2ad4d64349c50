"""Cutting a stretch of time at local midnights, at the starts of months, or at given moments."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from condor_gpu_monitor.common.inputs.times import month_start
from condor_gpu_monitor.pool.history.coverage import Period


def month_of(moment: float) -> Period:
    return Period(month_start(moment), month_start(moment, 1))


def _day_of(moment: float) -> Period:
    midnight = datetime.fromtimestamp(moment).replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    return Period(midnight.timestamp(), (midnight + timedelta(1)).timestamp())


class Spans:
    """`unit` is day, month or None. A span is known by its start, which for the first may be -inf."""

    def __init__(self, unit: str | None, cuts: Iterable[float] = ()) -> None:
        self._unit_of = {"day": _day_of, "month": month_of}.get(unit or "")
        self._cuts = sorted({-math.inf, *cuts, math.inf})
        self._since = self._until = 0.0  # the latest span, in which the next run most likely lies

    def split(self, start: float, end: float) -> Sequence[tuple[float | None, float, float]]:
        """Each piece's span, start and end. A `start` of 0 means undated, and its span is None."""
        if not start:
            return ((None, start, end),)
        if self._since <= start and end <= self._until:
            return ((self._since, start, end),)
        pieces = []
        while start < end:
            index = bisect_right(self._cuts, start)
            since, until = self._unit_of(start) if self._unit_of else Period()
            self._since, self._until = max(since, self._cuts[index - 1]), min(until, self._cuts[index])
            if self._until <= start:  # The clocks went back over midnight.
                self._until = min(start + 3600, self._cuts[index])
            pieces.append((self._since, start, min(self._until, end)))
            start = self._until
        return pieces
