"""The dates of a sheet, read in the order of day and month that the sheet as a whole shows."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.sheet import Row, Sheet
from condor_gpu_monitor.common.inputs.times import is_time_of_day, order_of, parse_second, zone_named

FROM_NAMES = ["since", "start", "start date", "valid from", "effective", "effective from", "effective date"]
UNTIL_NAMES = ["to", "end", "end date", "valid until", "valid to", "expires"]


class SheetDates:
    """`columns` are those that hold dates. A `day_first` of None leaves the order to the dates."""

    def __init__(
        self, path: str, sheet: Sheet, columns: Sequence[str], day_first: bool | None = None
    ) -> None:
        zones = {column: zone_named(sheet.units.get(column, "")) for column in columns}
        # A zone that one header names is the sheet's.
        self._zones = {
            column: zone or next(filter(None, zones.values()), None) for column, zone in zones.items()
        }
        if day_first is None:
            orders = {order_of(row.cells.get(column, "")) for row in sheet.rows for column in columns}
            if {True, False} <= orders:
                raise UserError(f"{path} has dates with the day first and others with the month first")
            day_first = True if True in orders else False if False in orders else None
        self._day_first = day_first

    def read(self, row: Row, column: str, now: float) -> int:
        """A cell as a Unix time. A duration in it counts from `now`."""
        text = row.cells[column]
        if is_time_of_day(text):
            raise UserError(f"its {column}, {text!r}, has no date")
        return parse_second(text, now, ahead=True, day_first=self._day_first, zone=self._zones[column])

    def validity(self, row: Row, now: float) -> tuple[float, float]:
        """From the columns From and Until. An empty cell leaves that end open, and so infinite."""
        since = self.read(row, "From", now) if "From" in row.cells else -float("inf")
        until = self.read(row, "Until", now) if "Until" in row.cells else float("inf")
        if until <= since:
            raise UserError("its Until is not after its From; a date means its 00:00")
        return since, until
