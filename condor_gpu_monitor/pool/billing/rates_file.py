"""Reading the rates from a CSV file."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from difflib import get_close_matches

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.models import ModelPattern
from condor_gpu_monitor.common.inputs.sheet import Row, Sheet, read_sheet
from condor_gpu_monitor.common.inputs.sheet_dates import FROM_NAMES, UNTIL_NAMES, SheetDates
from condor_gpu_monitor.common.inputs.sheet_numbers import read_number
from condor_gpu_monitor.pool.billing.rates import FREE, Prices, Rate, Rates
from condor_gpu_monitor.pool.history.coverage import Period

COLUMNS = {
    "Model": ["gpu", "gpu model"],
    "Profile": ["mig", "mig profile", "slice", "mig slice", "partition"],
    "PerHour": ["rate", "price", "hourly", "hourly rate", "per gpu hour", "used per hour"],
    "IdlePerHour": ["idle", "idle rate"],
    "UnmeasuredPerHour": ["unmeasured", "unmeasured rate"],
    "ReservedPerHour": ["reserved", "reserved rate"],
    "PerKWh": ["energy", "energy rate", "kwh", "electricity"],
    "Currency": [],
    "From": FROM_NAMES,
    "Until": UNTIL_NAMES,
    "FreeHours": ["free", "allowance", "free allowance", "free gpu hours"],
    "AboveHours": ["above", "over hours", "after hours", "from hours"],
    "GramsPerKWh": ["co2", "gco2 per kwh", "co2 per kwh", "grams co2 per kwh"],
}
_PRICES = "PerHour", "IdlePerHour", "UnmeasuredPerHour", "ReservedPerHour", "PerKWh"
_AMOUNTS = "FreeHours", "AboveHours", "GramsPerKWh"
_SYMBOL = r"(?:US|[AC])?\$|[€£¥]|[A-Z]{3}|(?i:usd|eur|gbp|chf|cad|aud|jpy|cny|inr|sek|nok|dkk|pln|czk)"
_SAME_CURRENCY = {
    "€": "EUR",
    "EURO": "EUR",
    "EUROS": "EUR",
    "£": "GBP",
    "US$": "USD",
    "A$": "AUD",
    "C$": "CAD",
}
_OTHER_UNITS = r"\b([mg]?wh|min(ute)?|s(ec(ond)?)?|day|week|month|year|cent|ct|pence)s?\b|¢"
_REMARKS = "remark|comment|note|description"
MAX_RATES = 1000


def read_rates(path: str, now: float, grams: Decimal | None = None) -> Rates:
    """`grams` of CO2 for a kWh holds for the rows that give none."""
    sheet = read_sheet(path, COLUMNS, ["Model", "PerHour"])
    _check_header(path, sheet)
    if not 0 < len(sheet.rows) <= MAX_RATES:
        raise UserError(f"{path} must have 1 to {MAX_RATES} rates")
    dates = SheetDates(path, sheet, ["From", "Until"])
    rows: defaultdict[ModelPattern, dict[float, dict[Decimal, Rate]]] = defaultdict(dict)
    for row in sheet.rows:
        try:
            above, rate = _read_row(row, sheet.delimiter, Period(*dates.validity(row, now)), grams)
            if rows[rate.pattern].setdefault(rate.holds.since, {}).setdefault(above, rate) is not rate:
                raise UserError(f"{rate.name} already has a rate")
        except UserError as error:
            raise UserError(f"{path}, line {row.line}: {error}") from None
    rates = [rate for versions in rows.values() for rate in _in_succession(path, versions)]
    ignored = [name for name in sheet.other_columns if not re.search(_REMARKS, name.lower())]
    return Rates(path, rates, _currency(path, sheet), ignored, now)


def _check_header(path: str, sheet: Sheet) -> None:
    for name in sheet.other_columns:
        # A column of remarks does no harm. One that is a mistyped price would.
        suspect = re.search("hour|rate|price|cost|tier|discount|valid|effective", name.lower())
        if suspect or get_close_matches(name.title(), COLUMNS, cutoff=0.7):
            raise UserError(f"{path} has the column {name!r}; it may have {', '.join(COLUMNS)}")
    for name, unit in sheet.units.items():
        if name in _PRICES and re.search(_OTHER_UNITS, unit.lower()):
            raise UserError(f"{path}: the column for {name} is in {unit!r}; give prices for an hour or a kWh")
        if name in _AMOUNTS and re.search(r"day|week|quarter|year|kg|mwh", unit.lower()):
            raise UserError(
                f"{path}: the column for {name} is in {unit!r}; give hours in a month, or grams for a kWh"
            )


def _read_row(row: Row, delimiter: str, holds: Period, grams: Decimal | None) -> tuple[Decimal, Rate]:
    """The hours above which it holds, and its rate."""
    cells = row.cells
    if "PerHour" not in cells or not cells.keys() & {"Model", "Profile"}:
        raise UserError("a rate needs a Model or a Profile, and a PerHour")
    given = {
        name: read_number(name, cells[name], delimiter, *kind)
        for names, kind in (
            (_PRICES, ("a price such as 1.25", _SYMBOL)),
            (_AMOUNTS, ("a number such as 100",)),
        )
        for name in names
        if name in cells
    }
    used, zero = given["PerHour"], Decimal(0)
    idle = given.get("IdlePerHour", used)
    prices = Prices(used, idle, given.get("UnmeasuredPerHour", used), given.get("ReservedPerHour", idle))
    free, above = given.get("FreeHours"), given.get("AboveHours", zero)
    if free and above:
        raise UserError("FreeHours belongs in the row that has no AboveHours")
    tiers = ((zero, FREE), (free, prices)) if free else ((above, prices),)
    name = f"{cells.get('Model', '')} {cells.get('Profile', '')}".strip()
    pattern = ModelPattern.of(cells.get("Model", "*"), cells.get("Profile", ""))
    energy = given.get("PerKWh", zero), given.get("GramsPerKWh", grams)
    return above, Rate(name, row.line, pattern, holds, prices, *energy, tiers)


def _in_succession(path: str, versions: dict[float, dict[Decimal, Rate]]) -> Iterator[Rate]:
    """One model's rates, each with its tiers, and each ending where the next begins."""
    starts = sorted(versions)
    for since, following in zip(starts, [*starts[1:], math.inf]):
        (lowest, rate), *higher = sorted(versions[since].items())
        if lowest:
            raise UserError(
                f"{path}, line {rate.line}: {rate.name} needs a row with the same From and no AboveHours, "
                "for its first hours"
            )
        if following < rate.holds.until < math.inf:
            raise UserError(f"{path}, line {rate.line}: its Until is after the From of the next {rate.name}")
        for above, tier in higher:
            if above <= rate.tiers[-1][0]:
                raise UserError(f"{path}, line {tier.line}: its AboveHours is not above the FreeHours")
            if tier.energy not in (0, rate.energy) or tier.holds.until not in (math.inf, rate.holds.until):
                raise UserError(f"{path}, line {tier.line}: a tier has the PerKWh and Until of its first row")
            rate = rate._replace(tiers=rate.tiers + tier.tiers)
        yield rate._replace(holds=Period(since, min(rate.holds.until, following)))


def _currency(path: str, sheet: Sheet) -> str | None:
    labels = [row.cells["Currency"] for row in sheet.rows if "Currency" in row.cells]
    symbols = [
        symbol
        for row in sheet.rows
        for name in _PRICES
        for symbol in re.findall(_SYMBOL, row.cells.get(name, ""))
    ]
    codes = {_SAME_CURRENCY.get(name.upper(), name.upper()) for name in (*labels, *symbols)}
    # These signs stand for many currencies, so each goes with any name but a few.
    vague = set() if codes & {"EUR", "GBP", "CHF"} else codes & {"$", "¥"}
    if len(codes - vague) > 1 or len(vague) > 1:
        raise UserError(f"{path} has several currencies: {', '.join(sorted(codes))}")
    name = min(labels or symbols, default=None)
    return name.upper() if name and len(name) == 3 else name
