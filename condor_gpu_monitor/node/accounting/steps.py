"""Combines the steps of a run's holdings into its timeline, which agrees with the run's other figures."""

from __future__ import annotations

import math

from condor_gpu_monitor.common.model import RunSteps, RunUsage, Span
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.course import UNSEEN, Course
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.timeline import clip
from condor_gpu_monitor.node.accounting.usage import is_awaited

_STEADY = 0.1  # how near to its average the latest use of a steady device is
_LATELY = 8.0
_NOTHING = 1e-3  # seconds; taking spans back leaves rounding behind


def steps_of(run: RunAccount, usage: RunUsage, now: float) -> RunSteps | None:
    """The run's timeline at `now`. A figure that its `usage` leaves undefined is missing from every step."""
    if usage.average is None and usage.memory is None:
        return None
    start, until = run.claim.start, min(now, run.timeline.end or now)
    courses = [holding.course.copy() for holding in run.holdings]
    ends = [_catch_up(course, holding, run, until, now) for course, holding in zip(courses, run.holdings)]
    seconds = max(round(max(ends) - start, 2), 0.01)
    for course in courses:
        course.end_level(until)
        course.reach(start + seconds)
    width = max(course.width for course in courses)
    for course in courses:
        while course.width < width:
            course.widen()
    count = math.ceil(seconds / width)

    # The last look may be newer than the last sample.
    peaks = _highest([[*course.memory[: count - 1], max(course.memory[count - 1 :])] for course in courses])
    memory = [None if peak == UNSEEN or usage.memory is None else peak for peak in peaks]
    if usage.average is None:
        return RunSteps(start, seconds, width, len(courses), [None] * count, [0.0] * count, memory)
    measured = _highest([course.measured.tolist()[:count] for course in courses])
    busy = _summed_busy(courses, measured)
    averages = [amount / time if time > _NOTHING else None for amount, time in zip(busy, measured)]
    return RunSteps(start, seconds, width, len(courses), averages, measured, memory)


def _catch_up(course: Course, holding: Holding, run: RunAccount, until: float, now: float) -> float:
    """Fill in the samples that are still in the driver if the use is steady, and return the series' end."""
    through = holding.total("utilization").through
    awaited = clip([Span(through, until, 0.0)], run.timeline.working(), through)
    if not (awaited and any(course.measured) and is_awaited(holding, run.timeline.worked_until(now), now)):
        return until
    latest = slice(max(0, int((through - _LATELY - course.start) / course.width)), None)
    average = _mean(course, slice(None))
    if abs(_mean(course, latest) - average) > _STEADY:
        return until if run.timeline.suspended else awaited[0].start
    course.add([span._replace(value=average) for span in awaited])
    return until


def _mean(course: Course, steps: slice) -> float:
    return sum(course.busy[steps]) / max(sum(course.measured[steps]), _NOTHING)


def _highest(rows: list[list[float]]) -> list[float]:
    return rows[0] if len(rows) == 1 else list(map(max, *rows))


def _summed_busy(courses: list[Course], measured: list[float]) -> list[float]:
    """Each step's busy seconds, summed over the devices.

    Where only others were measured, a device counts at its own average, as it does in the run's average.
    """
    if len(courses) == 1:
        return courses[0].busy.tolist()
    summed = [0.0] * len(measured)
    for course in courses:
        average = _mean(course, slice(None))
        steps = zip(summed, course.busy, course.measured, measured)
        summed = [others + busy + (time - own) * average for others, busy, own, time in steps]
    return summed
