"""Finds utilization that is stuck at 100%.

After a process is killed in mid-kernel, some GPUs read fully busy until their next context. No work is done
without a context, and a context takes memory even where the driver hides its process. So a GPU that reads
fully busy from one look that finds it empty to the next has done nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Span

_FULL = 0.99
_MOST_LOOKS = 64
_FOREVER = float("inf")


class StuckUtilization:
    def __init__(self) -> None:
        self.is_stuck = False
        self._looks: list[tuple[float, bool]] = []  # the time of each, and whether the GPU was empty

    def note_look(self, is_empty: bool | None = None) -> None:
        """Record a look at the GPU's memory and processes. None means that nothing has changed."""
        was_empty = bool(self._looks) and self._looks[-1][1]
        if is_empty or was_empty:
            self._looks.append((clock.now(), was_empty if is_empty is None else is_empty))
            del self._looks[:-_MOST_LOOKS]

    def intervals(self, batch: Sequence[Span]) -> list[tuple[float, float]]:
        """The start and end of each interval in which the next batch of spans was stuck."""
        looks, found = self._looks, []
        for (start, was_empty), (end, is_empty) in zip(looks, [*looks[1:], (_FOREVER, True)]):
            inside = [span for span in batch if span.end > start and span.start < end]
            if not inside:
                continue
            dip = next((span.start for span in inside if span.value < _FULL), None)
            if was_empty and is_empty and dip is None:
                self.is_stuck |= inside[0].start <= start and end != _FOREVER
                if self.is_stuck:
                    found.append((start, end))
            elif self.is_stuck:
                self.is_stuck = False
                if was_empty:
                    # Without a dip, all we know is that the new context came between the two looks.
                    found.append((start, (start + end) / 2 if dip is None else dip))
        while len(looks) > 1 and looks[1][0] <= batch[-1].end:
            del looks[0]
        return [(start, end) for start, end in found if start < end]


def zeroed(batch: Sequence[Span], intervals: Sequence[tuple[float, float]]) -> tuple[Span, ...]:
    """The spans, with 0 for their value within `intervals`, which must be in order."""
    spans: list[Span] = []

    def add(start: float, end: float, value: float) -> None:
        if spans and spans[-1][1:] == (start, value):
            start = spans.pop().start
        if start < end:
            spans.append(Span(start, end, value))

    for start, end, value in batch:
        for first, last in intervals:
            if first < end and last > start:
                add(start, max(start, first), value)
                add(max(start, first), min(end, last), 0.0)
                start = min(end, last)
        add(start, end, value)
    return tuple(spans)
