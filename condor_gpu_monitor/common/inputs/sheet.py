"""The reader of rates, lease sheets and inventories: each cell is read by its column's type, or refused."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import tzinfo
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs import cells
from condor_gpu_monitor.common.inputs.cells import Choice, Model, Number, Text, Time, words_of
from condor_gpu_monitor.common.inputs.sheet_files import MAX_COLUMNS, MAX_ROWS, Grid, read_grids
from condor_gpu_monitor.common.inputs.times import zone_named

HEADER_WITHIN = 30  # rows
MAX_SHOWN = 20  # bad rows
_BRACKETS = r"[(\[](.*)[)\]]"
_ZONE = r"\b(?i:utc|gmt)([+-]\d\d?(:\d\d)?)?|\b(?!START|LAST)[A-Z]{2,3}T\b|[A-Z][a-z]{3,}(/[A-Z]\w+)+"
_NO_VALUE = {
    "#FORMULA!": "is a formula with no saved result: open the workbook in a spreadsheet program and save it",
    "#STRUCK!": "is struck through: delete it, or take the line off",
    **{
        f"#{error}": f"is the spreadsheet's error #{error}"
        for error in ("N/A", "REF!", "VALUE!", "NAME?", "DIV/0!", "NUM!", "NULL!", "SPILL!")
    },
}
# Wherever these stand, a heading or a cell says whether its row counts.
_STATUS_HEADING = r"\b(status|state|active|enabled|disabled|valid|cancel\w*|deleted|obsolete)\b"
_STATUS_CELL = r"denied|rejected|declined|cancell?ed|withdrawn|revoked|pending|draft|retired|decommissioned"

_Item = TypeVar("_Item")


class SheetColumn(NamedTuple):
    type: Text | Model | Choice | Number | Time
    headings: str = ""  # its other names, with commas between them


FROM = SheetColumn(Time(), "since, start, starts, begin, valid from, effective, effective from, first day")
UNTIL = SheetColumn(Time(is_end=True), "to, end, ends, valid until, valid to, expires, expiry, expiration")
LAST_DAY = SheetColumn(
    Time(is_end=True, is_last_day=True), "through, thru, valid through, until, to, end, expires, last date"
)
MACHINE = SheetColumn(Text(), "host, hostname, node, server, machine name, node name, server name")


class Layout(NamedTuple):
    """The columns of one kind of sheet."""

    columns: Mapping[str, SheetColumn]
    required: Sequence[str]  # "A or B" asks for one of two
    meaningful: str  # a pattern for the words of a heading that can't be ignored


class Row(NamedTuple):
    line: int
    values: dict[str, Any]  # by column; an empty cell is absent
    texts: dict[str, str]  # the same cells as written

    def period(self, start: str, end: str) -> tuple[float, float]:
        """The Unix times in these columns, or in Last day. An empty cell gives an infinite one."""
        if {end, "Last day"} <= self.values.keys():
            raise UserError(f"it has both {end} and Last day; keep one")
        since = self.values.get(start, -float("inf"))
        until = self.values.get(end, self.values.get("Last day", float("inf")))
        if until <= since:
            raise UserError(
                f"its {end} is not after its {start}; a date means its 00:00, so to include a day, "
                "give the next day, or name the column 'Last day'"
            )
        return since, until


class Sheet:
    """A CSV file or a workbook with a header row of this layout. `read` gives its rows."""

    def __init__(self, path: str, layout: Layout, now: float, date_order: str | None = None) -> None:
        self.path, self._layout, self._now = path, layout, int(now)
        self.warnings: list[str] = []
        self.remarks: list[str] = []  # the text that isn't read: titles, comments and ignored cells
        grid, self._header = self._find_header(read_grids(path))
        self._delimiter = grid.delimiter
        self._indexes: dict[str, list[int]] = {}  # by column; a date may have its time in a second cell
        for index, heading in enumerate(self._header):
            if column := _column_of(heading, layout):
                self._indexes.setdefault(column, []).append(index)
        self.headings = {column: self._checked_heading(column) for column in self._indexes}
        first = layout.columns.get(_column_of(self._header[0], layout) or "")
        is_free = first and isinstance(first.type, Text) and first.type.is_free
        self._records = []
        for line, row in islice(grid.records, MAX_ROWS):
            if _is_comment(row) and not (is_free and any(row[1:])):
                self.remarks.append(" ".join(row))
            elif row != self._header:
                self._records.append((line, row))
        if next(grid.records, None):
            raise UserError(f"{path} has more than {MAX_ROWS:,} rows")
        self.ignored = list(self._ignored_headings())
        self.warnings += [f"{path}: the column {name!r} is ignored" for name in self.ignored]
        times = [column for column in self._indexes if isinstance(layout.columns[column].type, Time)]
        self._zones = {column: _zone_in(self.headings[column]) for column in times}
        stated = re.sub(r"[^a-z]", "", " ".join(self.headings[column] for column in times).lower())
        date_order = date_order or ("dmy" if "ddmmyy" in stated else "mdy" if "mmddyy" in stated else None)
        dates = (self._text(row, column) for _, row in self._records for column in times)
        self._orders = {date_order} if date_order else cells.date_orders(dates)
        if not self._orders:
            raise UserError(f"{path} has dates with the day first and others with the month first")

    def read(self, convert: Callable[[Row], _Item], heading: str) -> dict[int, _Item]:
        """What `convert` makes of each row, by line. One error lists all bad rows under `heading`."""
        items, problems = {}, []
        for line, record in self._records:
            try:
                if any(record[len(self._header) :]):
                    raise UserError("it has more cells than the header; put quotes around a cell with commas")
                if row := self._row(line, record):
                    items[line] = convert(row)
            except UserError as error:
                problems.append(f"line {line}: {error}")
        refuse_rows(heading, problems)
        return items

    def _find_header(self, grids: list[Grid]) -> tuple[Grid, list[str]]:
        found, others = [], []
        closest: tuple[set[str | None], list[str]] = set(), []
        for grid in grids:
            titles: list[str] = []
            with suppress(UserError):  # Under the wrong delimiter, quotes don't pair up.
                left = HEADER_WITHIN
                for _, row in grid.records:
                    titles.append(" ".join(row))
                    if _is_comment(row):
                        continue
                    named = {_column_of(it, self._layout) for it in row[:MAX_COLUMNS] if it}
                    closest = max(closest, (named - {None}, row), key=lambda it: len(it[0]))
                    if not self._lacking(named):
                        found.append((grid, row))
                        self.remarks = titles[:-1]
                        break
                    if not (left := left - 1):
                        break
            if found and grid.worksheet is None:
                break
            if grid.worksheet and titles and not (found and found[-1][0] is grid):
                others.append(f"{self.path}: the worksheet {grid.worksheet!r} is ignored")
        if len(found) > 1:
            names = " and ".join(repr(grid.worksheet) for grid, _ in found)
            raise UserError(f"{self.path} has such a table in the worksheets {names}; hide all but one")
        if not found:
            unknown = [repr(it[:60]) for it in closest[1][:20] if it and not _column_of(it, self._layout)]
            raise UserError(
                f"{self.path} has no header row with the columns {', '.join(self._layout.required)}: "
                f"it lacks {', '.join(self._lacking(closest[0]))}"
                + f", and has {', '.join(unknown)}"
                * bool(unknown)
            )
        if any(found[0][1][MAX_COLUMNS - 1 :]):
            raise UserError(f"{self.path} has {MAX_COLUMNS} columns or more")
        self.warnings += others
        return found[0][0], found[0][1][:MAX_COLUMNS]

    def _lacking(self, columns: set[str | None]) -> list[str]:
        return [name for name in self._layout.required if columns.isdisjoint(name.split(" or "))]

    def _checked_heading(self, column: str) -> str:
        """The column's heading. Two headings for one column, or one that states another unit, are refused."""
        kind, indexes = self._layout.columns[column].type, self._indexes[column]
        indexes.sort(key=lambda index: "time" in words_of(self._header[index]))
        headings = [self._header[index] for index in indexes]
        is_date_and_time = isinstance(kind, Time) and ["time" in words_of(it) for it in headings] == [
            False,
            True,
        ]
        if len(headings) > 1 and not is_date_and_time:
            twins = " and ".join(map(repr, headings))
            raise UserError(f"{self.path}: the columns {twins} both mean {column}; keep one")
        for heading in headings:
            if isinstance(kind, (Number, Time)) and not _fit(heading, column, self._layout.columns[column]):
                stated = re.findall(_BRACKETS, heading[:200])[0]
                expected = kind.example if isinstance(kind, Number) else "a date such as 2027-03-01"
                raise UserError(
                    f"{self.path}: the column {heading!r} is in {stated!r}, but {column} is {expected}; "
                    f"convert it if need be, and name it {column}"
                )
        return " ".join(headings)

    def _ignored_headings(self) -> Iterator[str]:
        """The headings of the columns that aren't read. One that may change what a row means is refused."""
        read = {index for indexes in self._indexes.values() for index in indexes}
        for index, heading in enumerate(self._header):
            texts = (
                set()
                if index in read
                else {it for _, row in self._records for it in row[index : index + 1] if it}
            )
            if index in read or not (heading or texts):
                continue
            name = heading[:100] or f"number {index + 1}, with no heading"
            if texts and (
                re.search(f"{_STATUS_HEADING}|{self._layout.meaningful}", " ".join(words_of(heading)))
                or get_close_matches(
                    name.title(), self._layout.columns.keys() - self._indexes.keys(), cutoff=0.8
                )
                or any(re.fullmatch(_STATUS_CELL, text.lower()) for text in texts)
                or (index and not heading and any(map(str.isdigit, texts)))  # as after a decimal comma
            ):
                raise UserError(
                    f"{self.path} has the column {name!r}, which isn't read but may change what a row means. "
                    f"Remove it, or give it one of the names {', '.join(self._layout.columns)}"
                )
            self.remarks += sorted(texts)
            yield name

    def _text(self, record: list[str], column: str) -> str:
        return " ".join(record[index] for index in self._indexes[column] if index < len(record)).strip()

    def _row(self, line: int, record: list[str]) -> Row | None:
        """The record's typed cells. None for a row of totals, or one that fills no column that is read."""
        filled = [text for text in record if text]
        if re.fullmatch(r"(grand |sub)?totals?:?|sum:?", filled[0].lower()) and not re.search(
            r"[^\W\d_]", "".join(filled[1:]).replace("#FORMULA!", "")
        ):
            return None
        if re.fullmatch(r"(grand |sub)?totals?( \w+)?:?", record[0].lower()):
            raise UserError("it looks like a row of totals; remove it")
        row = Row(line, {}, {})
        start = self._now
        for column, (kind, _) in self._layout.columns.items():
            if column not in self._indexes or not (text := self._text(record, column)):
                continue
            if problem := _NO_VALUE.get(text):
                raise UserError(f"{column} {problem}")
            value: object = text
            if isinstance(kind, Number):
                value = cells.read_number(column, text, kind, self._delimiter)
            elif isinstance(kind, Time):
                # A zone that one heading names is the sheet's.
                zone = self._zones[column] or next(filter(None, self._zones.values()), None)
                value = start = cells.read_time(column, text, kind, start, self._orders, zone)
            elif isinstance(kind, Model):
                value = cells.read_model(column, text)
            elif isinstance(kind, Choice):
                if (word := " ".join(words_of(text))) not in kind.meanings:
                    raise UserError(f"{column} is {text[:200]!r}, not one of {', '.join(kind.meanings)}")
                value = kind.meanings[word]
            row.values[column], row.texts[column] = value, text
        if not row.values:
            self.warnings.append(
                f"{self.path}: line {line} is ignored, since it fills no column that is read"
            )
        return row if row.values else None


