"""The geometry of the page's plots, as percentages of their boxes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import Row, Table, hours, percent

SERIES = "Used", "Idle", "Unmeasured"
MOST_COLUMNS = 120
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


def _stack(label: str, name: str, rows: list[Row], top: float) -> Stack:
    values = [sum(row[f"GPUHours{series}"] for row in rows) for series in SERIES]
    tip = ", ".join(f"{hours(value)} {series.lower()}" for series, value in zip(SERIES, values))
    total = f"{sum(values):,.0f}" if sum(values) >= 100 else hours(sum(values))
    return Stack(label, _sizes(zip(map(str.lower, SERIES), values), top), f"{name}: {tip}", total)


def over_time(by_day: Table) -> Plot | None:
    """A column a day, or a week where days would be too thin. A day with no runs keeps its place."""
    rows = {date.fromisoformat(row["Day"]): row for row in by_day.rows if row["Day"]}
    if not any(row["GPUHoursAllocated"] for row in rows.values()):
        return None
    first = min(rows)
    days = (max(rows) - first).days + 1
    step = 1 if days <= MOST_COLUMNS else 7 * math.ceil(days / 7 / MOST_COLUMNS)
    groups: list[list[Row]] = [[] for _ in range(math.ceil(days / step))]
    for day, row in rows.items():
        groups[(day - first).days // step].append(row)
    highest = max(sum(row["GPUHoursAllocated"] for row in group) for group in groups)
    power = 10.0 ** math.floor(math.log10(highest / 4))
    tick = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor * 5 >= highest)
    count = math.ceil(highest / tick)
    every = math.ceil(len(groups) / MOST_LABELS)
    stacks = []
    for index, group in enumerate(groups):
        day = first + timedelta(index * step)
        label = "" if index % every else day.strftime("%b %d" if days <= 366 else "%b %Y")
        stacks.append(_stack(label, day.isoformat(), group, tick * count))
    ticks = [(100 * index / count, f"{tick * index:,g}") for index in range(count + 1)]
    return Plot("GPU-hours by day" if step == 1 else f"GPU-hours in each {step} days", stacks, ticks)


def largest(table: Table) -> Plot | None:
    """A bar for each of the first rows."""
    key, rows = table.columns[0], table.rows[:MOST_BARS]
    if not rows or not rows[0]["GPUHoursAllocated"]:
        return None
    stacks = [_stack(key.text(row), key.text(row), [row], rows[0]["GPUHoursAllocated"]) for row in rows]
    return Plot(
        table.title + (f": the largest {MOST_BARS}" if len(table.rows) > MOST_BARS else ""), stacks, []
    )


def occupancy(capacity: Table) -> Plot | None:
    """A bar for each row's installed hours, divided by what became of them."""
    kinds = {"used": "Used", "idle": "Idle", "unmeasured": "Unmeasured", "reserved": "ReservedIdle"}
    legend = [*((kind, kind) for kind in kinds), ("free", "free")]
    stacks = []
    for row in [row for row in capacity.rows if row["GPUHoursInstalled"]][:MOST_BARS]:
        parts = {kind: row[f"GPUHours{name}"] or 0 for kind, name in kinds.items()}
        # Hours on unlisted machines are no part of the installed ones.
        listed = 1 - row["GPUHoursUnlisted"] / (row["GPUHoursAllocated"] or 1)
        parts.update({kind: parts[kind] * listed for kind in ("used", "idle", "unmeasured")})
        parts["free"] = max(row["GPUHoursInstalled"] - sum(parts.values()), 0)
        name, sizes = capacity.columns[0].text(row), _sizes(parts.items(), sum(parts.values()))
        tip = ", ".join(f"{hours(value)} {kind}" for kind, value in parts.items())
        stacks.append(Stack(name, sizes, f"{name}: {tip}", f"{percent(row['Occupancy'])} held"))
    return Plot("What became of the installed hours", stacks, [], legend) if stacks else None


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
