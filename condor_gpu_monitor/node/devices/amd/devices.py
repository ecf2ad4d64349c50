"""What an AMD card and its partitions are, and what HTCondor calls them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from condor_gpu_monitor.common.model import MIB, Device
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.amd.kfd import KfdNode

# The MI250 and MI250X, whose two dies are two PCI devices.
_TWO_DIE_CHIPS = "1002:7408", "1002:740c"


def both_dies(card: sysfs.Card, sysfs_root: str) -> tuple[sysfs.Card, ...]:
    """Return the card and the other die of its package; empty if it has none, or that is not certain."""
    if card.pci_id not in _TWO_DIE_CHIPS:
        return ()
    dies = [other for other in sysfs.cards(sysfs_root) if other.pci_id == card.pci_id]
    if serial := sysfs.text(f"{card.path}/device/serial_number"):
        same = [die for die in dies if sysfs.text(f"{die.path}/device/serial_number") == serial]
        if len(same) == 2:
            return tuple(same)
    # The two are neighbours on the bus.
    if card not in dies or len(dies) % 2:
        return ()
    first = dies.index(card) // 2 * 2
    return tuple(dies[first : first + 2])


def nodes_of(card: sysfs.Card, nodes: Sequence[KfdNode]) -> list[KfdNode]:
    slot, _, function = card.pci_address.rpartition(".")
    in_slot = [node for node in nodes if node.pci_slot == slot]
    if sysfs.text(f"{card.path}/device/current_compute_partition") in ("", "SPX"):
        # Without partitions, the nodes of one slot are separate PCI functions.
        return [node for node in in_slot if str(node.function) == function][:1]
    return in_slot


def describe(card: sysfs.Card, number: int, nodes: Sequence[KfdNode], sysfs_root: str) -> list[Device]:
    """Return the card's Device, then one for each KFD node if there are several."""
    folder = f"{card.path}/device"
    # HTCondor numbers HIP's devices after CUDA's.
    ordinals_hold = not os.path.exists(f"{sysfs_root}/module/nvidia")
    ordinals = [
        (f"GPU{node.ordinal}",) if ordinals_hold and node.ordinal is not None else () for node in nodes
    ]
    total = sysfs.first_number([f"{folder}/mem_info_vram_total"], 2**44)
    board = Device(
        id=f"AMD-{card.pci_address}",
        model=sysfs.text(f"{folder}/product_name")[:80] or f"AMD GPU {card.pci_id}",
        vendor="amd",
        number=number,
        pci_address=card.pci_address,
        driver_version=sysfs.text(f"{sysfs_root}/module/amdgpu/version")[:80] or None,
        memory_total=total / MIB if total else sum(node.memory_total or 0 for node in nodes) or None,
        partitioned=len(nodes) > 1,
        aliases=_uuid_ids(card) + (ordinals[0] if len(nodes) == 1 else ()),
    )
    if not board.partitioned:
        return [board]
    mode = "".join(filter(str.isupper, sysfs.text(f"{folder}/current_compute_partition")))[:8]
    return [board] + [
        board._replace(
            id=f"{board.id}/{mode}{index}",
            memory_total=node.memory_total,
            share=node.dies / sum(each.dies for each in nodes),
            parent_id=board.id,
            profile=mode,
            partitioned=False,
            aliases=ordinals[index],
        )
        for index, node in enumerate(nodes)
    ]


def _uuid_ids(card: sysfs.Card) -> tuple[str, ...]:
    """The UUID that amd-smi, and discovery's -fix-hip-guid, make of the card's serial number."""
    serial = sysfs.text(f"{card.path}/device/unique_id").lower()
    if len(serial) > 16 or serial.strip("0123456789abcdef") or not serial.strip("0"):
        return ()
    serial = serial.zfill(16)
    return (f"GPU-{serial[:2]}ff{card.pci_id[-4:]:0>4}-0000-1000-80{serial[2:4]}-{serial[4:]}",)
