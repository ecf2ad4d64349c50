"""Which devices a lease kept empty, and which runs kept its GPUs after it expired."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.names import machine_key
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.allocation.leases import GpuSet
from condor_gpu_monitor.pool.allocation.table import AllocationTable


def place_vacancies(table: AllocationTable) -> None:
    """Gives the leases' vacant time the cause `leased` in the table `unheld`."""
    database, devices = table.database, defaultdict(list)
    for device, machine, gpu_id, model, profile in database.rows(
        "SELECT device, machine, gpu_id, model, profile FROM devices"
    ):
        devices[machine_key(machine)].append((device, machine, Gpu(gpu_id, model=model, profile=profile)))
    for is_named in True, False:
        # Reservations that can have the same device share a scope, which is the id of one of them.
        scopes: dict[int, tuple[set[int], set[str]]] = {}
        scope_of: dict[str, int] = {}
        for number, it in enumerate(table.reservations):
            if it.gpu_set.is_named == is_named:
                on_host = devices[machine_key(it.lease.machine)]
                numbers = {number}
                fitting = {device for device, machine, gpu in on_host if it.gpu_set.fits(machine, gpu)}
                for scope in {scope_of[device] for device in fitting if device in scope_of}:
                    earlier, theirs = scopes.pop(scope)
                    numbers, fitting = numbers | earlier, fitting | theirs
                scopes[number] = numbers, fitting
                scope_of.update(dict.fromkeys(fitting, number))
        if scopes:
            placed = ((number, scope) for scope, (numbers, _) in scopes.items() for number in numbers)
            database.create_table("placed_reservations", "reservation INT, scope INT", placed)
            database.create_table("leased_devices", "device TEXT, scope INT", scope_of.items())
            database.execute_file(__package__, "sql/leased.sql")


def create_overstays(database: Database, leases: Sequence[Lease], until: float) -> None:
    """Creates `overstays`: the holder's runs that had a lease's GPUs when it expired, and went on."""
    expired = {lease.id: lease for lease in leases if lease.start < lease.expires == lease.end < until}
    rows: dict[int, tuple[str, int, int]] = {}
    if expired:
        hosts = (
            (lease.id, lease.machine.lower().partition(".")[0], lease.expires) for lease in expired.values()
        )
        database.create_table("expiries", "lease BIGINT, host TEXT, expires DOUBLE", hosts)
        room = {lease.id: [1.0] * len(lease.gpus) for lease in expired.values()}
        for number, holding, owner, group, part, machine, *gpu in database.stream(
            """SELECT lease, holding, owner, acct_group, part, machine, gpu_id, uuid, model, profile
            FROM holdings JOIN expiries ON host = split_part(lower(machine), '.', 1)
            WHERE started < expires AND expires < ended AND device NOTNULL AND NOT flocked
            ORDER BY expires DESC, lease, started, hash(global_job_id), position"""
        ):
            lease = expired[number]
            is_named = lease.counted_from >= lease.end
            for place, leased in enumerate(lease.gpus if lease.is_for(owner, group) else ()):
                is_free = holding not in rows and room[number][place] > 1e-3
                if is_free and GpuSet(lease.machine, (leased,), is_named).fits(machine, Gpu(*gpu)):
                    room[number][place] -= part
                    rows[holding] = str(holding), number, lease.expires
    database.create_table("overstays", "holding HUGEINT, lease BIGINT, expires DOUBLE", rows.values())
