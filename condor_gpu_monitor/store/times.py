"""Times as people type them."""

from __future__ import annotations

import re
from datetime import datetime, time, timedelta

from condor_gpu_monitor.errors import UserError

_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-z]+)"
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,6})\d*)?)?"
_LONGEST = 64
_YEAR_10000 = 253_402_300_800


def parse_time(text: str, now: float) -> float:
    """Unix seconds. A time with no zone is local, and a day with no time is its midnight."""
    try:
        if len(text) > _LONGEST:
            raise ValueError(f"it is over {_LONGEST} characters long")
        seconds = _parse(" ".join(text.lower().split()), now)
        if seconds >= _YEAR_10000 - 86400:
            raise ValueError("it is too far ahead")
    except (ValueError, OverflowError, OSError) as error:
        raise UserError(f"cannot read the time {text[:_LONGEST]!r}: {error}") from None
    return max(seconds, 0.0)


def _parse(text: str, now: float) -> float:
    if text == "now":
        return now
    if re.fullmatch(r"(@\d+|\d{9,10})(\.\d+)?", text):
        return float(text.lstrip("@"))
    amounts = text.removeprefix("-").removesuffix(" ago")
    if re.fullmatch(rf"({_AMOUNT} ?)+", amounts):
        pairs = re.findall(_AMOUNT, amounts)
        if all(unit in _UNIT_SECONDS for _, unit in pairs):
            return now - sum(float(number) * _UNIT_SECONDS[unit] for number, unit in pairs)
    day_and_clock = (
        rf"(today|yesterday|\d{{4}}-\d\d-\d\d)?(?:(?:^|[ t]){_CLOCK})? ?(z|utc|[+-]\d\d(?::?\d\d)?)?"
    )
    match = re.fullmatch(day_and_clock, text)
    if not match or not (match[1] or match[2]):
        raise ValueError("try 90m, 2h, 3d, yesterday, 14:30, 2025-06-02 or 2025-06-02T14:30Z")
    day, hour, minute, second, fraction, zone = match.groups()
    offset = {"z": "+00", "utc": "+00"}.get(zone, zone)
    tz = datetime.strptime(offset.replace(":", "").ljust(5, "0"), "%z").tzinfo if offset else None
    if day and day[0].isdigit():
        date = datetime.fromisoformat(day).date()
    else:
        date = datetime.fromtimestamp(now, tz).date() - timedelta(days=day == "yesterday")
    clock = time(int(hour or 0), int(minute or 0), int(second or 0), int((fraction or "").ljust(6, "0")), tz)
    return datetime.combine(date, clock).timestamp()
