"""The tables `gpu_states` and `demand`, in which a row lasts from one sample to the first that differs.

The rows that still last are in one open part of each table, which each sample replaces.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Optional, TypeVar

from msgspec import Struct, convert, json, structs, to_builtins

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.allocation.leases import Outage
from condor_gpu_monitor.pool.archive.demand import Demand
from condor_gpu_monitor.pool.archive.manifest import Manifest, Part
from condor_gpu_monitor.pool.archive.sampling import GpuState, MaybeFloat, MaybeText, PoolSample
from condor_gpu_monitor.pool.archive.store import Archive
from condor_gpu_monitor.pool.history.coverage import Period

# The time between two samples that are more than this many seconds apart is unknown.
LONGEST_STEP = 1200
# A collector that has restarted has heard from every machine within this many seconds.
REFILL = 900
# Samples since the last gap are taken back if the clock returns into that gap within this many seconds.
WRONG_CLOCK = 86400
MISSING = "its machine no longer lists it"

_CLAIM = "job TEXT, owner TEXT, acct_group TEXT, project TEXT, schedd TEXT, pool TEXT, backfill BOOLEAN"
_KINDS: dict[str, type[Struct]] = {"gpu_states": GpuState, "demand": Demand}
_NOT_TEXT = {
    **dict.fromkeys(["share", "memory", "gpus", "cpus", "min_memory", "jobs"], "DOUBLE"),
    **dict.fromkeys(["capability", "min_capability", "max_capability"], "DOUBLE"),
    **dict.fromkeys(["since", "until"], "BIGINT"),
    "is_transient": "BOOLEAN",
    "owners": "TEXT[]",
    "claims": f"STRUCT(part DOUBLE, {_CLAIM})[]",
}
COLUMNS = {
    table: {name: _NOT_TEXT.get(name, "TEXT") for name in (*kind.__struct_fields__, "since", "until")}
    for table, kind in _KINDS.items()
}
_WITHOUT = {
    "gpu_states": "some hours are unknown, and the installed GPUs are taken from later samples",
    "demand": "jobs may have waited for free GPUs",
}
_Facts = TypeVar("_Facts", GpuState, Demand)
_MaybeInt = Optional[int]


class SampleLog(Struct):
    """What the manifest keeps of the samples. Dates are Unix times."""

    first: _MaybeInt = None
    last: _MaybeInt = None
    gaps: list[tuple[int, int]] = []
    failure: MaybeText = None  # why there has been no sample since the last
    collector_start: MaybeFloat = None
    absent: dict[str, tuple[str, int]] = {}  # by machine: `down`, or `missing` some GPUs, and since when
    discarded: dict[str, list[tuple[int, int]]] = {}  # by table: the times that damaged files told of

    @classmethod
    def of(cls, manifest: Manifest) -> SampleLog:
        return convert(manifest.state.get("samples", {}), cls)

    def save(self, manifest: Manifest) -> None:
        manifest.state["samples"] = to_builtins(self)

    def gap_sentences(self, period: Period) -> Iterator[str]:
        """What the samples lack of the period, after the first of them."""
        gaps = [gap for gap in self.gaps if period.overlap(*gap)]
        if gaps:
            since, until = max(gaps, key=lambda gap: gap[1] - gap[0])
            others = f", nor in {len(gaps) - 1} shorter gap(s)" * (len(gaps) > 1)
            yield f"the GPUs were not sampled from {show_time(since)} to {show_time(until)}{others}"
        if self.failure and (self.last or 0) < period.until:
            since_when = f" since {show_time(self.last)}" if self.last else ""
            yield f"the GPUs have not been sampled{since_when}, because {self.failure}"
        for table, effect in _WITHOUT.items():
            yield from (f"{sentence}, so {effect}" for sentence in self.discard_sentences(table, period))

    def discard_sentences(self, table: str, period: Period) -> Iterator[str]:
        for since, until in self.discarded.get(table, ()):
            if period.overlap(since, until):
                yield f"a damaged file of {table} from {show_time(since)} to {show_time(until)} was discarded"

    def absence_sentences(self) -> Iterator[str]:
        for machine, (how, since) in sorted(self.absent.items()):
            words = "been down" if how == "down" else "lacked some of its GPUs"
            yield (
                f"the machine {machine} has {words} since "
                f"{show_time(since)}; if that is for good, run `archive retire {machine}`"
            )


def record_failure(manifest: Manifest, cause: str) -> None:
    """Makes the time from the last sample to the next unknown."""
    structs.replace(SampleLog.of(manifest), failure=cause).save(manifest)


def record_discard(manifest: Manifest, table: str, part: Part) -> None:
    """Records the time that a discarded part of `gpu_states` or `demand` told of."""
    log, since, until, apart = SampleLog.of(manifest), int(part.since), int(part.until), []
    for other in log.discarded.get(table, ()):
        if other[0] <= until and since <= other[1]:
            since, until = min(since, other[0]), max(until, other[1])
        else:
            apart.append(other)
    log.discarded[table] = sorted([*apart, (since, until)])
    log.save(manifest)


def record_sample(archive: Archive, sample: PoolSample, demand: Iterable[Demand]) -> None:
    """Extends both tables to the sample's time. A time that they have already is never recorded again."""
    log, now = SampleLog.of(archive.manifest), sample.time
    gpus, waiting = _open_rows(archive, "gpu_states", GpuState), _open_rows(archive, "demand", Demand)
    last = log.last or now
    if now < last:
        if not (
            log.gaps and log.gaps[-1][0] < now < log.gaps[-1][1] and last - log.gaps[-1][1] < WRONG_CLOCK
        ):
            record_failure(archive.manifest, "the clock is behind the last sample")
            return
        # That gap was a step of the clock, which has now been put right.
        last = log.gaps.pop()[0]
        _forget_from(archive, last)
        gpus, waiting, log.failure = dict.fromkeys(gpus, last), {}, "the clock was wrong"
    if not gpus and (lost := log.discarded.get("gpu_states")) and lost[-1][1] == last:
        lost[-1] = lost[-1][0], now  # The discarded rows would have lasted until this sample.
    has_restarted = log.collector_start not in (None, sample.collector_start)
    present = _with_absent_gpus(sample.gpus, gpus, now, has_restarted)
    ended: list[tuple[GpuState, int, int]] = []
    if now > last and (log.failure or now - last > LONGEST_STEP):
        log.gaps.append((last, now))
        remaining = {it.device for it in present}
        ended = [(it, since, last) for it, since in gpus.items()]
        ended += [
            (it.absent("unknown"), last, now) for it in gpus if it.device in remaining or not it.is_transient
        ]
        _store(archive, "demand", [(it, since, last) for it, since in waiting.items()], None, now)
        gpus, waiting = {}, {}
    # No row lasts far into another month, so that a report need not read later months.
    is_new_month = _month(last) != _month(now)
    _advance(archive, "gpu_states", gpus, present, now, is_new_month, ended)
    _advance(archive, "demand", waiting, demand, now, is_new_month, [])
    absent = {it.machine: "down" if it.state == "down" else "missing" for it in present if _is_absent(it)}
    log.absent = {
        machine: log.absent[machine] if log.absent.get(machine, ("",))[0] == how else (how, now)
        for machine, how in absent.items()
    }
    log.first, log.last, log.failure = log.first or now, now, None
    log.collector_start = sample.collector_start or log.collector_start
    log.save(archive.manifest)


