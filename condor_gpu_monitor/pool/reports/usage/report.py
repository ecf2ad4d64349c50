"""GPU-hours allocated, used, idle and unmeasured, by any grouping."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from condor_gpu_monitor.common.reasons import ReportReason
from condor_gpu_monitor.common.tables.columns import (
    Column,
    Row,
    Table,
    count_column,
    hours,
    percent,
    to_hours,
)
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.history.run import Outcome
from condor_gpu_monitor.pool.reports.grouping import Grouping

HOURS_COLUMNS = [
    Column("GPUHoursAllocated", "ALLOCATED", hours),
    Column("GPUHoursUsed", "USED", hours),
    Column("GPUHoursIdle", "IDLE", hours),
    Column("GPUHoursUnmeasured", "UNMEASURED", hours),
]
_LOSSES = {"GPUHoursLost": "LOST", "GPUHoursLostToEviction": "BY-EVICTION", "GPUHoursFailed": "FAILED"}
_SUMS = {
    **{name: name for name in ("held", "used", "idle", "runs", "lost")},
    "evicted": f"if(outcome = '{Outcome.EVICTED}', lost, 0)",
    "failed": f"if(outcome = '{Outcome.FAILED}', held, 0)",
}


def usage_table(table: AllocationTable, grouping: Grouping) -> Table:
    """The table of `report usage`. Warnings about its keys go to the table's coverage."""
    # An earlier run with no ad has its job's next model only for a bill to go by.
    unknown = f"if(reason = '{ReportReason.NO_RECORD}', NULL, model_name)"
    keys = [unknown if key == "model_name" else key for key in grouping.sql(table)]
    # A run may be in several rows, and counts in each of them, but only once in a total.
    divided = {"model", "gpu", "day", "month", "lease"}.intersection(grouping.names)
    selected = "FROM allocations WHERE selected AND run NOTNULL GROUP BY ALL"
    named = ", ".join(f"{key} AS key_{number}" for number, key in enumerate(keys))
    sums = ", ".join(f"fsum({seconds}) AS {name}" for name, seconds in _SUMS.items())
    query = f"SELECT {named}, {sums}, sum(runs) {selected}"
    if divided:
        several = "run_gpus > 1 OR part_of_run < 1"
        query = f"""SELECT COLUMNS('^key_'), {", ".join(f"fsum({name})" for name in _SUMS)}, sum(counted)
            FROM (
                SELECT {named}, if({several}, run, NULL) AS divided_run, {sums},
                    if(bool_or({several}), max(stands_for), sum(stands_for)) AS counted
                {selected})
            GROUP BY ALL"""
    totals, rows = {}, []
    for row in table.database.stream(query):
        key, (*amounts, runs) = grouping.decoded(row), row[len(keys) :]
        totals[key] = amounts
        rows.append({**grouping.cells(key), **_figures([amounts]), "Runs": runs})
    grouping.sort(rows, lambda row: row["GPUHoursAllocated"])
    table.coverage.notes += grouping.warnings(rows)
    total = _figures(totals.values())
    figures = [*HOURS_COLUMNS, Column("Utilization", "USE", percent), count_column("Runs", "RUNS")]
    figures += [Column(field, title if total[field] else None, hours) for field, title in _LOSSES.items()]
    return Table(
        f"GPU-hours by {grouping.title}",
        grouping.columns(figures),
        rows,
        {**grouping.label("TOTAL"), **total},
        "No job held a GPU.",
        [{**label, **_figures(totals[it] for it in members)} for label, members in grouping.families(totals)],
    )


def _figures(parts: Iterable[Sequence[float]]) -> Row:
    """The figures of one row, from parts that each have the values of `_SUMS`."""
    sums = list(map(math.fsum, zip([0] * len(_SUMS), *parts)))
    return {**usage_figures([sums[:4]]), **dict(zip(_LOSSES, map(to_hours, sums[4:])))}


def usage_figures(parts: Iterable[Sequence[float]]) -> Row:
    """The figures of one row, from parts that each have held, used and idle seconds and a number of runs."""
    held, used, idle, runs = map(math.fsum, zip((0, 0, 0, 0), *parts))
    allocated, measured = to_hours(held), to_hours(used + idle)
    return {
        "GPUHoursAllocated": allocated,
        "GPUHoursUsed": to_hours(used),
        "GPUHoursIdle": max(round(measured - to_hours(used), 9), 0.0),
        "GPUHoursUnmeasured": max(round(allocated - measured, 9), 0.0),
        "Utilization": round(used / (used + idle), 6) if used + idle else None,
        "Runs": int(runs),
    }
