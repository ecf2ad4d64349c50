"""Stays, each one device's part of a run or a lease within one span, and which of them overlap."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

# There are millions, so one is a plain tuple of these fields, and `Stays` is a numpy array of STAY.
STAY = np.dtype(
    [
        ("device", "i8"),
        ("start", "f8"),
        ("end", "f8"),
        ("rank", "i8"),
        ("account", "i8"),
        ("gpus", "f8"),
        ("used", "f8"),  # seconds, as are the next two
        ("idle", "f8"),
        ("unmeasured", "f8"),
        ("joules", "f8"),
        ("memory", "f8"),  # the peak MiB, or -1
        ("wait", "f8"),  # the job's, in seconds, or -1
    ]
)
Stay = tuple[int, float, float, int, int, float, float, float, float, float, float, float]
Stays = Any
pack_stay = struct.Struct("qddqqddddddd").pack
_LATEST = 1 << 40  # seconds


def in_order(packed: bytes) -> Stays:
    """By device, and then by start."""
    stays = np.frombuffer(packed, STAY)
    return stays.take(np.lexsort((stays["start"], stays["device"])))


def are_alone(stays: Stays) -> Any:
    """Whether each of `stays`, which are `in_order`, shares no second with another on its device."""
    # Each device gets a stretch of time after the one before, so that one running maximum serves all.
    shift = np.unique(stays["device"], return_inverse=True)[1] * (2 * _LATEST)
    starts = np.floor(stays["start"]).clip(0, _LATEST).astype("i8") + shift
    ends = np.ceil(stays["end"]).clip(0, _LATEST).astype("i8") + shift
    has_break = starts[1:] >= np.maximum.accumulate(ends)[:-1]
    return np.append(True, has_break) & np.append(has_break, True)


def overlapping(stays: list[Stay]) -> Iterator[list[Stay]]:
    """Of one device's stays, in order of start: each set that no free moment divides."""
    together, reached = [stays[0]], stays[0][2]
    for stay in stays[1:]:
        if stay[1] >= reached:
            yield together
            together, reached = [stay], stay[2]
        else:
            together.append(stay)
            reached = max(reached, stay[2])
    yield together
