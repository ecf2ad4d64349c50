"""The sums behind the capacity report's rows, for one period."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from functools import cache
from typing import Any, NamedTuple

from condor_gpu_monitor.common.inputs.times import month_start
from condor_gpu_monitor.common.tables.columns import Row, to_hours
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.run import part_of_device
from condor_gpu_monitor.pool.reports.capacity.inventory import GpuInventory, Installed
from condor_gpu_monitor.pool.reports.capacity.matching import (
    InventoryMatcher,
    Match,
    SeenGpu,
    Spellings,
    counts_over_time,
    with_gpu_names,
)
from condor_gpu_monitor.pool.reports.capacity.samples import QueuedDemand, demands, sampled_inventory
from condor_gpu_monitor.pool.reports.grouping import Grouping, RowKey
from condor_gpu_monitor.pool.reports.hours.table import HoursTable

HEADROOM = 1.1  # on a run's peak memory
_HAS_SLICES = re.compile(r"\b(A30|[AH][128]00|H20|G?[BH][23]00|RTX PRO [56]000|MI3\d\d[AX])\b", re.IGNORECASE)
_KEYS_OF_A_GPU = {"model", "machine", "gpu", "day", "month"}
_SUMS = "used", "idle", "unmeasured", "reserved", "unlisted", "flocked", "sized", "in_slice", "in_smaller"
# The sums that some causes of `report hours` go to.
_SUM_OF_CAUSE = {
    **dict.fromkeys(("unrecorded", "flocked-in"), "unrecorded"),
    **dict.fromkeys(("claimed", "blocked"), "claimed"),
    **dict.fromkeys(("quarantine", "offline", "draining", "closed", "down"), "out_of_service"),
    "stranded": "stranded",
}


class _Kind(NamedTuple):
    """One kind of GPU on one machine, with what the period's rows say of it. `id` is as in capacity.sql."""

    id: int
    gpu: SeenGpu
    share: float
    part: float
    memory: float | None
    has_runs: bool
    all_selected: bool
    first: float | None
    last: float

    @property
    def is_whole(self) -> bool:
        return self.share == 1 and not self.gpu.profile


