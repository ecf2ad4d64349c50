"""One MIG slice, which is a compute instance inside a GPU instance."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pynvml

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import JOB_COUNTERS, Device, Reading, Span
from condor_gpu_monitor.node.devices.nvidia import gpm
from condor_gpu_monitor.node.devices.nvidia.counters import Counters
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, Unavailable
from condor_gpu_monitor.node.devices.nvidia.memory import Processes, read_memory

if TYPE_CHECKING:
    from condor_gpu_monitor.node.devices.nvidia.dcgm import Dcgm


# An empty GPU instance shows up to about 30 MiB used, and a context takes over 100.
_IDLE_INSTANCE_MIB = 64


class Place(NamedTuple):
    """A slice as enumeration finds it. Re-slicing reuses handles and ids, so only all of it names a slice."""

    uuid: str
    instance_id: int
    compute_id: int
    instance_size: int
    compute_size: int


def find_slices(board_handle: Any, most: int) -> dict[Place, Any]:
    """Return the NVML handle of each of a board's slices."""
    found = {}
    for index in range(most):
        calls = Calls()
        try:
            handle = calls.need("nvmlDeviceGetMigDeviceHandleByIndex", board_handle, index)
            sizes = calls.need("nvmlDeviceGetAttributes", handle)
            place = Place(
                calls.need("nvmlDeviceGetUUID", handle),
                calls.need("nvmlDeviceGetGpuInstanceId", handle),
                calls.need("nvmlDeviceGetComputeInstanceId", handle),
                sizes.gpuInstanceSliceCount,
                sizes.computeInstanceSliceCount,
            )
        except Unavailable:
            # A hole in the list, or a slice that is being destroyed.
            continue
        found[place] = handle
    return found


class Slice:
    def __init__(self, place: Place, handle: Any, board: Device, board_size: int) -> None:
        self.handle = handle
        self._place = place
        self._board = board
        self._calls = Calls()
        self._counters = Counters(self._calls, None, None, board)
        self._processes = Processes(self._calls, board.driver_version or "")
        self._counts_whole_instance = True
        self._siblings_were_active = False
        total = read_memory(self._calls, handle)[0].get("memory_total")
        name = self._calls.maybe("nvmlDeviceGetName", handle) or ""
        profile = name.partition(" MIG ")[2] or _profile(place, total)
        self.device = board._replace(
            id=place.uuid,
            model=f"{board.model} MIG {profile}",
            memory_total=total,
            share=min(1.0, place.compute_size / board_size),
            parent_id=board.id,
            profile=profile,
            instance_id=place.instance_id,
            partitioned=False,
            aliases=(f"MIG-{board.id}/{place.instance_id}/{place.compute_id}",),
        )

    @property
    def may_gain_gpm(self) -> bool:
        return self._counters.may_gain_gpm

    def start_counters(self, board_handle: Any, has_gpm: bool, dcgm: Dcgm | None) -> None:
        sample: Callable[[Any], float] | None = None
        if has_gpm and self._is_part_of_instance() and self._has_own_counters():
            self._counts_whole_instance = False
            sample = self._sample_own
        elif has_gpm:
            sample = partial(
                gpm.sample, self._calls, "nvmlGpmMigSampleGet", board_handle, self._place.instance_id
            )
        self._counters = Counters(self._calls, sample, dcgm, self._board, self._place.instance_id)

    def _is_part_of_instance(self) -> bool:
        return self._place.compute_size < self._place.instance_size

    def _has_own_counters(self) -> bool:
        buffer = self._calls.maybe("nvmlGpmSampleAlloc")
        if buffer is None:
            return False
        try:
            return self._sample_own(buffer) > 0
        except (Unavailable, TimeoutError):
            return False
        finally:
            pynvml.nvmlGpmSampleFree(buffer)

    def _sample_own(self, buffer: Any) -> float:
        return gpm.sample(self._calls, "nvmlGpmSampleGet", self.handle, buffer)

    def take_counters(
        self, thorough: bool, taken: dict[int, Any]
    ) -> tuple[dict[str, tuple[Span, ...]], dict[str, str]]:
        """Take the slice's profiling counters.

        `taken` holds this poll's counters by GPU instance, which its compute instances share.
        """
        if self._counters.source != "dcgm":
            return self._counters.take(thorough)
        if self._place.instance_id not in taken:
            taken[self._place.instance_id] = self._counters.take(thorough)
        spans, reasons = taken[self._place.instance_id]
        return dict(spans), dict(reasons)

    def memory_has_changed(self) -> bool:
        used = read_memory(self._calls, self.handle)[0].get("memory_used")
        return used is None or used != self._processes.memory_used

    def read_memory(self, list_anyway: bool = False) -> Reading:
        gauges, reason = read_memory(self._calls, self.handle)
        now = clock.now()
        self._processes.follow(self.handle, gauges.get("memory_used"), list_anyway)
        listed, processes = self._processes.listed, self._processes.all()
        if self._is_part_of_instance():
            # Each compute instance reports the memory of the whole GPU instance.
            own = [p for p, compute_id in (listed or {}).values() if compute_id == self._place.compute_id]
            gauges.pop("memory_used", None)
            if listed is not None and all(process.memory is not None for process in own):
                gauges["memory_used"] = sum(process.memory or 0.0 for process in own)
            else:
                reason = reason or "no-memory-figure"
            processes = None if listed is None else tuple(own)
        reasons = {"memory_used": reason} if reason else {}
        return Reading(self.device.id, now, {}, gauges, processes, self._counters.source, reasons)

    def read(self, thorough: bool, list_anyway: bool, taken: dict[int, Any]) -> Reading:
        memory = self.read_memory(list_anyway)
        spans, reasons = self.take_counters(thorough, taken)
        if self._is_part_of_instance() and (self._counts_whole_instance or self._counters.source == "dcgm"):
            self._discount_siblings(
                spans, reasons, self._processes.memory_used, memory.gauges.get("memory_used")
            )
        if "graphics_activity" in spans:
            spans["utilization"] = spans["graphics_activity"]
        if "graphics_activity" in reasons or not self._counters.source:
            reasons["utilization"] = reasons.get("graphics_activity", "no-counters")
        reasons.update(memory.reasons)
        return memory._replace(spans=spans, source=self._counters.source, reasons=reasons)

    def _discount_siblings(
        self,
        spans: dict[str, tuple[Span, ...]],
        reasons: dict[str, str],
        used: float | None,
        own: float | None,
    ) -> None:
        # Not every driver lists the siblings' processes here, but their contexts show in the memory.
        active = used is None or own is None or used - own > _IDLE_INSTANCE_MIB
        if self._counters.source and (active or self._siblings_were_active):
            spans.clear()
            reasons.update(dict.fromkeys(("graphics_activity", *JOB_COUNTERS), "shared"))
        elif self._counters.source:
            reasons.setdefault("graphics_activity", "part-of-instance")
        self._siblings_were_active = active

    def close(self) -> None:
        self._counters.close()


def _profile(place: Place, total: float | None) -> str:
    compute = f"{place.compute_size}c." if place.compute_size < place.instance_size else ""
    return f"{compute}{place.instance_size}g" + (f".{-int(-total // 1024)}gb" if total else "")
