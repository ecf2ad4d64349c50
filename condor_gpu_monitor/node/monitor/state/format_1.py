"""Reads the `state.json` of release 0.1, so that an upgrade keeps the figures of running jobs."""

from __future__ import annotations

from typing import Any

# Format 1 has tuples as lists, in these orders.
_DEVICE = (
    "id model vendor number minor pci_address driver_version memory_total share parent_id profile "
    "instance_id partitioned aliases"
)
_SLOT = "name assigned job job_start starter_pid job_pid checkpoints interactive"
_JOB = "global_job_id job_id owner slot backfill"
_CLAIM = "run start uid container"
_ORIGIN = "run started uid container name"


def to_format_2(state: dict[str, Any]) -> dict[str, Any]:
    return {
        **state,
        "wall_offset": None,
        "devices": [{**saved, "device": _named(_DEVICE, saved["device"])} for saved in state["devices"]],
        "starters": [_starter(saved, state["time"]) for saved in state["starters"]],
        "origins": [(pid, _named(_ORIGIN, origin)) for pid, origin in state["origins"]],
    }


def _named(names: str, row: list[Any]) -> dict[str, Any]:
    return dict(zip(names.split(), row))


def _starter(saved: dict[str, Any], time: float) -> dict[str, Any]:
    slot = _named(_SLOT, saved["slot"])
    run = {
        "claim": _named(_CLAIM, saved["claim"]),
        "timeline": saved["timeline"],
        "holdings": list(map(_holding, saved["holdings"])),
    }
    return {**saved, "seen": time, "slot": {**slot, "job": _named(_JOB, slot["job"])}, "run": run}


def _holding(saved: dict[str, Any]) -> dict[str, Any]:
    cause = saved["gap_causes"].pop("memory_used", None)
    peak = {
        "mib": saved["peak"],
        "seen_at": max(saved["last_good_reading"], saved["as_expected_at"]),
        "why_unknown": cause if saved["peak"] is None or saved["health"] != "ok" else None,
        "doubt": (cause or "partial") if saved["memory_blind"] else None,
    }
    return {
        **saved,
        "device": saved["device"] and _named(_DEVICE, saved["device"]),
        "totals": {metric: _named("amount seconds through", row) for metric, row in saved["sums"].items()},
        "peak": peak,
    }