def _is_absent(gpu: GpuState) -> bool:
    return gpu.state == "down" or gpu.detail == MISSING


def _with_absent_gpus(
    listed: Sequence[GpuState], before: Mapping[GpuState, int], now: int, has_restarted: bool
) -> list[GpuState]:
    """The listed GPUs, and those of the sample before that are still expected."""
    known = {it.device: it for it in before}
    found = {it.device: it for it in listed}
    machines = {it.machine for it in listed if not it.is_transient}
    # A machine with a new device has had a board replaced or divided anew, and a UUID can move.
    refitted = {it.machine for it in listed if it.device not in known and not it.is_transient}
    unique = {it.gpu_id for it in listed if it.gpu_id.startswith(("GPU-", "MIG-"))}
    for old, since in before.items():
        if new := found.get(old.device):
            if old.model and not new.model:
                kind = {
                    name: getattr(old, name) for name in ("model", "profile", "share", "memory", "capability")
                }
                found[old.device] = structs.replace(new, **kind)
        elif old.is_transient or old.machine in refitted or old.gpu_id in unique:
            continue
        elif old.state != "down" and (has_restarted or (old.state == "unknown" and now - since < REFILL)):
            found[old.device] = old if _is_absent(old) else old.absent("unknown")
        else:
            found[old.device] = (
                old.absent("offline", MISSING) if old.machine in machines else old.absent("down")
            )
    return list(found.values())


def retire_machine(archive: Archive, machine: str, backdate: bool) -> None:
    """Ends a machine's absent GPUs' rows at the last sample, or with `backdate` when they left the pool."""
    log, rows = SampleLog.of(archive.manifest), _open_rows(archive, "gpu_states", GpuState)
    gone = {it.device for it in rows if it.machine == machine and _is_absent(it)}
    _advance(
        archive, "gpu_states", rows, [it for it in rows if it.device not in gone], log.last or 0, False, []
    )
    _, since = log.absent.pop(machine)
    log.save(archive.manifest)
    if backdate:
        archive.database.set_variable("gone", "TEXT[]", sorted(gone))
        kept = f"""since < {since} OR NOT list_contains(getvariable('gone'), device)
            OR (state NOT IN ('down', 'unknown') AND detail IS DISTINCT FROM '{MISSING}')"""
        for part in archive.parts("gpu_states", Period(since)):
            archive.rewrite([part], {"gpu_states": kept})


