"""Assigns the pool's GPUs to the leases that cover them now."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from condor_gpu_monitor.leases.lease import Lease, LeasedGpu
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.reports.leases.devices import Machine, Machines

# By a slot's machine and a GPU's id: the leases, the latest first, each with the GPU as it has it.
LeaseAssignment = dict[tuple[str, "str | None"], list[tuple[Lease, LeasedGpu]]]


def assign_leases(leases: Iterable[Lease], slots: Iterable[LiveSlot], now: float) -> LeaseAssignment:
    """Find the leases of each GPU.

    A lease that is enforced as a count gets the GPUs that its holder has, and while it is active, free ones.
    """
    machines = Machines(slots)
    begun = [
        it for it in leases if it.start <= now and it.start < it.end and machines.named(it.machine).slots
    ]
    begun.sort(key=lambda it: (it.end <= now, it.counted_from < it.end, -it.start))
    assignment: LeaseAssignment = defaultdict(list)
    taken: set[tuple[str, str]] = set()
    for lease in begun:
        machine = machines.named(lease.machine)
        if lease.counted_from < lease.end:
            found = _counted(lease, machine, taken, lease.end > now)
        else:
            found = ((it.id, gpu) for gpu in lease.gpus if (it := machine.named(gpu.id)))
        for name, gpu in found:
            taken.add((machine.full_name, name))
            assignment[machine.full_name, name].append((lease, gpu))
    return assignment


def _counted(
    lease: Lease, machine: Machine, taken: set[tuple[str, str]], is_active: bool
) -> Iterator[tuple[str, LeasedGpu]]:
    own = {name for name, slot in machine.claims if lease.is_for(slot.owner, slot.group)}
    if not (own or is_active):
        return
    busy = {name for name, _ in machine.claims}
    meant = machine.kept_for(lease.id) or {gpu.id for gpu in lease.gpus}
    usable = [it for it in machine.gpus[::-1] if it.id in own or (is_active and it.id not in busy)]
    usable.sort(key=lambda it: (it.id not in own, it.id not in meant))
    for gpu in lease.gpus:
        left = (it for it in usable if (machine.full_name, it.id) not in taken)
        if device := next((it for it in left if gpu.is_like(it.kind)), None):
            yield device.id, gpu
