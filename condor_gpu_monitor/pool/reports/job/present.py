"""What a running job does with its GPUs now, from its slot's ad or else from its own."""

from __future__ import annotations

from condor_gpu_monitor.common.attributes.reading import Detail, read, text, within
from condor_gpu_monitor.common.attributes.timeline_reading import BadTimeline, timeline_of
from condor_gpu_monitor.common.reasons import Reason, ReportReason
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import HARMLESS_REASONS, LiveSlot
from condor_gpu_monitor.pool.history.figures import LEFT_OVER
from condor_gpu_monitor.pool.history.job_ad import JobAd
from condor_gpu_monitor.pool.reports.job.finding import FoundJob, record_of
from condor_gpu_monitor.pool.reports.job.member import MOST_MEMORY
from condor_gpu_monitor.pool.reports.job.report import STATUSES
from condor_gpu_monitor.pool.reports.job.selection import Key
from condor_gpu_monitor.pool.reports.job.startds import Sighting
from condor_gpu_monitor.pool.reports.shares import part_of_device

FIELDS = """
    JobId GlobalJobId Name Status Machine Seconds GPUs UtilizationNow RecentUtilization Utilization
    MemoryNow Memory MemoryTotal IdleSeconds Marked HoldTime Reason Errors Source Age
""".split()  # noqa: SIM905
_YET_TO_COME = Reason.NOT_MEASURED, ReportReason.NO_FIGURE, ReportReason.LEFT_OVER


def present_row(key: Key, queued: Ad, seen: Sighting | None, now: float, notes: list[str]) -> Row:
    """It has `FIELDS`, where use is of each GPU and what isn't known is None, and the job's `Timeline`."""
    job = read(queued, JobAd)
    if seen and seen.slot.detail.is_left_over(job.start, job.shadow_starts > 1):
        seen = None
    ad = FoundJob([queued]).as_seen_by(seen and seen.slot).latest
    row: Row = {
        **dict.fromkeys([*FIELDS, "Timeline"]),
        "JobId": key.job_id,
        "GlobalJobId": key.global_id or None,
        "Name": text(ad.get("dagnodename")) or text(ad.get("jobbatchname")),
        "Status": STATUSES.get(int(job.status or 0)),
        "Source": seen.source if seen and ad is not queued else "queue",
    }
    record = record_of(ad)
    if not record:
        return {**row, "Reason": "starting"}
    run, figures = record.run, read(ad, JobAd)
    row.update(Machine=run.machine, Seconds=round(run.seconds), GPUs=run.gpus)
    detail = figures.detail if isinstance(figures.detail, Detail) and run.reason != LEFT_OVER else Detail()
    # Any running job's figures stop early.
    row["Reason"] = None if run.reason == Reason.STOPS_EARLY else run.reason
    if run.reason in _YET_TO_COME and not detail.start:
        return {**row, "Reason": "no-figures-yet"}
    if run.average is not None:
        recent = within(ad.get("recentgpususage"), run.gpus)
        row["Utilization"] = round(run.average / run.gpus, 6)
        row["RecentUtilization"] = None if recent is None else round(recent / run.gpus, 6)
    if detail.idle_since and run.average is not None and run.reason in HARMLESS_REASONS:
        row["IdleSeconds"] = round(run.idle_at_end)
    fullest = max(run.devices, key=lambda gpu: gpu.memory or 0)
    row.update(Memory=figures.memory, MemoryTotal=fullest.memory_total, Errors=figures.errors)
    try:
        row["Timeline"] = timeline_of(ad) if detail.start else None
    except BadTimeline as error:
        notes.append(f"job {key.job_id}: its timeline {error}, and is set aside")
    # A startd's answer shows how far its clock is from ours.
    skew = seen.slot.now - seen.at if seen else 0
    row["Age"] = detail.updated and max(round(now + skew - detail.updated), 0)
    if seen and ad is not queued:
        row.update(_of_the_moment(seen.slot))
    if seen and seen.slot.detail.idle_since == detail.idle_since:
        row["Marked"] = seen.slot.ad.get("gpusidlemarked") is True and bool(run.requested)
        row["HoldTime"] = within(seen.slot.ad.get("gpusidleholdtime"), 1e10) if row["Marked"] else None
    return row


def _of_the_moment(slot: LiveSlot) -> Row:
    problem = next(filter(None, map(slot.device_problem, slot.gpus)), None)
    if problem and problem != ReportReason.NO_MONITOR:
        return {"Reason": str(problem)}
    # These readings are each device's, so they are the job's only where it has all of the device.
    is_shared = any(part_of_device(live.gpu.share, live.gpu.profile) < 1 for live in slot.gpus)
    if is_shared or not slot.gpus or slot.figures.reason in (Reason.SHARED, Reason.MPS, Reason.WRONG_GPU):
        return {}
    uses = [use for live in slot.gpus if (use := within(live.status.get("Utilization"), 1)) is not None]
    sizes = [
        size for live in slot.gpus if (size := within(live.status.get("Memory"), MOST_MEMORY)) is not None
    ]
    is_sure = len(uses) == len(slot.gpus) and slot.figures.reason != Reason.IDLE_POWER
    return {
        "UtilizationNow": round(sum(uses) / len(uses), 6) if is_sure else None,
        "MemoryNow": max(sizes) if len(sizes) == len(slot.gpus) else None,
    }
