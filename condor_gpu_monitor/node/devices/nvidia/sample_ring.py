"""Turns the driver's ring of utilization samples into spans on our clock, with none lost or repeated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from condor_gpu_monitor.common.model import Span

# NVML promises a sample every 1/6 s to 1 s.
_SHORTEST_PERIOD = 1 / 6
_LONGEST_PERIOD = 1.1
# No sample for this long means that the ring has stopped, or that its clock went back.
_SILENCE = 1.3
_SLACK = 0.05
_RING_SECONDS = 11.0
_KEPT_BOUNDS = 16
# Beyond the most, the timestamps are taken to be on a clock of their own.
_LEAST_LAG, _MOST_LAG = 0.25, 600.0


class SampleClock:
    """Finds `offset`, which turns a sample's timestamp in seconds into our time.

    Each poll bounds it: the newest sample was taken before this poll, and the oldest new one after the poll
    before. A system clock that fits the bounds gives the exact offset. Otherwise it is their middle.
    """

    def __init__(self) -> None:
        self.offset: float | None = None
        self.lag = 0.0  # behind the system clock that the timestamps follow, where that is noticeable
        self._is_exact = False  # the offset is a system clock's
        self._bounds: list[tuple[float, float]] = []

    def start(self, highest: float, period: float, system_offsets: Sequence[float]) -> None:
        """Set the offset at the first poll, if the timestamps fit one of the system's clocks."""
        self.offset = next((x for x in system_offsets if -_SLACK <= highest - x <= period + 0.2), None)

    def narrow(self, lowest: float, highest: float, period: float, system_offsets: Sequence[float]) -> None:
        """Add one poll's bounds on the offset, in seconds, and estimate the offset again."""
        latest = [*self._bounds[1 - _KEPT_BOUNDS :], (min(lowest, highest), highest)]
        if self._is_exact and self.offset is not None and lowest - _SLACK <= self.offset <= highest + _SLACK:
            # The usual case: the system clock still fits, so the earlier bounds need no new look.
            for offset in system_offsets:
                if abs(offset - self.offset) < _SLACK:
                    self.offset, self._bounds = offset, latest
                    return
        if self.offset is not None and not lowest - _LONGEST_PERIOD <= self.offset <= highest + period:
            del latest[:-1]  # The clock has stepped.
        bounds = self._bounds = latest
        while True:
            # A delay of ours raises a lower bound, so the two highest don't count.
            low, high = sorted([low for low, _ in bounds])[-3:][0], min([high for _, high in bounds])
            if low <= high + _SLACK:
                break
            del bounds[0]
        exact = next((x for x in system_offsets if low - _SLACK <= x <= high + _SLACK), None)
        self._is_exact = exact is not None
        self.offset = offset = (max(low, high - period) + high) / 2 if exact is None else exact
        lag = min([offset - x for x in system_offsets], key=abs)
        self.lag = lag if _LEAST_LAG < abs(lag) < _MOST_LAG else 0.0


def _are_evenly_spaced(samples: Sequence[tuple[int, int]]) -> bool:
    """Whether sorted samples follow each other evenly. If not, their clock may have stepped among them."""
    steps = [later[0] - earlier[0] for earlier, later in zip(samples, samples[1:])]
    return min(steps) > 0.6 * max(steps)


