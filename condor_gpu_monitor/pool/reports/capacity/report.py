"""Installed GPU-hours beside those that jobs held and used, with peaks, waits and a verdict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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
from condor_gpu_monitor.pool.reports.capacity.figures import PeriodFigures, RowKey
from condor_gpu_monitor.pool.reports.capacity.inventory import COLLECTOR
from condor_gpu_monitor.pool.reports.capacity.verdict import Evidence, conclude

_PEAKS = "PeakGPUs", "GPUsInstalled"
FIGURES = [
    Column("GPUHoursInstalled", "INSTALLED", hours),
    Column("GPUHoursAllocated", "ALLOCATED", hours),
    Column("GPUHoursUsed", "USED", hours),
    Column("GPUHoursIdle", "IDLE", hours),
    Column("GPUHoursUnmeasured", "UNMEASURED", hours),
    Column("GPUHoursReservedIdle", "RESERVED-IDLE", hours),
    Column("GPUHoursUnlisted", None, hours),
    Column("Occupancy", "HELD", percent),
    Column("Utilization", "USE", percent),
    Column("GPUsInstalled", "GPUS", "{:,g}".format),
    Column("PeakGPUs", "PEAK", "{:,g}".format),
    Column("Jobs", "JOBS", "{:,}".format),
    duration_column("WaitMedian", "WAIT-MEDIAN"),
    duration_column("WaitP95", "WAIT-P95"),
    Column("GPUHoursFitSlice", "FIT-SLICE", hours),
    Column("GPUHoursFitSmaller", "FIT-SMALLER", hours),
    Column("SmallerModel"),
    Column("Verdict", "VERDICT"),
    Column("Conclusion"),
    Column("GPUHoursUnrecorded", "UNRECORDED", hours),
    Column("GPUHoursClaimed", "CLAIMED", hours),
    Column("GPUHoursStranded", "STRANDED", hours),
    Column("GPUHoursOutOfService", "OUT-OF-SERVICE", hours),
    Column("GPUHoursWaiting", "WAITING", hours),
    count_column("JobsWaiting", "STILL-WAIT"),
]
COMPARED = [it for it in FIGURES[:14] if it.title]


def period_before(period: Period) -> Period:
    """The period that ends where this one starts, of as many whole months, or else as many seconds."""
    if all(month_start(moment) == moment for moment in period):
        since, until = map(datetime.fromtimestamp, period)
        months = 12 * (until.year - since.year) + until.month - since.month
        return Period(month_start(period.since, -months), period.since)
    return Period(max(2 * period.since - period.until, 0), period.since)


def capacity_table(figures: PeriodFigures, before: PeriodFigures | None = None) -> Table:
    """The report's one wide table. Its warnings go to the coverage of `figures`."""
    grouping, inventory = figures.grouping, figures.inventory
    keys = list({**figures.by_key, **(before.by_key if before else {})})

    def fields(members: list[RowKey]) -> Row:
        earlier = before.row(members) if before else {}
        return {
            **figures.row(members),
            **{f"{it.field}Before": earlier[it.field] for it in COMPARED if before},
        }

    def summed(members: list[RowKey]) -> Row:
        return {name: it for name, it in fields(members).items() if not name.startswith(_PEAKS)}

    rows, total = [{**grouping.cells(key), **fields([key])} for key in keys], summed(keys)
    is_assumed = bool(inventory and inventory.source == COLLECTOR)
    evidence = Evidence(total, figures.is_whole, is_assumed, "gpu" in grouping.names)
    for row in rows:
        row.update(conclude(row, evidence))
    grouping.sort(rows, lambda row: row["GPUHoursAllocated"])
    figures.coverage.notes += [*_warnings(figures, rows), *grouping.warnings(rows)]
    if before:
        figures.coverage.notes += [f"in the period before, {gap}" for gap in before.coverage.gaps]
    earlier = [it._replace(field=f"{it.field}Before") for it in COMPARED if before]
    return Table(
        f"Capacity by {grouping.title}",
        grouping.columns([*FIGURES, *earlier]),
        rows,
        {**grouping.label("TOTAL"), **total},
        "No job held a GPU, and none is known to be installed.",
        [{**label, **summed(members)} for label, members in grouping.families(keys)],
    )


def _warnings(figures: PeriodFigures, rows: Iterable[Row]) -> Iterator[str]:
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


def installed_statement(figures: PeriodFigures) -> str:
    """A sentence on where the installed hours are from, or nothing if there are none."""
    if not (figures.inventory and figures.has_installed):
        return ""
    since, until = map(show_time, figures.period)
    return f"Installed hours are from {figures.inventory.source}, counted from {since} to {until}."
