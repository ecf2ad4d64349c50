"""Checks the usage figures in a job's ad, and finds the devices and the seconds that they cover."""

from __future__ import annotations

from operator import attrgetter

from condor_gpu_monitor.common.attributes.reading import UNKNOWN_GPU, Detail, Gpu, gpu_ids, named_gpu, within
from condor_gpu_monitor.common.reasons import Reason, ReportReason
from condor_gpu_monitor.pool.history.job_ad import MODEL_ATTRIBUTES, SIZE_ATTRIBUTES, JobAd
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.history.timing import WIND_DOWN

NO_FIGURE, IMPOSSIBLE = str(ReportReason.NO_FIGURE), str(ReportReason.IMPOSSIBLE)
LEFT_OVER, NO_RECORD = str(ReportReason.LEFT_OVER), str(ReportReason.NO_RECORD)
# With these, the average says nothing of the job's work, so its time is neither used nor idle.
_MISLEADING = str(Reason.IDLE_POWER), str(Reason.WRONG_GPU)
MOST_WATTS = 10_000  # of one GPU
_NO_DEVICES = (UNKNOWN_GPU,)
_recorded_models, _recorded_sizes = attrgetter(*MODEL_ATTRIBUTES), attrgetter(*SIZE_ATTRIBUTES)


def set_figures(run: JobRun, job: JobAd, ongoing: bool) -> None:
    """Gives a new run its ad's devices and figures, but not impossible figures or an earlier run's."""
    detail, reason, gpus = job.detail, job.reason, run.gpus
    average = None if reason in _MISLEADING else within(job.average, gpus)
    if average is None and reason not in _MISLEADING:
        reason = (reason or NO_FIGURE) if job.average is None else IMPOSSIBLE
    if detail is None:
        # The stock monitor's average is over the wall time.
        run.devices, run.reason = _assigned(job, job.memory if gpus == 1 else None), reason
        run.average, run.measured = average, 0.0 if average is None else run.seconds
    elif not isinstance(detail, Detail):
        run.devices, run.reason = _assigned(job), IMPOSSIBLE
    elif run.start and detail.is_left_over(run.start, run.number > 1):
        run.devices, run.reason = _assigned(job), LEFT_OVER
    else:
        run.devices, run.reason = detail.devices, reason
        if detail.cut or not (detail.devices and detail.devices[0].model):
            run.devices = _completed(detail, _assigned(job, job.memory if gpus == 1 else None))
        _set_own_figures(run, job, detail, average, ongoing)


def _set_own_figures(run: JobRun, job: JobAd, detail: Detail, average: float | None, ongoing: bool) -> None:
    """Sets the figures of a run that this monitor measured."""
    seconds, lasted, extension = run.seconds, detail.seconds, 0.0
    run.backfill, run.figures_start = detail.backfill, detail.start
    run.suspended = suspended = min(detail.suspended, seconds) if detail.suspended else 0.0
    if job.energy is not None and job.energy <= MOST_WATTS * run.gpus * (seconds + WIND_DOWN):
        run.energy = job.energy
    if detail.final is False and detail.start and lasted is not None:
        after_update = max(seconds - max(detail.start - run.start, 0) - lasted - suspended, 0.0)
        # The first release sent a steady job's figures only when they moved, and gave no reason.
        extension = 0.0 if job.reason or ongoing else after_update
        run.after_update = after_update if after_update > WIND_DOWN else 0.0
    elif lasted is None and detail.cut and (detail.final or not (job.reason or ongoing)):
        lasted = seconds - max((detail.start or 0) - run.start, 0) - suspended
    if average is None:
        return
    coverage = within(job.coverage, 1)
    if lasted is None or lasted < 0 or coverage is None:
        run.reason = (run.reason or NO_FIGURE) if detail.cut else IMPOSSIBLE
        return
    run.average, run.measured = average, min(lasted + extension, seconds - suspended) * coverage
    run.extended = bool(extension and run.measured)
    if detail.idle_since and detail.updated:
        run.idle_at_end = min(max(detail.updated - detail.idle_since, 0) + extension, run.measured)
    if job.sm_average is not None:
        run.sm_average = within(job.sm_average, run.gpus)
    if job.timeline is not None:
        run.timeline, listed = job.timeline or "?", 0 if detail.cut else len(detail.devices)
        run.timeline_checks = job.average, coverage, job.memory, detail.seconds, detail.updated, listed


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


def _assigned(job: JobAd, peak: float | None = None) -> tuple[Gpu, ...]:
    """The run's devices, as the slot's ad gave them at the match. `peak` is the MiB that it used."""
    recorded = next(filter(None, _recorded_models(job)), "")
    ids: list[str] | list[None] = gpu_ids(job.assigned)[:1024] or [None]
    if not recorded and ids == [None]:
        return _NO_DEVICES
    # A pilot's GPU_NAMES lists all its GPUs, and doesn't say which of them a job had.
    names = [name.strip() for name in recorded.split(",")]
    if len(names) != len(ids):
        names = [names[0] if len(set(names)) == 1 else ""] * len(ids)
    size = within(next(filter(None, _recorded_sizes(job)), None), 1e9)
    kinds = (named_gpu(name or None) for name in names)
    return tuple(
        kind._replace(id=name, memory=peak, memory_total=size or kind.memory_total)
        for name, kind in zip(ids, kinds)
    )
