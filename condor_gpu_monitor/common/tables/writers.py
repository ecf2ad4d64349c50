"""Writing rows to standard output as they come. Each `write_` function returns how many it wrote."""

from __future__ import annotations

import csv
import io
import json
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any

from condor_gpu_monitor.common.batching import batched
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Column, Table
from condor_gpu_monitor.common.tables.text import format_table, printable

# These follow their row on lines of their own, since they are too long for a column.
_BELOW_ROW = {"Detail": "", "Command": "$ "}
_BATCH_ROWS = 500  # A write for each row is slow where stdout is not buffered.


def json_encoder(indent: int | None) -> json.JSONEncoder:
    """A JSON encoder that writes money as a string, which no reader rounds."""
    return json.JSONEncoder(indent=indent, check_circular=False, default=lambda amount: f"{amount:f}")


def write_json(records: Iterable[object], indent: int | None = None) -> int:
    """Write the records as one JSON list. With no `indent`, each record has one line."""
    encode, count = json_encoder(indent).encode, 0
    for batch in batched(records, _BATCH_ROWS):
        text = ",\n".join(map(encode, batch))
        sys.stdout.write(",\n" if count else "[\n")
        sys.stdout.write(textwrap.indent(text, " " * indent) if indent else text)
        count += len(batch)
    print("\n]" if count else "[]")
    return count


@lru_cache(maxsize=1024)
def _csv_text(text: str) -> str:
    """Escape text that starts like a formula, which a spreadsheet would run."""
    return ("'" if text.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(text)


class Digits(str):
    """A number's digits. Unlike text, they may start with a minus in CSV."""


def write_csv(header: Sequence[str], rows: Iterable[Iterable[object]], line_end: str = "\n") -> int:
    """Write rows as CSV, in which no cell can steer a terminal or a spreadsheet. None is an empty cell."""
    count = 0
    for batch in batched(chain([header], rows), _BATCH_ROWS):
        text = io.StringIO()
        cells = ([_csv_text(cell) if type(cell) is str else cell for cell in row] for row in batch)
        csv.writer(text, lineterminator=line_end).writerows(cells)
        sys.stdout.write(text.getvalue())
        count += len(batch)
    return count - 1


def write_text(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int]) -> int:
    """Write rows in aligned columns, or nothing at all if there are none."""
    if rows:
        print(format_table(header, rows, right))
    return len(rows)


def write_table(table: Table, form: str) -> int:
    """Write a table in the `form` text, csv or json. Only text has the totals."""
    fields = [column.field for column in table.columns]
    if form == "json":
        return write_json(({field: row[field] for field in fields} for row in table.rows), indent=2)
    if form == "csv":
        cells = ([_csv_cell(column, row[column.field]) for column in table.columns] for row in table.rows)
        return write_csv(fields, cells, "\r\n")
    print(as_text(table) if table.rows else table.when_empty)
    return len(table.rows)


def _csv_cell(column: Column, value: Any) -> Any:
    if value is not None and column.show is show_time:
        return datetime.fromtimestamp(value).astimezone().isoformat(timespec="seconds")
    if isinstance(value, float):
        return Digits(f"{value:.9f}".rstrip("0").rstrip("."))
    if isinstance(value, Decimal):
        return Digits(f"{value:f}")
    return " ".join(value) if isinstance(value, list) else value


def as_text(table: Table) -> str:
    """The table's rows and totals, in aligned columns."""
    columns = [column for column in table.shown if column.field not in _BELOW_ROW]
    rows = [*table.rows, *table.footer]
    right = [number for number, column in enumerate(columns) if column.numeric]
    cells = ([column.text(row) for column in columns] for row in rows)
    header, *lines = format_table([str(column.title) for column in columns], cells, right).split("\n")
    below = [column.field for column in table.shown if column.field in _BELOW_ROW]
    shown = [header]
    for line, row in zip(lines, rows):
        shown += [
            line,
            *(f"    {_BELOW_ROW[field]}{printable(row[field])}" for field in below if row.get(field)),
        ]
    return "\n".join(shown)
