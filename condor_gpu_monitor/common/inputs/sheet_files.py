"""The cells of a CSV file or an .xlsx workbook, as text."""

from __future__ import annotations

import csv
import io
import re
import sys
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.encoding import decoded

MAX_BYTES = 8 * 1024 * 1024
MAX_ROWS = 100_000
MAX_COLUMNS = 128  # of a worksheet
_LAST_ROW = 1 << 20  # A worksheet's empty rows may be formatted down to here.

# A row's line number and its cells.
Record = tuple[int, list[str]]


class Grid(NamedTuple):
    """One way to read a file: a workbook's worksheet, or a text file split at one delimiter."""

    records: Iterator[Record]
    delimiter: str = ""
    worksheet: str | None = None


def read_grids(path: str) -> list[Grid]:
    """Each visible worksheet of a workbook, or a text file under each usual delimiter. `-` is stdin."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _worksheets(path, data)
    text = decoded(data.rstrip(b"\x1a"))  # DOS ends a file with Ctrl-Z.
    if text is None or (b"\n" in data and "\n" not in str(text)):
        raise UserError(f"{path} is not plain text: save it as CSV in UTF-8")
    return [Grid(_csv_records(path, str(text), delimiter), delimiter) for delimiter in ",;\t|"]


def _csv_records(path: str, content: str, delimiter: str) -> Iterator[Record]:
    # Strict reading finds an unclosed quote, but would refuse spaces after a closed one.
    content = re.sub(rf'(?<=[^"]") +(?=[{re.escape(delimiter)}]\s*"|\r?$)', "", content, flags=re.MULTILINE)
    lines = io.StringIO(content, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            if any(cells := [_cleaned(cell) for cell in record]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: its quotes don't pair up ({error})") from None


def _cleaned(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ")
    cell = cell.replace("\u200b", "").replace("\ufeff", "").strip()
    # How spreadsheets, and our own CSV, keep text from being taken for a number or a formula.
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    return cell[1:] if re.match(r"'[=+\-@\d]", cell) else cell


def _worksheets(path: str, data: bytes) -> list[Grid]:
    import openpyxl  # Only a workbook pays for this import.

    try:
        parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
        if sum(part.file_size for part in parts) > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB when unpacked: save it as CSV")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that it would not save again
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=results, keep_links=False)
                for results in (True, False)
            )
            return [
                Grid(iter(list(_worksheet_records(path, sheet, formulas[sheet.title]))), "", sheet.title)
                for sheet in values.worksheets
                if sheet.sheet_state == "visible"
            ]
    except UserError:
        raise
    except Exception as error:  # openpyxl raises almost any kind on a damaged file.
        raise UserError(
            f"{path} is damaged, encrypted or no .xlsx workbook ({error}): save it as CSV or .xlsx"
        ) from None


def _worksheet_records(path: str, values: Any, formulas: Any) -> Iterator[Record]:
    # A cell that is merged downwards holds for each of its rows. Read-only mode doesn't list them.
    from openpyxl.utils import column_index_from_string

    merges = re.findall(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"', values._get_source().read())
    last_rows = {(int(top), column_index_from_string(at.decode()) - 1): int(end) for at, top, end in merges}
    merged: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
    for sheet in values, formulas:
        sheet.reset_dimensions()  # Some programs write a wrong size.
    rows = zip(
        values.iter_rows(max_col=MAX_COLUMNS), formulas.iter_rows(max_col=MAX_COLUMNS, values_only=True)
    )
    for line, (row, written) in enumerate(rows, 1):
        is_empty = written.count(None) == len(written)
        if line > (_LAST_ROW if is_empty else MAX_ROWS):
            raise UserError(f"{path} has more than {MAX_ROWS:,} rows")
        if is_empty:
            continue
        cells = ["" if source is None else _cell_text(cell) for cell, source in zip(row, written)]
        for index, text in enumerate(cells):
            if (line, index) in last_rows:
                merged[index] = last_rows[line, index], text
            elif index in merged and line <= merged[index][0]:
                cells[index] = merged[index][1]
        if any(cells):
            yield line, cells


def _cell_text(cell: Any) -> str:
    """A workbook's cell as CSV would have it, with the units that its format shows, but never rounded."""
    value, style = cell.value, cell.number_format.split(";")[0]
    if value is None:
        return "" if cell.data_type == "str" else "#FORMULA!"
    if cell.font and cell.font.strike:
        return "#STRUCK!"
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, (date, time)):
        is_month = type(value) is date and value.day == 1 and "d" not in style.lower()
        return str(value)[:7] if is_month else str(value)
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.0f}s"
    if isinstance(value, (str, bool)):
        return _cleaned(str(value))
    shown = re.findall(r'"([^"]*)"|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|\\(.)|([$€£¥%])', style)
    unit = "".join(map("".join, shown))
    return f"{value * 100 if '%' in unit else value:.15g} {unit}".strip()
