"""A board's energy and Xid events."""

from __future__ import annotations

from typing import Any

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import MOST_WATTS, Span
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, Missing

_XID_EVENTS = 0x8
_MOST_EVENTS_A_POLL = 32
# NVML's and DCGM's markers for "no value" start here.
_BLANK_64 = 0x7FFFFFFFFFFFFFF0
# The energy counter moves every 10 ms or so, so a short span would be noise. A long one outlasts a stall.
_SHORTEST_ENERGY_SPAN, _LONGEST_ENERGY_SPAN = 0.1, 60.0
_LONGEST_POWER_SPAN = 2.0


def present_watts(calls: Calls, handle: Any) -> float | None:
    milliwatts = calls.maybe("nvmlDeviceGetPowerUsage", handle)
    return None if milliwatts is None or milliwatts >= MOST_WATTS * 1000 else milliwatts / 1000


class Sensors:
    def __init__(self, calls: Calls, handle: Any) -> None:
        self._calls = calls
        self._energy: tuple[float, float] | None = None
        self.has_energy_counter = True
        self._power_read_at: float | None = None
        self._events = calls.maybe("nvmlEventSetCreate")
        if self._events is not None:
            calls.maybe("nvmlDeviceRegisterEvents", handle, _XID_EVENTS, self._events)

    def power(self, handle: Any, gauges: dict[str, float]) -> tuple[Span, ...]:
        """The board's power since the last span. It adds the energy counter to `gauges`."""
        try:
            millijoules, now = self._calls.dated("nvmlDeviceGetTotalEnergyConsumption", handle)
        except Missing as missing:
            self.has_energy_counter = missing.reason != "no-counters"
            return () if self.has_energy_counter else self._sample_power(handle)
        self.has_energy_counter = True
        if millijoules >= _BLANK_64:
            return ()
        gauges["energy"] = millijoules / 1000
        return self._span_to(millijoules / 1000, now)

    def _span_to(self, joules: float, now: float) -> tuple[Span, ...]:
        start, before = self._energy or (0.0, joules)
        if now - start < _SHORTEST_ENERGY_SPAN or (self._energy and joules == before):
            return ()
        self._energy = now, joules
        watts = (joules - before) / (now - start)
        return (
            (Span(start, now, watts),)
            if now - start <= _LONGEST_ENERGY_SPAN and 0 < watts < MOST_WATTS
            else ()
        )

    def _sample_power(self, handle: Any) -> tuple[Span, ...]:
        watts = present_watts(self._calls, handle)
        start, now = self._power_read_at, clock.now()
        self._power_read_at = now
        if watts is None or start is None:
            return ()
        return (Span(max(start, now - _LONGEST_POWER_SPAN), now, watts),)

    def xids(self) -> list[tuple[int, int]]:
        """Each new Xid, with the GPU instance that it names."""
        found: list[tuple[int, int]] = []
        while self._events is not None and len(found) < _MOST_EVENTS_A_POLL:
            event = self._calls.maybe("nvmlEventSetWait_v2", self._events, 0)
            if event is None:
                break
            found.append((event.eventData, event.gpuInstanceId))
        return found

    def close(self) -> None:
        if self._events is not None:
            self._calls.maybe("nvmlEventSetFree", self._events)
