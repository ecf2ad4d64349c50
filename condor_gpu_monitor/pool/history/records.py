"""What one job ad says about the job's latest run. Every report reads its ads here."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, structs

from condor_gpu_monitor.common.attributes.reading import NUMBERS, Detail, gpu_ids, within
from condor_gpu_monitor.common.reasons import Code
from condor_gpu_monitor.pool.ads.groups import group_of
from condor_gpu_monitor.pool.history.figures import LEFT_OVER, set_figures
from condor_gpu_monitor.pool.history.job_ad import (
    EARLIER_MODEL_ATTRIBUTES,
    EPOCH,
    HELD,
    IDLE,
    QUEUED,
    REMOVED,
    JobAd,
)
from condor_gpu_monitor.pool.history.run import JobRun, Outcome, schedd_of
from condor_gpu_monitor.pool.history.timing import (
    EARLIEST_DATE,
    never_started,
    outcome_of,
    timing_of,
    was_refused,
)

# Values of `JobUniverse`.
VANILLA, SCHEDULER, GRID, PARALLEL, LOCAL = 5, 7, 9, 11, 12
# In one slot, slices and shares included; and on all nodes of a parallel job.
FEWEST_GPUS, MOST_GPUS, MOST_PARALLEL_GPUS = 0.001, 256, 4096
_MAY_NOT_HAVE_RUN = IDLE, HELD, REMOVED
_EXITED = Outcome.COMPLETED, Outcome.FAILED


class SkipReason(Code):
    """Why the ad of a job that may have held GPUs is not counted."""

    ROUTED = "routed"
    FORWARDED = "forwarded"
    ACCESS_POINT = "access-point"
    NO_GPU_COUNT = "no-gpu-count"
    NO_TIME = "no-time"
    STARTD = "startd"
    DAMAGED = "damaged"

    @property
    def words(self) -> str:
        return _SKIP_WORDS[self]

    def sentence(self, count: int) -> str:
        """The warning for `count` such ads."""
        return f"{count} ad(s) are set aside ({self}): {self.words}"


_SKIP_WORDS = {
    SkipReason.ROUTED: "such an ad only mirrors a routed copy, which counts where its own history is read",
    SkipReason.FORWARDED: "such an ad only mirrors a job that another schedd ran, which is counted",
    SkipReason.ACCESS_POINT: "jobs of the local and scheduler universes hold no GPU",
    SkipReason.NO_GPU_COUNT: "no number of GPUs in the ad is believable",
    SkipReason.NO_TIME: "neither the wall time nor the dates are believable",
    SkipReason.STARTD: "such an ad is from a startd's history, which calls an evicted run completed",
    SkipReason.DAMAGED: "the record is truncated, or is no job ad",
}


class Record(Struct, frozen=True, gc=False):
    """The latest run in one ad, with what is needed to fit it to the job's other runs."""

    run: JobRun
    source: int  # QUEUED, EPOCH or FINISHED
    earlier: float  # the seconds of all the job's runs before this one
    ongoing: bool
    reconnected: bool  # a restarted schedd gave the run a second shadow, which `number` counts
    suspension: float  # the seconds of all its runs so far
    excludes_suspension: bool  # its figures leave out suspended time
    nodes: int  # more than 1 only for a parallel job
    forwarded: bool  # to another schedd or batch system
    submitted_as: str | None  # the GlobalJobId of the job that another schedd forwarded
    refused: bool  # the node refused the claim, so the run held no GPU
    never_started: bool  # no node has accepted any of the job's claims so far
    finished: bool  # as far as this ad knows, the job left the queue by ending
    # Of all the job's runs so far.
    committed: float  # seconds
    exits: float
    holds: float
    earlier_models: tuple[str | None, ...]  # of the runs before this one, newest first

    def with_run(self, **changes: Any) -> Record:
        """A copy whose run has these changes."""
        return structs.replace(self, run=self.run._replace(**changes))


def _job_id_of(job: JobAd) -> str:
    """The job's id, such as 7.0, with ? for an unknown cluster."""
    return f"{'?' if job.cluster is None else int(job.cluster)}.{int(job.proc)}"


def global_id_of(job: JobAd) -> str:
    """The job's GlobalJobId, or for an ad that lacks it, one of the same form with no schedd."""
    return job.global_job_id or f"#{_job_id_of(job)}#{int(job.submitted) or ''}"


