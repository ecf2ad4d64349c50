"""A startd's GPU slots, as far as leases need them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from condor_gpu_monitor.common.attributes.values import gpu_ids, nested_ads, parse_device_name, text
from condor_gpu_monitor.common.names import board_of
from condor_gpu_monitor.leases.holder import Holder, holder
from condor_gpu_monitor.leases.lease import Kind
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import nested_name, query_ads

_ATTRIBUTES = """
    Machine SlotID SlotType BackfillSlot State AssignedGPUs AvailableGPUs OfflineGPUs GPUs_DeviceName
    GPUsStatus RemoteUser AccountingGroup PslotRollupInformation
""".split()  # noqa: SIM905


class SlotGpu(NamedTuple):
    id: str
    uuid: str | None
    kind: Kind
    slot: int
    copies: int = 1  # how many jobs of that slot may share it
    offline: bool = False
    users: tuple[Holder, ...] = ()  # those who have claimed it


class StartdGpus(NamedTuple):
    """A startd's GPUs. Backfill slots are left out, since their jobs give way to the holder's."""

    machine: str
    devices: Sequence[SlotGpu]
    partitionable: frozenset[int]
    lists_free_gpus: bool = True
    has_rollup: bool = True  # whether a partitionable slot lists its dynamic slots' attributes


class SlotReader:
    def __init__(self, config: NodeConfig, startd_pid: int | None) -> None:
        self._config, self._startd_pid = config, startd_pid
        self._properties: set[str] = set()

    def read(self) -> StartdGpus:
        """Ask the startd for its GPUs, twice if any is new, since their properties are named by their ids."""
        ads = query_ads(self._config, [*_ATTRIBUTES, *self._properties], startd_pid=self._startd_pid)
        wanted = {nested_name(name) for ad in ads for name in gpu_ids(ad["assignedgpus"])}
        if wanted <= self._properties:
            return node_of(ads)
        self._properties |= wanted
        return self.read()


def node_of(ads: Sequence[Mapping[str, Any]]) -> StartdGpus:
    ads = [ad for ad in ads if ad.get("backfillslot") is not True]
    users: dict[tuple[int, str], list[Holder]] = {}
    for ad in ads:
        if ad.get("slottype") != "Partitionable" and text(ad.get("remoteuser")):
            # The user's part of an AccountingGroup reads as one more subgroup.
            user = holder(ad["remoteuser"], (text(ad.get("accountinggroup")) or "").partition("@")[0])
            for name in gpu_ids(ad["assignedgpus"]):
                users.setdefault((ad["slotid"], name), []).append(user)
    wholes = [ad for ad in ads if ad.get("slottype") != "Dynamic"]
    devices = []
    for ad in wholes:
        statuses = {status.get("Id"): status for status in nested_ads(ad.get("gpusstatus"))}
        for name, copies in Counter(gpu_ids(ad["assignedgpus"])).items():
            status, properties = statuses.get(name, {}), ad.get(nested_name(name).lower()) or {}
            seen = parse_device_name(text(properties.get("DeviceName")) or text(ad.get("gpus_devicename")))
            kind = board_of(text(status.get("Model")) or seen.model), status.get("Profile") or seen.profile
            offline, claims = name in gpu_ids(ad.get("offlinegpus")), users.get((ad["slotid"], name), ())
            devices.append(SlotGpu(name, status.get("Uuid"), kind, ad["slotid"], copies, offline, (*claims,)))
    partitionable = [ad for ad in wholes if ad.get("slottype") == "Partitionable"]
    return StartdGpus(
        str(ads[0].get("machine")) if ads else "",
        devices,
        frozenset(ad["slotid"] for ad in partitionable),
        all("availablegpus" in ad for ad in partitionable),
        all(ad.get("pslotrollupinformation") is True for ad in partitionable),
    )
