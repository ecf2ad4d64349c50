"""What the three sets of Prometheus names have in common."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from condor_gpu_monitor.node.snapshot import DeviceEntry, is_current


class Family(NamedTuple):
    name: str
    help: str
    factor: float = 1  # from the unit in model.METRICS to this family's
    kind: str = "gauge"


class Value(NamedTuple):
    """One series. It is left out where `number` is None, and so is a label that is None."""

    family: Family
    labels: Mapping[str, Any]
    number: float | None


def current_metrics(device: DeviceEntry, now: float) -> dict[str, float]:
    if not is_current(device["updated"], now):
        return {}
    return {name: value for name, value in device["metrics"].items() if math.isfinite(value)}


def nvidia_bus_id(pci_address: str | None) -> str | None:
    """Convert a PCI address from sysfs's 0000:3b:00.0 to NVML's 00000000:3B:00.0."""
    return pci_address and pci_address.upper().rjust(len("00000000:00:00.0"), "0")


def valid_text(value: object) -> str:
    """`value` as text, with escapes for the bytes that are not UTF-8, which no destination takes."""
    return str(value).encode(errors="backslashreplace").decode()
