"""What an operator should know of a new lease: how it will be kept, and what is in its way."""

from __future__ import annotations

from collections.abc import Iterator

from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.reports.leases.devices import Machine

_MOST_JOBS = 10


def obstacles(lease: Lease, machine: Machine, now: float) -> Iterator[str]:
    alike = {gpu.id for gpu in machine.gpus if any(it.is_like(gpu.kind) for it in lease.gpus)}
    meant = alike if lease.is_count else {gpu.id for gpu in lease.gpus}
    usable = set(meant)
    for slot in machine.offering if machine.enforces else ():
        ids = _ids(slot)
        if ids & meant and slot.ad.get("partitionableslot"):
            usable |= ids & alike
    if usable != meant:
        yield (
            f"{lease.machine} can keep this lease only as a count: the holder will get {len(lease.gpus)} "
            "GPU(s) of the same model, but perhaps not these"
        )
    if machine.enforces:
        yield from _stranding(lease, machine, meant, alike)
    others = [
        slot
        for slot in machine.slots
        if slot.claimed and not slot.ad.get("backfillslot") and not lease.is_for(slot.owner, slot.group)
    ]
    in_the_way = [slot for slot in others if _ids(slot) & usable]
    missing = len(lease.gpus) - len(usable.difference(*map(_ids, in_the_way)))
    if in_the_way and missing > 0:
        jobs = [f"{f'job {it.job_id}' if it.job_id else 'a claim'} of {it.owner}" for it in in_the_way]
        more = f" and {len(jobs) - _MOST_JOBS} more" if len(jobs) > _MOST_JOBS else ""
        later = ", and may be when the lease begins" if lease.start > now else ""
        yield (
            f"{missing} of its GPUs {'is' if missing == 1 else 'are'} in use now{later}. No job is evicted, "
            f"so the holder may have to wait for {', '.join(jobs[:_MOST_JOBS])}{more}"
        )


def _ids(slot: LiveSlot) -> set[str]:
    return {live.gpu.id or "" for live in slot.gpus}


def _stranding(lease: Lease, machine: Machine, meant: set[str], alike: set[str]) -> Iterator[str]:
    slots = [slot for slot in machine.offering if _ids(slot) & meant]
    if any(slot.ad.get("partitionableslot") and _ids(slot) - alike for slot in slots):
        yield (
            f"this could strand other GPUs of {lease.machine}: a job is refused if the first free GPU that "
            "fits it is a kept one. Jobs that rule that model out with require_gpus still run"
        )
    static = [_ids(slot) for slot in slots if not slot.ad.get("partitionableslot")]
    is_partial = lease.is_count and len(lease.gpus) < len(alike)
    if any(ids - meant or (is_partial and len(ids) > 1) for ids in static):
        yield f"this could strand other GPUs of {lease.machine}: a static slot is kept with all its GPUs"
    startds = {slot.ad.get("myaddress") for slot in slots}
    if lease.is_count and len(startds) > 1:
        yield f"each startd of {lease.machine} will keep this count; name the GPUs instead"
