"""Computes how much of each metric in a reading goes to one holding. It changes no state."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.model import JOB_COUNTERS, Reading, Span
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.node.accounting.energy import carry_forward, edge_error
from condor_gpu_monitor.node.accounting.holding import Busy, Holding, ReadingCharge
from condor_gpu_monitor.node.accounting.memory import memory_of
from condor_gpu_monitor.node.accounting.ownership import BusyShare, Ownership
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline, clip
from condor_gpu_monitor.node.accounting.totals import integral

_UNSPLIT = (Reason.SHARED, Reason.MPS)
# Under a light load, a batch of samples may catch no process. The last split stands in for this long.
_SPLIT_LASTS = 5.0
# The promised accuracy allows for spans this long at a run's edges.
_SHORT_SPAN = 1.1


def charge_of(
    reading: Reading,
    before: Reading | None,
    ownership: Ownership,
    timeline: ProcessTimeline,
    holding: Holding,
) -> ReadingCharge:
    part = ownership.part
    if part.unsampled and holding.last_part and reading.time - holding.last_part[0] <= _SPLIT_LASTS:
        part = holding.last_part[1]._replace(unsampled=True)
    busy = _busy(reading, part, timeline, holding)
    power, power_error = _power(reading.spans.get("power", ()), busy.spans, timeline, holding)
    spans = {"power": power} if reading.spans.get("power") else {}
    causes = {"power": reading.reasons["power"]} if power and "power" in reading.reasons else {}
    for metric in JOB_COUNTERS:
        if counted := reading.spans.get(metric):
            # Counters describe the whole device, so they are ours only if no one else computed.
            if part.fraction in (0.0, 1.0) or not any(span.value for span in counted):
                inside = clip(counted, timeline.working(), holding.total(metric).through)
                spans[metric] = _scaled(inside, part.fraction or 0.0)
            else:
                spans[metric], causes[metric] = [], part.reason or Reason.SHARED
        elif metric in reading.reasons:
            causes[metric] = reading.reasons[metric]
    lives = timeline.lives_between(reading.time, reading.time)
    idle = holding.device.idle_memory if holding.device else 0.0
    memory = memory_of(reading, before, ownership, holding.baseline, idle) if lives else None
    return ReadingCharge(part, ownership.has_foreign_processes, busy, spans, causes, power_error, memory)


def _scaled(spans: list[Span], factor: float) -> list[Span]:
    return spans if factor == 1 else [Span(start, end, value * factor) for start, end, value in spans]


def _busy(reading: Reading, part: BusyShare, timeline: ProcessTimeline, holding: Holding) -> Busy:
    batch, reason = reading.spans.get("utilization"), reading.reasons.get("utilization")
    if not batch:
        skipped = timeline.worked_between(holding.last_reading or reading.time, reading.time)
        return Busy([], reason, skipped if reason in _UNSPLIT else 0.0)
    after = holding.total("utilization").through
    inside = clip(batch, timeline.working(), after)
    busy, seconds = integral(inside)
    # An idle device is idle for all its sharers, unless the driver never can tell them apart.
    never_split = part.reason and not part.vacant and (part.reason == Reason.MPS or holding.unsplit_seconds)
    if seconds and part.fraction is None and (busy or never_split):
        return Busy([], part.reason or Reason.SHARED, seconds if part.reason else 0.0, dropped=True)
    if busy and part.fraction is not None and part.fraction < 1:
        # The fraction is of the whole batch, which may reach back to before the run or a restart.
        whole, _ = integral(batch)
        in_run, _ = integral(clip(batch, timeline.working(), 0.0))
        inside = _scaled(inside, min(1.0, whole * part.fraction / in_run))
    # NVML's long spans are runs of equal samples. A counter's long span hides when the work was done.
    error = (
        0.0
        if reading.source == "nvml"
        else sum([_busy_edge_error(s, timeline) for s in batch if s.end > after])
    )
    return Busy(inside, reason, error=error)


def _busy_edge_error(span: Span, timeline: ProcessTimeline) -> float:
    """The busy seconds that a span over an edge of the run may put on the wrong side of it."""
    length = span.end - span.start
    if length <= _SHORT_SPAN:
        return 0.0
    inside, busy = timeline.worked_between(span.start, span.end), span.value * length
    least, most = max(0.0, busy - (length - inside)), min(inside, busy)
    return max(span.value * inside - least, most - span.value * inside, 0.0)


def _power(
    spans: Sequence[Span], busy: Sequence[Span], timeline: ProcessTimeline, holding: Holding
) -> tuple[list[Span], float]:
    """The run's part of the power spans, and its largest error in seconds of the board's full power."""
    total, end = holding.total("power"), timeline.end
    inside = clip(spans, timeline.intervals, total.through)
    error = sum([edge_error(span, timeline) for span in spans if span.end > total.through])
    if error and end is not None and total.seconds and len(inside) == 1:
        # A reading that came late has the time after the run in it.
        carried = carry_forward(total, holding.total("utilization"), busy, timeline, end)
        if carried.error + carried.unknown < error:
            return [inside[0]._replace(value=carried.watts)], carried.error + carried.unknown
    return inside, error
