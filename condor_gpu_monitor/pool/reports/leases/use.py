"""Leases beside the use that their GPUs had."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, to_hours
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, gpu_key, same_machine
from condor_gpu_monitor.pool.ads.live import Activity, LiveSlot
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.reports.leases.counts import Count, Counts
from condor_gpu_monitor.pool.reports.leases.seats import seat_leases
from condor_gpu_monitor.pool.reports.leases.spells import ByHolder, Spells
from condor_gpu_monitor.pool.reports.occupancy import LEASE, PRIMARY, Hold, seconds_charged
from condor_gpu_monitor.pool.reports.shares import held_parts, part_of_device, whole_device
from condor_gpu_monitor.pool.reports.usage.report import Tally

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
    """One lease's. Seconds are of whole leased devices."""

    def __init__(self, lease: Lease, window: Period) -> None:
        self.lease = lease
        self.window = window  # its time so far, within the report's period
        self.own = Tally()
        self.by_others = 0.0
        self.unplaced = False  # The holder had a run, on GPUs that no ad names.
        self.last_active: float | None = None  # the end of the holder's last busy or unmeasured time
        self.gpus = {gpu.id: gpu for gpu in lease.gpus}
        self.holds: dict[str, list[Hold]] = {gpu.id: [] for gpu in lease.gpus}  # anyone's runs
        self.claims: list[tuple[LiveSlot, Activity]] = []  # the holder's, now

    def add_own(self, run: JobRun, part: float, average: float | None, end: float) -> None:
        """`part` of the holder's run on one device, up to `end`."""
        self.own.add(run, part, 1, average)
        if average is None or average >= IDLE_BELOW:
            active = min(run.end - run.idle_at_end, end)
            self.last_active = max(self.last_active or active, active)

    def add_count(self, count: Count) -> None:
        self.by_others += count.by_others
        for (run, average), seconds, until in count.own.values():
            self.add_own(run, seconds / (run.end - run.start), average, until)
        for number, gpu in enumerate(count.gpus):
            if count.seen and not self.gpus[gpu.id].model:
                self.gpus[gpu.id] = whole_device(count.seen)._replace(id=gpu.id)
            for start, end, empty in count.empty:
                if (held := min(len(count.gpus) - empty - number, 1)) > 0:
                    self.holds[gpu.id].append(Hold(start, end, PRIMARY, held, None))

    def seconds_without_a_job(self, part: Period | None = None) -> list[tuple[LeasedGpu, float]]:
        window = part or self.window
        if window.since >= window.until:
            return []
        if not any(self.holds.values()):
            return [(gpu, window.until - window.since) for gpu in self.gpus.values()]
        whole = Hold(*window, LEASE, 1, None)
        return [
            (self.gpus[name], seconds)
            for name, holds in self.holds.items()
            for hold, seconds in seconds_charged(sorted([whole, *holds], key=lambda hold: hold.start))
            if hold is whole
        ]


def _reach_of(coverage: Coverage) -> tuple[Period | None, float]:
    return coverage.certain(), coverage.whole_since()


