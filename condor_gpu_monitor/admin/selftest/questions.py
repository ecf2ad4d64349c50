"""Calls that the monitor never makes, to learn how the driver answers them.

As a program, it takes a board's index and a device's UUID, and prints each answer on a line as it comes.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pynvml

from condor_gpu_monitor.admin.selftest.facts import answer_name
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices.nvidia.mig import find_slices
from condor_gpu_monitor.node.devices.nvidia.source import open_source

_VIRTUALIZATION = {0: "none", 1: "pass-through", 2: "vGPU guest", 3: "vGPU host", 4: "vSGA host"}
_SLICE_CALLS: dict[str, tuple[int, ...]] = {
    "Name": (),
    "PciInfo": (),
    "UtilizationRates": (),
    "Samples": (1, 0),
    "ProcessUtilization": (0,),
    "PowerUsage": (),
    "TotalEnergyConsumption": (),
    "Temperature": (0,),
    "ClockInfo": (1,),
    "TotalEccErrors": (1, 0),
}


def _outcome(ask: Callable[[], Any], words: Callable[[Any], str] = lambda _: "SUCCESS") -> str:
    try:
        return words(ask())
    except pynvml.NVMLError as error:
        return answer_name(error.value)


def _activity_over_20_ms(sample: Callable[[Any], Any]) -> float:
    request = pynvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics, request.metrics[0].metricId = 1, 1, 1
    older, newer = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
    sample(older)
    time.sleep(0.02)
    sample(newer)
    request.sample1, request.sample2 = older, newer
    pynvml.nvmlGpmMetricsGet(request)
    if request.metrics[0].nvmlReturn:
        raise pynvml.NVMLError(request.metrics[0].nvmlReturn)
    return float(request.metrics[0].value)


def answers(index: int, uuid: str) -> Iterator[tuple[str, str]]:
    open_source(Settings()).boards()
    board = pynvml.nvmlDeviceGetHandleByIndex(index)
    for question, ask, names in (
        ("Persistence mode", pynvml.nvmlDeviceGetPersistenceMode, {0: "off", 1: "on"}),
        ("Virtualization", pynvml.nvmlDeviceGetVirtualizationMode, _VIRTUALIZATION),
    ):
        yield question, _outcome(partial(ask, board), lambda mode: names.get(mode, str(mode)))  # noqa: B023
    sample = partial(pynvml.nvmlGpmSampleGet, board)
    if uuid.startswith("MIG-"):
        slices = find_slices(board, pynvml.nvmlDeviceGetMaxMigDeviceCount(board))
        place, handle = next(pair for pair in slices.items() if pair[0].uuid == uuid)
        sample = partial(pynvml.nvmlGpmMigSampleGet, board, place.instance_id)
        for name, arguments in _SLICE_CALLS.items():
            call = getattr(pynvml, f"nvmlDeviceGet{name}")
            yield f"Get{name} on a MIG handle", _outcome(partial(call, handle, *arguments))
        own_sample = _outcome(lambda: pynvml.nvmlGpmSampleGet(handle, pynvml.nvmlGpmSampleAlloc()))
        yield "GpmSampleGet on a MIG handle", own_sample
    support = _outcome(
        partial(pynvml.nvmlGpmQueryDeviceSupport, board), lambda s: "yes" if s.isSupportedDevice else "no"
    )
    yield "GPM is supported", support
    if support == "yes":
        yield "A GPM sample as this user", _outcome(lambda: sample(pynvml.nvmlGpmSampleAlloc()))
        yield "GPM samples 20 ms apart", _outcome(partial(_activity_over_20_ms, sample), "gave {:g}".format)


if __name__ == "__main__":
    for pair in answers(int(sys.argv[1]), sys.argv[2]):
        print(json.dumps(pair), flush=True)
