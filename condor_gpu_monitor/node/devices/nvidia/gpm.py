"""Profiling counters from GPM, on Hopper and later."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from typing import Any

import pynvml

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import MIB, Span
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, Unavailable

# By GPM's id. The first five are read at every poll, since jobs are charged from them.
_METRICS = {
    1: "graphics_activity",
    2: "sm_activity",
    3: "sm_occupancy",
    5: "tensor_activity",
    10: "bandwidth",
    4: "integer_activity",
    6: "dfma_activity",
    7: "hmma_activity",
    9: "imma_activity",
    11: "fp64_activity",
    12: "fp32_activity",
    13: "fp16_activity",
    20: "pcie_tx",
    21: "pcie_rx",
    60: "nvlink_rx",
    61: "nvlink_tx",
}
_RESULT = struct.Struct("IId")  # id, error and value, read faster than pynvml does it
_EVERY_POLL = 5
_FIRST_LINK = 20
_LARGEST_PERCENT = 102
_LARGEST_MIB_PER_SECOND = 1e8
# The driver wants samples over 100 ms apart. One across a long gap would smear a job's use over others'.
_SHORTEST, _LONGEST = 0.11, 15.0
_LOCK_SECONDS = 0.1


class _SamplingLock:
    """Lets one thread take a GPM sample at a time. Two crash the library, even on different GPUs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken_at = 0.0

    def __enter__(self) -> None:
        # Its holder may be hung, and is then not worth waiting for again.
        if not self._lock.acquire(timeout=max(0.0, self._taken_at + _LOCK_SECONDS - clock.now())):
            raise TimeoutError
        self._taken_at = clock.now()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_SAMPLING = _SamplingLock()


def sample(calls: Calls, name: str, *arguments: Any) -> float:
    """Sample with pynvml's function `name`, and return the time. Raises Unavailable or TimeoutError."""
    with _SAMPLING:
        return calls.dated(name, *arguments)[1]


def has_gpm(calls: Calls, handle: Any) -> bool:
    support = calls.maybe("nvmlGpmQueryDeviceSupport", handle)
    return bool(support and support.isSupportedDevice)


class Gpm:
    """Turns GPM samples into spans. `sample(buffer)` samples a GPU or a slice, and returns the time."""

    def __init__(self, calls: Calls, sample: Callable[[Any], float]) -> None:
        self._calls = calls
        self._sample = sample
        self._older = calls.need("nvmlGpmSampleAlloc")
        self._newer = calls.need("nvmlGpmSampleAlloc")
        self._older_time: float | None = None
        self._request = pynvml.c_nvmlGpmMetricsGet_t()
        self._request.version = 1
        self._results = self._request.metrics[: len(_METRICS)]
        for result, number in zip(self._results, _METRICS):
            result.metricId = number

    def take(self, thorough: bool) -> tuple[dict[str, tuple[Span, ...]], dict[str, str]]:
        """The spans since the last call, and the reasons for missing ones."""
        start = self._older_time
        if start is not None and clock.now() - start < _SHORTEST:
            return {}, {}
        try:
            end = self._sample(self._newer)
            self._older, self._newer, self._older_time = self._newer, self._older, end
            if start is None or end - start > _LONGEST:
                return {}, {}
            count = len(_METRICS) if thorough else _EVERY_POLL
            self._request.numMetrics = count
            self._request.sample1, self._request.sample2 = self._newer, self._older
            self._calls.need("nvmlGpmMetricsGet", self._request)
        except TimeoutError:
            # The next span will cover this one, unless it comes too late.
            is_lost = start is None or clock.now() - start > _LONGEST
            return {}, dict.fromkeys(list(_METRICS.values())[:_EVERY_POLL], "not-measured") if is_lost else {}
        except Unavailable as missing:
            self._older_time = None
            return {}, dict.fromkeys(list(_METRICS.values())[:_EVERY_POLL], missing.reason)

        spans: dict[str, tuple[Span, ...]] = {}
        reasons = {}
        for (number, name), result in zip(_METRICS.items(), self._results[:count]):
            _, error, value = _RESULT.unpack_from(result)
            if error:
                reasons[name] = "no-counters"
            elif number >= _FIRST_LINK and 0 <= value < _LARGEST_MIB_PER_SECOND:
                spans[name] = (Span(start, end, value * MIB),)
            elif number < _FIRST_LINK and 0 <= value <= _LARGEST_PERCENT:
                spans[name] = (Span(start, end, min(value / 100, 1.0)),)
            else:
                reasons[name] = "bad-values"
        return spans, reasons

    def close(self) -> None:
        for sample in self._older, self._newer:
            self._calls.maybe("nvmlGpmSampleFree", sample)
