"""Leases beside the use that their GPUs had."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, to_hours
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu
from condor_gpu_monitor.pool.ads.live import Activity, LiveSlot
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.reports.leases.assignment import assign_leases

USED, IDLE, NEVER_STARTED, STILL_HELD = "used", "idle", "never-started", "still-held"
UNMEASURED, UNKNOWN = "unmeasured", "unknown"

LEASE_COLUMNS = [
    Column("Lease", "LEASE", str),
    Column("Owner", "OWNER"),
    Column("Group"),
    Column("Project"),
    Column("Machine", "MACHINE"),
    Column("GPUs", "GPUS"),
    Column("Start", "START", show_time),
    Column("Expires", "EXPIRES", show_time),
    Column("Released", None, show_time),
    Column("Status", "STATUS"),
    Column("Reason", "REASON"),
]
# Scripts count columns, so these come last in every table.
KIND_COLUMNS = [Column("Count"), Column("Model"), Column("Enforced", None, show_time)]
# Most leases have the same few figures, such as 0.
_hours, _to_hours = lru_cache(maxsize=1024)(hours), lru_cache(maxsize=1024)(to_hours)
_SHOWN_WITH_USE = "Lease", "Owner", "Machine", "Expires", "Status"
_USE_COLUMNS = [
    *(it if it.field in _SHOWN_WITH_USE else it._replace(title=None) for it in LEASE_COLUMNS),
    Column("Use", "USE"),
    Column("GPUHoursReserved", "RESERVED", _hours),
    Column("GPUHoursUsed", "USED", _hours),
    Column("GPUHoursIdle", "IDLE", _hours),
    Column("GPUHoursUnmeasured", "UNMEASURED", _hours),
    Column("GPUHoursOthers", "OTHERS", _hours),
    Column("GPUHoursReservedIdle", "NO-JOB", _hours),
]


def lease_row(lease: Lease, now: float) -> Row:
    return {
        "Lease": lease.id,
        "Owner": lease.owner,
        "Group": lease.group,
        "Project": lease.project,
        "Machine": lease.machine,
        "GPUs": [] if lease.is_count else [gpu.id for gpu in lease.gpus],
        "Start": lease.start,
        "Expires": lease.expires,
        "Released": lease.released,
        "Status": lease.status(now),
        "Reason": lease.reason,
        "Count": len(lease.gpus),
        "Model": lease.model,
        "Enforced": lease.enforced,
    }


@dataclass(eq=False)
class Use:
    """The use of one lease. Seconds are of whole leased devices."""

    lease: Lease
    window: Period  # its time so far, within the report's period
    claims: Sequence[tuple[LiveSlot, Activity]] = ()  # the holder's, now
    held: float = 0.0  # by the holder's jobs, as are the next two
    used: float = 0.0
    idle: float = 0.0
    unplaced: bool = False  # A run of the holder's, on GPUs that no ad names, may have been on it.
    last_active: float | None = None  # the end of the holder's last busy or unmeasured time
    vacant: float = 0.0  # the seconds with no job
    down: float = 0.0  # the seconds with no job in which its GPUs were down or in quarantine

    def __post_init__(self) -> None:
        self.reserved = max(self.window.until - self.window.since, 0) * len(self.lease.gpus)

    @cached_property
    def gpus(self) -> dict[str, LeasedGpu]:
        """Its GPUs by id. While it is active, they have the model that runs saw on them."""
        return {gpu.id: gpu for gpu in self.lease.gpus}

    @cached_property
    def vacancies(self) -> defaultdict[str, list[tuple[Period, float]]]:
        """While it is active: each GPU's intervals in order, with the part of the GPU that had no job."""
        return defaultdict(list)

    def seconds_without_a_job(self, since: float) -> list[tuple[LeasedGpu, float]]:
        """Each GPU of an active lease, with its vacant seconds from that Unix time on."""
        return [
            (gpu, sum(part * it.overlap(since, it.until) for it, part in self.vacancies[name]))
            for name, gpu in self.gpus.items()
        ]

    def vacant_since(self, gpu_id: str) -> float:
        """The Unix time since which this GPU of an active lease has had no job."""
        since = self.window.until
        for interval, part in reversed(self.vacancies[gpu_id]):
            if part < 1 or interval.until < since:
                break
            since = interval.since
        return since


