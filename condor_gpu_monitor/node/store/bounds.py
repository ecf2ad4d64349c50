"""The store's bounds on age and size."""

from __future__ import annotations

import sqlite3
from typing import NamedTuple

from condor_gpu_monitor.common import sqlite
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.store.schema import HOURS, MINUTES, period_end

_DAY = 24 * HOURS.period
# Longer than the 25 h that Cloud Monitoring accepts after an outage.
SAMPLES_AGE = 2 * _DAY


class Bounds(NamedTuple):
    age: int
    total_bytes: int

    @classmethod
    def of(cls, settings: Settings) -> Bounds:
        days, megabytes = min(settings.store_days, 1e6), min(max(settings.store_megabytes, 1), 1e9)
        return cls(round(days * _DAY), round(megabytes * 1e6))

    @property
    def log_bytes(self) -> int:
        return min(self.total_bytes // 4, 4_000_000)

    @property
    def data_bytes(self) -> int:
        """The bytes left for data after the log, its index, and the growth between two prunings."""
        return self.total_bytes - 2 * self.log_bytes


class _Table(NamedTuple):
    name: str
    # It loses only whole periods of the next tier, so that a reader can tell which tier to use.
    step: int
    # Short of room, each table keeps a length of time in proportion to this.
    weight: int


_TABLES = (
    _Table("samples", MINUTES.period, 1),
    _Table("minutes", HOURS.period, 16),
    _Table("hours", HOURS.period, 256),
    _Table("runs", 1, 256),
)


def enforce(connection: sqlite3.Connection, bounds: Bounds, now: int) -> None:
    for table in _TABLES if _clock_is_believed(connection, bounds, now) else ():
        age = min(bounds.age, SAMPLES_AGE) if table.name == "samples" else bounds.age
        _drop(connection, table, (now - age) // table.step * table.step)
    _drop_unused_series(connection, now)
    while _pages(connection, "page_count") - _pages(connection, "freelist_count") > bounds.data_bytes:
        if not _make_room(connection, now):
            break
        _drop_unused_series(connection, now)
    # Free pages are soon used again, so give them back only when there are many.
    while _pages(connection, "freelist_count") > bounds.log_bytes // 4:
        before = _pages(connection, "page_count")
        connection.executescript(f"PRAGMA incremental_vacuum({bounds.log_bytes // 16 // 4096})")
        if _pages(connection, "page_count") >= before:
            break


def _clock_is_believed(connection: sqlite3.Connection, bounds: Bounds, now: int) -> bool:
    """Whether to prune by the present time.

    A clock that leaps past all history, as a wrong one may at boot, gets an hour to be put right.
    """
    earlier = now - bounds.age - 2 * HOURS.period, now - min(bounds.age, HOURS.period)
    query = "SELECT 1 FROM minutes WHERE time > ? AND time <= ? LIMIT 1"
    return bool(connection.execute(query, earlier).fetchall())


def _pages(connection: sqlite3.Connection, count: str) -> int:
    """The bytes in one of SQLite's counts of pages."""
    pages, size = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in (count, "page_size"))
    return int(pages * size)


def _oldest(connection: sqlite3.Connection, table: _Table) -> int | None:
    oldest: int | None = connection.execute(f"SELECT min(time) FROM {table.name}").fetchone()[0]
    return oldest


def _drop(connection: sqlite3.Connection, table: _Table, until: int) -> None:
    # A little at a time, since the log must hold a whole transaction.
    while (oldest := _oldest(connection, table)) is not None and oldest <= until:
        end = min(until, period_end(oldest + HOURS.period, table.step))
        connection.execute(f"DELETE FROM {table.name} WHERE time <= ?", (end,))


def _make_room(connection: sqlite3.Connection, now: int) -> bool:
    """Drop the oldest hundredth of the table that is furthest over its share."""
    choices = []
    finer_oldest = now
    for table in _TABLES:
        oldest = _oldest(connection, table)
        if oldest is None:
            continue
        # A tier reaches at least as far back as the finer ones, and keeps the period being filled.
        limit = ((now if table.name == "runs" else finer_oldest) - 1) // table.step * table.step
        if oldest <= limit:
            until = min(limit, period_end(oldest + (now - oldest) // 100, table.step))
            choices.append(((now - oldest) / table.weight, table, until))
        finer_oldest = min(finer_oldest, oldest)
    if choices:
        _drop(connection, *max(choices)[1:])
        return True
    # All that is left was written while the clock ran ahead.
    with sqlite.transaction(connection):
        dropped = [connection.execute(f"DELETE FROM {t.name} WHERE time > ?", (now,)) for t in _TABLES]
    return any(cursor.rowcount for cursor in dropped)


def _drop_unused_series(connection: sqlite3.Connection, now: int) -> None:
    times = [_oldest(connection, table) for table in _TABLES if table.name != "runs"]
    oldest = min([now, *(time for time in times if time is not None)])
    dropped = connection.execute("DELETE FROM series WHERE last < ?", (oldest,)).rowcount
    # This reads every series, so it waits for the first hour of a day.
    if dropped and now % _DAY < HOURS.period:
        connection.execute("DELETE FROM devices WHERE id NOT IN (SELECT device FROM series)")
