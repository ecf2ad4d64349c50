"""Leases beside the use that their GPUs had."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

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
_FIELDS = [column.field for column in (*LEASE_COLUMNS, *KIND_COLUMNS)]


def lease_row(lease: Lease, now: float) -> Row:
    ids = [] if lease.is_count else [gpu.id for gpu in lease.gpus]
    names = lease.id, lease.owner, lease.group, lease.project, lease.machine, ids
    times = lease.start, lease.expires, lease.released, lease.status(now)
    return dict(zip(_FIELDS, (*names, *times, lease.reason, len(lease.gpus), lease.model, lease.enforced)))


class Use:
    """The use of one lease. Seconds are of whole leased devices."""

    def __init__(self, lease: Lease, window: Period) -> None:
        self.lease = lease
        self.window = window  # its time so far, within the report's period
        self.reserved = max(window.until - window.since, 0) * len(lease.gpus)
        self.held = self.used = self.idle = 0.0  # by the holder's jobs
        self.vacant: list[tuple[LeasedGpu, float]] = []  # the seconds with no job, by kind of GPU
        self.down = 0.0  # the seconds with no job in which its GPUs were down or in quarantine
        self.unplaced = False  # A run of the holder's, on GPUs that no ad names, may have been on it.
        self.last_active: float | None = None  # the end of the holder's last busy or unmeasured time
        self.gpus = {gpu.id: gpu for gpu in lease.gpus}
        # While it is active: each GPU's intervals in order, each with the part of the GPU that had no job.
        self.vacancies: defaultdict[str, list[tuple[Period, float]]] = defaultdict(list)
        self.claims: list[tuple[LiveSlot, Activity]] = []  # the holder's, now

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


def _reach_of(coverage: Coverage) -> tuple[Period | None, float]:
    return coverage.certain(), coverage.whole_since()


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
        self._reach = lru_cache(maxsize=1)(_reach_of)
        self._assignment = assign_leases(leases, slots or (), now)
        for slot in slots or ():
            for live in slot.gpus if slot.claimed else ():
                for use, _ in self.on(slot.machine, live.gpu):
                    if use.lease.is_for(slot.owner, slot.group):
                        use.claims.append((slot, slot.activity(live)))
                        break

    def read(self, table: AllocationTable) -> None:
        """Takes the leases' past use from a table that was built with the same leases, period and `now`."""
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
        for reservation in table.reservations:
            self._uses[reservation.lease.id].gpus.update({gpu.id: gpu for gpu in reservation.gpus})
        for number, vacant, down in table.database.stream(
            """SELECT reservation, fsum(gpus * (until - since)), fsum(gpus_down * (until - since))
            FROM vacancies GROUP BY ALL ORDER BY ALL"""
        ):
            reservation = table.reservations[number]
            self._uses[reservation.lease.id].vacant.append((reservation.gpus[0], vacant))
            self._uses[reservation.lease.id].down += down
        active = [use.lease.id for use in self.uses if use.lease.status(self.now) == "active"]
        for number, since, until, vacant in table.database.stream(
            """SELECT reservation, since, until, gpus FROM vacancies
            WHERE lease IN (SELECT unnest(?::JSON::BIGINT[])) ORDER BY since""",
            str(active),
        ):
            reservation = table.reservations[number]
            # Jobs fill a count from its first GPU on.
            for before, gpu in zip(range(math.ceil(vacant)), reversed(reservation.gpus)):
                part = min(vacant - before, 1)
                self._uses[reservation.lease.id].vacancies[gpu.id].append((Period(since, until), part))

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

    def note_unknown(self, coverage: Coverage) -> None:
        begun = [use for use in self.uses if use.window.overlap(*self.period)]
        unknown = ", ".join(str(use.lease.id) for use in begun if not self.is_known(use, coverage))
        if unknown:
            coverage.notes.append(f"the history may lack runs on the GPUs of lease(s) {unknown}")

    def table(self, coverage: Coverage) -> Table:
        rows = []
        for use in self.uses:
            vacant = sum(seconds for _, seconds in use.vacant)
            figures = {
                "GPUHoursUsed": to_hours(use.used),
                "GPUHoursIdle": to_hours(use.idle),
                "GPUHoursUnmeasured": to_hours(max(use.held - use.used - use.idle, 0)),
                "GPUHoursOthers": to_hours(max(round(use.reserved - use.held - vacant - use.down, 5), 0)),
                "GPUHoursDown": to_hours(use.down),
                "GPUHoursReservedIdle": to_hours(vacant)
                if self.is_known(use, coverage) or not use.reserved
                else None,
            }
            verdict = {"Use": self.verdict(use, coverage), "GPUHoursReserved": to_hours(use.reserved)}
            rows.append({**lease_row(use.lease, self.now), **verdict, **figures})
        self.note_unknown(coverage)
        shown = "Lease", "Owner", "Machine", "Expires", "Status"
        titles = "RESERVED", "USED", "IDLE", "UNMEASURED", "OTHERS", "NO-JOB"
        kinds = "Reserved", "Used", "Idle", "Unmeasured", "Others", "ReservedIdle"
        columns = [
            *(column if column.field in shown else column._replace(title=None) for column in LEASE_COLUMNS),
            Column("Use", "USE"),
            *(Column(f"GPUHours{kind}", title, hours) for kind, title in zip(kinds, titles)),
            *KIND_COLUMNS,
            Column("GPUHoursDown", "DOWN" if any(use.down for use in self.uses) else None, hours),
        ]
        return Table("Leases and their use, in GPU-hours", columns, rows, None, "There are no leases.")
