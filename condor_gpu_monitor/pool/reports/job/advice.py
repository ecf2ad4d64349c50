"""What a job's owner should change, from how its runs ended and from the figures of the latest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from condor_gpu_monitor.common.attributes.reading import Gpu, Throttled
from condor_gpu_monitor.common.attributes.timeline_reading import Step
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.common.reasons import Reason, explain
from condor_gpu_monitor.common.tables.columns import mebibytes, percent
from condor_gpu_monitor.pool.history.run import JobRun, Outcome
from condor_gpu_monitor.pool.reports.idle.assessment import STARTING, UNDERUSED
from condor_gpu_monitor.pool.reports.job.endings import on_endings, with_larger_gpus
from condor_gpu_monitor.pool.reports.job.job import Job
from condor_gpu_monitor.pool.reports.job.request import (
    CPUS_FULL,
    MEMORY_MARGIN,
    Advice,
    KnownGpus,
    memory_line,
)

SHORT_RUN = 300  # seconds
_WELL_LOADED = 0.8
_FITS_SMALLER = 0.4  # of the GPU's memory, margin included
_SMALLEST_GPU = 16 * 1024  # MiB; below this there is little to step down to
_LOW_SM = 0.25  # of utilization
_LONG_TRANSFER = 600  # seconds
_ONE_THREAD = 0.85, 1.15  # CPUs
_HARMFUL_THROTTLING = 0.05  # of the run
# Memory grows if it rises in nearly each of this many parts of the run, and by this part of its peak.
_GROWTH_PARTS, _GROWTH = 8, 0.1
# A run that ended in one of these ways within so many seconds says nothing about the job's request.
_CUT_SHORT: dict[Outcome | None, float] = {
    Outcome.FAILED: STARTING,
    Outcome.EVICTED: SHORT_RUN,
    Outcome.REMOVED: SHORT_RUN,
}


def is_cut_short(run: JobRun) -> bool:
    return run.seconds < _CUT_SHORT.get(run.outcome, 0)


def advise(job: Job, known_gpus: Callable[[], KnownGpus]) -> list[Advice]:
    """All the advice on a job. `known_gpus` is called only if the advice needs the pool's."""
    if not job.runs:
        return [_why_no_run(job)]
    endings = list(on_endings(job, known_gpus))
    advice = [*endings, *_on_hardware(job), *_on_latest_run(job, known_gpus)]
    # A job whose runs ended badly is not called fine.
    return [it for it in advice if not (endings and it.code == "fine")]


def _why_no_run(job: Job) -> Advice:
    if job.skipped:
        routed = job.fields.routed_to
        copy = f" Its copy is job {routed}, perhaps on another schedd." if routed else ""
        return Advice("set-aside", f"Reports leave this ad out: {job.skipped.words}.{copy}")
    waits = job.gpus and job.status in ("idle", "held", "running")
    return Advice("no-run", "The job has yet to run on a GPU." if waits else "The job held no GPU.")


def _on_latest_run(job: Job, known_gpus: Callable[[], KnownGpus]) -> Iterator[Advice]:
    """Advice on the GPUs that the run was given, and then on its request or on why that can't be judged."""
    if not job.gpus:
        text = "The job asked for no GPU, but took a slot that has one."
        yield Advice("not-requested", text, "requirements = (TARGET.GPUs ?: 0) == 0")
        return
    if job.run.gpus > math.ceil(job.gpus):
        text = (
            f"HTCondor gave it {job.run.gpus:g} GPUs, though it asked for {job.gpus:g}, most likely on "
            "the claim of a larger job. Its request is not at fault. Tell the pool's admins."
        )
        yield Advice("surplus", text)
    if job.why_unjudged == Reason.WRONG_GPU:
        text = "It computed on a GPU that it was not given. Don't set or clear CUDA_VISIBLE_DEVICES in it."
        yield Advice("wrong-gpu", text)
    elif is_cut_short(job.run):
        return
    elif job.why_unjudged == "starting":
        text = f"It is too early for advice: ask again once its figures cover {show_duration(STARTING)}."
        yield Advice("starting", text)
    elif job.why_unjudged:
        text = f"There is no sure figure to advise from: {explain(job.why_unjudged)}."
        yield Advice("unmeasured", f"{text} `condor_gpu_monitor diagnose` on the node tells more.")
    else:
        yield from _on_request(job, known_gpus)


def _on_request(job: Job, known_gpus: Callable[[], KnownGpus]) -> list[Advice]:
    run, is_untouched = job.run, job.assessment.is_untouched
    growth = [] if is_untouched else list(_on_growth(run.steps() or [], job.peak(run).size))
    changes = list(_on_idle_periods(job))
    if run.outcome is Outcome.FAILED:
        # What a failed run did may show the cause, but not what a sound run would need.
        changes += [Advice("never-used", "It ran next to nothing on its GPU(s).")] if is_untouched else growth
        return [it._replace(submit=None) for it in changes]
    if is_untouched:
        changes.append(_on_never_used(job))
    else:
        changes += _on_use(job)
        # The peak of memory that keeps growing says nothing of the size that the job needs.
        changes += growth or _on_memory(job, known_gpus)
    changes += _on_transfer(job)
    if changes and run.measured < SHORT_RUN:
        text = f"These figures cover only {show_duration(run.measured)}, so start-up may weigh on them."
        changes.append(Advice("short-run", text))
    return changes or [Advice("fine", f"Job {run.job_id} makes good use of what it requests.")]


