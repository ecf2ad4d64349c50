"""Everything on the pool's page, from one reading of its history."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.tables.columns import Table, hours, percent
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.billing.closed import ClosedBill, ClosedBills
from condor_gpu_monitor.pool.billing.cost import Bill
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.figures import PeriodFigures
from condor_gpu_monitor.pool.reports.capacity.inventory import GpuInventory, inventory_of
from condor_gpu_monitor.pool.reports.capacity.report import CapacityReport
from condor_gpu_monitor.pool.reports.capacity.verdict import RULES
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.hours.causes import CAUSES
from condor_gpu_monitor.pool.reports.hours.table import hours_table
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules
from condor_gpu_monitor.pool.reports.idle.gather import idle_findings
from condor_gpu_monitor.pool.reports.idle.now import idle_table
from condor_gpu_monitor.pool.reports.idle.period import idle_over_period
from condor_gpu_monitor.pool.reports.idle.slot import Viewpoint
from condor_gpu_monitor.pool.reports.leases.use import LeaseUse
from condor_gpu_monitor.pool.reports.page import charts
from condor_gpu_monitor.pool.reports.page.render import render
from condor_gpu_monitor.pool.reports.page.strips import gpu_strips, hours_over_time
from condor_gpu_monitor.pool.reports.pool.failures import failure_spots
from condor_gpu_monitor.pool.reports.sources import Sources
from condor_gpu_monitor.pool.reports.usage.report import usage_table

USAGE_KEYS = "owner", "group", "project", "machine", "outcome", "model", "day"
MOST_ROWS = 300  # of a table of usage


def pool_page(
    sources: Sources,
    period: Period,
    leases: Sequence[Lease],
    sheet: GpuInventory | None,
    rates: Rates | None,
    bill: Bill | None,
    closed: ClosedBill | None,
    allow_partial: bool,
    now: float,
) -> tuple[str, list[str]]:
    """The HTML, and the warnings that it has. It shows `bill`, from today's records, or else `closed`."""
    rules = IdleRules()
    notes: list[str] = []
    leases = [lease for lease in leases if period.overlap(lease.start, lease.expires)]
    counted = sources.leases_to_count(leases, notes)
    slots = sources.slots_if_any(notes) if now <= period.until or not sheet else None
    inventory = sheet or (inventory_of(slots) if slots else None)
    slots = slots if now <= period.until else None
    joined = LeaseUse(counted, period, now, slots)
    options = {**(bill.table_options if bill else {}), "daily": True}
    with hours_table(sources, period, counted, sheet, now=now, **options) as found:
        table, coverage = found.table, found.table.coverage
        over_time, strips, spots = hours_over_time(found), gpu_strips(found), failure_spots(table)
        by_key = {by: usage_table(table, Grouping([by])) for by in USAGE_KEYS}
        joined.read(table)
        listed = sheet if found.is_sampled else inventory
        figures = PeriodFigures(found, Grouping(["model"]), listed, {})
        idle = idle_over_period(table, Grouping(["owner"]), rates, sources.options)
        if bill and coverage.gaps and not allow_partial:
            notes.append("the bill is left out, since the history has gaps; --allow-partial shows it")
            bill = None
        if bill:
            bill.settle(table)
            if sources.archive and (names := ", ".join(ClosedBills(sources.archive).overlapping(period))):
                notes.append(f"the bill is from today's records, and is not the closed bill {names}")

    capacity = CapacityReport(figures)
    tables = [*capacity.narrow_tables(), _shortened(by_key["owner"])]
    if slots is not None:
        # A page is read anywhere, so its commands name the schedd.
        findings, problems = idle_findings(
            sources, joined, coverage, rules, Viewpoint(sources.pool.collector)
        )
        notes += [problem for problem in problems if problem not in coverage.gaps]
        tables.append(idle_table(findings, rules, rates))
    tables += [idle, *([joined.table(coverage)] if counted else [])]
    tables += [bill.table()] if bill else []
    if closed:
        issued = closed.bill.table(numbered=True)
        tables.append(issued._replace(title=f"{issued.title}, as closed in {closed.bill.name}"))
        notes += closed.gaps
    # A table whose only key is "none" says nothing new.
    others = (it for it in list(by_key.values())[1:] if any(row[it.columns[0].field] for row in it.rows))
    tables += map(_shortened, others)
    warnings = list(dict.fromkeys([*coverage.gaps, *coverage.notes, *notes]))
    page = render(
        "pool.html",
        now,
        title="GPU use",
        statement=coverage.statement(),
        warnings=warnings,
        tiles=_tiles(by_key["owner"]),
        over_time=over_time,
        strips=strips,
        causes=CAUSES,
        installed=found.statement,
        failures=[spot.sentence for spot in spots],
        plots=list(filter(None, [charts.largest(by_key["owner"]), charts.largest(by_key["model"])])),
        capacity_plots=list(filter(None, [charts.occupancy(capacity.table), charts.waits(capacity.table)])),
        conclusions=capacity.conclusions(),
        rules=f"{RULES} {capacity.statement()}",
        fold_long_tables=True,
        tables=tables,
    )
    return page, warnings


def _shortened(usage: Table) -> Table:
    """The table with its largest rows alone, if it has many. Its total is still that of all."""
    if len(usage.rows) <= MOST_ROWS or usage.columns[0].field == "Day":
        return usage
    title = f"{usage.title}: the largest {MOST_ROWS} of {len(usage.rows):,}"
    return usage._replace(title=title, rows=usage.rows[:MOST_ROWS])


def _tiles(usage: Table) -> list[tuple[str, str, str, str]]:
    """The class, label, amount and percentage of each of the totals."""
    total = usage.total or {}
    allocated = total["GPUHoursAllocated"]
    tiles = [("allocated", "GPU-hours allocated", hours(allocated), "")]
    for series in charts.SERIES:
        amount = total[f"GPUHours{series}"]
        tiles.append(
            (series.lower(), series, hours(amount), percent(amount / allocated) if allocated else "")
        )
    return tiles
