"""Combines the steps of a run's holdings into its timeline, which agrees with the run's other figures."""

from __future__ import annotations

import math

from condor_gpu_monitor.common.model import RunSteps, RunUsage, Span
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.step_series import UNSEEN, StepSeries
from condor_gpu_monitor.node.accounting.timeline import clip
from condor_gpu_monitor.node.accounting.usage import is_awaited

_STEADY = 0.1  # how near to its average the latest use of a steady device is
_LATELY = 8.0
_NOTHING = 1e-3  # seconds; taking spans back leaves rounding behind


def steps_of(run: RunAccount, usage: RunUsage, now: float) -> RunSteps | None:
    """The run's timeline at `now`. A figure that its `usage` leaves undefined is missing from every step."""
    if usage.average is None and usage.memory is None:
        return None
    start, until = run.identity.start, min(now, run.timeline.end or now)
    all_series = [holding.steps.copy() for holding in run.holdings]
    ends = [_catch_up(series, holding, run, until, now) for series, holding in zip(all_series, run.holdings)]
    seconds = max(round(max(ends) - start, 2), 0.01)
    for series in all_series:
        series.end_level(until)
        series.extend_to(start + seconds)
    width = max(series.width for series in all_series)
    for series in all_series:
        while series.width < width:
            series.widen()
    count = math.ceil(seconds / width)

    # The last look may be newer than the last sample.
    peaks = _highest(
        [[*series.memory[: count - 1], max(series.memory[count - 1 :])] for series in all_series]
    )
    memory = [None if peak == UNSEEN or usage.memory is None else peak for peak in peaks]
    if usage.average is None:
        return RunSteps(start, seconds, width, len(all_series), [None] * count, [0.0] * count, memory)
    measured = _highest([series.measured.tolist()[:count] for series in all_series])
    busy = _summed_busy(all_series, measured)
    averages = [amount / time if time > _NOTHING else None for amount, time in zip(busy, measured)]
    return RunSteps(start, seconds, width, len(all_series), averages, measured, memory)


def _catch_up(series: StepSeries, holding: Holding, run: RunAccount, until: float, now: float) -> float:
    """Fill in the samples that are still in the driver if the use is steady, and return the series' end."""
    through = holding.total("utilization").through
    awaited = clip([Span(through, until, 0.0)], run.timeline.working(), through)
    if not (awaited and any(series.measured) and is_awaited(holding, run.timeline.worked_until(now), now)):
        return until
    latest = slice(max(0, int((through - _LATELY - series.start) / series.width)), None)
    average = _mean(series, slice(None))
    if abs(_mean(series, latest) - average) > _STEADY:
        return until if run.timeline.suspended else awaited[0].start
    series.add([span._replace(value=average) for span in awaited])
    return until


def _mean(series: StepSeries, steps: slice) -> float:
    return sum(series.busy[steps]) / max(sum(series.measured[steps]), _NOTHING)


def _highest(rows: list[list[float]]) -> list[float]:
    return rows[0] if len(rows) == 1 else list(map(max, *rows))


def _summed_busy(all_series: list[StepSeries], measured: list[float]) -> list[float]:
    """Each step's busy seconds, summed over the devices.

    Where only others were measured, a device counts at its own average, as it does in the run's average.
    """
    if len(all_series) == 1:
        return all_series[0].busy.tolist()
    summed = [0.0] * len(measured)
    for series in all_series:
        average = _mean(series, slice(None))
        steps = zip(summed, series.busy, series.measured, measured)
        summed = [others + busy + (time - own) * average for others, busy, own, time in steps]
    return summed
