"""The leases that need their owner's attention."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from condor_gpu_monitor.common.attributes.reading import number, text
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.tables.columns import Column, Table
from condor_gpu_monitor.leases.database import Change
from condor_gpu_monitor.leases.lease import SILENT_AFTER, Lease
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.reports.idle.slot import on_machine
from condor_gpu_monitor.pool.reports.leases.devices import Machine, Machines
from condor_gpu_monitor.pool.reports.leases.use import (
    IDLE,
    KIND_COLUMNS,
    LEASE_COLUMNS,
    NEVER_STARTED,
    LeaseUse,
    Use,
    lease_row,
)

NOT_ENFORCED, OLD_COPY, NOT_RECORDED = "not-enforced", "old-copy", "not-recorded"
# Seconds in which a node follows a change, with a margin.
GRACE = 60
_LEASE = "condor_gpu_monitor lease"
COLUMNS = [*LEASE_COLUMNS, Column("Problem"), Column("Detail"), Column("Command"), *KIND_COLUMNS]


def check_leases(
    joined: LeaseUse, coverage: Coverage, within: float, idle_for: float, changes: Mapping[int, Change]
) -> Table:
    rows, machines = [], Machines(joined.slots or ())
    for use in sorted(joined.uses, key=lambda use: (use.lease.owner, use.lease.id)):
        lease, found = use.lease, list(_problems(joined, use, coverage, within, idle_for))
        change = changes.get(lease.id) if joined.slots is not None and lease.expires > joined.now else None
        if change and (fault := _enforcement_problem(lease, change, machines)):
            diagnose = on_machine(lease.machine, "condor_gpu_monitor", "diagnose")
            found.append((*fault, f"{_LEASE} apply" if fault[0] == NOT_RECORDED else diagnose or ""))
        for problem, detail, command in found:
            row = lease_row(lease, joined.now)
            rows.append({**row, "Problem": problem, "Detail": detail, "Command": command})
    return Table("Leases to look at", COLUMNS, rows)


def _problems(
    joined: LeaseUse, use: Use, coverage: Coverage, within: float, idle_for: float
) -> Iterator[tuple[str, str, str]]:
    """Each problem with the lease's expiry or use, with its words and the command that ends it."""
    lease, now = use.lease, joined.now
    renew, release = f"{_LEASE} renew {lease.id} --for 7d", f"{_LEASE} release {lease.id}"
    status, left = lease.status(now), lease.expires - now
    if status == "expired":
        ago = f"expired {show_duration(-left)} ago"
        holders = [f"job {slot.job_id}" if slot.job_id else "a claim" for slot in joined.overstaying(use)]
        if holders:
            yield "overdue", f"{ago}, and is still held by {', '.join(holders)}", renew
        elif joined.slots is None:
            yield "overdue", f"{ago} without a release; whether its GPUs are still held is not known", release
    elif status == "active":
        if left <= within:
            yield "expiring", f"expires in {show_duration(left)}, at {show_time(lease.expires)}", renew
        since = joined.idle_since(use, coverage)
        if since is not None and now - since >= idle_for:
            length = show_duration(now - since)
            if joined.verdict(use, coverage) == NEVER_STARTED:
                yield NEVER_STARTED, f"was to start {length} ago, and has had no job", release
            else:
                yield IDLE, f"has been idle for {length}", release


def _enforcement_problem(lease: Lease, change: Change, machines: Machines) -> tuple[str, str] | None:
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
