"""Everything on the pool's page, from one reading of its history."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.tables.columns import Table, hours, percent
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.billing.cost import Bill
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity import views
from condor_gpu_monitor.pool.reports.capacity.figures import PeriodFigures
from condor_gpu_monitor.pool.reports.capacity.inventory import Inventory, inventory_of
from condor_gpu_monitor.pool.reports.capacity.report import capacity_table, installed_statement
from condor_gpu_monitor.pool.reports.capacity.verdict import RULES
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules
from condor_gpu_monitor.pool.reports.idle.claim import Viewpoint
from condor_gpu_monitor.pool.reports.idle.gather import idle_findings
from condor_gpu_monitor.pool.reports.idle.now import idle_table
from condor_gpu_monitor.pool.reports.idle.period import idle_over_period
from condor_gpu_monitor.pool.reports.leases.use import LeaseUse
from condor_gpu_monitor.pool.reports.page import charts
from condor_gpu_monitor.pool.reports.page.render import render
from condor_gpu_monitor.pool.reports.sources import Sources
from condor_gpu_monitor.pool.reports.usage.report import usage_table

USAGE_KEYS = "owner", "group", "project", "machine", "model", "day"


class PoolPage(NamedTuple):
    """What the page is to be of. `grouping` and `payer` are the bill's."""

    sources: Sources
    period: Period
    leases: Sequence[Lease]
    rates: Rates | None
    inventory: Inventory | None
    grouping: Grouping
    payer: str
    allow_partial: bool

    def write(self, now: float) -> tuple[str, list[str]]:
        """The HTML, and the warnings that it has."""
        sources, period, rates, rules = self.sources, self.period, self.rates, IdleRules()
        history = sources.history(period)
        coverage, notes = history.coverage, history.coverage.notes
        leases = [lease for lease in self.leases if period.overlap(lease.start, lease.expires)]
        counted = sources.leases_to_count(leases, notes)
        slots = sources.slots_if_any(notes) if now <= period.until or not self.inventory else None
        inventory = self.inventory or (inventory_of(slots) if slots else None)
        slots = slots if now <= period.until else None
        joined = LeaseUse(counted, period, now, slots)
        bill = Bill(self.grouping, period, rates, self.payer) if rates else None
        options = {**(bill.table_options if bill else {}), "daily": True}
        with allocation_table(history, counted, now=now, **options) as table:
            by_key = {by: usage_table(table, Grouping([by])) for by in USAGE_KEYS}
            joined.read(table)
            figures = PeriodFigures(table, Grouping(["model"]), inventory, {})
            idle = idle_over_period(table, Grouping(["owner"]), rates, sources.options)
            if bill and coverage.gaps and not self.allow_partial:
                notes.append("the bill is left out, since the history has gaps; --allow-partial shows it")
                bill = None
            if bill:
                bill.settle(table)

        capacity = capacity_table(figures)
        tables = [*views.narrow_tables(capacity, figures), by_key["owner"]]
        if slots is not None:
            # A page is read anywhere, so its commands name the schedd.
            findings, problems = idle_findings(
                sources, joined, coverage, rules, Viewpoint(sources.pool.collector)
            )
            notes += [problem for problem in problems if problem not in coverage.gaps]
            tables.append(idle_table(findings, rules, rates))
        tables += [idle, *([joined.table(coverage)] if counted else [])]
        tables += [bill.table()] if bill else []
        # A table whose only key is "none" says nothing new.
        tables += [it for it in list(by_key.values())[1:] if any(row[it.columns[0].field] for row in it.rows)]
        warnings = list(dict.fromkeys([*coverage.gaps, *notes]))
        page = render(
            "pool.html",
            now,
            title="GPU use",
            statement=coverage.statement(),
            warnings=warnings,
            tiles=_tiles(by_key["owner"]),
            timeline=charts.over_time(by_key["day"]),
            plots=list(filter(None, [charts.largest(by_key["owner"]), charts.largest(by_key["model"])])),
            capacity_plots=list(filter(None, [charts.occupancy(capacity), charts.waits(capacity)])),
            conclusions=views.conclusions(capacity, figures),
            rules=f"{RULES} {installed_statement(figures)}",
            fold_long_tables=True,
            tables=tables,
        )
        return page, warnings


def _tiles(usage: Table) -> list[tuple[str, str, str, str]]:
    total = usage.total or {}
    allocated = total["GPUHoursAllocated"]
    tiles = [("allocated", "GPU-hours allocated", hours(allocated), "")]
    for series in charts.SERIES:
        amount = total[f"GPUHours{series}"]
        tiles.append(
            (series.lower(), series, hours(amount), percent(amount / allocated) if allocated else "")
        )
    return tiles
