"""The geometry of a job's timeline, as percentages of its box."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.timeline_reading import Step, Timeline
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import mebibytes, percent

_MOST_MARKS = 6
_SPACINGS = 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200
_DAY = 86400


class StepBar(NamedTuple):
    width: float
    height: float | None  # None where the step wasn't measured
    tip: str


class TimelinePlot(NamedTuple):
    title: str
    kind: str  # its class in the style sheet
    columns: list[StepBar]
    ticks: list[tuple[float, str]]  # up its side
    marks: list[tuple[float, str]]  # along its foot


def timeline_plots(timeline: Timeline) -> list[TimelinePlot]:
    """A plot of the use and one of the memory, each only if some step has a figure for it."""
    peak = max(step.memory or 0 for step in timeline.steps)

    def plot(
        title: str, kind: str, part_of: Callable[[Step], float | None], show: Callable[[float], str]
    ) -> TimelinePlot:
        columns = []
        for step in timeline.steps:
            part, since = part_of(step), step.start - timeline.start
            tip = f"From {show_duration(since)}: {'not measured' if part is None else show(part)}"
            width = round(100 * step.seconds / timeline.seconds, 4)
            columns.append(StepBar(width, None if part is None else round(100 * part, 2), tip))
        return TimelinePlot(
            title, kind, columns, [(100 * part, show(part)) for part in (0, 0.5, 1)], _marks(timeline)
        )

    def use(step: Step) -> float | None:
        return None if step.average is None else step.average / timeline.gpus

    def memory(step: Step) -> float | None:
        return None if step.memory is None or not peak else step.memory / peak

    plots = (
        plot("GPU use over the latest run", "used", use, percent),
        plot("Memory on its fullest GPU", "memory", memory, lambda part: mebibytes(part * peak)),
    )
    return [it for it in plots if any(column.height is not None for column in it.columns)]


def _marks(timeline: Timeline) -> list[tuple[float, str]]:
    least = timeline.seconds / _MOST_MARKS
    spacing = next((it for it in _SPACINGS if it >= least), (int(least / _DAY) + 1) * _DAY)
    times = range(0, int(timeline.seconds) + 1, spacing)
    return [(round(100 * time / timeline.seconds, 2), show_duration(time)) for time in times]
