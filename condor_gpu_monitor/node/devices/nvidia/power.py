"""A board's power: from its energy counter, or from its power gauge where the counter is missing or wrong.

The counter is exact between two readings. But a GH200's covers the whole module, some read low, and one can
freeze. So it is compared with the gauge at the start, under a higher load than before, and every few minutes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, MOST_WATTS, Span
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, Unavailable

# NVML's and DCGM's markers for "no value" start here.
_BLANK_64 = 0x7FFFFFFFFFFFFFF0
# The counter moves at least this often, so a shorter span would be noise.
_COUNTER_TICK = 0.1
_LONGEST_COUNTER_SPAN, _LONGEST_GAUGE_SPAN = 60.0, 2.0
_FROZEN_AFTER = 1.0
# The gauge may be a mean over this many seconds.
_GAUGE_LAG = 1.0
_STEADY_WITHIN, _AGREES_WITHIN = 0.1, 0.07
_SHORTEST_COMPARISON, _LONGEST_COMPARISON = 0.9, 12.0
_CHECK_EVERY, _HIGHER_LOAD, _MOST_GAUGE_READS = 300.0, 1.5, 16
_NEVER = float("-inf")


def present_watts(calls: Calls, handle: Any) -> float | None:
    """The power gauge's value, or None if it has no believable one."""
    milliwatts = calls.maybe("nvmlDeviceGetPowerUsage", handle)
    return milliwatts / 1000 if milliwatts and milliwatts < MOST_WATTS * 1000 else None


class SteadyLoad:
    """Since when a GPU's utilization has kept to one level. Only then does the gauge stand for a mean."""

    def __init__(self) -> None:
        self.level: float | None = None  # None without utilization samples, as under MIG
        self.since = _NEVER

    def follow(self, utilization: Sequence[Span]) -> None:
        for start, _, value in utilization:
            if self.level is None or abs(value - self.level) > _STEADY_WITHIN:
                self.level, self.since = value, start + _GAUGE_LAG


class CounterCheck:
    """Compares the energy counter with the power gauge, and decides whether the counter is trusted."""

    def __init__(self) -> None:
        self.ratio: float | None = None  # the counter's power over the gauge's; None while it is trusted
        self.dissent = 0  # comparisons in a row that contradict that
        self._reads_left = _MOST_GAUGE_READS
        self._is_first = True
        self._due = self._highest_watts = 0.0
        self._base: tuple[float, float, float] | None = None  # a time, with the counter and the gauge then

    @property
    def is_urgent(self) -> bool:
        """Whether figures may be wrong until the next comparison."""
        return self.ratio is not None or self.dissent > 0 or (self._is_first and self._reads_left > 0)

    def wants_gauge(self, now: float, watts: float) -> bool:
        """Whether to read the gauge now. `watts` is the counter's latest power."""
        if now >= self._due or watts > _HIGHER_LOAD * self._highest_watts:
            self._due, self._highest_watts = now + _CHECK_EVERY, max(watts, self._highest_watts)
            self._reads_left = _MOST_GAUGE_READS
        return self._reads_left > 0 or self.is_urgent

    def compare(self, now: float, joules: float, gauge: float | None, load: SteadyLoad) -> None:
        if gauge is None:
            self._reads_left = self.dissent = 0
            return
        self._reads_left -= 1
        then, before, first_gauge = self._base or (_NEVER, 0.0, 0.0)
        seconds = now - then
        # At idle the gauge needs no wait, since one that is still falling differs from its first value.
        since = load.since - (_GAUGE_LAG if load.level == 0 else 0.0)
        is_steady = since <= then and abs(gauge - first_gauge) <= _STEADY_WITHIN * gauge
        if not is_steady or seconds > _LONGEST_COMPARISON or joules < before:
            self._base, self.dissent = (now, joules, gauge), 0
            return
        if seconds < _SHORTEST_COMPARISON:
            return
        ratio = (joules - before) / seconds / ((gauge + first_gauge) / 2)
        excess = abs(ratio - 1) - _AGREES_WITHIN
        if 0 < excess <= _COUNTER_TICK / seconds:
            return  # The counter's ticks may explain it, so a longer interval must decide.
        self._base, found = (now, joules, gauge), ratio if excess > 0 else None
        self.dissent += 1
        # A gauge can catch a flickering load at the same point twice, but an idle GPU's power is flat.
        needed = 3 if load.level != 0 else 1 if self._is_first else 2
        if (found is None) == (self.ratio is None) or self.dissent >= needed:
            self.ratio, self.dissent, self._reads_left, self._is_first = found, 0, 0, False


