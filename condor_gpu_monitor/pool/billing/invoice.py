"""A bill as invoices, whose lines a payer can check by hand: each amount is a quantity times a rate.

The structures here are also the stored form of a closed bill, so a field may be added but never changed.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct, structs, to_builtins

from condor_gpu_monitor.common.inputs.times import month_start, show_time
from condor_gpu_monitor.common.names import group_key, owner_key, project_key
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, money
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.allocation.warnings import warnings_by
from condor_gpu_monitor.pool.billing.charges import ENERGY, Charge, in_units
from condor_gpu_monitor.pool.billing.cost import ADJUSTMENT, INVOICE, PRORATED, Bill, cost_table, priced
from condor_gpu_monitor.pool.billing.rates import CENT, EXACT, FREE, MaybeFloat, MaybeInt, MaybeText, cents
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.grouping import Grouping, RowKey

ZERO = Decimal("0.00")
# The lines in one appendix, and in all of a bill's together. Beyond them, the cheapest items share a line.
MOST_ITEMS, MOST_ITEMS_IN_ALL = 10_000, 250_000
_KINDS = "used", "idle", "unmeasured", "reserved-idle", "energy"
_QUANTUM = Decimal("0.0001")
_NAME_KEYS = {"owner": owner_key, "group": group_key, "project": project_key}
_LINE_COLUMNS = [
    Column("Item", "ITEM", missing=""),
    Column("Kind", "KIND"),
    Column("Terms", "TERMS", missing=""),
    Column("Quantity", "QUANTITY", money, ""),
    Column("Unit", "UNIT", missing=""),
    Column("Rate", "RATE", money, ""),
    Column("Amount", "AMOUNT", money),
    Column("Currency"),
    Column(INVOICE),
]
_APPENDIX_COLUMNS = [
    Column("Item", "ITEM"),
    Column("Owner", "OWNER", missing=""),
    Column("Since", "FROM", missing=""),
    Column("Until", "UNTIL", missing=""),
    Column("GPUHours", "GPU-HOURS", hours, ""),
    Column("Amount", "AMOUNT", money),
]
_APPENDIX_FIELDS = "Item", "Amount", "GPUHours", "Owner", "Since", "Until"  # as `AppendixLine` has them


class Line(Struct, rename="pascal"):
    kind: str
    quantity: Decimal
    rate: Decimal
    amount: Decimal
    item: MaybeText = None
    terms: MaybeText = None
    unit: MaybeText = None


class BillRow(Struct):
    key: list[Any]
    costs: dict[str, Decimal]  # by field, as are the quantities
    quantities: dict[str, MaybeFloat]
    lines: list[Line]


class AppendixLine(Struct, array_like=True, gc=False):
    """A job, a lease, or another part of an invoice's total. Its times are local, as text."""

    item: str
    amount: Decimal
    hours: MaybeFloat = None
    owner: MaybeText = None
    since: MaybeText = None
    until: MaybeText = None


class Adjustment(Struct):
    """What a payer owes beyond the closed bill named `bill`. It is negative for a credit."""

    bill: str
    payer: Any
    amount: Decimal


class Invoice(Struct):
    payer: Any
    number: str
    cautions: list[str]
    appendix: list[AppendixLine]


