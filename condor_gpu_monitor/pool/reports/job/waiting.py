"""Why a job waits in the queue: its request matches no GPU, or leases keep the free ones for others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import classad2
import htcondor2

from condor_gpu_monitor.common.attributes.reading import nested_ads, number
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import mebibytes
from condor_gpu_monitor.leases.holder import holder
from condor_gpu_monitor.pool.ads.classads import Ad, from_classad
from condor_gpu_monitor.pool.ads.groups import group_of
from condor_gpu_monitor.pool.ads.parallel import Failure, Question, ask_each
from condor_gpu_monitor.pool.ads.queries import STARTD_TIMEOUT, Pool, quoted
from condor_gpu_monitor.pool.history.schedds import whole_ads
from condor_gpu_monitor.pool.reports.job.job import Job
from condor_gpu_monitor.pool.reports.job.request import UNKNOWN_MEMORY, Advice, KnownGpus, Request
from condor_gpu_monitor.pool.reports.job.startds import STARTDS_PER_POLL
from condor_gpu_monitor.pool.reports.sources import Sources

_HAS_FREE_GPUS = 'GPUsLeasesEnforced && State == "Unclaimed" && GPUs > 0'
_MOST_NAMED = 3


def why_waiting(job: Job, known: KnownGpus, sources: Sources, notes: list[str]) -> Advice | None:
    """Advice on the first obstacle that is found for a job that waits for GPUs."""
    found = _on_request(job, known)
    if found or not (sources.is_live and job.key.global_id):
        return found
    return _on_require_gpus(job, known, sources.pool) or _on_leases(job, sources.pool, notes)


def _on_request(job: Job, known: KnownGpus) -> Advice | None:
    """Advice if the job's numbers of GPUs and CPUs, its GPU memory or its capability rule out every GPU."""
    least, most = (number(job.ad.get(f"gpus{end}capability")) for end in ("min", "max"))
    request = Request(math.ceil(job.gpus), job.least_memory, job.cpus, (least or 0, most or math.inf))
    kinds = known.matches(request)
    if not kinds or any(kind["Matching"] or kind["WhyNot"] == UNKNOWN_MEMORY for kind in kinds):
        return None
    asks = [f"{request.gpus} GPU(s)", f"{request.cpus} CPU(s)"]
    asks += [f"a gpus_minimum_memory of {mebibytes(job.least_memory)}"] * bool(job.least_memory)
    asks += [f"a capability of at {end} {it:g}" for end, it in (("least", least), ("most", most)) if it]
    causes = [
        f"{kind['Model'] or 'a model'} ({mebibytes(kind['Memory'] or 0)}): {kind['WhyNot']}"
        for kind in kinds[::-1][:_MOST_NAMED]
    ]
    where = "that this pool has now" if known.source == "pool" else "in these files (--pool asks a pool)"
    text = (
        f"Job {job.key.job_id} matches no GPU {where}. It asks for "
        f"{', '.join(asks[:-1])} and {asks[-1]}. The largest GPUs don't match for these reasons. "
        f"{'; '.join(causes)}."
    )
    return Advice("no-match", text)


def _on_require_gpus(job: Job, known: KnownGpus, pool: Pool) -> Advice | None:
    """Advice if the job's `require_gpus` is true of no GPU in the pool."""
    gpus = [ad for offer in known.offers for ad in offer.ads]
    try:
        schedds = _schedds_of(job, pool) if gpus and all(gpus) else []
    except UserError:
        return None
    questions = {schedd["name"]: partial(_unmet, schedd, job.key.global_id, gpus) for schedd in schedds}
    if not (unmet := _answers(questions, pool)):
        return None
    models = ", ".join(sorted({gpu.model for offer in known.offers for gpu in offer.gpus if gpu.model}))
    text = (
        f"Job {job.key.job_id} matches no GPU that this pool has now, since its require_gpus is true of "
        f"none: {unmet[0][:200]}. Their DeviceNames are {models}."
    )
    return Advice("no-match", text)


