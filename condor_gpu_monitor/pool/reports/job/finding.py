"""The ads of one job."""

from __future__ import annotations

import re
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Detail, read
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.history.job_ad import EPOCH, JobAd
from condor_gpu_monitor.pool.history.records import Record, read_record

EXTRA_ATTRIBUTES = """
    Cmd JobBatchName ExitCode HoldReason RequestCpus CpusUsage RemoteUserCpu RemoteSysCpu GPUsMinMemory
    GPUsOccupancyAverageUsage GPUsTensorAverageUsage GPUsBandwidthAverageUsage GPUsTimelineUsage
""".split()  # noqa: SIM905
_FIGURE = re.compile("(recent)?gpus.*usage")


class FoundJob(NamedTuple):
    ads: list[Ad]

    @property
    def latest(self) -> Ad:
        return latest_of(self.ads)

    @property
    def running_on(self) -> str | None:
        record = record_of(self.latest)
        return record.run.machine if record and record.ongoing else None

    def as_seen_by(self, slot: LiveSlot | None) -> FoundJob:
        """A running job's figures lag in the schedd, so its slot's take their place."""
        if not (slot and (slot.started or slot.figures.reason)):
            return self
        latest = self.latest
        queued = read(latest, JobAd).detail
        if isinstance(queued, Detail) and (queued.updated or 0) > (slot.detail.updated or slot.now):
            return self  # The slot's ad is the collector's older copy.
        figures = {name: value for name, value in slot.ad.items() if _FIGURE.fullmatch(name)}
        kept = {name: value for name, value in latest.items() if not _FIGURE.fullmatch(name)}
        return FoundJob([*(ad for ad in self.ads if ad is not latest), {**kept, **figures}])


def record_of(ad: Ad) -> Record | None:
    record = read_record(read(ad, JobAd), ad)
    return record if isinstance(record, Record) else None


def latest_of(ads: list[Ad]) -> Ad:
    def rank(ad: Ad) -> tuple[bool, int, float]:
        source, written = read(ad, JobAd).source_and_time()
        return source != EPOCH, source, written  # An epoch ad says "running" even of a finished job.

    return ads[0] if len(ads) == 1 else max(ads, key=rank)
