"""Builds the view `hours` on the allocation table and the archive's samples. The rules are under sql/."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import hours
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.table import AllocationTable, allocation_table
from condor_gpu_monitor.pool.archive import states
from condor_gpu_monitor.pool.archive.history import ArchiveHistory
from condor_gpu_monitor.pool.archive.sampling import sample_pool
from condor_gpu_monitor.pool.archive.states import SampleLog
from condor_gpu_monitor.pool.archive.store import Archive
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.reader import JobHistory
from condor_gpu_monitor.pool.reports.capacity.inventory import GpuInventory
from condor_gpu_monitor.pool.reports.hours.causes import SITE
from condor_gpu_monitor.pool.reports.hours.inventory import add_inventory
from condor_gpu_monitor.pool.reports.hours.leases import create_overstays, place_vacancies
from condor_gpu_monitor.pool.reports.sources import Sources

# The collector shows a job for at most this many seconds after its end: an ad's lifetime, and one sample.
LONGEST_LAG = 1200
_FOREVER = Period().finite().until
_INTERVAL = "STRUCT(since DOUBLE, until DOUBLE)"


class HoursTable(NamedTuple):
    """A database with the views `hours`, `installed` and `demand`, beside `allocations`."""

    table: AllocationTable
    period: Period  # what those views cover
    sampled: Period | None  # from the archive's first sample to its last
    statement: str  # where the installed GPUs are from
    selects_all: bool  # False under a constraint or some schedds' names, which select only jobs

    @property
    def is_sampled(self) -> bool:
        """Whether the archive had begun to sample the GPUs before the period's end."""
        return bool(self.sampled and self.sampled.since < self.period.until)

    def installed_devices(self) -> str:
        """The name of a table with the devices of the view `installed`, which is slow to query twice."""
        self.table.database.execute(
            "CREATE TABLE IF NOT EXISTS installed_devices AS FROM installed WHERE device NOTNULL"
        )
        return "installed_devices"


@contextmanager
def hours_table(
    sources: Sources,
    period: Period,
    leases: Sequence[Lease],
    inventory: GpuInventory | None,
    *,
    attributes: Sequence[str] = (),
    daily: bool = False,
    cuts: Iterable[float] = (),
    now: float,
) -> Iterator[HoursTable]:
    """Yields the table of a period. The keyword arguments are those of `allocation_table`.

    The inventory stands for the time before the first sample. With neither, the collector's GPUs do.
    """
    if sources.is_live:
        # Runs, leases and samples then all end at the same moment.
        now = int(now)
        period = period._replace(until=min(period.until, now))
    history = sources.history(period)

    # The table takes these two after it has read the history.
    def first_sample() -> Iterator[float]:
        yield from (_sampled(history) or ())[:1]

    def ends() -> Iterator[float]:
        yield from filter(None, _counted_period(history, now))

    with allocation_table(
        history,
        leases,
        attributes=attributes,
        daily=daily,
        cuts=chain(cuts, first_sample()),
        spanning=ends(),
        now=now,
    ) as table:
        database, counted, sampled = table.database, _counted_period(history, now), _sampled(history)
        selects_all = not (sources.constraint or sources.pool.names)
        database.set_variable("counted", _INTERVAL, counted._asdict())
        database.set_variable("selects_all", "BOOLEAN", selects_all)
        database.set_variable("site", "TEXT", SITE)
        database.set_variable("longest_lag", "DOUBLE", LONGEST_LAG)
        database.set_variable("read_schedds", "TEXT[]", [it.name for it in table.coverage.schedds()])
        if isinstance(history, ArchiveHistory) and sampled:
            statement = _read_samples(history.archive, table, counted, inventory)
            sampled_since = sampled.since
        else:
            statement, sampled_since = _read_collector(sources, table, counted, inventory)
        database.set_variable("sampled_since", "DOUBLE", sampled_since)
        database.execute_file(__package__, "sql/unheld.sql")
        table.coverage.notes += _unrecorded_warnings(table)
        if not table.has_reserved:
            table.coverage.notes.append("leased hours are not told from free ones, since runs may be missing")
        if table.reservations:
            place_vacancies(table)
        unsampled = Period(counted.since, min(counted.until, sampled_since))
        add_inventory(database, inventory.rows if inventory else (), unsampled)
        _take_out_unplaced_runs(table)
        create_overstays(database, leases, min(counted.until, now))
        database.execute_file(__package__, "sql/hours.sql")
        yield HoursTable(table, counted, sampled, statement, selects_all)


def _sampled(history: JobHistory) -> Period | None:
    if not isinstance(history, ArchiveHistory):
        return None
    log = history.samples()
    return Period(log.first, log.last) if log.first and log.last else None


def _counted_period(history: JobHistory, now: float) -> Period:
    """The report's period, in which an open end is the first or the last moment on record."""
    coverage, (since, until) = history.coverage, history.period
    known = [coverage.first_run, *(_sampled(history) or ()), *(it.last for it in coverage.schedds())]
    known = list(filter(math.isfinite, known))
    until = min(until, now) if math.isfinite(until) else max(known, default=0)
    return Period(min(max(since, 1) if math.isfinite(since) else min(known, default=until), until), until)