@dataclass
class CapacitySums:
    """One row's sums. `seconds` are of whole GPUs: `installed`, and those of `_SUMS` and `_SUM_OF_CAUSE`."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    models: Iterable[str | None] = ()  # of the whole GPUs that were held
    peak: float = 0.0
    most_installed: float = 0.0
    span: Period = field(default_factory=Period)  # its day or month, or the whole period
    demands: set[QueuedDemand] = field(default_factory=set)  # those that its GPUs may have suited


class PeriodFigures:
    """Reads an allocation table into `by_key`, and keeps no hold on it.

    If the table comes with an archive's samples, `inventory` stands only for the time before those.
    """

    def __init__(
        self,
        source: AllocationTable | HoursTable,
        grouping: Grouping,
        inventory: GpuInventory | None,
        spellings: Spellings,
    ) -> None:
        table = source.table if isinstance(source, HoursTable) else source
        sampled = source if isinstance(source, HoursTable) and source.is_sampled else None
        inventory = sampled_inventory(sampled, inventory) if sampled else inventory
        self.grouping, self.inventory, self.coverage = grouping, inventory, table.coverage
        self.has_reserved, kinds = table.has_reserved, list(_kinds(table, inventory))
        self.period = sampled.period if sampled else _closed_period(self.coverage, kinds)
        has_all = not self.coverage.gaps and self.coverage.certain() is not None
        self.is_whole = has_all and all(it.all_selected for it in kinds)  # Every job was read and selected.
        self.by_key: defaultdict[RowKey, CapacitySums] = defaultdict(CapacitySums)
        self.unlisted: set[str] = set()  # the machines and models that the inventory lacks at some time
        self._memories: dict[str | None, float] = {}  # MiB, by model
        # The waits' number, median and 95th percentile, by the keys of a row or a total that has held hours.
        self._waits: dict[frozenset[RowKey], Sequence[Any]] = {frozenset(): (0, None, None)}
        seen = [it.gpu for it in kinds if it.has_runs]
        matcher = InventoryMatcher(inventory.rows if inventory else (), seen, spellings)
        self._create_kinds(table, kinds, matcher)
        self.has_installed = (
            bool(inventory)
            and set(grouping.names) <= _KEYS_OF_A_GPU
            and self.period.since < self.period.until
        )
        self._add_held(table)
        self._add_total_waits(table)
        if inventory and self.has_installed:
            self._add_installed(table, [(*matcher.names(row), row) for row in inventory.rows])
        self.has_causes = bool(sampled and sampled.selects_all and self.has_installed)
        self.has_demand = self.has_causes and not {"machine", "gpu"} & set(grouping.names)
        self.unmatched: list[QueuedDemand] = []  # of the waiting jobs that no installed GPU suits
        if sampled and self.has_causes:
            self._add_causes(sampled, matcher)
        if sampled and self.has_demand:
            self._add_demand(sampled, matcher)

    def _create_kinds(
        self, table: AllocationTable, kinds: Sequence[_Kind], matcher: InventoryMatcher
    ) -> None:
        """Creates the table `kinds`, which has each one's match in the inventory."""
        matches = {gpu: matcher.match(gpu) for gpu in {it.gpu for it in kinds}}
        for it in kinds:
            gpu, match = it.gpu, matches[it.gpu]
            if it.memory and match.model and it.is_whole:
                self._memories[match.model] = min(it.memory, self._memories.get(match.model, math.inf))
            if (
                it.first
                and sum(at.overlap(it.first, it.last) for at in match.listed) < it.last - it.first - 1
            ):
                self.unlisted.add(gpu.model if gpu.model and matcher.lacks_model(gpu) else gpu.machine or "")
        table.database.create_table(
            "kinds",
            "kind UBIGINT, machine TEXT, model TEXT, weight DOUBLE, slice_memory DOUBLE, "
            "smaller_memory DOUBLE, periods JSON",
            (self._kind_row(it, matches[it.gpu]) for it in kinds),
        )

    def _kind_row(self, kind: _Kind, match: Match) -> Sequence[Any]:
        limits = self._memory_limits(match.model)[:2] if kind.is_whole else (None, None)
        periods = [{"since": max(it.since, 0), "until": it.finite().until} for it in match.listed]
        is_always = list(match.listed) == [Period()]
        weight = kind.part if match.is_slice else kind.share
        return str(kind.id), match.machine, match.model, weight, *limits, None if is_always else periods

    def _memory_limits(self, model: str | None) -> tuple[float, float, str | None]:
        """The most MiB that fit half of the model, and the model with the next less memory, and its name.

        A limit is -1 where there is no such slice or model.
        """
        if not model or model not in self._memories:
            return -1, -1, None
        own = self._memories[model]
        # Boards that are sold as the same size differ by a few percent.
        less = [(memory, name) for name, memory in self._memories.items() if memory < 0.8 * own]
        memory, smaller = max(less, default=(-HEADROOM, None))
        return own / 2 / HEADROOM if _HAS_SLICES.search(model) else -1, memory / HEADROOM, smaller

    def _add_held(self, table: AllocationTable) -> None:
        cells = ", ".join(f"key_{number} := {key}" for number, key in enumerate(self.grouping.sql(table)))
        table.database.execute_file(__package__, "capacity.sql")
        for _, *sums, jobs, median, slow, models, values, peak in table.database.stream(
            f"""WITH keyed AS NOT MATERIALIZED (
                SELECT *, struct_pack({cells}) AS cells, hash(cells) AS key FROM matched)
            FROM capacity_sums('keyed') LEFT JOIN capacity_peaks('keyed') USING (key)"""
        ):
            key = self.grouping.decoded(list(values.values()))
            self.by_key[key] = CapacitySums(defaultdict(float, zip(_SUMS, sums)), models or (), peak or 0.0)
            self._waits[frozenset([key])] = jobs, median, slow

    def _add_total_waits(self, table: AllocationTable) -> None:
        """Adds the waits of all rows together, and of each group's, since percentiles don't add up."""
        groups = self.grouping.by_group(self.by_key)
        totals = list({frozenset(self.by_key), *map(frozenset, groups.values())} - self._waits.keys())
        if not totals:
            return
        place = self.grouping.names.index("group") if groups else 0
        members = {(n, key[place] if groups else None) for n, keys in enumerate(totals) for key in keys}
        table.database.create_table("totals", "total INT, member TEXT", members)
        for number, *waits in table.database.stream(
            f"""SELECT total, count(wait), median(wait), quantile_disc(wait, 0.95) FROM allocations
            JOIN totals ON member IS NOT DISTINCT FROM {self.grouping.sql(table)[place] if groups else "NULL"}
            WHERE selected GROUP BY total"""
        ):
            self._waits[totals[number]] = waits

    def _add_installed(self, table: AllocationTable, rows: list[tuple[Any, Any, Installed]]) -> None:
        """Adds the installed hours of the rows, each of which comes with its machine's and model's names."""
        names, parts = self.grouping.names, defaultdict(list)
        if "gpu" in names:
            rows = with_gpu_names(table, rows)
        for machine, model, row in rows:
            values = {"machine": machine, "model": model, "gpu": row.gpu}
            parts[tuple(map(values.get, names))].append((row.during, row.gpus))
        spans = list(_local_spans(self.period, names))
        for key, counts in parts.items():
            for during, gpus in counts_over_time(counts):
                for span, dates in spans:
                    if seconds := during.overlap(*span):
                        figures = self.by_key[tuple(dates.get(name, it) for name, it in zip(names, key))]
                        figures.seconds["installed"] += gpus * seconds
                        figures.most_installed = max(figures.most_installed, gpus)
                        figures.span = span

    def _add_causes(self, found: HoursTable, matcher: InventoryMatcher) -> None:
        """Adds the hours in which no run on record had a GPU, and yet it was of no use to other jobs."""
        names = self.grouping.names
        others = [name for name in names if name not in ("machine", "model")]
        match = cache(matcher.match)
        for machine, model, profile, cause, seconds, *cells in found.table.database.stream(
            f"""SELECT machine, model, profile, cause, fsum(seconds), {", ".join(others)}
            FROM as_hours('unavailable')
            WHERE cause IN {tuple(_SUM_OF_CAUSE)} AND seconds > 1e-6 GROUP BY ALL"""
        ):
            values = {**match(SeenGpu(machine, model, profile))._asdict(), **dict(zip(others, cells))}
            self.by_key[tuple(values[name] for name in names)].seconds[_SUM_OF_CAUSE[cause]] += seconds

    def _add_demand(self, found: HoursTable, matcher: InventoryMatcher) -> None:
        """Adds the waiting jobs to the row of each model that may have suited them."""
        installed = found.installed_devices()
        kinds = found.table.database.rows(
            f"SELECT min(machine), model, profile, memory, capability FROM {installed} GROUP BY ALL"
        )
        named = [(matcher.match(SeenGpu(*it[:3])).model, it[1], *it[3:]) for it in kinds]
        models = cache(lambda request: {name for name, *facts in named if request.accepts(*facts)})
        spans = dict(_local_spans(self.period, self.grouping.names))
        for demand in demands(found, list(spans)):
            self.unmatched += [] if models(demand.request) else [demand]
            for model in models(demand.request):
                key = tuple(spans[demand.span].get(name, model) for name in self.grouping.names)
                if key in self.by_key:
                    self.by_key[key].demands.add(demand)

    def row(self, keys: Iterable[RowKey]) -> Row:
        """The fields of one row, or of the total of several, in which the peaks mean nothing."""
        found = {key: self.by_key[key] for key in keys if key in self.by_key}
        seconds: defaultdict[str, float] = defaultdict(float)
        for part in found.values():
            for name, amount in part.seconds.items():
                seconds[name] += amount
        first = next(iter(found.values()), CapacitySums())
        waits = self._waits[frozenset(key for key, it in found.items() if "used" in it.seconds)]
        limits = [self._memory_limits(model) for part in found.values() for model in part.models]
        smaller = {name for _, _, name in limits if name}
        measured, installed = seconds["used"] + seconds["idle"], seconds["installed"]
        allocated = measured + seconds["unmeasured"]

        waiting = {demand for part in found.values() for demand in part.demands}
        seconds["waiting"] = sum(demand.gpu_seconds for demand in waiting)
        end = max((part.span.until for part in found.values() if part.most_installed), default=0)
        at_end = [demand for demand in waiting if demand.span.until == end]

        def hours(name: str, is_known: object = True) -> float | None:
            return to_hours(seconds[name]) if is_known else None

        return {
            "GPUHoursInstalled": hours("installed", self.has_installed),
            "GPUHoursAllocated": to_hours(allocated),
            "GPUHoursUsed": hours("used"),
            "GPUHoursIdle": hours("idle"),
            "GPUHoursUnmeasured": hours("unmeasured"),
            "GPUHoursReservedIdle": hours("reserved", self.has_reserved),
            "GPUHoursUnlisted": hours("unlisted", self.has_installed),
            "Occupancy": round((allocated - seconds["unlisted"]) / installed, 6) + 0.0 if installed else None,
            "Utilization": round(seconds["used"] / measured, 6) if measured else None,
            "GPUsInstalled": round(first.most_installed, 2) if self.has_installed else None,
            "PeakGPUs": round(first.peak, 2),
            **dict(zip(("Jobs", "WaitMedian", "WaitP95"), waits)),
            "GPUHoursFitSlice": hours("in_slice", seconds["sized"] and any(it[0] > 0 for it in limits)),
            "GPUHoursFitSmaller": hours("in_smaller", seconds["sized"] and smaller),
            "SmallerModel": smaller.pop() if len(smaller) == 1 else None,
            "GPUHoursUnrecorded": hours("unrecorded", self.has_causes),
            "GPUHoursClaimed": hours("claimed", self.has_causes),
            "GPUHoursStranded": hours("stranded", self.has_causes),
            "GPUHoursOutOfService": hours("out_of_service", self.has_causes),
            "GPUHoursWaiting": hours("waiting", self.has_demand),
            "JobsWaiting": sum(it.at_end for it in at_end) if self.has_demand else None,
            # These are for the verdict alone.
            "long_queue": sum(it.throughout_last_hour for it in at_end),
            "flocked_hours": hours("flocked"),
            "period_hours": (first.span.until - first.span.since) / 3600,
        }


