"""The tables that say which GPUs are leased, and which devices and jobs can fill each lease."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.names import gpu_key, machine_key, same_machine
from condor_gpu_monitor.leases.holder import holder
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.allocation.runs import device_names
from condor_gpu_monitor.pool.allocation.shares import gpu_name, whole_device
from condor_gpu_monitor.pool.history.coverage import Period


@dataclass(eq=False)
class GpuSet:
    """One GPU that a lease names, or its GPUs of one kind while any of that kind will do.

    Successive leases mostly have the same sets, and share one object, so that it is matched only once.
    """

    machine: str
    gpus: tuple[LeasedGpu, ...]
    is_named: bool

    def fits(self, machine: str, gpu: Gpu | None) -> bool:
        """Whether that GPU is one of the set, or can stand for one. None is any GPU of that machine."""
        if not same_machine(self.machine, machine):
            return False
        if gpu is None:
            return True
        if self.is_named:
            names = (gpu_key(machine, name) for name in (gpu.id, gpu.uuid) if name)
            return gpu_key(machine, self.gpus[0].id) in names
        return self.gpus[0].is_like((gpu.model, gpu.profile))


class Reservation(Struct):
    """The time for which a lease has one set of GPUs."""

    lease: Lease
    gpu_set: GpuSet
    period: Period


class Outage(NamedTuple):
    """A time in which a GPU was down, offline or in quarantine. Without `gpu`, its whole machine was."""

    machine: str
    gpu: Gpu | None
    since: float
    until: float


class _Place(NamedTuple):
    """A device as runs' ads or outages describe it. Where they name only the machine, the rest is None."""

    id: int
    machine: str
    device: str | None
    gpu_name: str | None
    gpu: Gpu | None


def load_leases(
    database: Database,
    leases: Sequence[Lease],
    period: Period,
    outages: Iterable[Outage],
    certain: Period | None,
) -> list[Reservation]:
    """Creates `reservations`, `fitting_places`, `outages` and `job_holders`.

    Returns the reservations in the order of their ids, each with the model that runs saw on its devices.
    Leases outlast the history, so many have ended in a time of which nothing is known. Those get none.
    """
    outages = list(outages)
    known = _known_period(database, outages, certain)
    leases = [it for it in leases if it.end >= period.until or known.overlap(it.start, it.end)]
    reservations = list(_reservations(leases, period))
    set_ids: dict[GpuSet, int] = {}
    payers: dict[tuple[str, str | None, str | None], int] = {}
    rows = []
    for number, it in enumerate(reservations):
        payer = payers.setdefault((it.lease.owner, it.lease.group, it.lease.project), len(payers))
        rows.append((number, it.lease.id, payer, set_ids.setdefault(it.gpu_set, len(set_ids)), *it.period))
    _load_gpu_sets(database, list(set_ids), outages)
    database.create_table(
        "payers",
        "payer INT, owner TEXT, acct_group TEXT, project TEXT, holder_user TEXT, holder_group TEXT",
        ((number, *names, *holder(*names[:2])) for names, number in payers.items()),
    )
    database.create_table(
        "reserved", "reservation INT, lease BIGINT, payer INT, gpu_set INT, since DOUBLE, until DOUBLE", rows
    )
    database.execute(
        "CREATE TABLE reservations AS FROM reserved JOIN payers USING (payer) JOIN gpu_sets USING (gpu_set)"
    )
    jobs = database.rows("SELECT DISTINCT owner, acct_group FROM period_runs")
    database.create_table(
        "job_holders",
        "owner TEXT, acct_group TEXT, job_user TEXT, job_group TEXT",
        ((*job, *holder(*job)) for job in jobs),
    )
    return reservations


def _known_period(database: Database, outages: Sequence[Outage], certain: Period | None) -> Period:
    """From the first to the last moment of any run or outage, or at which the lack of a run is certain."""
    [of_runs] = database.rows("SELECT min(since), max(until) FROM period_runs WHERE started > 0")
    ends = [
        *filter(None, of_runs),
        *(certain or ()),
        *(end for it in outages for end in (it.since, it.until)),
    ]
    return Period(min(ends, default=0), max(ends, default=0))


def _reservations(leases: Sequence[Lease], period: Period) -> Iterator[Reservation]:
    """The reservations in the order in which jobs fill them: named GPUs first, and then by holder."""
    shared_set, precedence = cache(GpuSet), cache(lambda *names: holder(*names).precedence)

    @cache
    def sets_of(machine: str, gpus: tuple[LeasedGpu, ...], is_named: bool) -> list[GpuSet]:
        if is_named:
            return [shared_set(machine, (gpu,), True) for gpu in gpus]
        kinds = dict.fromkeys(gpu.kind for gpu in gpus)
        return [shared_set(machine, tuple(gpu for gpu in gpus if gpu.kind == kind), False) for kind in kinds]

    counted = []
    for lease in sorted(leases, key=lambda it: (precedence(it.owner, it.group), it.id)):
        since, until = max(lease.start, period.since), min(lease.end, period.until)
        counted_from = min(max(lease.counted_from, since), until)
        for gpu_set in sets_of(lease.machine, lease.gpus, True) if since < counted_from else ():
            yield Reservation(lease, gpu_set, Period(since, counted_from))
        for gpu_set in sets_of(lease.machine, lease.gpus, False) if counted_from < until else ():
            counted.append(Reservation(lease, gpu_set, Period(counted_from, until)))
    yield from counted


