"""Which slots keep each lease's GPUs. A slot's expressions can count only within that slot."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from condor_gpu_monitor.common.names import gpu_key
from condor_gpu_monitor.leases.enforcement.slots import SlotGpu, StartdGpus
from condor_gpu_monitor.leases.lease import Lease


class Placement(NamedTuple):
    lease: Lease
    device: SlotGpu

    @property
    def key(self) -> tuple[int, str]:
        return self.lease.id, self.device.id


def place_leases(
    leases: Iterable[Lease], node: StartdGpus, now: float, before: Collection[tuple[int, str]] = ()
) -> list[Placement]:
    """Choose the GPUs that each lease keeps. `before` has the keys of the last choice, which is preferred."""
    places: list[Placement] = []
    for lease in sorted(leases, key=lambda lease: (lease.is_count, lease.start, lease.id)):
        if lease.is_count:
            first = max(now, lease.start)
            overlapping = [it for it in places if it.lease.start < lease.end and first < it.lease.end]
            taken = {it.device.id for it in overlapping if it.lease.start <= first}
            chosen = _choose(lease, node, taken, {it.device.id for it in overlapping}, before)
        else:
            keys = {gpu_key(node.machine, gpu.id) for gpu in lease.gpus}
            chosen = {
                it.id
                for it in node.devices
                if keys & {gpu_key(node.machine, it.id), gpu_key(node.machine, it.uuid or it.id)}
            }
        places += [Placement(lease, device) for device in node.devices if device.id in chosen]
    return places


def _choose(
    lease: Lease,
    node: StartdGpus,
    taken: set[str],
    taken_later: set[str],
    before: Collection[tuple[int, str]],
) -> set[str]:
    """Pick a count lease's GPU ids: first those that the holder has, then the free ones handed out last."""

    def preference(device: SlotGpu) -> tuple[bool, ...]:
        is_held = any(map(lease.holder.includes, device.users))
        is_new = (lease.id, device.id) not in before
        return not is_held, device.offline, bool(device.users), device.id in taken_later, is_new

    like = [it for it in node.devices[::-1] if it.id not in taken and lease.gpus[0].is_like(it.kind)]
    return set(list(dict.fromkeys(it.id for it in sorted(like, key=preference)))[: len(lease.gpus)])
