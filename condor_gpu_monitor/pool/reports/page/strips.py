"""The page's opening picture: hours by cause over time, and a strip of time for each GPU."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.hours.causes import CAUSES
from condor_gpu_monitor.pool.reports.hours.table import HoursTable
from condor_gpu_monitor.pool.reports.page import charts

# These keep the page light. Only up to FEW_STRIPS are drawn thick, and name the holder of each step.
FEW_STRIPS, MOST_STRIPS, MOST_STEPS, MOST_CELLS = 100, 12_000, 250, 260_000
MOST_COLUMNS = 120
_DAY = 86400
_STEPS = 1, 10, 60, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200
_LETTERS = {cause: chr(ord("a") + number) for number, cause in enumerate(CAUSES)}
# The rows of `hours`, spread evenly over the steps. Whether jobs waited is decided for each step afterwards.
_PIECES = """(
    SELECT device, if(cause = 'free-with-demand', 'free', cause) AS cause, owner, step,
        seconds / (until - since)
        * (least(until, $origin + (step + 1) * $width) - greatest(since, $origin + step * $width)) AS seconds
    FROM (
        SELECT *, unnest(range(
            floor((since - $origin) / $width)::INT, ceil((until - $origin) / $width)::INT)) AS step
        FROM hours WHERE selected AND since >= $origin))"""


class Steps(NamedTuple):
    """Equal steps of time, of `width` seconds each, from the Unix time `origin`."""

    origin: float
    width: int
    number: int

    @classmethod
    def covering(cls, period: Period, most: int) -> Steps:
        """About `most` steps at most, of a round width, counted from a local midnight."""
        least = (period.until - period.since) / most
        width = next((it for it in _STEPS if it >= least), math.ceil(least / _DAY) * _DAY)
        midnight = datetime.combine(date.fromtimestamp(period.since), time()).timestamp()
        origin = period.since - (period.since - midnight) % width
        return cls(origin, width, math.ceil((period.until - origin) / width))

    def start(self, step: float) -> float:
        return self.origin + step * self.width

    def bound(self, sql: str) -> str:
        """The SQL with these steps in place of $origin and $width."""
        return sql.replace("$origin", f"{self.origin}::DOUBLE").replace("$width", f"{self.width}::DOUBLE")


class Strips(NamedTuple):
    """`data` is JSON for strips.js, in which a strip is its machine, model, GPU, steps and their owners.

    A step is a digit for the quarters of it that a job used, a letter for another cause, or a dot for none.
    """

    data: str
    note: str
    is_many: bool


def hours_over_time(found: HoursTable) -> charts.Plot | None:
    """A column for each day, or for some weeks or a part of a day where days would be too many or too few."""
    database, (since, until) = found.table.database, found.period
    if not 0 < since < until:
        return None
    amounts: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    if until - since <= 2 * _DAY:
        steps = Steps.covering(found.period, 48)
        starts = [datetime.fromtimestamp(steps.start(step)) for step in range(steps.number)]
        title, form = f"in each {show_duration(steps.width)}", "%H:%M" if steps.width >= 60 else "%H:%M:%S"
        names = [show_time(it.timestamp()) for it in starts]
        sums = database.rows(steps.bound(f"SELECT step, cause, fsum(seconds) FROM {_PIECES} GROUP BY ALL"))
        waited = _parts_with_demand(found, steps)
        for step, _, free in [it for it in sums if it[1] == "free" and waited.get(it[0])]:
            sums += [(step, "free-with-demand", free * waited[step]), (step, "free", -free * waited[step])]
    else:
        first = datetime.combine(date.fromtimestamp(since), time())
        days = (datetime.fromtimestamp(until - 1) - first).days + 1
        width = 1 if days <= MOST_COLUMNS else 7 * math.ceil(days / 7 / MOST_COLUMNS)
        starts = [first + timedelta(day) for day in range(0, days, width)]
        title, form = "by day" if width == 1 else f"in each {width} days", "%b %d" if days <= 366 else "%b %Y"
        names = [f"{it:%Y-%m-%d}" for it in starts]
        query = """SELECT (day::DATE - ?::DATE) // ?, cause, fsum(seconds) FROM hours
            WHERE selected AND day NOTNULL GROUP BY ALL"""
        sums = database.rows(query, names[0], width)
    for column, cause, seconds in sums:
        amounts[min(max(column, 0), len(starts) - 1)][cause] += seconds / 3600
    columns = [(f"{start:{form}}", name, amounts[n]) for n, (start, name) in enumerate(zip(starts, names))]
    return charts.columns_by_cause(f"GPU-hours by cause, {title}", columns)


def gpu_strips(found: HoursTable) -> Strips | None:
    """A strip for each GPU that was sampled or held. Each step shows the cause that had most of it."""
    database = found.table.database
    # A large pool of pilots may have seen more GPUs than a page can hold. Those seen for longest stay.
    devices = database.rows(
        f"""CREATE TABLE strips AS
        SELECT hash(device) AS strip, max(machine) AS machine, max(model) AS model, max(gpu) AS gpu,
            count(*) OVER () AS known
        FROM (
            SELECT device, machine, model_name AS model, gpu, since, until FROM {found.installed_devices()}
            WHERE {found.selects_all}
            UNION ALL
            SELECT device, machine, model_name, gpu, since, until FROM allocations
            WHERE selected AND NOT flocked)
        WHERE device NOTNULL GROUP BY device ORDER BY max(until) - min(since) DESC, strip LIMIT {MOST_STRIPS};
        FROM strips"""
    )
    if not devices or not 0 < found.period.since < found.period.until:
        return None
    steps = Steps.covering(found.period, min(MOST_STEPS, max(MOST_CELLS // len(devices), 31)))
    is_few = len(devices) <= FEW_STRIPS
    codes = {device[0]: bytearray(b"." * steps.number) for device in devices}
    holders = {strip: [0] * steps.number for strip in codes if is_few}
    owners: dict[str, int] = {"": 0}
    # A job's used and idle seconds compete with the other causes as one. The earlier cause wins a tie.
    query = f"""SELECT strip, step, arg_max(kind, rank), arg_max(used / total, rank), arg_max(holder, rank)
        FROM (
            SELECT hash(device) AS strip, step,
                if(cause = 'idle', 'used', cause)::ENUM{tuple(CAUSES)} AS kind,
                sum(seconds) AS total, sum(if(cause = 'used', seconds, 0)) AS used,
                total - enum_code(kind) / 1000 AS rank,
                {"coalesce(arg_max(owner, seconds), '')" if is_few else "NULL"} AS holder
            FROM {_PIECES}
            WHERE strip IN (SELECT strip FROM strips) AND step < {steps.number} AND seconds > 0
            GROUP BY strip, step, kind)
        GROUP BY ALL ORDER BY strip, step"""
    waited = _parts_with_demand(found, steps)
    for strip, step, cause, use, owner in database.stream(steps.bound(query)):
        cause = "free-with-demand" if cause == "free" and waited[step] > 0.5 else cause
        codes[strip][step] = ord(str(round(4 * use)) if cause == "used" else _LETTERS[cause])
        if is_few:
            holders[strip][step] = owners.setdefault(owner, len(owners))
    strips: list[list[Any]] = [
        [*map(printable, (machine, model or "Unknown model", gpu)), codes[strip].decode(), holders.get(strip)]
        for strip, machine, model, gpu, _ in devices
    ]
    strips.sort(key=lambda it: (it[1], _natural(it[0]), _natural(it[2])))
    times = [show_time(steps.start(step)) for step in range(steps.number + 1)]
    data = {
        "few": FEW_STRIPS,
        "causes": list(CAUSES.items()),
        "times": times,
        "owners": list(map(printable, owners)),
        "strips": strips,
    }
    known = devices[0][-1]
    which = "each GPU" if known == len(devices) else f"{len(devices):,} of the {known:,} GPUs"
    note = (
        f"There is a strip for {which}, from {times[0]} to {times[-1]}. "
        f"Each step of {show_duration(steps.width)} shows the cause that had most of it."
    )
    return Strips(json.dumps(data, separators=(",", ":")), note, not is_few)


def _parts_with_demand(found: HoursTable, steps: Steps) -> dict[int, float]:
    """For each step, the part of it in which any GPU job waited."""
    query = f"""SELECT step, lead(total) OVER (ORDER BY step) - total FROM (
        SELECT step, (waited + is_waiting * (edge - moment)) / $width AS total
        FROM (SELECT step, $origin + step * $width AS edge FROM range({steps.number + 1}) steps(step))
        ASOF JOIN waiting ON edge >= moment)"""
    return dict(found.table.database.rows(steps.bound(query)))


def _natural(name: str) -> list[Any]:
    """A sort key that puts node2 before node10."""
    return [it.zfill(20) if it.isdigit() else it for it in re.split(r"(\d+)", name)]
