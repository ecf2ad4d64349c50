"""The snapshot: the monitor's latest view of every GPU, as a world-readable JSON file.

The monitor replaces it every 5 to 8 s. Times in it are Unix times.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any, TypedDict

from condor_gpu_monitor.errors import UserError

FILE_NAME = "snapshot.json"
VERSION = 1
# An older snapshot, or an older reading in one, does not describe the present.
MAX_AGE = 15.0
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "float": (float, int),
    **{kind.__name__: (kind,) for kind in (str, int, bool, list, dict)},
}


class JobEntry(TypedDict):
    job_id: str
    global_job_id: str
    owner: str
    slot: str


class RunEntry(JobEntry):
    start: float
    end: float | None  # None while it runs
    device_ids: list[str]
    attributes: dict[str, Any]  # the job attributes; None for undefined, dicts for nested ads


class StaleContext(TypedDict):
    pid: int
    owner: str | None
    name: str | None
    age: float | None
    memory: float | None
    job_id: str | None  # the job that left it


class DeviceEntry(TypedDict):
    id: str
    model: str
    vendor: str
    index: int | None
    minor: int | None
    pci_address: str | None
    driver_version: str | None
    share: float
    parent_id: str | None
    profile: str | None
    instance_id: int | None
    partitioned: bool
    condor_ids: list[str]
    health: str
    error: str | None
    source: str
    updated: float | None  # the last good reading
    # By name in model.METRICS: the mean since the last snapshot, or a gauge's latest value. A metric
    # that was not measured in that time is absent. Only a board has power, energy and temperature.
    metrics: dict[str, float]
    memory_peak: float | None  # since the last snapshot
    reasons: dict[str, str]
    xids: list[int]  # the latest few
    jobs: list[JobEntry]
    stale_contexts: list[StaleContext]
    lists_all_processes: bool  # if not, there may be stale contexts that can't be seen


class SourceEntry(TypedDict):
    health: str  # "ok", "absent", or a device's health
    error: str | None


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


def read_snapshot(state_dir: str) -> Snapshot:
    path = os.path.join(state_dir, FILE_NAME)
    try:
        with open(path, "rb") as file:
            snapshot: Snapshot = json.load(file)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist: the monitor has not run here") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(snapshot, dict) or snapshot.get("version") != VERSION:
        raise UserError(f"{path} is not a snapshot of version {VERSION}")
    flaw = next(_flaws(snapshot, "Snapshot", "it"), None)
    if flaw:
        raise UserError(f"{path} is damaged: {flaw}")
    return snapshot


def _flaws(value: Any, annotation: str, name: str) -> Iterator[str]:
    """Goes by the text of the annotations above, which Python 3.9 can't evaluate."""
    if annotation == "Any" or (value is None and annotation.endswith(" | None")):
        return
    kind, _, members = annotation.removesuffix(" | None").removesuffix("]").partition("[")
    if type(value) not in _JSON_TYPES.get(kind, (dict,)) or (kind == "float" and not abs(value) < 1e18):
        yield f"{name} is no {kind}"
    elif members:
        for member in value.values() if kind == "dict" else value:
            yield from _flaws(member, members.removeprefix("str, "), f"one of {name}")
    elif kind not in _JSON_TYPES:
        for field, hint in globals()[kind].__annotations__.items():
            if field in value:
                yield from _flaws(value[field], hint.__forward_arg__, field)
            else:
                yield f"{name} lacks {field}"
