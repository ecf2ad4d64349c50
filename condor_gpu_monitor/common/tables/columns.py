"""A report's rows, and how each column reads, whether as text, CSV, JSON or HTML."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from condor_gpu_monitor.common.inputs.times import show_duration, show_time

Row = dict[str, Any]
MISSING = "-"


def hours(value: float) -> str:
    """Format hours, with enough digits that a run of seconds doesn't read as 0."""
    return f"{value:,.2f}" if value >= 0.1 or value == 0 else f"{value:.4f}"


def percent(value: float) -> str:
    return f"{value:.0%}"


def mebibytes(value: float) -> str:
    return f"{value:,.0f} MiB"


def money(value: Decimal) -> str:
    return f"{value:,f}"


def words(value: Any) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)


def to_hours(seconds: float) -> float:
    return round(seconds / 3600, 9) + 0.0


class Column(NamedTuple):
    field: str  # its name in JSON and CSV
    title: str | None = None  # None keeps it out of the table
    show: Callable[[Any], str] = words
    missing: str = MISSING

    @property
    def numeric(self) -> bool:
        return self.show not in (words, show_time)

    def text(self, row: Row) -> str:
        value = row.get(self.field)
        return self.missing if value is None or value == [] else self.show(value)


def count_column(field: str, title: str) -> Column:
    return Column(field, title, "{:,}".format)


def duration_column(field: str, title: str) -> Column:
    return Column(field, title, show_duration)


class Table(NamedTuple):
    title: str
    columns: Sequence[Column]
    rows: list[Row]
    total: Row | None = None
    when_empty: str = "Nothing to report."
    subtotals: Sequence[Row] = ()  # of some of the rows, which the total counts once

    @property
    def shown(self) -> list[Column]:
        return [column for column in self.columns if column.title]

    @property
    def footer(self) -> list[Row]:
        """The totals that a reader is shown. CSV and JSON have none."""
        return [*self.subtotals, *([self.total] if self.total and len(self.rows) > 1 else [])]