def _load_gpu_sets(database: Database, gpu_sets: Sequence[GpuSet], outages: Iterable[Outage]) -> None:
    """Creates `gpu_sets`, `fitting_places` and `outages`. Gives each set the model that runs saw."""
    hosts = [machine_key(it.machine) for it in gpu_sets]
    with_runs, with_outages = _places(database, set(hosts)), _load_outages(database, outages, set(hosts))
    fitting = [_fitting(it, with_runs[host]) for it, host in zip(gpu_sets, hosts)]
    # Where a machine's leases each name a device, the devices are independent, which is far less work.
    joint = {
        host
        for it, host, places in zip(gpu_sets, hosts, fitting)
        if not it.is_named or len({place.device for place in places if place.device}) > 1
    }
    rows, fits = [], []
    for number, (it, host, places) in enumerate(zip(gpu_sets, hosts, fitting)):
        down = _fitting(it, with_outages[host])
        it.gpus = _as_seen(it, places)
        gpu, devices = it.gpus[0], [place for place in places if place.device]
        scope = host if host in joint else devices[0].device if devices else f"{host} {gpu.id}"
        fits += [(number, place.id, scope) for place in (*places, *down)]
        machine = places[0].machine if places else it.machine
        name = gpu_name((machine, gpu.id if it.is_named else "any"))
        name = devices[0].gpu_name if devices and it.is_named else name
        kind = gpu.model, gpu.profile, gpu.share, gpu.among
        rows.append((number, scope, machine, name, it.is_named, len(it.gpus), *kind))
    database.create_table(
        "gpu_sets",
        "gpu_set INT, scope TEXT, machine TEXT, gpu TEXT, is_named BOOLEAN, gpus DOUBLE, "
        "model TEXT, profile TEXT, share DOUBLE, among INT",
        rows,
    )
    database.create_table("fitting_places", "gpu_set INT, place UBIGINT, scope TEXT", fits)


def _fitting(gpu_set: GpuSet, places: Iterable[_Place]) -> list[_Place]:
    return [place for place in places if gpu_set.fits(place.machine, place.gpu)]


def _as_seen(gpu_set: GpuSet, places: Iterable[_Place]) -> tuple[LeasedGpu, ...]:
    """The set's GPUs with their devices' model, where the lease has none, or a typed one for a count."""
    own = gpu_set.gpus[0]
    seen = next((place.gpu for place in places if place.gpu and place.gpu.model), None)
    like = whole_device(seen) if seen and not (own.model and (gpu_set.is_named or own.among)) else own
    return tuple(like._replace(id=gpu.id, among=own.among) for gpu in gpu_set.gpus)


def _places(database: Database, hosts: set[str]) -> dict[str, list[_Place]]:
    """The devices that had runs on each of these hosts, by the host's key."""
    places: dict[str, list[_Place]] = {host: [] for host in hosts}
    for place, machine, device, name, *facts in database.stream(
        "SELECT DISTINCT place, machine, device, gpu, uuid, model, profile, share FROM holdings "
        "WHERE machine IS NOT NULL AND NOT flocked ORDER BY ALL"
    ):
        if (host := machine_key(machine)) in places:
            # The id in `device` tells a pilot's CUDA0 from the machine's own.
            gpu = Gpu(device.rpartition(" ")[2], *facts) if device else None
            places[host].append(_Place(place, machine, device, name, gpu))
    return places


def _load_outages(database: Database, outages: Iterable[Outage], hosts: set[str]) -> dict[str, list[_Place]]:
    """Creates `outages` for these hosts, and returns what was down on each, by the host's key."""
    places: dict[str, list[_Place]] = {host: [] for host in hosts}
    known: dict[tuple[str, Gpu | None], _Place] = {}
    rows = []
    for machine, gpu, since, until in outages:
        if (host := machine_key(machine)) in hosts and since < until:
            if (machine, gpu) not in known:
                device = device_names((machine, gpu.id or gpu.uuid or ""))[0] if gpu else None
                known[machine, gpu] = _Place(len(known), machine, device, None, gpu)
                places[host].append(known[machine, gpu])
            place = known[machine, gpu]
            rows.append((place.id, place.device, machine, since, until))
    database.create_table(
        "outages", "place UBIGINT, device TEXT, machine TEXT, since DOUBLE, until DOUBLE", rows
    )
    return places
