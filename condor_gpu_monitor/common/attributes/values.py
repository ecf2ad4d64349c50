"""Checks single values from an ad. It needs only the standard library, so execute nodes can use it.

Owners can edit their ads, so no value is trusted to have the type or the size that it should.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

NUMBERS = int, float
# An average may pass the number of GPUs by this factor, through rounding, and still be possible.
ROUNDING = 1.02
# How far an execute node's clock may be behind the access point's, in seconds.
CLOCK_SKEW = 300

_SLICE = re.compile(r"(.*?)\s*\bMIG[ _-]((?:\d+c\.)?\dg\.(\d+)gb\S*)")
_FOUR_UNIT_BOARD = re.compile(r"\bA30\b|\bRTX PRO\b")


def number(value: Any) -> float | None:
    """`value` if it is a number of a believable size. NaN is not."""
    return value if type(value) in NUMBERS and -1e15 < value < 1e15 else None


def text(value: Any) -> str | None:
    """`value` if it is a string that isn't empty."""
    return value if type(value) is str and value else None


def within(value: Any, most: float) -> float | None:
    """`value` if it is a number from 0 to `most`, give or take rounding."""
    if type(value) in NUMBERS and 0 <= value <= most * ROUNDING:
        return value if value < most else most
    return None


def nested_ads(value: Any) -> list[dict[str, Any]]:
    """The ads in a list; none for anything else."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def gpu_ids(assigned: Any) -> list[str]:
    """The ids in an `AssignedGPUs`."""
    return assigned.replace(",", " ").split() if type(assigned) is str else []


def is_left_over(
    detail_start: float | None, seconds: float | None, run_start: float, restarted: bool
) -> bool:
    """Whether a `GPUsDetailUsage` with this `Start` and `Seconds` belongs to an earlier run.

    `run_start` is the present run's start by the access point's clock.
    """
    if detail_start is None or detail_start >= run_start - 1:
        return False
    # A slow clock also puts `Start` early, but then most of the figures' time is within this run.
    middle = detail_start + (seconds or 0) / 2
    return detail_start < run_start - CLOCK_SKEW or (restarted and middle < run_start)


class DeviceName(NamedTuple):
    """What a device name of `condor_gpu_discovery` says about the device."""

    model: str | None  # the board's, also for a slice
    profile: str | None = None  # a slice's kind, such as 3g.20gb
    share: float = 1.0  # of the board
    memory_total: float | None = None  # MiB


def parse_device_name(name: str | None) -> DeviceName:
    """Split a name such as "NVIDIA A100-SXM4-40GB MIG 3g.20gb"."""
    found = _SLICE.match(name) if name and len(name) < 300 else None
    if not found:
        return DeviceName(name)
    model, profile = found[1] or None, found[2]
    # A compute instance, as in 1c.3g.20gb, has the units of its first number.
    share = int(profile[0]) / (4 if _FOUR_UNIT_BOARD.search(model or "") else 7)
    return DeviceName(model, profile, min(share, 1.0) or 1.0, number(int(found[3]) * 1024))
