"""What a job should request, and which of a pool's GPUs a request matches."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import gpu_ids, nested_ads, number, text
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.classads import Ad

MEMORY_MARGIN = 1.2
NEARLY_FULL = 0.95  # of a GPU's memory. A GPU also offers at least this part of its size to matchmaking.
CPUS_FULL = 0.8  # of the CPUs requested
UNKNOWN_MEMORY = "its memory is not known"
OFFER_ATTRIBUTES = """
    Name DynamicSlot BackfillSlot TotalSlotCpus AssignedGPUs AvailableGPUs OfflineGPUs
    GPUs_DeviceName GPUs_GlobalMemoryMb GPUs_Capability
""".split()  # noqa: SIM905
_PROPERTIES = "DeviceName", "GlobalMemoryMb", "Capability"


class Advice(NamedTuple):
    code: str
    text: str
    submit: str | None = None  # the line for the submit file

    def row(self) -> Row:
        return {"Code": self.code, "Text": self.text, "Submit": self.submit}


class Request(NamedTuple):
    gpus: int
    memory: int  # MiB on each GPU, or 0 for any
    cpus: int
    capability: tuple[float, float] = 0, math.inf  # the least and the most

    @property
    def lines(self) -> list[str]:
        memory = [memory_line(self.memory)] if self.memory else []
        return [f"request_gpus = {self.gpus}", *memory, f"request_cpus = {self.cpus}"]


def memory_line(mebibytes: int) -> str:
    # Some pools refuse a size that has no unit. HTCondor's MB is a MiB.
    return f"gpus_minimum_memory = {mebibytes}MB"


class Peak(NamedTuple):
    """A run's peak GPU memory and the size of the GPU that had it, in MiB. What is not known is 0."""

    memory: float = 0
    size: float = 0

    @property
    def is_full(self) -> bool:
        return self.memory >= NEARLY_FULL * self.size > 0

    @property
    def needed(self) -> int:
        """The MiB to request, with a margin that still matches a GPU of this size."""
        roomy = math.ceil(self.memory * MEMORY_MARGIN / 1024) * 1024
        return max(min(roomy, math.floor(NEARLY_FULL * self.size) or roomy), math.ceil(self.memory))


class OfferedGpu(NamedTuple):
    model: str | None
    memory: float | None  # the MiB that `gpus_minimum_memory` is compared with
    capability: float | None = None


class Offer(NamedTuple):
    """What one job could have of a static or partitionable slot, were it free. None is not known."""

    gpus: list[OfferedGpu]
    cpus: float | None
    ads: Sequence[Ad | None] = ()  # of its GPUs, as `require_gpus` sees them


class KnownGpus(NamedTuple):
    offers: Sequence[Offer]
    source: str  # "pool", or "files", which say only what kinds of GPU there are

    def larger_than(self, size: float) -> list[OfferedGpu]:
        """The kinds of GPU that have clearly more than `size` MiB, smallest first."""
        kinds = {gpu for offer in self.offers for gpu in offer.gpus if (gpu.memory or 0) * NEARLY_FULL > size}
        return sorted(kinds, key=_by_size)

    def matches(self, request: Request) -> list[Row]:
        """For each kind of GPU: how many there are, how many the request matches, and why not the rest."""
        counts: Counter[OfferedGpu] = Counter()
        matched: Counter[OfferedGpu] = Counter()
        causes = {}
        for offer in self.offers if request.gpus else ():
            unfit = [_why_unfit(gpu, request) for gpu in offer.gpus]
            of_slot = None
            if unfit.count(None) < request.gpus and self.source == "pool":
                of_slot = "too few in one slot"
            elif offer.cpus is not None and offer.cpus < request.cpus:
                of_slot = "too few CPUs in the slot"
            for gpu, cause in zip(offer.gpus, unfit):
                counts[gpu] += 1
                if cause or of_slot:
                    causes[gpu] = cause or of_slot
                else:
                    matched[gpu] += 1
        fields = "Model", "Memory", "GPUs", "Matching", "WhyNot"
        return [
            dict(zip(fields, (gpu.model, gpu.memory, counts[gpu], matched[gpu], causes.get(gpu))))
            for gpu in sorted(counts, key=_by_size)
        ]


def _by_size(gpu: OfferedGpu) -> tuple[float, str]:
    return gpu.memory or 0, gpu.model or ""


def _why_unfit(gpu: OfferedGpu, request: Request) -> str | None:
    if (gpu.memory or 0) < request.memory:
        return "too little memory" if gpu.memory else UNKNOWN_MEMORY
    least, most = request.capability
    is_unfit = gpu.capability and not least <= gpu.capability <= most
    return f"its capability is {gpu.capability:g}" if is_unfit else None


def offers_of(slots: Iterable[Ad]) -> list[Offer]:
    """What the slots offer, from ads with `OFFER_ATTRIBUTES`.

    A GPU that is in use is described only by its dynamic slot.
    """
    by_id: dict[tuple[str, str | None], Ad] = {}
    whole, offers = [], []
    for ad in slots:
        startd = str(ad.get("name")).partition("@")[2]
        by_id.update(((startd, text(gpu.get("Id"))), gpu) for gpu in nested_ads(ad.get("availablegpus")))
        if not (ad.get("dynamicslot") or ad.get("backfillslot")):
            whole.append((startd, ad))
    for startd, ad in whole:
        offline = gpu_ids(ad.get("offlinegpus"))
        ads = [by_id.get((startd, name)) for name in gpu_ids(ad.get("assignedgpus")) if name not in offline]
        common = {name: ad.get(f"gpus_{name.lower()}") for name in _PROPERTIES}
        values = (map((own or common).get, _PROPERTIES) for own in ads)
        gpus = [OfferedGpu(text(model), number(mib), number(capability)) for model, mib, capability in values]
        offers.append(Offer(gpus, number(ad.get("totalslotcpus")), ads))
    return offers
