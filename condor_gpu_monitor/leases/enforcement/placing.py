"""Which slots keep each lease's GPUs. A slot's expressions can count only within that slot."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from condor_gpu_monitor.leases.enforcement.slots import Device, Node
from condor_gpu_monitor.leases.lease import Lease, gpu_key


class Place(NamedTuple):
    lease: Lease
    device: Device

    @property
    def key(self) -> tuple[int, str]:
        return self.lease.id, self.device.id


def place_leases(
    leases: Iterable[Lease], node: Node, now: float, before: Collection[tuple[int, str]] = ()
) -> list[Place]:
    """`before` has the keys of the last places. A GPU that the node lacks gets no place."""
    places: list[Place] = []
    for lease in sorted(leases, key=lambda lease: (lease.is_count, lease.start, lease.id)):
        if lease.is_count:
            first = max(now, lease.start)
            rivals = [it for it in places if it.lease.start < lease.end and first < it.lease.end]
            taken = {it.device.id for it in rivals if it.lease.start <= first}
            chosen = _choose(lease, node, taken, {it.device.id for it in rivals}, before)
        else:
            keys = {gpu_key(node.machine, gpu.id) for gpu in lease.gpus}
            chosen = {
                it.id
                for it in node.devices
                if keys & {gpu_key(node.machine, it.id), gpu_key(node.machine, it.uuid or it.id)}
            }
        places += [Place(lease, device) for device in node.devices if device.id in chosen]
    return places


def _choose(
    lease: Lease, node: Node, taken: set[str], taken_later: set[str], before: Collection[tuple[int, str]]
) -> set[str]:
    """First those that the holder already has, then free ones. The startd hands out the last ones last."""

    def preference(device: Device) -> tuple[bool, ...]:
        is_held = any(map(lease.holder.includes, device.users))
        is_new = (lease.id, device.id) not in before
        return not is_held, device.offline, bool(device.users), device.id in taken_later, is_new

    like = [it for it in node.devices[::-1] if it.id not in taken and lease.gpus[0].is_like(it.kind)]
    return set(list(dict.fromkeys(it.id for it in sorted(like, key=preference)))[: len(lease.gpus)])