def _harmful_throttling(gpu: Gpu) -> float:
    """The part of the run in which heat or the hardware's brake slowed the GPU. A power limit is no harm."""
    return (gpu.throttled.heat or 0.0) + (gpu.throttled.power_brake or 0.0) if gpu.throttled else 0.0


def _on_hardware(job: Job) -> Iterator[Advice]:
    if errors := job.figures.errors:
        text = f"The GPU reported {errors}. Check the job's results, and tell the pool's admins."
        yield Advice("gpu-errors", text)
    worst = max(job.run.devices, key=_harmful_throttling)
    if (part := _harmful_throttling(worst)) >= _HARMFUL_THROTTLING:
        how = worst.throttled or Throttled()
        cause = "Heat" if (how.heat or 0) >= (how.power_brake or 0) else "A hardware brake"
        clock = f", to {how.clock:.0f} of its {how.max_clock:.0f} MHz" if how.clock and how.max_clock else ""
        text = (
            f"{cause} slowed {worst.id} for {percent(min(part, 1))} of the run{clock}. The job may have "
            f"taken longer through no fault of its own. Tell the admins of {job.run.machine or 'its node'}."
        )
        yield Advice("gpu-throttled", text)


def _on_never_used(job: Job) -> Advice:
    # The stock monitor's peak has the driver's reserve in it.
    peak = job.peak(job.run).memory if job.run.figures_start else 0
    text = (
        f"It {f'took {mebibytes(peak)} there, but ' if peak else ''}ran next to nothing on its GPU(s). "
        "Check that the program is built for GPUs and set to use them, or ask for none."
    )
    return Advice("never-used", text, "request_gpus = 0")


def _on_idle_periods(job: Job) -> Iterator[Advice]:
    run, found = job.run, job.assessment
    began, whole = max(run.figures_start or 0, run.start), show_duration(run.measured)
    by_kind = {period.kind: period for period in found.periods}
    stalls = [period for period in found.periods if period.kind == "stalled"]
    if start := by_kind.get("slow-start"):
        text = (
            f"Its GPU(s) did nothing for the first {show_duration(start.seconds)} of {whole}. "
            "Fetch, unpack and prepare its data in an earlier job without GPUs."
        )
        yield Advice("slow-start", text)
    if stalls and found.stalls_recur:
        every = median(later.since - stall.since for stall, later in zip(stalls, stalls[1:]))
        text = (
            f"Its GPU(s) stalled {len(stalls)} times, about every {show_duration(every)}, which took "
            f"{percent(sum(it.seconds for it in stalls) / run.measured)} of the run. Look at what it does "
            "then, such as saving a checkpoint or loading data, and do that less often or in the background."
        )
        yield Advice("stalls", text)
    elif stalls:
        when = " and ".join(
            f"{show_duration(it.seconds)} from {show_duration(it.since - began)} on" for it in stalls
        )
        text = (
            f"In mid-run, its GPU(s) did nothing for {when}. See in its log what it did then. If that needs "
            "no GPU, split the job there."
        )
        yield Advice("pause", text)
    if end := by_kind.get("went-idle"):
        limit = math.ceil(max(end.since - began, run.measured - end.seconds) * 1.5 / 60) * 60
        text = (
            f"Its GPU(s) did nothing for the last {show_duration(end.seconds)} of {whole}. Move that work "
            f"to a job without GPUs. If the program hangs, limit it to {limit} seconds."
        )
        yield Advice("went-idle", text, f"allowed_execute_duration = {limit}")


def gpus_needed(job: Job) -> int:
    """The GPUs on which the latest run did work, but never more than the job asked for."""
    asked, found = math.ceil(job.gpus), job.assessment
    return 0 if found.is_untouched else min(math.ceil(found.working), asked) if found.partly_idle else asked


def _on_use(job: Job) -> Iterator[Advice]:
    run, found = job.run, job.assessment
    gpus, use = gpus_needed(job), found.use
    if gpus < job.gpus:
        idle = ", ".join(it.gpu_id or "a GPU" for it in found.partly_idle)
        text = f"It did next to nothing on {idle}. Ask for {gpus}, or make the program use them all."
        yield Advice("untouched-gpu", text, f"request_gpus = {gpus}")
    filled = sum(gpu.memory / gpu.memory_total for gpu in run.devices if gpu.memory and gpu.memory_total)
    enough = max(math.ceil(use * found.working / _WELL_LOADED), math.ceil(filled * MEMORY_MARGIN), 1)
    if use < UNDERUSED and enough < min(gpus, found.working):
        text = f"{found.working:g} GPUs were each busy {percent(use)} of the time. Fewer may be as fast."
        yield Advice("fewer-gpus", text, f"request_gpus = {enough}")
    if use < UNDERUSED:
        yield on_waiting(job)
    elif run.sm_average is not None and run.sm_average < _LOW_SM * (run.average or 0):
        text = (
            f"The GPU was busy, but its kernels filled only {percent(run.sm_average / run.gpus)} of its "
            "multiprocessors. Use larger batches, or a smaller GPU."
        )
        yield Advice("small-kernels", text)


