"""The GPU-hours that were held and idle over a period, by kind, as a query on the allocation table."""

from __future__ import annotations

import shlex
from collections import namedtuple
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, cast

from msgspec import json

from condor_gpu_monitor.common.tables.columns import Column, Row, Table, count_column, hours, money, to_hours
from condor_gpu_monitor.pool.allocation.runs import RunRow
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.billing.charges import ENERGY, Pricing, costs
from condor_gpu_monitor.pool.billing.cost import payer_among
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.grouping import Grouping, id_fields
from condor_gpu_monitor.pool.reports.idle.assessment import (
    ASSESSED_COLUMNS,
    DEFAULT_RULES,
    UNDERUSED,
    Assessment,
    IdleRules,
    assess,
)
from condor_gpu_monitor.pool.reports.idle.slot import KINDS
from condor_gpu_monitor.pool.reports.usage.report import HOURS_COLUMNS, usage_figures

# The columns of `findings`. A device of a run has a row only if some of its time is to be listed.
_FINDINGS = {
    "run": "BIGINT",
    "position": "BIGINT",
    "surplus_part": "DOUBLE",  # of its measured time
    "periods": "STRUCT(kind TEXT, since DOUBLE, until DOUBLE, seconds DOUBLE)[]",
    "device_kind": "TEXT",  # of the rest of its measured time
    "unmeasured_kind": "TEXT",
    "use": "DOUBLE",  # outside the idle periods
}
_AssessedRow = namedtuple("_AssessedRow", ASSESSED_COLUMNS)  # type: ignore[misc]
_LISTED_LAST = KINDS[KINDS.index("doubtful") :]


def idle_over_period(
    table: AllocationTable,
    grouping: Grouping,
    rates: Rates | None,
    source: Sequence[str],
    rules: IdleRules = DEFAULT_RULES,
    every_hour: bool = False,
    payer: str | None = None,
) -> Table:
    """A row for each kind and key. `source` is the options with which `report job` finds these jobs.

    With `rates`, the table must have been built with their `changes` as its cuts. `payer` is the bill's.
    """
    database, notes = table.database, table.coverage.notes
    findings = database.json_scan("findings", map(json.encode, _assess_runs(table, rules)), _FINDINGS)
    database.execute(f"CREATE OR REPLACE TABLE findings AS FROM {findings}")
    options = {"longer_than": rules.longer_than, "underused": UNDERUSED, "every_hour": every_hour}
    database.set_variable("idle", "STRUCT(longer_than DOUBLE, underused DOUBLE, every_hour BOOLEAN)", options)
    database.execute_file(__package__, "kinds.sql")
    keys, charges, rows = [*grouping.sql(table), "kind"], {}, []
    if rates:
        payer_key = Grouping([payer or payer_among(grouping)], grouping.depth).sql(table)[0]
        pricing = Pricing(table, rates, payer_key)
        charges = pricing.charges(keys, "idle_allocations")
        notes += [f"there is no rate for {it}, so some rows have no cost" for it in sorted(pricing.unpriced)]
    named = ", ".join(f"{key} AS key_{number}" for number, key in enumerate(keys))
    for found in database.stream(
        f"""SELECT COLUMNS('^key_'), sum(holders), fsum(seconds), fsum(held), fsum(used), fsum(idle),
            max((round(seconds, 3), name, coalesce(schedd, '')))
        FROM (
            SELECT {named}, run, coalesce(job_id, lease::TEXT) AS name, schedd,
                coalesce(stands_for, 1) AS holders, fsum(held + reserved) AS seconds,
                fsum(held) AS held, fsum(used) AS used, fsum(idle) AS idle
            FROM idle_allocations GROUP BY ALL)
        GROUP BY ALL"""
    ):
        key = found[: len(keys)]
        cost = None if key[-1] == "suspended" or key not in charges else sum(costs(charges[key])[:ENERGY])
        cells = grouping.cells(grouping.decoded(key))
        rows.append({**cells, "Cost": cost, **_row(found[len(keys) - 1 :], source)})

    def order(row: Row) -> tuple[Any, ...]:
        dates = [row[key.field] or "" for key in grouping.keys if key.name in ("month", "day")]
        names = [str(row[key.field]) for key in grouping.keys]
        return dates, row["Kind"] in _LISTED_LAST, -row["GPUHours"], KINDS.index(row["Kind"]), names

    notes += grouping.warnings(rows)
    if not table.has_reserved:
        notes.append("the hours in which leased GPUs had no job are not known, since runs may be missing")
    figures = [
        count_column("Count", "COUNT"),
        Column("GPUHours", "GPU-HOURS", hours),
        Column("Cost", "COST" if rates else None, money),
        Column("Worst", "WORST"),
        Column("Command", "COMMAND"),
        *(it if every_hour else it._replace(title=None) for it in HOURS_COLUMNS[1:4]),
        *map(Column, id_fields(None, "Worst")),
    ]
    columns = sorted(grouping.columns([Column("Kind", "KIND"), *figures]), key=lambda it: it.field != "Kind")
    return Table("Idle GPUs over the period", columns, sorted(rows, key=order), None, "No GPU was held idle.")


