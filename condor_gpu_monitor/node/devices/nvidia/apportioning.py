"""Divides a counter's gain over time, in proportion to the GPU's utilization.

A counter is read seldom, and late on a slow driver, so its span can reach across a run's start or end.
The ring of utilization samples says when the GPU was idle within it.
"""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.model import Span

# Over less time than this, the ring's own period would misplace more than the apportioning puts right.
_SHORTEST = 0.5
# A load that comes and goes more often than this is close enough to its mean.
_MOST_INTERVALS = 7


def busy_intervals(start: float, end: float, busy: Sequence[Span]) -> list[Span]:
    """Cut `start` to `end` into idle and busy intervals, each with its utilization. Empty if unknown."""
    inside = [span for span in busy if span.end > start and span.start < end]
    if not inside or inside[0].start > start + _SHORTEST or inside[-1].end < end - 2 * _SHORTEST:
        return []
    found: list[Span] = []
    edge = start
    for span in inside:
        if span.start > edge + _SHORTEST:
            return []
        until = end if span is inside[-1] else span.end
        if found and bool(found[-1].value) == bool(span.value):
            last = found.pop()
            mean = (last.value * (edge - last.start) + span.value * (until - edge)) / (until - last.start)
            found.append(Span(last.start, until, mean))
        else:
            found.append(Span(edge, until, span.value))
        edge = until
    return found


def apportioned(span: Span, intervals: Sequence[Span], idle: float, most: float) -> tuple[Span, ...]:
    """Return spans with the same total as `span`, or `span` itself if that can't be done.

    They have the value `idle` where the GPU was idle, and the rest in proportion to its work, up to `most`.
    """
    seconds = span.end - span.start
    if not 1 < len(intervals) <= _MOST_INTERVALS or seconds < _SHORTEST or span.value <= idle:
        return (span,)
    work = sum([value * (end - start) for start, end, value in intervals])
    gain = (span.value - idle) * seconds / work
    found = tuple(Span(start, end, idle + gain * value) for start, end, value in intervals)
    # The amount is then not this work's alone.
    return found if max(piece.value for piece in found) <= most else (span,)
