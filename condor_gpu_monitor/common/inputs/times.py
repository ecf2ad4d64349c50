"""Times and durations as people type them and as spreadsheets save them. A time with no zone is local."""

from __future__ import annotations

import re
import time
import warnings
from datetime import date, datetime, timedelta, tzinfo

from dateutil import parser, tz
from dateutil.relativedelta import relativedelta

from condor_gpu_monitor.common.errors import UserError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = (
    r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)\s*"
)
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])\s?(\d{1,2})\2\s?(\d{4}|\d\d)(?![\d./])")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?[A-Z]* ?([+-][\d:]+)?", re.IGNORECASE)
_DAYS_AHEAD = {"YESTERDAY": -1, "TODAY": 0, "TOMORROW": 1}
_LATEST = 32503680000  # the year 3000
_LONGEST = 100  # characters


def parse_duration(text: str) -> float:
    """The seconds in a duration such as 90m, 1d12h or 2 weeks."""
    _refuse_months(text)
    seconds = _duration(text)
    if seconds is None or seconds > _LATEST:
        raise UserError(f"{text!r} is not a duration such as 90m, 12h, 30d or 2w")
    return seconds


def _refuse_months(text: str) -> None:
    if re.fullmatch(r"[\s-]*\d{1,9}\s*M\s*(ago)?", text):
        raise UserError(f"{text!r} could be minutes or months: write such as 30min or 30d")


def _duration(text: str) -> float | None:
    text = text.strip().lower()
    if len(text) > _LONGEST or not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))


def parse_time(
    text: str, now: float, *, ahead: bool = False, day_first: bool | None = None, zone: tzinfo | None = None
) -> float:
    """A Unix time. A bare duration counts back from `now`, or with `ahead` forward."""
    _refuse_months(text)
    cleaned = " ".join(text.upper().split())
    try:
        moment = _moment(cleaned, now, ahead, day_first, zone) if len(cleaned) < _LONGEST else -1
    except (ValueError, OSError, ArithmeticError, Warning):
        moment = -1
    if not 0 <= moment < _LATEST:
        examples = "2027-03-01, 2027-03-01T14:30Z, yesterday, last month, 14:30, now or 7d"
        raise UserError(f"{text[:_LONGEST]!r} is not a time such as {examples}")
    return moment


def parse_second(
    text: str, now: float, *, ahead: bool = False, day_first: bool | None = None, zone: tzinfo | None = None
) -> int:
    """`parse_time` in whole seconds, which are all that HTCondor's dates have."""
    return int(parse_time(text, now, ahead=ahead, day_first=day_first, zone=zone))


def _moment(text: str, now: float, ahead: bool, day_first: bool | None, zone: tzinfo | None) -> float:
    if text == "NOW":
        return now
    if found := re.fullmatch(r"(LAST|THIS|NEXT)[ _-](WEEK|MONTH|YEAR)", text):
        return _start_of(found[2], now, ["LAST", "THIS", "NEXT"].index(found[1]) - 1)
    length = text.removeprefix("-").removesuffix(" AGO")
    if (seconds := _duration(length)) is not None:
        return now + seconds if ahead and length == text else max(now - seconds, 0)
    if found := re.fullmatch(r"(\d+|AN?) ?(MO(?:NTH)?|Y(?:(?:EA)?R)?)S?", length):
        months = (int(found[1]) if found[1].isdigit() else 1) * (12 if found[2][0] == "Y" else 1)
        step = relativedelta(months=months if ahead and length == text else -months)
        return (datetime.fromtimestamp(now, zone) + step).timestamp()
    if re.fullmatch(r"(@\d+|\d{9,10})(\.\d+)?", text):
        return float(text.lstrip("@"))
    if re.fullmatch(r"[4-7]\d{4}([.,]\d+)?", text):
        since_epoch = timedelta(seconds=round(float(text.replace(",", ".")) * _UNITS["d"]))
        return (_SPREADSHEET_EPOCH + since_epoch).replace(tzinfo=zone).timestamp()
    return _calendar_time(_with_iso_date(text, now, day_first), zone)


