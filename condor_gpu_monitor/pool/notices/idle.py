"""Notices to the owners of jobs that the idle policy has marked."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu, number, text, within
from condor_gpu_monitor.common.idle_policy import IDLE, INTERACTIVE, MOSTLY_IDLE, PARTLY_IDLE
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.billing.charges import cost_of
from condor_gpu_monitor.pool.billing.rates import Rates, cents
from condor_gpu_monitor.pool.notices.addresses import address_of
from condor_gpu_monitor.pool.notices.database import NoticeDatabase, Topic
from condor_gpu_monitor.pool.notices.message import Notice

JOB_ATTRIBUTES = """
    GlobalJobId ClusterId ProcId Owner NotifyUser UidDomain QDate JobBatchName JobBatchId DAGManJobId Cmd
    RemoteHost JobCurrentStartDate NumShadowStarts RequestGpus RequestGpus_EXPR
""".split()  # noqa: SIM905
# GPUs that went idle within this many seconds of the first are counted with it.
_TOGETHER = 60


class MarkedJob(NamedTuple):
    """A job that the idle policy has marked. Times are Unix times by the execute node's clock."""

    ad: Ad  # from the queue
    machine: str
    gpus: list[Gpu]  # the idle ones
    since: float
    seen: float  # when it was last measured idle
    hold: float | None  # None if the policy will not hold it
    rule: str  # by which it will be held first, or else is marked
    gpus_held: int  # idle or not

    @property
    def owner(self) -> str:
        return text(self.ad.get("owner")) or ""

    @property
    def asked_for_gpus(self) -> bool:
        return _asks_for_gpus(self.ad)

    @property
    def topic(self) -> Topic:
        return "job", self.ad["globaljobid"]

    @property
    def sweep(self) -> Topic:
        ad = self.ad
        whose = "sweep", ad["globaljobid"].partition("#")[0], self.owner
        if dag := number(ad.get("dagmanjobid")):
            # The nodes of sub-DAGs have the top DAG's JobBatchId.
            return *whose, "dag", text(ad.get("jobbatchid")) or f"{dag:.0f}.0"
        batch = text(ad.get("jobbatchname"))
        return (*whose, "batch", batch) if batch else (*whose, "cluster", ad["clusterid"])

    @property
    def joined_sweep(self) -> float:
        """The Unix time at which a batch's job was queued, or 0. The next attempt reuses the batch's name."""
        return (self.sweep[-2] == "batch" and number(self.ad.get("qdate"))) or 0


def marked_jobs(running: Iterable[Ad], slots: Iterable[LiveSlot]) -> list[MarkedJob]:
    """Those of the `running` jobs whose slots are marked, the first to be held first."""
    queued = {ad["globaljobid"]: ad for ad in running if text(ad.get("globaljobid"))}
    found: dict[str, MarkedJob] = {}
    for slot in slots:
        name, detail = slot.global_job_id or "", slot.detail
        ad = queued.get(name)
        if not ad or slot.ad.get("gpusidlemarked") is not True:
            continue
        # The collector may still have the slot of the job's run before this one.
        if detail.is_left_over(number(ad.get("jobcurrentstartdate")) or 0, ad.get("numshadowstarts", 1) != 1):
            continue
        if job := _marked_job(ad, slot):
            found[name] = _with_node(found[name], job) if name in found else job
    return sorted(found.values(), key=lambda job: (not job.hold, job.hold or job.since))


def _asks_for_gpus(ad: Ad) -> bool:
    return bool(ad.get("requestgpus") or ad.get("requestgpus_expr"))


def _marked_job(ad: Ad, slot: LiveSlot) -> MarkedJob | None:
    """The job in a marked slot. None if it is marked only for leaving GPUs idle that it did not ask for."""
    detail, gpus = slot.detail, [live.gpu for live in slot.gpus]
    mark = text(slot.ad.get("gpusidlerule")) or IDLE.name
    plain = INTERACTIVE.name if mark == INTERACTIVE.name else IDLE.name
    starts = {plain: detail.idle_since, MOSTLY_IDLE.name: detail.mostly_idle_since}
    if (number(ad.get("requestgpus")) or len(gpus)) >= len(gpus):
        starts[PARTLY_IDLE.name] = detail.partly_idle_since
    names = ["gpusidleholdtimeidle" if "gpusidlerule" in slot.ad else "gpusidleholdtime"]
    times = (
        within(slot.ad.get(name), 1e10)
        for name in (*names, "gpusidleholdtimemostly", "gpusidleholdtimepartly")
    )
    holds = {rule: time for rule, time in zip(starts, times) if time and _asks_for_gpus(ad)}
    rule = min(holds, key=holds.__getitem__, default=mark)
    if not (since := starts.get(rule)):
        return None
    idle = gpus
    if rule == PARTLY_IDLE.name:
        ids = {gpu.id for gpu in detail.devices if (gpu.mostly_idle_since or math.inf) < since + _TOGETHER}
        idle = [gpu for gpu in gpus if gpu.id in ids]
    return MarkedJob(
        ad, slot.machine, idle, since, detail.updated or slot.now, holds.get(rule), rule, len(gpus)
    )


