"""A tier's rows, and how several become one."""

from __future__ import annotations

import sqlite3
from collections.abc import Collection, Sequence
from operator import itemgetter, mul
from typing import Any, NamedTuple

from condor_gpu_monitor.node.store.schema import COUNTERS, SAMPLES, Tier

# time, series, ms, then for the chosen metrics their values, their peaks, and their measured ms.
# A peak is None where it equals the value, and a measured time where it equals the row's.
Row = Sequence[Any]
TIME, SERIES, MS, VALUES = range(4)
_MOST_PARAMETERS = 900  # older SQLite takes 999


class Figure(NamedTuple):
    value: float
    peak: int
    ms: int


def column_names(metrics: Sequence[str]) -> list[str]:
    return ["time", "series", "ms", *(metric + end for end in ("", "_peak", "_ms") for metric in metrics)]


def select(
    connection: sqlite3.Connection,
    tier: Tier,
    metrics: Sequence[str],
    after: int,
    until: int,
    series: Collection[int] | None = None,
    *,
    values_only: bool = False,
    lacking: Collection[str] = (),
) -> list[Row]:
    """The rows in order of time. They are fetched whole, since an open cursor holds up checkpoints."""
    columns, first_peak = column_names(metrics), VALUES + len(metrics)
    if values_only:
        del columns[first_peak:]
    elif tier is SAMPLES:
        columns[first_peak:] = [c if c == "memory_used_peak" else "NULL" for c in columns[first_peak:]]
    if lacking:
        columns = ["NULL" if column in lacking else column for column in columns]
    query = f"SELECT {', '.join(columns)} FROM {tier.table} WHERE time > ? AND time <= ?"
    if series is None or len(series) > _MOST_PARAMETERS:
        found = connection.execute(f"{query} ORDER BY time", (after, until)).fetchall()
        return found if series is None else [row for row in found if row[SERIES] in series]
    query += f" AND series IN ({', '.join('?' * len(series))}) ORDER BY time"
    return connection.execute(query, (after, until, *series)).fetchall()


def figures(rows: Sequence[Row], metrics: Sequence[str]) -> list[Figure | None]:
    """Each metric over rows that are in order of time. A mean covers only the time that was measured."""
    columns: list[Sequence[Any]] = list(zip(*rows))
    count, lengths = len(metrics), columns[MS]
    blank, whole = (None,) * len(rows), sum(lengths)
    found: list[Figure | None] = []
    for position, metric in enumerate(metrics, VALUES):
        values, peaks, measured = columns[position::count]
        if values == blank:
            found.append(None)
            continue
        weights, total = lengths, whole
        if measured != blank or None in values:
            kept = [(v, m or length) for v, m, length in zip(values, measured, lengths) if v is not None]
            values, weights = zip(*kept)
            total = sum(weights)
        peak = max(values) if peaks == blank else max(*values, *(p for p in peaks if p is not None))
        value = values[-1] if metric in COUNTERS else sum(map(mul, values, weights)) / total
        found.append(Figure(value, peak, total))
    return found


def merge(rows: Sequence[Row], metrics: Sequence[str]) -> Row:
    """One row for several of one series."""
    if len(rows) == 1:
        return rows[0]
    ms = sum(row[MS] for row in rows)
    found = figures(rows, metrics)
    return (
        rows[-1][TIME],
        rows[-1][SERIES],
        ms,
        *[round(f.value) if f else None for f in found],
        *[f.peak if f and f.peak != round(f.value) else None for f in found],
        *[f.ms if f and f.ms != ms else None for f in found],
    )


def merge_each_series(rows: Sequence[Row], metrics: Sequence[str]) -> list[Row]:
    groups: dict[int, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[SERIES], []).append(row)
    return sorted((merge(group, metrics) for group in groups.values()), key=itemgetter(TIME, SERIES))
