"""A small table from a CSV file, however a spreadsheet or an editor saved it."""

from __future__ import annotations

import csv
import io
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.encoding import decoded

MAX_BYTES = 8 * 1024 * 1024
HEADER_WITHIN = 30  # rows
MAX_SHOWN = 20  # bad rows


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by column; an empty cell is absent


class Sheet(NamedTuple):
    rows: list[Row]
    delimiter: str
    other_columns: list[str]
    units: dict[str, str]  # by column, what its header has in brackets


def read_sheet(
    path: str,
    columns: Mapping[str, Collection[str]],
    required: Collection[str],
    free_text: Collection[str] = (),
) -> Sheet:
    """`columns` gives each column's other names. Case, spaces, punctuation and (units) don't matter.

    A cell of a `free_text` column may start with #, which otherwise makes its row a comment.
    """
    names = {_simple(name): column for column, others in columns.items() for name in (column, *others)}
    content = _read_text(path)
    closest: set[str | None] = set()
    for delimiter in ",;\t|":
        records = _records(path, content, delimiter)
        for line, header in _first_rows(records):
            found = [names.get(_simple(cell)) for cell in header]
            closest = max(closest, set(found) - {None}, key=len)
            if set(required) <= set(found):
                _refuse_twins(f"{path}, line {line}", header, found)
                data = (record for record in records if not _is_comment(record[1], found[0] in free_text))
                rows = [_row(path, line, cells, found) for line, cells in data if cells != header]
                others = [cell for cell, column in zip(header, found) if cell and not column]
                units = {name: _unit(cell) for cell, name in zip(header, found) if name}
                return Sheet([row for row in rows if row.cells], delimiter, others, units)
    lacking = ", ".join(column for column in required if column not in closest)
    raise UserError(f"{path} has no header row with the columns {', '.join(required)}: it lacks {lacking}")


def refuse_rows(heading: str, problems: list[str]) -> None:
    """Raises one error that lists them, if there are any."""
    if problems:
        more = [f"and {len(problems) - MAX_SHOWN} more"] if len(problems) > MAX_SHOWN else []
        raise UserError("\n  ".join([heading, *problems[:MAX_SHOWN], *more]))


def _first_rows(records: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    # Under the wrong delimiter, quotes don't pair up.
    with suppress(UserError):
        yield from islice((record for record in records if not _is_comment(record[1])), HEADER_WITHIN)


def _is_comment(cells: list[str], first_is_text: bool = False) -> bool:
    marked = re.match(r"#\D", cells[0]) or (re.match(r"#\d+\D", cells[0]) and not any(cells[1:]))
    return bool(marked) and not (first_is_text and any(cells[1:]))


def _unit(header: str) -> str:
    found = re.search(r"[(\[](.*)[)\]]", header[:100])
    return found[1].strip() if found else ""


def _refuse_twins(where: str, header: list[str], columns: list[str | None]) -> None:
    for column in filter(None, columns):
        if columns.count(column) > 1:
            twins = " and ".join(repr(cell) for cell, name in zip(header, columns) if name == column)
            raise UserError(f"{where}: the columns {twins} both mean {column}; keep one")


def _simple(name: str) -> str:
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", unicodedata.normalize("NFKC", name[:100]).lower())


def _read_text(path: str) -> str:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook: save it as CSV")
    text = decoded(data.rstrip(b"\x1a"))  # DOS ends a file with that
    # Text with a stray NUL may pass for UTF-16, in which it has no line ends.
    if text is None or (b"\0" in data and not re.search("[\r\n]", str(text))):
        raise UserError(f"{path} is not plain text: save it as CSV in UTF-8")
    return unicodedata.normalize("NFC", str(text))


def _records(path: str, content: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # Strict reading finds an unclosed quote, but would refuse spaces after a closed one.
    content = re.sub(rf'(?<=[^"]") +(?=[{re.escape(delimiter)}]\s*"|\r?$)', "", content, flags=re.MULTILINE)
    reader = csv.reader(
        io.StringIO(content, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for record in reader:
            cells = [_cell(cell) for cell in record]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: its quotes don't pair up ({error})") from None


def _cell(cell: str) -> str:
    cell = cell.replace("\xa0", " ").replace("\u200b", "").replace("\ufeff", "").strip()
    # How spreadsheets, and our own CSV, keep text from being taken for a number or a formula.
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    return cell[1:] if re.match(r"'[=+\-@\d]", cell) else cell


def _row(path: str, line: int, cells: list[str], columns: list[str | None]) -> Row:
    if any(cells[len(columns) :]):
        raise UserError(
            f"{path}, line {line}: it has more cells than the header; put quotes around a cell with commas"
        )
    return Row(line, {column: cell for column, cell in zip(columns, cells) if column and cell})
