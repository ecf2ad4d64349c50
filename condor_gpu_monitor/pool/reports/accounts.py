"""The time for which jobs and leases held each device, summed into accounts, for bills and capacity."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, gpu_key, same_machine
from condor_gpu_monitor.pool.allocation.shares import gpu_name
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.figures import NO_RECORD
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.leases.counts import Counts
from condor_gpu_monitor.pool.reports.leases.spells import ByHolder
from condor_gpu_monitor.pool.reports.occupancy import BACKFILL, LEASE, PRIMARY, Hold, seconds_charged
from condor_gpu_monitor.pool.reports.shares import held_parts, part_of_device, whole_device
from condor_gpu_monitor.pool.reports.spans import Spans
from condor_gpu_monitor.pool.reports.spool import Spool
from condor_gpu_monitor.pool.reports.stays import Stay, Stays, are_alone, in_order, overlapping, pack_stay

_SHORTEST = 1e-3  # seconds


class Account(NamedTuple):
    of_run: tuple[Any, ...] | None  # as `Grouping.of_run` gives; None for runs that aren't selected
    span: float | None
    model: str | None
    profile: str | None
    share: float
    memory_total: float | None  # MiB
    gpu: str | None  # only where the grouping has that key
    site: Hashable  # what `site_of` says of the machine
    lease: int | None


class Sums:
    """An account's seconds, each of one device or share, and its joules."""

    __slots__ = "idle", "joules", "no_energy", "overlapped", "reserved", "suspended", "unmeasured", "used"

    def __init__(self) -> None:
        self.used = self.idle = self.unmeasured = self.reserved = self.joules = 0.0
        self.suspended = self.overlapped = self.no_energy = 0.0


