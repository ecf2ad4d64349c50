"""The rows of the usual job, straight from its ad.

That job ran once, to its end, on whole GPUs that this monitor measured. No rule in `history/` changes its
figures, so they are copied here, which makes a report on files faster. test_usual_jobs.py holds these rows
equal to those that the rules give.
"""

from __future__ import annotations

from condor_gpu_monitor.common.attributes.reading import Detail, within
from condor_gpu_monitor.pool.allocation.runs import (
    JsonRow,
    device_names,
    encode_rows,
    run_numbers,
)
from condor_gpu_monitor.pool.allocation.shares import device_averages
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.figures import MOST_WATTS
from condor_gpu_monitor.pool.history.job_ad import COMPLETED, JobAd
from condor_gpu_monitor.pool.history.records import MOST_GPUS, VANILLA
from condor_gpu_monitor.pool.history.run import Outcome
from condor_gpu_monitor.pool.history.timing import EARLIEST_DATE, LONGEST, VACATING, program_exit

_SHORT_ID = len("GPU-01234567")


class _UsualRow(JsonRow):
    """A `RunRow` without the columns that `json_scan` derives from these."""

    run: int
    global_job_id: str
    job_id: str
    submitted: float
    machine: str
    started: float
    run_seconds: float
    run_measured: float
    figures_start: float
    device: str | None
    gpu_id: str
    model: str
    run_joules: float
    run_average: float
    owner: str | None = None
    submitter: str | None = None
    acct_group: str | None = None
    project: str | None = None
    outcome: Outcome | None = None
    backfill: bool = False
    run_sm_average: float | None = None
    timeline: str | None = None
    uuid: str | None = None
    sm_average: float | None = None
    memory: float | None = None
    memory_total: float | None = None
    # These are only for a run on several GPUs.
    position: int = 0
    run_gpus: int = 1
    busiest_average: float | None = None
    average: float | None = None


def usual_json_rows(job: JobAd, period: Period) -> bytes | None:
    """What `json_rows` gives for a selected job's runs in the period, or None if it is no usual job."""
    detail, start, seconds, average, energy = job.detail, job.start, job.wall, job.average, job.energy
    if not (
        (job.status == COMPLETED and job.universe == VANILLA and job.shadow_starts == 1)
        and (type(detail) is Detail and seconds and energy and not job.reason)
        and not (job.suspension or job.suspended_since or job.host or job.last_pool)
        and not (job.routed_to or job.submitted_as or job.epoch_written)
        and (job.epoch_type == "EPOCH" and job.starter_status is job.vacate_code is None)
    ):
        return None
    name, host, gpus, coverage = job.global_job_id, job.last_host, len(detail.devices), job.coverage
    submitted = job.materialized if job.materialized > job.submitted else job.submitted
    if not (
        (name and host and (job.group or not job.accounting_group))
        and EARLIEST_DATE < submitted <= start == job.first_start <= job.completed <= job.entered_status
        and 1 <= seconds <= job.entered_status - start + VACATING < LONGEST
        and type(job.provisioned) is type(job.request) is type(job.cluster) is type(job.proc) is int
        and gpus == job.provisioned == job.request <= MOST_GPUS
        and (detail.final and detail.start and detail.start >= start - 1 and detail.seconds)
        and not (detail.suspended or detail.idle_since or detail.cut)
        and (type(average) is type(coverage) is float and 0 <= average <= gpus and 0 <= coverage <= 1)
        and energy <= MOST_WATTS * gpus * seconds
    ):
        return None
    if start + seconds <= period.since or period.until <= start:
        return b""
    number, job_id = next(run_numbers()), f"{job.cluster}.{job.proc}"
    outcome = None if job.exit_code == job.success_code and not job.by_signal else program_exit(job)[0]
    measured = (detail.seconds if detail.seconds < seconds else seconds) * coverage
    sm_average = None if job.sm_average is None else within(job.sm_average, gpus)
    timeline = None if job.timeline is None else job.timeline or "?"
    machine, rows = host.rpartition("@")[2], []
    for gpu in detail.devices:
        if not (machine and gpu.model and gpu.id and gpu.id[:4] == "GPU-") or gpu.profile or gpu.share != 1:
            return None
        is_short = len(gpu.id) <= _SHORT_ID
        device = f"{machine} {gpu.id}".lower() if is_short else device_names((machine, gpu.id))[0]
        row = _UsualRow(
            number, name, job_id, submitted, machine, start, seconds, measured, detail.start,
            device, gpu.id, gpu.model, energy / gpus, average,
            job.owner, job.user, job.group, job.project, outcome, detail.backfill, sm_average, timeline,
            gpu.uuid, gpu.sm_average, gpu.memory, gpu.memory_total,
        )  # fmt: skip
        rows.append(row)
        timeline = None
    if gpus > 1:
        averages = device_averages(detail.devices, average)
        of_run = sum(averages) / gpus, max(averages), sm_average and sm_average / gpus
        for position, row in enumerate(rows):
            row.position, row.run_gpus, row.average = position, gpus, averages[position]
            row.run_average, row.busiest_average, row.run_sm_average = of_run
    return encode_rows(rows)
