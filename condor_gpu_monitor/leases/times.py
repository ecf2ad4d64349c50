"""Times and durations as people type them and as spreadsheets save them. A time with no zone is local."""

from __future__ import annotations

import re
import time
import warnings
from datetime import datetime, timedelta

from dateutil import parser, tz

from condor_gpu_monitor.errors import UserError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = (
    r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)\s*"
)
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])\s?(\d{1,2})\2\s?(\d{4}|\d\d)(?![\d./])")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
LATEST = 32503680000  # the year 3000


def parse_duration(text: str) -> float:
    """Seconds, from such as 90m, 1d12h or 2 weeks."""
    seconds = _duration(text)
    if seconds is None or seconds > LATEST:
        raise UserError(f"{text!r} is not a duration such as 90m, 12h, 30d or 2w")
    return seconds


def _duration(text: str) -> float | None:
    text = text.strip().lower()
    if len(text) > 100 or not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))


def parse_time(text: str, now: float, *, ahead: bool = False, day_first: bool | None = None) -> int:
    """A Unix time. A duration counts back from `now`, or with `ahead` forward."""
    cleaned = " ".join(text.split())
    seconds = _duration(cleaned)
    try:
        if seconds is not None:
            moment = now + seconds if ahead else now - seconds
        else:
            moment = _moment(cleaned, now, day_first) if len(cleaned) < 100 else -1
    except (ValueError, OverflowError, OSError, ArithmeticError, Warning):
        moment = -1
    if not 0 <= moment < LATEST:
        raise UserError(f"{text!r} is not a time such as 2027-03-01, 2027-03-01T14:30, now or 7d")
    return round(moment)


def _moment(text: str, now: float, day_first: bool | None) -> float:
    days = {"yesterday": -1, "today": 0, "tomorrow": 1}.get(text.lower())
    if days is not None:
        return (
            datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days)
        ).timestamp()
    if text.lower() == "now":
        return int(now)
    if re.fullmatch(r"\d{9,10}(\.\d+)?", text):
        return float(text)
    if re.fullmatch(r"[4-7]\d{4}([.,]\d+)?", text):
        return (_SPREADSHEET_EPOCH + timedelta(float(text.replace(",", ".")))).timestamp()
    if re.fullmatch(r"\d{4}-\d\d", text):
        text += "-01"
    text = _DAY_AND_MONTH.sub(lambda match: _year_first(match, day_first), text, 1)
    # dateutil reads UTC+2 as POSIX does, two hours behind. People mean ahead.
    text = re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", text)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # It only warns of a zone that it doesn't know.
        # It fills what is missing from a default, so two defaults must give one result.
        one, other = (
            parser.parse(
                text, default=default, tzinfos={"UTC": tz.UTC, "Z": tz.UTC} if "Z" in text[-1:] else None
            )
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        )
    return one.timestamp() if one == other else -1


def _year_first(date: re.Match[str], day_first: bool | None) -> str:
    first, second, year = int(date[1]), int(date[3]), int(date[4])
    if day_first is None:
        day_first = order_of(date[0])
    if day_first is None and first != second:
        raise UserError(
            f"in {date[0]!r} either number could be the month: write it as YYYY-MM-DD, "
            "or give `lease import` --date-order"
        )
    day, month = (first, second) if day_first else (second, first)
    return datetime(year if year > 99 else 2000 + year, month, day).strftime("%Y-%m-%d")


def order_of(text: str) -> bool | None:
    """True if a date can only have its day first, False if only its month, else None."""
    date = _DAY_AND_MONTH.search(text)
    if not date or (int(date[1]) > 12) == (int(date[3]) > 12):
        return None
    return int(date[1]) > 12


def show_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment)).replace(":00 ", " ")


def show_duration(seconds: float) -> str:
    """Its two largest units, as in 3d 4h."""
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0s"
