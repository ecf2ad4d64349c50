"""The archive's manifest.json, which lists its files and says what they cover. Dates are Unix times."""

from __future__ import annotations

from typing import Any, Optional

from msgspec import Struct

FORMAT = 1

# msgspec evaluates these, which Python 3.9 can't do for `X | None`.
_MaybeFloat = Optional[float]
_MaybeText = Optional[str]


class Part(Struct, frozen=True, omit_defaults=True):
    """One Parquet file in each of some tables. They are written together, and never changed."""

    month: str  # in UTC, as 2026-11
    number: int
    checksums: dict[str, int]  # the CRC-32 of each file, by table
    rows: int  # in its first table
    since: float  # Its rows tell of no time outside these two. It is 0 if some have no dates.
    until: float
    is_open: bool = False  # Its rows tell of things that still go on, so the next update will replace them.
    # The rest is only of job ads and their runs.
    submitted: tuple[float, float] = (0, 0)  # the range of the dates in its GlobalJobIds
    attribute_lists: tuple[
        int, ...
    ] = ()  # the indexes in `Manifest.attribute_lists` with which ads were read
    rules: str = ""  # the release that derived its runs
    has_skipped: bool = False  # ads that can't be counted

    def file(self, table: str) -> str:
        """The file's path within the archive."""
        return f"{table}/{self.month}.{self.number}.parquet"


class CoveredInterval(Struct, omit_defaults=True):
    """A time for which one schedd's history was read whole, from a file or from the schedd itself."""

    schedd: str
    since: float
    until: float
    file: _MaybeText = None
    from_first_job: bool = False  # The schedd had no job before `since`.
    lull: float = 0  # The next interval may be this many seconds away without leaving a gap.
    has_queue: bool = False


class Watermark(Struct, frozen=True):
    """Where the last read of a history began: its newest ads then, each as its GlobalJobId and its time."""

    newest: tuple[str, int]
    older: Optional[tuple[str, int]]  # noqa: UP045


class Schedd(Struct, omit_defaults=True):
    """A schedd that the collector has listed, or that an admin has retired."""

    watermarks: dict[str, Watermark] = {}  # of "history" and "epochs"
    read: _MaybeFloat = None  # when it last answered in full
    failure: _MaybeText = None  # why it hasn't since
    is_retired: bool = False


class FileWarnings(Struct):
    """What was wrong with a loaded file, and the times that it tells of."""

    since: float
    until: float
    gaps: list[str]
    notes: list[str]


class Manifest(Struct):
    format: int = FORMAT
    updated: _MaybeFloat = None  # when the pool was last asked
    pool: _MaybeText = None  # its collector
    next_number: int = 1  # of a part
    next_run: int = 0  # in the column `run`
    parts: list[Part] = []
    attribute_lists: list[list[str]] = []  # each list of job attributes that an update has kept
    coverage: list[CoveredInterval] = []
    schedds: dict[str, Schedd] = {}
    file_warnings: dict[str, FileWarnings] = {}  # by the file's path
    state: dict[str, Any] = {}  # what any other source needs for its next update, by its name
