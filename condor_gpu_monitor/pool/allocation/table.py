"""Builds the allocation table from a history and leases. The rules are in the files under sql/."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from importlib.resources import files
from typing import NamedTuple, Protocol

from condor_gpu_monitor.common.inputs.times import month_start
from condor_gpu_monitor.common.names import group_key, owner_key, project_key
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.database import Database, temporary_database
from condor_gpu_monitor.pool.allocation.leases import Reservation, load_leases
from condor_gpu_monitor.pool.allocation.runs import json_rows, load_runs, load_timelines
from condor_gpu_monitor.pool.allocation.usual_jobs import usual_json_rows
from condor_gpu_monitor.pool.allocation.warnings import run_warnings
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.reader import JobHistory
from condor_gpu_monitor.pool.history.run import JobRun

FEW_LEASES = 100
_NAME_KEYS: dict[str, Callable[[str], str]] = {
    "owner": owner_key,
    "acct_group": group_key,
    "project": project_key,
    "machine": str.lower,
}


class StoredRuns(Protocol):
    """A source of runs that DuckDB reads by itself.

    If it has a method `outages`, which returns `Outage`s, then leases don't pay for those.
    """

    period: Period
    coverage: Coverage

    def create_runs(self, database: Database, attributes: Sequence[str]) -> bool | None:
        """Creates the relation `runs`, with the columns of `RunRow`, and the macro `with_timelines`.

        It completes `coverage`, and returns True if there are few runs.
        """


class AllocationTable(NamedTuple):
    """A database with the view `allocations`, whose columns sql/allocations.sql describes."""

    database: Database
    coverage: Coverage
    attributes: Sequence[str]  # the job attributes in the column `attributes`
    reservations: Sequence[Reservation]  # by their id in the table `reservations`
    has_reserved: bool  # False if leases have no rows, since runs on their GPUs may be missing
    lease_warnings: Mapping[int, str]  # by lease; they are in the coverage's notes too


@contextmanager
def allocation_table(
    history: JobHistory | StoredRuns,
    leases: Sequence[Lease] = (),
    *,
    attributes: Sequence[str] = (),
    daily: bool = False,
    cuts: Iterable[float] = (),
    spanning: Iterable[float] = (),
    charges: bool = True,
    now: float = math.inf,
) -> Iterator[AllocationTable]:
    """Reads the history through, and yields the table of its period.

    No row crosses the start of a local month, one of the Unix times `cuts` or, with `daily`, a midnight.
    The table of those spans also reaches the times `spanning`. Both are taken after the history is read.
    Without `charges` it is quicker to build, but the column `charged` is not to be used. Leases count up to
    `now`.
    """
    period, coverage = history.period, history.coverage
    past = period._replace(until=min(period.until, now))
    leases = [lease for lease in leases if past.overlap(lease.start, lease.end)]
    with temporary_database() as database:
        if hasattr(history, "create_runs"):
            has_few_runs = history.create_runs(database, attributes)
        else:
            has_few_runs = load_runs(database, history.converted_jobs(json_rows, attributes, usual_json_rows))
        is_small = bool(has_few_runs) and len(leases) < FEW_LEASES
        dated, has_suspensions = _survey_runs(database, leases, coverage, is_small)
        if charges or leases or has_suspensions:
            database.execute_file(__package__, "sql/sharing.sql")
        reservations, certain, crowded = [], None, {}
        if leases:
            certain = _certain_period(coverage, leases)
            outages = history.outages() if hasattr(history, "outages") else ()
            reservations = load_leases(database, leases, past, outages, certain)
            database.execute_file(__package__, "sql/leases.sql")
            crowded = _crowding_warnings(database)
            coverage.notes += crowded.values()
            if database.rows("SELECT 1 FROM holdings WHERE device IS NULL LIMIT 1"):
                database.execute_file(__package__, "sql/unknown_devices.sql")
            database.execute_file(__package__, "sql/vacancies.sql")
        _set_period(database, "certain", certain or Period(0, 0))
        leased = [end for it in reservations for end in it.period]
        dated += [min(max(end, certain.since), certain.until) for end in leased] if certain else []
        dated += spanning
        _load_spans(database, min(dated, default=0), max(dated, default=0), daily, cuts)
        database.execute_file(__package__, "sql/dividing.sql")
        if database.rows("SELECT 1 FROM pieces LIMIT 1"):
            load_timelines(database)
            database.execute_file(__package__, "sql/apportioning.sql")
        _create_views(database, "allocations", is_small)
        yield AllocationTable(
            database, coverage, attributes, reservations, bool(certain or not leases), crowded
        )


def visit_runs(history: JobHistory, attributes: Sequence[str], visit: Callable[[JobRun], None]) -> None:
    """Calls `visit` with each run in the period, and gives the coverage the allocation table's warnings."""

    def visited(runs: list[JobRun]) -> bytes:
        for run in runs:
            if run.start or history.period == Period():
                visit(run)
        return json_rows(runs)

    with temporary_database() as database:
        is_small = load_runs(database, map(visited, history.converted_jobs(list, attributes)))
        _survey_runs(database, (), history.coverage, is_small)


def _create_views(database: Database, step: str, as_tables: bool) -> None:
    """Runs a step. Few rows are quicker to store once than to plan again in each query that reads them."""
    sql = files(__package__).joinpath(f"sql/{step}.sql").read_text(encoding="utf-8")
    database.execute(sql.replace("CREATE VIEW", "CREATE TABLE") if as_tables else sql)


