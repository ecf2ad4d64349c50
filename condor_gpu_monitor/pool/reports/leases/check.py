"""The leases that need their owner's attention."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.tables.columns import Column, Table
from condor_gpu_monitor.leases.database import Change
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.reports.idle.slot import on_machine
from condor_gpu_monitor.pool.reports.leases.devices import Machines
from condor_gpu_monitor.pool.reports.leases.enforcement import NOT_RECORDED, enforcement_problem
from condor_gpu_monitor.pool.reports.leases.use import (
    IDLE,
    KIND_COLUMNS,
    LEASE_COLUMNS,
    NEVER_STARTED,
    LeaseUse,
    Use,
    lease_row,
)

_LEASE = "condor_gpu_monitor lease "
COLUMNS = [*LEASE_COLUMNS, Column("Problem"), Column("Detail"), Column("Command"), *KIND_COLUMNS]


def check_leases(
    joined: LeaseUse, coverage: Coverage, within: float, idle_for: float, changes: Mapping[int, Change]
) -> Table:
    rows, machines = [], Machines(joined.slots or ())
    for use in sorted(joined.uses, key=lambda use: (use.lease.owner, use.lease.id)):
        lease = use.lease
        found = [
            (problem, detail, _LEASE + (f"renew {lease.id} --for 7d" if renew else f"release {lease.id}"))
            for problem, detail, renew in _problems(joined, use, coverage, within, idle_for)
        ]
        change = changes.get(lease.id) if joined.slots is not None and lease.expires > joined.now else None
        if change and (fault := enforcement_problem(lease, change, machines)):
            diagnose = on_machine(lease.machine, "condor_gpu_monitor", "diagnose")
            found.append((*fault, f"{_LEASE}apply" if fault[0] == NOT_RECORDED else diagnose or ""))
        for problem, detail, command in found:
            rows.append(
                {**lease_row(lease, joined.now), "Problem": problem, "Detail": detail, "Command": command}
            )
    return Table("Leases to look at", COLUMNS, rows)


def _problems(
    joined: LeaseUse, use: Use, coverage: Coverage, within: float, idle_for: float
) -> Iterator[tuple[str, str, bool]]:
    lease, now = use.lease, joined.now
    status = lease.status(now)
    if status == "expired":
        expired = f"expired {show_duration(now - lease.expires)} ago"
        holders = [f"job {slot.job_id}" if slot.job_id else "a claim" for slot in joined.overstaying(use)]
        if holders:
            yield "overdue", f"{expired}, and is still held by {', '.join(holders)}", True
        elif joined.slots is None:
            yield (
                "overdue",
                f"{expired} without a release; whether its GPUs are still held is not known",
                False,
            )
    elif status == "active":
        if lease.expires - now <= within:
            yield (
                "expiring",
                f"expires in {show_duration(lease.expires - now)}, at {show_time(lease.expires)}",
                True,
            )
        since = joined.idle_since(use, coverage)
        if since is not None and now - since >= idle_for:
            if joined.verdict(use, coverage) == NEVER_STARTED:
                yield (
                    NEVER_STARTED,
                    f"was to start {show_duration(now - since)} ago, and has had no job",
                    False,
                )
            else:
                yield IDLE, f"has been idle for {show_duration(now - since)}", False
