"""Advice on how a job's runs ended, and on the work that this lost."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator

from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import hours, mebibytes, percent
from condor_gpu_monitor.pool.history.run import Outcome
from condor_gpu_monitor.pool.reports.job.job import GpuSeconds, Job, gpu_seconds
from condor_gpu_monitor.pool.reports.job.request import Advice, KnownGpus, Peak, memory_line

REPEATED = 2  # evictions
CHECKPOINT_LINE = "checkpoint_exit_code = 85"
_NOTABLE_LOSS = 0.1  # of a job's GPU-hours
_SIGNALS = {int(it): it.name for it in signal.Signals}


def show_signal(number: float) -> str:
    return f"signal {number:g}" + (f" ({_SIGNALS[int(number)]})" if number in _SIGNALS else "")


def on_endings(job: Job, known_gpus: Callable[[], KnownGpus]) -> Iterator[Advice]:
    """Advice on the end of the job's latest run, and on earlier failures and evictions that cost much."""
    run = job.run
    after = f"after {show_duration(run.seconds)}"
    if run.outcome is Outcome.FAILED:
        if run.exit_code is not None:
            code, how = "failed", f"failed with exit code {run.exit_code}"
        else:
            verb = "was killed by" if run.exit_signal in (signal.SIGTERM, 9) else "crashed with"
            code, how = "crashed", f"{verb} {show_signal(run.exit_signal) if run.exit_signal else 'a signal'}"
        yield Advice(
            code,
            f"Its program {how} {after}. The {_hours(run.gpus * run.seconds)} of that run are lost, "
            "except for what it saved. Look for the cause in its error output.",
        )
        if (peak := job.peak(run)).is_full:
            text = (
                f"It probably ran out of GPU memory, since its peak was {percent(peak.memory / peak.size)} "
                f"of its GPU's {mebibytes(peak.size)}. Use smaller batches or a smaller model, or else a "
                "larger GPU."
            )
            yield with_larger_gpus(Advice("out-of-memory", text), peak, known_gpus())
    elif run.outcome in (Outcome.HELD, Outcome.REMOVED):
        yield Advice(str(run.outcome), f"It was {run.outcome} {after}. {_loss(gpu_seconds([run]))}")

    notable = _NOTABLE_LOSS * gpu_seconds(job.runs).held
    failed = gpu_seconds(it for it in job.runs if it.outcome is Outcome.FAILED and it.number < run.number)
    if failed.held > notable:
        yield Advice("retried", f"{failed.runs:,} earlier run(s) failed, after {_hours(failed.held)}.")
    evictions = [it for it in job.runs if it.outcome is Outcome.EVICTED]
    evicted = gpu_seconds(evictions)
    if run.outcome is Outcome.EVICTED or evicted.lost > notable:
        lasted = show_duration(evictions[-1].seconds)
        when = f"{evicted.runs:,} times" if evicted.runs > 1 else f"after {lasted}"
        yield Advice("evicted", f"It was evicted {when}, through no fault of its own. {_loss(evicted)}")
    if evictions_recur(job) and "successcheckpointexitcode" in job.ad:
        yield Advice("checkpoint", "An eviction loses the work since its last checkpoint. Save more often.")
    elif evictions_recur(job):
        text = (
            "So that an eviction loses little, have the program save its state about every hour and "
            "then exit with code 85. HTCondor keeps its files and starts it again, to go on from them."
        )
        yield Advice("checkpoint", text, CHECKPOINT_LINE)


def evictions_recur(job: Job) -> bool:
    """Whether the job was evicted repeatedly, and lost a notable part of its hours that way."""
    evicted = gpu_seconds(run for run in job.runs if run.outcome is Outcome.EVICTED)
    return evicted.runs >= REPEATED and evicted.lost > _NOTABLE_LOSS * gpu_seconds(job.runs).held


def _hours(gpu_seconds: float) -> str:
    return f"{hours(gpu_seconds / 3600)} GPU-hours"


def _loss(seconds: GpuSeconds) -> str:
    saved = seconds.held - seconds.lost
    kept = f", and checkpoints kept {_hours(saved)}" if saved > 1 else ""
    return f"The work of {_hours(seconds.lost)} is lost{kept}."


def with_larger_gpus(advice: Advice, peak: Peak, known: KnownGpus) -> Advice:
    """The advice, with the kinds of GPU that are larger than the peak's, and a line that asks for them."""
    larger = known.larger_than(peak.size)
    where = "of this pool" if known.source == "pool" else "in these files"
    if not larger:
        text = f" No GPU {where} is larger" + ("." if known.source == "pool" else "; --pool asks a pool.")
        return advice._replace(text=advice.text + text) if known.offers else advice
    names = ", ".join(f"{gpu.model or 'a model'} ({mebibytes(gpu.memory or 0)})" for gpu in larger[:5])
    needed = max(Peak(peak.memory, larger[0].memory or 0).needed, int(peak.size) + 1)
    return Advice(advice.code, f"{advice.text} The larger GPUs {where} are {names}.", memory_line(needed))
