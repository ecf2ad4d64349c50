"""The names, labels and units of NVIDIA's dcgm-exporter."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from condor_gpu_monitor.common.model import CHECKED_UP, METRICS
from condor_gpu_monitor.node.exporters.series import Family, Value, current_metrics, nvidia_bus_id
from condor_gpu_monitor.node.snapshot import DeviceEntry, Snapshot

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
    "memory_temperature": ("DEV_MEMORY_TEMP", 1),
    "power_instant": ("DEV_POWER_USAGE_INSTANT", 1),
    "pcie_replays": ("DEV_PCIE_REPLAY_COUNTER", 1),
    "remapped_corrected": ("DEV_CORRECTABLE_REMAPPED_ROWS", 1),
    "remapped_uncorrected": ("DEV_UNCORRECTABLE_REMAPPED_ROWS", 1),
    "remap_pending": ("DEV_ROW_REMAP_PENDING", 1),
    "remap_failed": ("DEV_ROW_REMAP_FAILURE", 1),
    "recovery_action": ("DEV_GET_GPU_RECOVERY_ACTION", 1),
    "clock_events": ("DEV_CLOCKS_EVENT_REASONS", 1),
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
_COUNTERS = ("energy", "ecc_uncorrected", "pcie_replays", "remapped_corrected", "remapped_uncorrected")
_FAMILIES = [
    (name, Family(f"DCGM_FI_{field}", METRICS[name].description, factor, kind))
    # Alerts use both the older and the newer name of the clock's events.
    for name, (field, factor) in [*_FIELDS.items(), ("clock_events", ("DEV_CLOCK_THROTTLE_REASONS", 1))]
    for kind in ["unknown" if name in _COUNTERS else "gauge"]
]
_XID = Family("DCGM_FI_DEV_XID_ERRORS", "Number of the latest Xid error")
_OF_THE_BOARD = ("power", "energy", *CHECKED_UP)
_NOT_UNDER_MIG = ("utilization", "memory_activity")


def values(snapshot: Snapshot, now: float) -> Iterator[Value]:
    """Yield the series as dcgm-exporter does: a board's for each slice, and a device's for each job."""
    for board, slices in _boards(snapshot):
        for device in slices or [board]:
            metrics = {**_own_metrics(device, now), **_board_metrics(board, now)}
            for job_id in [job["job_id"] for job in device["jobs"]] or [""]:
                labels = {**_labels(snapshot["host"], board, device), "hpc_job": job_id}
                yield from _series(labels, metrics, device["xids"] or board["xids"])


def values_once(snapshot: Snapshot, now: float) -> Iterator[Value]:
    """Yield the series with no figure repeated, so that sums over them are right."""
    for board, slices in _boards(snapshot):
        metrics = _board_metrics(board, now) if slices else _own_metrics(board, now)
        yield from _series(_labels(snapshot["host"], board, board), metrics, board["xids"])
        for device in slices:
            yield from _series(_labels(snapshot["host"], board, device), _own_metrics(device, now), [])


def _boards(snapshot: Snapshot) -> Iterator[tuple[DeviceEntry, list[DeviceEntry]]]:
    devices = [device for device in snapshot["devices"] if device["vendor"] == "nvidia"]
    for board in devices:
        if board["parent_id"] is None:
            yield board, [device for device in devices if device["parent_id"] == board["id"]]


def _own_metrics(device: DeviceEntry, now: float) -> dict[str, float]:
    left_out = _NOT_UNDER_MIG if device["parent_id"] or device["partitioned"] else ()
    return {name: value for name, value in current_metrics(device, now).items() if name not in left_out}


def _board_metrics(board: DeviceEntry, now: float) -> dict[str, float]:
    return {name: value for name, value in current_metrics(board, now).items() if name in _OF_THE_BOARD}


def _labels(host: str, board: DeviceEntry, device: DeviceEntry) -> dict[str, Any]:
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
    if device is not board:
        # The profile is the GPU instance's: 3g.40gb, where a part of it is 1c.3g.40gb.
        labels["GPU_I_PROFILE"] = re.sub(r"^\d+c\.", "", device["profile"] or "")
        labels["GPU_I_ID"] = device["instance_id"]
    return labels


def _series(labels: dict[str, Any], metrics: dict[str, float], xids: list[int]) -> Iterator[Value]:
    for name, family in _FAMILIES:
        yield Value(family, labels, metrics.get(name))
    for xid in xids[-1:]:
        yield Value(_XID, {**labels, "err_code": xid, "err_msg": xid_text(xid)}, xid)


# What the better-known Xids mean.
_XID_TEXTS = {
    (8,): "the GPU stopped processing",
    (11, 12, 25, 32): "a command stream was invalid or damaged",
    (13, 69): "a kernel raised an exception",
    (31,): "a kernel used a bad memory address",
    (43,): "a program's fault stopped its work on the GPU",
    (45,): "the driver cleaned up after a killed program or an earlier error",
    (46,): "the GPU timed out",
    (48,): "an uncorrected ECC error",
    (61, 62): "an internal controller stopped",
    (63,): "a faulty row or page of memory was marked for replacement",
    (64,): "a faulty row or page of memory could not be replaced",
    (68,): "the video decoder raised an exception",
    (74, 136, *range(144, 151), 155): "an NVLink error",
    (79,): "the GPU has fallen off the bus",
    (92,): "many corrected ECC errors",
    (94,): "a memory error that affected one program",
    (95,): "a memory error that may affect every program",
    (109,): "a context switch timed out",
    (110,): "a security fault",
    (119, 120): "the GPU's system processor failed or timed out",
    (140,): "an ECC error from which the driver could not recover",
    (143,): "the GPU failed to start",
    (154,): "the driver asks for another recovery action",
}


def xid_text(xid: int) -> str:
    return next(
        (text for xids, text in _XID_TEXTS.items() if xid in xids), f"see NVIDIA's catalogue for Xid {xid}"
    )
