"""The geometry of the page's plots, as percentages of their boxes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import Row, Table, hours, percent
from condor_gpu_monitor.pool.reports.hours.causes import CAUSES

SERIES = "Used", "Idle", "Unmeasured"
MOST_BARS = 10
MOST_LABELS = 6


class Stack(NamedTuple):
    label: str
    sizes: list[tuple[str, float]]  # each part's class in the style sheet, and its length
    tip: str
    total: str


class Plot(NamedTuple):
    title: str
    stacks: list[Stack]
    ticks: list[tuple[float, str]]
    legend: Sequence[tuple[str, str]] = ()  # classes and their meanings


def _sizes(parts: Iterable[tuple[str, float]], top: float) -> list[tuple[str, float]]:
    return [(kind, round(100 * value / top, 3)) for kind, value in parts]


def _stack(name: str, row: Row, top: float) -> Stack:
    values = [row[f"GPUHours{series}"] for series in SERIES]
    tip = ", ".join(f"{hours(value)} {series.lower()}" for series, value in zip(SERIES, values))
    total = f"{sum(values):,.0f}" if sum(values) >= 100 else hours(sum(values))
    return Stack(name, _sizes(zip(map(str.lower, SERIES), values), top), f"{name}: {tip}", total)


def columns_by_cause(title: str, columns: Sequence[tuple[str, str, Mapping[str, float]]]) -> Plot | None:
    """Stacked columns, each from its label on the axis, its full name, and its GPU-hours by cause."""
    totals = {cause: sum(amounts.get(cause, 0) for _, _, amounts in columns) for cause in CAUSES}
    totals = {cause: amount for cause, amount in totals.items() if amount}
    if not totals:
        return None
    highest = max(sum(amounts.values()) for _, _, amounts in columns) * (1 - 1e-6)
    power = 10.0 ** math.floor(math.log10(highest / 4))
    tick = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor * 5 >= highest)
    count, every, stacks = math.ceil(highest / tick), math.ceil(len(columns) / MOST_LABELS), []
    for index, (label, name, amounts) in enumerate(columns):
        parts = [(cause, amounts[cause]) for cause in totals if cause in amounts]
        tip = f"{name}: " + ", ".join(f"{hours(amount)} {cause}" for cause, amount in parts)
        stacks.append(Stack("" if index % every else label, _sizes(parts, tick * count), tip, ""))
    ticks = [(100 * index / count, f"{tick * index:,.12g}") for index in range(count + 1)]
    legend = [(cause, f"{cause} {amount / sum(totals.values()):.1%}") for cause, amount in totals.items()]
    return Plot(title, stacks, ticks, legend)


def largest(table: Table) -> Plot | None:
    """A bar for each of the first rows."""
    key, rows = table.columns[0], table.rows[:MOST_BARS]
    if not rows or not rows[0]["GPUHoursAllocated"]:
        return None
    stacks = [_stack(key.text(row), row, rows[0]["GPUHoursAllocated"]) for row in rows]
    return Plot(
        table.title + (f": the largest {MOST_BARS}" if len(table.rows) > MOST_BARS else ""), stacks, []
    )


def occupancy(capacity: Table) -> Plot | None:
    """A bar for each row's installed hours, divided by what became of them."""
    kinds = {
        **{"used": "Used", "idle": "Idle", "unmeasured": "Unmeasured", "unrecorded": "Unrecorded"},
        **{"claimed": "Claimed", "leased": "ReservedIdle", "down": "OutOfService", "stranded": "Stranded"},
    }
    kinds = {
        kind: name for kind, name in kinds.items() if any(row[f"GPUHours{name}"] for row in capacity.rows)
    }
    words = {kind: "out of service" if kind == "down" else kind for kind in (*kinds, "free")}
    stacks = []
    for row in [row for row in capacity.rows if row["GPUHoursInstalled"]][:MOST_BARS]:
        parts = {kind: row[f"GPUHours{name}"] or 0 for kind, name in kinds.items()}
        # Hours on unlisted machines are no part of the installed ones.
        listed = 1 - row["GPUHoursUnlisted"] / (row["GPUHoursAllocated"] or 1)
        parts.update({kind: parts[kind] * listed for kind in map(str.lower, SERIES) if kind in parts})
        parts["free"] = max(row["GPUHoursInstalled"] - sum(parts.values()), 0)
        name, sizes = capacity.columns[0].text(row), _sizes(parts.items(), sum(parts.values()))
        tip = ", ".join(f"{hours(value)} {words[kind]}" for kind, value in parts.items())
        stacks.append(Stack(name, sizes, f"{name}: {tip}", f"{percent(row['Occupancy'])} held"))
    return Plot("What became of the installed hours", stacks, [], list(words.items())) if stacks else None


def waits(capacity: Table) -> Plot | None:
    """A bar for each row's median wait, drawn on to its 95th percentile."""
    rows = [row for row in capacity.rows if row["WaitP95"] is not None][:MOST_BARS]
    longest, stacks = max((row["WaitP95"] for row in rows), default=0), []
    for row in rows if longest else ():
        name, median, slow = capacity.columns[0].text(row), row["WaitMedian"], row["WaitP95"]
        sizes = _sizes([("median", median), ("slow", slow - median)], longest)
        tip = f"{name}: median {show_duration(median)}, 95th percentile {show_duration(slow)}"
        stacks.append(Stack(name, sizes, tip, show_duration(slow)))
    legend = [("median", "median"), ("slow", "95th percentile")]
    return Plot("Wait for a first start", stacks, [], legend) if stacks else None
