"""Our own Prometheus names, in base units."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from condor_gpu_monitor.common import model
from condor_gpu_monitor.common.model import METRICS, MIB
from condor_gpu_monitor.node.exporters.series import Family, Value, current_metrics
from condor_gpu_monitor.node.snapshot import DeviceEntry, JobEntry, RunEntry, Snapshot, is_current
from condor_gpu_monitor.node.store.entries import short_name

# By a metric's unit: the name's ending, the factor, and the type.
_UNITS = {
    "ratio": ("_ratio", 1, "gauge"),
    "bytes/s": ("_bytes_per_second", 1, "gauge"),
    "MiB": ("_bytes", MIB, "gauge"),
    "W": ("_watts", 1, "gauge"),
    "C": ("_celsius", 1, "gauge"),
    "MHz": ("_hertz", 10**6, "gauge"),
    "J": ("_joules", 1, "counter"),
    "count": ("", 1, "counter"),
    "rows": ("_rows", 1, "gauge"),
    "flag": ("", 1, "gauge"),
    "code": ("", 1, "gauge"),
}
# Prometheus keeps `_total` for counters.
_STEMS = {"memory_total": "memory_size", "ecc_uncorrected": "ecc_uncorrected_errors"}
_READINGS = {
    name: Family(f"condor_gpu_{_STEMS.get(name, name)}{_UNITS[unit][0]}", text, *_UNITS[unit][1:])
    for name, (unit, text) in METRICS.items()
}
_HEALTHS = (model.OK, model.LOST, model.HUNG, model.FAILING, model.NO_DRIVER, model.PAUSED)

_INFO = Family("condor_gpu_info", "What stays the same about a GPU or slice")
_HEALTH = Family("condor_gpu_health", "1 for the device's present state, 0 for the others")
_JOBS = Family("condor_gpu_jobs", "Jobs that hold the device")
_ALLOCATION = Family("condor_gpu_allocation_info", "A job that holds a device")
_STALE = Family("condor_gpu_stale_contexts", "Processes on the device that belong to no running job")
_STALE_MEMORY = Family("condor_gpu_stale_context_memory_bytes", "Memory that stale contexts hold", MIB)
_XID = Family("condor_gpu_last_xid", "Number of the latest Xid error")
_UNFIT = Family("condor_gpu_unfit", "1 while the board should get no new job")
_QUARANTINED = Family("condor_gpu_quarantined", "1 while the device is kept out of matching")
_MEMORY_LIMIT = Family("condor_gpu_memory_temperature_limit_celsius", "The most that the maker allows")

_JOB_DEVICES = Family("condor_gpu_job_devices", "Devices that the run holds")
_JOB_START = Family("condor_gpu_job_start_timestamp_seconds", "When the run's first process started")
_JOB_IDLE_SINCE = Family("condor_gpu_job_idle_since_timestamp_seconds", "Since when all its devices are idle")
_JOB_ATTRIBUTES = {
    "GPUsAverageUsage": Family("condor_gpu_job_average_busy_devices", "Devices kept busy over the run"),
    "RecentGPUsUsage": Family("condor_gpu_job_recent_busy_devices", "Devices kept busy over 20 minutes"),
    "GPUsMemoryUsage": Family("condor_gpu_job_memory_peak_bytes", "Peak on the run's fullest device", MIB),
    "GPUsEnergyUsage": Family("condor_gpu_job_energy_joules", "The run's energy so far"),
    "GPUsIdleTimeUsage": Family("condor_gpu_job_idle_seconds", "Measured GPU-seconds less busy ones"),
    "GPUsCoverageUsage": Family("condor_gpu_job_coverage_ratio", "Part of the run that was measured"),
}


def values(snapshot: Snapshot, now: float) -> Iterator[Value]:
    for device in snapshot["devices"]:
        yield from _device_values(device, now, knows_jobs=snapshot["mode"] == "startd")
        for entry in snapshot.get("quarantine", ()):
            if set(entry["condor_ids"]) & set(device["condor_ids"]):
                yield Value(_QUARANTINED, {**_device_labels(device), "cause": entry["cause"]}, 1)
    for run in snapshot["runs"]:
        if run["end"] is None:
            yield from _run_values(run)


def _job_labels(job: JobEntry) -> dict[str, str]:
    # Prometheus sets the label `job` itself.
    return {"job_id": job["job_id"], "owner": job["owner"], "slot": job["slot"]}


def _device_labels(device: DeviceEntry) -> dict[str, Any]:
    return {"gpu": short_name(device), "uuid": device["id"], "model": device["model"]}


def _device_values(device: DeviceEntry, now: float, *, knows_jobs: bool) -> Iterator[Value]:
    labels = _device_labels(device)
    facts = {
        "vendor": device["vendor"],
        "pci_address": device["pci_address"],
        "driver_version": device["driver_version"],
        "profile": device["profile"],
        "parent_uuid": device["parent_id"],
        "condor_ids": ",".join(device["condor_ids"]),
    }
    yield Value(_INFO, {**labels, **facts}, 1)
    for state in _HEALTHS:
        yield Value(_HEALTH, {**labels, "state": state}, device["health"] == state)
    jobs = device["jobs"]
    yield Value(_JOBS, labels, len(jobs))
    for job in jobs:
        yield Value(_ALLOCATION, {**labels, **_job_labels(job), "global_job_id": job["global_job_id"]}, 1)
    # A shared device's figures are no one job's, and a counter must stay one series.
    held = {**labels, **_job_labels(jobs[0])} if len(jobs) == 1 else labels
    metrics = current_metrics(device, now)
    for name, family in _READINGS.items():
        yield Value(family, held if family.kind == "gauge" else labels, metrics.get(name))
    if not device["parent_id"]:
        yield Value(_MEMORY_LIMIT, labels, device.get("max_memory_temperature"))
        if unfit := device.get("unfit"):
            yield Value(_UNFIT, {**labels, "cause": unfit["code"]}, 1)
    if device["xids"]:
        yield Value(_XID, labels, device["xids"][-1])
    if knows_jobs and device["lists_all_processes"] and is_current(device["updated"], now):
        sizes = [context["memory"] for context in device["stale_contexts"]]
        yield Value(_STALE, labels, len(sizes))
        yield Value(_STALE_MEMORY, labels, None if None in sizes else sum(filter(None, sizes)))


def _run_values(run: RunEntry) -> Iterator[Value]:
    labels, attributes = _job_labels(run), run["attributes"]
    yield Value(_JOB_DEVICES, labels, len(run["device_ids"]))
    yield Value(_JOB_START, labels, run["start"])
    yield Value(_JOB_IDLE_SINCE, labels, (attributes.get("GPUsDetailUsage") or {}).get("IdleSince"))
    for name, family in _JOB_ATTRIBUTES.items():
        yield Value(family, labels, attributes.get(name))
