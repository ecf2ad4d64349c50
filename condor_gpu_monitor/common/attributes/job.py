"""A run's usage under the names of docs/attributes.md."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Any

from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.common.attributes.text import Expression, quoted
from condor_gpu_monitor.common.idle_policy import idle_time_is_measured
from condor_gpu_monitor.common.model import Device, DeviceUsage, IdlePeriod, RunUsage, ThrottledFractions

# What a GPU job shows until there are figures for this run, whatever an earlier run or its owner left.
NOT_MEASURED: dict[str, Any] = {
    **{attribute.name: None for attribute in declared.JOB_ATTRIBUTES},
    declared.COVERAGE.name: 0.0,
    declared.REASON.name: "not-measured",
}


def only_in_job_ad(reason: str) -> Expression:
    """A reason that is undefined in a slot's ad, and holds once the startd has copied it to the job's."""
    return Expression(f"ifThenElse(isUndefined(MY.Activity), {quoted(reason)}, undefined)")


def rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits) + 0.0


def whole_mib(value: float | None) -> int | None:
    return None if value is None else math.ceil(value - 1e-6)


def job_attributes(usage: RunUsage, backfill: bool, now: float, wall_offset: float) -> dict[str, Any]:
    """Every job attribute but the timeline, by name. None stands for undefined."""
    figures = {**usage._asdict(), **usage.counters}
    return {
        **{a.name: rounded(figures[a.figure], a.digits) for a in declared.JOB_ATTRIBUTES if a.figure},
        declared.MEMORY.name: whole_mib(usage.memory),
        declared.REASON.name: usage.reason,
        declared.ERRORS.name: _errors(usage),
        declared.DETAIL.name: {
            "Start": round(usage.start + wall_offset, 2),
            "Seconds": round(usage.seconds, 2),
            "Suspended": round(usage.suspended_seconds, 2),
            "Updated": round(now + wall_offset, 2),
            "Final": usage.final,
            "IdleSince": None if usage.idle_since is None else round(usage.idle_since + wall_offset, 2),
            "Backfill": backfill,
            **_idle_periods(usage, wall_offset),
            "Devices": [
                _device(*pair, wall_offset) for pair in zip_longest(usage.devices, usage.mostly_idle)
            ],
        },
    }


def _idle_periods(usage: RunUsage, wall_offset: float) -> dict[str, Any]:
    """The members of GPUsDetailUsage for the idle policy. A run with no idle GPU has none."""
    periods = sorted(filter(None, usage.mostly_idle))
    if not periods and usage.idle_since is None:
        return {}
    are_all_idle = len(periods) == len(usage.devices)
    reasons = [reason for device in usage.devices for reason in device.reasons]
    return {
        "MostlyIdleSince": _since(periods[-1], wall_offset) if are_all_idle else None,
        "PartlyIdleSince": _since(periods[0], wall_offset) if periods and len(usage.devices) > 1 else None,
        "RecentlyBusy": any(period.recent_work for period in (periods if are_all_idle else periods[:1])),
        "IdleMeasured": idle_time_is_measured(usage.reason, reasons),
    }


def _since(period: IdlePeriod | None, wall_offset: float) -> float | None:
    return round(period.since + wall_offset, 2) if period else None


def _errors(usage: RunUsage) -> str | None:
    xids = sorted({xid for device in usage.devices for xid in device.xids})
    ecc_errors = sum(device.ecc_errors for device in usage.devices)
    return ", ".join([f"Xid {xid}" for xid in xids] + [f"ECC {ecc_errors}"] * bool(ecc_errors)) or None


def _device(usage: DeviceUsage, mostly_idle: IdlePeriod | None, wall_offset: float) -> dict[str, Any]:
    device = usage.device
    return {
        "Id": usage.condor_id,
        "Uuid": device.id if device else None,
        "Model": device.model if device else None,
        "Profile": device.profile if device else None,
        "Share": round(usage.share, 6),
        "Average": rounded(usage.average, 4),
        "SMAverage": rounded(usage.counters.get("sm_activity"), 4),
        "MostlyIdleSince": _since(mostly_idle, wall_offset),
        "Memory": whole_mib(usage.memory),
        "MemoryGap": rounded(usage.memory_gap, 1),
        "MemoryTotal": whole_mib(device.memory_total) if device else None,
        "Source": usage.source or None,
        "Reason": ",".join(usage.reasons) or None,
        "Xids": list(usage.xids) or None,
        "EccErrors": usage.ecc_errors or None,
        "Throttled": _throttled(usage.throttled, device) if usage.throttled else None,
    }


def _throttled(parts: ThrottledFractions, device: Device | None) -> dict[str, Any]:
    return {
        "Looks": parts.looks,
        "Heat": rounded(parts.heat, 3),
        "PowerBrake": rounded(parts.power_brake, 3),
        "PowerCap": rounded(parts.power_cap, 3),
        "Clock": None if parts.mhz is None else round(parts.mhz),
        "MaxClock": device.max_sm_clock if device else None,
    }
