"""One job, from all of its ads: its latest state, its runs and their hours."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Detail, number, read, within
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.common.tables.columns import Row, to_hours
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.allocation.runs import run_rows
from condor_gpu_monitor.pool.allocation.shares import held_parts
from condor_gpu_monitor.pool.history.figures import LEFT_OVER, NO_RECORD
from condor_gpu_monitor.pool.history.job_ad import EPOCH, JobAd
from condor_gpu_monitor.pool.history.records import Record, SkipReason, read_record
from condor_gpu_monitor.pool.history.run import JobRun, Outcome
from condor_gpu_monitor.pool.history.runs import runs_of_job
from condor_gpu_monitor.pool.reports.idle.assessment import STARTING, Assessment, assess
from condor_gpu_monitor.pool.reports.job.request import Peak
from condor_gpu_monitor.pool.reports.job.selection import JobKey
from condor_gpu_monitor.pool.reports.usage.report import usage_figures

# What the report reads beside the attributes that runs are made from.
EXTRA_ATTRIBUTES = """
    Cmd JobBatchName HoldReason RequestCpus CpusUsage RemoteUserCpu RemoteSysCpu SuccessCheckpointExitCode
    GPUsMinMemory GPUsMinCapability GPUsMaxCapability
    GPUsOccupancyAverageUsage GPUsTensorAverageUsage GPUsBandwidthAverageUsage GPUsTimelineUsage
""".split()  # noqa: SIM905
MOST_MEMORY, MOST_CPUS = 1e7, 4096  # MiB of one GPU, and CPUs of one job
_STATUSES = dict(
    enumerate(("idle", "running", "removed", "completed", "held", "transferring output", "suspended"), 1)
)
_FIGURE = re.compile("(recent)?gpus.*usage")
_NO_FIGURES = read({}, JobAd)


class Job:
    """A job's ads, in any order. A running job's figures lag in the schedd, so its `slot`'s replace them."""

    def __init__(self, key: JobKey, ads: Iterable[Ad], slot: LiveSlot | None) -> None:
        self.key, self.slot = key, slot
        checked = sorted(((read(ad, JobAd), ad) for ad in ads), key=_recency)
        self.fields, self.ad = checked[-1]  # of its latest ad
        self.has_slot_figures = bool(slot and _is_fresher(slot, self.fields))
        if slot and self.has_slot_figures:
            self.ad = {name: value for name, value in self.ad.items() if not _FIGURE.fullmatch(name)}
            self.ad.update((name, value) for name, value in slot.ad.items() if _FIGURE.fullmatch(name))
            self.fields = read(self.ad, JobAd)
            checked[-1] = self.fields, self.ad
        found = [(read_record(fields), fields, ad) for fields, ad in checked]
        self.records = [(record, fields, ad) for record, fields, ad in found if isinstance(record, Record)]
        self.runs = list(map(_by_device, runs_of_job([record for record, _, _ in self.records])))
        self.skipped = found[-1][0] if isinstance(found[-1][0], SkipReason) and not self.runs else None
        self.status = None if self.fields.epoch_written else _STATUSES.get(int(self.fields.status or 0))
        asked = self.fields.requested or int(bool(self.fields.request_expression))
        self.gpus = self.runs[-1].requested if self.runs else asked  # that it asks for
        self.is_waiting = self.status == "idle" and self.gpus > 0
        self.cpus = math.ceil(within(self.ad.get("requestcpus"), MOST_CPUS) or 1)
        self.least_memory = math.ceil(within(self.ad.get("gpusminmemory"), MOST_MEMORY) or 0)
        self.figures, self.run_ad = self._ad_of(self.run) if self.runs else (_NO_FIGURES, {})
        self.detail = self.figures.detail if isinstance(self.figures.detail, Detail) else Detail()

    @property
    def run(self) -> JobRun:
        """The latest run. `figures`, `run_ad` and `detail` are this run's, and are empty if it has none."""
        return self.runs[-1]

    def _ad_of(self, run: JobRun) -> tuple[JobAd, Ad]:
        """The latest ad with the run's own figures, checked and as it is."""
        if run.reason not in (NO_RECORD, LEFT_OVER) and run.stands_for:
            for record, fields, ad in reversed(self.records):
                if record.run.number == run.number or record.run.start == run.start > 0:
                    return fields, ad
        return _NO_FIGURES, {}

    def memory(self, run: JobRun) -> float | None:
        """The run's peak GPU memory in MiB, as its ad gives it."""
        return self._ad_of(run)[0].memory

    def peak(self, run: JobRun) -> Peak:
        """The run's peak GPU memory, if that fits on its GPU."""
        size = within(max(run.devices, key=lambda gpu: gpu.memory or 0).memory_total, MOST_MEMORY) or 0
        return Peak(within(self.memory(run), size or MOST_MEMORY) or 0, size)

    @cached_property
    def assessment(self) -> Assessment:
        """Where the latest run's GPU time went."""
        found = assess(list(run_rows([self.run])))
        if found.periods and self.run.timeline and not self.run.steps():  # It contradicts the other figures.
            return assess(list(run_rows([self.run._replace(timeline=None)])))
        return found

    @property
    def why_unjudged(self) -> str | None:
        """The reason why no advice can rest on the `assessment`, if there is one."""
        run = self.run
        seen = run.seconds if run.average is None else run.measured
        if run.outcome is Outcome.RUNNING and seen < STARTING:
            return "starting"
        return None if self.assessment.is_sure else run.reason or str(Reason.NOT_MEASURED)

    @cached_property
    def busy_cpus(self) -> float | None:
        """The CPUs that its latest run kept busy: its CPU time over its length, or else the last sample."""
        run, ad = self.run, self.run_ad
        spent = sum(within(ad.get(name), 1e12) or 0 for name in ("remoteusercpu", "remotesyscpu"))
        is_whole = spent and run.outcome is not Outcome.RUNNING and not run.after_update
        average = within(spent / (self.detail.seconds or run.seconds), MOST_CPUS) if is_whole else None
        return within(ad.get("cpususage"), MOST_CPUS) if average is None else round(average, 3)

    def exit(self) -> Row:
        """`ExitCode` and `ExitSignal`, which only a job that has ended by itself has."""
        fields, ended = self.fields, self.status == "completed"
        value = number(fields.exit_signal if fields.by_signal else fields.exit_code) if ended else None
        name = "ExitSignal" if fields.by_signal else "ExitCode"
        return {"ExitCode": None, "ExitSignal": None, name: None if value is None else int(value)}

    @property
    def has_failed(self) -> bool:
        is_wrong_code = self.exit()["ExitCode"] not in (None, self.fields.success_code)
        return self.status == "completed" and bool(self.fields.by_signal or is_wrong_code)


