"""A device's memory, and the processes that hold it."""

from __future__ import annotations

import os
import struct
from typing import Any

import pynvml

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import MIB, GpuProcess
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, Unavailable

# Read at every poll, and pynvml takes longer over each field than the driver over the call.
_MEMORY_V2 = struct.Struct("8xQQQQ")
_LARGEST_BYTES = 1 << 45
_LARGEST_PID = 1 << 22
_LIST_EVERY = 60.0


def read_memory(calls: Calls, handle: Any) -> tuple[dict[str, float], str | None]:
    """The memory gauges, or the reason for their absence."""
    try:
        memory = calls.need("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
        total, reserved, free, used = _MEMORY_V2.unpack_from(memory)
        gauges = {"memory_reserved": reserved / MIB}
    except Unavailable as missing:
        if missing.reason != "no-counters":
            return {}, missing.reason
        # Version 1 counts the reserve as used. Accounting takes it off with the idle baseline.
        try:
            memory, gauges = calls.need("nvmlDeviceGetMemoryInfo", handle), {}
        except Unavailable as missing:
            return {}, "no-memory-figure" if missing.reason == "no-counters" else missing.reason
        total, free, used = memory.total, memory.free, memory.used
    if not used <= total < _LARGEST_BYTES or not total:
        return {}, "bad-values" if total else "no-memory-figure"
    gauges.update(memory_used=used / MIB, memory_total=total / MIB, memory_free=min(free, total) / MIB)
    return gauges, None


def has_numa_memory(calls: Calls, handle: Any) -> bool:
    """Whether the GPU's memory is a NUMA node, as on a GH200. The kernel then keeps file cache in it."""
    return calls.maybe("nvmlDeviceGetNumaNodeId", handle) is not None


def _is_there(pid: int) -> bool:
    return os.access(f"/proc/{pid}", os.F_OK)


class Processes:
    """A device's processes. Listing them takes four calls, so it waits for a sign of change."""

    def __init__(self, calls: Calls, driver_version: str) -> None:
        self.listed: dict[int, tuple[GpuProcess, int]] | None = None
        self.memory_used: float | None = None  # of the device, when they were listed
        self._calls, self._driver_version = calls, driver_version
        self._listed_at = 0.0

    def are_as_listed(self, memory_used: float | None) -> bool:
        """Whether the last list still holds. Of several processes, one may take what another has freed."""
        if (
            self.listed is None
            or len(self.listed) > 1
            or memory_used is None
            or memory_used != self.memory_used
        ):
            return False
        return clock.now() - self._listed_at < _LIST_EVERY

    def follow(self, handle: Any, memory_used: float | None, anyway: bool) -> bool:
        """List the processes again if there is a sign of change, and return whether it did."""
        # A process may have taken the place of one that has ended, with just as much memory.
        if not anyway and self.are_as_listed(memory_used) and all(map(_is_there, self.listed or ())):
            return False
        self.listed = _list_processes(self._calls, handle, self._driver_version)
        self.memory_used, self._listed_at = memory_used, clock.now()
        return True

    def all(self) -> tuple[GpuProcess, ...] | None:
        return None if self.listed is None else tuple([process for process, _ in self.listed.values()])


def _list_processes(
    calls: Calls, handle: Any, driver_version: str
) -> dict[int, tuple[GpuProcess, int]] | None:
    """By pid, each process and its compute instance. None if they can't be listed."""
    # Drivers 535.43 to 535.86 gave version 3 another row size, which garbles all pids but the first.
    versions = (
        ("_v2",) if "535.43" <= driver_version < "535.98" and driver_version[6:7] == "." else ("_v3", "_v2")
    )
    found: dict[int, tuple[GpuProcess, int]] = {}
    for kind in "Compute", "Graphics", "MPSCompute":
        lists = (calls.maybe(f"nvmlDeviceGet{kind}RunningProcesses{version}", handle) for version in versions)
        rows = next((rows for rows in lists if rows is not None), None)
        if rows is None and kind == "Compute":
            return None
        for row in rows or ():
            if 0 < row.pid <= _LARGEST_PID:
                size = row.usedGpuMemory
                memory = size / MIB if size is not None and size < _LARGEST_BYTES else None
                # A process with two kinds of context is listed twice, with all its memory each time.
                if row.pid in found and (found[row.pid][0].memory or 0) > (memory or 0):
                    memory = found[row.pid][0].memory
                found[row.pid] = (
                    GpuProcess(row.pid, memory, None, kind == "MPSCompute"),
                    row.computeInstanceId,
                )
    return found
