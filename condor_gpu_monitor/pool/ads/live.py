"""What slot ads say of each GPU now: who holds it, and whether it is busy, idle or can't be measured."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from condor_gpu_monitor.common.attributes.reading import (
    Detail,
    Figures,
    Gpu,
    gpu_ids,
    named_gpu,
    nested_ads,
    number,
    read,
    text,
    within,
)
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.model import FAILING, HUNG, IDLE_BELOW, LOST, NO_DRIVER, OK
from condor_gpu_monitor.common.reasons import Reason, ReportReason
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.groups import group_of

# The monitor refreshes a slot's ad every 30 s at most, and at once when an idle job wakes.
STALE_AFTER = 120
# A slot's ad has the readings of the monitor's last round, which is at most this many seconds old.
_OLDEST_READING = 10
NOT_STARTED = "not-started"
# With these, the figures are right for the time that they cover, which may not be all of the run.
_OF_A_PART = Reason.PARTIAL, Reason.STOPS_EARLY, Reason.SHUTDOWN
# With these, the figures of the moment can be believed.
HARMLESS_REASONS = None, Reason.NO_MEMORY_FIGURE, Reason.ONE_NODE, Reason.PARTIAL, Reason.STOPS_EARLY
# A display server holds a few MiB of each GPU, and any context that computes holds more than this.
BLOCKING_MEMORY = 100  # MiB
SICK_HEALTH = LOST, HUNG, FAILING, NO_DRIVER


def is_sure(reason: str | None, measured_part: float) -> bool:
    """Whether a run's averages say enough about all of it to judge it by."""
    return measured_part >= 0.5 if reason in _OF_A_PART else reason in HARMLESS_REASONS


def blocking_contexts(status: Ad) -> list[Ad]:
    """The stale contexts in a GPU's ad in `GPUsStatus`, unless together they hold too little to matter."""
    contexts = list(nested_ads(status.get("StaleContexts")))
    sizes = [number(context.get("Memory")) for context in contexts]
    return contexts if None in sizes or sum(filter(None, sizes)) >= BLOCKING_MEMORY else []


class LiveGpu(NamedTuple):
    gpu: Gpu  # its averages are the run's
    status: dict[str, Any]  # its ad in GPUsStatus


class Activity(NamedTuple):
    """Of one GPU under a job. With no `unmeasured` reason, it is idle or busy."""

    unmeasured: str | None = None
    idle: bool = False
    since: float | None = None  # None if it isn't known
    by_sm: bool = False

    @property
    def busy(self) -> bool:
        return not self.unmeasured and not self.idle


class LiveSlot:
    def __init__(self, ad: Ad) -> None:
        self.ad = ad
        self.machine = text(ad.get("machine")) or "?"
        self.now = number(ad.get("mycurrenttime")) or time.time()
        # A partitionable slot lists its children's GPUs and jobs too.
        self.claimed = ad.get("partitionableslot") is not True and ad.get("state") in (
            "Claimed",
            "Preempting",
        )
        self.global_job_id = (
            text(ad.get("globaljobid")) if self.claimed and ad.get("activity") != "Idle" else None
        )
        self.job_id = text(ad.get("jobid")) if self.global_job_id else None
        self.owner = (text(ad.get("remoteuser")) or "").partition("@")[0] or None
        self.group = group_of(text(ad.get("accountinggroup")), self.owner)
        self.figures = figures = read(ad if self.global_job_id else {}, Figures)
        self.detail = figures.detail if isinstance(figures.detail, Detail) else Detail()
        self.started = self.detail.start
        statuses = {
            status.get("Id"): status for status in nested_ads(ad.get("gpusstatus")) if text(status.get("Id"))
        }
        of_run = {device.id: device for device in self.detail.devices}
        self.gpus = []
        for name in gpu_ids(ad.get("assignedgpus")):
            status = statuses.get(name, {})
            gpu = of_run.get(name) or read(status, Gpu)
            if not gpu.model:
                gpu = named_gpu(text(ad.get("gpus_devicename")))._replace(id=name, average=gpu.average)
            self.gpus.append(LiveGpu(gpu, status))

    @property
    def monitor_problem(self) -> str | None:
        dates = [date for date in (number(self.ad.get("gpusmonitorupdated")), self.detail.updated) if date]
        if not dates:
            return None if self.figures.reason else ReportReason.NO_MONITOR
        return ReportReason.STALE if self.now - min(dates) > STALE_AFTER else None

    @property
    def readings_follow_start(self) -> bool:
        """Whether the readings in `GPUsStatus` were surely taken under this job, and not the one before."""
        published = number(self.ad.get("gpusmonitorupdated")) or self.detail.updated or 0
        return published - (self.started or published) >= _OLDEST_READING

    def closed_by(self, gpu: Gpu) -> str | None:
        """Why no job at all can have one of its GPUs, in words."""
        if gpu.id in gpu_ids(self.ad.get("offlinegpus")):
            return "it is offline"
        if self.ad.get("state") == "Drained":
            return "the machine is draining"
        if self.ad.get("start") is False:
            return "START is false"
        return "the machine's owner is using it" if self.ad.get("state") == "Owner" else None

    @property
    def policy_note(self) -> str | None:
        if self.ad.get("gpusidlemarked") is not True:
            return None
        hold = within(self.ad.get("gpusidleholdtime"), 1e10)
        return "the idle policy has marked it" + (f", and will hold it at {show_time(hold)}" if hold else "")

    def device_problem(self, live: LiveGpu) -> str | None:
        health = text(live.status.get("Health")) or OK
        return self.monitor_problem or (None if health == OK else health)

    def activity(self, live: LiveGpu, below: float = IDLE_BELOW) -> Activity:
        reason = self.figures.reason
        problem = self.device_problem(live)
        if problem or self.started is None:
            return Activity(problem or NOT_STARTED)
        if self.ad.get("activity") == "Suspended":
            return Activity(ReportReason.SUSPENDED)
        if reason not in HARMLESS_REASONS:
            return Activity(reason)
        sm, busy = within(live.status.get("SMActivity"), 1), within(live.status.get("Utilization"), 1)
        # The monitor's dates are for its own threshold. Under a higher one they are the latest possible.
        dates = self.detail.idle_since, number(live.status.get("SMIdleSince"))
        since = min((max(date, self.started) for date in dates if date), default=None)
        if since is not None and below >= IDLE_BELOW:
            return Activity(None, True, since, sm is not None)
        if not self.readings_follow_start:
            return Activity()
        recent = busy if sm is None else sm
        if recent is None:
            return Activity(ReportReason.NO_READING)
        busiest = max(number(other.status.get("Utilization")) or 0 for other in self.gpus)
        if sm is None and busiest < below == IDLE_BELOW:
            return Activity()  # IdleSince is exact, where Utilization trails a job that has just begun work.
        untouched = live.gpu.average is not None and live.gpu.average < 0.001
        return Activity(None, recent < below, self.started if untouched else None, sm is not None)
