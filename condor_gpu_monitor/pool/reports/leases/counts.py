"""Leases that any GPU of a kind fills: count leases, and named ones from when they are enforced.

At each moment the holder's jobs on that machine fill such a lease first. Of the rest, it has no job on as
many GPUs as are free, and other people's jobs have the others.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.names import gpu_key, machine_key, same_machine
from condor_gpu_monitor.leases.holder import Holder, holder
from condor_gpu_monitor.leases.lease import Kind, Lease, LeasedGpu
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.reports.leases.spells import Spells
from condor_gpu_monitor.pool.reports.shares import part_of_device

# Shares such as 0.3333 are rounded, and three of them leave nothing.
_NOTHING = 1e-3


class _Stay(NamedTuple):
    start: float
    end: float
    machine: str
    keys: tuple[str, str]  # of the device's id and of its UUID
    kind: Kind
    part: float  # of the device
    user: Holder
    note: Any


class Own(NamedTuple):
    note: Any  # as given to `Counts.add`
    seconds: float  # of whole devices
    until: float


class Count:
    """One lease's GPUs of one kind, over `window`. With `named`, only the devices of those keys fill it."""

    def __init__(self, lease: Lease, gpus: list[LeasedGpu], window: Period, named: set[str] | None) -> None:
        self.lease, self.gpus, self.window, self.named = lease, gpus, window, named
        self.kind, self.fits = gpus[0].kind, gpus[0].is_like
        self.seen: Gpu | None = None  # a device of its kind, from a run
        self.machine = lease.machine  # as that run's ad names it
        self.empty: list[tuple[float, float, float]] = []  # each start and end, and the GPUs with no job
        self.by_others = 0.0  # seconds
        self.own: dict[int, Own] = {}
        self.may_be_crowded = False  # beside other people's jobs, on a machine of unknown size

    def note_empty(self, start: float, end: float, gpus: float) -> None:
        gpus = round(gpus, 6) if gpus > _NOTHING else 0
        if self.empty and self.empty[-1][1:] == (start, gpus):
            start = self.empty.pop()[0]
        self.empty.append((start, end, gpus))


class Counts:
    def __init__(self, leases: Iterable[Lease], period: Period) -> None:
        on_host = defaultdict(list)
        for lease in leases:
            on_host[machine_key(lease.machine)].append(lease)
        # A lease that names its GPUs still takes them from those that are free for the counts beside it.
        self._counts = {
            host: Spells((*it.window, it) for lease in theirs for it in _counts_of(lease, period))
            for host, theirs in on_host.items()
            if any(period.overlap(lease.counted_from, lease.end) for lease in theirs)
        }
        self._stays: defaultdict[str, list[_Stay]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, run: JobRun, gpu: Gpu, place: tuple[str, str], note: Any = None) -> None:
        """One of the run's devices."""
        (host, key), kind = gpu_key(*place), (gpu.model, gpu.profile)
        counts = self._counts[host].touching(run.start, run.end) if host in self._counts else []
        if counts and run.start < run.end:
            keys, user = (key, gpu_key(place[0], gpu.uuid or place[1])[1]), holder(run.owner, run.group)
            part = part_of_device(gpu.share, gpu.profile)
            self._stays[host].append(_Stay(run.start, run.end, place[0], keys, kind, part, user, note))
            for count in counts:
                is_first = gpu.model and not count.seen and same_machine(count.machine, place[0])
                if is_first and count.fits(kind):
                    count.seen, count.machine = gpu, place[0]

    def settle(self) -> Iterator[Count]:
        """Call it once, after the last run."""
        for host, spells in self._counts.items():
            _sweep(spells.items, self._stays.pop(host, []))
            yield from (count for count in spells.items if count.named is None)


def _counts_of(lease: Lease, period: Period) -> Iterator[Count]:
    by_kind = defaultdict(list)
    for gpu in lease.gpus:
        by_kind[gpu.kind].append(gpu)
    cut = lease.counted_from
    for start, end, is_named in (lease.start, cut, True), (cut, lease.end, False):
        window = Period(max(start, period.since), min(end, period.until))
        for gpus in by_kind.values() if window.since < window.until else ():
            keys = {gpu_key(lease.machine, gpu.id)[1] for gpu in gpus} if is_named else None
            yield Count(lease, gpus, window, keys)


def _sweep(counts: list[Count], stays: list[_Stay]) -> None:
    """Numbers below 0 are counts', and the others stays'. Each comes twice: at its start, and at its end."""
    events = [(time, ~n) for n, count in enumerate(counts) for time in count.window]
    events += [(time, n) for n, stay in enumerate(stays) for time in stay[:2]]
    holding: dict[int, Count] = {}
    running: dict[int, _Stay] = {}
    last = 0.0
    for time, number in sorted(events):
        if time > last and holding:
            _divide(list(holding.values()), running, last, time)
        last = time
        if number < 0 and not holding.pop(number, None):
            holding[number] = counts[~number]
        elif number >= 0 and not running.pop(number, None):
            running[number] = stays[number]


def _divide(counts: list[Count], running: dict[int, _Stay], start: float, end: float) -> None:
    """In the order in which a node fills them."""
    if len(counts) > 1:
        counts.sort(key=lambda it: (it.named is None, it.lease.holder.precedence, it.lease.id))
    left = {number: stay.part for number, stay in running.items()}
    kept: defaultdict[Kind, float] = defaultdict(float)
    for count in counts:
        due, lease, busy = float(len(count.gpus)), count.lease, defaultdict[str, float](float)
        for number, stay in running.items():
            fits = count.fits(stay.kind) if count.named is None else count.named & {*stay.keys}
            if not (fits and (stay.machine == lease.machine or same_machine(stay.machine, lease.machine))):
                continue
            busy[stay.keys[0]] += stay.part
            if (taken := min(left[number], due)) and lease.holder.includes(stay.user):
                left[number] -= taken
                due -= taken
                before = count.own[number].seconds if number in count.own else 0.0
                count.own[number] = Own(stay.note, before + taken * (end - start), end)
        free = -sum(min(part, 1) for part in busy.values())
        if count.named is None:
            free += count.gpus[0].among or math.inf
            free -= sum(gpus for kind, gpus in kept.items() if count.fits(kind))
        else:
            free += len(count.gpus)
        empty = max(min(due, free), 0)
        count.may_be_crowded |= free == math.inf and empty > 0 and sum(busy.values()) > len(count.gpus) - due
        kept[count.kind] += empty
        count.note_empty(start, end, empty)
        count.by_others += (due - empty) * (end - start)
