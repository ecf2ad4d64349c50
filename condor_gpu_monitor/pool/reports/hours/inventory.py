"""An inventory as the installed GPUs of the time that has no samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from condor_gpu_monitor.common.attributes.reading import named_gpu
from condor_gpu_monitor.common.names import ModelPattern, machine_key, same_machine
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.inventory import Installed
from condor_gpu_monitor.pool.reports.capacity.matching import listed_as

_COLUMNS = "kind INT, machine TEXT, model TEXT, profile TEXT, gpus DOUBLE, since DOUBLE, until DOUBLE"
_Kind = tuple[str, ModelPattern]  # a machine in lower case, and a model that the inventory lists for it


def add_inventory(database: Database, rows: Iterable[Installed], period: Period) -> None:
    """Creates the table `inventory`, and adds the time that nobody held its GPUs to `unheld`.

    Machines and models are spelled as the runs on them spell them.
    """
    rows = [row for row in rows if period.overlap(*row.during)]
    kinds: dict[_Kind, int] = {}
    by_host = defaultdict(list)
    for row in rows:
        if _kind(row) not in kinds:
            kinds[_kind(row)] = len(kinds)
            by_host[machine_key(row.machine)].append(_kind(row))
    machines, models, matched = {}, defaultdict(set), []
    seen = """SELECT DISTINCT machine, model, profile, true FROM held_allocations WHERE machine NOTNULL
        UNION SELECT machine, model, profile, false FROM unheld WHERE device IS NULL ORDER BY 4"""
    for machine, model, profile, is_run in database.rows(seen) if rows else ():
        own = {it[1]: it for it in by_host[machine_key(machine)] if same_machine(it[0], machine)}
        machines.update({name: machine for name, _ in own.values() if is_run})
        # A GPU of no known model must still come out of its machine's hours.
        if pattern := listed_as(own, model, profile) if model else next(iter(own), None):
            matched.append((kinds[own[pattern]], machine, model, profile))
            models[pattern].update([model] if model and is_run and pattern.model != "*" else [])
    listed = []
    for row in rows:
        name, pattern = _kind(row)
        model = next(iter(models[pattern])) if len(models[pattern]) == 1 else row.model
        share = named_gpu(f"{model} MIG {pattern.profile}").share if pattern.profile else 1
        during = max(row.during.since, period.since), min(row.during.until, period.until)
        listed.append(
            (
                kinds[name, pattern],
                machines.get(name, row.machine),
                model,
                pattern.profile,
                row.gpus * share,
                *during,
            )
        )
    database.create_table("inventory", _COLUMNS, listed)
    if rows:
        distinct = {(kind, machine.lower(), *rest) for kind, machine, *rest in matched}
        database.create_table("inventory_kinds", "kind INT, machine TEXT, model TEXT, profile TEXT", distinct)
        database.execute_file(__package__, "sql/inventory.sql")


def _kind(row: Installed) -> _Kind:
    return row.machine.lower(), ModelPattern.of(row.model or "*")