def _open_rows(archive: Archive, table: str, kind: type[_Facts]) -> dict[_Facts, int]:
    """The rows that still last, each with its start."""
    parts = [part for part in archive.parts(table) if part.is_open]
    if not parts:
        return {}
    rows = archive.database.rows(f"SELECT to_json(it), since FROM {archive.scan(table, parts)} it")
    decode = json.Decoder(kind).decode
    return {decode(facts): since for facts, since in rows}


def _advance(
    archive: Archive,
    table: str,
    before: Mapping[_Facts, int],
    present: Iterable[_Facts],
    now: int,
    ends_all: bool,
    ended: list[tuple[_Facts, int, int]],
) -> None:
    lasting = {facts: now if ends_all else before.get(facts, now) for facts in present}
    ended = ended + [(facts, since, now) for facts, since in before.items() if lasting.get(facts) != since]
    _store(archive, table, ended, lasting, now)


def _store(
    archive: Archive,
    table: str,
    ended: Sequence[tuple[_Facts, int, int]],
    lasting: Mapping[_Facts, int] | None,
    now: int,
) -> None:
    """Adds the ended rows, and replaces the open part."""
    for part in archive.parts(table):
        if part.is_open:
            archive.remove_part(part)
    add_rows(archive, table, [row for row in ended if row[1] < row[2]])
    add_rows(archive, table, [(facts, since, now) for facts, since in (lasting or {}).items()], is_open=True)


def add_rows(
    archive: Archive, table: str, rows: Sequence[tuple[Any, int, int]], is_open: bool = False
) -> None:
    """Adds a part with these rows, each of which is its facts, its start and its end."""
    if rows:
        since, until = min(row[1] for row in rows), max(row[2] for row in rows)
        query = f"FROM {rows_scan(archive.database, table, rows)}"
        month = _month(max(row[1] for row in rows))
        archive.add_part({table: query}, month, since=since, until=until, is_open=is_open)


def rows_scan(database: Database, table: str, rows: Iterable[tuple[Any, float, float]]) -> str:
    """An SQL table function with these rows of a table."""
    encode = json.Encoder().encode
    lines = (
        b'%b,"since":%d,"until":%d}' % (encode(facts)[:-1], since, until) for facts, since, until in rows
    )
    return database.json_scan(table, lines, COLUMNS[table])


def _forget_from(archive: Archive, moment: int) -> None:
    """Deletes the rows that begin at a gap's start or later. No row crosses that moment."""
    for table in COLUMNS:
        for part in archive.parts(table):
            if part.until > moment:
                archive.rewrite([part], {table: f"since < {int(moment)}"})


def _month(moment: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(moment))


def stored_rows(archive: Archive, table: str, period: Period, only_open: bool = False) -> str:
    """An SQL query for a table's rows, from the parts that may tell of the period."""
    parts = [part for part in archive.parts(table, period) if part.is_open or not only_open]
    return f"FROM {archive.scan(table, parts)}" if parts else no_rows(table)


def gpu_rows(archive: Archive, period: Period) -> str:
    """An SQL query for `gpu_states` around the period, with `unknown` rows in place of discarded ones."""
    queries = [stored_rows(archive, "gpu_states", period)]
    for since, until in SampleLog.of(archive.manifest).discarded.get("gpu_states", ()):
        if period.overlap(since, until):
            queries.append(
                f"""SELECT * EXCLUDE (detail, owners, claims, before) REPLACE ('unknown' AS state,
                    'unknown' AS condition, greatest(before, {since}) AS since, since AS until)
                FROM (
                    SELECT *, lag(until, 1, 0) OVER (PARTITION BY device ORDER BY since, until) AS before
                    FROM ({stored_rows(archive, "gpu_states", Period(since, until))}) WHERE since <= {until})
                WHERE greatest(before, {since}) < since AND NOT is_transient"""
            )
    return " UNION ALL BY NAME ".join(f"({query})" for query in queries)


def no_rows(table: str) -> str:
    """An SQL query with a table's columns."""
    return f"(SELECT {', '.join(f'NULL::{kind} AS {name}' for name, kind in COLUMNS[table].items())} LIMIT 0)"


def outages(archive: Archive, period: Period) -> list[Outage]:
    """The times in the period at which a machine was down, or a GPU offline or in quarantine."""
    if not archive.parts("gpu_states", period):
        return []
    rows = archive.database.rows(
        f"""SELECT DISTINCT machine, since, until, if(condition = 'down', NULL, [gpu_id, model, profile])
        FROM ({stored_rows(archive, "gpu_states", period)})
        WHERE condition IN ('down', 'offline', 'quarantine') AND until > ? AND since < ?""",
        *period,
    )
    return [
        Outage(machine, gpu and Gpu(gpu[0], model=gpu[1], profile=gpu[2]), since, until)
        for machine, since, until, gpu in rows
    ]
