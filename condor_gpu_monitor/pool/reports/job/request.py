"""One block of submit lines that would fit all of a sweep's jobs, and the GPUs that it would match."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import within
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import Row, mebibytes
from condor_gpu_monitor.pool.ads.offers import Offer, OfferedGpu
from condor_gpu_monitor.pool.reports.job.advice import MEMORY_MARGIN, NEARLY_FULL, SHORT_RUN, STARVED, Advice
from condor_gpu_monitor.pool.reports.job.cpus import FULL, why_it_waits
from condor_gpu_monitor.pool.reports.job.member import MOST_MEMORY, Member


class Request(NamedTuple):
    gpus: int
    memory: int | None  # MiB on each GPU; None if no peak is known
    cpus: int

    @property
    def lines(self) -> list[str]:
        # Some pools refuse a size that has no unit. HTCondor's MB is a MiB.
        memory = [f"gpus_minimum_memory = {self.memory}MB"] if self.memory else []
        return [f"request_gpus = {self.gpus}", *memory, f"request_cpus = {self.cpus}"]


def fit_all(members: Sequence[Member]) -> Request | None:
    """None if no job can be judged."""
    asking = [it for it in members if it.asked_gpus]
    judged = [it for it in asking if not it.doubt and it.record]
    if not judged:
        return None
    gpus, cpus = max(it.touched or 0 for it in judged), max(map(_cpus_for, judged))
    memory = max((_memory_for(it) for it in asking), default=0)
    # A job that can't be judged is taken to be like the others, unless it asks for more than any of them.
    most_gpus, most_cpus = max(it.asked_gpus for it in judged), max(it.asked_cpus for it in judged)
    most_memory = max(map(_asked_memory, judged))
    for it in (it for it in asking if it.use is None):
        gpus = max(gpus, min(math.ceil(it.asked_gpus), 256) if it.asked_gpus > most_gpus else 1)
        cpus = max(cpus, it.asked_cpus if it.asked_cpus > most_cpus else 1)
        memory = max(memory, _asked_memory(it) if _asked_memory(it) > most_memory else 0)
    return Request(gpus, (gpus and memory) or None, cpus)


def _asked_memory(member: Member) -> int:
    return math.ceil(within(member.ad.get("gpusminmemory"), MOST_MEMORY) or 0)


def _memory_for(member: Member) -> int:
    if not member.peak:
        return 0
    roomy = math.ceil(member.peak * MEMORY_MARGIN / 1024) * 1024
    # The margin must not rule out the GPU that the job ran on, which offers a little less than its size.
    most = math.floor(NEARLY_FULL * member.memory_total) if member.memory_total else roomy
    return max(min(roomy, most), math.ceil(member.peak))


def _is_light(member: Member) -> bool:
    return bool(member.touched) and (member.use_at_work or 0) < STARVED


def _cpus_for(member: Member) -> int:
    if member.busy_cpus is None:
        return member.asked_cpus
    if _is_light(member):
        return why_it_waits(member.asked_cpus, member.busy_cpus).cpus
    return min(max(math.ceil(member.busy_cpus / FULL), 1), member.asked_cpus)


def reasons(request: Request | None, members: Sequence[Member]) -> Iterator[Advice]:
    """Why the request is as it is, and what it can't cure."""
    asking = [it for it in members if it.asked_gpus]
    judged = [it for it in asking if it.use is not None]
    if not request:
        text = "No job has a sure figure to advise from yet." if asking else "No job asked for a GPU."
        yield Advice("unmeasured" if asking else "no-run", text)
        return
    if unused := sum(not it.touched for it in judged):
        text = f"{unused:,} job(s) ran next to nothing on their GPUs. Check that they are set to use them."
        yield Advice("never-used", text)
    if partly := sum(0 < (it.touched or 0) < it.asked_gpus for it in judged):
        most = max(it.touched or 0 for it in judged)
        yield Advice("untouched-gpu", f"{partly:,} job(s) left a GPU untouched. None used more than {most}.")
    if paused := sum(
        (it.use or 0) * it.asked_gpus < STARVED * (it.touched or 0) for it in judged if not _is_light(it)
    ):
        text = (
            f"{paused:,} job(s) worked well, but left their GPUs idle for long. Each one's report says when."
        )
        yield Advice("idle-spells", text)
    yield from _on_waiting([it for it in judged if _is_light(it)])
    if request.cpus < min(it.asked_cpus for it in judged):
        busiest = max(it.busy_cpus or 0 for it in judged)
        yield Advice("fewer-cpus", f"Fewer CPUs would do: the busiest job used {busiest:.1f} on average.")
    largest = max(asking, key=lambda it: it.peak or 0)
    if request.memory and largest.peak:
        text = f"The highest peak was {mebibytes(largest.peak)}, in job {largest.key.job_id}."
        if largest.peak * MEMORY_MARGIN > request.memory:
            yield Advice("memory-full", f"{text} Its GPU had little to spare, so the lines leave little too.")
        else:
            yield Advice("memory", f"{text} The lines leave at least a fifth more.")
    if median(it.tally.measured / it.asked_gpus for it in judged) < SHORT_RUN:
        text = f"Most jobs ran for under {show_duration(SHORT_RUN)}, so start-up may weigh on their figures."
        yield Advice("short-run", text)
    if len(judged) < len(asking):
        text = (
            f"{len(asking) - len(judged):,} job(s) have yet to run, are starting or have no sure figure. "
            "The lines fit them only if they are like the others."
        )
        yield Advice("unmeasured", text)


def _on_waiting(light: list[Member]) -> Iterator[Advice]:
    known = [it for it in light if it.busy_cpus is not None]
    starved = sum(why_it_waits(it.asked_cpus, it.busy_cpus).starved for it in known)
    start = "job(s) kept their GPUs waiting over half of the time"
    if starved:
        text = (
            f"{starved:,} {start}, while their CPUs were full. Give them more, and more data-loading workers."
        )
        yield Advice("starved", text)
    if len(known) > starved:
        text = (
            f"{len(known) - starved:,} {start}, with CPUs to spare, so more CPUs won't help. Read input "
            "from the job's scratch folder, and load data in more workers."
        )
        yield Advice("waiting", text)
    if len(light) > len(known):
        yield Advice("light", f"{len(light) - len(known):,} {start}. The use of their CPUs is not known.")


def matches(request: Request, offers: Sequence[Offer], by_memory_only: bool = False) -> list[Row]:
    """For each kind of GPU: how many there are, how many the request matches, and why not the rest."""
    counts: Counter[OfferedGpu] = Counter()
    matched: Counter[OfferedGpu] = Counter()
    causes = {}
    for offer in offers if request.gpus else ():
        large = [gpu for gpu in offer.gpus if (gpu.memory or 0) >= (request.memory or 0)]
        for gpu in offer.gpus:
            counts[gpu] += 1
            if gpu not in large:
                causes[gpu] = "too little memory" if gpu.memory else "its memory is not known"
            elif len(large) < request.gpus and not by_memory_only:
                causes[gpu] = "too few in one slot"
            elif offer.cpus is not None and offer.cpus < request.cpus:
                causes[gpu] = "too few CPUs in the slot"
            else:
                matched[gpu] += 1
    return [
        {
            "Model": gpu.model,
            "Memory": gpu.memory,
            "GPUs": counts[gpu],
            "Matching": matched[gpu],
            "WhyNot": causes.get(gpu),
        }
        for gpu in sorted(counts, key=lambda gpu: (gpu.memory or 0, gpu.model or ""))
    ]