def _unmet(schedd: Ad, global_id: str, gpus: list[Ad | None]) -> Iterator[str]:
    """Yields the job's `RequireGPUs` if no GPU meets it. It needs a deadline: a job's ad is its owner's."""
    for job in whole_ads(schedd, f"GlobalJobId == {quoted(global_id)}"):
        if "RequireGPUs" in job and "target" not in (source := str(job.lookup("RequireGPUs"))).lower():
            job["GPUsOfThePool"] = [classad2.ClassAd(gpu) for gpu in gpus]
            job["GPUsMatching"] = classad2.ExprTree("countMatches(MY.RequireGPUs, GPUsOfThePool)")
            if job.eval("GPUsMatching") == 0:
                yield source


def _schedds_of(job: Job, pool: Pool) -> list[Ad]:
    return [ad for ad in pool.schedds()[0] if ad.get("name") == job.key.schedd]


def _answers(questions: Mapping[str, Question], pool: Pool) -> list[Any]:
    answers = ask_each(questions, min(pool.timeout, STARTD_TIMEOUT), STARTDS_PER_POLL)
    return [answer for _, answer in answers if not isinstance(answer, Failure)]


def _on_leases(job: Job, pool: Pool, notes: list[str]) -> Advice | None:
    """Advice if only a lease keeps the job from free GPUs, by the startds' own expressions."""
    try:
        free = pool.collector_slots(_HAS_FREE_GPUS, ["MyAddress", "GPUsKept"])
        schedds = _schedds_of(job, pool) if free else []
    except UserError as error:
        notes.append(f"whether a lease keeps the job waiting is not known: {error}")
        return None
    # The collector may not have heard of a new lease yet, so the other startds are asked too.
    free.sort(key=lambda ad: not ad.get("gpuskept"))
    addresses = list(dict.fromkeys(ad.get("myaddress") for ad in free))[:STARTDS_PER_POLL]
    questions = {
        it: partial(_refusals, schedd, job.key.global_id, it) for schedd in schedds for it in addresses if it
    }
    fields = job.fields
    user = holder(fields.owner, fields.group or group_of(fields.accounting_group, fields.owner))
    leases = {
        (lease["End"], lease["Lease"], slot["machine"], lease["Owner"])
        for slot in _answers(questions, pool)
        for lease in nested_ads(slot.get("gpusleases"))
        if lease["Start"] <= slot["mycurrenttime"] < lease["End"]
        and not holder(lease["Owner"], lease.get("Group")).includes(user)
    }
    if not leases:
        if any(ad.get("gpuskept") and ad.get("myaddress") not in addresses for ad in free):
            notes.append(f"a lease may keep the job waiting: only {STARTDS_PER_POLL} machines were asked")
        return None
    words = [
        f"lease {n} on {machine} is {who}'s until {show_time(end)}" for end, n, machine, who in sorted(leases)
    ]
    more = f"; and there are {len(words) - _MOST_NAMED} more" if len(words) > _MOST_NAMED else ""
    text = (
        f"Job {job.key.job_id} would fit on GPUs that are free, but they are kept for others: "
        f"{'; '.join(words[:_MOST_NAMED])}{more}. It can start when another GPU is free, or a lease ends."
    )
    return Advice("leased", text)


def _refusals(schedd: Ad, global_id: str, address: str) -> Iterator[Ad]:
    """The slots that only a lease keeps from matching. It needs a deadline: a job's ad is its owner's."""
    jobs = whole_ads(schedd, f"GlobalJobId == {quoted(global_id)}")
    for slot in htcondor2.Collector(address).query(htcondor2.AdType.Startd, _HAS_FREE_GPUS) if jobs else ():
        if not jobs[0].symmetricMatch(slot):
            slot["GPUsLeaseRefuses"] = False
            if jobs[0].symmetricMatch(slot):
                yield from_classad(slot, ["Machine", "MyCurrentTime", "GPUsLeases"], trusted=True)
