"""What a sweep's summary needs to know of each of its jobs."""

from __future__ import annotations

from bisect import insort
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Detail, read, within
from condor_gpu_monitor.common.attributes.timeline_reading import ATTRIBUTE, BadTimeline, timeline_of
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import is_sure
from condor_gpu_monitor.pool.history.aside import SetAside
from condor_gpu_monitor.pool.history.figures import LEFT_OVER
from condor_gpu_monitor.pool.history.job_ad import JobAd
from condor_gpu_monitor.pool.history.records import Record, read_record
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.history.runs import runs_of_job
from condor_gpu_monitor.pool.reports.job.advice import STARTING, STARVED, UNTOUCHED
from condor_gpu_monitor.pool.reports.job.course_advice import losses
from condor_gpu_monitor.pool.reports.job.cpus import busy_cpus, whole_cpus, why_it_waits
from condor_gpu_monitor.pool.reports.job.finding import FoundJob
from condor_gpu_monitor.pool.reports.job.phases import Phases, phases_of
from condor_gpu_monitor.pool.reports.job.report import STATUSES
from condor_gpu_monitor.pool.reports.job.selection import Key
from condor_gpu_monitor.pool.reports.usage.report import Tally

MOST_MEMORY = 1e7  # MiB
MOST_TIMELINES = 200
STILL_STARTING = "starting"
_NOT_ITS_OWN = LEFT_OVER, Reason.WRONG_GPU


class Member(NamedTuple):
    key: Key
    ad: Ad  # its latest
    status: str | None
    aside: SetAside | None
    record: Record | None  # of its latest ad that has a run
    tally: Tally  # of all its runs
    asked_gpus: float
    asked_cpus: int
    errors: str | None = None
    peak: float | None = None  # MiB, in any run
    memory_total: float | None = None  # MiB of the GPU that had the peak
    doubt: str | None = None  # why its latest run can't be judged
    # The rest is of its latest run, and known only where there is no doubt.
    use: float | None = None  # of each GPU
    touched: int | None = None  # the GPUs on which it did any work
    use_at_work: float | None = None  # of those, apart from a slow start, stalls and an idle end
    busy_cpus: float | None = None


class IdleSpells:
    """Finds the part of a run that went to a slow start, stalls or an idle end.

    A timeline takes longer to read than all the rest of a job, so in a large sweep a sample speaks for all.
    """

    def __init__(self) -> None:
        self._sample: list[float] = []

    def part_of(self, run: JobRun, ad: Ad, gpus: int) -> float:
        if ATTRIBUTE not in ad:
            return _lost_part(run, None)
        if len(self._sample) == MOST_TIMELINES:
            return max(self._sample[MOST_TIMELINES // 2], _lost_part(run, None))
        insort(self._sample, part := _lost_part(run, _phases(ad, gpus)))
        return part


def member_of(key: Key, found: FoundJob, spells: IdleSpells) -> Member:
    """This runs for each job of a large sweep, so it builds few objects."""
    latest, ran, aside = found.latest, [], None
    for ad in found.ads:
        job = read(ad, JobAd)
        outcome = read_record(job, ad)
        if isinstance(outcome, Record):
            ran.append((job, ad, outcome))
        if ad is latest:
            status = None if job.epoch_written else STATUSES.get(int(job.status or 0))
            asked, aside = job.requested or bool(job.request_expression), outcome
    runs, tally = list(runs_of_job([record for _, _, record in ran])), Tally()
    cpus = whole_cpus(latest.get("requestcpus"))
    if not runs:
        cause = aside if isinstance(aside, SetAside) else None
        return Member(key, latest, status, cause, None, tally, asked, cpus)
    for run in runs:
        tally.add(run, 1, run.gpus, run.average)
        tally.runs += run.stands_for
    peak, total = max(filter(None, [_peak(job, record.run) for job, _, record in ran]), default=(None, None))
    errors = next((job.errors for job, _, _ in ran if job.errors), None)
    job, ad, record = max(ran, key=lambda it: (it[2].run.start, it[1] is latest))
    known = key, latest, status, None, record, tally, run.requested, cpus, errors, peak, total or None
    if record.ongoing and (run.seconds if run.average is None else run.measured) < STARTING:
        return Member(*known, STILL_STARTING)
    if run.average is None or not is_sure(run.reason, run.measured / run.seconds):
        return Member(*known, run.reason or str(Reason.NOT_MEASURED))
    seconds = (job.detail.seconds if isinstance(job.detail, Detail) else None) or run.seconds
    busy = busy_cpus(ad, None if record.ongoing or run.after_update else seconds)
    touched = _touched(run, run.average)
    if not touched and run.average * run.measured > 1:
        # A short spell of work in a long run averages to almost nothing too.
        ended_idle = 0 < run.idle_at_end < run.measured - 3 and run.average * run.measured > run.gpus
        if ended_idle or _phases(ad, 1):
            touched = _touched(run, run.average, run.average / run.gpus / 2)
    at_work = touched and run.average / touched
    if 0 < at_work < STARVED:
        may_starve = busy is not None and why_it_waits(cpus, busy).starved
        lost = (
            spells.part_of(run, ad, touched) if may_starve or at_work < UNTOUCHED else _lost_part(run, None)
        )
        at_work = min(at_work / max(1 - lost, 1e-6), 1)
    return Member(*known, None, run.average / run.gpus, touched, at_work, busy)


def _peak(job: JobAd, run: JobRun) -> tuple[float, float] | None:
    """And the size of its GPU, or 0."""
    fullest = max(run.devices, key=lambda gpu: gpu.memory or 0)
    total = within(fullest.memory_total, MOST_MEMORY) or 0
    peak = within(job.memory, total or MOST_MEMORY)
    return None if peak is None or run.reason in _NOT_ITS_OWN else (peak, total)


def _touched(run: JobRun, average: float, limit: float = UNTOUCHED) -> int:
    if average < limit * run.gpus:
        return 0
    gpus, limit = max(round(run.gpus), 1), min(limit, average / run.gpus / 2)
    untouched = sum([gpu.average is not None and gpu.average < limit for gpu in run.devices])
    return gpus - untouched if untouched < gpus == len(run.devices) else gpus


def _lost_part(run: JobRun, phases: Phases | None) -> float:
    return sum(loss.seconds for loss in losses(run.measured, run.idle_at_end, phases)) / max(run.measured, 1)


def _phases(ad: Ad, gpus: int) -> Phases | None:
    try:
        timeline = timeline_of(ad)
    except BadTimeline:
        return None
    return timeline and phases_of(timeline, gpus)
