"""The submit lines that would fit all of a sweep's jobs, and the reasons for them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from condor_gpu_monitor.common.tables.columns import mebibytes
from condor_gpu_monitor.pool.history.run import Outcome
from condor_gpu_monitor.pool.reports.idle.assessment import UNDERUSED, Assessment
from condor_gpu_monitor.pool.reports.job.advice import SHORT_RUN, gpus_needed, is_cut_short, on_waiting
from condor_gpu_monitor.pool.reports.job.endings import CHECKPOINT_LINE, evictions_recur, with_larger_gpus
from condor_gpu_monitor.pool.reports.job.job import Job
from condor_gpu_monitor.pool.reports.job.request import (
    CPUS_FULL,
    MEMORY_MARGIN,
    Advice,
    KnownGpus,
    Request,
    is_full,
    memory_needed,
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
    """Works out a sweep's submit lines.

    Give each job to `add`, and then ask for the `request` and the `reasons`.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        # The largest of what the judged jobs need, of what they asked for, and of what the others did.
        self._most: defaultdict[str, Request] = defaultdict(lambda: Request(0, 0, 0))
        self._fewest_cpus, self._busiest_cpus = math.inf, 0.0
        self._peak, self._memory = (0.0, ""), 0
        self._exhausted = 0.0, 0.0  # the size of the largest GPU that a failed job filled, and that peak

    def add(
        self,
        job_id: str,
        job: Job,
        found: Assessment | None,
        busy_cpus: float | None,
        memory: tuple[float, float],
    ) -> None:
        """Take one job into account.

        `found` is None for a job that can't be judged. `memory` is its peak and its GPU's size, in MiB.
        """
        if not job.gpus:
            return
        run, asked = (
            job.runs[-1] if job.runs else None,
            Request(min(math.ceil(job.gpus), 256), job.least_memory, job.cpus),
        )
        has_failed = bool(run and run.outcome is Outcome.FAILED)
        codes = {
            "failed": has_failed,
            "checkpoint": len(job.runs) > 1 and evictions_recur(job),
            "surplus": run and run.gpus > asked.gpus,
        }
        self._peak = max(self._peak, (memory[0], job_id), key=lambda it: it[0])
        self._memory = max(self._memory, memory_needed(*memory))
        if run and has_failed and is_full(*(filled := job.peak(run))):
            self._exhausted, codes["out-of-memory"] = max(self._exhausted, filled[::-1]), True
        if not (run and found) or has_failed or is_cut_short(run):
            self._note("unjudged", asked)
            codes["unmeasured"] = not has_failed
        else:
            gpus, cpus = gpus_needed(job, found), job.cpus
            if gpus and found.use < UNDERUSED:
                # Only evidence of full CPUs raises the request of a whole sweep.
                code = "light" if busy_cpus is None else on_waiting(found.use, cpus, busy_cpus).code
                codes[code], cpus = True, cpus * 2 if code == "starved" else cpus
            elif busy_cpus is not None:
                cpus = min(max(math.ceil(busy_cpus / CPUS_FULL), 1), cpus)
            self._note("needed", Request(gpus, 0, cpus))
            self._note("judged", asked)
            self._fewest_cpus = min(self._fewest_cpus, job.cpus)
            self._busiest_cpus = max(self._busiest_cpus, busy_cpus or 0)
            codes.update({"judged": True, "short-run": run.measured < SHORT_RUN, "never-used": not gpus})
            codes.update({"untouched-gpu": 0 < gpus < asked.gpus, "idle-spells": bool(found.periods)})
        self._counts.update(code for code, holds in codes.items() if holds)

    def _note(self, name: str, request: Request) -> None:
        self._most[name] = Request(*map(max, self._most[name][:3], request[:3]))  # type: ignore[arg-type]

    def request(self) -> Request | None:
        """The request that fits every job, or None if no job can be judged."""
        if not self._counts["judged"]:
            return None
        needed, judged, others = (self._most[name] for name in ("needed", "judged", "unjudged"))
        # A job that can't be judged is taken to be like the rest, unless it asks for more than any of them.
        gpus = max(needed.gpus, others.gpus if others.gpus > judged.gpus else min(others.gpus, 1))
        cpus = max(needed.cpus, others.cpus if others.cpus > judged.cpus else 1)
        memory = max(self._memory, others.memory or 0 if (others.memory or 0) > (judged.memory or 0) else 0)
        return Request(gpus, (gpus and memory) or None, cpus)

    def reasons(self, request: Request | None, known: KnownGpus) -> Iterator[Advice]:
        """Why the request is as it is, and what it can't cure."""
        counts, (peak, job_id) = self._counts, self._peak
        yield from (
            Advice(code, f"{counts[code]:,} job(s) {text}") for code, text in _COUNTED.items() if counts[code]
        )
        if count := counts["out-of-memory"]:
            text = f"{count:,} job(s) probably ran out of GPU memory, and the lines don't cure that."
            advice = with_larger_gpus(Advice("out-of-memory", text), *self._exhausted[::-1], known)
            yield advice._replace(
                text=advice.text + f" Submit those jobs apart, with {advice.submit}." * bool(advice.submit)
            )
        if not request:
            if "unjudged" in self._most:
                yield Advice("unmeasured", "No job has a sure figure to advise from yet.")
            else:
                yield Advice("no-run", "No job asked for a GPU.")
            return
        if request.cpus < self._fewest_cpus:
            yield Advice(
                "fewer-cpus",
                f"Fewer CPUs would do: the busiest job used {self._busiest_cpus:.1f} on average.",
            )
        if request.memory and peak:
            text = f"The highest peak was {mebibytes(peak)}, in job {job_id}."
            if peak * MEMORY_MARGIN > request.memory:
                yield Advice(
                    "memory-full", f"{text} Its GPU had little to spare, so the lines leave little too."
                )
            else:
                yield Advice("memory", f"{text} The lines leave at least a fifth more.")
        if counts["short-run"] > counts["judged"] / 2:
            yield Advice(
                "short-run", "Most jobs ran for only minutes, so start-up may weigh on their figures."
            )
        if count := counts["unmeasured"]:
            text = (
                f"{count:,} job(s) have yet to run, are starting, were cut short or have no sure figure. "
                "The lines fit them only if they are like the others."
            )
            yield Advice("unmeasured", text)