def _set_period(database: Database, name: str, period: Period) -> None:
    database.set_variable(name, "STRUCT(since DOUBLE, until DOUBLE)", period.finite()._asdict())


def _certain_period(coverage: Coverage, leases: Sequence[Lease]) -> Period | None:
    """The period in which a leased GPU with no run on record had none. It may begin before the first run."""
    whole_since = coverage.whole_since()
    coverage.first_run = min([coverage.first_run, *(it.start for it in leases if it.start >= whole_since)])
    return coverage.certain()


def _crowding_warnings(database: Database) -> dict[int, str]:
    crowded = "SELECT DISTINCT lease, machine FROM vacant_gpus WHERE may_be_crowded ORDER BY lease"
    return {
        lease: f"lease {lease} is charged as if other people's jobs left its GPUs free, since "
        f"{machine} was not in the collector when it was entered or at a `lease apply`"
        for lease, machine in database.rows(crowded)
    }


def _load_spans(database: Database, first: float, last: float, daily: bool, cuts: Iterable[float]) -> None:
    """Creates the table `spans`: the intervals, from `first` to `last`, at whose ends rows are divided."""
    starts = set()
    moment = month_start(first) if first else math.inf
    while moment <= last:
        starts.add(moment)
        moment = _next_midnight(moment) if daily else month_start(moment, 1)
    earliest = min(starts, default=math.inf)
    bounds = sorted({*starts, *(cut for cut in cuts if earliest < cut < moment), moment})
    database.create_table(
        "spans",
        "span INT, since DOUBLE, until DOUBLE, day TEXT, month TEXT",
        (
            (number, since, until, f"{date:%Y-%m-%d}" if daily else None, f"{date:%Y-%m}")
            for number, (since, until, date) in enumerate(
                zip(bounds, bounds[1:], map(datetime.fromtimestamp, bounds[:-1]))
            )
        ),
    )


def _next_midnight(moment: float) -> float:
    midnight = datetime.fromtimestamp(moment).replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    following = (midnight + timedelta(1)).timestamp()
    return following if following > moment else moment + 3600  # The clocks went back over midnight.


def _survey_runs(
    database: Database, leases: Sequence[Lease], coverage: Coverage, is_small: bool
) -> tuple[list[float], bool]:
    """Creates `holdings`, and reads the runs for their names and for the coverage's warnings.

    Returns the first and last times at which they held a GPU in the period, and whether any was suspended.
    """
    if is_small:
        database.plan_quickly()
    _set_period(database, "period", coverage.period)
    database.set_variable("is_bounded", "BOOLEAN", coverage.period != Period())
    _create_views(database, "holdings", is_small)
    [(first_run, since, until, has_suspensions, undated, in_ads, submitters)] = database.rows(
        """SELECT min(started), min(since), max(until), bool_or(has_suspensions),
            (SELECT count(*) FROM runs WHERE started = 0 AND position = 0 AND getvariable('is_bounded')),
            [list(owner), list(acct_group), list(project), (SELECT list(machine) FROM machines)],
            list(submitter)
        FROM (
            SELECT owner, acct_group, project, if(selected, submitter, NULL) AS submitter,
                min(nullif(started, 0)) AS started, min(since) FILTER (started > 0) AS since,
                max(until) FILTER (started > 0) AS until, bool_or(run_suspended > 0) AS has_suspensions
            FROM period_runs GROUP BY ALL)"""
    )
    coverage.first_run = min(coverage.first_run, first_run or math.inf)
    if undated:
        coverage.gaps.append(f"{undated} run(s) have no dates, and are left out")
    coverage.notes += [it for it in run_warnings(database) if it not in coverage.notes]
    _choose_spellings(database, in_ads, leases)
    coverage.notes += _joined_owners(filter(None, submitters or ()))
    return [since, until] if first_run else [], bool(has_suspensions)


def _choose_spellings(
    database: Database, in_ads: Sequence[list[str] | None], leases: Sequence[Lease]
) -> None:
    """Chooses one spelling for each name in the columns of `_NAME_KEYS`, preferring the ads'."""
    in_leases = [[getattr(it, name) for it in leases] for name in ("owner", "group", "project", "machine")]
    respelled = {}
    for (column, key), of_ads, of_leases in zip(_NAME_KEYS.items(), in_ads, in_leases):
        names = [*sorted(set(filter(None, of_leases))), *sorted(set(filter(None, of_ads or ())))]
        chosen = {key(name): name for name in names}
        respelled[column] = {name: chosen[key(name)] for name in names if chosen[key(name)] != name}
    database.set_variable(
        "spellings", f"STRUCT({', '.join(f'{it} MAP(TEXT, TEXT)' for it in respelled)})", respelled
    )


def _joined_owners(submitters: Iterable[str]) -> Iterator[str]:
    """A warning if users of different domains have one name."""
    accounts = defaultdict(set)
    for submitter in submitters:
        accounts[owner_key(submitter)].add(submitter.lower())
    if joined := sorted(" and ".join(sorted(names)) for names in accounts.values() if len(names) > 1):
        yield (
            f"users of one name in different domains count as one owner: {'; '.join(joined[:3])}"
            f"{'; ...' * (len(joined) > 3)}. `--by User` keeps them apart"
        )
