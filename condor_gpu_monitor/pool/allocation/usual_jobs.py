"""The rows of the usual job, straight from its ad.

That job ran once, to its end, on whole GPUs that this monitor measured. No rule in `history/` changes its
figures, so they are copied here, which makes a report on files an eighth faster. test_usual_jobs.py holds
these rows equal to those that the rules give.
"""

from __future__ import annotations

from operator import attrgetter

from condor_gpu_monitor.common.attributes.reading import Detail, within
from condor_gpu_monitor.pool.allocation.runs import (
    RunRow,
    device_names,
    encode_rows,
    own_timeline,
    run_numbers,
)
from condor_gpu_monitor.pool.allocation.shares import device_averages
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.figures import MOST_WATTS
from condor_gpu_monitor.pool.history.job_ad import COMPLETED, JobAd
from condor_gpu_monitor.pool.history.records import MOST_GPUS, VANILLA, job_id_of
from condor_gpu_monitor.pool.history.run import schedd_of
from condor_gpu_monitor.pool.history.timing import EARLIEST_DATE, LONGEST, VACATING, program_exit

_USUAL = {
    **{"status": COMPLETED, "universe": VANILLA, "epoch_type": "EPOCH", "shadow_starts": 1},
    **dict.fromkeys(["epoch_written", "suspension", "suspended_since"], 0),
    **dict.fromkeys(["routed_to", "submitted_as", "starter_status", "vacate_code", "host", "last_pool"]),
    "reason": None,
}
_values_of, _USUAL_VALUES = attrgetter(*_USUAL), tuple(_USUAL.values())


def usual_json_rows(job: JobAd, period: Period) -> bytes | None:
    """What `json_rows` gives for a selected job's runs in the period, or None if it is no usual job."""
    detail, start, seconds, average, energy = job.detail, job.start, job.wall, job.average, job.energy
    if _values_of(job) != _USUAL_VALUES or type(detail) is not Detail or not (seconds and energy):
        return None
    name, host, gpus, coverage = job.global_job_id, job.last_host, len(detail.devices), job.coverage
    submitted = job.materialized if job.materialized > job.submitted else job.submitted
    if not (
        (name and host and job.cluster and (job.group or not job.accounting_group))
        and EARLIEST_DATE < submitted <= start == job.first_start <= job.completed <= job.entered_status
        and 1 <= seconds <= job.entered_status - start + VACATING < LONGEST
        and type(job.provisioned) is type(job.request) is int
        and gpus == job.provisioned == job.request <= MOST_GPUS
        and (detail.final and detail.start and detail.start >= start - 1 and detail.seconds)
        and not (detail.suspended or detail.idle_since or detail.cut)
        and (type(average) is type(coverage) is float and 0 <= average <= gpus and 0 <= coverage <= 1)
        and energy <= MOST_WATTS * gpus * seconds
    ):
        return None
    end = start + seconds
    if end <= period.since or period.until <= start:
        return b""
    number, job_id, schedd = next(run_numbers()), job_id_of(job), schedd_of(name) or None
    machine, outcome = host.rpartition("@")[2], program_exit(job)[0]
    measured = (detail.seconds if detail.seconds < seconds else seconds) * coverage
    sm_average = None if job.sm_average is None else within(job.sm_average, gpus)
    timeline = None if job.timeline is None else own_timeline(job.timeline, detail.start)
    averages, mean, busiest, rows = [average], average, average, []
    if gpus > 1:
        averages = device_averages(detail.devices, average)
        mean, busiest, sm_average = sum(averages) / gpus, max(averages), sm_average and sm_average / gpus
    for position, gpu in enumerate(detail.devices):
        if not (machine and gpu.model and gpu.id and gpu.id[:4] == "GPU-") or gpu.profile or gpu.share != 1:
            return None
        device, shown = device_names((machine, gpu.id))
        row = RunRow(
            number, position, name, job_id, schedd,
            job.owner, job.user, job.group, job.project,
            submitted, start - submitted, outcome, machine,
            start, end, seconds, seconds, measured,
            gpus, gpus, detail.backfill, mean, busiest, sm_average, detail.start, timeline,
            device, shown, gpu.id, gpu.uuid, gpu.model,
            averages[position], gpu.sm_average, gpu.memory, gpu.memory_total, energy / gpus,
        )  # fmt: skip
        rows.append(row)
    return encode_rows(rows)
