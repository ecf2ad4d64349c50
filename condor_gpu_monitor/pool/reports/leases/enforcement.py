"""Whether a machine enforces a lease as the database has it."""

from __future__ import annotations

from condor_gpu_monitor.common.attributes.reading import number, text
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.leases.database import Change
from condor_gpu_monitor.leases.lease import SILENT_AFTER, Lease
from condor_gpu_monitor.pool.reports.leases.devices import Machine, Machines

NOT_ENFORCED, OLD_COPY, NOT_RECORDED = "not-enforced", "old-copy", "not-recorded"
# Seconds in which a node follows a change, with a margin.
GRACE = 60


def enforcement_problem(lease: Lease, change: Change, machines: Machines) -> tuple[str, str] | None:
    """Why the lease's machine doesn't enforce it, or None.

    A pool in which no node enforces leases has chosen only to record them.
    """
    machine, is_current = machines.named(lease.machine), lease.released is None
    if not machine.enforces:
        if not (is_current and (machines.any_enforces or lease.enforced)):
            return None
        why = "doesn't enforce leases" if machine.slots else "has no GPU slot in the collector"
        return NOT_ENFORCED, f"reserves nothing, since {lease.machine} {why}"
    if any(slot.now < change.time + GRACE for slot in machine.offering):
        return None  # The startd didn't answer, and the collector's ad is from before the change.
    if old := _why_old(machine, change):
        return OLD_COPY, f"may not be kept as it stands, since {lease.machine} {old}"
    kept = len(machine.kept_for(lease.id))
    if is_current and lease.start <= min(it.now for it in machine.offering) and kept < len(lease.gpus):
        return NOT_ENFORCED, f"has only {kept} of its {len(lease.gpus)} GPU(s) kept by {lease.machine}"
    if is_current and lease.enforced is None and not lease.is_count:
        return NOT_RECORDED, "is enforced, but the database doesn't say so, and bills go by its named GPUs"
    return None


def _why_old(machine: Machine, change: Change) -> str | None:
    for slot in machine.offering:
        updated = number(slot.ad.get("gpusleasesupdated"))
        if updated is None:
            continue
        if problem := text(slot.ad.get("gpusleasesproblem")):
            return f"has a problem: {problem}"
        if slot.now - updated > SILENT_AFTER:
            return f"last looked at its leases {show_duration(slot.now - updated)} ago"
        if (number(slot.ad.get("gpusleasesrevision")) or 0) < change.revision:
            return f"has a copy of the leases from before the change at {show_time(change.time)}"
    return None
