"""What one job ad says about the job's latest run. Every report reads its ads here."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, structs

from condor_gpu_monitor.common.attributes.reading import Detail, Text, gpu_ids, text
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.groups import group_of
from condor_gpu_monitor.pool.history.aside import SetAside
from condor_gpu_monitor.pool.history.figures import LEFT_OVER, believed
from condor_gpu_monitor.pool.history.job_ad import (
    COMPLETED,
    EARLIER_MODEL_ATTRIBUTES,
    EPOCH,
    QUEUED,
    REMOVED,
    JobAd,
)
from condor_gpu_monitor.pool.history.run import JobRun, Number, Outcome, schedd_of
from condor_gpu_monitor.pool.history.timing import (
    EARLIEST_DATE,
    never_started,
    outcome_of,
    timing_of,
    was_refused,
)

# Values of `JobUniverse`.
SCHEDULER, GRID, PARALLEL, LOCAL = 7, 9, 11, 12
# In one slot, slices and shares included; and on all nodes of a parallel job.
FEWEST_GPUS, MOST_GPUS, MOST_PARALLEL_GPUS = 0.001, 256, 4096
_EXITED = Outcome.COMPLETED, Outcome.FAILED


class Record(Struct, frozen=True, gc=False, array_like=True):
    run: JobRun
    source: int
    earlier: Number  # the seconds of all the job's runs before this one
    ongoing: bool
    reconnected: bool  # a restarted schedd gave the run a second shadow, which `number` counts
    suspension: Number  # the seconds of all its runs so far
    books_suspension: bool  # its figures leave out suspended time
    nodes: int
    forwarded: bool  # to another schedd or batch system
    submitted_as: Text  # the GlobalJobId of the job that another schedd forwarded
    refused: bool  # the node refused the claim, so the run held no GPU
    never_started: bool  # and so it was with all the job's runs before
    finished: bool  # as far as this ad knows, the job left the queue by ending
    # Of all the job's runs so far.
    committed: Number  # seconds
    exits: Number
    holds: Number
    earlier_models: tuple[Text, ...]  # of the runs before this one, newest first

    def with_run(self, **changes: Any) -> Record:
        """With these changes to its run."""
        return structs.replace(self, run=self.run._replace(**changes))


def read_record(
    job: JobAd, ad: Ad, selected: bool = True, extra: tuple[str, ...] = ()
) -> Record | SetAside | None:
    """`job` is `ad`, checked. None for an ad of a job that never held a GPU, or that isn't a job's."""
    gpus = job.provisioned
    if gpus == 0 or job.epoch_type != "EPOCH":
        return None
    has_times = job.start or job.wall or job.first_start
    if not has_times and not (job.wall is None and (job.last_host or job.status == COMPLETED)):
        return None
    if gpus is None or not FEWEST_GPUS <= gpus <= MOST_GPUS:
        gpus = job.requested if FEWEST_GPUS <= job.requested <= MOST_GPUS else len(gpu_ids(job.assigned))
        if not (gpus or job.provisioned or job.requested or job.request_expression):
            return None
    source, written = job.source_and_time()
    if job.starter_status is not None:
        return SetAside.STARTD
    # Only a shadow writes an epoch ad, so that job ran itself, before or after its routing.
    if job.routed_to and source != EPOCH:
        return SetAside.ROUTED
    if job.universe in (SCHEDULER, LOCAL):
        return SetAside.ACCESS_POINT
    nodes = max(int(job.nodes), 1) if job.universe == PARALLEL else 1
    if not 0 < gpus <= MOST_GPUS or gpus * nodes > MOST_PARALLEL_GPUS:
        return SetAside.NO_GPU_COUNT
    timing = timing_of(job, source, written)
    if not timing:
        return SetAside.NO_TIME
    start, seconds, earlier, number, first_start, ongoing, reconnected, by_dates = timing
    if not (seconds or earlier):
        return None

    job_id = f"{'?' if job.cluster is None else int(job.cluster)}.{int(job.proc)}"
    global_job_id = job.global_job_id or f"#{job_id}#{int(job.submitted) or ''}"
    startd = job.host or job.last_host
    startd = startd and startd.split("@", 1)[-1]
    figures = believed(job, ad, gpus, timing)
    outcome, exit_code, exit_signal = outcome_of(job, source, timing)
    # An epoch ad is written before the shadow commits the run of a program that has ended.
    finished = outcome in _EXITED if source != QUEUED and job.status != REMOVED else False
    submitted = max(job.submitted, job.materialized)
    is_dated = submitted >= EARLIEST_DATE
    run = JobRun(
        global_job_id,
        job_id,
        schedd_of(global_job_id),
        job.owner,
        job.user,
        job.group or group_of(job.accounting_group, job.group_user, job.owner),
        job.project,
        selected,
        tuple(map(ad.get, extra)) if extra else (),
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
        *figures,
    )
    suspension = job.suspension
    if start and start <= job.suspended_since:
        # The shadow adds a suspension to the sum only when the job resumes.
        suspension += max(start + seconds - job.suspended_since, 0)
    detail = job.detail
    books = isinstance(detail, Detail) and detail.suspended is not None and figures.reason != LEFT_OVER
    forwarded = job.universe == GRID
    unstarted = job.job_starts == 0 and not ongoing and job.universe != GRID and never_started(job)
    return Record(
        run,
        source,
        earlier,
        ongoing,
        reconnected,
        suspension,
        books,
        nodes,
        forwarded,
        job.submitted_as,
        unstarted or (job.vacate_code is not None and not ongoing and was_refused(job, start)),
        unstarted,
        finished,
        job.committed,
        job.exits,
        job.holds,
        tuple(text(ad.get(new)) or text(ad.get(old)) for new, old in EARLIER_MODEL_ATTRIBUTES)
        if earlier
        else (),
    )
