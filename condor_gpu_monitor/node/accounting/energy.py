"""Estimates energy between the readings of the energy counter, which are seconds apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.model import Span
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline, clip, overlap
from condor_gpu_monitor.node.accounting.totals import Total, integral

# The counter moves in steps, so a shorter interval is a noisy guide.
_GUIDE_SECONDS = 2.0
# Figures are mostly computed just after a reading, when too little is carried to be worth weighing.
_MOMENT = 0.1


class Estimate(NamedTuple):
    watts: float
    error: float  # the error, at most, in seconds of the board's full power
    unknown: float  # the seconds for which the load is not known, which `error` leaves out


def carry_forward(
    power: Total, busy: Total, news: Sequence[Span], timeline: ProcessTimeline, end: float
) -> Estimate:
    """Estimate the power from its last reading until `end`. The error grows with the change in load.

    `news` are spans of utilization that `busy` doesn't have yet. `power` must have some seconds.
    """
    start = power.through
    if end - start <= _MOMENT:
        return Estimate((power.latest[-1].value if power.latest else power.amount / power.seconds), 0.0, 0.0)
    guide = [(start - _GUIDE_SECONDS, start)]
    loads = [*busy.latest, *news, *[Span(first, last, 0.0) for first, last in timeline.suspensions]]
    joules, seconds = integral(clip(power.latest, guide, 0.0))
    # A span of power says nothing of its parts, so compare with the load of all of it.
    began = min([span.start for span in power.latest if span.end > guide[0][0]], default=start)
    was_busy, was_measured = integral(clip(loads, [(began, start)], 0.0))
    if not (seconds and was_measured):
        joules, seconds, was_busy, was_measured = power.amount, power.seconds, busy.amount, busy.seconds
    is_busy, is_measured = integral(clip(loads, [(start, end)], 0.0))
    error = abs(is_busy - is_measured * was_busy / was_measured) if was_measured else 0.0
    return Estimate(joules / seconds, error, max(0.0, end - start - is_measured))


def edge_error(span: Span, timeline: ProcessTimeline) -> float:
    """The error, in seconds of full power, of using a span's mean for the part in which the run lived."""
    length = span.end - span.start
    inside = overlap(timeline.intervals, span.start, span.end)
    return inside * (length - inside) / length if inside else 0.0