class IssuedBill(Struct):
    """All that a bill's tables and invoices show. It has `invoices` if its payer is one of its keys."""

    name: str
    period: str
    by: list[str]
    roll_up: MaybeInt
    payer: str
    currency: MaybeText
    has_co2: bool
    rows: list[BillRow]
    invoices: list[Invoice]
    adjustments: list[Adjustment]

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.by, self.roll_up)

    def payer_key(self, payer: Any) -> Any:
        """A value that is equal for all spellings of the payer's name."""
        return _NAME_KEYS[self.payer](payer) if self.payer in _NAME_KEYS else payer

    def rows_by_payer(self) -> dict[Any, list[BillRow]]:
        found = defaultdict(list)
        for row in self.rows if self.payer in self.by else ():
            found[row.key[self.by.index(self.payer)]].append(row)
        return found

    def _numbers(self) -> dict[RowKey, str]:
        rows = self.rows_by_payer()
        return {tuple(row.key): it.number for it in self.invoices for row in rows[it.payer]}

    def table(self, numbered: bool = False) -> Table:
        """A row for each key, which has its invoice's number if `numbered`."""
        figures: dict[RowKey, Row] = {tuple(row.key): {**row.costs, **row.quantities} for row in self.rows}
        for key, number in self._numbers().items() if numbered else ():
            figures[key][INVOICE] = number
        return cost_table(self.grouping, figures, self.currency, self.has_co2)

    def lines_table(self) -> Table:
        """Every row of the bill as its lines, with a subtotal for each value of the first key."""
        grouping, numbers = self.grouping, self._numbers()
        by_key, first = {tuple(row.key): row for row in self.rows}, grouping.columns([])[0]
        lines: list[Row] = []
        subtotals: defaultdict[str, Decimal] = defaultdict(Decimal)
        for row in self.table().rows:
            key = tuple(row[it.field] for it in grouping.keys)
            shared = {**grouping.cells(key), "Currency": self.currency, INVOICE: numbers.get(key)}
            lines += [{**shared, **to_builtins(it, builtin_types=[Decimal])} for it in by_key[key].lines]
            subtotals[first.text(row)] += row["CostTotal"]
        title = f"Invoice by {grouping.title}" + (f", in {self.currency}" if self.currency else "")
        return summed_table(title, grouping.columns(_LINE_COLUMNS), lines)._replace(
            subtotals=[
                {**grouping.label(name), "Kind": "subtotal", "Amount": amount}
                for name, amount in subtotals.items()
                if len(subtotals) > 1
            ]
        )

    def pages(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each invoice's file name, and the values for its template. None of them names another payer."""
        whole, rows = self.lines_table(), self.rows_by_payer()
        [key] = Grouping([self.payer]).keys
        columns = [column for column in whole.columns if column.field != key.field]
        lines = defaultdict(list)
        for line in whole.rows:
            lines[line[key.field]].append(line)
        for invoice in self.invoices:
            name = key.missing if invoice.payer is None else str(invoice.payer)
            own, total = rows[invoice.payer], total_of(rows[invoice.payer])
            appendix = [dict(zip(_APPENDIX_FIELDS, structs.astuple(it))) for it in invoice.appendix]
            facts = [("Number", invoice.number), (key.field, name), ("Period", self.period)]
            values = {
                "title": f"GPU invoice for {name}",
                "warnings": invoice.cautions,
                "facts": [*facts, *_facts(own)],
                "total": f"{money(total)} {self.currency or ''}".strip(),
                "tables": [
                    summed_table("Lines", columns, lines[invoice.payer]),
                    summed_table("Appendix: jobs and leases", _APPENDIX_COLUMNS, appendix),
                ],
            }
            yield file_name(invoice.payer), values


def total_of(rows: Iterable[BillRow]) -> Decimal:
    return sum((row.costs["CostTotal"] for row in rows), ZERO)


def _facts(rows: Sequence[BillRow]) -> Iterator[tuple[str, str]]:
    def summed(field: str) -> float:
        return sum(row.quantities[field] or 0 for row in rows)

    yield "GPU-hours", hours(summed("GPUHoursCharged"))
    if summed("EnergyKWh"):
        has_co2 = all(row.quantities["CO2Kg"] is not None for row in rows)
        co2 = f", or {hours(summed('CO2Kg'))} kg of CO₂" if has_co2 else ""
        yield "Measured energy", f"{hours(summed('EnergyKWh'))} kWh{co2}"


def summed_table(title: str, columns: Sequence[Column], lines: list[Row]) -> Table:
    """A table with the total of its `Amount`. It shows `Terms` only if a line has some."""
    has_terms = any(line.get("Terms") for line in lines)
    columns = [it._replace(title=None) if it.field == "Terms" and not has_terms else it for it in columns]
    total = {**{column.field: "" for column in columns if not column.numeric}, columns[0].field: "TOTAL"}
    amount = sum((line["Amount"] for line in lines), ZERO)
    return Table(title, columns, lines, {**total, "Amount": amount}, "There is nothing to charge.")


def period_name(period: Period) -> str:
    """The period's name: such as 2027-03 for a calendar month, and otherwise its start."""
    if not math.isfinite(period.since):
        return "undated"
    is_month = period == (month_start(period.since), month_start(period.since, 1))
    start = datetime.fromtimestamp(period.since)
    return f"{start:%Y-%m}" if is_month else f"{start:%Y-%m-%dT%H%M%S}".removesuffix("T000000")


def issue(
    bill: Bill, table: AllocationTable, adjustments: Sequence[Adjustment] = (), is_draft: bool = True
) -> IssuedBill:
    """The lines and invoices of a bill that was settled on this table. The invoices lack their appendices."""
    covered = table.coverage.complete() or bill.period
    period = Period(*(asked if math.isfinite(asked) else found for asked, found in zip(bill.period, covered)))
    issued = IssuedBill(
        period_name(period),
        " to ".join(map(show_time, period)) if all(map(math.isfinite, period)) else "undated",
        bill.grouping.names,
        bill.grouping.depth,
        bill.payer.name,
        bill.rates.currency,
        bill.rates.has_co2,
        [_row(key, charges) for key, charges in bill.charges.items()],
        [],
        [],
    )
    _add_adjustments(issued, adjustments)
    general = ["this invoice is partial: the history has gaps"] * bool(table.coverage.gaps)
    general += ["jobs that were still in the queue are not on it"] * (not table.coverage.has_queue)
    general += ["leases are not on it"] * (not table.has_reserved)
    warnings = _warnings_by_payer(bill, table) if issued.payer in issued.by else {}
    payers = sorted(issued.rows_by_payer().items(), key=lambda it: (str(it[0]), repr(it[0])))
    for number, (payer, rows) in enumerate(payers, 1):
        has_tiers = any(len(it.rate.tiers) > 1 for row in rows for it in bill.charges.get(tuple(row.key), ()))
        own = [*warnings.get(payer, ()), *bill.cautions.get(payer, ())]
        own += [PRORATED] * (has_tiers and bill.pricing.prorated)
        issued.invoices.append(
            Invoice(payer, f"{'draft-' * is_draft}{issued.name}-{number:04}", [*general, *own], [])
        )
    return issued


def _warnings_by_payer(bill: Bill, table: AllocationTable) -> dict[Any, list[str]]:
    """The table's warnings about each payer's own runs and leases."""
    [payer] = bill.by_payer.sql(table)
    found = warnings_by(table.database, payer)
    leased = f"SELECT DISTINCT {payer}, lease FROM allocations WHERE reserved > 0 ORDER BY lease"
    for value, lease in table.database.rows(leased) if table.lease_warnings else ():
        if lease in table.lease_warnings:
            found.setdefault(value, []).append(table.lease_warnings[lease])
    return {bill.by_payer.decoded([value])[0]: sentences for value, sentences in found.items()}


def _row(key: Sequence[Any], charges: Sequence[Charge]) -> BillRow:
    quantities = priced(charges)
    costs = {field: quantities.pop(field) for field in list(quantities) if field.startswith("Cost")}
    return BillRow(list(key), costs, quantities, list(_lines(charges, costs["CostTotal"])))


def _add_adjustments(issued: IssuedBill, adjustments: Sequence[Adjustment]) -> None:
    """Adds a line for each adjustment, to the row that has its payer and no other key."""
    spellings = {issued.payer_key(payer): payer for payer in issued.rows_by_payer()}
    rows = {tuple(row.key): row for row in issued.rows}
    for bill, payer, amount in map(structs.astuple, adjustments):
        payer = spellings.setdefault(issued.payer_key(payer), payer)
        key = tuple(payer if name == issued.payer else None for name in issued.by)
        row = rows.setdefault(key, _row(key, []))
        row.lines.append(Line("adjustment", Decimal(1), amount, amount, f"changes to {bill}"))
        row.costs.update({it: row.costs.get(it, ZERO) + amount for it in (ADJUSTMENT, "CostTotal")})
        issued.adjustments.append(Adjustment(bill, payer, amount))
    issued.rows = list(rows.values())
    for row in issued.rows if adjustments else ():
        row.costs.setdefault(ADJUSTMENT, ZERO)


def create_items(bill: Bill, table: AllocationTable) -> None:
    """Creates the table `items`, of what each job and lease of a settled bill cost."""
    bill.pricing.create_priced_view()
    table.database.execute_file(__package__, "items.sql")


def item_name(job_id: str | None, schedd: str | None, lease: int | None) -> str:
    return f"lease {lease}" if lease is not None else f"job {job_id}" + (f" on {schedd}" if schedd else "")


def add_appendices(issued: IssuedBill, bill: Bill, table: AllocationTable) -> None:
    """Gives each invoice the list of its jobs and leases, which adds up to its total."""
    create_items(bill, table)
    found: defaultdict[Any, list[AppendixLine]] = defaultdict(list)
    items = table.database.stream(
        """WITH ranked AS MATERIALIZED (
            SELECT * EXCLUDE (global_job_id), row_number() OVER (
                PARTITION BY payer ORDER BY lease ISNULL, cost DESC, hash(global_job_id, lease)) AS rank
            FROM items)
        SELECT payer, 0 AS others, job_id, schedd, lease, owner, since, until, hours, cost
        FROM ranked WHERE rank < $1
        UNION ALL
        SELECT payer, count(*), NULL, NULL, NULL, NULL, min(since), max(until), fsum(hours), sum(cost)
        FROM ranked WHERE rank >= $1 GROUP BY payer
        ORDER BY payer, others, lease, since, job_id""",
        max(min(MOST_ITEMS, MOST_ITEMS_IN_ALL // max(len(issued.invoices), 1)), 2),
    )
    for payer, own in groupby(items, itemgetter(0)):
        lines, so_far = found[bill.by_payer.decoded([payer])[0]], ZERO
        for _, count, *ids, owner, since, until, held, cost in own:
            # Rounding the running sum keeps many small amounts from drifting.
            amount, so_far = cents(so_far + cost) - cents(so_far), so_far + cost
            name = f"{count:,} more, none of which cost more" if count else item_name(*ids)
            times = (it and show_time(it) for it in (since, until))
            lines.append(AppendixLine(name, amount, held, owner, *times))
    rows = issued.rows_by_payer()
    for invoice in issued.invoices:
        carried = (it for it in issued.adjustments if it.payer == invoice.payer)
        lines = [*found[invoice.payer], *(AppendixLine(f"changes to {it.bill}", it.amount) for it in carried)]
        left = total_of(rows[invoice.payer]) - sum(line.amount for line in lines)
        invoice.appendix = [*lines, *[AppendixLine("rounding", left)] * bool(left)]


def file_name(payer: Any) -> str:
    """The name of a payer's invoice file.

    It stays within its folder, and differs from every other payer's, even where case doesn't count.
    """
    if payer is None:
        return "_none.html"
    if type(payer) is str and re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,79}", payer):
        return f"{payer}.html"
    plain = re.sub(r"[^A-Za-z0-9]+", "-", str(payer)).strip("-")[:60]
    return f"{plain or 'payer'}+{hashlib.sha256(ascii(payer).encode()).hexdigest()[:12]}.html"


def _lines(charges: Sequence[Charge], total: Decimal) -> Iterator[Line]:
    left = total
    for charge in sorted(charges, key=lambda it: (it.rate.line, it.kind == ENERGY, it.tier, it.kind)):
        quantity = in_units(charge.quantity, charge.kind).quantize(_QUANTUM, context=EXACT)
        if not quantity or (charge.kind == ENERGY and not charge.price):
            continue
        amount = cents(EXACT.multiply(quantity, charge.price))
        left = EXACT.subtract(left, amount)
        hour = "slice-hour" if charge.rate.profile else "GPU-hour"
        yield Line(
            _KINDS[charge.kind],
            quantity,
            cents(charge.price) if cents(charge.price) == charge.price else charge.price,
            amount,
            "any GPU" if charge.rate.is_default else charge.rate.name,
            ", ".join(_terms(charge)) or None,
            "kWh" if charge.kind == ENERGY else hour,
        )
    # The bill rounds once for each kind of time, and so can differ from the rounded lines.
    if left:
        yield Line("rounding", Decimal(int(left / CENT)), CENT, left)


def _terms(charge: Charge) -> Iterator[str]:
    rate = charge.rate
    if math.isfinite(rate.holds.since):
        yield f"from {_date(rate.holds.since)}"
    elif math.isfinite(rate.holds.until):
        yield f"before {_date(rate.holds.until)}"
    if len(rate.tiers) > 1 and charge.kind != ENERGY:
        above, prices = rate.tiers[charge.tier]
        if charge.tier:
            yield f"above {above.normalize():f} h a month"
        else:
            yield f"first {rate.tiers[1][0].normalize():f} h a month" + " free" * (prices == FREE)


def _date(moment: float) -> str:
    return show_time(moment).partition(" 00:00 ")[0]
