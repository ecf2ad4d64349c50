"""Where DCGM's figures for MIG slices are known to mislead."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.model import JOB_COUNTERS, Reading, Span
from condor_gpu_monitor.common.reasons import Reason

# An idle board in MIG mode draws up to about a third of its limit.
_LOAD_PART_OF_LIMIT = 0.4
_POWER_LAG_SECONDS = 2.0
_COUNTED = "utilization", "graphics_activity", *JOB_COUNTERS


def doubt_mixed_sizes(readings: Sequence[Reading], sizes: Sequence[int]) -> list[Reading]:
    """Beside a smaller GPU instance, DCGM reads too low. By how much may depend on its version."""
    return [
        reading._replace(reasons={"utilization": str(Reason.MIXED_SLICES), **reading.reasons})
        if reading.source == "dcgm" and size > min(sizes) and "utilization" in reading.spans
        else reading
        for reading, size in zip(readings, sizes)
    ]


class StoppedProfiler:
    """A stopped profiler gives zeros. On slices, only the board's power tells them from idleness."""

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
