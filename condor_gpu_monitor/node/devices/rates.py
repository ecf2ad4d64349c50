"""Spans from counters and from gauges, for sources whose drivers keep no history."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Span

# Beyond these the interval is a gap: a mean over it would be charged to the wrong runs.
LONGEST_COUNTER_STEP = 12.0
LONGEST_GAUGE_STEP = 2.5
# A counter that has gone unread for this long is read at the next poll, which is still within its step.
LONGEST_UNREAD = 9.0

SAMPLE_SECONDS = 0.2


class Counter:
    """The rate of a counter that may wrap or restart."""

    def __init__(self, most_rate: float, *, modulus: int = 2**64, slack: float = 0.0) -> None:
        """`slack` is how far one step may overshoot, since the counter and its clock are not read at once."""
        self._most_rate = most_rate
        self._modulus = modulus
        self._slack = slack
        self._last: tuple[float, int, float] | None = None

    def forget(self) -> None:
        self._last = None

    def step(self, now: float, count: int, seconds: float | None = None) -> Span | None:
        """Return the span since the last value; there is none across a restart.

        `seconds` is the counter's own clock, if it has one.
        """
        seconds = now if seconds is None else seconds
        last = self._last
        if last and seconds == last[2]:
            return None  # not refreshed yet: the next step covers this one
        self._last = (now, count, seconds)
        if not last or not 0 < now - last[0] <= LONGEST_COUNTER_STEP or seconds < last[2]:
            return None
        gained, elapsed = (count - last[1]) % self._modulus, seconds - last[2]
        if gained > self._most_rate * elapsed + self._slack:
            return None
        return Span(last[0], now, min(gained / elapsed, self._most_rate))


class Gauge:
    """A value that is known only at instants, and taken to move evenly between them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: tuple[float, float] | None = None
        self._spans: list[Span] = []
        self._wanted_until = 0.0
        self._sampler: threading.Thread | None = None

    def add(self, now: float, value: float | None) -> None:
        """Add a sample. None, for a failed read, leaves a gap on both sides."""
        with self._lock:
            if self._last and now <= self._last[0]:
                return
            if self._last and value is not None and now - self._last[0] <= LONGEST_GAUGE_STEP:
                self._spans.append(Span(self._last[0], now, (self._last[1] + value) / 2))
            self._last = None if value is None else (now, value)

    def take(self) -> tuple[Span, ...]:
        with self._lock:
            spans, self._spans = self._spans, []
        return tuple(spans)

    def sample_a_while(self, read: Callable[[], float | None]) -> None:
        """Add samples between the polls, until a little after the last call."""
        self._wanted_until = clock.now() + LONGEST_GAUGE_STEP
        if not (self._sampler and self._sampler.is_alive()):
            self._sampler = threading.Thread(target=self._sample, args=(read,), name="gauge", daemon=True)
            self._sampler.start()

    def _sample(self, read: Callable[[], float | None]) -> None:
        phase = 0.0
        while clock.now() < self._wanted_until:
            # Uneven steps, so as not to fall in with a load that has a rhythm.
            phase = (phase + 0.618) % 1
            time.sleep(SAMPLE_SECONDS * (0.75 + phase / 2))
            value = read()
            self.add(clock.now(), value)


def after(spans: tuple[Span, ...], start: float) -> tuple[Span, ...]:
    return tuple(span._replace(start=max(span.start, start)) for span in spans if span.end > start)
