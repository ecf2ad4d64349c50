"""Converts the monitor's snapshots and runs to the store's records."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from condor_gpu_monitor.node.snapshot import RunEntry, Snapshot
from condor_gpu_monitor.node.store.schema import SCALES

DEVICE_FIELDS = (
    "id",
    "model",
    "vendor",
    "index",
    "minor",
    "pci_address",
    "driver_version",
    "parent_id",
    "profile",
    "instance_id",
    "condor_ids",
)
JOB_FIELDS = ("global_job_id", "job_id", "owner", "slot")
STARTER_FIELD = "starter"  # in a stored run
# Far above any real reading, and low enough for SQLite's integers at every scale.
_LARGEST = 1e14


class Series(NamedTuple):
    """A device, while its health and its jobs stay the same."""

    device: str  # JSON
    health: str
    jobs: str  # JSON


class Sample(NamedTuple):
    series: Series
    ms: int
    values: list[int | None]  # in the order of SCALES, then the peak of memory_used


class Moment(NamedTuple):
    time: int
    samples: list[Sample]


class FinishedRun(NamedTuple):
    global_job_id: str
    start: int
    time: int
    slot: str  # a parallel job's nodes may start at once
    entry: str  # JSON
    replace: bool = True  # an earlier record of the same run


class MomentBuilder:
    """Turns each snapshot into a `Moment`, which the store keeps."""

    def __init__(self) -> None:
        self._held: set[tuple[str, str]] = set()
        self._series: dict[str, tuple[Any, Series]] = {}

    def moment(self, snapshot: Snapshot) -> Moment:
        began = snapshot["time"] - snapshot["interval"]
        starts = {run["global_job_id"]: run["start"] for run in snapshot["runs"] if run["end"] is None}
        ms = max(1, _ms(snapshot["interval"]))
        held, known, samples = set(), {}, []
        device: Any
        for device in snapshot["devices"]:
            jobs = []
            for job in device["jobs"]:
                name = job["global_job_id"]
                held.add((device["id"], name))
                # A sample that began before the job did is partly someone else's.
                if starts[name] <= began if name in starts else (device["id"], name) in self._held:
                    jobs.append({field: job[field] for field in JOB_FIELDS})
            facts = {"host": snapshot["host"], **{field: device[field] for field in DEVICE_FIELDS}}
            key = (facts, device["health"], jobs)
            last = self._series.get(device["id"])
            if last is None or last[0] != key:
                last = key, Series(_json(facts), str(device["health"]), _json(jobs))
            known[device["id"]] = last
            samples.append(Sample(last[1], ms, _values(device["metrics"], device["memory_peak"])))
        self._held, self._series = held, known
        return Moment(_ms(snapshot["time"]), samples)


def short_name(device: Mapping[str, Any]) -> str:
    """`0` for a GPU, and `0.3` for its MIG GPU instance 3."""
    if device["index"] is None or (device["parent_id"] and device["instance_id"] is None):
        return str(device["id"])
    return f"{device['index']}.{device['instance_id']}" if device["parent_id"] else str(device["index"])


def finished_run(run: RunEntry, replace: bool = True, starter: str | None = None) -> FinishedRun:
    """The store's record of a run.

    `starter` names the run's starter process, by which a run is known again after a step of the clock.
    """
    name, slot = (
        text.encode(errors="backslashreplace").decode() for text in (run["global_job_id"], run["slot"])
    )
    entry = {**run, STARTER_FIELD: starter} if starter else run
    return FinishedRun(name, _ms(run["start"]), _ms(run["end"] or run["start"]), slot, _json(entry), replace)


def _values(metrics: dict[str, float], memory_peak: float | None) -> list[int | None]:
    pairs = [*zip(map(metrics.get, SCALES), SCALES.values()), (memory_peak, SCALES["memory_used"])]
    # The comparison is false for NaN too.
    return [round(v * scale) if v is not None and -_LARGEST < v < _LARGEST else None for v, scale in pairs]


def _ms(seconds: float) -> int:
    if not 0 <= seconds < _LARGEST:
        raise ValueError(f"{seconds} is not a time")
    return round(seconds * 1000)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
