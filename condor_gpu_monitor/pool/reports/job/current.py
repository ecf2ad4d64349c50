"""What a running job does with its GPUs now, from its slot's ad or else from its own."""

from __future__ import annotations

from condor_gpu_monitor.common.attributes.reading import read, text, within
from condor_gpu_monitor.common.attributes.timeline_reading import BadTimeline, timeline_of
from condor_gpu_monitor.common.reasons import Reason, ReportReason
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import HARMLESS_REASONS, LiveSlot
from condor_gpu_monitor.pool.history.job_ad import JobAd
from condor_gpu_monitor.pool.history.run import part_of_device
from condor_gpu_monitor.pool.reports.job.job import MOST_MEMORY, Job
from condor_gpu_monitor.pool.reports.job.report import per_gpu, reason_of
from condor_gpu_monitor.pool.reports.job.selection import JobKey
from condor_gpu_monitor.pool.reports.job.startds import SlotReading

FIELDS = """
    JobId GlobalJobId Name Status Machine Seconds GPUs UtilizationNow RecentUtilization Utilization
    MemoryNow Memory MemoryTotal IdleSeconds Marked HoldTime Reason Errors Source Age ClusterId ProcId
""".split()  # noqa: SIM905
_YET_TO_COME = Reason.NOT_MEASURED, ReportReason.NO_FIGURE, ReportReason.LEFT_OVER


def current_row(key: JobKey, queued: Ad, seen: SlotReading | None, now: float, notes: list[str]) -> Row:
    """A running job's `FIELDS` and its `Timeline`. Use is per GPU, and what is not known is None."""
    fields = read(queued, JobAd)
    if seen and seen.slot.detail.is_left_over(fields.start, fields.shadow_starts > 1):
        seen = None
    job = Job(key, [queued], seen and seen.slot)
    row: Row = {
        **dict.fromkeys([*FIELDS, "Timeline"]),
        **key.ids(),
        "Name": text(queued.get("dagnodename")) or text(queued.get("jobbatchname")),
        "Status": job.status,
        "Source": seen.source if seen and job.has_slot_figures else "queue",
    }
    if not job.runs:
        return {**row, "Reason": "starting"}
    run, figures, detail = job.run, job.figures, job.detail
    row.update(Machine=run.machine, Seconds=round(run.seconds), GPUs=run.gpus, Reason=reason_of(run))
    if run.reason in _YET_TO_COME and not detail.start:
        return {**row, "Reason": "no-figures-yet"}
    recent = job.run_ad.get("recentgpususage")
    row.update(Utilization=per_gpu(run, run.average), RecentUtilization=per_gpu(run, recent))
    row.update(Memory=figures.memory, MemoryTotal=job.peak(run).size or None, Errors=figures.errors)
    if detail.idle_since and run.average is not None and run.reason in HARMLESS_REASONS:
        row["IdleSeconds"] = round(run.idle_at_end)
    try:
        row["Timeline"] = timeline_of(job.run_ad) if detail.start else None
    except BadTimeline as error:
        notes.append(f"job {key.job_id}: its timeline {error}, and is set aside")
    # A startd's answer shows how far its clock is from ours.
    skew = seen.slot.now - seen.at if seen else 0
    row["Age"] = detail.updated and max(round(now + skew - detail.updated), 0)
    if seen and job.has_slot_figures:
        row.update(_latest_reading(seen.slot))
    if seen and seen.slot.detail.idle_since == detail.idle_since:
        row["Marked"] = seen.slot.ad.get("gpusidlemarked") is True and bool(run.requested)
        row["HoldTime"] = within(seen.slot.ad.get("gpusidleholdtime"), 1e10) if row["Marked"] else None
    return row


def _latest_reading(slot: LiveSlot) -> Row:
    """The devices' latest use and memory, where those are surely the job's own."""
    problem = next(filter(None, map(slot.device_problem, slot.gpus)), None)
    if problem and problem != ReportReason.NO_MONITOR:
        return {"Reason": str(problem)}
    is_shared = any(part_of_device(live.gpu) < 1 for live in slot.gpus)
    is_shared |= slot.figures.reason in (Reason.SHARED, Reason.MPS, Reason.WRONG_GPU)
    if is_shared or not (slot.gpus and slot.readings_follow_start):
        return {}
    uses = [use for it in slot.gpus if (use := within(it.status.get("Utilization"), 1)) is not None]
    sizes = [mib for it in slot.gpus if (mib := within(it.status.get("Memory"), MOST_MEMORY)) is not None]
    is_sure = len(uses) == len(slot.gpus) and slot.figures.reason != Reason.IDLE_POWER
    return {
        "UtilizationNow": round(sum(uses) / len(uses), 6) if is_sure else None,
        "MemoryNow": max(sizes) if len(sizes) == len(slot.gpus) else None,
    }