def refuse_rows(heading: str, problems: list[str]) -> None:
    """Raise one error that lists the problems under the heading, if there are any."""
    if problems:
        more = [f"and {len(problems) - MAX_SHOWN} more"] if len(problems) > MAX_SHOWN else []
        raise UserError("\n  ".join([heading, *problems[:MAX_SHOWN], *more]))


def _is_comment(row: list[str]) -> bool:
    """Whether the row starts with #, except as in the index #2, the heading "# GPUs" or the error #REF!."""
    if row[0] in _NO_VALUE or (any(row[1:]) and re.fullmatch(r"(?i)#( ?(of )?gpus?|\d.*)?", row[0])):
        return False
    return bool(re.match(r"#(\D|\d+\D|$)", row[0]))


def _column_of(heading: str, layout: Layout) -> str | None:
    """The column that a heading names: by all its words, or else by those outside its brackets."""
    for text in heading[:200], re.sub(_BRACKETS, " ", heading[:200]):
        fits = {name: _fit(text, name, column) for name, column in layout.columns.items()}
        if any(fits.values()):
            return max(fits, key=fits.__getitem__)
    return None


def _fit(heading: str, name: str, column: SheetColumn) -> int:
    """The length of the column's longest name in the heading, or 0 unless the other words are its units."""
    words = words_of(re.sub(_ZONE, " ", heading) if isinstance(column.type, Time) else heading)[:16]
    if isinstance(column.type, Time):
        words = [word for word in words if word not in ("per", "+")]  # as in DD/MM/YYYY
    units = column.type.units if isinstance(column.type, (Number, Time)) else ""
    names = {it.replace(" ", "") for it in (name.lower(), *column.headings.split(","))}
    others = [index for index, word in enumerate(words) if not re.fullmatch(units, word)]
    spans = (
        "".join(words[first:end])
        for first in range(min(others, default=len(words)) + 1)
        for end in range(max(others, default=first) + 1, len(words) + 1)
    )
    return max((len(span) for span in spans if span in names), default=0)


def _zone_in(heading: str) -> tzinfo | None:
    found = re.search(_ZONE, heading)
    return zone_named(found[0]) if found else None