def on_waiting(job: Job) -> Advice:
    """Why the job's GPU has to wait: `starved` if more CPUs may help, and else `waiting`."""
    cpus, busy = job.cpus, job.busy_cpus
    text = f"The GPU waited for work {percent(1 - job.assessment.use)} of the time"
    more = f"request_cpus = {cpus * 2}"
    if busy is None:
        text += (
            ", and the use of its CPUs is not known. Feed it faster: read input from the job's scratch "
            "folder, and load data in more workers, with CPUs for them."
        )
        return Advice("starved", text, more)
    if busy >= CPUS_FULL * cpus:
        text += f", while the job's {cpus} CPU(s) were full. Give it more, and more data-loading workers."
        return Advice("starved", text, more)
    text += f", while only {busy:.1f} of the job's {cpus} CPU(s) were busy, so more CPUs won't help."
    if _ONE_THREAD[0] <= busy <= _ONE_THREAD[1]:
        return Advice("waiting", f"{text} One thread seems to do all the work: load data in more workers.")
    text += " It may wait for files or the network: read input from its scratch folder."
    return Advice("waiting", text)


def _on_memory(job: Job, known_gpus: Callable[[], KnownGpus]) -> Iterator[Advice]:
    run, peak = job.run, job.peak(job.run)
    if not (peak.memory and peak.size) or run.reason not in (None, Reason.STOPS_EARLY):
        return
    used = f"Its peak was {mebibytes(peak.memory)} of the GPU's {mebibytes(peak.size)}."
    if peak.is_full:
        text = f"{used} Unless the program takes all memory at its start, a larger input will not fit."
        yield with_larger_gpus(Advice("memory-full", text), peak, known_gpus())
    elif peak.needed <= _FITS_SMALLER * peak.size and peak.size > _SMALLEST_GPU:
        filled = 1 if run.sm_average is None or not run.average else run.sm_average / run.average
        is_light = job.assessment.use * filled < UNDERUSED
        if is_light or job.least_memory > 2 * peak.needed:
            is_whole = run.gpus == 1 and not run.devices[0].profile
            text = (
                f"{used} A smaller GPU{', or a MIG slice,' * (is_whole and is_light)} would hold it. "
                "Ask only for that memory, and drop any require_gpus that names a model."
            )
            yield Advice("smaller-gpu", text, memory_line(peak.needed))


def _on_growth(steps: Sequence[Step], size: float) -> Iterator[Advice]:
    """Advice on memory that rose all through the work. A few steps up, as between phases, are not that."""
    busy = [step.start for step in steps if (step.average or 0) >= IDLE_BELOW]
    seen = [
        (it.memory, it.start) for it in steps if it.memory and (not busy or busy[0] <= it.start <= busy[-1])
    ]
    if len(seen) < 2 * _GROWTH_PARTS:
        return
    ends = [len(seen) * number // _GROWTH_PARTS for number in range(1, _GROWTH_PARTS + 1)]
    # The first part has the program's loading in it, and is left out.
    peaks, times = zip(*(max(seen[start:end], key=lambda it: it[0]) for start, end in zip(ends, ends[1:])))
    grown, seconds = peaks[-1] - peaks[0], times[-1] - times[0]
    rises = [later - peak for peak, later in zip(peaks, peaks[1:])]
    is_steady = sum(rise > grown / len(rises) / 4 for rise in rises) >= len(rises) - 1
    if not (is_steady and min(rises) >= 0 and rises[-1] > 0 and grown >= _GROWTH * peaks[-1]):
        return
    text = f"Its GPU memory kept growing, from {mebibytes(peaks[0])} to {mebibytes(peaks[-1])}"
    text += f" in {show_duration(seconds)}."
    if size > peaks[-1]:
        left = show_duration((size - peaks[-1]) / grown * seconds)
        text += f" At that rate it fills the GPU's {mebibytes(size)} in another {left}."
    yield Advice("memory-grows", f"{text} Look for a leak, such as tensors kept from one step to the next.")


def _on_transfer(job: Job) -> Iterator[Advice]:
    run, program = job.run, job.detail.seconds
    wall = run.seconds - run.suspended
    outside = wall - program - run.after_update if program else 0
    if run.outcome is Outcome.COMPLETED and outside >= max(_LONG_TRANSFER, wall / 5):
        text = (
            f"It held its GPU(s) for {show_duration(outside)} before and after its program, mostly for file "
            "transfer. Trim transfer_input_files and transfer_output_files, or do more work in each job."
        )
        yield Advice("slow-transfer", text)
