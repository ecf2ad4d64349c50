"""The relation `runs`, which has a row for each device of each run and is the input of the SQL steps."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import chain, count, islice
from typing import Any

from msgspec import Struct, json

from condor_gpu_monitor.common.attributes.timeline_reading import BadTimeline, checked_fields
from condor_gpu_monitor.common.names import gpu_key
from condor_gpu_monitor.pool.allocation.database import Database, quoted
from condor_gpu_monitor.pool.allocation.shares import gpu_name, held_parts, surplus_parts
from condor_gpu_monitor.pool.history.run import JobRun, part_of_device

FEW_JOBS = 1000
# Rows are written as JSON. Those of many jobs are compressed to Parquet, a file at a time.
JOBS_PER_FILE = 25_000
_PARQUET = "ROW_GROUP_SIZE 16384, WRITE_BLOOM_FILTER false"
# `with_timelines` gives a relation of runs their timelines, which a source may keep elsewhere.
TIMELINES_IN_ROWS = "CREATE MACRO with_timelines(relation) AS TABLE FROM query_table(relation)"

encode_rows = json.Encoder().encode_lines


# Names would be half of the JSON, so each column goes by its number there.
_JSON_NAMES: defaultdict[str, str] = defaultdict(map(str, count()).__next__)


class JsonRow(Struct, gc=False, omit_defaults=True, rename=_JSON_NAMES.__getitem__):
    """A row for `json_scan`. Its fields are named like the columns of `runs`."""


class RunRow(JsonRow):
    """The columns of `runs`. Dates are Unix times, and durations are seconds. `JobRun` explains the rest."""

    run: int  # the same in all rows of one run
    position: int  # of the device in its run, from 0
    global_job_id: str
    job_id: str
    schedd: str | None
    owner: str | None
    submitter: str | None  # the owner with a domain
    acct_group: str | None
    project: str | None
    submitted: float | None
    wait: float | None
    outcome: str | None
    machine: str | None
    started: float  # 0 if the ad has no dates
    ended: float
    run_seconds: float
    run_committed: float
    run_measured: float
    run_gpus: float
    requested: float
    backfill: bool
    run_average: float | None  # per GPU, as are all averages here
    busiest_average: float | None
    run_sm_average: float | None
    figures_start: float | None
    timeline: str | None  # GPUsTimelineUsage, unchecked, in the first row; read it through `with_timelines`
    # These are of this device.
    device: str | None  # tells it from every other in the pool
    gpu: str | None  # as `--by gpu` names it
    gpu_id: str | None
    uuid: str | None
    model: str | None
    average: float | None
    sm_average: float | None
    memory: float | None  # MiB
    memory_total: float | None
    run_joules: float
    profile: str | None = None
    share: float = 1  # of the board
    part: float = 1  # of the device, which may be a slice
    gpus: float = 1  # unless the ad doesn't list the run's devices
    surplus: float = 0  # the part of it that the job neither asked for nor used; see `surplus_parts`
    # These are of the run again.
    selected: bool = True
    attributes: list[str] | None = None  # the values of the job attributes that were asked for, each as JSON
    number: int = 1
    stands_for: int = 1
    remote_pool: str | None = None
    run_suspended: float = 0
    run_without_energy: float = 0
    reason: str | None = None
    by_dates: bool = False
    after_update: float = 0
    extended: bool = False
    idle_at_end: float = 0


_SQL_TYPES = {"int": "BIGINT", "float": "DOUBLE", "str": "TEXT", "bool": "BOOLEAN", "list[str]": "TEXT[]"}
COLUMNS = {name: _SQL_TYPES[kind.split()[0]] for name, kind in RunRow.__annotations__.items()}
# What a column is where a row lacks it, as those of usual_jobs.py do. Only such a row lacks `ended`.
_DERIVED = {
    "position": "0",
    "schedd": "nullif(split_part(global_job_id, '#', 1), '')",
    "wait": "if(ended ISNULL, started - submitted, NULL)",
    "outcome": "if(ended ISNULL, 'completed', NULL)",
    "ended": "started + run_seconds",
    "run_committed": "run_seconds",
    "run_gpus": "1",
    "requested": "coalesce(run_gpus, 1)",
    "backfill": "false",
    "busiest_average": "run_average",
    "gpu": "if(ended ISNULL, gpu_id, NULL)",
    "average": "run_average",
}


def load_runs(database: Database, jobs: Iterator[bytes]) -> bool:
    """Creates `runs` from each job's `json_rows`, and `with_timelines`. Returns whether the jobs are few."""
    jobs = filter(None, jobs)
    batch = list(islice(jobs, JOBS_PER_FILE))
    database.execute(TIMELINES_IN_ROWS)
    if len(batch) < JOBS_PER_FILE:
        database.execute(f"CREATE TABLE runs AS FROM {json_scan(database, 'runs', batch)}")
        return len(batch) < FEW_JOBS
    files = count()
    # DuckDB compresses one file while the next batch is read.
    with database.one_thread(), ThreadPoolExecutor(1) as beside:
        while batch:
            scan = json_scan(database, "runs", batch)
            target = quoted(os.path.join(database.folder, f"runs-{next(files)}.parquet"))
            copying = beside.submit(database.execute, f"COPY (FROM {scan}) TO {target} ({_PARQUET})")
            batch.clear()
            batch += islice(jobs, JOBS_PER_FILE)
            copying.result()
    database.set_variable("runs", "TEXT", os.path.join(database.folder, "runs-*.parquet"))
    database.execute("CREATE VIEW runs AS FROM read_parquet(getvariable('runs'))")
    return False


