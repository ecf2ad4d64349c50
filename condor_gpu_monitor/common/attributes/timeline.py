"""Writes `GPUsTimelineUsage`. docs/attributes.md describes the encoding."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from condor_gpu_monitor.common.attributes.text import Expression
from condor_gpu_monitor.common.model import RunSteps

VERSION = "1"
DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
MISSING = "."
FULL = 4000  # a value of two digits is a part of this
MOST_MEMORY = 64**3 - 1  # units, in three digits
# A step of which this much was measured counts as whole.
_WHOLE = 0.99


def checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode()):08x}"


def memory_unit(peak: int) -> float:
    """The MiB that a unit of a step's memory stands for."""
    return max(1.0, peak / MOST_MEMORY)


def encode(steps: RunSteps, wall_offset: float) -> str:
    peak = int(max(filter(None, steps.memory), default=0))
    per_gpu, unit = FULL / steps.gpus, memory_unit(peak)
    fields = (
        VERSION,
        f"{steps.start + wall_offset:.2f}",
        f"{steps.seconds:.2f}",
        f"{steps.width:.0f}",
        str(steps.gpus),
        str(peak),
        _spelled(steps.averages, per_gpu, FULL, 2),
        _spelled(steps.memory, 1 / unit, MOST_MEMORY, 3),
        _measured_parts(steps),
    )
    body = ",".join(fields)
    return f"{body},{checksum(body)}"


def timeline_attribute(steps: RunSteps | None, wall_offset: float) -> Expression | None:
    """Encode the steps as the value of `GPUsTimelineUsage`.

    It may be longer than other strings, and has no character that needs replacing.
    """
    return steps and Expression(f'"{encode(steps, wall_offset)}"')


def _measured_parts(steps: RunSteps) -> str:
    """Encode the measured fraction of each step. Empty if each step was measured wholly or not at all."""
    count = len(steps.measured)
    last = steps.seconds - steps.width * (count - 1)
    if min(steps.measured[:-1], default=steps.width) >= _WHOLE * steps.width and _is_whole(
        steps.measured[-1], last
    ):
        return ""
    parts = [
        None if use is None or _is_whole(time, length) else max(FULL * time / length, 1)
        for use, time, length in zip(steps.averages, steps.measured, [steps.width] * (count - 1) + [last])
    ]
    return _spelled(parts, 1, FULL, 2) if any(parts) else ""


def _is_whole(measured: float, length: float) -> bool:
    # The last step's length is rounded.
    return measured >= _WHOLE * length - 0.005


def _spelled(values: Sequence[float | None], scale: float, most: int, count: int) -> str:
    """Encode each value times `scale` in `count` digits. A value that recurs is encoded only once."""
    spelled: dict[float | None, str] = {None: MISSING * count}
    for value in set(values):
        if value is not None:
            units = int(value * scale + 0.5)
            units = 0 if units < 0 else most if units > most else units
            spelled[value] = (DIGITS[units >> 12] + DIGITS[units >> 6 & 63] + DIGITS[units & 63])[-count:]
    return "".join(map(spelled.__getitem__, values))
