"""The submit lines that would fit all of a sweep's jobs, and the reasons for them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from condor_gpu_monitor.common.tables.columns import mebibytes
from condor_gpu_monitor.pool.history.run import Outcome
from condor_gpu_monitor.pool.reports.idle.assessment import UNDERUSED
from condor_gpu_monitor.pool.reports.job.advice import SHORT_RUN, gpus_needed, is_cut_short, on_waiting
from condor_gpu_monitor.pool.reports.job.endings import CHECKPOINT_LINE, evictions_recur, with_larger_gpus
from condor_gpu_monitor.pool.reports.job.job import Job
from condor_gpu_monitor.pool.reports.job.request import (
    CPUS_FULL,
    MEMORY_MARGIN,
    Advice,
    KnownGpus,
    Peak,
    Request,
)

_WAITED = "kept their GPUs waiting over half of the time"
# By code, in the order of the advice: what follows "N job(s)".
_COUNTED = {
    "failed": "failed, so only their memory counts toward the lines.",
    "checkpoint": f"lost much work to repeated evictions. Have them checkpoint, with {CHECKPOINT_LINE}.",
    "surplus": "were given more GPUs than they asked for, most likely on the claim of a larger job. "
    "Their request is not at fault. Tell the pool's admins.",
    "never-used": "ran next to nothing on their GPUs. Check that they are set to use them.",
    "untouched-gpu": "left some of the GPUs that they asked for idle.",
    "idle-spells": "left their GPUs idle for long between their work. Each one's report says when.",
    "starved": f"{_WAITED}, while their CPUs were full. Give them more, and more data-loading workers.",
    "waiting": f"{_WAITED}, with CPUs to spare, so more CPUs won't help. Read input from the job's scratch "
    "folder, and load data in more workers.",
    "light": f"{_WAITED}. The use of their CPUs is not known.",
}


class SweepAdvice:
    """Works out a sweep's submit lines. Give each job to `add`, then ask for the `request` and `reasons`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        # The largest of what the judged jobs need, of what they asked for, and of what the others did.
        self._needed = self._judged = self._unjudged = Request(0, 0, 0)
        self._fewest_cpus, self._busiest_cpus = math.inf, 0.0
        self._peak, self._memory = (0.0, ""), 0
        self._exhausted = Peak()  # on the largest GPU that a failed job filled

    def add(self, job: Job, peak: Peak) -> None:
        """Take one job that asks for GPUs into account. `peak` is the highest of all its runs."""
        asked = Request(min(math.ceil(job.gpus), 256), job.least_memory, job.cpus)
        has_failed = bool(job.runs) and job.run.outcome is Outcome.FAILED
        codes = {
            "failed": has_failed,
            "checkpoint": len(job.runs) > 1 and evictions_recur(job),
            "surplus": job.runs and job.run.gpus > asked.gpus,
        }
        self._peak = max(self._peak, (peak.memory, job.key.job_id), key=lambda it: it[0])
        self._memory = max(self._memory, peak.needed)
        if has_failed and (last := job.peak(job.run)).is_full:
            self._exhausted = max(self._exhausted, last, key=lambda it: (it.size, it.memory))
            codes["out-of-memory"] = True
        if not job.runs or job.why_unjudged or has_failed or is_cut_short(job.run):
            self._unjudged = _largest(self._unjudged, asked)
            codes["unmeasured"] = not has_failed
        else:
            gpus, cpus = gpus_needed(job), job.cpus
            if gpus and job.assessment.use < UNDERUSED:
                # Only evidence of full CPUs raises the request of a whole sweep.
                code = "light" if job.busy_cpus is None else on_waiting(job).code
                codes[code], cpus = True, cpus * 2 if code == "starved" else cpus
            elif job.busy_cpus is not None:
                cpus = min(max(math.ceil(job.busy_cpus / CPUS_FULL), 1), cpus)
            self._needed = _largest(self._needed, Request(gpus, 0, cpus))
            self._judged = _largest(self._judged, asked)
            self._fewest_cpus = min(self._fewest_cpus, job.cpus)
            self._busiest_cpus = max(self._busiest_cpus, job.busy_cpus or 0)
            codes |= {"judged": True, "short-run": job.run.measured < SHORT_RUN, "never-used": not gpus}
            codes |= {"untouched-gpu": 0 < gpus < asked.gpus, "idle-spells": bool(job.assessment.periods)}
        self._counts.update(code for code, holds in codes.items() if holds)

    def request(self) -> Request | None:
        """The request that fits every job, or None if no job can be judged."""
        if not self._counts["judged"]:
            return None
        needed, judged, others = self._needed, self._judged, self._unjudged
        # A job that can't be judged is taken to be like the rest, unless it asks for more than any of them.
        gpus = max(needed.gpus, others.gpus if others.gpus > judged.gpus else min(others.gpus, 1))
        cpus = max(needed.cpus, others.cpus if others.cpus > judged.cpus else 1)
        memory = max(self._memory, others.memory if others.memory > judged.memory else 0)
        return Request(gpus, memory if gpus else 0, cpus)

    def reasons(self, request: Request | None, known: KnownGpus) -> Iterator[Advice]:
        """Why the request is as it is, and what it can't cure."""
        counts, (peak, job_id) = self._counts, self._peak
        for code, text in _COUNTED.items():
            if counts[code]:
                yield Advice(code, f"{counts[code]:,} job(s) {text}")
        if count := counts["out-of-memory"]:
            text = f"{count:,} job(s) probably ran out of GPU memory, and the lines don't cure that."
            code, text, line = with_larger_gpus(Advice("out-of-memory", text), self._exhausted, known)
            yield Advice(code, f"{text} Submit those jobs apart, with {line}." if line else text)
        if not request:
            if self._unjudged.gpus:
                yield Advice("unmeasured", "No job has a sure figure to advise from yet.")
            else:
                yield Advice("no-run", "No job asked for a GPU.")
            return
        if request.cpus < self._fewest_cpus:
            text = f"Fewer CPUs would do: the busiest job used {self._busiest_cpus:.1f} on average."
            yield Advice("fewer-cpus", text)
        if request.memory and peak:
            text = f"The highest peak was {mebibytes(peak)}, in job {job_id}."
            if peak * MEMORY_MARGIN > request.memory:
                text += " Its GPU had little to spare, so the lines leave little too."
                yield Advice("memory-full", text)
            else:
                yield Advice("memory", f"{text} The lines leave at least a fifth more.")
        if counts["short-run"] > counts["judged"] / 2:
            text = "Most jobs ran for only minutes, so start-up may weigh on their figures."
            yield Advice("short-run", text)
        if count := counts["unmeasured"]:
            text = (
                f"{count:,} job(s) have yet to run, are starting, were cut short or have no sure figure. "
                "The lines fit them only if they are like the others."
            )
            yield Advice("unmeasured", text)


def _largest(one: Request, other: Request) -> Request:
    return Request(max(one.gpus, other.gpus), max(one.memory, other.memory), max(one.cpus, other.cpus))
