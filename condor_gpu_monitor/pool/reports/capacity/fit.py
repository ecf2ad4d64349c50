"""Whether a run's use of one GPU would have fitted a slice of it, or a smaller model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from condor_gpu_monitor.pool.reports.stays import Stays

HEADROOM = 1.1  # on a run's peak memory
# The largest slice of which a board has two has half its memory, and 3 of its 7 compute units.
SLICE_MEMORY, SLICE_USE = 0.5, 3 / 7
SMALLER_USE = 0.5
_HAS_SLICES = re.compile(r"\b(A30|[AH][128]00|H20|G?[BH][23]00|RTX PRO [56]000|MI3\d\d[AX])\b", re.IGNORECASE)


class Room(NamedTuple):
    """The most peak memory, in MiB, with which a run of one model would have fitted; -1 for nowhere."""

    in_slice: float
    in_smaller: float
    smaller: str | None  # the pool's model with the next less memory


def room_below(model: str | None, memories: Mapping[str, float]) -> Room:
    """`memories` has the MiB of each model whose size an ad gave."""
    if not model or model not in memories:
        return Room(-1, -1, None)
    # Boards that are sold as the same size differ by a few percent.
    less = [(memory, name) for name, memory in memories.items() if memory < 0.8 * memories[model]]
    memory, smaller = max(less) if less else (-HEADROOM, None)
    in_slice = memories[model] * SLICE_MEMORY / HEADROOM if _HAS_SLICES.search(model) else -1
    return Room(in_slice, memory / HEADROOM, smaller)


def seconds_fitting(stays: Stays, rooms: Sequence[Room | None], counts: Any) -> Any:
    """Three rows of the stays' seconds: of a known size, that fit a slice, and that fit a smaller model.

    Each room is for that many of `stays` in turn. It is None for a slice or a share, as they are small.
    """
    limits = [(1, room.in_slice, room.in_smaller) if room else (0, -1, -1) for room in rooms]
    is_whole, in_slice, in_smaller = numpy.repeat(limits, counts, 0).T
    used, memory, measured = stays["used"], stays["memory"], stays["used"] + stays["idle"]
    sized = (measured + stays["unmeasured"]) * is_whole * ((memory >= 0) & (measured > 0))
    fits_slice = (memory <= in_slice) & (used <= SLICE_USE * measured)
    fits_smaller = (memory <= in_smaller) & (used <= SMALLER_USE * measured)
    return numpy.array([sized, sized * fits_slice, sized * fits_smaller])
