"""A board's health: its Xid events, and slowly changing figures such as its temperatures and clock."""

from __future__ import annotations

import struct
from ctypes import byref
from typing import Any

import pynvml

from condor_gpu_monitor.common.model import MOST_WATTS, THROTTLES
from condor_gpu_monitor.node.devices.nvidia.errors import Calls

# Rounds are at most 9 s apart, so a fault is known within 30 s.
_EVERY = 20.0
# Temperature and clock follow the load, which the energy counter shows at no cost.
_POWER_STEP, _SHORTEST_POWER_SPAN = 1.5, 0.5
_CHIP_SENSOR, _SM_CLOCK, _MEMORY_LIMIT = 0, 1, 2
# NVML's and DCGM's markers for "no value" start here.
_BLANK = 0x7FFFFFF0
_HOTTEST = 200
_FABRIC_COMPLETED, _SUCCESS_OR_NOT_SUPPORTED = 3, (0, 3)

# By NVML's field: the metric, the factor to its unit, and the least and most that are believed.
# A board with no sensor in its memory may answer 0.
_FIELDS = {
    4: ("ecc_uncorrected", 1, 0, _BLANK - 1),
    82: ("memory_temperature", 1, 1, _HOTTEST),
    94: ("pcie_replays", 1, 0, _BLANK - 1),
    142: ("remapped_corrected", 1, 0, _BLANK - 1),
    143: ("remapped_uncorrected", 1, 0, _BLANK - 1),
    144: ("remap_pending", 1, 0, 1),
    145: ("remap_failed", 1, 0, 1),
    186: ("power_instant", 0.001, 1, MOST_WATTS * 1000),
    230: ("recovery_action", 1, 0, 255),
}
_REQUEST = [(field, 0) for field in _FIELDS]
# The value's type, error and bytes, read faster than pynvml does it.
_RESULT = struct.Struct("24xii8s")
_VALUE_TYPES = dict(enumerate(map(struct.Struct, "dILQqiH")))
_NO_INSTANCE = 0xFFFFFFFF
_XID, _GPU_UNAVAILABLE = 0x8, 0x4000
# These carry no Xid, and a check-up finds their cause: an uncorrected ECC error, a failure to retire memory,
# a fatal poison error, and a new recovery action.
_OTHER_FAULTS = 0x2 | 0x800 | 0x2000 | 0x8000
# The GPU's firmware has stopped answering. The driver sends this Xid as _GPU_UNAVAILABLE.
_FIRMWARE_TIMEOUT = 119
_MOST_EVENTS_A_POLL = 32


def limits(calls: Calls, handle: Any) -> dict[str, Any]:
    """Return the fields of `Device` that hold the board's highest clock and memory temperature."""
    mhz = calls.maybe("nvmlDeviceGetMaxClockInfo", handle, _SM_CLOCK)
    celsius = calls.maybe("nvmlDeviceGetTemperatureThreshold", handle, _MEMORY_LIMIT)
    return {
        "max_sm_clock": mhz if mhz and mhz < _BLANK else None,
        "max_memory_temperature": celsius if celsius and celsius <= _HOTTEST else None,
    }


class Checkups:
    """Reads a board's temperatures, clock and error counts, and decides when that is due."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._due = float("-inf")
        self._energy: tuple[float, float] | None = None  # the time and joules of the last `is_due`
        self._watts: float | None = None
        self._checked_watts: float | None = None
        self._has_fabric = hasattr(pynvml, "c_nvmlGpuFabricInfo_t")

    def want(self) -> None:
        self._due = float("-inf")

    def is_due(self, now: float, joules: float | None) -> bool:
        then, before = self._energy or (None, 0.0)
        if joules is not None and (then is None or now - then > _SHORTEST_POWER_SPAN):
            self._energy, self._watts = (
                (now, joules),
                None if then is None else (joules - before) / (now - then),
            )
        watts, checked = self._watts, self._checked_watts
        if now >= self._due or watts is None:
            return now >= self._due
        return checked is None or not checked / _POWER_STEP <= watts <= checked * _POWER_STEP

    def read(self, handle: Any, now: float, gauges: dict[str, float]) -> None:
        """Read the figures of a check-up, and add them to `gauges`."""
        maybe = self._calls.maybe
        celsius = maybe("nvmlDeviceGetTemperature", handle, _CHIP_SENSOR)
        if celsius is None:
            celsius = maybe("nvmlDeviceGetTemperatureV", handle, _CHIP_SENSOR)
        mhz = maybe("nvmlDeviceGetClockInfo", handle, _SM_CLOCK)
        events = maybe("nvmlDeviceGetCurrentClocksEventReasons", handle)
        if events is None:
            events = maybe("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
        for name, value in ("temperature", celsius), ("sm_clock", mhz), ("clock_events", events):
            if value is not None and 0 <= value < _BLANK:
                gauges[name] = value
        if "clock_events" in gauges:
            for name, bits in THROTTLES.items():
                gauges[name] = 1 if events & bits else 0
        results = _RESULT.iter_unpack(maybe("nvmlDeviceGetFieldValues", handle, _REQUEST) or b"")
        for (name, factor, least, most), (kind, error, raw) in zip(_FIELDS.values(), results):
            if not error and kind in _VALUE_TYPES:
                (value,) = _VALUE_TYPES[kind].unpack_from(raw)
                if least <= value <= most:
                    gauges[name] = value * factor
        self._due, self._checked_watts = now + _EVERY, self._watts

    def fabric_is_down(self, handle: Any) -> bool:
        """Whether the GPU waits for the fabric manager. It then reads as healthy, but CUDA fails on it."""
        if not self._has_fabric:
            return False
        info = pynvml.c_nvmlGpuFabricInfo_t()
        if self._calls.maybe("nvmlDeviceGetGpuFabricInfo", handle, byref(info)) is None:
            return False
        self._has_fabric = bool(info.state)
        is_ready = info.state == _FABRIC_COMPLETED and info.status in _SUCCESS_OR_NOT_SUPPORTED
        return self._has_fabric and not is_ready


class Events:
    """A board's Xids and other fault events. Each comes only once, so it is kept until it is taken."""

    def __init__(self, calls: Calls, handle: Any) -> None:
        self._calls = calls
        self._xids: list[tuple[int, int]] = []
        self._set = calls.maybe("nvmlEventSetCreate")
        if self._set is not None:
            # One unsupported type would fail the whole registration.
            supported = calls.maybe("nvmlDeviceGetSupportedEventTypes", handle) or _XID
            wanted = supported & (_XID | _GPU_UNAVAILABLE | _OTHER_FAULTS)
            calls.maybe("nvmlDeviceRegisterEvents", handle, wanted, self._set)

    def poll(self) -> bool:
        """Read the waiting events. True if there were any."""
        for count in range(_MOST_EVENTS_A_POLL):
            event = None if self._set is None else self._calls.maybe("nvmlEventSetWait_v2", self._set, 0)
            if event is None:
                return count > 0
            if event.eventType & _XID:
                self._xids.append((event.eventData, event.gpuInstanceId))
            elif event.eventType & _GPU_UNAVAILABLE:
                self._xids.append((event.eventData or _FIRMWARE_TIMEOUT, _NO_INSTANCE))
        return True

    def take_xids(self) -> list[tuple[int, int]]:
        """Each Xid that was read since the last call, with the MIG GPU instance that it names."""
        xids, self._xids = self._xids, []
        return xids

    def close(self) -> None:
        if self._set is not None:
            self._calls.maybe("nvmlEventSetFree", self._set)
