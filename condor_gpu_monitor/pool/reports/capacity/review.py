"""Installed GPU-hours beside those that jobs held and used, with peaks, waits and a verdict."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.inputs.times import month_start, show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, duration_column, hours, percent
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.reports.accounts import Accounts
from condor_gpu_monitor.pool.reports.capacity.figures import Figures
from condor_gpu_monitor.pool.reports.capacity.fit import Room, room_below, seconds_fitting
from condor_gpu_monitor.pool.reports.capacity.inventory import Inventory
from condor_gpu_monitor.pool.reports.capacity.peak import changes_of
from condor_gpu_monitor.pool.reports.capacity.placing import Placing
from condor_gpu_monitor.pool.reports.capacity.verdict import conclude
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.occupancy import LEASE
from condor_gpu_monitor.pool.reports.shares import part_of_device
from condor_gpu_monitor.pool.reports.spans import Spans
from condor_gpu_monitor.pool.reports.stays import STAY, Stay, Stays

_OF_AN_INVENTORY = {"model", "machine", "day", "month"}
_PEAKS = "PeakGPUs", "GPUsInstalled"
FIGURES = [
    Column("GPUHoursInstalled", "INSTALLED", hours),
    Column("GPUHoursAllocated", "ALLOCATED", hours),
    Column("GPUHoursUsed", "USED", hours),
    Column("GPUHoursIdle", "IDLE", hours),
    Column("GPUHoursUnmeasured", "UNMEASURED", hours),
    Column("GPUHoursReservedIdle", "RESERVED-IDLE", hours),
    Column("GPUHoursUnlisted", None, hours),
    Column("Occupancy", "HELD", percent),
    Column("Utilization", "USE", percent),
    Column("GPUsInstalled", "GPUS", "{:,g}".format),
    Column("PeakGPUs", "PEAK", "{:,g}".format),
    Column("Jobs", "JOBS", "{:,}".format),
    duration_column("WaitMedian", "WAIT-MEDIAN"),
    duration_column("WaitP95", "WAIT-P95"),
    Column("GPUHoursFitSlice", "FIT-SLICE", hours),
    Column("GPUHoursFitSmaller", "FIT-SMALLER", hours),
    Column("SmallerModel"),
    Column("Verdict", "VERDICT"),
    Column("Conclusion"),
]
COMPARED = [it for it in FIGURES[:14] if it.title]
RowKey = tuple[Any, ...]


def period_before(period: Period) -> Period:
    """As many whole months, if it is whole months; otherwise as many seconds."""
    if all(month_start(moment) == moment for moment in period):
        since, until = map(datetime.fromtimestamp, period)
        months = 12 * (until.year - since.year) + until.month - since.month
        return Period(month_start(period.since, -months), period.since)
    return Period(max(2 * period.since - period.until, 0), period.since)


def _named(gpu: Gpu, known: Mapping[str, Gpu]) -> Gpu:
    """A running job's ad, or one from a node with the stock monitor, may give only its GPU's id."""
    found = known.get(gpu.id or "")
    return gpu._replace(model=found.model, profile=found.profile, share=found.share) if found else gpu


class CapacityReview:
    """Add every run of `period`, and of the period `before` if there is one. Then call `table` once."""

    def __init__(
        self,
        grouping: Grouping,
        period: Period,
        inventory: Inventory | None,
        leases: Sequence[Lease],
        before: Period | None = None,
    ) -> None:
        self.grouping, self.period, self.inventory, self.before = grouping, period, inventory, before
        self._placing = Placing(inventory.rows if inventory else ())
        self._spans = Spans(grouping.unit, [period.since] if before else [])
        both = period._replace(since=(before or period).since)
        site_of = self._placing.site_of if inventory else None
        self._accounts = Accounts(grouping, both, self._spans, leases, site_of)
        self._has_installed = bool(inventory) and set(grouping.names) <= _OF_AN_INVENTORY
        # By whether it is of the period before, and by key.
        self._figures: defaultdict[tuple[bool, RowKey], Figures] = defaultdict(Figures)
        self._first, self._last = math.inf, -math.inf
        self._is_selection = False
        self._memories: dict[str, float] = {}
        self._target = lru_cache(maxsize=None)(self._find_target)

    def add(self, run: JobRun) -> None:
        if not run.devices[0].model and self.inventory and self.inventory.devices:
            run = run._replace(devices=tuple(_named(gpu, self.inventory.devices) for gpu in run.devices))
        self._accounts.add(run)
        if run.start and run.end > self._last:
            self._last = run.end
        if 0 < run.start < self._first:
            self._first = run.start

    def table(self, coverage: Coverage) -> Table:
        """It adds its warnings to `coverage`, and leaves in `period` the time that it covers."""
        has_reserved = self._accounts.add_leases(coverage)
        self._close_period(coverage)
        self._sum_accounts()
        self._sum_installed()
        is_whole = not (coverage.gaps or self._is_selection) and coverage.certain() is not None
        keys = list(dict.fromkeys(key for _, key in self._figures))
        rows = [{**self.grouping.cells(key), **self._row([key], has_reserved)} for key in keys]
        for row in rows:
            row.update(conclude(row, is_whole))
        self.grouping.sort(rows, lambda row: row["GPUHoursAllocated"])
        coverage.notes += [*self._warnings(rows), *self.grouping.warnings(rows)]

        def summed(keys: Iterable[RowKey]) -> Row:
            return {k: it for k, it in self._row(keys, has_reserved).items() if not k.startswith(_PEAKS)}

        earlier = [it._replace(field=f"{it.field}Before") for it in COMPARED] if self.before else []
        return Table(
            f"Capacity by {self.grouping.title}",
            self.grouping.columns([*FIGURES, *earlier]),
            rows,
            {**self.grouping.label("TOTAL"), **summed(keys)},
            "No job held a GPU, and none is known to be installed.",
            [{**label, **summed(members)} for label, members in self.grouping.families(keys)],
        )

    def _close_period(self, coverage: Coverage) -> None:
        """An open end is that of the history."""
        since, until = self.period
        complete = coverage.complete() or Period(math.inf, -math.inf)
        since = since if math.isfinite(since) else min(self._first, complete.since)
        until = until if math.isfinite(until) else max(self._last, complete.until)
        self.period = Period(since, until)
        self._has_installed &= since < until

    def _sum_accounts(self) -> None:
        accounts, target = self._accounts, self._target
        self._placing.learn(accounts.accounts)
        for it in accounts.accounts:
            self._is_selection |= it.of_run is None
            if (
                it.memory_total
                and it.share == 1
                and not it.profile
                and (name := self._placing.place(it).model)
            ):
                self._memories[name] = min(it.memory_total, self._memories.get(name, math.inf))
        for plain, sets in accounts.settle(divide=False):
            lone = numpy.array([stays[0] for stays in sets if len(stays) == 1], STAY)
            self._add_stays(numpy.concatenate((plain, lone)), are_alone=True)
            shared = [stays for stays in sets if len(stays) > 1]
            self._add_stays(numpy.array(list(chain(*shared)), STAY), are_alone=False)
            for stays in shared:
                self._add_sharers(stays)
        for number, (account, sums) in enumerate(zip(accounts.accounts, accounts.sums)):
            has_time = sums.used or sums.idle or sums.unmeasured or sums.reserved or sums.suspended
            if has_time and (found := target(number)):
                found[0].add_sums(sums, found[1], self._placing.place(account).listed)

    def _add_stays(self, stays: Stays, are_alone: bool) -> None:
        """Those that aren't alone on their device count for the peak through `_add_sharers`."""
        stays = stays.compress(stays["rank"] != LEASE)
        if not len(stays):
            return
        stays = stays.take(stays["account"].argsort())
        numbers, firsts, counts = numpy.unique(stays["account"], return_index=True, return_counts=True)
        targets = list(map(self._target, numbers.tolist()))
        weights = numpy.repeat([it[1] if it else 0 for it in targets], counts)
        fits = seconds_fitting(stays, [it[2] if it else None for it in targets], counts) * weights
        sums = numpy.add.reduceat(fits, firsts, 1).T.tolist()
        changes, waits = changes_of(stays["start"], stays["end"], stays["gpus"] * weights), stays["wait"]
        for target, first, end, fitting in zip(targets, firsts.tolist(), (firsts + counts).tolist(), sums):
            if target:
                target[0].add_stays(waits[first:end], *fitting)
                if are_alone:
                    target[0].peak.add_changes(changes[first:end])

    def _add_sharers(self, stays: list[Stay]) -> None:
        sharers, wholes = defaultdict(list), {}
        for stay in stays:
            if stay[3] != LEASE and (found := self._target(stay[4])):
                figures, weight, _ = found
                account = self._accounts.accounts[stay[4]]
                sharers[figures].append((stay[1], stay[2], weight))
                wholes[figures] = weight / part_of_device(account.share, account.profile)
        for figures, held in sharers.items():
            figures.peak.add_sharers(held, wholes[figures])

    def _find_target(self, number: int) -> tuple[Figures, float, Room | None] | None:
        """Where an account's time goes, its weight there, and what would have been enough for it."""
        account = self._accounts.accounts[number]
        if account.of_run is None:
            return None
        model, weight, _ = self._placing.place(account)
        key = self.grouping.key(account.of_run, account.span, model, account.gpu)
        figures = self._figures[self._is_before(account.span), key]
        if account.share < 1 or account.profile:
            return figures, weight, None
        room = room_below(model, self._memories)
        figures.rooms.add(room)
        return figures, weight, room

    def _is_before(self, span: float | None) -> bool:
        return bool(self.before) and span is not None and span < self.period.since

    def _sum_installed(self) -> None:
        since, until = (self.before or self.period).since, self.period.until
        alike: defaultdict[tuple[RowKey, str | None, Period], float] = defaultdict(float)
        for row in self.inventory.rows if self.inventory and self._has_installed else ():
            machine, model = self._placing.names_of(row)
            alike[self.grouping.of_machine(machine), model, row.during] += row.gpus
        for (of_machine, model, during), gpus in alike.items():
            start, end = max(since, during.since, 1), min(until, during.until)
            for span, begins, ends in self._spans.split(start, end) if start < end and gpus else ():
                figures = self._figures[self._is_before(span), self.grouping.key(of_machine, span, model)]
                figures.installed += gpus * (ends - begins)
                figures.most_installed.add(begins, ends, gpus)

    def _row(self, keys: Iterable[RowKey], has_reserved: bool) -> Row:
        row: Row = {}
        for is_before in (False, True) if self.before else (False,):
            parts = [self._figures.get((is_before, key)) or Figures() for key in keys]
            figures = parts[0] if len(parts) == 1 else Figures()
            for part in parts if len(parts) > 1 else ():
                figures.absorb(part)
            cells = figures.row(self._has_installed, has_reserved)
            row.update({f"{it.field}Before": cells[it.field] for it in COMPARED} if is_before else cells)
        return row

    def _warnings(self, rows: list[Row]) -> list[str]:
        if not self.inventory:
            return ["the installed hours are not known: give --inventory FILE, or a pool"]
        found = list(self.inventory.warnings)
        if unlisted := sum(row["GPUHoursUnlisted"] or 0 for row in rows):
            some = ", ".join(sorted(self._placing.unlisted)[:3])
            found.append(
                f"{hours(unlisted)} GPU-hours were on machines or models that are not in "
                f"{self.inventory.source}{f', such as {some}' if some else ''}. They count as allocated, and "
                "not as a part of the installed hours"
            )
        if any((row["Occupancy"] or 0) > 1.01 for row in rows):
            found.append(
                "some rows have more hours allocated than installed: jobs shared GPUs, or some are unlisted"
            )
        return found

    def statement(self) -> str:
        """Where the installed hours are from, if there are any."""
        if not (self.inventory and self._has_installed):
            return ""
        since, until = map(show_time, self.period)
        return f"Installed hours are from {self.inventory.source}, counted from {since} to {until}."
