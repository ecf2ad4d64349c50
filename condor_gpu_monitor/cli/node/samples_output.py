"""What `samples` found, as a table, CSV or JSON. Each `print_` function returns how many rows it printed."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from condor_gpu_monitor.common.model import METRICS
from condor_gpu_monitor.common.tables.writers import write_csv, write_json, write_text
from condor_gpu_monitor.node.snapshot import RunEntry
from condor_gpu_monitor.node.store.entries import short_name
from condor_gpu_monitor.node.store.history import StoredDevice
from condor_gpu_monitor.node.store.queries import SampleLine, Summary

_MISSING = "-"
# By a metric's unit: the table's unit, the factor to it, and the decimal places.
_TABLE_UNITS = {
    "ratio": ("%", 100, 1),
    "bytes/s": ("MB/s", 1e-6, 1),
    "W": ("W", 1, 1),
}
_DEVICE_COLUMNS = ("gpu", "uuid", "model")
_RUN_ATTRIBUTES = ("GPUsAverageUsage", "GPUsMemoryUsage", "GPUsEnergyUsage", "GPUsReasonUsage")


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def print_lines(lines: Iterable[SampleLine], metrics: Sequence[str], style: str) -> int:
    if style == "json":
        return write_json(
            {
                "time": line.time,
                "seconds": line.seconds,
                **_device_fields(line.series.device),
                "health": line.series.health,
                "jobs": line.series.jobs,
                "metrics": dict(zip(metrics, line.values)),
            }
            for line in lines
        )
    if style == "csv":
        header = ["time", "seconds", *_DEVICE_COLUMNS, "health", "job_ids", "owners", *metrics]
        return write_csv(header, ([_iso(x.time), x.seconds, *_series_cells(x), *x.values] for x in lines))
    header = [
        "TIME",
        "GPU",
        *(f"{name.upper()}({_table_unit(name)[0]})" for name in metrics),
        "HEALTH",
        "JOBS",
    ]
    rows = [
        [
            local_time(line.time),
            short_name(line.series.device),
            *map(_table_value, metrics, line.values),
            line.series.health,
            " ".join(f"{job['job_id']}({job['owner']})" for job in line.series.jobs) or _MISSING,
        ]
        for line in lines
    ]
    return write_text(header, rows, range(2, 2 + len(metrics)))


def print_summaries(summaries: Sequence[Summary], style: str) -> int:
    records = [
        {
            **_device_fields(entry.device),
            "metric": entry.metric,
            "unit": METRICS[entry.metric].unit,
            **{field: getattr(entry, field) for field in Summary._fields[2:]},
        }
        for entry in summaries
    ]
    if style == "json":
        return write_json(records)
    if style == "csv":
        header = [*_DEVICE_COLUMNS, "metric", "unit", *Summary._fields[2:]]
        dated = ({**record, "latest_time": _iso(record["latest_time"])} for record in records)
        return write_csv(header, (record.values() for record in dated))
    rows = [
        [
            short_name(entry.device),
            entry.metric,
            _table_unit(entry.metric)[0],
            *(_table_value(entry.metric, value) for value in (entry.latest, entry.mean, entry.peak)),
            _duration(entry.measured_seconds) if entry.measured_seconds else _MISSING,
            _MISSING if entry.latest_time is None else local_time(entry.latest_time),
        ]
        for entry in summaries
    ]
    header = ["GPU", "METRIC", "UNIT", "LATEST", "MEAN", "PEAK", "MEASURED", "LATEST_AT"]
    return write_text(header, rows, range(3, 7))


def print_runs(runs: Sequence[RunEntry], style: str) -> int:
    if style == "json":
        return write_json(runs)
    if style == "csv":
        header = ["job_id", "global_job_id", "owner", "slot", "start", "end", "device_ids", *_RUN_ATTRIBUTES]
        records = (
            [
                *(run["job_id"], run["global_job_id"], run["owner"], run["slot"]),
                *(_iso(run["start"]), _iso(run["end"]), " ".join(run["device_ids"])),
                *map(run["attributes"].get, _RUN_ATTRIBUTES),
            ]
            for run in runs
        )
        return write_csv(header, records)
    rows = []
    for run in runs:
        average, memory, energy, reason = map(run["attributes"].get, _RUN_ATTRIBUTES)
        length = _MISSING if run["end"] is None else _duration(run["end"] - run["start"])
        numbers = _number(average, 1, 2), _number(memory, 1, 0), _number(energy, 1 / 3600, 1)
        job = run["job_id"], run["owner"], run["slot"], local_time(run["start"])
        rows.append([*job, length, str(len(run["device_ids"])), *numbers, reason or _MISSING])
    header = ["JOB", "OWNER", "SLOT", "START", "RAN", "GPUS", "AVERAGE", "PEAK(MiB)", "ENERGY(Wh)", "REASON"]
    return write_text(header, rows, range(4, 9))


def _device_fields(device: StoredDevice) -> dict[str, Any]:
    return dict(zip(_DEVICE_COLUMNS, (short_name(device), device["id"], device["model"])))


def _series_cells(line: SampleLine) -> tuple[object, ...]:
    device, health, jobs = line.series[:3]
    ids, owners = " ".join(job["job_id"] for job in jobs), " ".join(job["owner"] for job in jobs)
    return short_name(device), device["id"], device["model"], health, ids, owners


def _table_unit(metric: str) -> tuple[str, float, int]:
    unit = METRICS[metric].unit
    return _TABLE_UNITS.get(unit, (unit, 1, 0))


def _table_value(metric: str, value: float | None) -> str:
    return _number(value, *_table_unit(metric)[1:])


def _number(value: float | None, factor: float, places: int) -> str:
    return _MISSING if value is None else f"{value * factor:.{places}f}"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


@lru_cache(maxsize=64)
def _iso(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
