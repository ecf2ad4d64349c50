"""Who pays for each moment of one device, so that no moment is charged twice."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

# In the order in which they pay.
PRIMARY, BACKFILL, LEASE = RANKS = range(3)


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
    active: list[tuple[float, int, float, Hold]] = []  # by end, with its rank's meter at its start
    claimed, meters = [0.0] * len(RANKS), [0.0] * len(RANKS)
    now = 0.0
    for number, arrival in enumerate(chain(holds, [None])):
        while active and active[0][0] <= (arrival.start if arrival else math.inf):
            end, _, reading, hold = heapq.heappop(active)
            _run_meters(meters, claimed, end - now)
            now = end
            claimed[hold.rank] -= hold.part
            yield hold, meters[hold.rank] - reading
        if arrival:
            if active:
                _run_meters(meters, claimed, arrival.start - now)
            now = arrival.start
            claimed[arrival.rank] += arrival.part
            heapq.heappush(active, (arrival.end, number, meters[arrival.rank], arrival))


def _run_meters(meters: list[float], claimed: list[float], seconds: float) -> None:
    left = 1.0
    for rank, claim in enumerate(claimed):
        meters[rank] += seconds if claim <= left + 1e-9 else seconds * left / claim
        # Shares such as 0.3333 are rounded, and three of them leave nothing.
        left -= claim
        if left <= 1e-3:
            break
