"""A bill as lines that a payer can check by hand: each amount is the line's quantity times its rate."""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, money
from condor_gpu_monitor.pool.billing.charges import ENERGY, Charge, in_units
from condor_gpu_monitor.pool.billing.cost import Bill, priced
from condor_gpu_monitor.pool.billing.rates import CENT, EXACT, FREE, cents

_KINDS = "used", "idle", "unmeasured", "reserved-idle", "energy"
_QUANTUM = Decimal("0.0001")
_FIGURES = [
    Column("Item", "ITEM", missing=""),
    Column("Kind", "KIND"),
    Column("Terms", "TERMS", missing=""),
    Column("Quantity", "QUANTITY", money, ""),
    Column("Unit", "UNIT", missing=""),
    Column("Rate", "RATE", money, ""),
    Column("Amount", "AMOUNT", money),
    Column("Currency"),
]


class Invoice(NamedTuple):
    payer: str  # as a table shows it
    file_name: str
    figures: Row  # as in a row of the bill
    lines: Table


def invoice_table(bill: Bill) -> Table:
    """Every row of the bill as its lines, with a subtotal for each payer."""
    grouping, currency = bill.grouping, bill.rates.currency
    lines = []
    subtotals: defaultdict[str, Decimal] = defaultdict(Decimal)
    first = bill.grouping.columns([])[0]
    for row in bill.table().rows:
        key = tuple(row[it.field] for it in grouping.keys)
        for line in _lines(bill.charges[key], row["CostTotal"]):
            lines.append({**grouping.cells(key), **line, "Currency": currency})
        subtotals[first.text(row)] += row["CostTotal"]
    return _table(
        f"Invoice by {grouping.title}" + (f", in {currency}" if currency else ""),
        grouping.columns(_FIGURES),
        lines,
    )._replace(
        subtotals=[
            {**grouping.label(name), "Kind": "subtotal", "Amount": amount}
            for name, amount in subtotals.items()
            if len(subtotals) > 1
        ]
    )


def _table(title: str, columns: Sequence[Column], lines: list[Row]) -> Table:
    has_terms = any(line["Terms"] for line in lines)
    columns = [it._replace(title=None) if it.field == "Terms" and not has_terms else it for it in columns]
    total = {**{column.field: "" for column in columns if not column.numeric}, columns[0].field: "TOTAL"}
    amount = sum((line["Amount"] for line in lines), Decimal("0.00"))
    return Table(title, columns, lines, {**total, "Amount": amount}, "There is nothing to charge.")


def invoices(bill: Bill) -> Iterator[Invoice]:
    """One for each payer. The bill's grouping must have the payer's key."""
    whole, payer, index = invoice_table(bill), bill.payer, bill.grouping.keys.index(bill.payer)
    lines: defaultdict[Any, list[Row]] = defaultdict(list)
    charges: defaultdict[Any, list[Charge]] = defaultdict(list)
    for line in whole.rows:
        lines[line[payer.field]].append(line)
    for key, found in bill.charges.items():
        charges[key[index]] += found
    columns = [column for column in whole.columns if column.field != payer.field]
    for value, own in lines.items():
        table = _table("Lines", columns, own)
        figures = {**priced(charges[value]), "CostTotal": (table.total or {})["Amount"]}
        yield Invoice(payer.missing if value is None else str(value), file_name(value), figures, table)


def file_name(payer: Any) -> str:
    """It stays within its folder, and differs from every other payer's, even where case doesn't count."""
    if payer is None:
        return "_none.html"
    if type(payer) is str and re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,79}", payer):
        return f"{payer}.html"
    plain = re.sub(r"[^A-Za-z0-9]+", "-", str(payer)).strip("-")[:60]
    return f"{plain or 'payer'}+{hashlib.sha256(ascii(payer).encode()).hexdigest()[:12]}.html"


def _lines(charges: Sequence[Charge], total: Decimal) -> Iterator[Row]:
    left = total
    for charge in sorted(charges, key=lambda it: (it.rate.line, it.kind == ENERGY, it.tier, it.kind)):
        quantity = in_units(charge.quantity, charge.kind).quantize(_QUANTUM, context=EXACT)
        if not quantity or (charge.kind == ENERGY and not charge.price):
            continue
        amount = cents(EXACT.multiply(quantity, charge.price))
        left = EXACT.subtract(left, amount)
        hour = "slice-hour" if charge.rate.pattern.profile else "GPU-hour"
        yield {
            "Item": "any GPU" if charge.rate.pattern == ("*", None) else charge.rate.name,
            "Kind": _KINDS[charge.kind],
            "Terms": ", ".join(_terms(charge)) or None,
            "Quantity": quantity,
            "Unit": "kWh" if charge.kind == ENERGY else hour,
            "Rate": cents(charge.price) if cents(charge.price) == charge.price else charge.price,
            "Amount": amount,
        }
    # The bill rounds once for each kind of time, and so can differ from the rounded lines.
    if left:
        nothing = dict.fromkeys(["Item", "Terms", "Unit"])
        yield {
            **nothing,
            "Kind": "rounding",
            "Quantity": Decimal(int(left / CENT)),
            "Rate": CENT,
            "Amount": left,
        }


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
