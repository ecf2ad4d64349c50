"""The relation `runs`, which has a row for each device of each run and is the input of the SQL steps."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from msgspec import Struct, json

from condor_gpu_monitor.common.attributes.timeline_reading import BadTimeline, checked_fields
from condor_gpu_monitor.common.names import gpu_key
from condor_gpu_monitor.pool.allocation.database import Database, no_room, quoted
from condor_gpu_monitor.pool.allocation.shares import gpu_name, held_parts, surplus_parts
from condor_gpu_monitor.pool.history.run import JobRun, part_of_device

# Rows are written as JSON in batches. A large history's are compressed to Parquet, one file at a time.
BATCH_ROWS = 1000
BATCHES_PER_FILE = 100


class RunRow(Struct, gc=False):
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
    selected: bool
    attributes: list[str] | None  # the values of the job attributes that were asked for, each as JSON
    submitted: float | None
    number: int
    stands_for: int
    wait: float | None
    outcome: str | None
    remote_pool: str | None
    machine: str | None
    started: float  # 0 if the ad has no dates
    ended: float
    run_seconds: float
    run_committed: float
    run_suspended: float
    run_measured: float
    run_without_energy: float
    run_gpus: float
    requested: float
    reason: str | None
    by_dates: bool
    after_update: float
    extended: bool
    backfill: bool
    run_average: float | None  # per GPU, as are all averages here
    busiest_average: float | None
    run_sm_average: float | None
    idle_at_end: float
    figures_start: float | None
    timeline: str | None  # start,seconds,width,averages,parts of GPUsTimelineUsage; empty if it is bad
    # The rest is of this device.
    device: str | None  # tells it from every other in the pool
    gpu: str | None  # as `--by gpu` names it
    gpu_id: str | None
    uuid: str | None
    model: str | None
    profile: str | None
    share: float  # of the board
    part: float  # of the device, which may be a slice
    gpus: float  # 1, unless the ad doesn't list the run's devices
    surplus: float  # the part of it that the job neither asked for nor used; see `surplus_parts`
    average: float | None
    sm_average: float | None
    memory: float | None  # MiB
    memory_total: float | None
    run_joules: float


_SQL_TYPES = {"int": "BIGINT", "float": "DOUBLE", "str": "TEXT", "bool": "BOOLEAN", "list[str]": "TEXT[]"}
COLUMNS = {name: _SQL_TYPES[kind.split()[0]] for name, kind in RunRow.__annotations__.items()}


def load_runs(database: Database, runs: Iterable[JobRun], name: str = "runs") -> bool:
    """Creates a relation with the columns of `RunRow`. Returns whether it has at most `BATCH_ROWS` rows."""
    rows, encoder = run_rows(runs), json.Encoder()
    batches = iter(lambda: encoder.encode_lines(list(islice(rows, BATCH_ROWS))), b"")
    path, files = os.path.join(database.folder, "runs.json"), 0
    read = f"FROM read_json(?, format = 'newline_delimited', columns = {COLUMNS})"
    while True:
        written = _write(path, islice(batches, BATCHES_PER_FILE))
        is_last = written < BATCHES_PER_FILE
        if is_last and not files:
            database.execute(f"CREATE TABLE {name} AS {read}", path)
            return written <= 1
        files += 1
        target = quoted(os.path.join(database.folder, f"{name}-{files}.parquet"))
        database.execute(f"COPY ({read}) TO {target} (ROW_GROUP_SIZE 16384)", path)
        if is_last:
            database.set_variable(name, "TEXT", os.path.join(database.folder, f"{name}-*.parquet"))
            database.execute(f"CREATE VIEW {name} AS FROM read_parquet(getvariable('{name}'))")
            return False


def _write(path: str, batches: Iterable[bytes]) -> int:
    """Replaces the file's content, and returns the number of batches."""
    try:
        with open(path, "wb") as file:
            return sum(1 for _ in map(file.write, batches))
    except OSError as error:
        raise no_room(error.strerror) from None


def run_rows(runs: Iterable[JobRun]) -> Iterator[RunRow]:
    for number, run in enumerate(runs):
        parts = list(held_parts(run))
        gpus = shares = used = busiest = 0.0
        for gpu, count, summed in parts:
            gpus += count
            shares += gpu.share * count
            used += summed or 0
            busiest = max(busiest, (summed or 0) / count)
        surplus = surplus_parts(run, parts) if gpus > run.requested else None
        of_run = (
            run.global_job_id,
            run.job_id,
            run.schedd or None,
            run.owner,
            run.user,
            run.group,
            run.project,
            run.selected,
            list(map(attribute_json, run.extra)) if run.extra else None,
            run.submitted,
            run.number,
            run.stands_for,
            run.wait,
            run.outcome,
            run.remote_pool,
            run.machine,
            run.start,
            run.end,
            run.seconds,
            run.committed,
            run.suspended,
            run.measured,
            run.seconds - run.suspended if run.energy is None else run.after_update,
            gpus,
            run.requested,
            run.reason,
            run.by_dates,
            run.after_update,
            run.extended,
            run.backfill,
            None if run.average is None else used / gpus,
            busiest,
            None if run.sm_average is None else run.sm_average / gpus,
            run.idle_at_end,
            run.figures_start,
            _timeline(run) if run.timeline else None,
        )
        for position, (gpu, count, summed) in enumerate(parts):
            device, name = device_names(run.place_of(gpu))
            yield RunRow(
                number,
                position,
                *of_run,
                device,
                name,
                gpu.id,
                gpu.uuid,
                gpu.model,
                gpu.profile,
                gpu.share,
                part_of_device(gpu),
                count,
                surplus[position] if surplus else 0.0,
                None if summed is None else summed / count,
                gpu.sm_average,
                gpu.memory,
                gpu.memory_total,
                (run.energy or 0.0) * gpu.share * count / shares,
            )


@lru_cache(maxsize=1 << 15)
def device_names(place: tuple[str, str] | None) -> tuple[str | None, str | None]:
    """The columns `device` and `gpu` for a machine and a GPU's id."""
    return (f"{place[0].lower()} {gpu_key(*place)[1]}", gpu_name(place)) if place else (None, None)


def _timeline(run: JobRun) -> str:
    """The fields of the run's timeline that give its use, or "" if it is damaged or another run's."""
    try:
        fields = checked_fields(run.timeline)
    except BadTimeline:
        return ""
    is_own = run.average is not None and abs((run.figures_start or 0) - float(fields[1])) <= 1
    return ",".join(fields.group(1, 2, 3, 6, 8)) if is_own else ""


def attribute_json(value: Any) -> str:
    """A job attribute's value as JSON of a number, text or null. Other values become text."""
    if type(value) is float and math.isfinite(value):
        value = int(value) if value.is_integer() and abs(value) < 1e15 else value
    elif value is not None and type(value) not in (str, int):
        value = json.format(json.encode(value, enc_hook=str, order="sorted"), indent=0).decode()
    return json.encode(value).decode()
