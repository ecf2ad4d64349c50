"""A bill: the cost of used, idle, unmeasured and reserved-idle time and of energy, for each payer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from decimal import localcontext
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.reasons import ReportReason
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, money, to_hours
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.billing.charges import ENERGY, KINDS, Charge, Pricing, costs, in_units
from condor_gpu_monitor.pool.billing.rates import EXACT, Rates
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.reports.grouping import Grouping, RowKey

COSTS = [f"Cost{kind}" for kind in KINDS]
ADJUSTMENT, INVOICE = "CostAdjustment", "Invoice"
PRORATED = "free hours and tiers are cut in proportion where a rate is billed for part of a month"


def payer_among(grouping: Grouping) -> str:
    """The first key that names someone who can pay."""
    payers = "owner", "group", "project", *grouping.attributes
    return next((name for name in grouping.names if name in payers), "owner")


def refuse_gaps(coverage: Coverage) -> None:
    if coverage.gaps:
        gaps = "".join(f"\n  {printable(gap)}" for gap in coverage.gaps)
        raise UserError(
            f"the history has gaps, so the bill would be short:{gaps}\n"
            "Narrow the period, or give --allow-partial."
        )


class Bill:
    """The charges for each row of a grouping.

    Give `table_options` to `allocation_table`, and the table to `settle`.
    `payer` is the key whose values each have their own tiers.
    """

    def __init__(self, grouping: Grouping, period: Period, rates: Rates, payer: str = "") -> None:
        self.grouping, self.period, self.rates = grouping, period, rates
        self.by_payer = Grouping([payer or payer_among(grouping)], grouping.depth)
        (self.payer,) = self.by_payer.keys
        self.table_options: dict[str, Any] = {**grouping.table_options, "cuts": rates.changes}
        self.charges: dict[RowKey, list[Charge]] = {}
        self.cautions: dict[Any, list[str]] = {}  # the warnings about each payer's own hours

    def settle(self, table: AllocationTable) -> None:
        """Fills `charges` and `cautions`, and adds the bill's warnings to the table's coverage."""
        grouping, notes = self.grouping, table.coverage.notes
        [payer] = self.by_payer.sql(table)
        self.pricing = pricing = Pricing(table, self.rates, payer)
        if pricing.unpriced:
            raise UserError(
                f"{self.rates.path} has no rate for {printable(', '.join(sorted(pricing.unpriced)[:20]))}: "
                "add a row for each, or one whose Model is *"
            )
        self.charges = {grouping.decoded(key): it for key, it in pricing.charges(grouping.sql(table)).items()}
        if not table.has_reserved:
            notes.append("leases are not charged, since runs that were not read may have used their GPUs")
        notes += self._warnings_of_hours(table, payer)
        if pricing.prorated:
            notes.append(PRORATED)
        if not table.coverage.has_queue:
            notes.append(
                "the files have no job that was still in the queue. Those are not charged, and their "
                "leased GPUs look unused: add a file of `condor_q -allusers -long`"
            )
        notes += self.rates.warnings()
        notes += grouping.warnings(list(map(grouping.cells, self.charges)))

    def _warnings_of_hours(self, table: AllocationTable, payer: str) -> list[str]:
        """Warnings of hours that are charged less than the ads say, or on an assumption."""
        has_price = any(rate.per_kwh for rate in self.rates.all)
        is_flat = all(rate.is_default for rate in self.rates.all)
        cases = {
            "were on GPUs whose model no ad names, and are priced by the row *": not is_flat
            and "if(model_name ISNULL, (held - suspended + reserved) * charged, 0)",
            "were on a GPU that another job was paying for, and are not charged": (
                "if(flocked, 0, (held - suspended) * (1 - charged) * part)"
            ),
            "were on another pool's GPUs, to which jobs flocked, and are not charged": "if(flocked, held, 0)",
            "of earlier runs with no ad are charged by their recorded model, or else the next run's": (
                f"if(reason = '{ReportReason.NO_RECORD}', held * charged, 0)"
            ),
            "were spent suspended, and are not charged": "suspended * share",
            "of leases were down or in quarantine, and are not charged": "down * share",
            f"have no energy figure, and {'are charged no energy' if has_price else 'add no CO2'}": (
                (has_price or self.rates.has_co2) and "if(flocked, 0, without_energy * share)"
            ),
        }
        sums = ", ".join(f"sum({seconds or 0}) FILTER (selected OR down > 0)" for seconds in cases.values())
        rows = table.database.rows(
            f"""SELECT {payer}, bool_or(NOT selected AND run NOTNULL), bool_or(reserved > 0), {sums}
            FROM allocations GROUP BY 1"""
        )

        def sentences(rows: Sequence[Sequence[Any]]) -> list[str]:
            totals = (sum(row[3 + number] or 0 for row in rows) for number in range(len(cases)))
            return [f"{hours(it / 3600)} GPU-hours {what}" for what, it in zip(cases, totals) if it >= 1]

        self.cautions = {self.by_payer.decoded(row)[0]: sentences([row]) for row in rows}
        warnings = sentences(rows)
        if any(row[1] for row in rows) and any(row[2] for row in rows):
            warnings.append("leases belong to no schedd, so a bill for another --name has them too")
        return warnings

    def table(self) -> Table:
        rows = {key: priced(charges) for key, charges in self.charges.items()}
        return cost_table(self.grouping, rows, self.rates.currency, self.rates.has_co2)


def cost_table(grouping: Grouping, figures: dict[RowKey, Row], currency: str | None, has_co2: bool) -> Table:
    """The table of a bill, from the figures of `priced` for each key. They may add two optional fields."""
    rows = {key: {**grouping.cells(key), **it, "Currency": currency} for key, it in figures.items()}
    given = next(iter(figures.values()), {})
    titles = dict(zip(COSTS, ("USED", "IDLE", "UNMEASURED", "RESERVED-IDLE", "ENERGY")))
    titles.update({ADJUSTMENT: "ADJUSTMENT"} if ADJUSTMENT in given else {}, CostTotal="TOTAL")
    columns = [
        Column("GPUHoursCharged", "GPU-HOURS", hours),
        *(Column(field, title, money) for field, title in titles.items()),
        Column("Currency"),
        *(Column(f"GPUHours{kind}") for kind in KINDS[:ENERGY]),
        Column("EnergyKWh", "KWH" if has_co2 else None, hours),
        *[Column("CO2Kg", "CO2-KG", hours)] * has_co2,
    ]

    def summed(keys: Iterable[RowKey]) -> Row:
        cells = {it.field: [rows[key][it.field] for key in keys] for it in columns if it.title}
        return {field: None if None in values else sum(values) for field, values in cells.items()}

    ordered = list(rows.values())
    grouping.sort(ordered, lambda row: row["CostTotal"])
    return Table(
        f"Cost by {grouping.title}" + (f", in {currency}" if currency else ""),
        grouping.columns([*columns, *[Column(INVOICE, "INVOICE", missing="")] * (INVOICE in given)]),
        ordered,
        {**grouping.label("TOTAL"), **summed(rows)},
        "There is nothing to charge.",
        [{**label, **summed(keys)} for label, keys in grouping.families(rows)],
    )


def priced(charges: Sequence[Charge]) -> Row:
    """A row's figures. Each cost is rounded once, and totals are sums of rounded costs."""
    row: Row = dict(zip(COSTS, costs(charges)))
    with localcontext(EXACT):
        row["CostTotal"] = sum(row.values())
    *seconds, joules = (float(sum(it.quantity for it in charges if it.kind == n)) for n in range(len(KINDS)))
    row.update({f"GPUHours{kind}": to_hours(value) for kind, value in zip(KINDS, seconds)})
    energies = [(it.quantity, it.rate.grams_per_kwh) for it in charges if it.kind == ENERGY]
    grams = [in_units(quantity, ENERGY) * per_kwh for quantity, per_kwh in energies if per_kwh is not None]
    return {
        **row,
        "GPUHoursCharged": to_hours(sum(seconds)),
        "EnergyKWh": round(joules / 3_600_000, 9),
        "CO2Kg": round(float(sum(grams)) / 1000, 6) if len(grams) == len(energies) else None,
    }
