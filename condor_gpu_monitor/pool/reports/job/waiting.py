"""Whether a lease is what keeps an idle job from free GPUs, by the startds' own expressions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import htcondor2

from condor_gpu_monitor.common.attributes.reading import nested_ads, text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.leases.holder import holder
from condor_gpu_monitor.pool.ads.classads import Ad, from_classad
from condor_gpu_monitor.pool.ads.groups import group_of
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.ads.queries import STARTD_TIMEOUT, Pool, quoted
from condor_gpu_monitor.pool.history.run import schedd_of
from condor_gpu_monitor.pool.history.schedds import whole_ads
from condor_gpu_monitor.pool.reports.job.advice import Advice
from condor_gpu_monitor.pool.reports.job.startds import STARTDS_AT_A_LOOK

_HAS_FREE_GPUS = 'GPUsLeasesEnforced && State == "Unclaimed" && GPUs > 0'
_MOST_LEASES = 3


def lease_advice(pool: Pool, job: Ad, notes: list[str]) -> list[Advice]:
    """For a job that is idle."""
    global_id = text(job.get("globaljobid"))
    if not global_id:
        return []
    try:
        free = pool.collector_slots(_HAS_FREE_GPUS, ["MyAddress", "GPUsKept"])
        schedds = [ad for ad in pool.schedds()[0] if ad.get("name") == schedd_of(global_id)] if free else []
    except UserError as error:
        notes.append(f"whether a lease keeps the job waiting is not known: {error}")
        return []
    # The collector may not have heard of a new lease yet, so the other startds are asked too.
    free.sort(key=lambda ad: not ad.get("gpuskept"))
    addresses = list(dict.fromkeys(ad.get("myaddress") for ad in free))[:STARTDS_AT_A_LOOK]
    questions = {
        it: partial(_refusals, schedd, global_id, it) for schedd in schedds for it in addresses if it
    }
    answers = ask_each(questions, min(pool.timeout, STARTD_TIMEOUT), STARTDS_AT_A_LOOK)
    owner = text(job.get("owner"))
    user = holder(owner, text(job.get("acctgroup")) or group_of(text(job.get("accountinggroup")), owner))
    leases = {
        (lease["End"], lease["Lease"], slot["machine"], lease["Owner"])
        for _, slot in answers
        if not isinstance(slot, Failure)
        for lease in nested_ads(slot.get("gpusleases"))
        if lease["Start"] <= slot["mycurrenttime"] < lease["End"]
        and not holder(lease["Owner"], lease.get("Group")).includes(user)
    }
    if not leases:
        if any(ad.get("gpuskept") and ad.get("myaddress") not in addresses for ad in free):
            notes.append(f"a lease may keep the job waiting: only {STARTDS_AT_A_LOOK} machines were asked")
        return []
    words = [
        f"lease {n} on {machine} is {who}'s until {show_time(end)}" for end, n, machine, who in sorted(leases)
    ]
    more = f"; and there are {len(words) - _MOST_LEASES} more" if len(words) > _MOST_LEASES else ""
    return [
        Advice(
            "leased",
            f"Job {job['clusterid']}.{job.get('procid', 0)} would fit on GPUs that are free, but they are "
            f"kept for others: {'; '.join(words[:_MOST_LEASES])}{more}. It can start when another GPU is "
            "free, or a lease ends.",
        )
    ]


def _refusals(schedd: Ad, global_id: str, address: str) -> Iterator[Ad]:
    """The slots that only a lease keeps from matching. It needs a deadline: a job's ad is its owner's."""
    jobs = whole_ads(schedd, f"GlobalJobId == {quoted(global_id)}")
    for slot in htcondor2.Collector(address).query(htcondor2.AdType.Startd, _HAS_FREE_GPUS) if jobs else ():
        if not jobs[0].symmetricMatch(slot):
            slot["GPUsLeaseRefuses"] = False
            if jobs[0].symmetricMatch(slot):
                yield from_classad(slot, ["Machine", "MyCurrentTime", "GPUsLeases"], trusted=True)
