"""What a job's owner should change, from the figures of its latest run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.timeline_reading import Timeline
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.common.reasons import Reason, explain
from condor_gpu_monitor.common.tables.columns import Row, mebibytes, percent
from condor_gpu_monitor.pool.ads.live import is_sure
from condor_gpu_monitor.pool.reports.job.course_advice import LONG_WAIT, Loss, losses, on_growth
from condor_gpu_monitor.pool.reports.job.cpus import why_it_waits
from condor_gpu_monitor.pool.reports.job.phases import growth_of, phases_of
from condor_gpu_monitor.pool.reports.job.throttling import throttling_advice

UNTOUCHED = 0.01
STARVED = 0.5
WELL_LOADED = 0.8
MEMORY_MARGIN = 1.2
FITS_SMALLER = 0.4  # of the GPU's memory, margin included
SMALLEST_GPU = 16 * 1024  # MiB; below this there is little to step down to
NEARLY_FULL = 0.95
LOW_SM = 0.25  # of utilization
SHORT_RUN = 300
STARTING = 900  # seconds for which a running job may still be loading its data
ONGOING = "running", "suspended"


class Advice(NamedTuple):
    code: str
    text: str
    submit: str | None = None  # the line for the submit file


def advise(job: Row, timeline: Timeline | None) -> list[Advice]:
    if job["SetAside"]:
        copy = f" Its copy is job {job['RoutedTo']}, perhaps on another schedd." if job["RoutedTo"] else ""
        return [Advice("set-aside", f"Reports leave this ad out: {job['SetAside'].words}.{copy}")]
    if not job["Runs"]:
        waiting = job["RequestGpus"] and job["Status"] in ("idle", "held", "running")
        return [Advice("no-run", "The job has yet to run on a GPU." if waiting else "The job held no GPU.")]
    advice = []
    if job["Errors"]:
        text = f"The GPU reported {job['Errors']}. Check the job's results, and tell the pool's admins."
        advice.append(Advice("gpu-errors", text))
    if slowed := throttling_advice(job["Devices"], job["Runs"][-1]["Machine"]):
        advice.append(Advice("gpu-throttled", slowed))
    if not job["RequestGpus"]:
        text = "The job asked for no GPU, but took a slot that has one."
        return [*advice, Advice("not-requested", text, "requirements = (TARGET.GPUs ?: 0) == 0")]
    latest = job["Runs"][-1]
    measured_part = 1 - latest["GPUHoursUnmeasured"] / (latest["GPUHoursAllocated"] or 1)
    seconds = _program_seconds(job)
    if job["Status"] in ONGOING and (latest["Seconds"] if seconds is None else seconds) < STARTING:
        text = f"It is too early for advice: ask again once its figures cover {show_duration(STARTING)}."
        return [*advice, Advice("starting", text)]
    if job["Reason"] == Reason.WRONG_GPU:
        text = "It computed on a GPU that it was not given. Don't set or clear CUDA_VISIBLE_DEVICES in it."
        return [*advice, Advice("wrong-gpu", text)]
    if job["Utilization"] is None or not is_sure(job["Reason"], measured_part):
        text = f"There is no sure figure to advise from: {explain(job['Reason'] or 'no-figure')}."
        return [
            *advice,
            Advice("unmeasured", f"{text} `condor_gpu_monitor diagnose` on the node tells more."),
        ]
    changes = _changes(job, timeline)
    if not changes:
        return [*advice, Advice("fine", f"Job {job['JobId']} makes good use of what it requests.")]
    seconds = seconds or latest["Seconds"]
    if seconds < SHORT_RUN:
        text = f"These figures cover only {show_duration(seconds)}, so start-up may weigh on them."
        changes.append(Advice("short-run", text))
    return advice + changes


def _program_seconds(job: Row) -> float | None:
    """Those for which its figures hold."""
    seconds: float | None = job["ProgramSeconds"]
    return None if seconds is None else seconds + job["SecondsAfterUpdate"] * job["Extended"]


def _changes(job: Row, timeline: Timeline | None) -> list[Advice]:
    phases = timeline and phases_of(timeline, max(job["GPUs"] - len(_untouched_gpus(job)), 1))
    growth = timeline and growth_of(timeline)
    if not phases and _is_untouched(job):
        return [_never_used(job), *_on_transfer(job)]
    lost = list(losses(_program_seconds(job) or 0, job["IdleSeconds"] or 0, phases))
    # The peak of memory that keeps growing says nothing of the size that the job needs.
    memory = (
        [Advice("memory-grows", on_growth(growth, job["MemoryTotal"]))] if growth else _on_memory(job, lost)
    )
    return [*_on_use(job, lost), *memory, *_on_transfer(job)]


def _is_untouched(job: Row) -> bool:
    # A short spell of work in a long run averages to almost nothing too.
    idle, seconds = job["IdleSeconds"], _program_seconds(job)
    worked = idle and seconds and idle < seconds - 3 and job["Utilization"] * seconds > 1
    return bool(job["Utilization"] < UNTOUCHED and not worked)


def _untouched_gpus(job: Row) -> list[str]:
    # In a run that was mostly idle, a GPU that did its share of the work is under the limit too.
    limit = min(UNTOUCHED, job["Utilization"] / 2)
    return [
        gpu["Id"] for gpu in job["Devices"] if gpu["Utilization"] is not None and gpu["Utilization"] < limit
    ]


def _speed_up(job: Row, lost: Sequence[Loss]) -> float:
    """By this factor the run's averages were higher while it worked."""
    seconds = _program_seconds(job) or 0
    working = seconds - sum(loss.seconds for loss in lost)
    return min(seconds / max(working, 1), 1 / (job["Utilization"] or 1)) if lost else 1


