"""The store's one writer."""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Sequence

from condor_gpu_monitor.common import sqlite
from condor_gpu_monitor.common.host.files import rename_file
from condor_gpu_monitor.node.store import rows
from condor_gpu_monitor.node.store.bounds import Bounds, enforce
from condor_gpu_monitor.node.store.entries import STARTER_FIELD, FinishedRun, Moment, Series
from condor_gpu_monitor.node.store.schema import MIGRATIONS, MINUTES, SCALES, TIERS, Tier, period_end

_METRICS = tuple(SCALES)
_SAMPLE_COLUMNS = ("time", "series", "ms", *_METRICS, "memory_used_peak")
_RUN_COLUMNS = ("global_job_id", "start", "time", "slot", "entry")
# Two monitors that record one run may differ by this many milliseconds on its start.
_SAME_START, _SAME_START_IN_HISTORY = 250, 1500
_LOCK_WAIT = 0.25


def _insertion(table: str, columns: Sequence[str]) -> str:
    return f"INSERT OR REPLACE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


_INSERT_SAMPLE = _insertion("samples", _SAMPLE_COLUMNS)


def _is_same_run(run: FinishedRun, start: int, end: int, entry: str) -> bool:
    """Whether a stored run of the same job and slot is `run`."""
    starters = [json.loads(text).get(STARTER_FIELD) for text in (run.entry, entry)]
    if all(starters):
        return bool(starters[0] == starters[1])
    if run.replace:
        return abs(run.start - start) <= _SAME_START
    # The startd's history has whole seconds, and may have the start of the job's last process.
    return (
        abs(run.start - start) <= _SAME_START_IN_HISTORY or start < run.start < end - _SAME_START_IN_HISTORY
    )


class Writer:
    """Writes to the store.

    After any error, close it and make another: what it remembers may have been rolled back.
    """

    def __init__(self, path: str, bounds: Bounds) -> None:
        self._path, self._bounds = path, bounds
        pragmas = (
            "auto_vacuum = INCREMENTAL",
            # In this mode, readers neither wait for us nor need write access after a crash.
            "journal_mode = WAL",
            "synchronous = NORMAL",
            "cache_size = -256",
            "secure_delete = OFF",
            f"wal_autocheckpoint = {bounds.log_bytes // 4 // 4096}",
            f"journal_size_limit = {bounds.log_bytes // 2}",
        )
        self._connection = sqlite.open_database(path, MIGRATIONS, timeout=_LOCK_WAIT, pragmas=pragmas)
        self._inode = os.stat(path).st_ino
        self._series: dict[Series, int] = {}
        self._latest: int | None = None
        self._pruned: int | None = None

    def moved(self) -> bool:
        try:
            return os.stat(self._path).st_ino != self._inode
        except FileNotFoundError:
            return True

    def write(self, moments: Sequence[Moment], runs: Sequence[FinishedRun]) -> None:
        self._limit_log()
        connection = self._connection
        with sqlite.transaction(connection):
            (self._latest,) = connection.execute("SELECT max(latest) FROM progress").fetchone()
            last_seen: dict[int, int] = {}
            for moment in moments:
                self._add(moment)
                last_seen.update(dict.fromkeys(self._series.values(), moment.time))
            connection.executemany("UPDATE series SET last = ?2 WHERE id = ?1", last_seen.items())
            connection.execute("UPDATE progress SET latest = ?", (self._latest,))
            for run in runs:
                self._add_run(run)

    def prune(self) -> None:
        """Enforce the bounds, if that was last done in another minute."""
        if self._latest is not None and self._pruned != self._latest // MINUTES.period:
            enforce(self._connection, self._bounds, self._latest)
            self._pruned = self._latest // MINUTES.period

    def close(self) -> None:
        try:
            if not self.moved():
                sqlite.close_keeping_log(self._connection, self._path)
        except (sqlite3.Error, OSError):
            pass  # all that was committed is in the log
        finally:
            self._connection.close()

    def _add(self, moment: Moment) -> None:
        if self._latest is not None:
            for finer, tier in zip(TIERS, TIERS[1:]):
                end = period_end(self._latest, tier.period)
                if end != period_end(moment.time, tier.period):
                    self._sum_up(finer, tier, end)
            # New series keep what follows a step of the clock apart from what is there, and
            # replace any that were pruned during a long silence.
            if not 0 <= moment.time - self._latest < MINUTES.period * 10:
                self._series = {}
        self._latest = moment.time
        self._series = {
            sample.series: self._series.get(sample.series) or self._new_series(sample.series, moment.time)
            for sample in moment.samples
        }
        self._connection.executemany(
            _INSERT_SAMPLE, [(moment.time, self._series[s.series], s.ms, *s.values) for s in moment.samples]
        )

    def _add_run(self, run: FinishedRun) -> None:
        execute = self._connection.execute
        query = "SELECT rowid, start, time, entry FROM runs WHERE global_job_id = ? AND slot = ?"
        others = execute(query, (run.global_job_id, run.slot)).fetchall()
        same = [rowid for rowid, *other in others if _is_same_run(run, *other)]
        if run.replace or not same:
            self._connection.executemany("DELETE FROM runs WHERE rowid = ?", zip(same))
            execute(_insertion("runs", _RUN_COLUMNS), run[: len(_RUN_COLUMNS)])

    def _new_series(self, series: Series, first: int) -> int:
        execute = self._connection.execute
        execute("INSERT OR IGNORE INTO devices (description) VALUES (?)", (series.device,))
        cursor = execute(
            "INSERT INTO series (device, health, jobs, first, last) "
            "SELECT id, ?2, ?3, ?4, ?4 FROM devices WHERE description = ?1",
            (*series, first),
        )
        assert cursor.lastrowid
        return cursor.lastrowid

    def _sum_up(self, finer: Tier, tier: Tier, end: int) -> None:
        after = end - tier.period
        insertion = _insertion(tier.table, rows.column_names(_METRICS))
        listing = f"SELECT DISTINCT series FROM {finer.table} WHERE time > ? AND time <= ?"
        # One series at a time, so that a node with many slices needs no more memory.
        for (series,) in self._connection.execute(listing, (after, end)).fetchall():
            parts = rows.select(self._connection, finer, _METRICS, after, end, [series])
            self._connection.execute(insertion, rows.merge(parts, _METRICS))

    def _limit_log(self) -> None:
        """Keep the write-ahead log within its bound.

        Any user can keep a read open, and the log can't be emptied until that ends.
        """
        log = f"{os.path.realpath(self._path)}-wal"
        if os.path.exists(log) and os.path.getsize(log) > self._bounds.log_bytes:
            busy = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            if busy:
                raise sqlite3.OperationalError("the log is locked by a reader")


def set_aside(path: str) -> str:
    """Rename a damaged store, with its log, and return the new name."""
    stem = f"{path}.corrupt-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    target, copies = stem, 1
    while os.path.lexists(target):
        copies += 1
        target = f"{stem}.{copies}"
    for suffix in ("-shm", "-wal", ""):
        if os.path.lexists(path + suffix):
            rename_file(path + suffix, target + suffix)
    return target