class LeaseUse:
    """Leases with their present claims and, after `read`, their past use.

    `slots` is None where the pool's present state isn't known.
    """

    def __init__(
        self, leases: Sequence[Lease], period: Period, now: float, slots: Sequence[LiveSlot] | None
    ) -> None:
        self.now, self.period, self.slots = now, period, slots
        since, until = period.since, min(period.until, now)
        self._uses = {it.id: Use(it, Period(max(it.start, since), min(it.end, until))) for it in leases}
        self.uses = list(self._uses.values())
        self._reach = lru_cache(maxsize=1)(lambda coverage: (coverage.certain(), coverage.whole_since()))
        self._assignment = assign_leases(leases, slots or (), now)
        for slot in slots or ():
            for live in slot.gpus if slot.claimed else ():
                for use, _ in self.on(slot.machine, live.gpu):
                    if use.lease.is_for(slot.owner, slot.group):
                        use.claims = [*use.claims, (slot, slot.activity(live))]
                        break

    def read(self, table: AllocationTable) -> None:
        """Takes the leases' past use from a table that was built with the same leases, period and `now`."""
        # A lease with no reservation met no run or outage.
        for lease in self._uses.keys() - {it.lease.id for it in table.reservations}:
            self._uses[lease].vacant = self._uses[lease].reserved
        if not table.reservations:
            return
        for lease, *figures in table.database.stream(
            """SELECT lease, fsum(held * part * charged), fsum(used * part * charged),
                fsum(idle * part * charged), bool_or(device ISNULL),
                max(least(ended - idle_at_end, until)) FILTER (coalesce(average, 1) >= ?)
            FROM allocations WHERE run NOTNULL AND lease NOTNULL GROUP BY lease""",
            IDLE_BELOW,
        ):
            use = self._uses[lease]
            use.held, use.used, use.idle, use.unplaced, use.last_active = figures
        for lease, vacant, down in table.database.stream(
            """SELECT lease, fsum(gpus * (until - since)), fsum(gpus_down * (until - since))
            FROM vacancies GROUP BY lease"""
        ):
            self._uses[lease].vacant, self._uses[lease].down = vacant, down
        active = {use.lease.id: use for use in self.uses if use.lease.status(self.now) == "active"}
        for it in table.reservations:
            if it.lease.id in active:
                active[it.lease.id].gpus.update({gpu.id: gpu for gpu in it.gpu_set.gpus})
        for number, since, until, vacant in table.database.stream(
            """SELECT reservation, since, until, gpus FROM vacancies
            WHERE lease IN (SELECT unnest(?::JSON::BIGINT[])) ORDER BY since""",
            str(list(active)),
        ):
            it = table.reservations[number]
            # Jobs fill a count from its first GPU on.
            for before, gpu in zip(range(math.ceil(vacant)), reversed(it.gpu_set.gpus)):
                active[it.lease.id].vacancies[gpu.id].append((Period(since, until), min(vacant - before, 1)))

    def on(self, machine: str, gpu: Gpu) -> Iterator[tuple[Use, LeasedGpu]]:
        """The leases that answer for the GPU now, the latest first. Some may have ended."""
        return (
            (self._uses[lease.id], leased) for lease, leased in self._assignment.get((machine, gpu.id), ())
        )

    def is_known(self, use: Use, coverage: Coverage, since: float | None = None) -> bool:
        """Whether the history has all the runs of the lease's time so far, or of its part after `since`."""
        (certain, whole_since), window = self._reach(coverage), use.window
        return bool(certain and (since or window.since) >= whole_since and certain.until >= int(window.until))

    def verdict(self, use: Use, coverage: Coverage) -> str | None:
        lease, status = use.lease, use.lease.status(self.now)
        if status == "upcoming" or lease.end == lease.start:
            return None
        if status == "expired" and self.overstaying(use):
            return STILL_HELD
        if status == "active" and use.claims:
            activities = [activity for _, activity in use.claims]
            if any(activity.busy for activity in activities):
                return USED
            return UNMEASURED if any(activity.unmeasured for activity in activities) else IDLE
        if status == "active" and self.slots is not None and use.held and not use.unplaced:
            return IDLE
        if use.used >= IDLE_BELOW * use.reserved > 0:
            return USED
        if use.unplaced or not self.is_known(use, coverage):
            return UNKNOWN
        if not use.held:
            return NEVER_STARTED if use.window.since == lease.start else IDLE
        return UNMEASURED if use.held - use.idle >= IDLE_BELOW * use.reserved else IDLE

    def overstaying(self, use: Use) -> list[LiveSlot]:
        """The holder's claims that began under the lease. A later one is an ordinary claim."""
        began = {
            slot: slot.ad.get("enteredcurrentstate") or slot.ad.get("jobstart") or 0 for slot, _ in use.claims
        }
        return [slot for slot, time in began.items() if time <= use.lease.expires]

    def idle_since(self, use: Use, coverage: Coverage) -> float | None:
        """Since when an active lease has surely done no work; None if it works now, or may have."""
        dates = [activity.since if activity.idle else None for _, activity in use.claims]
        if None in dates:
            return None
        # A running job's ad in the schedd lags, so its slot's says more.
        since = max([use.lease.start, *filter(None, dates or [use.last_active])])
        return since if dates or self.is_known(use, coverage, since) else None

    def table(self, coverage: Coverage) -> Table:
        """The table of `report leases`. Its warning goes to the coverage."""
        rows, unknown = [], []
        for use in self.uses:
            others = max(round(use.reserved - use.held - use.vacant - use.down, 5), 0)
            is_known = not use.reserved or self.is_known(use, coverage)
            if not is_known:
                unknown.append(str(use.lease.id))
            rows.append(
                {
                    **lease_row(use.lease, self.now),
                    "Use": self.verdict(use, coverage),
                    "GPUHoursReserved": _to_hours(use.reserved),
                    "GPUHoursUsed": _to_hours(use.used),
                    "GPUHoursIdle": _to_hours(use.idle),
                    "GPUHoursUnmeasured": _to_hours(max(use.held - use.used - use.idle, 0)),
                    "GPUHoursOthers": _to_hours(others),
                    "GPUHoursReservedIdle": _to_hours(use.vacant) if is_known else None,
                    "GPUHoursDown": _to_hours(use.down),
                }
            )
        if unknown:
            coverage.notes.append(f"the history may lack runs on the GPUs of lease(s) {', '.join(unknown)}")
        down = Column("GPUHoursDown", "DOWN" if any(use.down for use in self.uses) else None, _hours)
        columns = [*_USE_COLUMNS, *KIND_COLUMNS, down]
        return Table("Leases and their use, in GPU-hours", columns, rows, None, "There are no leases.")
