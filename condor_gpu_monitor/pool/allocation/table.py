"""Builds the allocation table from a history and leases. The rules are in the files under sql/."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import NamedTuple, Protocol

from condor_gpu_monitor.common.inputs.times import month_start
from condor_gpu_monitor.common.names import group_key, owner_key, project_key
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.database import Database, temporary_database
from condor_gpu_monitor.pool.allocation.leases import Reservation, load_leases
from condor_gpu_monitor.pool.allocation.runs import load_runs
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.reader import JobHistory
from condor_gpu_monitor.pool.history.run import JobRun

# JSON has no infinity, so this stands for an open end of a period.
_FOREVER = 1e18
_NAME_KEYS: dict[str, Callable[[str], str]] = {
    "owner": owner_key,
    "acct_group": group_key,
    "project": project_key,
    "machine": str.lower,
}


class StoredRuns(Protocol):
    """A source of runs that DuckDB reads by itself."""

    period: Period
    coverage: Coverage

    def create_runs(self, database: Database, attributes: Sequence[str]) -> None:
        """Creates the relation `runs`, with the columns of `RunRow`, and completes `coverage`."""


class AllocationTable(NamedTuple):
    """A database with the view `allocations`, whose columns sql/allocations.sql describes."""

    database: Database
    coverage: Coverage
    attributes: Sequence[str]  # the job attributes in the column `attributes`
    reservations: Sequence[Reservation]  # by their id in the table `reservations`
    has_reserved: bool  # False if leases have no rows, since runs on their GPUs may be missing


@contextmanager
def allocation_table(
    history: JobHistory | StoredRuns,
    leases: Sequence[Lease] = (),
    *,
    attributes: Sequence[str] = (),
    daily: bool = False,
    cuts: Iterable[float] = (),
    charges: bool = True,
    now: float = math.inf,
    each_run: Callable[[JobRun], JobRun] | None = None,
) -> Iterator[AllocationTable]:
    """Reads the history through, and yields the table of its period.

    No row crosses the start of a local month, one of the Unix times `cuts` or, with `daily`, a midnight.
    Without `charges` it is quicker to build, but the column `charged` is not to be used. Leases count up to
    `now`. `each_run` may look at each run as it is read, and returns the run to load.
    """
    period, coverage = history.period, history.coverage
    leases = [
        lease
        for lease in leases
        if Period(period.since, min(period.until, now)).overlap(lease.start, lease.end)
    ]
    with temporary_database() as database:
        if isinstance(history, JobHistory):
            history.timelines = True
            runs = history.runs(attributes)
            load_runs(database, map(each_run, runs) if each_run else runs)
        else:
            history.create_runs(database, attributes)
        _set_period(database, "period", period)
        database.execute_file(__package__, "sql/holdings.sql")
        if charges or leases or database.rows("SELECT 1 FROM period_runs WHERE run_suspended > 0 LIMIT 1"):
            database.execute_file(__package__, "sql/sharing.sql")
        reservations, certain = [], None
        if leases:
            certain = _certain_period(coverage, leases)
            reservations = load_leases(database, leases, period._replace(until=min(period.until, now)))
            database.execute_file(__package__, "sql/leases.sql")
            coverage.notes += _crowding_warnings(database)
        _set_period(database, "certain", certain or Period(0, 0))
        _load_spans(database, [it.period for it in reservations if certain], certain, daily, cuts)
        _unify_names(database, leases, coverage)
        database.execute_file(__package__, "sql/dividing.sql")
        if database.rows("SELECT 1 FROM pieces LIMIT 1"):
            database.execute_file(__package__, "sql/apportioning.sql")
        database.execute_file(__package__, "sql/allocations.sql")
        yield AllocationTable(database, coverage, attributes, reservations, bool(certain or not leases))


def _set_period(database: Database, name: str, period: Period) -> None:
    ends = {"since": max(period.since, -_FOREVER), "until": min(period.until, _FOREVER)}
    database.set_variable(name, "STRUCT(since DOUBLE, until DOUBLE)", ends)


def _certain_period(coverage: Coverage, leases: Sequence[Lease]) -> Period | None:
    """The period in which a leased GPU with no run on record had none. It may begin before the first run."""
    whole_since = coverage.whole_since()
    coverage.first_run = min([coverage.first_run, *(it.start for it in leases if it.start >= whole_since)])
    return coverage.certain()


def _crowding_warnings(database: Database) -> list[str]:
    crowded = "SELECT DISTINCT lease, machine FROM first_vacancies WHERE may_be_crowded ORDER BY lease"
    return [
        f"lease {lease} is charged as if other people's jobs left its GPUs free, since "
        f"{machine} was not in the collector when it was entered or at a `lease apply`"
        for lease, machine in database.rows(crowded)
    ]


def _load_spans(
    database: Database, leased: Sequence[Period], certain: Period | None, daily: bool, cuts: Iterable[float]
) -> None:
    """Creates the table `spans`: the intervals between the times at which rows are divided."""
    ends = list(database.rows("SELECT min(since), max(until) FROM period_runs WHERE started > 0")[0])
    ends += [min(max(end, certain.since), certain.until) for it in leased for end in it] if certain else []
    first, last = (pick(filter(None, ends), default=0) for pick in (min, max))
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


def _unify_names(database: Database, leases: Sequence[Lease], coverage: Coverage) -> None:
    """Chooses one spelling for each name, preferring the ads', and warns of owners that are joined."""
    columns = ", ".join(f"list(DISTINCT {column})" for column in _NAME_KEYS)
    *in_ads, submitters = database.rows(
        f"SELECT {columns}, list(DISTINCT submitter) FILTER (selected) FROM period_runs"
    )[0]
    in_leases = [[getattr(it, name) for it in leases] for name in ("owner", "group", "project", "machine")]
    respelled = {}
    for (column, key), of_ads, of_leases in zip(_NAME_KEYS.items(), in_ads, in_leases):
        names = [*sorted(set(filter(None, of_leases))), *sorted(filter(None, of_ads or ()))]
        chosen = {key(name): name for name in names}
        respelled[column] = {name: chosen[key(name)] for name in names if chosen[key(name)] != name}
    database.set_variable(
        "spellings", f"STRUCT({', '.join(f'{it} MAP(TEXT, TEXT)' for it in respelled)})", respelled
    )
    accounts = defaultdict(set)
    for submitter in filter(None, submitters or ()):
        accounts[owner_key(submitter)].add(submitter.lower())
    if joined := sorted(" and ".join(sorted(names)) for names in accounts.values() if len(names) > 1):
        coverage.notes.append(
            f"users of one name in different domains count as one owner: {'; '.join(joined[:3])}"
            f"{'; ...' * (len(joined) > 3)}. `--by User` keeps them apart"
        )
