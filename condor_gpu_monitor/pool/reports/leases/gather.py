"""Reading the runs that leases are judged by."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.reports.leases.use import LeaseUse
from condor_gpu_monitor.pool.reports.sources import Sources


def lease_use_over(
    sources: Sources, leases: Sequence[Lease], period: Period, now: float
) -> tuple[LeaseUse, Coverage]:
    """The use of the leases that touch the period. The history is read from the first one's start."""
    leases = [lease for lease in leases if period.overlap(lease.start, lease.expires)]
    period = period._replace(since=max(period.since, min([now, *(lease.start for lease in leases)])))
    history = sources.history(period)
    joined = LeaseUse(leases, period, now, sources.slots_if_any(history.coverage.notes))
    with allocation_table(history, leases, now=now) as table:
        joined.read(table)
    return joined, history.coverage


def present_lease_use(
    sources: Sources, leases: Sequence[Lease], slots: list[LiveSlot] | None, now: float
) -> tuple[LeaseUse, Coverage]:
    """The present use of the leases. The history is read only as far back as the active ones need."""
    starts = [lease.start for lease in leases if lease.status(now) == "active"]
    period = Period(min(starts, default=now))
    joined, history = LeaseUse(leases, period, now, slots), sources.history(period)
    try:
        if starts:
            with allocation_table(history, leases, now=now) as table:
                joined.read(table)
    except UserError as error:
        if sources.files:
            raise
        history.coverage.gaps.append(f"the leases' past use is not known: {error}")
    history.coverage.notes.clear()  # They are about hours, which aren't reported here.
    return joined, history.coverage
