"""The snapshot: the monitor's latest view of every GPU, as a world-readable JSON file.

The monitor replaces it every 5 to 10 s. Times in it are Unix times. Its reader checks it against the types
below, so they are written as Python 3.9 can evaluate them.
"""

import json
import os
from collections.abc import Iterator
from typing import Any, Optional, TypedDict, Union, get_args, get_origin, get_type_hints

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import when_free

FILE_NAME = "snapshot.json"
VERSION = 1
# An older snapshot, or an older reading in one, does not describe the present.
MAX_AGE = 15.0


class JobEntry(TypedDict):
    job_id: str
    global_job_id: str
    owner: str
    slot: str


class RunEntry(JobEntry):
    start: float
    end: Optional[float]  # None while it runs
    device_ids: list[str]
    attributes: dict[str, Any]  # the job attributes; None for undefined, dicts for nested ads


class StaleContext(TypedDict):
    pid: int
    owner: Optional[str]
    name: Optional[str]
    age: Optional[float]
    memory: Optional[float]
    job_id: Optional[str]  # the job that left it


class UnfitEntry(TypedDict):
    """Why a GPU should get no new job."""

    code: str
    cause: str
    remedy: str


class DeviceEntry(TypedDict):
    id: str
    model: str
    vendor: str
    index: Optional[int]
    minor: Optional[int]
    pci_address: Optional[str]
    driver_version: Optional[str]
    share: float
    parent_id: Optional[str]
    profile: Optional[str]
    instance_id: Optional[int]
    partitioned: bool
    condor_ids: list[str]
    health: str
    error: Optional[str]
    source: str
    updated: Optional[float]  # the last good reading
    # By name in model.METRICS: the mean since the last snapshot, or a gauge's latest value. A metric
    # that was not measured in that time is absent. Only a board has power, energy and model.CHECKED_UP.
    # Those last may be from a check-up of half a minute ago.
    metrics: dict[str, float]
    memory_peak: Optional[float]  # since the last snapshot
    reasons: dict[str, str]
    xids: list[int]  # the latest few
    jobs: list[JobEntry]
    stale_contexts: list[StaleContext]
    lists_all_processes: bool  # if not, there may be stale contexts that can't be seen
    offline: bool  # HTCondor gives it to no new job
    # Of running jobs that were not given this device. `job_id` is None for a job that has no GPU at all.
    wrong_gpu_processes: list[StaleContext]
    unfit: Optional[UnfitEntry]  # a slice has its board's
    max_memory_temperature: Optional[float]
    quirks: dict[str, float]  # how its driver misleads at present: see docs/health.md


class SourceEntry(TypedDict):
    health: str  # "ok", "absent", "starting", or a device's health
    error: Optional[str]


class InternalErrors(TypedDict):
    """Faults in the monitor's own code since it last started. Their tracebacks are in its log."""

    count: int
    last: Optional[str]  # one line
    time: Optional[float]  # of the last


class QuarantineEntry(TypedDict):
    """GPUs that the startd keeps out of matching at our request."""

    condor_ids: list[str]
    cause: str  # a code from docs/quarantine.md
    detail: str
    since: int


class Snapshot(TypedDict):
    version: int
    time: float
    interval: float  # seconds since the last snapshot
    host: str
    pid: int
    program_version: str
    mode: str  # "startd" or "standalone"
    paused: bool
    sources: dict[str, SourceEntry]
    devices: list[DeviceEntry]
    runs: list[RunEntry]
    problems: dict[str, str]  # what the monitor itself can't do now, by subject
    internal_errors: Optional[InternalErrors]
    delivery: Optional[str]  # who writes jobs' files: "direct", "courier" or "startd"; None standalone
    quarantine: list[QuarantineEntry]


def is_current(time: Optional[float], now: float) -> bool:
    """Whether a snapshot of the Unix time `time` is recent.

    One far ahead was written before the clock was set back, so it is old too.
    """
    return time is not None and abs(now - time) <= MAX_AGE


def read_snapshot(state_dir: str) -> Snapshot:
    path = os.path.join(state_dir, FILE_NAME)
    try:
        with when_free(lambda: open(path, "rb")) as file:
            snapshot: Snapshot = json.load(file)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist: the monitor has not run here") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(snapshot, dict) or snapshot.get("version") != VERSION:
        raise UserError(f"{path} is not a snapshot of version {VERSION}")
    _fill_in(snapshot)
    flaw = next(_flaws(snapshot, Snapshot, "it"), None)
    if flaw:
        raise UserError(f"{path} is damaged: {flaw}")
    return snapshot


def _fill_in(snapshot: Any) -> None:
    """Give a snapshot that an earlier release stored the fields that it lacks."""
    snapshot.update({"internal_errors": None, "delivery": None, "quarantine": [], **snapshot})
    for device in snapshot["devices"] if type(snapshot.get("devices")) is list else ():
        if type(device) is dict:
            unknown = dict.fromkeys(("unfit", "max_memory_temperature"))
            device.update({"offline": False, "wrong_gpu_processes": [], "quirks": {}, **unknown, **device})


def _flaws(value: Any, hint: Any, name: str) -> Iterator[str]:
    """How `value` differs from the type `hint`. A field that we don't know is no flaw."""
    if get_origin(hint) is Union:
        yield from () if value is None else _flaws(value, get_args(hint)[0], name)
    elif hint is not Any:
        is_entry = hasattr(hint, "__required_keys__")
        kind = dict if is_entry else get_origin(hint) or hint
        if not (type(value) in (int, float) and abs(value) < 1e18 if kind is float else type(value) is kind):
            yield f"{name} is no {kind.__name__}"
        elif is_entry:
            for field, field_hint in get_type_hints(hint).items():
                if field in value:
                    yield from _flaws(value[field], field_hint, field)
                else:
                    yield f"{name} lacks {field}"
        elif kind in (list, dict):
            for member in value.values() if kind is dict else value:
                yield from _flaws(member, get_args(hint)[-1], f"one of {name}")


def describe_internal_errors(snapshot: Snapshot) -> Optional[str]:
    """The monitor's internal errors in words, or None if it has counted none."""
    errors = snapshot.get("internal_errors")
    if not errors or not errors["count"]:
        return None
    count = f"{errors['count']} internal error{'s' * (errors['count'] > 1)}"
    ago = f"{snapshot['time'] - (errors['time'] or snapshot['time']):.0f} s ago"
    return f"{count} since the monitor started; the last, {ago}, was {errors['last']}"
