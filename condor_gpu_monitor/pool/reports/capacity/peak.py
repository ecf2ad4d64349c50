"""The most GPUs that were held at one time."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy

# A change is one integer: its second, and in the low bits its size in 840ths of a GPU, of which every
# usual share has a whole number. Within a second, those that let go sort first.
_UNIT, _BITS = 840, 26
_ZERO, _MASK, _LATEST = 1 << _BITS - 1, (1 << _BITS) - 1, 1 << 63 - _BITS


def changes_of(starts: Any, ends: Any, gpus: Any) -> Any:
    """As `Peak.add` makes them, from arrays: a row of two for each stay."""
    first, last, size = starts.astype("q"), ends.astype("q"), (gpus * _UNIT).round().astype("q")
    counts = (first < last) & (size < _ZERO) & (last < _LATEST)
    return (numpy.array([(first << _BITS) + size, (last << _BITS) - size]) * counts).T + _ZERO


class Peak:
    """It keeps 16 bytes for each stay."""

    def __init__(self) -> None:
        self._changes = array("q")

    def add(self, start: float, end: float, gpus: float) -> None:
        first, last, size = int(start), int(end), round(gpus * _UNIT)
        if first < last and size < _ZERO and last < _LATEST:
            self._changes.extend(((first << _BITS) + _ZERO + size, (last << _BITS) + _ZERO - size))

    def add_changes(self, changes: Any) -> None:
        self._changes.frombytes(changes.tobytes())

    def add_sharers(self, stays: Sequence[tuple[float, float, float]], whole: float) -> None:
        """Each one's start, end and GPUs, on one device. Together they hold at most `whole`."""
        changes = sorted(it for start, end, gpus in stays for it in ((start, gpus), (end, -gpus)))
        held = 0.0
        for (start, change), (end, _) in zip(changes, changes[1:]):
            held += change
            if held > 1e-6:
                self.add(start, end, min(held, whole))

    def highest(self) -> float:
        levels = numpy.sort(self._changes)
        levels &= _MASK
        levels -= _ZERO
        return round(int(levels.cumsum(out=levels).max(initial=0)) / _UNIT, 2)
