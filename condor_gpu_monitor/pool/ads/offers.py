"""The GPUs that a pool offers to jobs, as matchmaking sees them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import gpu_ids, nested_ads, number, text
from condor_gpu_monitor.pool.ads.classads import Ad

OFFER_ATTRIBUTES = """
    Name DynamicSlot BackfillSlot TotalSlotCpus AssignedGPUs AvailableGPUs OfflineGPUs
    GPUs_DeviceName GPUs_GlobalMemoryMb
""".split()  # noqa: SIM905


class OfferedGpu(NamedTuple):
    model: str | None
    memory: float | None  # the MiB that `gpus_minimum_memory` is compared with


class Offer(NamedTuple):
    """What one job could have of a static or partitionable slot, were it free. None is not known."""

    gpus: list[OfferedGpu]
    cpus: float | None


def offers_of(slots: Iterable[Ad]) -> list[Offer]:
    """From ads with `OFFER_ATTRIBUTES`. A GPU that is in use is described only by its dynamic slot."""
    described, whole = {}, []
    for ad in slots:
        startd = str(ad.get("name")).partition("@")[2]
        for gpu in nested_ads(ad.get("availablegpus")):
            described[startd, text(gpu.get("Id"))] = OfferedGpu(
                text(gpu.get("DeviceName")), number(gpu.get("GlobalMemoryMb"))
            )
        if not (ad.get("dynamicslot") or ad.get("backfillslot")):
            whole.append((startd, ad))
    offers = []
    for startd, ad in whole:
        common = OfferedGpu(text(ad.get("gpus_devicename")), number(ad.get("gpus_globalmemorymb")))
        offline = gpu_ids(ad.get("offlinegpus"))
        ids = [name for name in gpu_ids(ad.get("assignedgpus")) if name not in offline]
        gpus = [described.get((startd, name), common) for name in ids]
        offers.append(Offer(gpus, number(ad.get("totalslotcpus"))))
    return offers
