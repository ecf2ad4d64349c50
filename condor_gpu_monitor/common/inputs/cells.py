"""The types of a sheet's columns: what a cell of each may hold, and which units it may state."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import is_time_of_day, parse_second

CURRENCY = (
    r"(?:us|[ac])?\$|[€£¥₹₩]|euros?|dollars?|credits?|sus?|usd|eur|gbp|chf|cad|aud|nzd|jpy|cny|rmb|inr|krw|twd"
    r"|hkd|sgd|sek|nok|dkk|isk|pln|czk|huf|ron|bgn|uah|rub|try|ils|aed|sar|zar|brl|mxn|ars|clp|cop|thb|myr"
)
DATE_ORDERS = "dmy", "mdy", "ymd"
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d./])")
_DURATION = re.compile(r"(\d[\d.]* ?[a-z]+ ?)+")


class Text(NamedTuple):
    """Any text. With `is_free`, a cell may start with #, which otherwise makes its row a comment."""

    is_free: bool = False


class Model(NamedTuple):
    """The name of one GPU's model: no list, count or unit."""


class Choice(NamedTuple):
    """One of some words, in any case. The cell's value is what `meanings` has for it."""

    meanings: Mapping[str, object]


class Number(NamedTuple):
    """A number of at least 0, as a Decimal, or as an int if it is a count with a `most`."""

    example: str
    units: str  # a pattern for each word that its heading or its cell may add
    is_price: bool = False
    most: int | None = None


class Time(NamedTuple):
    """A Unix time. An end that names a month includes that month, and a last day includes that day."""

    is_end: bool = False
    is_last_day: bool = False
    is_relative: bool = False  # A start may be `now`, and an end may be a duration from the start.

    @property
    def units(self) -> str:
        words = "date|time|datetime|at|on|local|iso|8601|exclusive|optional|y+|m+|d+|h+|s+"
        return f"{words}|inclusive|incl" if self.is_last_day or not self.is_end else words


def count(most: int) -> Number:
    """The column type for a number of GPUs of one machine."""
    units = "gpus?|cards?|x|#|of|per|each|node|machine|host|server|count|number|requested|installed"
    return Number(f"a whole number up to {most:,}, such as 4", units, most=most)


def words_of(text: str) -> list[str]:
    """The words and signs of a heading or a unit, in lower case. A slash is the word "per"."""
    text = unicodedata.normalize("NFKC", text[:200])
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|KWh|GPU)|(?<=GPU)(?=[A-Z][a-z])", " ", text).lower()
    return re.findall(r"(?:\b(?:us|[ac]))?\$|[^\W_]+|[^\w\s()\[\].,:;*?'\"–—-]", text.replace("/", " per "))


def read_number(name: str, text: str, kind: Number, delimiter: str = ",") -> Decimal:
    """A cell's or an option's number, in any country's notation. `delimiter` is that of its CSV file."""
    bad = UserError(f"{name} is {text[:200]!r}, not {kind.example}")
    number = r"\d{1,3}(?:[ '’]\d{3})+(?:[.,]\d+)?|[.,]?\d[\d.,]*(?:[eE](?:-\d\d?|\+?0?\d))?"
    found = re.fullmatch(rf"\+?([^\d(−–-]*?)({number})(\D*)", unicodedata.normalize("NFKC", text[:200]))
    if not found or len(text) > 200 or found[3].strip().endswith("-"):
        raise bad
    if not all(re.fullmatch(kind.units, word) for word in words_of(f"{found[1]} {found[3]}")):
        raise bad
    digits = re.sub("[ '’]", "", found[2])
    thousands = {",": ",", ";": "."}.get(delimiter)
    if thousands and not kind.is_price and re.fullmatch(rf"[1-9]\d{{0,2}}([{thousands}]\d{{3}})+", digits):
        digits = digits.replace(thousands, "")
    if re.fullmatch(rf"[1-9]\d{{0,2}}[,{thousands or ''}]\d{{3}}", digits):
        raise UserError(f"{name} is {text!r}, which could be thousands or decimals: add a 0 or drop the mark")
    if grouped := re.fullmatch(r"\d{1,3}(?:([.,])\d{3})+(?!\1)[.,]\d+", digits):
        digits = digits.replace(grouped[1], "")
    digits = digits.replace(",", ".")
    if not re.fullmatch(r"(\d{1,9}(\.\d{0,20})?|\.\d{1,20})([eE].*)?", digits, re.ASCII):
        raise bad
    value = Decimal(digits)
    if kind.most is not None and (value > kind.most or value != int(value)):
        raise bad
    return value


def read_model(name: str, text: str) -> str:
    several = r"\b\d+ ?[x×]( |[a-z])|[ (][x×] ?\d+\b|[,;](?! ?\d+ ?g)|/ ?[a-z]\d|\b(or|and|per)\b"
    if re.search(several, text[:200].lower()):
        raise UserError(f"{name} is {text[:200]!r}, not one GPU's model, such as H100")
    return " ".join(text.split())


def date_orders(cells: Iterable[str]) -> set[str]:
    """The orders of day, month and year in which all of a sheet's dates are valid."""
    orders = set(DATE_ORDERS)
    for found in filter(None, map(_NUMERIC_DATE.search, cells)):
        orders &= _readings(found).keys() or orders
    return orders


def _readings(found: re.Match[str]) -> dict[str, date]:
    readings = {}
    for order in DATE_ORDERS:
        parts = dict(zip(order, found.group(1, 3, 4)))
        year = int(parts["y"])
        if len(parts["y"]) == 1 or (order, found[2]) == ("ymd", "."):
            continue
        try:
            readings[order] = date(year if year > 99 else 2000 + year, int(parts["m"]), int(parts["d"]))
        except ValueError:
            continue
    return readings


def read_time(name: str, text: str, kind: Time, start: int, orders: set[str], zone: tzinfo | None) -> int:
    """A cell's Unix time. `start` is what a relative time counts from, and `orders` are the sheet's."""
    iso = text
    if found := _NUMERIC_DATE.search(text):
        days = sorted({str(day) for order, day in _readings(found).items() if order in orders})
        if len(days) > 1:
            raise UserError(
                f"{name} is {text!r}, which could be {' or '.join(days)}: write it as YYYY-MM-DD"
                + ", or give --date-order" * kind.is_relative
            )
        iso = text.replace(found[0], days[0], 1) if days else ""
    if is_time_of_day(text):
        raise UserError(f"its {name}, {text!r}, has no date")
    try:
        moment = parse_second(iso, start, ahead=True, zone=zone)
        is_fixed = moment == parse_second(iso, start + 400 * 86400, ahead=True, zone=zone)
    except UserError as error:
        if "minutes or months" in str(error):
            raise
        moment, is_fixed = -1, False
    may_move = _DURATION.fullmatch(text[:40].lower()) if kind.is_end else text.lower() == "now"
    if moment < 0 or not (is_fixed or (kind.is_relative and may_move)):
        raise UserError(f"{name} is {text[:200]!r}, not a date such as 2027-03-01 or 2027-03-01 14:30")
    if not (kind.is_end and is_fixed):
        return moment
    first = datetime.fromtimestamp(moment, zone)
    if re.fullmatch(r"\d{4}[-/]\d\d?|\d\d?[./-]\d{4}|[A-Za-z]+[ .,-]+\d{4}", text):
        return int((first + timedelta(31)).replace(day=1).timestamp())
    if kind.is_last_day and first.time() == time():
        return int((first + timedelta(1)).timestamp())
    return moment
