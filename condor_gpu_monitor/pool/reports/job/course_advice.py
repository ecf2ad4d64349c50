"""Advice on when in its run a job's GPUs were idle, and on how its memory went."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import mebibytes, percent
from condor_gpu_monitor.pool.reports.job.phases import Growth, Phases

LONG_WAIT = 600
RECURRING = 3  # stalls
_WORTH_A_WORD = 0.1  # of the run
_SHORTEST = 5  # seconds


class Loss(NamedTuple):
    """Idle time that has a cause of its own, and so says nothing of how well the job works otherwise."""

    seconds: float
    code: str
    text: str
    submit: str | None = None


def losses(seconds: float, idle_at_end: float, phases: Phases | None) -> Iterator[Loss]:
    """`seconds` are the program's. Without `phases`, only the idle end is known."""
    if phases and _is_long(phases.lead, seconds):
        text = (
            f"Its GPU(s) did nothing for the first {show_duration(phases.lead)} of {show_duration(seconds)}. "
            "Fetch, unpack and prepare its data in an earlier job without GPUs."
        )
        yield Loss(phases.lead, "slow-start", text)
    if phases:
        yield from _stalls(phases, seconds)
    idle = max(idle_at_end, phases.tail if phases else 0)
    if seconds > idle >= max(min(LONG_WAIT, seconds / 2), seconds / 10) or (
        phases and _is_long(idle, seconds)
    ):
        limit = math.ceil((seconds - idle) * 1.5 / 60) * 60
        text = (
            f"Its GPU(s) did nothing for the last {show_duration(idle)} of {show_duration(seconds)}. "
            "Move that work to a job without GPUs; if the program hangs, limit its time."
        )
        yield Loss(idle, "went-idle", text, f"allowed_execute_duration = {limit}")


def _is_long(idle: float, seconds: float) -> bool:
    return seconds > idle >= max(min(LONG_WAIT, seconds / 5), _WORTH_A_WORD * seconds, _SHORTEST)


def _stalls(phases: Phases, seconds: float) -> Iterator[Loss]:
    lost = sum(stall.lost for stall in phases.stalls)
    if len(phases.stalls) >= RECURRING and lost >= _WORTH_A_WORD * phases.seconds:
        period = show_duration(phases.stall_period)
        text = (
            f"Its GPU(s) stalled {len(phases.stalls)} times, about every {period}, "
            f"which took {percent(lost / phases.seconds)} of the run. Look at what it does then, such as "
            "saving a checkpoint, validating or loading data, and do that less often or in the background."
        )
        yield Loss(lost, "stalls", text)
        return
    pauses = [stall for stall in phases.stalls if stall.is_idle]
    if _is_long(paused := sum(pause.lost for pause in pauses), seconds):
        when = " and ".join(f"{show_duration(it.lost)} from {show_duration(it.at)} on" for it in pauses)
        text = (
            f"In mid-run, its GPU(s) did nothing for {when}. See in its log what it did then. If that needs "
            "no GPU, split the job there."
        )
        yield Loss(paused, "pause", text)


def on_growth(growth: Growth, total: float | None) -> str:
    text = (
        f"Its GPU memory kept growing, from {mebibytes(growth.first)} to {mebibytes(growth.last)} in "
        f"{show_duration(growth.seconds)}."
    )
    if total and total > growth.last:
        left = (total - growth.last) / (growth.last - growth.first) * growth.seconds
        text += f" At that rate it fills the GPU's {mebibytes(total)} in another {show_duration(left)}."
    return f"{text} Look for a leak, such as tensors that are kept from one step to the next."
