"""The rows of `report hours`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, to_hours
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.hours.causes import CAUSES
from condor_gpu_monitor.pool.reports.hours.table import HoursTable

SEVERAL = "(several)"
# Time without an owner of up to this many seconds doesn't end a holder's turn on a GPU.
LONGEST_BREAK = 300
_RANKS = {cause: rank for rank, cause in enumerate(CAUSES)}
_UNOWNED = "('stranded', 'free-with-demand', 'free', 'unknown')"
# A turn lasts while one owner has the GPU under one lease or none, or while it has one cause and no user.
_IN_TURNS = f"""(
    WITH marked AS (
        SELECT *, CASE WHEN cause IN {_UNOWNED} AND until - since <= {LONGEST_BREAK} THEN NULL
            WHEN starts_with(cause, 'free') THEN hash('free')
            WHEN run NOTNULL OR cause IN ('leased', 'claimed') THEN hash(owner, lease, after_expiry)
            ELSE hash(owner, cause) END AS holder
        FROM hours WHERE selected),
    changes AS (
        SELECT *, holder NOTNULL AND holder IS DISTINCT FROM
            lag(holder IGNORE NULLS) OVER (PARTITION BY machine, gpu ORDER BY since, holder) AS is_new
        FROM marked)
    SELECT *, sum(is_new::INT) OVER (PARTITION BY machine, gpu ORDER BY since, holder) AS turn
    FROM changes)"""


def cause_table(found: HoursTable, grouping: Grouping, leases: Sequence[Lease]) -> Table:
    """A row for each cause and key. By GPU, there is one for each cause in each holder's turn."""
    by_gpu, notes = "gpu" in grouping.names, found.table.coverage.notes
    rows = _rows(found, grouping, {lease.id: lease.reason for lease in leases})
    notes += grouping.warnings(rows)
    total = math.fsum(row["GPUHours"] for row in rows)
    of_causes = defaultdict(list)
    for row in rows:
        row["Part"] = round(row["GPUHours"] / total, 9) if total else None
        of_causes[row["Cause"]].append(row["GPUHours"])
    notes += _excess_warnings(found, total)
    _sort(rows, grouping)
    is_leased = any(row["Lease"] for row in rows)
    keys = [it for it in grouping.columns([]) if it.field != "Owner"]
    figures = [
        *([Column("Since", "FROM", show_time), Column("Until", "UNTIL", show_time)] if by_gpu else []),
        Column("Cause", "CAUSE"),
        Column("Owner", "OWNER"),
        Column("GPUHours", "GPU-HOURS", hours),
        Column("Part", None if by_gpu else "PART", "{:.1%}".format),
        *([Column("Lease", "LEASE" * is_leased or None)] if by_gpu and "lease" not in grouping.names else []),
        *(
            [Column("LeaseReason", "REASON" * is_leased or None)]
            if by_gpu or "lease" in grouping.names
            else []
        ),
        Column("LeaseExpired"),
        Column("Detail", "DETAIL" if any(row["Detail"] for row in rows) else None, missing=""),
    ]
    grouping.columns([it for it in figures if it.field != "Owner"])  # It refuses an attribute of such a name.
    # The time that nobody held has no schedd or job, which is not the same as an unknown one.
    columns = [*(it._replace(missing="-") if it.field == "Schedd" else it for it in keys), *figures]

    def sum_row(label: str, amount: float, detail: str) -> Row:
        blank = dict.fromkeys((it.field for it in columns if not it.numeric and it.show is not show_time), "")
        return {**blank, "Cause": label, "GPUHours": amount, "Part": amount / (total or 1), "Detail": detail}

    subtotals = [
        sum_row(f"all {cause}", math.fsum(of_causes[cause]), "")
        for cause in CAUSES
        if len(of_causes[cause]) > 1
    ]
    title = f"{'Installed ' * found.selects_all}GPU-hours and their causes, by {grouping.title}"
    return Table(
        title, columns, rows, sum_row("TOTAL", total, ""), "No GPU is known for this period.", subtotals
    )


def _rows(found: HoursTable, grouping: Grouping, reasons: dict[int, str]) -> list[Row]:
    keys, by_gpu = grouping.sql(found.table), "gpu" in grouping.names
    named = ", ".join(f"{key} AS key_{number}" for number, key in enumerate(keys))
    turn = "turn, owner AS holder, lease" if by_gpu else "0 AS turn, NULL AS holder, NULL AS lease"
    # The details of a row are the three that have most of its hours.
    query = f"""SELECT COLUMNS('^key_'), cause, after_expiry, turn, holder, lease,
            min(first_owner), max(last_owner), fsum(seconds), min(since), max(until),
            arg_max(detail, seconds, 3) FILTER (detail NOTNULL)
        FROM (
            SELECT {named}, cause, after_expiry, {turn}, detail,
                min(owner) AS first_owner, max(owner) AS last_owner,
                fsum(seconds) AS seconds, min(since) AS since, max(until) AS until
            FROM {_IN_TURNS if by_gpu else "hours WHERE selected"} GROUP BY ALL)
        GROUP BY ALL"""
    rows = []
    for values in found.table.database.stream(query):
        cause, after_expiry, turn, _, lease, first, last, seconds, since, until, details = values[len(keys) :]
        cells = grouping.cells(grouping.decoded(values))
        lease = cells.get("Lease", lease)
        rows.append(
            {
                "Owner": first if first == last else SEVERAL,
                **cells,
                "Cause": cause,
                "GPUHours": to_hours(seconds),
                "Since": int(since) or None,
                "Until": int(until) if since else None,
                "Lease": lease,
                "LeaseReason": reasons.get(lease),
                "LeaseExpired": after_expiry,
                "Detail": "kept after its lease expired"
                if after_expiry
                else "; ".join(details or ()) or None,
                "turn": (turn, int(since) if by_gpu else 0),
            }
        )
    return rows


def _sort(rows: list[Row], grouping: Grouping) -> None:
    """By the keys other than the owner, as every report sorts them, then by turn, cause and size."""
    rows.sort(key=lambda row: row["LeaseExpired"])
    rows.sort(key=lambda row: (row.pop("turn"), _RANKS[row["Cause"]], -row["GPUHours"], row["Owner"] or ""))
    if names := [name for name in grouping.names if name != "owner"]:
        Grouping(names).sort(rows, lambda row: 0 if "gpu" in names else row["GPUHours"])


def _excess_warnings(found: HoursTable, total: float) -> list[str]:
    if not found.selects_all:
        return ["only the selected jobs' hours are shown, and not the other installed hours"]
    query = "SELECT fsum(gpus * (until - since)) / 3600 FROM installed_intervals"
    installed = found.table.database.rows(query)[0][0]
    if not installed or total <= 1.001 * installed:
        return []
    return [
        f"jobs and leases had {hours(total - installed)} GPU-hours beyond the {hours(installed)} "
        "that are known to have been installed, and the total includes them"
    ]
