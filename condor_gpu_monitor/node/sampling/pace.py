"""How often the monitor polls, and how often it reads and writes everything, which is a round."""

from __future__ import annotations

from collections.abc import Mapping

AWAITED = float("inf")  # stands for the start of a job that is about to begin

_POLL = 1.0
# An allocation that is held for 2 s must still be seen.
SLOWEST_POLL = 1.6
# A short job's ad gets the last figures before its exit, so a young run's counters are read often.
_YOUNG_SECONDS, _YOUNG_POLL = 8.0, 0.5
# In a run this old, whatever happens in one slow poll is within the average's tolerance.
_SETTLED_SECONDS = 60.0
# A round comes with the first poll after this. So the snapshot is under 10 s old, and the driver's ring,
# which holds 12 s, covers a round and a restart.
_SHORTEST_ROUND, _LONGEST_ROUND = 4.5, 8.2


def round_seconds(jobs: int) -> float:
    """Return the seconds between rounds. A round's cost grows with the jobs, so they come less often."""
    return min(max(1.1 * jobs - 0.5, _SHORTEST_ROUND), _LONGEST_ROUND)


def near_an_edge(starts: Mapping[str, float], now: float) -> set[str]:
    """The devices of runs that have just begun, or are about to."""
    return {device_id for device_id, start in starts.items() if now - start < _YOUNG_SECONDS}


class Pace:
    def __init__(self) -> None:
        self.steady = False  # every device does as expected
        self.over_budget = False  # a driver is too slow for what is asked

    @property
    def tolerance(self) -> float:
        """How far a published average may drift before the driver's samples are charged."""
        return 0.015 if self.steady else 0.004

    def poll_seconds(self, youngest: float) -> float:
        """Return the seconds between polls. `youngest` is the youngest job's age, or infinite with no job."""
        if self.over_budget:
            return SLOWEST_POLL
        if youngest < _YOUNG_SECONDS:
            return _YOUNG_POLL
        return SLOWEST_POLL if self.steady or youngest > _SETTLED_SECONDS else _POLL
