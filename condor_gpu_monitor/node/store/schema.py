"""The store's format, which docs/store.md describes. Times in it are Unix milliseconds."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.common.model import METRICS

FILE_NAME = "history.db"

# Format 1's metrics. A value is stored as a whole number, times its scale: that takes a third of the room.
_SCALES_1 = {
    "utilization": 10_000,
    "memory_activity": 10_000,
    "graphics_activity": 10_000,
    "sm_activity": 10_000,
    "sm_occupancy": 10_000,
    "tensor_activity": 10_000,
    "bandwidth": 10_000,
    "integer_activity": 10_000,
    "dfma_activity": 10_000,
    "hmma_activity": 10_000,
    "imma_activity": 10_000,
    "fp64_activity": 10_000,
    "fp32_activity": 10_000,
    "fp16_activity": 10_000,
    "pcie_tx": 1,
    "pcie_rx": 1,
    "nvlink_tx": 1,
    "nvlink_rx": 1,
    "memory_used": 100,
    "memory_free": 100,
    "memory_reserved": 100,
    "memory_total": 100,
    "power": 100,
    "energy": 1,
    "temperature": 100,
    "sm_clock": 1,
    "ecc_uncorrected": 1,
}

_SCALES_2 = {
    "memory_temperature": 1,
    "power_instant": 10,
    "pcie_replays": 1,
    "remapped_corrected": 1,
    "remapped_uncorrected": 1,
    "remap_pending": 1,
    "remap_failed": 1,
    "recovery_action": 1,
    "clock_events": 1,
    "throttle_power_cap": 10_000,
    "throttle_thermal": 10_000,
    "throttle_hardware": 10_000,
}

# A new metric needs a migration that adds its columns.
SCALES = {**_SCALES_1, **_SCALES_2}

# Counters and states, whose mean would say nothing. A row has their last value.
COUNTERS = frozenset(
    name for name, (unit, _) in METRICS.items() if unit in ("J", "count", "rows", "flag", "code")
)


class Tier(NamedTuple):
    table: str
    period: int  # a row sums up the samples that ended in (N * period, (N + 1) * period]


SAMPLES = Tier("samples", 1)
MINUTES = Tier("minutes", 60_000)
HOURS = Tier("hours", 3_600_000)
TIERS = (SAMPLES, MINUTES, HOURS)


def _tier_table_1(name: str, suffixes: tuple[str, ...], more: str = "") -> str:
    columns = "".join(f"{metric}{suffix} INTEGER, " for suffix in suffixes for metric in _SCALES_1)
    return (
        f"CREATE TABLE {name} (time INTEGER NOT NULL, series INTEGER NOT NULL, ms INTEGER NOT NULL, "
        f"{columns}{more}PRIMARY KEY (time, series)) WITHOUT ROWID"
    )


MIGRATIONS = (
    (
        "CREATE TABLE devices (id INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE)",
        "CREATE TABLE series (id INTEGER PRIMARY KEY AUTOINCREMENT, device INTEGER NOT NULL, "
        "health TEXT NOT NULL, jobs TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL)",
        "CREATE INDEX series_by_last ON series (last)",
        _tier_table_1("samples", ("",), "memory_used_peak INTEGER, "),
        _tier_table_1("minutes", ("", "_peak", "_ms")),
        _tier_table_1("hours", ("", "_peak", "_ms")),
        "CREATE TABLE progress (latest INTEGER)",
        "INSERT INTO progress VALUES (NULL)",
        "CREATE TABLE runs (global_job_id TEXT NOT NULL, start INTEGER NOT NULL, time INTEGER NOT NULL, "
        "slot TEXT NOT NULL, entry TEXT NOT NULL, UNIQUE (global_job_id, start, slot))",
        "CREATE INDEX runs_by_time ON runs (time)",
    ),
    # SQLite adds a column without touching the rows, so this takes no room and no time to speak of.
    tuple(
        f"ALTER TABLE {tier.table} ADD COLUMN {metric}{suffix} INTEGER"
        for tier in TIERS
        for suffix in (("",) if tier is SAMPLES else ("", "_peak", "_ms"))
        for metric in _SCALES_2
    ),
)
# By format, the columns that it lacks. Only the writer migrates, so a reader may meet any.
LACKING = {1: frozenset(metric + suffix for metric in _SCALES_2 for suffix in ("", "_peak", "_ms"))}


def period_end(time: int, period: int) -> int:
    return -(-time // period) * period
