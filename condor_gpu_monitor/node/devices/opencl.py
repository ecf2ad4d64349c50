"""Which device each of HTCondor's `OCL<n>` ids is, printed as JSON.

HTCondor publishes no address or UUID for them, so this repeats its enumeration. Run it as a process of its
own: it loads every vendor's OpenCL library, any of which may print, crash or hang.
"""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
import uuid
from collections.abc import Callable

# Discovery clears these before it enumerates.
_FILTERS = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_TYPE_GPU = 4
_NAME, _EXTENSIONS = 0x102B, 0x1030
_UUID, _PCI_BUS_INFO = 0x106A, 0x410F
_NVIDIA_BUS, _NVIDIA_SLOT, _NVIDIA_DOMAIN = 0x4008, 0x4009, 0x400A
_AMD_TOPOLOGY, _AMD_TOPOLOGY_IS_PCIE = 0x4037, 1


def _load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(
            "libOpenCL.so"
        )  # the name that HTCondor loads, which may be another vendor's loader
    except OSError:
        return ctypes.CDLL("libOpenCL.so.1")


def _handles(ask: Callable[..., int], *arguments: object) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint(0)
    if ask(*arguments, 0, None, ctypes.byref(count)) != 0 or not count.value:
        return []
    handles = (ctypes.c_void_p * count.value)()
    # After a failure here HTCondor still counts the devices, so they keep their places.
    ask(*arguments, count, handles, None)
    return [ctypes.c_void_p(handle) for handle in handles]


def _properties(library: ctypes.CDLL, device: ctypes.c_void_p) -> dict[str, str]:
    def info(name: int, size: int | None = None) -> bytes:
        buffer, used = ctypes.create_string_buffer(size or 65536), ctypes.c_size_t(0)
        failed = library.clGetDeviceInfo(
            device, name, ctypes.c_size_t(len(buffer)), buffer, ctypes.byref(used)
        )
        return b"" if failed or (size and used.value != size) else buffer.raw[: used.value]

    extensions = info(_EXTENSIONS).rstrip(b"\0").split()
    found = {"DeviceName": info(_NAME).partition(b"\0")[0].decode("ascii", "replace")}
    if b"cl_khr_device_uuid" in extensions and any(raw := info(_UUID, 16)):
        found["DeviceUuid"] = str(uuid.UUID(bytes=raw))
    if address := _pci_numbers(info, extensions):
        found["DevicePciBusId"] = "{:04x}:{:02x}:{:02x}.{:x}".format(*address)
    elif b"cl_amd_device_attribute_query" in extensions and (raw := info(_AMD_TOPOLOGY, 24)):
        kind, bus, slot, function = struct.unpack("=I17xBBB", raw)
        # This one has no domain, so the address is left without one.
        if kind == _AMD_TOPOLOGY_IS_PCIE:
            found["DevicePciBusId"] = f"{bus:02x}:{slot:02x}.{function:x}"
    return {name: value for name, value in found.items() if value}


def _pci_numbers(info: Callable[[int, int], bytes], extensions: list[bytes]) -> tuple[int, ...]:
    if b"cl_khr_pci_bus_info" in extensions and (raw := info(_PCI_BUS_INFO, 16)):
        return struct.unpack("=4I", raw)
    if b"cl_nv_device_attribute_query" in extensions:
        raw = b"".join(info(name, 4) for name in (_NVIDIA_DOMAIN, _NVIDIA_BUS, _NVIDIA_SLOT))
        if len(raw) == 12:
            domain, bus, slot = struct.unpack("=3I", raw)
            return domain, bus, slot >> 3, slot & 7
    return ()


def enumerate_gpus() -> dict[str, dict[str, str]]:
    library = _load()
    gpus = [
        device
        for platform in _handles(library.clGetPlatformIDs)
        for device in _handles(library.clGetDeviceIDs, platform, ctypes.c_uint64(_TYPE_GPU))
    ]
    return {f"OCL{index}": _properties(library, gpu) if gpu.value else {} for index, gpu in enumerate(gpus)}


def main() -> int:
    for name in _FILTERS:
        os.environ.pop(name, None)
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # what the libraries print must not mix with the answer
        try:
            json.dump(enumerate_gpus(), answer)
        except (OSError, AttributeError) as error:
            print(f"can't load OpenCL: {error}", file=sys.stderr)
            answer.write("{}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
