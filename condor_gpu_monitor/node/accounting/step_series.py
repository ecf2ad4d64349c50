"""One holding's utilization and memory over its run, in steps that widen as the run grows."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from condor_gpu_monitor.common.model import MOST_STEPS, Span
from condor_gpu_monitor.node.accounting.limits import BLIND_SECONDS

UNSEEN = -1.0  # as a step's memory


class StepSeries:
    """Busy seconds, measured seconds and peak MiB for each step. Times are seconds on the monitor's clock."""

    def __init__(self, start: float) -> None:
        self.start, self.width = start, 1.0
        self.busy, self.measured, self.memory = array("d"), array("d"), array("d")
        # The memory has been `level` from `level_since` to `seen_at`. Most looks move only the last.
        self.level, self.level_since, self.seen_at = UNSEEN, start, start

    def copy(self) -> StepSeries:
        twin = StepSeries(self.start)
        vars(twin).update(vars(self), busy=self.busy[:], measured=self.measured[:], memory=self.memory[:])
        return twin

    def extend_to(self, time: float) -> int:
        """Add or widen steps until they include `time`, and return the number of its step."""
        while time - self.start >= MOST_STEPS * self.width:
            self.widen()
        number = max(0, int((time - self.start) / self.width))
        while len(self.busy) <= number:
            self.busy.append(0.0)
            self.measured.append(0.0)
            self.memory.append(UNSEEN)
        return number

    def widen(self) -> None:
        pairs = [slice(first, first + 2) for first in range(0, len(self.busy), 2)]
        self.busy = array("d", [sum(self.busy[pair]) for pair in pairs])
        self.measured = array("d", [sum(self.measured[pair]) for pair in pairs])
        self.memory = array("d", [max(self.memory[pair]) for pair in pairs])
        self.width *= 2

    def add(self, spans: Sequence[Span], sign: int = 1) -> None:
        """Spread spans of utilization, which are in order, over their steps, or take them back."""
        self.extend_to(spans[-1].end)
        width, busy, measured = self.width, self.busy, self.measured
        for start, end, value in spans:
            start, end = start - self.start, end - self.start
            while start < end:
                number = int(start / width)
                edge = (number + 1) * width
                seconds = sign * ((end if end < edge else edge) - start)
                busy[number] += value * seconds
                measured[number] += seconds
                start = edge

    def add_batch(self, spans: Sequence[Span], busy: float, seconds: float) -> None:
        """As `add`, given the spans' sums. In a long run nearly every batch lies within the newest step."""
        edge = self.start + len(self.busy) * self.width
        if self.busy and edge - self.width <= spans[0].start and spans[-1].end < edge:
            self.busy[-1] += busy
            self.measured[-1] += seconds
        else:
            self.add(spans)

    def see(self, mib: float, time: float) -> None:
        """Record a reading of the memory. Until `time`, it counts as last seen, if that was recently."""
        if time < self.seen_at:
            self._mark(mib, time, time)
        elif mib == self.level and time - self.seen_at <= BLIND_SECONDS:
            self.seen_at = time
        else:
            self.end_level(time)
            self.level, self.level_since, self.seen_at = mib, time, time

    def end_level(self, time: float) -> None:
        """Record that the last memory reading holds only until `time`."""
        if self.level != UNSEEN:
            last = time if time - self.seen_at <= BLIND_SECONDS else self.seen_at
            self._mark(self.level, self.level_since, max(last, self.level_since))
            self.level = UNSEEN

    def _mark(self, mib: float, first: float, last: float) -> None:
        # Whole MiB, as they are published, also pass through the saved state unchanged.
        final, mib = self.extend_to(last), math.ceil(mib - 1e-6)
        for number in range(max(0, int((first - self.start) / self.width)), final + 1):
            if mib > self.memory[number]:
                self.memory[number] = mib
