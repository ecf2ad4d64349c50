"""Reading the rates from a sheet."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.cells import CURRENCY, Model, Number, Text, words_of
from condor_gpu_monitor.common.inputs.sheet import FROM, LAST_DAY, UNTIL, Layout, Row, Sheet, SheetColumn
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.names import ModelPattern
from condor_gpu_monitor.pool.billing.rates import FREE, Prices, Rate, Rates

_MONEY = rf"{CURRENCY}|price|rate|cost|charge|fee|in|per|an?|net|excl|incl|vat|optional|(fy)?20\d\d"
_HOUR = "h|hrs?|hours?|gpuh|gpuhour|gpu"
_PRICE = Number("a price for a GPU-hour, such as 1.25", f"{_MONEY}|{_HOUR}|hourly", is_price=True)
_ENERGY_PRICE = Number("a price for a kWh, such as 0.15", f"{_MONEY}|kwh", is_price=True)
_HOURS = Number(
    "a number of GPU-hours in a month, such as 100", f"{_HOUR}|per|in|a|month|monthly|mo|optional"
)
GRAMS = Number("a number of grams for a kWh, such as 350", "g|grams?|g?co2(e|eq)?|per|kwh|optional")
LAYOUT = Layout(
    {
        "Model": SheetColumn(Model(), "gpu, gpu model, gpu type, gpu name"),
        "Profile": SheetColumn(Text(), "mig, mig profile, slice, mig slice, partition"),
        "PerHour": SheetColumn(_PRICE, "rate, price, cost, hourly, per hr, per h, per gpu hour, used"),
        "IdlePerHour": SheetColumn(_PRICE, "idle"),
        "UnmeasuredPerHour": SheetColumn(_PRICE, "unmeasured"),
        "ReservedPerHour": SheetColumn(_PRICE, "reserved"),
        "PerKWh": SheetColumn(_ENERGY_PRICE, "energy, kwh, electricity"),
        "Currency": SheetColumn(Text()),
        "From": FROM,
        "Until": UNTIL,
        "Last day": LAST_DAY,
        "FreeHours": SheetColumn(_HOURS, "free, allowance, free allowance"),
        "AboveHours": SheetColumn(_HOURS, "above, over hours, after hours, from hours"),
        "GramsPerKWh": SheetColumn(GRAMS, "co2, gco2"),
    },
    ["Model", "PerHour"],
    r"hour|rate|price|cost|charge|fee|tier|discount|effective|idle|reserved|free|allowance|credit|quota|above"
    r"|energy|kwh|minimum|markup|multipl|factor|weight|subsid|billing|period|interval|frequency|month|year|annual"
    r"|daily|%|\$|€|£|\b(per|units?|uom|basis|day|date|term|tax|vat|min|max|cap|gpus|count|qty|quantity|memory"
    r"|vram|group|owner|user|project|customer|affiliation|machine|node|host|queue|qos)\b",
)
_SAME_CURRENCY = {
    "€": "EUR",
    "EURO": "EUR",
    "EUROS": "EUR",
    "£": "GBP",
    "US$": "USD",
    "A$": "AUD",
    "C$": "CAD",
}
_OTHER_UNIT = r"\b(per (gpu )?(second|minute|day|week|month|year|node)|cents|pence|thousands)\b"
# A shorter time between two prices of one model is taken for a last day that was given as the end.
_SHORTEST_GAP = 25 * 3600 + 1
MAX_RATES = 1000


def read_rates(path: str, now: float, grams: Decimal | None = None) -> Rates:
    """The rates in a sheet. `grams` of CO2 for a kWh holds for the rows that give none."""
    sheet = Sheet(path, LAYOUT, now)
    _refuse_other_unit(sheet)
    tiers: defaultdict[Any, dict[float, dict[Decimal, Rate]]] = defaultdict(dict)

    def add(row: Row) -> Row:
        above, rate = _read_row(row, grams)
        if tiers[rate.pattern.key].setdefault(rate.holds.since, {}).setdefault(above, rate) is not rate:
            raise UserError(f"{rate.name} already has a rate")
        return row

    rows = list(sheet.read(add, f"the rates in {path} have bad rows:").values())
    if not 0 < len(rows) <= MAX_RATES:
        raise UserError(f"{path} must have 1 to {MAX_RATES} rates")
    rates = [rate for versions in tiers.values() for rate in _in_succession(path, versions)]
    return Rates(path, rates, _currency(sheet, rows), sheet.warnings, now)


def _refuse_other_unit(sheet: Sheet) -> None:
    """Refuse a title, comment or note that gives the prices another unit.

    Under a heading that says "hour", only a remark that is just a unit, or prices a node, counts.
    """
    price = "(price|rate|cost)s?"
    pattern = rf"^(\S+ )?{_OTHER_UNIT}$|{price}( \S+){{0,4}} per node"
    if not re.search(r"(?i)hour|\bhr?\b", sheet.headings["PerHour"]):
        pattern += rf"|{price}( \S+){{0,4}} {_OTHER_UNIT}|(daily|weekly|monthly|yearly|annual) (gpu )?{price}"
    for remark in sheet.remarks:
        if re.search(pattern, " ".join(words_of(remark))):
            raise UserError(f"{sheet.path} says {remark.strip()[:200]!r}; give prices for a GPU-hour")


def _read_row(row: Row, grams: Decimal | None) -> tuple[Decimal, Rate]:
    """The monthly GPU-hours above which the row holds, and its rate."""
    given = row.values
    if "PerHour" not in given or not given.keys() & {"Model", "Profile"}:
        raise UserError("a rate needs a Model or a Profile, and a PerHour")
    if re.search(f"\\bper\\b|{_OTHER_UNIT}", " ".join(words_of(given.get("Currency", "")))):
        raise UserError(f"Currency is {given['Currency']!r}, not a currency such as USD")
    used, zero = given["PerHour"], Decimal(0)
    idle = given.get("IdlePerHour", used)
    prices = Prices(used, idle, given.get("UnmeasuredPerHour", used), given.get("ReservedPerHour", idle))
    free, above = given.get("FreeHours"), given.get("AboveHours", zero)
    if free and above:
        raise UserError("FreeHours belongs in the row that has no AboveHours")
    tiers = [(zero, FREE), (free, prices)] if free else [(above, prices)]
    name = f"{given.get('Model', '')} {given.get('Profile', '')}".strip()
    pattern = ModelPattern.of(given.get("Model", "*"), given.get("Profile", ""))
    energy = given.get("PerKWh", zero), given.get("GramsPerKWh", grams)
    return above, Rate(name, row.line, *pattern, *row.period("From", "Until"), prices, tiers, *energy)


def _in_succession(path: str, versions: dict[float, dict[Decimal, Rate]]) -> Iterator[Rate]:
    """One model's rates, each with its tiers, and each ending where the next begins."""
    starts = sorted(versions)
    for since, following in zip(starts, [*starts[1:], math.inf]):
        (lowest, rate), *higher = sorted(versions[since].items())
        until = rate.holds.until
        if lowest:
            raise UserError(
                f"{path}, line {rate.line}: {rate.name} needs a row with the same From and no AboveHours, "
                "for its first hours"
            )
        if following < until < math.inf:
            raise UserError(f"{path}, line {rate.line}: its Until is after the From of the next {rate.name}")
        if 0 < following - until < _SHORTEST_GAP:
            raise UserError(
                f"{path}, line {rate.line}: {rate.name} has no price in the gap "
                f"from {show_time(until)} to {show_time(following)}; "
                "leave Until empty, or name the column 'Last day'"
            )
        for above, tier in higher:
            if above <= rate.tiers[-1][0]:
                raise UserError(f"{path}, line {tier.line}: its AboveHours is not above the FreeHours")
            if tier.per_kwh not in (0, rate.per_kwh) or tier.holds.until not in (math.inf, until):
                raise UserError(f"{path}, line {tier.line}: a tier has the PerKWh and Until of its first row")
            rate.tiers += tier.tiers
        rate.until = min(until, following)
        yield rate


def _currency(sheet: Sheet, rows: list[Row]) -> str | None:
    """The one currency that the Currency column, the prices and their headings name, if any."""
    labels = [row.values["Currency"] for row in rows if "Currency" in row.values]
    prices = [name for name, column in LAYOUT.columns.items() if column.type in (_PRICE, _ENERGY_PRICE)]
    texts = [
        cells.get(name, "") for cells in (sheet.headings, *(row.texts for row in rows)) for name in prices
    ]
    symbols = [word.upper() for text in texts for word in words_of(text) if re.fullmatch(CURRENCY, word)]
    codes = {_SAME_CURRENCY.get(name.upper(), name.upper()) for name in (*labels, *symbols)}
    # These signs stand for many currencies, so each goes with any name but a few.
    vague = set() if codes & {"EUR", "GBP", "CHF"} else codes & {"$", "¥", "DOLLAR", "DOLLARS"}
    if len(codes - vague) > 1 or ("¥" in vague and len(vague) > 1):
        raise UserError(f"{sheet.path} has several currencies: {', '.join(sorted(codes))}")
    name = min(labels or symbols, default=None)
    return name.upper() if name and len(name) == 3 else name