def _with_node(job: MarkedJob, node: MarkedJob) -> MarkedJob:
    """Merge another node into a parallel job, which has a slot for each."""
    return job._replace(
        gpus=[*job.gpus, *node.gpus],
        gpus_held=job.gpus_held + node.gpus_held,
        since=max(job.since, node.since),
        hold=min(filter(None, (job.hold, node.hold)), default=None),
    )


def idle_news(
    jobs: Sequence[MarkedJob], rates: Rates | None, quiet: float, database: NoticeDatabase
) -> Iterator[Notice]:
    """One notice for each owner and address, unless they had one in the last `quiet` seconds."""
    for (owner, to), theirs in _by_recipient([job for job in jobs if _is_news(job, database)]).items():
        recipient, held = ("recipient", owner, to), any(job.hold for job in theirs)
        if database.is_recent((*recipient, held), quiet):
            continue
        _note(database, recipient, held, database.now)
        for job in theirs:
            _note(database, job.topic, bool(job.hold), job.seen)
        for sweep, will_be_held in {(job.sweep, bool(job.hold)) for job in theirs}:
            _note(database, sweep, will_be_held, database.now)
        yield Notice("idle.txt", owner, to, {**_facts(theirs, rates), "quiet": quiet})


def _is_news(job: MarkedJob, database: NoticeDatabase) -> bool:
    held = bool(job.hold)
    sweep_was_told = database.covers((*job.sweep, held), job.joined_sweep)
    told = database.noted((*job.topic, held))
    # An idle period that began after we last saw the job idle is a new one. Its start can move a little.
    return not sweep_was_told if told is None else job.since > told


def _note(database: NoticeDatabase, topic: Topic, held: bool, time: float) -> None:
    """Record a notice. One about a hold covers the mark too, but one about a mark is no warning of a hold."""
    for kind in {False, held}:
        database.note((*topic, kind), time)


def _by_recipient(jobs: Sequence[MarkedJob]) -> dict[tuple[str, str | None], list[MarkedJob]]:
    """Group jobs by owner and address.

    A sweep whose jobs name several addresses goes to its owner, so that it stays one message.
    """
    named = defaultdict(set)
    for job in jobs:
        named[job.sweep].add(address_of(job.ad.get("notifyuser"), job.ad.get("uiddomain")))
    found = defaultdict(list)
    for job in jobs:
        addresses = named[job.sweep]
        to = next(iter(addresses)) if len(addresses) == 1 else None
        found[job.owner, to or address_of(job.owner, job.ad.get("uiddomain"))].append(job)
    return found


def _facts(jobs: Sequence[MarkedJob], rates: Rates | None) -> dict[str, Any]:
    def cost(gpus: Iterable[tuple[Gpu, float]]) -> Decimal | None:
        amount = cost_of(rates, gpus, "idle")
        return None if amount is None else cents(amount)

    idle = [(gpu, max(job.seen - job.since, 0)) for job in jobs for gpu in job.gpus]
    return {
        "jobs": list(map(_job_facts, jobs)),
        "clusters": sorted({job.ad["clusterid"] for job in jobs}),
        "gpus": len(idle),
        "gpu_hours": sum(seconds for _, seconds in idle) / 3600,
        "cost": cost(idle),
        "cost_per_hour": cost((gpu, 3600) for gpu, _ in idle),
        "currency": rates and rates.currency,
        "first_hold": jobs[0].hold,
    }


def _job_facts(job: MarkedJob) -> dict[str, Any]:
    return {
        "id": f"{job.ad['clusterid']}.{job.ad['procid']}",
        "batch": text(job.ad.get("jobbatchname")),
        "program": (text(job.ad.get("cmd")) or "").rpartition("/")[2],
        "machine": job.machine,
        "gpus": len(job.gpus),
        "gpus_held": job.gpus_held,
        "rule": job.rule,
        "asked_for_gpus": job.asked_for_gpus,
        "seconds": max(job.seen - job.since, 0),
        "hold": job.hold,
    }