def json_scan(database: Database, name: str, lines: Iterable[bytes]) -> str:
    """Writes `RunRow`s in JSON to the temporary file `name`, and returns the SQL that reads them."""
    scan = database.json_scan(name, lines, dict(zip(RunRow.__struct_encode_fields__, COLUMNS.values())))
    defaults = {**dict(zip(reversed(COLUMNS), reversed(RunRow.__struct_defaults__))), **_DERIVED}
    filled = ", ".join(
        f"coalesce({name}, {value}) AS {name}" for name, value in defaults.items() if value is not None
    )
    return f"(SELECT * REPLACE ({filled}) FROM {scan} AS runs({', '.join(COLUMNS)}))"


def json_rows(runs: Iterable[JobRun]) -> bytes:
    """The runs' rows as lines of JSON."""
    rows = []
    for run in runs:
        rows += _device_rows(run, next(run_numbers()))
    return encode_rows(rows)


@cache
def run_numbers() -> Iterator[int]:
    """Numbers for the column `run` that no other process gives."""
    return count(os.getpid() << 32)


os.register_at_fork(after_in_child=run_numbers.cache_clear)


def run_rows(runs: Iterable[JobRun]) -> Iterator[RunRow]:
    """The runs' rows, numbered from 0."""
    return chain.from_iterable(map(_device_rows, runs, count()))


def _device_rows(run: JobRun, number: int) -> list[RunRow]:
    parts, rows = held_parts(run), []
    gpus = shares = used = busiest = 0.0
    for gpu, own_gpus, summed in parts:
        gpus += own_gpus
        shares += gpu.share * own_gpus
        if summed:
            used += summed
            busiest = max(busiest, summed / own_gpus)
    surplus = surplus_parts(run, parts) if gpus > run.requested else None
    attributes = list(map(attribute_json, run.extra)) if run.extra else None
    run_average = None if run.average is None else used / gpus
    sm_average = None if run.sm_average is None else run.sm_average / gpus
    without_energy = run.seconds - run.suspended if run.energy is None else run.after_update
    for position, (gpu, own_gpus, summed) in enumerate(parts):
        device, name = device_names(run.place_of(gpu))
        average = None if summed is None else summed / own_gpus
        joules = (run.energy or 0.0) * gpu.share * own_gpus / shares
        row = RunRow(
            number, position, run.global_job_id, run.job_id, run.schedd or None,
            run.owner, run.user, run.group, run.project,
            run.submitted, run.wait, run.outcome, run.machine,
            run.start, run.end, run.seconds, run.committed, run.measured,
            gpus, run.requested, run.backfill, run_average, busiest, sm_average, run.figures_start,
            None if position else run.timeline,
            device, name, gpu.id, gpu.uuid, gpu.model,
            average, gpu.sm_average, gpu.memory, gpu.memory_total, joules,
            gpu.profile, gpu.share, part_of_device(gpu), own_gpus, surplus[position] if surplus else 0,
            run.selected, attributes, run.number, run.stands_for, run.remote_pool,
            run.suspended, without_energy, run.reason, run.by_dates,
            run.after_update, run.extended, run.idle_at_end,
        )  # fmt: skip
        rows.append(row)
    return rows


@lru_cache(maxsize=1 << 15)
def device_names(place: tuple[str, str] | None) -> tuple[str | None, str | None]:
    """The columns `device` and `gpu` for a machine and a GPU's id."""
    return (f"{place[0].lower()} {gpu_key(*place)[1]}", gpu_name(place)) if place else (None, None)


def own_timeline(timeline: str, figures_start: float | None) -> str:
    """The timeline's "start,seconds,width,averages,parts", or "" if it is damaged or another run's."""
    try:
        fields = checked_fields(timeline)
    except BadTimeline:
        return ""
    is_own = abs((figures_start or 0) - float(fields[1])) <= 1
    return ",".join(fields.group(1, 2, 3, 6, 8)) if is_own else ""


def load_timelines(database: Database) -> None:
    """Creates the table `timelines`, with the `own_timeline` of each of the `divided_runs`.

    Few runs are divided, and checking every run's timeline would take a tenth of a report's time.
    """
    rows = database.stream(
        """WITH divided AS (FROM runs WHERE timeline NOTNULL AND run IN (FROM divided_runs))
        SELECT run, timeline, figures_start FROM with_timelines('divided')"""
    )
    lines = (json.encode({"run": run, "timeline": own_timeline(*rest)}) for run, *rest in rows)
    scan = database.json_scan("timelines", lines, {"run": "BIGINT", "timeline": "TEXT"})
    database.execute(f"CREATE TABLE timelines AS FROM {scan}")


def attribute_json(value: Any) -> str:
    """A job attribute's value as JSON of a number, text or null. Other values become text."""
    if type(value) is float and math.isfinite(value):
        value = int(value) if value.is_integer() and abs(value) < 1e15 else value
    elif value is not None and type(value) not in (str, int):
        value = json.format(json.encode(value, enc_hook=str, order="sorted"), indent=0).decode()
    return json.encode(value).decode()
