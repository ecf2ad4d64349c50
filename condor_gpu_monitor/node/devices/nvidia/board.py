"""Reads one NVIDIA board, whole or in MIG slices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import pynvml

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, Device, Expectation, Reading, Span
from condor_gpu_monitor.node.devices.nvidia import gpm
from condor_gpu_monitor.node.devices.nvidia.checkup import Checkups, Events, limits
from condor_gpu_monitor.node.devices.nvidia.counters import Counters
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, device_error
from condor_gpu_monitor.node.devices.nvidia.memory import has_numa_memory, read_memory
from condor_gpu_monitor.node.devices.nvidia.power import PowerMeter, SteadyLoad
from condor_gpu_monitor.node.devices.nvidia.slices import Slices
from condor_gpu_monitor.node.devices.nvidia.whole import WholeGpu
from condor_gpu_monitor.node.devices.protocol import DeviceError, heartbeat

if TYPE_CHECKING:
    from condor_gpu_monitor.node.devices.nvidia.dcgm import Dcgm


class NvmlBoard:
    def __init__(self, index: int, driver_version: str, profiling: bool, dcgm: Dcgm | None) -> None:
        self.name = f"nvidia:{index}"
        self.devices: tuple[Device, ...] = ()
        self._index = index
        self._driver_version = driver_version
        self._profiling = profiling
        self._dcgm = dcgm if profiling else None
        self._calls = Calls()
        self._handle: Any = None
        self._events: Events | None = None
        self._power = PowerMeter(self._calls)
        self._checkups = Checkups(self._calls)
        self._whole = WholeGpu(self._calls, driver_version)
        self._slices = Slices(self._calls, self._dcgm, self._has_gpm)
        self._holds_cache = self._fabric_is_down = False

    @property
    def warning(self) -> str | None:
        if not self._slices.profiler_is_stopped:
            return None
        return f"{self.devices[0].model}: DCGM's profiler reads 0 on a busy GPU; restart nv-hostengine"

    def read(self, thorough: bool) -> list[Reading]:
        return self._attempt(partial(self._read, thorough))

    def read_memory(self) -> list[Reading]:
        return self._attempt(self._read_memory)

    def note_edge(self) -> None:
        self._checkups.want()

    def has_news(self, expected: Expectation) -> bool:
        if self._handle is None or self._holds_cache or self._power.needs_every_poll:
            return True
        try:
            if self.devices[0].partitioned:
                return self._slices.have_news(expected.slack_seconds)
            used = read_memory(self._calls, self._handle)[0].get("memory_used")
            if used is None or used != self._whole.processes.memory_used:
                return True
            self._whole.stuck.note_look()
            return self._whole.utilization.deviates_from(self._handle, expected)
        except DeviceError:
            return True

    def _attempt(self, read: Callable[[], list[Reading]]) -> list[Reading]:
        try:
            if self._handle is None:
                self._attach()
                read = partial(self._read, True)
            self._calls.answered = False
            readings = read()
            if not self._calls.answered:
                # A GPU off the bus may give an unknown error to every call.
                pynvml.nvmlDeviceGetUUID(self._handle)
        except (pynvml.NVMLError, DeviceError) as error:
            self._handle, self._whole.failed_at = None, clock.now()
            fault = error if isinstance(error, DeviceError) else device_error(error)
            if self._events:
                # The Xid that announces a lost GPU may come only once it is lost.
                try:  # noqa: SIM105 (contextlib would take 150 KiB)
                    self._events.poll()
                except DeviceError:
                    pass
                fault.xids = self._take_xids()
            raise fault from None
        return readings

    def _take_xids(self) -> dict[str, tuple[int, ...]]:
        xids = self._events.take_xids() if self._events else []
        return self._slices.xids_by_device(self.devices[0], xids) if xids else {}

    def _attach(self) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
        heartbeat()
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        heartbeat()
        self._calls.forget()
        if self._whole.counters:
            self._whole.counters.close()
            self._whole.counters = None
        if not self.devices or self.devices[0].id != uuid:
            model = self._calls.maybe("nvmlDeviceGetName", handle) or "unknown"
            # Known at once, so that a GPU which hangs in a later call is still named.
            self.devices = (
                Device(uuid, model, "nvidia", self._index, driver_version=self._driver_version or None),
            )
            self._whole = WholeGpu(self._calls, self._driver_version, self._whole.failed_at)
        pci = self._calls.maybe("nvmlDeviceGetPciInfo", handle)
        board = self.devices[0]._replace(
            minor=self._calls.maybe("nvmlDeviceGetMinorNumber", handle),
            pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
            **limits(self._calls, handle),
        )
        self.devices = (board, *self.devices[1:])
        for part in self._events, self._slices:
            if part:
                part.close()
        self._events, self._power = None, PowerMeter(self._calls)
        self._events = Events(self._calls, handle)
        self._checkups.want()
        self._holds_cache = self._whole.holds_cache = has_numa_memory(self._calls, handle)
        self._handle = handle

    def _read_memory(self) -> list[Reading]:
        gauges, reason = read_memory(self._calls, self._handle)
        now, board = clock.now(), self.devices[0]
        reasons = {"memory_used": reason} if reason else {}
        if board.partitioned:
            return self._marked(
                [Reading(board.id, now, {}, gauges, reasons=reasons), *self._slices.read_memory()]
            )
        self._whole.list_processes(self._handle, gauges.get("memory_used"), self._holds_cache)
        return self._marked(
            [Reading(board.id, now, {}, gauges, self._whole.processes.all(), "nvml", reasons)]
        )

    def _read(self, thorough: bool) -> list[Reading]:
        assert self._events
        handle = self._handle
        # At a run's start or end, each moment that the counter waits blurs the edge.
        gauges: dict[str, float] = {}
        self._power.read_counter(handle, gauges)
        began = clock.now()
        checks_up = thorough and self._checkups.is_due(began, gauges.get("energy"))
        if checks_up:
            self._follow_mig_mode()
        memory, memory_reason = read_memory(self._calls, handle)
        if memory_reason == FAILING and self._power.is_failing:
            # The library may still give a dead GPU's UUID from its own memory.
            raise pynvml.NVMLError(self._calls.last_error)
        gauges.update(memory)
        now, board = clock.now(), self._follow_size(gauges.get("memory_total"))
        reasons = {"memory_used": memory_reason} if memory_reason else {}
        anyway = self._holds_cache
        listed = not board.partitioned and self._whole.list_processes(
            handle, gauges.get("memory_used"), anyway
        )
        if thorough:
            self._follow_layout()
        spans: dict[str, tuple[Span, ...]] = {}
        processes = (
            None if board.partitioned else self._whole.read(handle, thorough, listed, spans, gauges, reasons)
        )
        power = self._power.spans(handle, gauges, SteadyLoad() if board.partitioned else self._whole.load)
        if power:
            spans["power"] = power
        if board.partitioned:
            slices, source, quirks = self._slices.read(thorough, anyway, power), "", {}
        else:
            self._whole.apportion(handle, spans)
            slices, source, quirks = [], "nvml", self._whole.quirks()
        if (ratio := self._power.check.ratio) is not None:
            # The table of reasons takes 50 KiB, which a sound driver's worker saves.
            from condor_gpu_monitor.common.reasons import Reason

            reasons["power"], quirks["energy_counter_ratio"] = str(Reason.ENERGY_ESTIMATED), round(ratio, 2)
        if thorough and self._events.poll():
            checks_up = True
        if checks_up:
            self._checkups.read(handle, began, gauges)
            self._fabric_is_down = self._checkups.fabric_is_down(handle)
        if self._fabric_is_down:
            quirks["fabric_down"] = 1
        reading = Reading(
            board.id, now, spans, gauges, processes, source, reasons, checked_up=checks_up, quirks=quirks
        )
        readings = self._marked([reading, *slices])
        xids = self._take_xids()
        return [r._replace(xids=xids[r.device_id]) for r in readings] if xids else readings

    def _marked(self, readings: list[Reading]) -> list[Reading]:
        return [r._replace(memory_holds_cache=True) for r in readings] if self._holds_cache else readings

    def _follow_mig_mode(self) -> None:
        mode = self._calls.maybe("nvmlDeviceGetMigMode", self._handle)
        partitioned = bool(mode and mode[0])
        if partitioned != self.devices[0].partitioned:
            self._calls.forget()
            self._slices.close()
            self.devices = (self.devices[0]._replace(partitioned=partitioned),)

    def _follow_size(self, memory_total: float | None) -> Device:
        if memory_total and memory_total != self.devices[0].memory_total:
            self.devices = (self.devices[0]._replace(memory_total=memory_total), *self.devices[1:])
        return self.devices[0]

    def _follow_layout(self) -> None:
        board, counters = self.devices[0], self._whole.counters
        if board.partitioned:
            self.devices = (board, *self._slices.follow(self._handle, board))
        elif counters is None or counters.may_gain_gpm:
            sample = partial(gpm.sample, self._calls, "nvmlGpmSampleGet", self._handle)
            self._whole.counters = Counters(
                self._calls, sample if self._has_gpm() else None, self._dcgm, board
            )

    def _has_gpm(self) -> bool:
        return self._profiling and gpm.has_gpm(self._calls, self._handle)
