"""Passing over the ads and files that can have no run in a period."""

from __future__ import annotations

import re
from datetime import datetime

from condor_gpu_monitor.pool.history.coverage import Period, Stretch
from condor_gpu_monitor.pool.history.timing import VACATING

# Some ads are read all the same, since they show which time a file covers: its first, its last, and a sample.
FIRST_ADS, SAMPLE = 16, 256
_ROTATED = re.compile(r"\.(\d{8}T\d{6})(?:\.\w+)?$")
_NEARBY = 7 * 86400  # The quiet spells this near to the period tell a missing file from a lull.
_TIME_ZONES = 2 * 86400  # A rotated file's name has its schedd's local time.


def read_from(period: Period) -> float:
    """The time before which no ad that was recorded has a run in the period."""
    return period.since - VACATING


def rotated_before(path: str, period: Period) -> float | None:
    """When HTCondor rotated the file, if its name says so and that was well before the period."""
    found = _ROTATED.search(path)
    try:
        rotated = datetime.strptime(found[1], "%Y%m%dT%H%M%S").timestamp() if found else None
    except ValueError:
        return None
    return rotated if rotated and rotated + _TIME_ZONES < period.since else None


class Skim:
    """Judges the ads of one file by the dates in their text, which is far quicker than parsing them."""

    def __init__(self, path: str, period: Period) -> None:
        self._since, self._until = read_from(period), period.until
        self._rotated = rotated_before(path, period)
        self._count, self._has_skipped = 0, False
        self._nearby: Stretch | None = None
        self.left_at: float | None = None  # the file's end, once the rest of it needs no reading

    def skips(self, content: str, begin: int, end: int, banner: str) -> bool:
        self._count += 1
        clock = "\nEpochWriteDate = " if "EPOCH" in banner else "\nEnteredCurrentStatus = "
        written = _date(content, clock, begin, end)
        if written and self._since - _NEARBY < written < self._until + _NEARBY:
            self._nearby = self._nearby or Stretch("", written)
            self._nearby.add(written, None, None)
        if self._rotated and written > self._rotated + _TIME_ZONES:
            self._rotated = None  # The name is wrong.
        if self._count <= FIRST_ADS or self._count % SAMPLE == 0:
            return False
        if written < self._until:
            outside = 0 < written < self._since
            self.left_at = self._rotated if outside else None
        else:
            # A long job is recorded in a far later file than the one of its start.
            began = _date(content, "\nJobStartDate = ", begin, end) or _date(
                content, "\nQDate = ", begin, end
            )
            outside = began >= self._until
        self._has_skipped |= outside
        return outside

    def correct(self, stretch: Stretch) -> None:
        """For the ads that it was not shown."""
        stretch.last = max(stretch.last, self.left_at or 0)
        if self._has_skipped:
            stretch.known_quiet = self._nearby.longest_quiet if self._nearby else 0


def _date(content: str, prefix: str, begin: int, end: int) -> int:
    found = content.rfind(prefix, begin, end)
    digits = content[found + len(prefix) : found + len(prefix) + 11] if found >= 0 else ""
    return int(digits) if digits[10:] == "\n" and digits[:10].isdecimal() else 0
