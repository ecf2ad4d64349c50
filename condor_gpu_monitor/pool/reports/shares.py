"""The names under which reports import how a run divides among its GPUs."""

from __future__ import annotations

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.pool.allocation.shares import device_parts, held_parts, model_name, whole_device
from condor_gpu_monitor.pool.history import run

__all__ = ["device_parts", "held_parts", "model_name", "part_of_device", "whole_device"]


def part_of_device(share: float, profile: str | None) -> float:
    return run.part_of_device(Gpu(share=share, profile=profile))