class Accounts:
    """Add every run, selected or not, since each affects what the others on its GPU are left."""

    def __init__(
        self,
        grouping: Grouping,
        period: Period,
        spans: Spans,
        leases: Sequence[Lease],
        site_of: Callable[[str | None], Hashable] | None = None,
    ) -> None:
        self._grouping, self._spans, self._site_of = grouping, spans, site_of
        self._since, self._until = period
        self._by_gpu = "gpu" in grouping.names
        self.accounts: list[Account] = []
        self.sums: list[Sums] = []
        self.assumed = 0.0  # GPU-seconds of runs whose kind of GPU is that of their job's next run
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._unnamed: set[int] = set()
        self._spool, self._placeless = Spool(), 0
        self._leases = [lease for lease in leases if period.overlap(lease.start, lease.end)]
        self._leased_on: dict[tuple[str, str], list[Lease]] = defaultdict(list)
        for lease in self._leases:
            for gpu in lease.gpus if lease.start < lease.counted_from else ():
                self._leased_on[gpu_key(lease.machine, gpu.id)].append(lease)
        self._leased_devices: dict[tuple[int, tuple[str, str]], tuple[int, tuple[str, str]]] = {}
        self._credit: defaultdict[int, float] = defaultdict(float)  # by lease
        self._device = lru_cache(maxsize=1 << 15)(self._find_device)
        self._by_holder = ByHolder(self._leases)
        self._counts = Counts(self._leases, period) or None

    def add(self, run: JobRun) -> None:
        """This is the reports' inner loop, so it makes few calls."""
        start, end = run.start, run.end
        length, wait = end - start, run.wait
        if start < self._since:
            start, wait = self._since, None
        if end > self._until:
            end = self._until
        if end - start < _SHORTEST:
            return
        of_run = self._grouping.of_run(run) if run.selected else None
        site = self._site_of(run.machine) if self._site_of else None
        pieces = self._spans.split(start, end)
        seconds, measured, suspended, devices = run.seconds, run.measured, run.suspended, run.devices
        # A suspended job may have made way for another, which then pays.
        rank = BACKFILL if run.backfill or suspended else PRIMARY
        no_energy = seconds - suspended if run.energy is None else run.after_update
        parts: Sequence[tuple[Gpu, float, float | None]]
        if run.gpus == 1 == len(devices):
            parts, shares = ((devices[0], 1, run.average),), devices[0].share
        else:
            parts = list(held_parts(run))
            shares = sum([gpu.share * count for gpu, count, _ in parts])
        joules = run.energy or 0.0
        for gpu, count, average in parts:
            place = run.place_of(gpu)
            if place and start and count == 1:
                device = self._device(place, gpu.uuid)
                if self._counts:
                    self._counts.add(run, gpu, place)
            else:
                device = self._placeless = self._placeless - 1
            name = gpu_name(place) if self._by_gpu else None
            used = timed = 0.0
            if average is not None:
                used, timed = average * measured, count * measured
            for span, begins, ends in pieces:
                account = of_run, span, gpu.model, gpu.profile, gpu.share, gpu.memory_total, name, site, None
                number, part = self._numbers.get(account), (ends - begins) / length
                if number is None:
                    number = self._open(account)
                stay = pack_stay(
                    device,
                    begins,
                    ends,
                    rank,
                    number,
                    count * seconds / length,
                    used * part,
                    (timed - used) * part,
                    (count * (seconds - suspended) - timed) * part,
                    joules * part * (gpu.share * count / shares),
                    -1.0 if gpu.memory is None else gpu.memory,
                    -1.0 if wait is None else wait,
                )
                self._spool.add(device, stay)
                wait = None
                if suspended or no_energy:
                    self.sums[number].suspended += count * suspended * part
                    self.sums[number].no_energy += count * no_energy * part
        if not (run.machine and devices[0].id):
            self._note_unplaced(run, Period(start, end))

    def _open(self, account: tuple[Any, ...]) -> int:
        number = self._numbers.setdefault(account, len(self.accounts))
        if number == len(self.accounts):
            self.accounts.append(Account(*account))
            self.sums.append(Sums())
            self._unnamed.update([] if self.accounts[-1].model else [number])
        return number

    def _find_device(self, place: tuple[str, str], uuid: str | None) -> int:
        machine, name = place
        identity = f"{machine.lower()} {gpu_key(machine, name)[1]}".encode(errors="backslashreplace")
        device = int.from_bytes(hashlib.blake2b(identity, digest_size=7).digest(), "big")
        for key in {gpu_key(machine, name), gpu_key(machine, uuid or name)} if self._leases else ():
            for lease in self._leased_on.get(key, ()):
                if same_machine(lease.machine, machine):
                    self._leased_devices.setdefault((lease.id, key), (device, place))
        return device

    def _note_unplaced(self, run: JobRun, within: Period) -> None:
        density = run.gpus * run.seconds / (run.end - run.start)
        if run.reason == NO_RECORD and run.selected:
            self.assumed += density * (within.until - within.since)
        # The run is already counted, and may have been on its owner's lease.
        for lease in self._by_holder.leases_for(run.owner, run.group, *within):
            if not run.machine or same_machine(lease.machine, run.machine):
                self._credit[lease.id] += density * within.overlap(lease.start, lease.end)

    def add_leases(self, coverage: Coverage) -> bool:
        """Call it after the last run. False if there are leases, and runs on their GPUs may be missing."""
        whole_since = coverage.whole_since()
        starts = [lease.start for lease in self._leases if lease.start >= whole_since]
        coverage.first_run = min([coverage.first_run, *starts])
        certain = coverage.certain()
        if not certain:
            return not self._leases
        for lease in self._leases:
            start, end = max(lease.start, certain.since), min(lease.counted_from, certain.until)
            for gpu in lease.gpus if start < end else ():
                # Leases never overlap, so one on a GPU that had no job is alone.
                self._placeless -= 1
                alone = self._placeless, (lease.machine, gpu.id)
                device, place = self._leased_devices.get((lease.id, gpu_key(*alone[1])), alone)
                self._add_lease(lease, gpu, device, place, Period(start, end), 1)
        for count in self._counts.settle() if self._counts else ():
            lease, gpu = count.lease, count.gpus[0]
            gpu = whole_device(count.seen) if count.seen and (not gpu.model or not gpu.among) else gpu
            place = count.machine, "any"
            if count.may_be_crowded:
                coverage.notes.append(
                    f"lease {lease.id} is charged as if other people's jobs left its GPUs free, since "
                    f"{lease.machine} was not in the collector when it was entered or at a `lease apply`"
                )
            for start, end, gpus in count.empty:
                if gpus and certain.overlap(start, end):
                    self._placeless -= 1
                    within = Period(max(start, certain.since), min(end, certain.until))
                    self._add_lease(lease, gpu, self._placeless, place, within, gpus)
        return True

    def _add_lease(
        self, lease: Lease, gpu: LeasedGpu, device: int, place: tuple[str, str], within: Period, gpus: float
    ) -> None:
        site = self._site_of(lease.machine) if self._site_of else None
        kind = gpu.model, gpu.profile, gpu.share, None, gpu_name(place) if self._by_gpu else None
        of_run = self._grouping.of_lease(lease._replace(machine=place[0]))
        for span, begins, ends in self._spans.split(*within):
            number = self._open((of_run, span, *kind, site, lease.id))
            self._spool.add(device, pack_stay(device, begins, ends, LEASE, number, gpus, 0, 0, 0, 0, -1, -1))

    def settle(self, divide: bool) -> Iterator[tuple[Stays, list[list[Stay]]]]:
        """Fills `sums`, and meanwhile yields the stays: lone ones of runs, and the rest in overlapping sets.

        With `divide`, jobs that claim more of a device than there is get only their part of it.
        """
        is_unnamed = np.array([not account.model for account in self.accounts], bool)
        totals = {name: np.zeros(len(self.accounts)) for name in ("used", "idle", "unmeasured", "joules")}
        for stays in map(in_order, self._spool.buckets()):
            # Most stays need only be summed, which is done for many at once.
            devices, unnamed = stays["device"], is_unnamed[stays["account"]]
            gets_a_name = np.isin(devices, np.intersect1d(devices[unnamed], devices[~unnamed]))
            is_plain = are_alone(stays) & (stays["rank"] != LEASE) & ~gets_a_name
            plain = stays.compress(is_plain)
            for name, total in totals.items():
                np.add.at(total, plain["account"], plain[name])
            yield plain, list(self._settle_each(stays[~is_plain].tolist(), divide))
        for name, total in totals.items():
            for sums, amount in zip(self.sums, total.tolist()):
                setattr(sums, name, getattr(sums, name) + amount)
        for account, sums in zip(self.accounts, self.sums):
            if account.lease is not None:
                credit = min(self._credit[account.lease], sums.reserved)
                self._credit[account.lease] -= credit
                sums.reserved -= credit

    def _settle_each(self, stays: list[Stay], divide: bool) -> Iterator[list[Stay]]:
        for _, group in groupby(stays, itemgetter(0)):
            of_device = list(group)
            if self._unnamed and len(of_device) > 1:
                self._name_the_unnamed(of_device)
            for together in overlapping(of_device):
                if len(together) == 1:
                    self._book(together[0], None)
                else:
                    for hold, seconds in seconds_charged(map(self._hold, together)):
                        self._book(hold.payer, seconds if divide or hold.rank == LEASE else None)
                yield together

    def _hold(self, stay: Stay) -> Hold:
        account = self.accounts[stay[4]]
        part = 1 if stay[3] == LEASE else part_of_device(account.share, account.profile)
        return Hold(stay[1], stay[2], stay[3], part, stay)

    def _book(self, stay: Stay, granted: float | None) -> None:
        _, start, end, rank, number, gpus, used, idle, unmeasured, joules, _, _ = stay
        sums, part = self.sums[number], 1.0
        if rank == LEASE:
            sums.reserved += gpus * (end - start) if granted is None else granted
            return
        if granted is not None and granted < (claimed := used + idle + unmeasured):
            sums.overlapped += claimed - granted
            part = granted / claimed
        sums.used += used * part
        sums.idle += idle * part
        sums.unmeasured += unmeasured * part
        sums.joules += joules * part

    def _name_the_unnamed(self, stays: list[Stay]) -> None:
        """Another run on the same device may say what it is."""
        known = next((it for it in stays if it[4] not in self._unnamed and it[3] != LEASE), None)
        if not known:
            return
        seen, named = self.accounts[known[4]], {}
        for number in self._unnamed.intersection(stay[4] for stay in stays):
            account = self.accounts[number]
            whole = 1 if account.lease is None else part_of_device(seen.share, seen.profile)
            kind = {"model": seen.model, "profile": seen.profile, "share": seen.share / whole}
            named[number] = self._open(account._replace(**kind))  # type: ignore[arg-type]
        for index, stay in enumerate(stays if named else ()):
            if stay[4] in named:
                stays[index] = (*stay[:4], named[stay[4]], *stay[5:])
