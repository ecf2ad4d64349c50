"""A run's timeline as rows, and as a chart with no escapes, which is the same in a terminal and a pipe."""

from __future__ import annotations

import math
from collections.abc import Sequence

from condor_gpu_monitor.common.attributes.timeline_reading import Step, Timeline
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import Column, Table, mebibytes

_BLOCKS, _ASCII = "▁▂▃▄▅▆▇█", ".:-=+*%#"
_NOTHING, _MISSING = "_", "?"
_LABEL = 13


def timeline_table(timeline: Timeline | None) -> Table:
    """A row for each step, with `Start` in Unix time, `Average` summed over GPUs and `Memory` in MiB."""
    columns = [
        Column("Start", "START", "{:.2f}".format),
        Column("Seconds", "SECONDS", "{:.2f}".format),
        Column("Average", "AVERAGE", "{:.2f}".format),
        Column("Memory", "MEMORY", mebibytes),
    ]
    rows = [
        {"Start": round(start, 3), "Seconds": round(seconds, 5), "Average": use, "Memory": mib}
        for start, seconds, use, mib in (timeline.steps if timeline else ())
    ]
    return Table("Timeline", columns, rows, None, "There are no steps to show.")


def sparkline(timeline: Timeline, columns: int, encoding: str | None, last: float = math.inf) -> str:
    """The use per GPU in one line: `_` is none, and `?` not measured. It covers the `last` seconds."""
    return _chart(_columns(timeline, columns, last)[0], 1, _marks(encoding))[0]


def draw(timeline: Timeline, encoding: str | None, columns: int = 56) -> list[str]:
    """Lines that chart the use and the memory over a time axis. They are 22 wider than `columns`."""
    marks, (use, memory) = _marks(encoding), _columns(timeline, columns, math.inf)
    peak = max(mib or 0 for mib in memory)
    lines = []
    if any(part is not None for part in use):
        lines += _labelled("GPU use", "100%", "0%", _chart(use, 4, marks))
    if peak:
        parts = [None if mib is None else mib / peak for mib in memory]
        lines += _labelled("Memory", mebibytes(peak), "0", _chart(parts, 2, marks))
    has_gap = any(_MISSING in line for line in lines)
    middle, end = "? is not measured" * has_gap, show_duration(timeline.seconds)
    axis = "0" + middle.center(columns - 1 - len(end)) + end
    return [*lines, " " * (_LABEL + 8) + axis] if lines else []


def _marks(encoding: str | None) -> str:
    encoding = encoding or "ascii"
    return _BLOCKS if _BLOCKS.encode(encoding, "ignore").decode(encoding) == _BLOCKS else _ASCII


def _columns(timeline: Timeline, count: int, last: float) -> tuple[list[float | None], list[float | None]]:
    """Each column's use per GPU, from 0 to 1, and its peak memory."""
    seconds = min(timeline.seconds, last)
    start, width = timeline.start + timeline.seconds - seconds, seconds / count
    use: list[float | None] = []
    memory: list[float | None] = []
    for column in range(count):
        inside = _between(timeline.steps, start + column * width, start + (column + 1) * width)
        known = [(time, step.average) for time, step in inside if step.average is not None]
        measured = sum(time for time, _ in known)
        busy = sum(time * value for time, value in known)
        use.append(busy / measured / timeline.gpus if measured > width / 2 else None)
        memory.append(max((step.memory for _, step in inside if step.memory is not None), default=None))
    return use, memory


def _between(steps: Sequence[Step], start: float, end: float) -> list[tuple[float, Step]]:
    overlaps = ((min(step.start + step.seconds, end) - max(step.start, start), step) for step in steps)
    return [(seconds, step) for seconds, step in overlaps if seconds > 1e-5]


def _chart(parts: Sequence[float | None], height: int, marks: str) -> list[str]:
    def cell(part: float | None, row: int) -> str:
        eighths = round((part or 0) * height * 8) - row * 8
        if eighths > 0:
            return marks[min(eighths, 8) - 1]
        return " " if row else _MISSING if part is None else _NOTHING

    return ["".join(cell(part, row) for part in parts) for row in reversed(range(height))]


def _labelled(name: str, top: str, bottom: str, rows: list[str]) -> list[str]:
    labels = [name + top.rjust(_LABEL + 6 - len(name)), *[""] * (len(rows) - 2), bottom]
    return [f"{label:>{_LABEL + 6}} |{row}".rstrip() for label, row in zip(labels, rows)]
