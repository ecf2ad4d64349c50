"""A run's memory on a device, from one reading."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.accounting.holding import Holding
from condor_gpu_monitor.accounting.ownership import Parties, own_memory, total_memory
from condor_gpu_monitor.model import Reading

# Memory of no process up to this much is the driver's bookkeeping, not managed memory.
_OVERHEAD = 64.0


def unlisted_memory(reading: Reading) -> float | None:
    """What the device has in use beyond its processes' own figures."""
    used = reading.gauges.get("memory_used")
    listed = None if reading.processes is None else total_memory(reading.processes)
    return None if used is None or listed is None else max(0.0, used - listed)


def is_steady(reading: Reading, before: Reading | None) -> bool:
    """Memory and processes come from two calls, so only an unchanged pair says what is unlisted."""
    if before is None or before.gauges.get("memory_used") != reading.gauges.get("memory_used"):
        return False
    return [p[:2] for p in before.processes or () if p.memory] == [
        p[:2] for p in reading.processes or () if p.memory
    ]


class Company(NamedTuple):
    """Who else is on the device."""

    rivals: bool
    changed: bool  # the foreign processes, or their memory, since the last reading
    newcomers: bool  # foreign processes that are younger than the run


def charge_memory(
    holding: Holding, reading: Reading, before: Reading | None, parties: Parties, company: Company
) -> None:
    unlisted, baseline = unlisted_memory(reading), holding.baseline
    steady = is_steady(reading, before)
    if unlisted is not None:
        # The baseline is the least that was seen unlisted, where that can't be the run's own.
        includes_reserve = reading.source == "nvml" and "memory_reserved" not in reading.gauges
        if steady and baseline is not None:
            baseline = holding.baseline = min(baseline, unlisted)
        elif baseline is None and (unlisted <= _OVERHEAD or includes_reserve):
            baseline = unlisted
            holding.baseline = baseline if steady else None

    memory = None if reading.processes is None else own_memory(parties)
    used, foreign = reading.gauges.get("memory_used"), total_memory(parties.foreign)
    if parties.foreign and not company.rivals and (company.newcomers or baseline is None):
        # Managed memory is in no process's figure, and here it may be anyone's.
        if not company.changed and (unlisted or 0.0) - (baseline or 0.0) > _OVERHEAD and steady:
            holding.note_memory(None, "shared")
    elif not (company.rivals or company.changed) and used is not None and foreign is not None:
        memory = max(used - foreign - (baseline or 0.0), memory or 0.0)
    if memory is not None or not company.changed:
        cause = (
            "shared"
            if company.rivals and (parties.unsure or reading.processes is None)
            else "no-memory-figure"
        )
        holding.note_memory(memory, reading.reasons.get("memory_used", cause))