def _assess_runs(table: AllocationTable, rules: IdleRules) -> Iterator[Row]:
    """The rows of `findings` for the period's runs."""
    query = f"SELECT {', '.join(ASSESSED_COLUMNS)} FROM with_timelines('period_runs') WHERE selected"
    bad_timelines = 0
    # A run's rows must come together, but most runs have one, and sorting those would only take time.
    rows = chain.from_iterable(
        table.database.stream(f"{query} AND {which}")
        for which in ("gpus = run_gpus", "gpus != run_gpus ORDER BY run, position")
    )
    for _, devices in groupby(map(_AssessedRow._make, rows), attrgetter("run")):
        found = assess(cast("list[RunRow]", list(devices)), rules)
        bad_timelines += found.has_bad_timeline
        if found.periods or not found.is_sure or any(found.kinds) or any(it.surplus for it in found.devices):
            yield from _findings(found, table.coverage.period, rules)
    if bad_timelines:
        table.coverage.notes.append(
            f"{bad_timelines} run(s) have a timeline that is damaged, cut short or not their own, "
            "so it is set aside and their pauses are not seen"
        )


def _findings(found: Assessment, period: Period, rules: IdleRules) -> Iterator[Row]:
    """One run's rows of `findings`, without what lasts under `longer_than` within the period."""
    run = found.devices[0]

    def is_long(seconds: float, since: float = run.started, until: float = run.ended) -> bool:
        return until > since and period.overlap(since, until) * seconds / (until - since) >= rules.longer_than

    periods = [it._asdict() for it in found.periods if is_long(it.seconds, it.since, it.until)]
    lasted = is_long(run.run_measured)
    has_gap = not found.is_sure and is_long(run.run_seconds - run.run_suspended - run.run_measured)
    for gpu, kind in zip(found.devices, found.kinds):
        kinds = kind if lasted else None, "unmeasured" if has_gap else None
        if kind == "not-requested":
            kinds = (kind, kind) if is_long(run.run_seconds) else (None, None)
        row = run.run, gpu.position, gpu.surplus * lasted, [] if kind else periods, *kinds, found.use or None
        yield dict(zip(_FINDINGS, row))


def _row(found: Sequence[Any], source: Sequence[str]) -> Row:
    kind, count, seconds, held, used, idle, (_, name, schedd) = found
    job = ["report", "job", name, *(["--name", schedd] if schedd else []), *source]
    command = ["lease", "log", name] if kind == "reserved" else job
    return {
        **usage_figures([(held, used, idle, 0)]),
        "Kind": kind,
        "Count": int(count),
        "GPUHours": to_hours(seconds),
        "Worst": name,
        **id_fields(None if kind == "reserved" else name, "Worst"),
        "Command": shlex.join(["condor_gpu_monitor", *command]),
    }