def _never_used(job: Row) -> Advice:
    held = (
        f"It took {mebibytes(job['Memory'])} there, but ran"
        if job["Memory"] and job["Monitor"] == "ours"
        else "It ran"
    )
    text = (
        f"{held} next to nothing on its GPU(s). "
        "Check that the program is built for GPUs and set to use them, or ask for none."
    )
    return Advice("never-used", text, "request_gpus = 0")


def _on_use(job: Row, lost: Sequence[Loss]) -> Iterator[Advice]:
    gpus, use = job["GPUs"], job["Utilization"]
    for loss in lost:
        yield Advice(loss.code, loss.text, loss.submit)
    use, untouched = use * _speed_up(job, lost), _untouched_gpus(job)
    if 0 < len(untouched) < gpus:
        text = f"It never used {', '.join(untouched)}. Ask for fewer GPUs, or make the program use them all."
        yield Advice("untouched-gpu", text, f"request_gpus = {gpus - len(untouched):g}")
        use, gpus = use * gpus / (gpus - len(untouched)), gpus - len(untouched)
    needed = max(math.ceil(use * gpus / WELL_LOADED), _gpus_for_memory(job), 1)
    if use < STARVED and needed < gpus:
        text = (
            f"{gpus:g} GPUs were each busy {percent(use)} of the time. "
            "Fewer may be as fast, and start sooner."
        )
        yield Advice("fewer-gpus", text, f"request_gpus = {needed}")
    if use < STARVED:
        yield _starved(job, use)
    elif job["SMActivity"] is not None and job["SMActivity"] < LOW_SM * job["Utilization"]:
        text = (
            f"The GPU was busy, but its kernels filled only {percent(job['SMActivity'])} of its "
            "multiprocessors. "
            "Use larger batches, or a smaller GPU."
        )
        yield Advice("small-kernels", text)


def _gpus_for_memory(job: Row) -> int:
    sized = [
        gpu["Memory"] / gpu["MemoryTotal"] for gpu in job["Devices"] if gpu["Memory"] and gpu["MemoryTotal"]
    ]
    return math.ceil(sum(sized) * MEMORY_MARGIN)


def _starved(job: Row, use: float) -> Advice:
    wait = why_it_waits(job["RequestCpus"], job["CpusBusy"])
    text = f"The GPU waited for work {percent(1 - use)} of the time{wait.cause}"
    return Advice("starved", text, f"request_cpus = {wait.cpus}") if wait.starved else Advice("waiting", text)


def _on_memory(job: Row, lost: Sequence[Loss]) -> Iterator[Advice]:
    peak, total = job["Memory"], job["MemoryTotal"]
    if not peak or not total or job["Reason"]:
        return
    needed = math.ceil(peak * MEMORY_MARGIN / 1024) * 1024
    setting = f"gpus_minimum_memory = {needed}"
    used = f"Its peak was {mebibytes(peak)} of the GPU's {mebibytes(total)}."
    if peak >= NEARLY_FULL * total:
        text = (
            f"{used} Unless the program takes all memory at its start, a larger input will need a larger GPU."
        )
        yield Advice("memory-full", text, setting)
    elif needed <= FITS_SMALLER * total and total > SMALLEST_GPU:
        load = job["SMActivity"] if job["SMActivity"] is not None else job["Utilization"]
        light = load * _speed_up(job, lost) < STARVED
        asked = (job["GPUsMinMemory"] or 0) > 2 * needed
        if light or asked:
            whole = job["GPUs"] == 1 and not any(gpu["Profile"] for gpu in job["Devices"])
            kind = "A smaller GPU, or a MIG slice," if whole and light else "A smaller GPU"
            text = (
                f"{used} {kind} would hold it. Ask only for that memory, and drop any require_gpus that "
                "names a model."
            )
            yield Advice("smaller-gpu", text, setting)


def _on_transfer(job: Row) -> Iterator[Advice]:
    program = job["ProgramSeconds"] and job["ProgramSeconds"] + job["SecondsAfterUpdate"]
    wall = job["Runs"][-1]["Seconds"] - job["SuspendedSeconds"]
    # A running job's figures lag behind its wall time.
    if (
        program is not None
        and job["Status"] == "completed"
        and wall - program >= max(LONG_WAIT, IDLE_BELOW * 4 * wall)
    ):
        text = (
            f"It held its GPU(s) for {show_duration(wall - program)} before and after its program, mostly "
            "for file transfer. Trim transfer_input_files and transfer_output_files, or do more work in "
            "each job."
        )
        yield Advice("slow-transfer", text)
