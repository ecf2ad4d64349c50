"""Checks the usage figures in a job's ad, and finds the devices and the seconds that they cover."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import (
    UNKNOWN_GPU,
    Detail,
    Gpu,
    gpu_ids,
    named_gpu,
    text,
    within,
)
from condor_gpu_monitor.common.attributes.timeline_reading import ATTRIBUTE as TIMELINE
from condor_gpu_monitor.common.reasons import Reason, ReportReason
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.history.job_ad import MODEL_ATTRIBUTES, SIZE_ATTRIBUTES, JobAd
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.history.timing import WIND_DOWN, Timing

NO_FIGURE, IMPOSSIBLE = str(ReportReason.NO_FIGURE), str(ReportReason.IMPOSSIBLE)
LEFT_OVER, NO_RECORD = str(ReportReason.LEFT_OVER), str(ReportReason.NO_RECORD)
# With these, the average says nothing of the job's work, so its time is neither used nor idle.
_MISLEADING = str(Reason.IDLE_POWER), str(Reason.WRONG_GPU)
MOST_WATTS = 10_000  # of one GPU
_NO_DEVICES = (UNKNOWN_GPU,)


class RunFigures(NamedTuple):
    """The fields of `JobRun` that come from the figures, in its order."""

    devices: tuple[Gpu, ...]
    reason: str | None
    suspended: float = 0.0
    average: float | None = None
    measured: float = 0.0
    sm_average: float | None = None
    idle_at_end: float = 0.0
    energy: float | None = None
    backfill: bool = False
    figures_start: float | None = None
    after_update: float = 0.0
    extended: bool = False
    timeline: str | None = None
    timeline_checks: tuple[object, ...] = ()


def checked_figures(job: JobAd, ad: Ad, gpus: float, timing: Timing) -> RunFigures:
    """The figures of the ad's latest run. Those that are impossible, or an earlier run's, are left out."""
    detail, reason, seconds = job.detail, job.reason, timing.seconds
    average = None if reason in _MISLEADING else within(job.average, gpus)
    if average is None and reason not in _MISLEADING:
        reason = (reason or NO_FIGURE) if job.average is None else IMPOSSIBLE
    if detail is None:
        # The stock monitor's average is over the wall time.
        devices = _assigned(job, ad, job.memory if gpus == 1 else None)
        return RunFigures(devices, reason, 0.0, average, 0.0 if average is None else seconds)
    if not isinstance(detail, Detail):
        return RunFigures(_assigned(job, ad), IMPOSSIBLE)
    if timing.start and detail.is_left_over(timing.start, timing.number > 1):
        return RunFigures(_assigned(job, ad), LEFT_OVER)

    devices = detail.devices
    if detail.cut or not (devices and devices[0].model):
        devices = _completed(detail, _assigned(job, ad, job.memory if gpus == 1 else None))
    suspended = min(detail.suspended, seconds) if detail.suspended else 0.0
    lasted, after_update, extension = detail.seconds, 0.0, 0.0
    if detail.final is False and detail.start and lasted is not None:
        after_update = max(seconds - max(detail.start - timing.start, 0) - lasted - suspended, 0.0)
        # The first release sent a steady job's figures only when they moved, and gave no reason.
        extension = 0.0 if job.reason or timing.ongoing else after_update
        after_update = after_update if after_update > WIND_DOWN else 0.0
    elif lasted is None and detail.cut and (detail.final or not (job.reason or timing.ongoing)):
        lasted = seconds - max((detail.start or 0) - timing.start, 0) - suspended
    energy = job.energy
    if energy and energy > MOST_WATTS * gpus * (seconds + WIND_DOWN):
        energy = None
    coverage = within(job.coverage, 1)
    measured, sm_average, idle_at_end = 0.0, None, 0.0
    if average is None or lasted is None or lasted < 0 or coverage is None:
        if average is not None:
            average, reason = None, (reason or NO_FIGURE) if detail.cut else IMPOSSIBLE
    else:
        measured = min(lasted + extension, seconds - suspended) * coverage
        if detail.idle_since and detail.updated:
            idle_at_end = min(max(detail.updated - detail.idle_since, 0) + extension, measured)
        if job.sm_average is not None:
            sm_average = within(job.sm_average, gpus)
    timeline = None
    checks: tuple[object, ...] = ()
    if TIMELINE in ad and average is not None:
        timeline, listed = text(ad[TIMELINE]) or "?", 0 if detail.cut else len(detail.devices)
        checks = job.average, coverage, job.memory, detail.seconds, detail.updated, listed
    use = average, measured, sm_average, idle_at_end
    of_detail = energy, detail.backfill, detail.start, after_update, bool(extension and measured)
    return RunFigures._make((devices, reason, suspended, *use, *of_detail, timeline, checks))


def less_suspension(run: JobRun, suspended: float) -> JobRun:
    """`run` with `suspended` seconds moved from idle to unmeasured.

    The stock monitor's figures and our first release's count a suspension as idle time.
    """
    suspended = min(suspended, run.seconds)
    if run.average is None or not run.measured:
        return run._replace(suspended=suspended)
    busiest = min(max(run.average / run.gpus, *(gpu.average or 0 for gpu in run.devices)), 1)
    measured = max(run.measured - suspended, run.measured * busiest)
    if measured < 1e-3:
        return run.without_figures(NO_FIGURE)._replace(suspended=suspended, energy=run.energy)

    def scaled(average: float | None, most: float) -> float | None:
        return average and min(average * run.measured / measured, most)

    return run._replace(
        suspended=min(suspended, run.seconds - measured),
        measured=measured,
        average=scaled(run.average, run.gpus),
        sm_average=scaled(run.sm_average, run.gpus),
        idle_at_end=max(run.idle_at_end - (run.measured - measured), 0.0),
        devices=tuple(
            gpu._replace(average=scaled(gpu.average, 1), sm_average=scaled(gpu.sm_average, 1))
            for gpu in run.devices
        ),
    )


def _completed(detail: Detail, assigned: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """The detail's devices, with what it lacks of them filled in from the `assigned` ones."""
    listed, kind = detail.devices, assigned[0]
    if not listed:
        return assigned
    if detail.cut:
        first = listed[0]
        known = {"model": first.model, "profile": first.profile, "share": first.share}
        return assigned if kind.model else tuple(gpu._replace(**known) for gpu in assigned)
    if not kind.model:
        return listed
    known = {"model": kind.model, "profile": kind.profile, "memory_total": kind.memory_total}
    return tuple(
        gpu if gpu.model else gpu._replace(**known, share=min(gpu.share, kind.share)) for gpu in listed
    )


def _assigned(job: JobAd, ad: Ad, peak: float | None = None) -> tuple[Gpu, ...]:
    """The run's devices, as the slot's ad gave them at the match. `peak` is the MiB that it used."""
    recorded = next(filter(text, map(ad.get, MODEL_ATTRIBUTES)), None) or ""
    ids: list[str] | list[None] = gpu_ids(job.assigned)[:1024] or [None]
    if not recorded and ids == [None]:
        return _NO_DEVICES
    # A pilot's GPU_NAMES lists all its GPUs, and doesn't say which of them a job had.
    names = [name.strip() for name in recorded.split(",")]
    if len(names) != len(ids):
        names = [names[0] if len(set(names)) == 1 else ""] * len(ids)
    size = within(next(filter(None, map(ad.get, SIZE_ATTRIBUTES)), None), 1e9)
    kinds = (named_gpu(name or None) for name in names)
    return tuple(
        kind._replace(id=name, memory=peak, memory_total=size or kind.memory_total)
        for name, kind in zip(ids, kinds)
    )
