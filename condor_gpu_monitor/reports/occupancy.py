"""Who pays for each moment of one device, so that no moment is charged twice."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# In the order in which they pay.
PRIMARY, BACKFILL, LEASE = range(3)


class Hold(NamedTuple):
    start: float
    end: float
    rank: int
    part: float  # of the device
    payer: Any


def seconds_charged(holds: Iterable[Hold]) -> Iterator[tuple[Hold, float]]:
    """Each of `holds`, which come in order of start, with the seconds for which it pays for its part.

    Primary jobs pay first, backfill jobs for what they leave, and a lease for what is left after that.
    Holds of one rank that claim more than there is divide it in proportion.
    """
    active: list[Hold] = []
    charged: list[float] = []
    now = -math.inf
    for arrival in _then_none(holds):
        until = arrival.start if arrival else math.inf
        while active and now < until:
            step_end = min(until, *(hold.end for hold in active))
            _charge(active, charged, step_end - now)
            now = step_end
            for index in reversed(range(len(active))):
                if active[index].end <= now:
                    yield active.pop(index), charged.pop(index)
        if arrival:
            now = arrival.start
            active.append(arrival)
            charged.append(0.0)


def _then_none(holds: Iterable[Hold]) -> Iterator[Hold | None]:
    yield from holds
    yield None


def _charge(active: list[Hold], charged: list[float], seconds: float) -> None:
    if len(active) == 1 and active[0].part <= 1:
        charged[0] += seconds
        return
    claimed = [0.0, 0.0, 0.0]
    for hold in active:
        claimed[hold.rank] += hold.part
    left, granted = 1.0, []
    for claim in claimed:
        granted.append(min(left / claim, 1) if claim else 0)
        # Shares such as 0.3333 are rounded, and three of them leave nothing.
        left = left - claim if left - claim > 1e-3 else 0
    for index, hold in enumerate(active):
        charged[index] += seconds * granted[hold.rank]
