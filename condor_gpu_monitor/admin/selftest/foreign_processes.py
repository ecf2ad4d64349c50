"""Detects other users of the GPU, before and during a selftest."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from condor_gpu_monitor.common.model import IDLE_BELOW, OK, Device, Reading
from condor_gpu_monitor.node.accounting.totals import integral
from condor_gpu_monitor.node.fitness import FABRIC_DOWN

# A context takes over 100.
_LEEWAY_MIB = 36


def why_busy(device: Device, readings: Sequence[Reading], since: float) -> str | None:
    """Return why a device can't be tested now, or None.

    The driver hides the processes of other containers, but not their use.
    """
    if not readings:
        return "the driver gave no reading of it"
    last = readings[-1]
    if last.health != OK:
        return last.error or last.health
    if "fabric_down" in (last.quirks or {}):
        return FABRIC_DOWN
    if last.processes is None:
        return "the driver doesn't list its processes, so it may be busy"
    if last.processes:
        return f"it is busy: process {', '.join(str(process.pid) for process in last.processes)} is on it"
    used = last.gauges.get("memory_used", 0.0)
    # An old driver counts its own reserve as used, and a GH200 its file cache.
    if (
        used > device.idle_memory + _LEEWAY_MIB
        and "memory_reserved" in last.gauges
        and not last.memory_holds_cache
    ):
        return f"it is busy: {used:.0f} MiB are in use"
    spans = [span for r in readings for span in r.spans.get("utilization", ()) if span.end > since]
    busy, seconds = integral(spans)
    if busy > IDLE_BELOW * seconds:
        return f"it is busy: its utilization is {busy / seconds:.0%}"
    return None


class ForeignProcesses:
    """Tells our loads from other processes. In a container, the driver may know ours by the host's pids."""

    def __init__(self) -> None:
        self.has_our_pids: bool | None = None  # whether the driver has listed a load under the pid we know
        self._ours: set[int] = set()
        self._load: int | None = None
        self._alias: int | None = None

    def load_began(self, pid: int) -> None:
        self._ours.add(pid)
        self._load, self._alias = pid, None

    def load_ended(self) -> None:
        self._ours |= {self._alias} if self._alias else set()
        self._load = self._alias = None

    def among(self, pids: Collection[int]) -> list[int]:
        """Return those of `pids` that are not our loads.

        One unknown process passes for the load, until the load itself or a second one is listed.
        """
        unknown = sorted(set(pids) - self._ours)
        if self._load in pids:
            self.has_our_pids = True
        if self._load and unknown and not self.has_our_pids:
            self._alias, self.has_our_pids = self._alias or unknown[0], False
            return [pid for pid in unknown if pid != self._alias]
        return unknown