def _read_samples(
    archive: Archive, table: AllocationTable, counted: Period, inventory: GpuInventory | None
) -> str:
    """Creates the views `gpu_states` and `demand`, and returns the statement on the installed GPUs."""
    log, coverage = SampleLog.of(archive.manifest), table.coverage
    first, last = log.first or 0, log.last or 0
    around = Period(counted.since, counted.until + LONGEST_LAG)
    still_installed = states.stored_rows(archive, "gpu_states", Period(), only_open=True)
    table.database.execute(
        f"""CREATE VIEW gpu_states AS
        FROM ({states.gpu_rows(archive, around)})
        WHERE until > {around.since} AND since < {around.until} AND (since < until OR {last >= counted.until})
        UNION ALL BY NAME
        SELECT * EXCLUDE (detail, owners, claims) REPLACE (
            'unknown' AS state, 'unknown' AS condition, until AS since, {math.ceil(counted.until)} AS until)
        FROM ({still_installed}) WHERE {last < counted.until} AND NOT is_transient"""
    )
    _create_demand(table, states.stored_rows(archive, "demand", counted))
    coverage.notes += log.gap_sentences(counted)
    if counted.until - last > states.LONGEST_STEP and not log.failure:
        coverage.notes.append(f"the GPUs have not been sampled since {show_time(last)}")
    silent = "SELECT schedd, sum(until - since) FROM demand WHERE jobs IS NULL GROUP BY ALL ORDER BY ALL"
    coverage.notes += [
        f"the queue of {schedd} was not read for {hours(seconds / 3600)} hours, "
        "so jobs may have waited for free GPUs"
        for schedd, seconds in table.database.rows(silent)
    ]
    if counted.since >= first:
        return "The installed GPUs are the archive's."
    if inventory:
        return f"The installed GPUs are from {inventory.source} until {show_time(first)}, then the archive's."
    coverage.notes.append(
        f"the archive has sampled the GPUs only since {show_time(first)}, so before that only the hours "
        "of jobs and leases are counted: give --inventory, or a later --since"
    )
    return f"The installed GPUs are the archive's, from {show_time(first)}."


def _read_collector(
    sources: Sources, table: AllocationTable, counted: Period, inventory: GpuInventory | None
) -> tuple[str, float]:
    """Creates the views without samples. Returns the statement, and when devices are known from."""
    database, gpus = table.database, []
    try:
        gpus = (
            sample_pool(sources.pool).gpus
            if sources.pool.label and sources.has_pool and not inventory
            else []
        )
    except UserError as error:
        table.coverage.notes.append(str(error))
    ends = max(math.floor(counted.since), 1), math.ceil(counted.until)
    rows = [(it.absent("unknown"), *ends) for it in gpus if not it.is_transient]
    source = (
        f"FROM {states.rows_scan(database, 'gpu_states', rows)}" if rows else states.no_rows("gpu_states")
    )
    database.execute(f"CREATE TABLE gpu_states AS {source}")
    _create_demand(table, states.no_rows("demand"))
    rest = "With no samples in an archive, the time that no job or lease had is unknown."
    if rows:
        return f"The installed GPUs are those that the collector lists now. {rest}", 0
    if inventory:
        return f"The installed GPUs are those of {inventory.source}. {rest}", _FOREVER
    table.coverage.notes.append(
        "the installed GPUs are not known: keep an archive, or give --inventory or --pool"
    )
    return "Only the hours of jobs and leases are counted.", _FOREVER


def _create_demand(table: AllocationTable, query: str) -> None:
    since, until = "getvariable('counted').since", "getvariable('counted').until"
    table.database.execute(
        f"""CREATE VIEW demand AS
        SELECT * REPLACE (greatest(since, {since}) AS since, least(until, {until}) AS until)
        FROM ({query}) WHERE since < until AND until > {since} AND since < {until}"""
    )


def _unrecorded_warnings(table: AllocationTable) -> Iterator[str]:
    """One for each schedd or other pool whose jobs held GPUs by the samples, but not by the runs."""
    for cause, detail, seconds in table.database.rows(
        """SELECT cause, detail, sum(amount * share * (until - since)) AS seconds FROM unheld
        WHERE cause IN ('unrecorded', 'flocked-in') GROUP BY ALL ORDER BY seconds DESC"""
    ):
        why = "which flocked in" if cause == "flocked-in" else "whose runs the archive lacks"
        yield f"jobs {detail}, {why}, held GPUs for {hours(seconds / 3600)} GPU-hours that no bill has"


def _take_out_unplaced_runs(table: AllocationTable) -> None:
    database = table.database
    kinds = (
        "SELECT DISTINCT machine NOTNULL FROM holdings WHERE device IS NULL AND NOT flocked ORDER BY 1 DESC"
    )
    for (by_machine,) in database.rows(kinds):
        database.set_variable("by_machine", "BOOLEAN", by_machine)
        database.execute_file(__package__, "sql/unplaced.sql")
    # The samples show such a job for longer than it ran.
    database.execute(
        """UPDATE unheld SET cause = 'unknown', owner = NULL, acct_group = NULL, project = NULL,
        schedd = NULL, job_id = NULL WHERE cause = 'unplaced'"""
    )
