"""Installed GPU-hours beside those that jobs held and used, with peaks, waits and a verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from condor_gpu_monitor.common.inputs.times import month_start, show_time
from condor_gpu_monitor.common.tables.columns import (
    Column,
    Row,
    Table,
    count_column,
    duration_column,
    hours,
    percent,
)
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.figures import PeriodFigures
from condor_gpu_monitor.pool.reports.capacity.inventory import COLLECTOR
from condor_gpu_monitor.pool.reports.capacity.verdict import Evidence, conclude
from condor_gpu_monitor.pool.reports.grouping import RowKey
from condor_gpu_monitor.pool.reports.usage.report import HOURS_COLUMNS

_HOURS = [
    Column("GPUHoursInstalled", "INSTALLED", hours),
    *HOURS_COLUMNS,
    Column("GPUHoursReservedIdle", "RESERVED-IDLE", hours),
]
_DEMAND = [
    Column("Occupancy", "HELD", percent),
    Column("Utilization", "USE", percent),
    Column("GPUsInstalled", "GPUS", "{:,g}".format),
    Column("PeakGPUs", "PEAK", "{:,g}".format),
    count_column("Jobs", "JOBS"),
    duration_column("WaitMedian", "WAIT-MEDIAN"),
    duration_column("WaitP95", "WAIT-P95"),
]
_FIT = [
    Column("GPUHoursFitSlice", "FIT-SLICE", hours),
    Column("GPUHoursFitSmaller", "FIT-SMALLER", hours),
    Column("SmallerModel", "SMALLER-MODEL"),
]
_VERDICT = [Column("Verdict", "VERDICT"), Column("Conclusion")]
_LOST = [
    Column("GPUHoursUnrecorded", "UNRECORDED", hours),
    Column("GPUHoursClaimed", "CLAIMED", hours),
    Column("GPUHoursStranded", "STRANDED", hours),
    Column("GPUHoursOutOfService", "OUT-OF-SERVICE", hours),
]
_WAITING = [Column("GPUHoursWaiting", "WAITING", hours), count_column("JobsWaiting", "STILL-WAIT")]
_COLUMNS = [*_HOURS, Column("GPUHoursUnlisted"), *_DEMAND, *_FIT, *_VERDICT, *_LOST, *_WAITING]
# The columns of the period before, by the field with which each compares. Text has only some.
_BEFORE = {it.field: Column(f"{it.field}Before", "BEFORE", it.show) for it in (*_HOURS, *_DEMAND)}
_COMPARED_IN_TEXT = "GPUHoursInstalled", "GPUHoursAllocated", "GPUHoursUsed", "PeakGPUs", "WaitP95"
_PEAKS = "PeakGPUs", "GPUsInstalled"


def period_before(period: Period) -> Period:
    """The period that ends where this one starts, of as many whole months, or else as many seconds."""
    if all(month_start(moment) == moment for moment in period):
        since, until = map(datetime.fromtimestamp, period)
        months = 12 * (until.year - since.year) + until.month - since.month
        return Period(month_start(period.since, -months), period.since)
    return Period(max(2 * period.since - period.until, 0), period.since)


class CapacityReport:
    """One wide `table` for CSV and JSON, and its parts for a reader. Warnings go to the figures' coverage."""

    def __init__(self, figures: PeriodFigures, before: PeriodFigures | None = None) -> None:
        self._figures, self._before = figures, before
        grouping, inventory = figures.grouping, figures.inventory
        self._key_columns = [it for it in grouping.columns([]) if it.title]
        keys = list({**figures.by_key, **(before.by_key if before else {})})
        rows, total = [{**grouping.cells(key), **self._fields([key])} for key in keys], self._total(keys)
        is_assumed = bool(inventory and inventory.source == COLLECTOR)
        evidence = Evidence(total, figures.is_whole, is_assumed, "gpu" in grouping.names)
        for row in rows:
            row.update(conclude(row, evidence))
        grouping.sort(rows, lambda row: row["GPUHoursAllocated"])
        figures.coverage.notes += [*_warnings(figures, rows), *grouping.warnings(rows)]
        if before:
            figures.coverage.notes += [f"in the period before, {gap}" for gap in before.coverage.gaps]
        self.table = Table(
            f"Capacity by {grouping.title}",
            grouping.columns([*_COLUMNS, *(_BEFORE.values() if before else ())]),
            rows,
            {**grouping.label("TOTAL"), **total},
            "No job held a GPU, and none is known to be installed.",
            [{**label, **self._total(members)} for label, members in grouping.families(keys)],
        )

    def _fields(self, keys: list[RowKey]) -> Row:
        earlier = self._before.row(keys) if self._before else {}
        return {**self._figures.row(keys), **{it.field: earlier.get(name) for name, it in _BEFORE.items()}}

    def _total(self, keys: list[RowKey]) -> Row:
        return {name: it for name, it in self._fields(keys).items() if not name.startswith(_PEAKS)}

    def narrow_tables(self) -> Iterator[Table]:
        """The wide table's columns, as tables of hours, demand, lost hours, fit and change."""
        table, figures = self.table, self._figures

        def view(title: str, columns: list[Column]) -> Table:
            return table._replace(title=title, columns=[*self._key_columns, *columns])

        yield view(f"{table.title}, in GPU-hours", _HOURS)
        if not table.rows:
            return
        yield view("Demand", [*_DEMAND, *_VERDICT])
        lost = "GPU-hours that other jobs could not have"
        if figures.has_demand:
            yield view(f"{lost}, and that waiting jobs asked for", [*_LOST, *_WAITING])
        elif figures.has_causes:
            yield view(lost, _LOST)
        if any(row[it.field] is not None for row in table.rows for it in _FIT[:2]):
            yield view("GPU-hours that would have fitted a slice or a smaller model", _FIT)
        if self._before:
            pairs = ((it, _BEFORE[it.field]) for it in _COLUMNS if it.field in _COMPARED_IN_TEXT)
            since, until = map(show_time, self._before.period)
            yield view(f"Beside the period before, {since} to {until}", [it for pair in pairs for it in pair])

    def conclusions(self) -> list[tuple[str, str, str]]:
        """Each row's name, verdict and reasons. Rows that can't be judged come as one, for each reason."""
        found, unjudged = [], defaultdict(list)
        for row in self.table.rows:
            name = ", ".join(key.text(row) for key in self._key_columns)
            if row["Verdict"] == "unknown":
                unjudged[row["Conclusion"]].append(name)
            else:
                found.append((name, row["Verdict"], row["Conclusion"] + self._change(row)))
        for reason, names in unjudged.items():
            found.append((", ".join(names) if len(names) <= 3 else f"{len(names)} rows", "unknown", reason))
        return found

    def _change(self, row: Row) -> str:
        """A sentence on how the held hours changed, by the day, since months differ in length."""
        now, before = self._figures, self._before
        if not (before and before.is_whole and now.is_whole and row["GPUHoursAllocatedBefore"]):
            return ""
        ratio = (now.period.until - now.period.since) / (before.period.until - before.period.since)
        change = row["GPUHoursAllocated"] / row["GPUHoursAllocatedBefore"] / ratio - 1 if ratio > 0 else -1
        if abs(change) < 0.005:
            return " Jobs held as many hours a day as in the period before."
        amount = f"{abs(change):.0%} {'more' if change > 0 else 'fewer'}"
        return f" Jobs held {amount} hours a day than in the period before."

    def statement(self) -> str:
        """A sentence on where the installed hours are from, or nothing if there are none."""
        figures = self._figures
        if not (figures.inventory and figures.has_installed):
            return ""
        since, until = map(show_time, figures.period)
        return f"Installed hours are from {figures.inventory.source}, counted from {since} to {until}."


def _warnings(figures: PeriodFigures, rows: list[Row]) -> Iterator[str]:
    if not figures.inventory:
        yield "the installed hours are not known: give --inventory FILE, or a pool"
        return
    yield from figures.inventory.warnings
    if unlisted := round(sum(row["GPUHoursUnlisted"] or 0 for row in rows), 4):
        some = ", ".join(sorted(filter(None, figures.unlisted))[:3])
        yield (
            f"{hours(unlisted)} GPU-hours were on machines or models that are not in "
            f"{figures.inventory.source}{f', such as {some}' if some else ''}, or not for that time. They "
            "count as allocated, and not as a part of the installed hours"
        )
    if figures.unmatched:
        asked = hours(sum(demand.gpu_seconds for demand in figures.unmatched) / 3600)
        most = max(figures.unmatched, key=lambda demand: demand.gpu_seconds).request
        yield f"jobs that no installed GPU suits waited for {asked} GPU-hours, most of all with {most.words}"
    if any((row["Occupancy"] or 0) > 1.01 for row in rows):
        yield "some rows have more hours allocated than installed: jobs shared GPUs, or some are unlisted"
