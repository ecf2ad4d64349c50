"""Reads the utilization, processes and counters of an NVIDIA GPU that has no slices."""

from __future__ import annotations

from typing import Any

from condor_gpu_monitor.common.model import JOB_COUNTERS, MOST_WATTS, GpuProcess, Span
from condor_gpu_monitor.node.devices.nvidia.apportioning import apportioned, busy_intervals
from condor_gpu_monitor.node.devices.nvidia.counters import Counters
from condor_gpu_monitor.node.devices.nvidia.errors import Calls
from condor_gpu_monitor.node.devices.nvidia.memory import Processes
from condor_gpu_monitor.node.devices.nvidia.power import SteadyLoad, present_watts
from condor_gpu_monitor.node.devices.nvidia.stuck import StuckUtilization, zeroed
from condor_gpu_monitor.node.devices.nvidia.utilization import Utilization, mean_of, weighed
from condor_gpu_monitor.node.devices.rates import after

# The ring is read after the counters, and on a slow driver this much after.
_KEPT_SECONDS = 2.0
_POWER_LAG_SECONDS = 1.0
# A context takes over 100.
_EMPTY_MIB = 64
_COUNTER_RANGES = [(metric, 0.0, 1.0) for metric in JOB_COUNTERS]


class WholeGpu:
    def __init__(self, calls: Calls, driver_version: str, failed_at: float | None = None) -> None:
        self.utilization = Utilization(calls)
        self.processes = Processes(calls, driver_version)
        self.counters: Counters | None = None
        self.failed_at = failed_at
        self.holds_cache = False  # its memory figure has file cache in it
        self.load = SteadyLoad()
        self.stuck = StuckUtilization()
        self._is_surely_empty = False  # at the last look that found no process
        self._calls = calls
        self._unweighed: dict[int, GpuProcess] = {}  # those that were listed since the last weights
        self._last_busy: tuple[Span, ...] = ()
        self._idle_watts: float | None = None

    def list_processes(self, handle: Any, memory_used: float | None, anyway: bool) -> bool:
        self._unweighed.update({process.pid: process for process in self.processes.all() or ()})
        listed_anew = self.processes.follow(handle, memory_used, anyway)
        is_unused = memory_used is not None and memory_used <= _EMPTY_MIB
        is_empty = self.processes.listed == {} and (is_unused or memory_used is None or self.holds_cache)
        if is_empty:
            self._is_surely_empty = is_unused
        self.stuck.note_look(is_empty)
        return listed_anew

    def quirks(self) -> dict[str, float]:
        """Return the entries of `Reading.quirks` that are about utilization."""
        found = {"stuck_utilization": 1.0} if self.stuck.is_stuck and self._is_surely_empty else {}
        if self.utilization.lag:
            found["sample_lag"] = round(self.utilization.lag, 1)
        return found

    def read(
        self,
        handle: Any,
        thorough: bool,
        just_listed: bool,
        spans: dict[str, tuple[Span, ...]],
        gauges: dict[str, float],
        reasons: dict[str, str],
    ) -> tuple[GpuProcess, ...] | None:
        """Return the GPU's processes, and add its other figures to `spans`, `gauges` and `reasons`."""
        if self.counters:
            counted, why_not = self.counters.take(thorough)
            spans.update(counted)
            reasons.update(why_not)
        found, reason = self.utilization.spans(handle)
        busy = tuple(found)
        if self.failed_at is not None:
            # What the ring holds of the time in which the GPU failed can't be trusted.
            busy, self.failed_at = after(busy, self.failed_at), None
        if reason:
            reasons["utilization"] = reason
        processes = self._weigh(handle, busy, just_listed) if busy else self.processes.all()
        if busy:
            if stuck := self.stuck.intervals(busy):
                if self._is_surely_empty:
                    busy = zeroed(busy, stuck)
                else:
                    from condor_gpu_monitor.common.reasons import Reason

                    reasons.setdefault("utilization", str(Reason.NO_PROCESS))
            spans["utilization"] = busy
            self.load.follow(busy)
        if thorough:
            rates = self._calls.maybe("nvmlDeviceGetUtilizationRates", handle)
            if rates and rates.memory <= 100:
                gauges["memory_activity"] = rates.memory / 100
        return processes

    def _weigh(self, handle: Any, busy: tuple[Span, ...], just_listed: bool) -> tuple[GpuProcess, ...] | None:
        if self.processes.listed is None:
            return None
        weights = self.utilization.weights(handle, busy)
        if not just_listed and (weights is None or weights.keys() - self.processes.listed.keys()):
            # One process may have taken another's place, with just as much memory.
            self.list_processes(handle, self.processes.memory_used, anyway=True)
        present, earlier, self._unweighed = self.processes.all(), self._unweighed, {}
        if present is None:
            return None
        gone = [
            p._replace(memory=0.0) for pid, p in earlier.items() if pid not in (self.processes.listed or ())
        ]
        return (*present, *gone) if weights is None else weighed([*present, *gone], weights, mean_of(busy))

    def apportion(self, handle: Any, spans: dict[str, tuple[Span, ...]]) -> None:
        """Replace each counter's mean in `spans` by spans that put its amount where the work was."""
        if "utilization" not in spans:
            return
        busy = self._last_busy + spans["utilization"]
        self._last_busy = after(busy, busy[-1].end - _KEPT_SECONDS)
        if all(span.value for span in busy):
            return
        last = busy[-1]
        if self._idle_watts is None and not last.value and last.end - last.start > _POWER_LAG_SECONDS:
            self._idle_watts = present_watts(self._calls, handle)
        for metric, idle, most in [("power", self._idle_watts, MOST_WATTS), *_COUNTER_RANGES]:
            if idle is not None and len(spans.get(metric, ())) == 1:
                [span] = spans[metric]
                spans[metric] = apportioned(span, busy_intervals(span.start, span.end, busy), idle, most)
