"""The known loads. As a program, it runs the steps in its argument, and prints what it really did."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from condor_gpu_monitor.admin.selftest.cuda import Cuda
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock

# Far below the driver's sampling period, so that a part load looks steady.
_CYCLE_SECONDS = 0.02
_FULL_LOAD_KERNEL_SECONDS = 0.1
_SHORT_RUN_SECONDS = 5.0
_LARGEST_MIB = 2048
# The driver hands out memory in pages of 2 MiB, and the smallest load holds an eighth of the largest's.
_GRAIN_MIB = 16


class LoadStep(NamedTuple):
    seconds: float
    busy: float
    mib: int


class Work(NamedTuple):
    """What a load did. A busy host delays its kernels, so this is the truth, and the steps are not."""

    start: float  # once it had its context
    end: float
    busy_seconds: float
    middle: float | None  # the mean time of its work
    mib: int


def plan(seconds: float, memory_total: float | None) -> dict[str, list[LoadStep]]:
    """The loads by name. The first only has a context, whose size no one knows beforehand."""
    most = min(_LARGEST_MIB, int((memory_total or 4 * _LARGEST_MIB) / 4) // _GRAIN_MIB * _GRAIN_MIB)
    rest = LoadStep(seconds / 4, 0.0, most // 8)
    return {
        "idle": [LoadStep(_SHORT_RUN_SECONDS, 0.0, 0)],
        "steady": [LoadStep(seconds, 0.6, most // 2)],
        "burst": [rest, LoadStep(seconds / 2, 1.0, most), rest],
        "short": [LoadStep(_SHORT_RUN_SECONDS, 1.0, most // 4)],
    }


def work_through(steps: Sequence[LoadStep], cuda: Cuda) -> Work:
    # The first launch may make the context grow.
    cuda.spin(0.0)
    start, busy, moment = clock.now(), 0.0, 0.0
    for step in steps:
        cuda.hold(step.mib)
        end = clock.now() + step.seconds
        cycle = _FULL_LOAD_KERNEL_SECONDS if step.busy == 1 else _CYCLE_SECONDS
        while step.busy and (began := clock.now()) < end:
            length = step.busy * cycle
            cuda.spin(length)
            if clock.now() - began < 0.9 * length:
                raise UserError("a kernel ended early, so the GPU's timer is wrong and the load is not known")
            busy += length
            moment += length * (began + length / 2)
            time.sleep(max(0.0, began + cycle - clock.now()))
        time.sleep(max(0.0, end - clock.now()))
    return Work(start, clock.now(), busy, moment / busy if busy else None, max(step.mib for step in steps))


if __name__ == "__main__":
    try:
        print(json.dumps(work_through([LoadStep(*step) for step in json.loads(sys.argv[1])], Cuda())))
    except UserError as error:
        sys.exit(str(error))