class LeaseUse:
    """`slots` is None where the pool's present state isn't known."""

    def __init__(
        self, leases: Sequence[Lease], period: Period, now: float, slots: Sequence[LiveSlot] | None
    ) -> None:
        self.now, self.period, self.slots = now, period, slots
        since, until = period.since, min(period.until, now)
        self._uses = {it.id: Use(it, Period(max(it.start, since), min(it.end, until))) for it in leases}
        self._counts = Counts(leases, Period(since, until))
        named = defaultdict(list)
        for use in self._uses.values():
            for gpu in use.lease.gpus if use.lease.start < use.lease.counted_from else ():
                spell = use.lease.start, use.lease.counted_from, (use, gpu)
                named[gpu_key(use.lease.machine, gpu.id)].append(spell)
        self._named = {key: Spells(spells) for key, spells in named.items()}
        self._seen: dict[tuple[str, str], Gpu] = {}
        self._reach = lru_cache(maxsize=1)(_reach_of)
        self._seats = seat_leases(leases, slots or (), now)
        for slot in slots or ():
            for live in slot.gpus if slot.claimed else ():
                for use, _ in self.on(slot.machine, live.gpu):
                    if use.lease.is_for(slot.owner, slot.group):
                        use.claims.append((slot, slot.activity(live)))
                        break

    @cached_property
    def uses(self) -> list[Use]:
        """Ask only after the last run."""
        for key, device in self._seen.items():
            for use, gpu in self._named[key].items:
                if not use.gpus[gpu.id].model:
                    use.gpus[gpu.id] = whole_device(device)._replace(id=gpu.id)
        for count in self._counts.settle():
            self._uses[count.lease.id].add_count(count)
        return list(self._uses.values())

    @cached_property
    def _by_holder(self) -> ByHolder:
        return ByHolder(use.lease for use in self._uses.values())

    def on(self, machine: str, gpu: Gpu) -> Iterator[tuple[Use, LeasedGpu]]:
        """The leases that answer for the GPU now, the latest first. Some may have ended."""
        return ((self._uses[lease.id], leased) for lease, leased in self._seats.get((machine, gpu.id), ()))

    def add(self, run: JobRun) -> None:
        for device, count, summed in held_parts(run) if self._uses else ():
            place, average = run.place_of(device), None if summed is None else summed / count
            if not place:
                for lease in self._by_holder.leases_for(run.owner, run.group, run.start, run.end):
                    if self._uses[lease.id].window.overlap(run.start, run.end):
                        on_it = not run.machine or same_machine(run.machine, lease.machine)
                        self._uses[lease.id].unplaced |= on_it
                continue
            if self._counts:
                self._counts.add(run, device, place, (run, average))
            for key in {gpu_key(*place), gpu_key(place[0], device.uuid or place[1])} & self._named.keys():
                if device.model:
                    self._seen.setdefault(key, device)
                for use, leased in self._named[key].touching(run.start, run.end):
                    if same_machine(use.lease.machine, place[0]):
                        self._add_named(use, leased, run, device, average)

    def _add_named(
        self, use: Use, leased: LeasedGpu, run: JobRun, device: Gpu, average: float | None
    ) -> None:
        since, until = use.window
        start, end = max(run.start, since), min(run.end, until, use.lease.counted_from)
        if start < end:
            held = part_of_device(device.share, device.profile)
            use.holds[leased.id].append(Hold(start, end, PRIMARY, held, None))
            part = held * (end - start) / (run.end - run.start)
            if use.lease.is_for(run.owner, run.group):
                use.add_own(run, part, average, end)
            else:
                use.by_others += run.seconds * part

    def is_known(self, use: Use, coverage: Coverage, since: float | None = None) -> bool:
        """Whether the history has all the runs of the lease's time so far, or of its part after `since`."""
        (certain, whole_since), window = self._reach(coverage), use.window
        if not certain or use.unplaced:
            return False
        return (since or window.since) >= whole_since and certain.until >= int(window.until)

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
        own, window = use.own, use.window
        reserved = (window.until - window.since) * len(lease.gpus)
        if status == "active" and self.slots is not None and own.allocated:
            return IDLE
        if own.used >= IDLE_BELOW * reserved > 0:
            return USED
        if not self.is_known(use, coverage):
            return UNKNOWN
        if not own.allocated:
            return NEVER_STARTED if window.since == lease.start else IDLE
        return UNMEASURED if own.used + own.allocated - own.measured >= IDLE_BELOW * reserved else IDLE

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
            window, known = use.window, self.is_known(use, coverage)
            reserved = max(window.until - window.since, 0) * len(use.lease.gpus)
            figures = use.own.hours()
            del figures["GPUHoursAllocated"]
            empty = sum(seconds for _, seconds in use.seconds_without_a_job()) if known else 0
            figures["GPUHoursOthers"] = to_hours(use.by_others)
            figures["GPUHoursReservedIdle"] = to_hours(empty) if known or not reserved else None
            verdict = {"Use": self.verdict(use, coverage), "GPUHoursReserved": to_hours(reserved)}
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
        ]
        return Table("Leases and their use, in GPU-hours", columns, rows, None, "There are no leases.")