class PowerMeter:
    """Makes spans of one board's power, in watts. Each reading calls `read_counter`, and then `spans`."""

    def __init__(self, calls: Calls) -> None:
        self.check = CounterCheck()
        self.is_failing = False  # the driver answered the last call with an error
        self._calls = calls
        self._has_counter = True
        self._now = self._moved_at = 0.0  # when the counter was last read, and last seen to have moved
        self._joules: float | None = None
        self._covered: tuple[float, float] | None = None  # the end of the last span, and the counter then
        self._watts = 0.0  # of the last span
        self._gauge = _NEVER, 0.0  # its last time and value
        self._is_waiting = False  # to see whether the counter has frozen

    @property
    def needs_every_poll(self) -> bool:
        return not self._has_counter or self._is_waiting or self.check.is_urgent

    def read_counter(self, handle: Any, gauges: dict[str, float]) -> None:
        """Read the energy counter, and add it to `gauges`."""
        before, self._joules, self.is_failing = self._joules, None, False
        try:
            millijoules, self._now = self._calls.dated("nvmlDeviceGetTotalEnergyConsumption", handle)
        except Unavailable as error:
            self._has_counter, self.is_failing = error.reason != "no-counters", error.reason == FAILING
            return
        self._has_counter = True
        if millijoules < _BLANK_64:
            self._joules = gauges["energy"] = millijoules / 1000
            if self._joules != before:
                self._moved_at = self._now

    def spans(self, handle: Any, gauges: dict[str, float], load: SteadyLoad) -> tuple[Span, ...]:
        """The power since the last span. It is the gauge's where `check.ratio` is set."""
        if not self._has_counter:
            return self._from_gauge(clock.now(), 0.0, present_watts(self._calls, handle), load)
        now, joules = self._now, self._joules
        start, before = self._covered or (_NEVER, joules or 0.0)
        if joules is None or now - start < _COUNTER_TICK:
            return ()
        watts = (joules - before) / (now - start)
        if now - self._moved_at > _FROZEN_AFTER:
            self.check.ratio, self._is_waiting = 0.0, False
        if self.check.wants_gauge(now, watts):
            gauge = present_watts(self._calls, handle)
            self.check.compare(now, joules, gauge, load)
            if self.check.ratio is not None:
                return self._from_gauge(now, joules, gauge, load)
        # A counter that froze within the span gives too little, for a load that has not changed.
        has_dropped = watts < self._watts * (0.85 - _COUNTER_TICK / (now - start))
        is_suspect = has_dropped and load.level is not None and load.since <= start and joules >= before
        self._is_waiting = self._moved_at < now or (is_suspect and not self._is_waiting)
        if self._is_waiting:
            # The sampler would make a span of its own from it.
            del gauges["energy"]
            return ()
        self._covered, self._watts = (now, joules), watts
        is_sound = now - start <= _LONGEST_COUNTER_SPAN and 0 < watts < MOST_WATTS
        return (Span(start, now, watts),) if is_sound else ()

    def _from_gauge(
        self, now: float, joules: float, watts: float | None, load: SteadyLoad
    ) -> tuple[Span, ...]:
        covered, self._covered = self._covered, (now, joules)
        if watts is None:
            return ()
        (then, earlier), self._gauge = self._gauge, (now, watts)
        if covered is None:
            return ()
        start = covered[0]
        if load.level is None or load.since > start or now - start > _LONGEST_COUNTER_SPAN:
            start = max(start, now - _LONGEST_GAUGE_SPAN)
        return (Span(start, now, (watts + earlier) / 2 if then == start else watts),)
