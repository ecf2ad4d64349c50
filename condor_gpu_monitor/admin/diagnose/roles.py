"""What a machine does in its pool, which decides what is checked."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from condor_gpu_monitor.common.reasons import Code

# By PCI vendor, the classes of its compute devices. Intel's of class 0x0300 only drive a screen, mostly.
_GPU_CLASSES = {"0x10de": ("0x03",), "0x1002": ("0x03", "0x12"), "0x8086": ("0x0380",)}
KNOBS = r"(^|\.)(DAEMON_LIST|STARTD_ADDRESS_FILE)$"


class Role(Code):
    EXECUTE = "an execute node"
    ACCESS_POINT = "an access point"
    CENTRAL_MANAGER = "a central manager"


_DAEMONS = {"STARTD": Role.EXECUTE, "SCHEDD": Role.ACCESS_POINT, "COLLECTOR": Role.CENTRAL_MANAGER}


def roles_of(knobs: Mapping[str, str], local_name: str = "") -> list[Role]:
    """The machine's roles, from the master's knobs. A startd that runs counts, whoever started it."""
    daemons = knobs.get("DAEMON_LIST", "").upper().replace(",", " ").split()
    if local_name or os.path.exists(knobs.get("STARTD_ADDRESS_FILE", "")):
        daemons.append("STARTD")
    return [role for daemon, role in _DAEMONS.items() if daemon in daemons]


def has_gpu_on_bus(sysfs: str) -> bool:
    """Whether the PCI bus has a GPU, with a driver or without."""
    for device in Path(sysfs).glob("bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if kind.startswith(_GPU_CLASSES.get(vendor, ())):
                return True
    return False
