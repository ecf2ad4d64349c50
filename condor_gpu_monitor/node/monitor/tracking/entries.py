"""Jobs and runs as the snapshot and the store have them."""

from __future__ import annotations

from condor_gpu_monitor.common.attributes.job import job_attributes
from condor_gpu_monitor.common.model import SlotJob
from condor_gpu_monitor.node.accounting.usage import usage_of
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.snapshot import JobEntry, RunEntry


def job_entry(job: SlotJob) -> JobEntry:
    return {"job_id": job.job_id, "global_job_id": job.global_job_id, "owner": job.owner, "slot": job.slot}


def run_entry(starter: Starter, now: float, wall_offset: float) -> RunEntry:
    assert starter.run and starter.slot and starter.slot.job
    job, end = starter.slot.job, starter.run.timeline.end
    fresh = starter.latest and end is None and now - starter.latest[0] < 0.1
    usage = starter.latest[1] if starter.latest and fresh else usage_of(starter.run, now)
    return {
        "job_id": job.job_id,
        "global_job_id": job.global_job_id,
        "owner": job.owner,
        "slot": job.slot,
        "start": round(starter.run.identity.start + wall_offset, 2),
        "end": None if end is None else round(end + wall_offset, 2),
        "device_ids": [holding.device.id for holding in starter.run.holdings if holding.device],
        "attributes": job_attributes(usage, job.backfill, now, wall_offset),
    }
