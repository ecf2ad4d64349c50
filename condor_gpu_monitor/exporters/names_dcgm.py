"""The names, labels and units of NVIDIA's dcgm-exporter."""

from __future__ import annotations

import re
from collections.abc import Iterator

from condor_gpu_monitor.exporters.series import Family, Value, current_metrics, nvidia_bus_id
from condor_gpu_monitor.model import METRICS
from condor_gpu_monitor.snapshot import DeviceEntry, Snapshot

# By metric: the field, and the factor to its unit.
_FIELDS = {
    "utilization": ("DEV_GPU_UTIL", 100),
    "memory_activity": ("DEV_MEM_COPY_UTIL", 100),
    "memory_used": ("DEV_FB_USED", 1),
    "memory_free": ("DEV_FB_FREE", 1),
    "memory_reserved": ("DEV_FB_RESERVED", 1),
    "memory_total": ("DEV_FB_TOTAL", 1),
    "temperature": ("DEV_GPU_TEMP", 1),
    "power": ("DEV_POWER_USAGE", 1),
    "sm_clock": ("DEV_SM_CLOCK", 1),
    "energy": ("DEV_TOTAL_ENERGY_CONSUMPTION", 1000),
    "ecc_uncorrected": ("DEV_ECC_DBE_VOL_TOTAL", 1),
    "graphics_activity": ("PROF_GR_ENGINE_ACTIVE", 1),
    "sm_activity": ("PROF_SM_ACTIVE", 1),
    "sm_occupancy": ("PROF_SM_OCCUPANCY", 1),
    "tensor_activity": ("PROF_PIPE_TENSOR_ACTIVE", 1),
    "bandwidth": ("PROF_DRAM_ACTIVE", 1),
    "fp64_activity": ("PROF_PIPE_FP64_ACTIVE", 1),
    "fp32_activity": ("PROF_PIPE_FP32_ACTIVE", 1),
    "fp16_activity": ("PROF_PIPE_FP16_ACTIVE", 1),
    "pcie_tx": ("PROF_PCIE_TX_BYTES", 1),
    "pcie_rx": ("PROF_PCIE_RX_BYTES", 1),
    "nvlink_tx": ("PROF_NVLINK_TX_BYTES", 1),
    "nvlink_rx": ("PROF_NVLINK_RX_BYTES", 1),
}
# The client library would add `_total` to a counter's name, so these are left without a type.
_COUNTERS = ("energy", "ecc_uncorrected")
_FAMILIES = {
    name: Family(
        f"DCGM_FI_{field}", METRICS[name].description, factor, "unknown" if name in _COUNTERS else "gauge"
    )
    for name, (field, factor) in _FIELDS.items()
}
_XID = Family("DCGM_FI_DEV_XID_ERRORS", "Number of the latest Xid error")
_OF_THE_BOARD = ("temperature", "power", "sm_clock", *_COUNTERS)
_NOT_UNDER_MIG = ("utilization", "memory_activity")


def values(snapshot: Snapshot, now: float) -> Iterator[Value]:
    devices = [device for device in snapshot["devices"] if device["vendor"] == "nvidia"]
    for board in devices:
        if board["parent_id"] is None:
            slices = [device for device in devices if device["parent_id"] == board["id"]]
            # A board with slices appears once for each of them, and not as itself.
            for device in slices or [board]:
                yield from _device_values(snapshot["host"], board, device, now)


def _device_values(host: str, board: DeviceEntry, device: DeviceEntry, now: float) -> Iterator[Value]:
    number = board["index"] if board["minor"] is None else board["minor"]
    labels = {
        "gpu": board["index"],
        "UUID": board["id"],
        "pci_bus_id": nvidia_bus_id(board["pci_address"]),
        "device": None if number is None else f"nvidia{number}",
        "modelName": board["model"],
        # Older dashboards use the first spelling, and newer ones the second.
        "Hostname": host,
        "hostname": host,
        "DCGM_FI_DRIVER_VERSION": board["driver_version"],
    }
    metrics = current_metrics(device, now)
    if device is not board:
        # The profile is the GPU instance's: 3g.40gb, where a part of it is 1c.3g.40gb.
        labels["GPU_I_PROFILE"] = re.sub(r"^\d+c\.", "", device["profile"] or "")
        labels["GPU_I_ID"] = device["instance_id"]
        metrics.update({k: v for k, v in current_metrics(board, now).items() if k in _OF_THE_BOARD})
    if device is not board or board["partitioned"]:
        metrics = {name: value for name, value in metrics.items() if name not in _NOT_UNDER_MIG}
    for job_id in [job["job_id"] for job in device["jobs"]] or [""]:
        held = {**labels, "hpc_job": job_id}
        for name, family in _FAMILIES.items():
            yield Value(family, held, metrics.get(name))
        for xid in (device["xids"] or board["xids"])[-1:]:
            yield Value(_XID, held, xid)