def month_start(moment: float, months_on: int = 0) -> float:
    """The Unix time at which the local month of `moment` starts, or one that many months later."""
    day = date.fromtimestamp(moment)
    year, month = divmod(12 * day.year + day.month - 1 + months_on, 12)
    return datetime(year, month + 1, 1).timestamp()


def _start_of(unit: str, now: float, ahead: int) -> float:
    today = date.fromtimestamp(now)
    if unit == "WEEK":
        monday = today + timedelta(7 * ahead - today.weekday())
        return datetime(monday.year, monday.month, monday.day).timestamp()
    return month_start(now, ahead if unit == "MONTH" else 12 * ahead + 1 - today.month)


def _with_iso_date(text: str, now: float, day_first: bool | None) -> str:
    if found := re.fullmatch(r"(\d{4})[-/](\d\d?)|(\d\d?)[-/](\d{4})", text):
        return date(int(found[1] or found[4]), int(found[2] or found[3]), 1).isoformat()
    word, _, clock = f"TODAY {text}".partition(" ") if is_time_of_day(text) else text.partition(" ")
    if word in _DAYS_AHEAD and (not clock or is_time_of_day(clock)):
        return f"{date.fromtimestamp(now) + timedelta(_DAYS_AHEAD[word])} {clock}"
    return _DAY_AND_MONTH.sub(lambda match: _year_first(match, day_first), text, 1)


def is_time_of_day(text: str) -> bool:
    return bool(_TIME_OF_DAY.fullmatch(text))


def _calendar_time(text: str, zone: tzinfo | None) -> float:
    # dateutil reads UTC+2 as POSIX does, two hours behind. People mean ahead.
    text = re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", text)
    zones = {"UTC": tz.UTC, "Z": tz.UTC} if text.endswith("Z") else None
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # It only warns of a zone that it doesn't know.
        # It fills what is missing from a default, so two defaults must give one result. Only the day may be
        # missing, and a month then means its start.
        one, other = (
            parser.parse(text, default=default, tzinfos=zones)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 1))
        )
    return one.replace(tzinfo=one.tzinfo or zone).timestamp() if one == other else -1


def zone_named(text: str) -> tzinfo | None:
    """The zone in such as UTC, GMT+2 or Europe/Berlin. None for text that is no zone's name."""
    is_abbreviation = re.fullmatch(r"[A-Z]{2,3}T", text)
    if not (
        is_abbreviation or re.fullmatch(r"(?i:utc|gmt)([+-]\d\d?(:\d\d)?)?|[A-Z][a-z]{3,}(/[A-Z]\w+)+", text)
    ):
        return None
    zone = tz.gettz(text if "/" in text else text.upper())
    if zone is None:
        raise UserError(f"{text!r} is no known time zone; write it as UTC+2 or as Europe/Berlin")
    return zone


def _year_first(found: re.Match[str], day_first: bool | None) -> str:
    first, second, year = int(found[1]), int(found[3]), int(found[4])
    if year < 100 and found[2] != "." and day_first is None:
        raise UserError(f"in {found[0]!r} the year could be first or last: write it as YYYY-MM-DD")
    if day_first is None:
        day_first = order_of(found[0])
    if day_first is None and first != second:
        raise UserError(
            f"in {found[0]!r} either number could be the month: write it as YYYY-MM-DD, "
            "or, for `lease import`, give --date-order"
        )
    day, month = (first, second) if day_first else (second, first)
    return datetime(year if year > 99 else 2000 + year, month, day).strftime("%Y-%m-%d")


def order_of(text: str) -> bool | None:
    """True if a date can only have its day first, False if only its month, else None."""
    found = _DAY_AND_MONTH.search(text)
    if not found or (int(found[1]) > 12) == (int(found[3]) > 12):
        return None
    return int(found[1]) > 12


def show_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment)).replace(":00 ", " ")


def show_duration(seconds: float) -> str:
    """A duration in its two largest units, as in 3d 4h."""
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0s"