def _kinds(table: AllocationTable, inventory: GpuInventory | None) -> Iterator[_Kind]:
    for kind, machine, model, profile, gpu_id, share, part, *facts in table.database.rows(
        """SELECT hash(machine, model, profile, bare_id, share, part), * FROM (
            SELECT machine, model, profile, if(model IS NULL, gpu_id, NULL) AS bare_id, share, part,
                min(memory_total), count(run) > 0, bool_and(selected OR run IS NULL),
                min(since) FILTER (started > 0), max(until) FILTER (started > 0)
            FROM allocations GROUP BY ALL)
        ORDER BY machine, model"""
    ):
        # A running job's ad, or one from a node with the stock monitor, may give only its GPU's id.
        if known := inventory and inventory.devices.get(gpu_id):
            model, profile, share, part = known.model, known.profile, known.share, part_of_device(known)
        yield _Kind(kind, SeenGpu(machine, model, profile), share, part, *facts)


def _closed_period(coverage: Coverage, kinds: Sequence[_Kind]) -> Period:
    """The report's period, with its open ends closed at those of the history."""
    complete, (since, until) = coverage.complete() or Period(math.inf, -math.inf), coverage.period
    return Period(
        since if math.isfinite(since) else min([complete.since, *(it.first for it in kinds if it.first)]),
        until if math.isfinite(until) else max([complete.until, *(it.last for it in kinds if it.last)]),
    )


def _local_spans(period: Period, names: Sequence[str]) -> Iterator[tuple[Period, Mapping[str, str]]]:
    """The period, cut into local days or months if those are among the keys, with the keys' values."""
    since = max(period.since, 1)
    while since < period.until:
        date, until = datetime.fromtimestamp(since), period.until
        if "day" in names:
            midnight = datetime.combine(date.date() + timedelta(1), time()).timestamp()
            until = min(until, midnight if midnight > since else since + 3600)
        elif "month" in names:
            until = min(until, month_start(since, 1))
        yield Period(since, until), {"day": f"{date:%Y-%m-%d}", "month": f"{date:%Y-%m}"}
        since = until