class SampleRing:
    """One GPU's samples. Timestamps are microseconds on a clock that NVML doesn't name, and may step."""

    def __init__(self) -> None:
        self.since = 0  # what to ask the driver for next
        self.silent = False
        self.junk = False
        self._omits_idle = False  # as the GB10's does, so that a hole in it is idle time
        self._covered = 0.0
        self._last_poll: float | None = None
        self._last_news = 0.0
        self.clock = SampleClock()
        self._undated: list[tuple[int, int]] = []  # the first poll's samples, until the next can date them
        self._period = _SHORTEST_PERIOD
        self._steps: list[float] = []
        self._newest = 0
        # After a step back, old samples look newer than new ones until the ring has turned over.
        self._seen: set[int] | None = None

    def take(self, samples: Sequence[tuple[int, int]], now: float, clocks: Iterable[float]) -> list[Span]:
        """Return the spans of the new samples.

        `samples` are (timestamp, percent) after `since`. `clocks` are the system's, read at `now`.
        """
        first, previous_poll, self._last_poll = self._last_poll is None, self._last_poll, now
        rewound = not first and self.since == 0
        fresh = self._unseen(samples) if rewound else sorted(s for s in samples if s[0] > self.since)
        if first or fresh:
            self._last_news = now
        self.silent = not fresh and (first or self.silent or now - self._last_news > _SILENCE)
        if not fresh:
            if self.silent and not rewound:
                self.since, self._seen, self._undated = 0, None, []
            return []

        self._learn_period([self._newest, *[stamp for stamp, _ in fresh[-5:]]])
        self._newest = fresh[-1][0]
        self.since = 0 if self._seen else self._newest
        highest, system_offsets = now - self._newest / 1e6, [now - clock for clock in clocks]
        if previous_poll is None:
            self.clock.start(highest, self._period, system_offsets)
        else:
            self.clock.narrow(previous_poll - fresh[0][0] / 1e6, highest, self._period, system_offsets)
        if self.clock.offset is None:
            # A ring that stops when idle may be minutes old.
            self._undated = fresh
            return []
        if self._undated and _are_evenly_spaced([*self._undated, fresh[0]]):
            fresh = self._undated + fresh
        self._undated = []
        return self._spans(fresh, self.clock.offset, now)

    def is_unbroken(self, after: int, newest: int, count: int, now: float) -> bool:
        """Whether `count` samples reach from the timestamp `after` to the present, with none missing."""
        if not after or self.silent or self.clock.offset is None:
            return False
        age, missing = now - self.clock.offset - newest / 1e6, (newest - after) / 1e6 - count * self._period
        return -self._period < age < 2 * self._period and abs(missing) < self._period / 2

    def fill(self, value: float, now: float) -> list[Span]:
        """A span for the driver's current rate, which stands in while the ring is silent."""
        # An idle rate also vouches for the wait in which the ring turned out to have stopped.
        self._omits_idle = self._omits_idle or value == 0
        reach = _RING_SECONDS if value == 0 and self._steps else _LONGEST_PERIOD
        start = max(self._covered, now - reach) if self._covered else now
        self._covered = now
        return [Span(start, now, value)] if start < now else []

    def _learn_period(self, stamps: Sequence[int]) -> None:
        steps = [(later - earlier) / 1e6 for earlier, later in zip(stamps, stamps[1:])]
        self._steps = [*self._steps, *[step for step in steps if 0 < step <= _LONGEST_PERIOD]][-5:]
        if self._steps:
            self._period = sorted(self._steps)[len(self._steps) // 2]

    def _unseen(self, samples: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        stamps = {stamp for stamp, _ in samples}
        if self._seen is None:
            # What is there now is old or from the silence, unless it follows the last sample taken.
            self._seen = {stamp for stamp in stamps if stamp <= self._newest}
        fresh = sorted(sample for sample in samples if sample[0] not in self._seen)
        misleading = not fresh or max(stamps) > fresh[-1][0]
        self._seen = stamps if misleading else set()
        return fresh

    def _spans(self, samples: Sequence[tuple[int, int]], offset: float, now: float) -> list[Span]:
        spans: list[Span] = []
        self.junk = False
        covered, period = self._covered, self._period
        began, level = covered, None  # the run of equal samples that ends at `covered`
        for stamp, percent in samples:
            end = stamp / 1e6 + offset
            if end > now:
                end = now
            if end <= covered:
                continue
            start = covered if end - covered <= (1.5 if self._omits_idle else 2.5) * period else end - period
            if percent != level or start != covered:
                if level is not None:
                    spans.append(Span(began, covered, level / 100))
                if self._omits_idle and 0 < start - covered <= _RING_SECONDS:
                    spans.append(Span(covered, start, 0.0))
                began, level = start, percent if percent <= 100 else None
                self.junk |= level is None
            if not percent:
                self._omits_idle = False
            covered = end
        if level is not None:
            spans.append(Span(began, covered, level / 100))
        self._covered = covered
        return spans
