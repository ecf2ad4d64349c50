"""The ways in which one past run held GPUs without using them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.pool.ads.live import is_sure
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.reports.idle.claim import IdleRules
from condor_gpu_monitor.pool.reports.shares import device_parts
from condor_gpu_monitor.pool.reports.usage.report import Tally, part_within

Part = tuple[Gpu, float, "float | None"]  # as from `device_parts`


class Spell(NamedTuple):
    kind: str
    gpus: list[Part]
    seconds: float  # within the period
    after: float = 0.0  # the seconds of these GPUs that the run's other idle spells have taken

    def tally(self, run: JobRun, period: Period) -> Tally:
        """Its GPU-seconds, as a part of those that `report usage` has for the run."""
        theirs, ours = Tally(), Tally()
        taken = self.after * sum(count for _, count, _ in self.gpus)
        for _, count, average in self.gpus:
            theirs.add(run, part_within(run, period), count, average)
            ours.allocated += count * self.seconds
        if self.kind not in ("unmeasured", "suspended"):
            ours.measured = min(ours.allocated, theirs.measured)
            ours.used = max(ours.measured - max(theirs.measured - theirs.used - taken, 0), 0)
        return ours


def spells_of(run: JobRun, period: Period, rules: IdleRules) -> Iterator[Spell]:
    """They never overlap."""
    part, every = part_within(run, period), list(device_parts(run))
    is_low = (run.average or 0) < rules.below * run.gpus
    yield Spell("suspended", every, run.suspended * part)
    if not run.requested and is_low:
        yield Spell("not-requested", every, (run.seconds - run.suspended) * part)
    elif run.average is None or not is_sure(run.reason, run.measured / run.seconds):
        yield Spell("unmeasured", every, (run.seconds - run.suspended - run.measured) * part)
        yield Spell("doubtful", every, run.measured * part * is_low)
    else:
        spell = _idle_spell(run, every, period, rules)
        yield from _with_pauses(spell, run, every, period, rules) if run.pauses else [spell]


def _with_pauses(
    spell: Spell, run: JobRun, every: list[Part], period: Period, rules: IdleRules
) -> Iterator[Spell]:
    """`spell` is what the run's averages and its idle end show."""
    pauses = run.pauses or ()
    work = (run.average or 0) * run.measured
    if spell.kind in ("starting", "never-used") and sum(pause.busy for pause in pauses) + 1 < work / 2:
        # Long pauses drag the average down, but the job did work between them.
        spell = Spell("went-idle", every, 0.0)
    seconds = {"went-idle": 0.0, "stalled": 0.0, "slow-start": 0.0}
    for pause in pauses:
        kind = "slow-start" if pause.is_first else "went-idle" if pause.is_last else "stalled"
        # Every job takes a while to load its data and to write its results.
        is_usual = kind != "stalled" and pause.seconds < min(rules.starting, run.measured / 5)
        within = period.overlap(pause.start, pause.end) * pause.seconds / (pause.end - pause.start)
        if not is_usual and within >= rules.longer_than:
            seconds[kind] += within
    if spell.kind == "went-idle":
        # The monitor dates the idle end more exactly, but a moment's work starts its count afresh.
        seconds[spell.kind], working = max(seconds[spell.kind], spell.seconds), every
    else:
        yield spell
        working = [part for part in every if part not in spell.gpus]
    taken = 0.0
    for kind, lost in seconds.items():
        # Other reports spread a run evenly over its time, and no part of it may count twice.
        lost = min(lost, run.measured * part_within(run, period) - taken)
        yield Spell(kind, working, lost, taken)
        taken += lost


def _idle_spell(run: JobRun, every: list[Part], period: Period, rules: IdleRules) -> Spell:
    average, measured = run.average or 0, run.measured
    run_sm = None if run.sm_average is None else run.sm_average / run.gpus
    idle = [
        (gpu, count, own)
        for gpu, count, own in every
        if next(it for it in (gpu.sm_average, run_sm, (own or 0) / count) if it is not None) < rules.below
    ]
    # A long idle end drags the average down too, but that job did once work.
    once_worked = len(idle) == len(every) and average * measured >= rules.below * (measured - run.idle_at_end)
    if 0 < run.idle_at_end < measured - 3 and (not idle or once_worked):
        # A job's last seconds, in which it writes its results, are no loss.
        lasted = run.idle_at_end >= min(rules.starting, measured / 2)
        ended = min(run.end, (run.figures_start or run.start) + measured + run.suspended)
        seconds = min(period.overlap(ended - run.idle_at_end, ended), measured * part_within(run, period))
        return Spell("went-idle", every, seconds * lasted)
    if len(idle) < len(every):
        kind = "partly-idle"
    elif average >= IDLE_BELOW * run.gpus:
        kind = "barely-used"
    else:
        kind = "starting" if measured < rules.starting else "never-used"
    return Spell(kind, idle, measured * part_within(run, period))
