"""A machine as its slots show it to leases: the devices that one can name, and whether it enforces them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from condor_gpu_monitor.common.attributes.reading import nested_ads, number
from condor_gpu_monitor.common.names import gpu_key, machine_key, same_machine
from condor_gpu_monitor.leases.lease import Kind, LeasedGpu, is_like
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.allocation.shares import whole_device


class Machine:
    """One machine's slots and devices. It has no slots if the pool doesn't know it."""

    def __init__(self, name: str, slots: Sequence[LiveSlot]) -> None:
        self.name, self.slots = name, slots

    @cached_property
    def by_key(self) -> dict[str, LeasedGpu]:
        """Each device, by the key of its id and of its UUID."""
        found: dict[str, LeasedGpu] = {}
        for gpu in (live.gpu for slot in self.slots for live in slot.gpus):
            for name in filter(None, (gpu.id, gpu.uuid)):
                key = gpu_key(self.name, name)[1]
                if key not in found or not found[key].model:
                    found[key] = whole_device(gpu)
        among = Counter(gpu.kind for gpu in {gpu.id: gpu for gpu in found.values()}.values())
        return {key: gpu._replace(among=among[gpu.kind]) for key, gpu in found.items()}

    @cached_property
    def gpus(self) -> list[LeasedGpu]:
        return list({gpu.id: gpu for gpu in self.by_key.values()}.values())

    def named(self, name: str) -> LeasedGpu | None:
        return self.by_key.get(gpu_key(self.name, name)[1])

    def at_index(self, index: int) -> list[LeasedGpu]:
        """The devices at an index of nvidia-smi's. A sliced board's index means all its slices."""
        every = (live for slot in self.slots for live in slot.gpus)
        ids = {live.gpu.id for live in every if number(live.status.get("Index")) == index}
        return [gpu for gpu in self.gpus if gpu.id in ids]

    def kinds_like(self, kind: Kind) -> dict[Kind, LeasedGpu]:
        """One device of each kind that is like `kind`.

        A model's variants count only if none has that very name.
        """
        same = {gpu.kind: gpu for gpu in self.gpus if is_like(kind, gpu.kind, True)}
        return same or {gpu.kind: gpu for gpu in self.gpus if is_like(kind, gpu.kind, False)}

    def as_now(self, leased: LeasedGpu) -> LeasedGpu:
        """The leased GPU with the kind that the slots give it, where that is unambiguous."""
        alike = list(self.kinds_like(leased.kind).values())
        found = self.named(leased.id) or (alike[0] if len(alike) == 1 else leased)
        return found._replace(id=leased.id, model=found.model or leased.model)

    @cached_property
    def offering(self) -> list[LiveSlot]:
        """Its static and partitionable slots, without those for backfill."""
        return [
            slot for slot in self.slots if not (slot.ad.get("dynamicslot") or slot.ad.get("backfillslot"))
        ]

    @property
    def full_name(self) -> str:
        return self.slots[0].machine

    @cached_property
    def claims(self) -> list[tuple[str | None, LiveSlot]]:
        """Each claimed GPU's id, with its slot."""
        return [(live.gpu.id, slot) for slot in self.slots if slot.claimed for live in slot.gpus]

    def kept_for(self, lease: int) -> set[str]:
        """The ids of the GPUs that stand for the lease in the slots that enforce it."""
        slots = (slot for slot in self.offering if slot.ad.get("gpusleasesenforced") is True)
        listed = (it for slot in slots for it in nested_ads(slot.ad.get("gpusleases")))
        return {name for it in listed if it.get("Lease") == lease for name in it.get("GPUs") or ()}

    @cached_property
    def enforces(self) -> bool:
        return any(slot.ad.get("gpusleasesenforced") is True for slot in self.offering)


class Machines:
    def __init__(self, slots: Iterable[LiveSlot]) -> None:
        self._by_host: defaultdict[str, list[LiveSlot]] = defaultdict(list)
        self._named: dict[str, Machine] = {}
        self.any_enforces = False
        for slot in slots:
            self._by_host[machine_key(slot.machine)].append(slot)
            self.any_enforces |= slot.ad.get("gpusleasesenforced") is True

    def named(self, name: str) -> Machine:
        """The machine with this short or full name."""
        if name not in self._named:
            slots = self._by_host.get(machine_key(name), ())
            self._named[name] = Machine(name, [slot for slot in slots if same_machine(slot.machine, name)])
        return self._named[name]

    @property
    def slots(self) -> list[LiveSlot]:
        return [slot for slots in self._by_host.values() for slot in slots]
