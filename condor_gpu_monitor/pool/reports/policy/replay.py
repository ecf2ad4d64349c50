"""Applies the idle policy's rules to one run's timeline.

A timeline has the average use of all a run's GPUs in each step. The run's ad adds, to the second, the idle
periods that lasted until its figures were computed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common import idle_policy
from condor_gpu_monitor.common.attributes.timeline_reading import Step
from condor_gpu_monitor.common.idle_policy import IdleRule, extend_idle_period, is_idle
from condor_gpu_monitor.common.model import IDLE_BELOW, IdlePeriod
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.pool.history.run import JobRun

# Why a run can't be judged.
NO_FIGURES, NO_TIMELINE, DOUBTFUL = "no-figures", "no-timeline", "doubtful"
COARSE, STOPS_EARLY = "coarse-steps", "stops-early"
# The figures of a job that the startd holds are at most this many seconds old.
_LONGEST_LAG = 660.0


class Hold(NamedTuple):
    """When a rule would have held a run."""

    time: float  # Unix time, by the execute node's clock
    is_doubtful: bool  # its steps' use was under 5% but not zero, and may have been brief full work
    rule: str


class RunReplay:
    """Replays the idle policy over one run.

    `was_held` says that the real idle policy ended the run, which was thus idle after its last figures.
    """

    def __init__(self, run: JobRun, steps: Sequence[Step], was_held: bool) -> None:
        self.run, self.step_seconds = run, max(step.seconds for step in steps)
        self.gpus = max(len(run.devices), round(run.gpus))
        end = steps[-1].start + steps[-1].seconds
        self._unseen = max(0.0, run.end - end) if run.after_update else 0.0
        self._idle_since = end - run.idle_at_end if run.idle_at_end else None
        # The run's end is in whole seconds.
        self._lag = min(max(0.0, run.end - end) + 1, _LONGEST_LAG) if was_held else 0.0
        self._steps, self._end = steps, end + self._lag
        # Without a gap's reason, an unmeasured step is a suspension or a checkpoint's upload.
        self._has_gaps = run.reason not in (None, Reason.STOPS_EARLY, Reason.SHUTDOWN)

    def hold(self, rule: IdleRule, limit: float) -> Hold | None:
        """The first hold by one rule, with a limit of this many seconds."""
        if rule is idle_policy.MOSTLY_IDLE:
            times = self._mostly_idle_holds(limit)
        elif rule is idle_policy.PARTLY_IDLE:
            times = self._partly_idle_holds(limit)
        else:
            times = self._idle_holds(limit)
        found = [Hold(time, is_doubtful, rule.name) for time, is_doubtful in times if time <= self._end]
        if not found:
            return None
        first = min(found)
        is_doubtful = all(it.is_doubtful for it in found if it.time <= first.time + self.step_seconds)
        return first._replace(is_doubtful=is_doubtful)

    def seconds_around(self, time: float) -> tuple[float, float, float]:
        """The GPU-seconds that were used before `time`, used after it, and idle after it."""
        before = after = idle = 0.0
        for step in self._steps:
            if step.average is not None:
                later = min(max(step.start + step.seconds - time, 0.0), step.seconds)
                before += step.average * (step.seconds - later)
                after += step.average * later
                idle += (self.gpus - step.average) * later
        if self._lag:
            idle += self.gpus * min(max(self._end - 1 - time, 0.0), self._lag - 1)
        return before, after, idle

    def why_unsure(self, limit: float) -> str | None:
        """For a run with no hold: why an idle period of `limit` seconds may yet have been in it."""
        longest = length = 0.0
        for step in self._steps:
            if step.average is None:
                continue
            if step.average < IDLE_BELOW:
                length += step.seconds
            else:
                # Its work may have been all at its start, or all at its end.
                idle = step.seconds * max(0.0, 1 - step.average / self.gpus)
                longest, length = max(longest, length + idle), idle
        if self._touched_gpus():
            longest = length = min(length, self.run.idle_at_end)
        if max(longest, length) >= limit:
            return COARSE
        return STOPS_EARLY if self._unseen and not self._lag and length + self._unseen >= limit else None

    def _measured_steps(self) -> Iterator[tuple[Step, float, bool]]:
        """Yield each measured step with its use, and whether a gap before it has ended all idle periods."""
        gap = 0.0
        for step in self._steps:
            if step.average is None:
                gap += step.seconds
                continue
            is_last = step is self._steps[-1]
            longer = step._replace(seconds=step.seconds + self._lag * is_last)
            use = step.average * step.seconds / longer.seconds if is_last and self._lag else step.average
            yield longer, use, self._has_gaps and gap > idle_policy.LONGEST_GAP_SECONDS
            gap = 0.0

    def _touched_gpus(self) -> bool:
        """Whether the ad shows that a step under 5% had work in it, which ended an idle period."""
        since = self._idle_since
        if since is None:
            return False
        before = [use for step, use, _ in self._measured_steps() if step.start <= since][-3:]
        return len(before) == 3 and 0 < max(before) < IDLE_BELOW

    def _idle_holds(self, limit: float) -> Iterator[tuple[float, bool]]:
        if self._idle_since is not None:
            yield self._idle_since + limit, False
        has_touched, seconds, is_doubtful = self._touched_gpus(), 0.0, False
        for step, use, after_gap in self._measured_steps():
            is_busy = not is_idle(use, 1) or (has_touched and use > 0)
            if is_busy or after_gap:
                seconds, is_doubtful = 0.0, False
            if not is_busy:
                is_doubtful = is_doubtful or use > 0
                if seconds + step.seconds >= limit:
                    yield step.start + limit - seconds, is_doubtful
                    return
                seconds += step.seconds

    def _mostly_idle_holds(self, limit: float) -> Iterator[tuple[float, bool]]:
        starts = self._device_starts()
        if len(starts) == self.gpus:
            yield max(starts) + limit, False
        period: IdlePeriod | None = None
        for step, use, after_gap in self._measured_steps():
            period = None if after_gap else period
            period = extend_idle_period(period, step.start, step.seconds, use * step.seconds)
            if period and period.seconds >= limit and not period.recent_work:
                yield step.start + max(0.0, step.seconds - (period.seconds - limit)), False
                return

    def _partly_idle_holds(self, limit: float) -> Iterator[tuple[float, bool]]:
        if self.gpus < 2 or self.run.requested < self.gpus:
            return
        yield from self._mostly_idle_holds(limit)
        yield from ((since + limit, False) for since in self._device_starts())
        # An older ad has only each GPU's average, which doesn't say when its work was done.
        for gpu in self.run.devices:
            if gpu.mostly_idle_since is None and gpu.average is not None and is_idle(gpu.average, 1):
                yield self._steps[0].start + limit, gpu.average > 0 or self._has_gaps

    def _device_starts(self) -> list[float]:
        """The starts of the periods in which a GPU was idle on average until the run's last figures."""
        first = self._steps[0].start
        return [max(gpu.mostly_idle_since, first) for gpu in self.run.devices if gpu.mostly_idle_since]


def replay_of(run: JobRun, was_held: bool) -> RunReplay | str:
    """A replay of the run, or why there can be none."""
    if run.average is None:
        return NO_FIGURES
    reasons = [code for gpu in run.devices for code in (gpu.reason or "").split(",") if code]
    if run.reason != Reason.SHUTDOWN and not idle_policy.idle_time_is_measured(run.reason, reasons):
        return DOUBTFUL
    steps = run.steps()
    return RunReplay(run, steps, was_held) if steps else NO_TIMELINE
