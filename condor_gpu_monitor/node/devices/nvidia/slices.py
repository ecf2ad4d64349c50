"""Reads all the MIG slices of one board, and flags the figures of DCGM that are known to mislead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import JOB_COUNTERS, Device, Reading, Span
from condor_gpu_monitor.node.devices.nvidia.errors import Calls
from condor_gpu_monitor.node.devices.rates import LONGEST_UNREAD

if TYPE_CHECKING:
    from condor_gpu_monitor.node.devices.nvidia.dcgm import Dcgm
    from condor_gpu_monitor.node.devices.nvidia.mig import Place, Slice
# An idle board in MIG mode draws up to about a third of its limit.
_LOAD_PART_OF_LIMIT = 0.4
_POWER_LAG_SECONDS = 2.0
_COUNTED = "utilization", "graphics_activity", *JOB_COUNTERS


def flag_mixed_sizes(readings: Sequence[Reading], sizes: Sequence[int]) -> list[Reading]:
    """Mark DCGM's averages `mixed-slices` on all but the smallest instances, since they read too low."""
    from condor_gpu_monitor.common.reasons import Reason

    return [
        reading._replace(reasons={"utilization": str(Reason.MIXED_SLICES), **reading.reasons})
        if reading.source == "dcgm" and size > min(sizes) and "utilization" in reading.spans
        else reading
        for reading, size in zip(readings, sizes)
    ]


class StoppedProfiler:
    """Detects the zeros of a stopped DCGM profiler. Only the board's power tells them from idleness."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._suspect_since: float | None = None

    def check(self, readings: Sequence[Reading], power: Sequence[Span], limit: float | None) -> list[Reading]:
        """The readings of all the board's slices, less such zeros. `limit` is the board's, in watts."""
        counted = [
            r.spans["utilization"] for r in readings if r.source == "dcgm" and "utilization" in r.spans
        ]
        if len(counted) == len(readings) > 0 and power and limit:
            zeros = not any(span.value for spans in counted for span in spans)
            if not zeros or power[-1].value < _LOAD_PART_OF_LIMIT * limit:
                self._suspect_since = None
            elif self._suspect_since is None:
                self._suspect_since = power[-1].start
            since = self._suspect_since
            self.is_stopped = since is not None and power[-1].end - since >= _POWER_LAG_SECONDS
        return [_without_counters(reading) for reading in readings] if self.is_stopped else list(readings)


def _without_counters(reading: Reading) -> Reading:
    return reading._replace(spans={}, reasons={**reading.reasons, **dict.fromkeys(_COUNTED, "bad-values")})


class Slices:
    def __init__(self, calls: Calls, dcgm: Dcgm | None, has_gpm: Callable[[], bool]) -> None:
        self._calls, self._dcgm, self._has_gpm = calls, dcgm, has_gpm
        self._slices: dict[Place, Slice] = {}
        self._profiler = StoppedProfiler()
        self._limit_watts: float | None = None
        self._read_at = 0.0

    @property
    def profiler_is_stopped(self) -> bool:
        return self._profiler.is_stopped

    def follow(self, board_handle: Any, board: Device) -> list[Device]:
        """Find the slices that there are now."""
        # A node without MIG saves the memory.
        from condor_gpu_monitor.node.devices.nvidia.mig import Slice, find_slices

        size = self._calls.maybe("nvmlDeviceGetMaxMigDeviceCount", board_handle) or 0
        handles = find_slices(board_handle, size)
        for gone in self._slices.keys() - handles.keys():
            self._slices.pop(gone).close()
        for place, handle in handles.items():
            is_new = place not in self._slices
            if is_new:
                self._slices[place] = Slice(place, handle, board, size)
            piece = self._slices[place]
            piece.handle = handle
            if is_new or piece.may_gain_gpm:
                piece.start_counters(board_handle, self._has_gpm(), self._dcgm)
        if self._dcgm:
            milliwatts = self._calls.maybe("nvmlDeviceGetEnforcedPowerLimit", board_handle)
            self._limit_watts = milliwatts and milliwatts / 1000
        return [piece.device for piece in self._slices.values()]

    def read(self, thorough: bool, list_anyway: bool, power: tuple[Span, ...]) -> list[Reading]:
        taken: dict[int, Any] = {}
        self._read_at = clock.now()
        readings = [piece.read(thorough, list_anyway, taken) for piece in self._slices.values()]
        if self._dcgm:
            readings = self._profiler.check(readings, power, self._limit_watts)
            readings = flag_mixed_sizes(readings, [place.instance_size for place in self._slices])
        return [r._replace(spans={**r.spans, "power": power}) for r in readings] if power else readings

    def have_news(self, slack_seconds: float) -> bool:
        """Whether the slices must be read. They have no samples, so only a large slack spares a reading."""
        if self._dcgm or clock.now() - self._read_at >= min(slack_seconds, LONGEST_UNREAD):
            return True
        return any(piece.memory_has_changed() for piece in self._slices.values())

    def read_memory(self) -> list[Reading]:
        return [piece.read_memory() for piece in self._slices.values()]

    def xids_by_device(self, board: Device, xids: Sequence[tuple[int, int]]) -> dict[str, tuple[int, ...]]:
        """Return each device's Xids. One that names a GPU instance goes to its slices, any other to all."""
        known = {place.instance_id for place in self._slices}
        devices = board, *(piece.device for piece in self._slices.values())
        return {
            device.id: tuple(xid for xid, where in xids if where == device.instance_id or where not in known)
            for device in devices
        }

    def close(self) -> None:
        for piece in self._slices.values():
            piece.close()
        self._slices, self._profiler = {}, StoppedProfiler()
