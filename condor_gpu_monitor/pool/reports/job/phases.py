"""What a run's timeline shows: a slow start, stalls, an idle end, and memory that keeps growing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, groupby
from statistics import median
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.timeline_reading import Timeline
from condor_gpu_monitor.common.model import IDLE_BELOW

# Work before the start or after the end of the real work, such as making a context, is under this part of it.
_TRIFLE = 0.01
_UNSEEN_START = 0.05  # of the run
_DEEP = 0.2  # A stall is at least this far below the usual use, and under half of it.
# Growth shows in nearly each of these parts of the run, and comes to this part of the peak.
_PARTS, _GROWTH = 8, 0.1


class _Use(NamedTuple):
    at: float  # seconds into the run
    seconds: float
    use: float  # from 0 to 1


class Stall(NamedTuple):
    at: float  # seconds into the run
    lost: float  # seconds of work at the usual use
    is_idle: bool  # and not merely slower


class Phases(NamedTuple):
    """Times are measured seconds."""

    seconds: float
    lead: float  # before the work began
    tail: float  # after it ended
    stalls: list[Stall]  # between those

    @property
    def stall_period(self) -> float:
        return median(later.at - stall.at for stall, later in zip(self.stalls, self.stalls[1:]))


class Growth(NamedTuple):
    first: int  # MiB
    last: int
    seconds: float


def phases_of(timeline: Timeline, gpus: float) -> Phases | None:
    """`gpus` is the number that the run used at all. None if it never really worked."""
    steps = [
        _Use(step.start - timeline.start, step.seconds, step.average / gpus)
        for step in timeline.steps
        if step.average is not None
    ]
    work = sum(step.seconds * step.use for step in steps if step.use >= IDLE_BELOW)
    if work <= 1 or work < sum(step.seconds * step.use for step in steps) / 4:
        return None
    first, last = _idle_steps(steps, work), len(steps) - _idle_steps(steps[::-1], work)
    lead, stalls = _seconds(steps[:first]), _stalls(steps[first:last])
    if lead and steps[0].at > _UNSEEN_START * timeline.seconds:
        # It may have worked before the timeline shows it.
        lead, stalls = 0.0, [Stall(steps[0].at, lead, True), *stalls]
    return Phases(_seconds(steps), lead, _seconds(steps[last:]), stalls)


def _seconds(steps: Sequence[_Use]) -> float:
    return sum(step.seconds for step in steps)


def _idle_steps(steps: Sequence[_Use], work: float) -> int:
    """How many come before the work."""
    done, count = 0.0, 0
    for number, step in enumerate(steps, 1):
        if step.use < IDLE_BELOW:
            count = number
        elif (done := done + step.seconds * step.use) > max(_TRIFLE * work, min(1.0, work / 4)):
            break
    return count


def _stalls(steps: Sequence[_Use]) -> list[Stall]:
    # Half of the work was done at the usual use or above.
    ranked = sorted(steps, key=lambda step: step.use)
    done = list(accumulate(step.seconds * step.use for step in ranked))
    usual = next(step.use for step, amount in zip(ranked, done) if amount >= done[-1] / 2)
    limit = max(min(usual / 2, usual - _DEEP), IDLE_BELOW if usual > 2 * IDLE_BELOW else 0)
    runs = [(is_low, list(run)) for is_low, run in groupby(steps, lambda step: step.use < limit)]
    stalls = []
    for is_low, run in runs[1:-1]:
        if is_low:
            lost = sum(step.seconds * (1 - step.use / usual) for step in run)
            idle = _seconds([step for step in run if step.use < IDLE_BELOW])
            stalls.append(Stall(run[0].at, lost, idle > lost / 2))
    return stalls


def growth_of(timeline: Timeline) -> Growth | None:
    """Memory that rose all through the work. A few steps up, as from one phase to the next, are not that."""
    busy = [step.start for step in timeline.steps if (step.average or 0) >= IDLE_BELOW]
    steps = [step for step in timeline.steps if not busy or busy[0] <= step.start <= busy[-1]]
    seen = [(step.start, step.memory) for step in steps if step.memory]
    if len(seen) < 2 * _PARTS:
        return None
    parts = [
        seen[len(seen) * number // _PARTS : len(seen) * (number + 1) // _PARTS] for number in range(_PARTS)
    ]
    times, peaks = zip(*(max(part, key=lambda step: step[1]) for part in parts))
    # The first part has the program's loading in it.
    grown = peaks[-1] - peaks[1]
    rises = [later - peak for peak, later in zip(peaks[1:], peaks[2:])]
    steady = sum(rise > grown / len(rises) / 4 for rise in rises) >= len(rises) - 1
    if not (steady and min(rises) >= 0 and rises[-1] > 0 and grown >= _GROWTH * peaks[-1]):
        return None
    return Growth(peaks[1], peaks[-1], times[-1] - times[1])
