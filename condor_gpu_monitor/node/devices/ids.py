"""Finds the device that one of HTCondor's GPU ids names, where that is certain."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from condor_gpu_monitor.common.model import Device

_SHORT_LENGTH = len("GPU-01234567")
_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")
_UUID_START = re.compile(r"(?:gpu-)?(?:mig-)?(?:gpu-)?[0-9a-f]{8}(?:-[0-9a-f-]*)?|gpu-mig-[0-9a-f]{4}")
_INDEX_ID = re.compile(r"[A-Za-z_]+([0-9]{1,6})")
# ROCm calls every card without a serial number "XX", which HTCondor prints as hex.
_ANONYMOUS_AMD_ID = "gpu-58580000"


def own_ids(device: Device) -> list[str]:
    """The HTCondor ids that name the device with no help from a slot's properties."""
    short = [device.id[:_SHORT_LENGTH]] if device.id.startswith("GPU-") else []
    return list(dict.fromkeys([device.id, *short, *device.aliases]))


def resolve(
    condor_id: str, properties: Mapping[str, str], devices: Sequence[Device], stated: Mapping[str, str]
) -> Device | None:
    """Return the one device that an id names, or None.

    `properties` is the id's nested ad in the slot, and `stated` the admin's own mapping.
    """
    if condor_id in stated:
        return _only(_at_address(stated[condor_id], devices) or _named(stated[condor_id], devices))

    known = {name.lower(): str(value) for name, value in properties.items()}
    address = known.get("devicepcibusid", "")
    if _INDEX_ID.fullmatch(condor_id):
        return _by_index_id(condor_id, known.get("deviceuuid", ""), address, devices)

    # HTCondor keeps one set of properties for an id that it gave to two devices, so they can't settle it.
    named = _named(condor_id, devices)
    if named:
        return _only(named)
    # Only AMD's UUIDs can be ones that we don't know. Another's is of a device that has gone.
    return _only([device for device in _at_address(address, devices) if device.vendor == "amd"])


def _by_index_id(condor_id: str, uuid: str, address: str, devices: Sequence[Device]) -> Device | None:
    named = _named(uuid, devices)
    if len(named) == 1:
        return named[0]
    if condor_id.startswith("OCL"):
        candidates = _at_address(address, devices)
    elif address:
        candidates = _at_address(address, devices, through_hip=True)
        if len(candidates) > 1:
            candidates = _with_hip_ordinal(condor_id, candidates, devices)
    else:
        is_hip_id = condor_id.rstrip("0123456789") == "GPU" and not uuid
        candidates = _with_hip_ordinal(condor_id, devices, devices) if is_hip_id else []
    # An NVIDIA card with another UUID is not the one that HTCondor found at that address.
    return _only([device for device in candidates if not (uuid and device.vendor == "nvidia")])


def _with_hip_ordinal(
    condor_id: str, candidates: Sequence[Device], devices: Sequence[Device]
) -> list[Device]:
    # HTCondor numbers HIP's devices after CUDA's, and only it knows how many of those it counted.
    if any(device.vendor == "nvidia" for device in devices):
        return []
    alias = "GPU" + condor_id[len(condor_id.rstrip("0123456789")) :]
    return [device for device in candidates if alias in device.aliases]


def _only(devices: Sequence[Device]) -> Device | None:
    if len(devices) != 1:
        return None
    # All partitions of an AMD board have the board's UUID, so it names none of them.
    return None if devices[0].partitioned and devices[0].vendor == "amd" else devices[0]


def _named(name: str, devices: Sequence[Device]) -> list[Device]:
    """The devices that have this name, or a UUID that starts with it."""
    name = name.lower()
    exact = [device for device in devices if name in map(str.lower, (device.id, *device.aliases))]
    if exact or not _UUID_START.fullmatch(name):
        return exact
    if name.startswith(_ANONYMOUS_AMD_ID):
        return [
            device
            for device in devices
            if device.vendor == "amd" and device.parent_id is None and not _amd_uuid(device)
        ]
    start = name.replace("gpu-", "").replace("mig-", "")
    whole = [device for device in devices if _is_whole_gpu(device, start)]
    if whole and "mig-" not in name:
        return whole
    # CUDA gives a slice's UUID bare, and HTCondor then writes "GPU-" before it.
    return [device for device in devices if device.id.lower().startswith("mig-" + start)]


def _is_whole_gpu(device: Device, uuid_start: str) -> bool:
    if device.vendor != "amd":
        return device.id.lower().startswith("gpu-" + uuid_start)
    # Digits 5 to 8 are whatever the admin gave to -fix-hip-guid.
    uuid = _amd_uuid(device)
    return bool(uuid) and (uuid[:4] + uuid[8:]).startswith(uuid_start[:4] + uuid_start[8:])


def _amd_uuid(device: Device) -> str:
    return next((alias[4:] for alias in device.aliases if alias.startswith("GPU-")), "")


def _pci_numbers(address: str | None) -> tuple[int, ...]:
    match = _PCI_ADDRESS.fullmatch((address or "").lower())
    return tuple(int(part, 16) for part in match.groups() if part) if match else ()


def _at_address(address: str, devices: Sequence[Device], *, through_hip: bool = False) -> list[Device]:
    """The devices at a PCI address that a job can be given. One without a domain fits any."""
    wanted = _pci_numbers(address)

    def is_there(device: Device) -> bool:
        # HTCondor writes function 0 for every HIP device.
        end = -1 if through_hip and device.vendor == "amd" else None
        return _pci_numbers(device.pci_address)[-len(wanted) : end] == wanted[:end]

    return [device for device in devices if wanted and not device.partitioned and is_there(device)]
