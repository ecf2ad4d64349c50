"""Reading the store. A range of time is (after, until], in Unix milliseconds."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, groupby
from typing import Any, NamedTuple

from condor_gpu_monitor.common import sqlite
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.snapshot import JobEntry, RunEntry
from condor_gpu_monitor.node.store import rows
from condor_gpu_monitor.node.store.entries import STARTER_FIELD
from condor_gpu_monitor.node.store.rows import TIME, Row
from condor_gpu_monitor.node.store.schema import (
    FILE_NAME,
    LACKING,
    MIGRATIONS,
    MINUTES,
    SAMPLES,
    TIERS,
    Tier,
    period_end,
)

END_OF_TIME = 10**17

# The host, and the fields of a snapshot's device that entries.DEVICE_FIELDS names.
StoredDevice = dict[str, Any]


class StoredSeries(NamedTuple):
    device: StoredDevice
    health: str
    jobs: list[JobEntry]
    first: int
    last: int


class _Part(NamedTuple):
    tier: Tier
    after: int
    until: int


@contextmanager
def open_history(state_dir: str) -> Iterator[NodeHistory]:
    path = os.path.join(state_dir, FILE_NAME)
    try:
        with (
            sqlite.explained(path),
            closing(sqlite.open_read_only(path, MIGRATIONS, wal=True, oldest=1)) as connection,
        ):
            yield NodeHistory(connection)
    except FileNotFoundError as error:
        if error.filename != path:
            raise
        raise UserError(
            f"{path} does not exist: the monitor has not run here, or GPU_MONITOR_STORE is false"
        ) from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


class NodeHistory:
    """The store as it was when opened. No lock is held between calls, or while a caller takes rows."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.latest: int = connection.execute("SELECT max(latest) FROM progress").fetchone()[0] or 0
        self._lacking = LACKING.get(connection.execute("PRAGMA user_version").fetchone()[0], frozenset())
        self._oldest = {tier: self._first_after(tier, 0) for tier in TIERS}
        # Each tier is whole after this time, and only coarser ones hold what came before.
        self._kept_after: dict[Tier, int] = {}
        oldest = self.latest
        for tier, coarser in zip(TIERS, TIERS[1:]):
            oldest = min(oldest, self._oldest[tier])
            self._kept_after[tier] = period_end(oldest, coarser.period) - coarser.period

    @property
    def samples_kept_after(self) -> int:
        return self._kept_after[SAMPLES]

    def devices(self) -> dict[int, StoredDevice]:
        found = self._connection.execute("SELECT id, description FROM devices").fetchall()
        return {number: json.loads(description) for number, description in found}

    def series(self, after: int, until: int, job_text: str = "") -> dict[int, StoredSeries]:
        """By id, the series with samples in the range, and with `job_text` somewhere in their jobs."""
        found = self._connection.execute(
            "SELECT id, device, health, jobs, first, last FROM series "
            "WHERE last > ? AND first <= ? AND instr(jobs, ?)",
            (after, until, json.dumps(job_text)[1:-1] or "["),
        ).fetchall()
        devices = self.devices()
        return {
            number: StoredSeries(devices[device], health, json.loads(jobs), first, last)
            for number, device, health, jobs, first, last in found
            if device in devices
        }

    def runs(self, after: int, until: int) -> list[RunEntry]:
        """The finished runs that overlap the range, in order of their end."""
        query = "SELECT entry FROM runs WHERE time > ? AND start <= ? ORDER BY time, global_job_id"
        found = self._connection.execute(query, (after, until)).fetchall()
        runs = [json.loads(entry, parse_constant=lambda _: None) for (entry,) in found]
        for run in runs:
            run.pop(STARTER_FIELD, None)
        return runs

    def widen(self, after: int, until: int) -> tuple[int, int]:
        """The least range around this one that cuts through no row which is all that is left of its time."""
        for finer, tier in zip(TIERS, TIERS[1:]):
            start, end = self._oldest[tier] - tier.period, self._kept_after[finer]
            if self._oldest[tier] <= end:
                if start < after < end:
                    after -= after % tier.period
                if start < until < end:
                    until = period_end(until, tier.period)
        return after, until

    def rows(
        self,
        step: Tier,
        metrics: Sequence[str],
        after: int,
        until: int,
        series: Collection[int],
        *,
        values_only: bool = False,
    ) -> Iterator[Row]:
        """A row for each series and period of `step`, in order of time; coarser where no finer is kept."""
        wanted = chain.from_iterable(
            # Rows that are to be merged need their measured times.
            self._read(part, metrics, series, values_only and part.tier.period >= step.period)
            for part in self._parts(step, after, until)
        )
        if step is SAMPLES:
            yield from wanted
            return
        for _, group in groupby(wanted, lambda row: period_end(row[TIME], step.period)):
            yield from rows.merge_each_series(list(group), metrics)

    def next_sample(self, after: int) -> int:
        return self._first_after(SAMPLES, after)

    def samples(self, metrics: Sequence[str], after: int, until: int) -> Iterator[Row]:
        """Yield the rows that are still kept as they were measured, and none that were merged."""
        return self._read(_Part(SAMPLES, after, until), metrics)

    def _parts(self, step: Tier, after: int, until: int) -> Iterator[_Part]:
        level = TIERS.index(step)
        for coarser in reversed(range(level + 1, len(TIERS))):
            end = min(until, self._kept_after[TIERS[coarser - 1]])
            if after < end:
                yield _Part(TIERS[coarser], after, end)
                after = end
        yield from self._cover(level, after, until)

    def _cover(self, level: int, after: int, until: int) -> Iterator[_Part]:
        """Divide the range into whole periods from this level's tier, and the rest from finer ones."""
        tier = TIERS[level]
        if tier is SAMPLES:
            yield _Part(tier, after, until)
            return
        first, last = period_end(after, tier.period), until - until % tier.period
        # The period of the latest sample has not been summed up. Later ones exist if the clock was set back.
        filling = period_end(self.latest, tier.period)
        for start, end in (first, min(last, filling - tier.period)), (max(first, filling), last):
            if start < end:
                yield from self._cover(level - 1, after, start)
                yield _Part(tier, start, end)
                after = end
        yield from self._cover(level - 1, after, until)

    def _read(
        self,
        part: _Part,
        metrics: Sequence[str],
        series: Collection[int] | None = None,
        values_only: bool = False,
    ) -> Iterator[Row]:
        tier, after, until = part
        batch_ms = max(tier.period, MINUTES.period) * 30
        while (first := self._first_after(tier, after)) <= until and first < END_OF_TIME:
            after = min(until, first + batch_ms)
            yield from rows.select(
                self._connection,
                tier,
                metrics,
                first - 1,
                after,
                series,
                values_only=values_only,
                lacking=self._lacking,
            )

    def _first_after(self, tier: Tier, after: int) -> int:
        query = f"SELECT min(time) FROM {tier.table} WHERE time > ?"
        return int(self._connection.execute(query, (after,)).fetchone()[0] or END_OF_TIME)
