"""The capacity report for a reader: its one wide table as a few narrow ones, and its conclusions."""

from __future__ import annotations

from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, Table
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.figures import PeriodFigures

_HOURS = [
    f"GPUHours{kind}" for kind in ("Installed", "Allocated", "Used", "Idle", "Unmeasured", "ReservedIdle")
]
_DEMAND = ["Occupancy", "Utilization", "GPUsInstalled", "PeakGPUs", "Jobs", "WaitMedian", "WaitP95"]
_FIT = ["GPUHoursFitSlice", "GPUHoursFitSmaller", "SmallerModel"]
_LOST = ["GPUHoursUnrecorded", "GPUHoursClaimed", "GPUHoursStranded", "GPUHoursOutOfService"]
_WAITING = ["GPUHoursWaiting", "JobsWaiting"]
_CHANGES = ["GPUHoursInstalled", "GPUHoursAllocated", "GPUHoursUsed", "PeakGPUs", "WaitP95"]


def narrow_tables(table: Table, figures: PeriodFigures, before: PeriodFigures | None = None) -> list[Table]:
    """The wide table's columns, as tables of hours, demand, fit and change."""
    keys = [it for it in figures.grouping.columns([]) if it.title]
    columns = {column.field: column for column in table.columns}
    columns["SmallerModel"] = Column("SmallerModel", "SMALLER-MODEL")

    def view(title: str, fields: list[str]) -> Table:
        return table._replace(title=title, columns=[*keys, *(columns[field] for field in fields)])

    tables = [view(f"{table.title}, in GPU-hours", _HOURS)]
    if table.rows:
        tables.append(view("Demand", [*_DEMAND, "Verdict"]))
    if table.rows and figures.has_causes:
        waiting = _WAITING if figures.has_demand else []
        title = (
            "GPU-hours that other jobs could not have"
            + ", and that waiting jobs asked for" * figures.has_demand
        )
        tables.append(view(title, [*_LOST, *waiting]))
    if any(row[field] is not None for row in table.rows for field in _FIT[:2]):
        tables.append(view("GPU-hours that would have fitted a slice or a smaller model", _FIT))
    if before and table.rows:
        tables.append(_comparison(view("", _CHANGES), len(keys), before.period))
    return tables


def _comparison(table: Table, key_count: int, before: Period) -> Table:
    columns = list(table.columns[:key_count])
    for column in table.columns[key_count:]:
        columns += [column, column._replace(field=f"{column.field}Before", title="BEFORE")]
    title = f"Beside the period before, {show_time(before.since)} to {show_time(before.until)}"
    return table._replace(title=title, columns=columns)


def conclusions(
    table: Table, figures: PeriodFigures, before: PeriodFigures | None = None
) -> list[tuple[str, str, str]]:
    """Each row's name, verdict and reasons. Rows that can't be judged come as one, for each reason."""
    keys, found = [it for it in figures.grouping.columns([]) if it.title], []
    unjudged: dict[str, list[str]] = {}
    for row in table.rows:
        name = ", ".join(key.text(row) for key in keys)
        if row["Verdict"] == "unknown":
            unjudged.setdefault(row["Conclusion"], []).append(name)
        else:
            found.append((name, row["Verdict"], row["Conclusion"] + _change(row, figures, before)))
    for reason, names in unjudged.items():
        found.append((", ".join(names) if len(names) <= 3 else f"{len(names)} rows", "unknown", reason))
    return found


def _change(row: Row, figures: PeriodFigures, before: PeriodFigures | None) -> str:
    """A sentence on how the held hours changed, by the day, since months differ in length."""
    if not (before and before.is_whole and figures.is_whole and row["GPUHoursAllocatedBefore"]):
        return ""
    lengths = (figures.period.until - figures.period.since) / (before.period.until - before.period.since)
    change = row["GPUHoursAllocated"] / row["GPUHoursAllocatedBefore"] / lengths - 1 if lengths > 0 else -1
    amount = "as many" if abs(change) < 0.005 else f"{abs(change):.0%} {'more' if change > 0 else 'fewer'}"
    return f" Jobs held {amount} hours a day {'as' if amount == 'as many' else 'than'} in the period before."
