"""The names, labels and units of gpud 0.2.0's profiling metrics."""

from __future__ import annotations

from collections.abc import Iterator

from condor_gpu_monitor.common.model import METRICS
from condor_gpu_monitor.node.exporters.series import Family, Value, current_metrics
from condor_gpu_monitor.node.snapshot import Snapshot

_STEMS = {
    "sm_occupancy": "sm_occupancy",
    "integer_activity": "int_util",
    "tensor_activity": "any_tensor_util",
    "dfma_activity": "dfma_tensor_util",
    "hmma_activity": "hmma_tensor_util",
    "imma_activity": "imma_tensor_util",
    "fp64_activity": "fp64_util",
    "fp32_activity": "fp32_util",
    "fp16_activity": "fp16_util",
}
_FAMILIES = {
    name: Family(f"accelerator_nvidia_gpm_gpu_{stem}_percent", METRICS[name].description, 100)
    for name, stem in _STEMS.items()
}
_UPDATED = Family("accelerator_nvidia_gpm_last_update_unix_seconds", "When the counters were last read")


def values(snapshot: Snapshot, now: float) -> Iterator[Value]:
    updates = []
    for device in snapshot["devices"]:
        metrics = current_metrics(device, now)
        if device["vendor"] == "nvidia" and device["updated"] and metrics.keys() & _FAMILIES.keys():
            updates.append(device["updated"])
            for name, family in _FAMILIES.items():
                yield Value(family, {"gpu_id": device["id"]}, metrics.get(name))
    yield Value(_UPDATED, {}, max(updates, default=None))
