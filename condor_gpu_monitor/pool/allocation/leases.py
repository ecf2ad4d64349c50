"""The tables that say which GPUs are leased, and which devices and jobs can fill each lease."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.names import gpu_key, machine_key, same_machine
from condor_gpu_monitor.leases.holder import holder
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.allocation.runs import device_names
from condor_gpu_monitor.pool.allocation.shares import gpu_name, whole_device
from condor_gpu_monitor.pool.history.coverage import Period

_same_machine = lru_cache(maxsize=1024)(same_machine)


class Reservation(NamedTuple):
    """One GPU that a lease names, or its GPUs of one kind while any of that kind will do."""

    lease: Lease
    gpus: list[LeasedGpu]
    period: Period
    is_named: bool


class Outage(NamedTuple):
    """A time in which a GPU was down, offline or in quarantine. Without `gpu`, its whole machine was."""

    machine: str
    gpu: Gpu | None
    since: float
    until: float


class _Place(NamedTuple):
    """A device as runs' ads describe it. Its `device` is None where they name only the machine."""

    id: int
    machine: str
    device: str | None
    gpu_name: str | None
    gpu: Gpu


def load_leases(
    database: Database, leases: Sequence[Lease], period: Period, outages: Iterable[Outage]
) -> list[Reservation]:
    """Creates `reservations`, `fitting_places`, `outages` and `job_holders`.

    Returns the reservations in the order of their ids, each with the model that runs saw on its devices.
    """
    reservations = [it for lease in leases for it in _reservations_of(lease, period)]
    reservations.sort(key=lambda it: (not it.is_named, it.lease.holder.precedence, it.lease.id))
    hosts = [machine_key(it.lease.machine) for it in reservations]
    places = _places(database, set(hosts))
    down_places = _load_outages(database, outages, set(hosts))
    fitting = [[place for place in places[host] if _fits(it, place)] for it, host in zip(reservations, hosts)]
    # Where a machine's leases each name a device, the devices are independent, which is far less work.
    joint = {
        host
        for it, host, found in zip(reservations, hosts, fitting)
        if not it.is_named or len({place.device for place in found if place.device}) > 1
    }
    rows, fits = [], []
    for number, (it, host, found) in enumerate(zip(reservations, hosts, fitting)):
        lease, own = it.lease, it.gpus[0]
        devices = [place for place in found if place.device]
        scope = host if host in joint else devices[0].device if devices else f"{host} {own.id}"
        down = [place for place in down_places[host] if _fits(it, place)]
        fits += [(number, place.id, scope) for place in (*found, *down)]
        seen = next((place.gpu for place in devices if place.gpu.model), None)
        gpu = whole_device(seen) if seen and not (own.model and (it.is_named or own.among)) else own
        reservations[number] = it._replace(
            gpus=[gpu._replace(id=each.id, among=own.among) for each in it.gpus]
        )
        machine = found[0].machine if found else lease.machine
        name = gpu_name((machine, own.id if it.is_named else "any"))
        name = devices[0].gpu_name if devices and it.is_named else name
        holders = lease.id, lease.owner, lease.group, lease.project, *lease.holder
        kind = gpu.model, gpu.profile, gpu.share, it.is_named, len(it.gpus), own.among
        rows.append((number, *holders, scope, machine, name, *kind, *it.period))
    database.create_table(
        "reservations",
        "reservation INT, lease BIGINT, owner TEXT, acct_group TEXT, project TEXT, holder_user TEXT, "
        "holder_group TEXT, scope TEXT, machine TEXT, gpu TEXT, model TEXT, profile TEXT, share DOUBLE, "
        "is_named BOOLEAN, gpus DOUBLE, among INT, since DOUBLE, until DOUBLE",
        rows,
    )
    database.create_table("fitting_places", "reservation INT, place UBIGINT, scope TEXT", fits)
    jobs = database.rows("SELECT DISTINCT owner, acct_group FROM period_runs")
    database.create_table(
        "job_holders",
        "owner TEXT, acct_group TEXT, job_user TEXT, job_group TEXT",
        ((*job, *holder(*job)) for job in jobs),
    )
    return reservations


def _load_outages(database: Database, outages: Iterable[Outage], hosts: set[str]) -> dict[str, list[_Place]]:
    """Creates `outages` for these hosts, and returns what was down on each, by the host's key."""
    places: dict[str, list[_Place]] = {host: [] for host in hosts}
    known: dict[tuple[str, Gpu | None], _Place] = {}
    rows = []
    for machine, gpu, since, until in outages:
        if (host := machine_key(machine)) in hosts and since < until:
            if (machine, gpu) not in known:
                device = device_names((machine, gpu.id or gpu.uuid or ""))[0] if gpu else None
                known[machine, gpu] = _Place(len(known), machine, device, None, gpu or Gpu())
                places[host].append(known[machine, gpu])
            place = known[machine, gpu]
            rows.append((place.id, place.device, machine, since, until))
    database.create_table(
        "outages", "place UBIGINT, device TEXT, machine TEXT, since DOUBLE, until DOUBLE", rows
    )
    return places


def _reservations_of(lease: Lease, period: Period) -> Iterator[Reservation]:
    named = Period(max(lease.start, period.since), min(lease.counted_from, period.until))
    if named.since < named.until:
        yield from (Reservation(lease, [gpu], named, True) for gpu in lease.gpus)
    counted = Period(max(lease.counted_from, period.since), min(lease.end, period.until))
    for kind in dict.fromkeys(gpu.kind for gpu in lease.gpus) if counted.since < counted.until else ():
        yield Reservation(lease, [gpu for gpu in lease.gpus if gpu.kind == kind], counted, False)


def _places(database: Database, hosts: set[str]) -> dict[str, list[_Place]]:
    """The devices that had runs on each of these hosts, by the host's key."""
    places: dict[str, list[_Place]] = {host: [] for host in hosts}
    for place, machine, device, name, *gpu in database.stream(
        "SELECT DISTINCT place, machine, device, gpu, gpu_id, uuid, model, profile, share FROM holdings "
        "WHERE machine IS NOT NULL AND NOT flocked ORDER BY ALL"
    ):
        if (host := machine_key(machine)) in places:
            places[host].append(_Place(place, machine, device, name, Gpu(*gpu)))
    return places


def _fits(reservation: Reservation, place: _Place) -> bool:
    """Whether a run on that device can fill the reservation."""
    leased, gpu = reservation.gpus[0], place.gpu
    if not _same_machine(reservation.lease.machine, place.machine):
        return False
    if not place.device:
        return True
    if not reservation.is_named:
        return leased.is_like((gpu.model, gpu.profile))
    names = {place.device.rpartition(" ")[2], gpu_key(place.machine, gpu.uuid or "")[1]}
    return gpu_key(place.machine, leased.id)[1] in names
