"""How a run divides among its GPUs, and how much of each it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence

from condor_gpu_monitor.common.attributes.reading import UNKNOWN_GPU, Gpu
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.leases.lease import LeasedGpu
from condor_gpu_monitor.pool.history.run import JobRun, part_of_device


def held_parts(run: JobRun) -> list[tuple[Gpu, float, float | None]]:
    """Each device, the GPUs that it stands for, and its average. They add up to the run's.

    Several shares of one device are that device, whose `share` is their sum.
    """
    devices, gpus, average = run.devices, run.gpus, run.average
    count = len(devices)
    is_listed = count < gpus and run.figures_start and devices[0].id and run.reason != Reason.ONE_NODE
    # The monitor lists each device once. An ad that is odd in other ways too keeps its number of GPUs.
    if is_listed and (gpus == run.requested or average is not None):
        gpus, average = count, average and min(average, count)
    if count == 1:
        return [(devices[0], gpus, average)]
    if count != gpus:
        # The list isn't this run's whole allocation, so it says at most what kind the GPUs were.
        kinds = {(device.model, device.profile, device.share) for device in devices}
        model, profile, share = kinds.pop() if len(kinds) == 1 else (None, None, 1.0)
        return [(UNKNOWN_GPU._replace(model=model, profile=profile, share=share), gpus, average)]
    averages = [None] * count if average is None else device_averages(devices, average)
    return [(device, 1, own) for device, own in zip(devices, averages)]


def device_averages(devices: Sequence[Gpu], average: float) -> list[float]:
    """Divides a run's average among several devices by their own, or equally if those don't add up to it."""
    own = [device.average for device in devices if device.average is not None]
    total = sum(own)
    if total and len(own) == len(devices) and abs(total - average) < 0.01:
        return [min(part * average / total, 1) for part in own]
    return [average / len(devices)] * len(devices)


def surplus_parts(run: JobRun, parts: Sequence[tuple[Gpu, float, float | None]]) -> list[float]:
    """For each of the run's `held_parts`, the part of it that the job neither asked for nor used.

    HTCondor gives a job more GPUs than it requests when it reuses a larger job's claim. The surplus are the
    least used of them, as far as they were idle. Without each GPU's own average, all have an equal part.
    """
    gpus, used = sum(part[1] for part in parts), sum(part[2] or 0 for part in parts)
    extra = int(gpus - math.ceil(run.requested)) if run.requested and run.average is not None else 0
    if extra <= 0:
        return [0.0] * len(parts)
    if len(parts) < gpus or any(gpu.average is None for gpu, _, _ in parts):
        return [min(extra, int(gpus - used + IDLE_BELOW)) / gpus] * len(parts)
    least_used = sorted(range(len(parts)), key=lambda position: parts[position][2] or 0)[:extra]
    return [float(at in least_used and (part[2] or 0) < IDLE_BELOW) for at, part in enumerate(parts)]


def whole_device(gpu: Gpu) -> LeasedGpu:
    """The device of which a job has `gpu`."""
    return LeasedGpu(gpu.id or "", gpu.model, gpu.profile, gpu.share / part_of_device(gpu))


def model_name(device: Gpu) -> str | None:
    if device.profile and device.profile not in (device.model or ""):
        return f"{device.model or 'MIG'} {device.profile}"
    return device.model


def gpu_name(place: tuple[str, str] | None) -> str | None:
    """How `--by gpu` names the device with this host and id."""
    if not place:
        return None
    host, name = place
    return name if name.startswith(("GPU-", "MIG-")) or "@" in name else f"{name}@{host}"
