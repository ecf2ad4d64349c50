"""A whole GPU's busy time, and each process's weight in it."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Expectation, GpuProcess, Span
from condor_gpu_monitor.node.devices.nvidia.errors import NOT_FOUND, Calls, Unavailable
from condor_gpu_monitor.node.devices.nvidia.sample_ring import SampleRing

_GPU_SAMPLES = 1
# Timestamp and percent. pynvml reads each field through Python code, which costs more than the call.
_SAMPLE = struct.Struct("QI")
_PROCESS = struct.Struct("IQI")  # pid, timestamp and percent
_ROUNDING = 0.04
_RING_SECONDS = 9.0  # it holds 12
_SAME_CLOCK_MICROSECONDS = 60e6


def mean_of(batch: Sequence[Span]) -> float:
    seconds = sum([end - start for start, end, _ in batch])
    return sum([value * (end - start) for start, end, value in batch]) / seconds


def weighed(
    processes: Sequence[GpuProcess], weights: Mapping[int, float], mean: float
) -> tuple[GpuProcess, ...]:
    """The processes with their weights, and those too brief to be listed."""
    left = dict(weights)
    found = [process._replace(busy=left.pop(process.pid, 0.0)) for process in processes]
    # Drivers also make up rows. A true one explains busy time that the listed processes don't.
    unexplained = mean - sum([process.busy or 0.0 for process in found])
    if unexplained > _ROUNDING:
        found += [GpuProcess(pid, 0.0, w) for pid, w in left.items() if 0 < w <= unexplained + _ROUNDING]
    return tuple(found)


class Utilization:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._ring = SampleRing()
        self._batch: list[Span] = []
        self._looked_at = 0.0  # 0 while the ring must be read at every poll
        # Samples that follow the batch. Most looks need only their sum, and making spans costs far more.
        self._held: list[tuple[int, int]] = []
        self._held_through, self._held_at = 0, (0.0, 0.0, 0.0)
        self._busy = self._seconds = 0.0  # of the batch and the held samples
        self._batch_since = 0
        self._reason: str | None = None
        self._just_looked = False
        # Process samples may count on another clock than the ring's, so they can have their own cursor.
        self._process_since = 0
        self._same_clock: bool | None = None

    @property
    def lag(self) -> float:
        """The seconds by which the samples' clock is behind the system's. The spans are corrected for it."""
        return self._ring.clock.lag

    def spans(self, handle: Any) -> tuple[list[Span], str | None]:
        """The spans since the last call, and a reason if some are missing."""
        if not self._just_looked:
            self._look(handle)
        self._take_held()
        batch, reason = self._batch, self._reason
        self._batch, self._reason, self._just_looked = [], None, False
        self._busy = self._seconds = 0.0
        # A silent ring's stand-in covers only the last second.
        self._looked_at = 0.0 if self._ring.silent or not batch else clock.now()
        return batch, reason

    def deviates_from(self, handle: Any, expected: Expectation) -> bool:
        # Not even the largest swing of the load would use up the slack.
        usual, slack = expected
        unseen, swing = clock.now() - self._looked_at, max(usual, 1 - usual)
        if unseen < _RING_SECONDS and abs(self._busy - usual * self._seconds) + unseen * swing < slack:
            return False
        self._look(handle)
        self._looked_at = 0.0 if self._ring.silent else clock.now()
        needs_every_poll = self._ring.silent and self._busy > 0
        unclear = bool(self._reason) or not self._seconds or needs_every_poll
        self._just_looked = unclear or abs(self._busy - usual * self._seconds) > slack
        return self._just_looked

    def _look(self, handle: Any) -> None:
        after = self._held_through if self._held else self._ring.since
        if not self._seconds:
            self._batch_since = after
        try:
            _, rows = self._calls.need("nvmlDeviceGetSamples", handle, _GPU_SAMPLES, after)
            samples = list(map(_SAMPLE.unpack_from, rows))
        except Unavailable:
            samples = []
        now = clock.now()
        clocks = now, time.time(), time.monotonic()
        if samples:
            stamps, percents = zip(*samples)
            newest = max(stamps)
            if max(percents) <= 100 and self._ring.is_unbroken(after, newest, len(samples), now):
                self._held += samples
                self._held_through, self._held_at = newest, clocks
                self._seconds += (newest - after) / 1e6
                self._busy += (newest - after) / 1e6 * sum(percents) / 100 / len(samples)
                return
        self._take_held()
        spans, reason = self._spans_of(handle, samples, clocks)
        self._batch += spans
        self._reason = reason or self._reason
        for start, end, value in spans:
            self._seconds += end - start
            self._busy += value * (end - start)

    def _take_held(self) -> None:
        if self._held:
            self._batch += self._ring.take(self._held, self._held_at[0], self._held_at)
            self._held = []

    def _spans_of(
        self, handle: Any, samples: list[tuple[int, int]], clocks: tuple[float, float, float]
    ) -> tuple[list[Span], str | None]:
        now = clocks[0]
        spans = self._ring.take(samples, now, clocks)
        if not self._ring.silent:
            return spans, "bad-values" if self._ring.junk else None
        try:
            percent = self._calls.need("nvmlDeviceGetUtilizationRates", handle).gpu
        except Unavailable as missing:
            return [], missing.reason
        return (self._ring.fill(percent / 100, now), None) if percent <= 100 else ([], "bad-values")

    def weights(self, handle: Any, batch: Sequence[Span]) -> dict[int, float] | None:
        """By pid, its weight in the last batch of spans. None where the driver can't say."""
        return self._weights(handle) if mean_of(batch) else {}

    def _weights(self, handle: Any) -> dict[int, float] | None:
        shared_cursor = self._same_clock and self._batch_since
        since = self._batch_since if shared_cursor else self._process_since
        try:
            rows = self._calls.need("nvmlDeviceGetProcessUtilization", handle, since)
        except Unavailable as missing:
            if missing.code != NOT_FOUND:
                return None
            # The cursor may be ahead of a clock that stepped back.
            self._process_since = 0
            return {}
        found = [
            row for row in map(_PROCESS.unpack_from, rows) if row[0] and row[1] > since and row[2] <= 100
        ]
        if found:
            self._process_since = max([stamp for _, stamp, _ in found])
            if self._ring.since:
                self._same_clock = abs(self._process_since - self._ring.since) < _SAME_CLOCK_MICROSECONDS
        weights: dict[int, float] = {}
        for pid, _, percent in found:
            weights[pid] = weights.get(pid, 0.0) + percent / 100
        return weights