def _speaks_of_gpus(job: JobAd) -> bool:
    """Whether an ad with no usable number of GPUs has a sign that the job had some."""
    has_count = job.provisioned not in (None, 0) or job.request != 0
    return has_count or bool(job.request_expression or within(job.average, MOST_GPUS))


def read_record(job: JobAd, selected: bool = True, extra: tuple[Any, ...] = ()) -> Record | SkipReason | None:
    """The record in an ad; None if the job never held a GPU. The other arguments are fields of the run."""
    gpus = job.provisioned if type(job.provisioned) in NUMBERS else None
    if gpus == 0 or job.epoch_type != "EPOCH":
        return None
    has_times = job.start or job.wall or job.first_start
    if not has_times and not (job.wall is None and (job.last_host or job.status not in _MAY_NOT_HAVE_RUN)):
        return None
    if gpus is None or not FEWEST_GPUS <= gpus <= MOST_GPUS:
        gpus = job.requested if FEWEST_GPUS <= job.requested <= MOST_GPUS else len(gpu_ids(job.assigned))
        if not (gpus or _speaks_of_gpus(job)):
            return None
    source, written = job.source_and_time()
    if job.starter_status is not None:
        return SkipReason.STARTD
    # Only a shadow writes an epoch ad, so that job ran itself, before or after its routing.
    if job.routed_to and source != EPOCH:
        return SkipReason.ROUTED
    if job.universe in (SCHEDULER, LOCAL):
        return SkipReason.ACCESS_POINT
    nodes = max(int(job.nodes), 1) if job.universe == PARALLEL else 1
    if not 0 < gpus <= MOST_GPUS or gpus * nodes > MOST_PARALLEL_GPUS:
        return SkipReason.NO_GPU_COUNT
    timing = timing_of(job, source, written)
    if not timing:
        return SkipReason.NO_TIME
    start, seconds, earlier, number, first_start, ongoing, reconnected, by_dates = structs.astuple(timing)
    if not (seconds or earlier):
        return None

    global_job_id = global_id_of(job)
    startd = job.host or job.last_host
    startd = startd and startd.split("@", 1)[-1]
    outcome, exit_code, exit_signal = outcome_of(job, source, timing)
    # An epoch ad is written before the shadow commits the run of a program that has ended.
    finished = outcome in _EXITED if source != QUEUED and job.status != REMOVED else False
    submitted = job.materialized if job.materialized > job.submitted else job.submitted
    is_dated = submitted >= EARLIEST_DATE
    run = JobRun(
        global_job_id,
        _job_id_of(job),
        schedd_of(global_job_id),
        job.owner,
        job.user,
        job.group or group_of(job.accounting_group, job.group_user, job.owner),
        job.project,
        selected,
        extra,
        submitted if is_dated else None,
        first_start or None,
        max(first_start - submitted, 0) if number == 1 and is_dated and first_start else None,
        number,
        startd and startd.rpartition("@")[2],
        startd,
        job.pool if job.host else job.last_pool,
        start,
        start + seconds,
        seconds,
        by_dates,
        outcome,
        exit_code,
        exit_signal,
        seconds if finished else min(job.committed * seconds / (seconds + earlier), seconds),
        gpus,
        gpus if job.request_expression else job.requested,
        (),
        None,
    )
    set_figures(run, job, ongoing)
    suspension = job.suspension
    if start and start <= job.suspended_since:
        # The shadow adds a suspension to the sum only when the job resumes.
        suspension += max(start + seconds - job.suspended_since, 0)
    detail = job.detail
    excludes = isinstance(detail, Detail) and detail.suspended is not None and run.reason != LEFT_OVER
    forwarded = job.universe == GRID
    unstarted = job.job_starts == 0 and not ongoing and job.universe != GRID and never_started(job)
    return Record(
        run,
        source,
        earlier,
        ongoing,
        reconnected,
        suspension,
        excludes,
        nodes,
        forwarded,
        job.submitted_as,
        unstarted or (job.vacate_code is not None and not ongoing and was_refused(job, start)),
        unstarted,
        finished,
        job.committed,
        job.exits,
        job.holds,
        tuple(getattr(job, new) or getattr(job, old) for new, old in EARLIER_MODEL_ATTRIBUTES)
        if earlier
        else (),
    )
