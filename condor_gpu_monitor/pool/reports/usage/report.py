"""GPU-hours allocated, used, idle and unmeasured, by any grouping."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from condor_gpu_monitor.common.attributes.reading import UNKNOWN_GPU
from condor_gpu_monitor.common.tables.columns import (
    Column,
    Row,
    Table,
    count_column,
    hours,
    percent,
    to_hours,
)
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.figures import NO_RECORD
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.reports.grouping import Grouping, gpu_name
from condor_gpu_monitor.pool.reports.shares import device_parts, model_name
from condor_gpu_monitor.pool.reports.spans import Spans

HOURS_COLUMNS = [
    Column("GPUHoursAllocated", "ALLOCATED", hours),
    Column("GPUHoursUsed", "USED", hours),
    Column("GPUHoursIdle", "IDLE", hours),
    Column("GPUHoursUnmeasured", "UNMEASURED", hours),
]


class Tally:
    """GPU-seconds."""

    __slots__ = ("allocated", "measured", "runs", "used")

    def __init__(self, parts: Iterable[Tally] = ()) -> None:
        self.allocated = self.measured = self.used = 0.0
        self.runs = 0
        for part in parts:
            self.allocated += part.allocated
            self.measured += part.measured
            self.used += part.used
            self.runs += part.runs

    def add(self, run: JobRun, part: float, gpus: float, average: float | None) -> None:
        self.allocated += gpus * run.seconds * part
        if average is not None:
            self.measured += gpus * run.measured * part
            self.used += average * run.measured * part

    def hours(self) -> Row:
        allocated, measured, used = map(to_hours, (self.allocated, self.measured, self.used))
        return {
            "GPUHoursAllocated": allocated,
            "GPUHoursUsed": used,
            "GPUHoursIdle": max(round(measured - used, 9), 0.0),
            "GPUHoursUnmeasured": max(round(allocated - measured, 9), 0.0),
        }

    def row(self) -> Row:
        utilization = round(self.used / self.measured, 6) if self.measured else None
        return {**self.hours(), "Utilization": utilization, "Runs": self.runs}


def part_within(run: JobRun, period: Period) -> float:
    """An ad doesn't say when in the run the GPU was busy, so its figures are spread evenly over it."""
    if period.since <= run.start and run.end <= period.until:
        return 1.0
    return period.overlap(run.start, run.end) / (run.end - run.start)


class UsageReport:
    def __init__(self, grouping: Grouping, period: Period) -> None:
        self._grouping, self._period, self._spans = grouping, period, Spans(grouping.unit)
        self._by_model, self._by_gpu = "model" in grouping.names, "gpu" in grouping.names
        self._is_divided = bool(grouping.unit or grouping.by_device)
        # A run may be in several rows, so totals come from these.
        self._wholes: defaultdict[tuple[Any, ...], Tally] = defaultdict(Tally)
        self._pieces: defaultdict[tuple[Any, ...], Tally] = defaultdict(Tally)

    def add(self, run: JobRun) -> None:
        if not run.selected:
            return
        of_run = self._grouping.of_run(run)
        tally = self._wholes[of_run]
        tally.runs += run.stands_for
        tally.add(run, part_within(run, self._period), run.gpus, run.average)
        if self._is_divided:
            self._add_pieces(run, of_run)

    def _add_pieces(self, run: JobRun, of_run: tuple[Any, ...]) -> None:
        spans = self._spans.split(max(run.start, self._period.since), min(run.end, self._period.until))
        parts = device_parts(run) if self._grouping.by_device else [(UNKNOWN_GPU, run.gpus, run.average)]
        counted = set()
        for gpu, count, average in parts:
            model = model_name(gpu) if self._by_model and run.reason != NO_RECORD else None
            name = gpu_name(run.place_of(gpu)) if self._by_gpu else None
            for span, start, end in spans:
                tally = self._pieces[of_run, span, model, name]
                part = (end - start) / (run.end - run.start) if run.end > run.start else 1
                tally.add(run, part, count, average)
                tally.runs += 0 if tally in counted else run.stands_for
                counted.add(tally)

    def table(self) -> Table:
        grouping = self._grouping
        wholes = self._by_key(((of_run, None), tally) for of_run, tally in self._wholes.items())
        tallies = self._by_key(self._pieces.items()) if self._is_divided else wholes
        rows = [{**grouping.cells(key), **tally.row()} for key, tally in tallies.items()]
        grouping.sort(rows, lambda row: row["GPUHoursAllocated"])
        figures = [*HOURS_COLUMNS, Column("Utilization", "USE", percent), count_column("Runs", "RUNS")]
        return Table(
            f"GPU-hours by {grouping.title}",
            grouping.columns(figures),
            rows,
            {**grouping.label("TOTAL"), **Tally(wholes.values()).row()},
            "No job held a GPU.",
            [
                {**label, **Tally(wholes[key] for key in keys).row()}
                for label, keys in grouping.families(wholes)
            ],
        )

    def _by_key(self, tallies: Iterable[tuple[tuple[Any, ...], Tally]]) -> dict[tuple[Any, ...], Tally]:
        found = defaultdict(list)
        for values, tally in tallies:
            found[self._grouping.key(*values)].append(tally)
        return {key: Tally(parts) for key, parts in found.items()}