def _recency(checked: tuple[JobAd, Ad]) -> tuple[bool, int, float]:
    source, written = checked[0].source_and_time()
    return source != EPOCH, source, written  # An epoch ad says "running" even of a finished job.


def _is_fresher(slot: LiveSlot, queued: JobAd) -> bool:
    """Whether the slot's ad has figures, and is not an older copy from the collector."""
    updated = queued.detail.updated if isinstance(queued.detail, Detail) else None
    return bool(slot.started or slot.figures.reason) and (updated or 0) <= (slot.detail.updated or slot.now)


def _by_device(run: JobRun) -> JobRun:
    """The run, with several shares of one GPU counted as that GPU, as the allocation table counts them."""
    if len(run.devices) >= run.gpus or (gpus := sum(count for _, count, _ in held_parts(run))) == run.gpus:
        return run
    return run._replace(gpus=gpus, average=run.average and min(run.average, gpus))


class GpuSeconds(NamedTuple):
    held: float
    used: float
    idle: float
    runs: int  # their number
    lost: float  # of ended runs, which HTCondor did not commit since no exit or checkpoint kept them

    def hours(self) -> Row:
        """The GPU-hours, under the names of `report usage`."""
        hours = {name: it for name, it in usage_figures([self[:4]]).items() if name.startswith("GPUHours")}
        return {**hours, "GPUHoursLost": to_hours(self.lost)}


def gpu_seconds(runs: Iterable[JobRun]) -> GpuSeconds:
    held = used = measured = lost = 0.0
    count = 0
    for run in runs:
        held += run.gpus * run.seconds
        count += run.stands_for
        if run.average is not None:
            used += run.average * run.measured
            measured += run.gpus * run.measured
        if run.outcome is not Outcome.RUNNING:
            lost += run.gpus * (run.seconds - run.committed)
    return GpuSeconds(held, used, measured - used, count, lost)
