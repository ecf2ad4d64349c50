"""The report on one job: its facts, its latest run's figures, each GPU and each run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec import to_builtins

from condor_gpu_monitor.common.attributes.reading import Detail, number, text, within
from condor_gpu_monitor.common.attributes.timeline_reading import (
    ATTRIBUTE,
    BadTimeline,
    Timeline,
    timeline_of,
)
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.reasons import Reason, explain
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, mebibytes, percent
from condor_gpu_monitor.pool.allocation.shares import model_name
from condor_gpu_monitor.pool.history.figures import IMPOSSIBLE, LEFT_OVER
from condor_gpu_monitor.pool.history.run import JobRun, Outcome
from condor_gpu_monitor.pool.reports.job.advice import advise
from condor_gpu_monitor.pool.reports.job.endings import show_signal
from condor_gpu_monitor.pool.reports.job.job import Job, gpu_seconds
from condor_gpu_monitor.pool.reports.job.request import KnownGpus
from condor_gpu_monitor.pool.reports.usage.report import HOURS_COLUMNS

# By field of the report: its label, and the job attribute that holds it summed over the GPUs.
COUNTERS = {
    "SMActivity": ("SM activity", "gpussmaverageusage"),
    "Occupancy": ("Occupancy", "gpusoccupancyaverageusage"),
    "TensorActivity": ("Tensor cores", "gpustensoraverageusage"),
    "Bandwidth": ("Bandwidth", "gpusbandwidthaverageusage"),
}
_THROTTLING = {"Heat": "by heat", "PowerBrake": "by its hardware's brake", "PowerCap": "by its power limit"}
_UNKNOWN_WITHOUT_A_RUN = """
    Outcome Utilization SMActivity Occupancy TensorActivity Bandwidth Memory MemoryTotal EnergyKWh
    ProgramSeconds SecondsAfterUpdate SuspendedSeconds IdleSeconds Updated Monitor Reason Errors CpusBusy
""".split()  # noqa: SIM905
_WITHOUT_A_RUN: Row = {**dict.fromkeys(_UNKNOWN_WITHOUT_A_RUN), "GPUs": 0, "Extended": False, "Devices": []}


class Bar(NamedTuple):
    label: str
    part: float | None
    text: str


class JobReport(dict[str, Any]):
    """The fields of `report job --json`, with the latest run's timeline and any warnings beside them."""

    timeline: Timeline | None = None
    warnings: Sequence[str] = ()


def describe_job(job: Job, known_gpus: Callable[[], KnownGpus]) -> JobReport:
    ad, runs = job.ad, job.runs
    fields = {
        **job.key.ids(),
        "Owner": job.fields.owner,
        "Group": job.run.group if runs else job.fields.group,
        "Project": job.fields.project,
        "Name": text(ad.get("jobbatchname")),
        "Cmd": text(ad.get("cmd")),
        "Status": job.status,
        **job.exit(),
        "HoldReason": text(ad.get("holdreason")) if job.status == "held" else None,
        "RequestGpus": job.gpus,
        "RequestCpus": number(ad.get("requestcpus")),
        "CpusUsage": number(ad.get("cpususage")),
        "GPUsMinMemory": number(ad.get("gpusminmemory")),
        **gpu_seconds(runs).hours(),
        **(_figures(job) if runs else _WITHOUT_A_RUN),
        "Policy": job.slot.policy_note if job.slot and runs and job.gpus else None,
        "Runs": [_run_row(job, run) for run in runs],
        "SetAside": job.skipped,
        "RoutedTo": job.fields.routed_to,
        "Advice": [it.row() for it in advise(job, known_gpus)],
    }
    report = JobReport(fields)
    try:
        report.timeline = _timeline(job) if runs else None
    except BadTimeline as error:
        report.warnings = [f"the timeline of job {job.key.job_id} {error}, so it is set aside"]
    return report


def _timeline(job: Job) -> Timeline | None:
    if job.run.reason == LEFT_OVER and job.ad.get(ATTRIBUTE):
        raise BadTimeline("is an earlier run's")
    timeline = timeline_of(job.run_ad)
    if timeline and job.run.reason == IMPOSSIBLE:
        raise BadTimeline("belongs to impossible figures")
    return timeline


def reason_of(run: JobRun) -> str | None:
    """The run's reason, unless it says only that a running job's figures stop early."""
    return None if run.outcome is Outcome.RUNNING and run.reason == Reason.STOPS_EARLY else run.reason


def per_gpu(run: JobRun, summed: object) -> float | None:
    """An average that is summed over the run's GPUs, for each of them. None if it is not believable."""
    value = None if run.average is None else within(summed, run.gpus)
    return None if value is None else round(value / run.gpus, 6)


def _figures(job: Job) -> Row:
    run, figures, ad = job.run, job.figures, job.run_ad
    detail = figures.detail if isinstance(figures.detail, Detail) else None
    is_ours = detail or figures.reason or "gpuscoverageusage" in ad
    devices = [
        {
            "Id": gpu.id,
            "Model": model_name(gpu),
            "Profile": gpu.profile,
            "Share": gpu.share if (detail and detail.devices) or gpu.profile else None,
            "Utilization": gpu.average,
            "SMActivity": gpu.sm_average,
            "Memory": gpu.memory if detail else None,
            "MemoryTotal": gpu.memory_total,
            "Source": gpu.source if detail else None,
            "Reason": gpu.reason if detail else None,
            "Throttled": to_builtins(gpu.throttled) if detail else None,
        }
        for gpu in run.devices
        if gpu.id
    ]
    return {
        "Outcome": run.outcome,
        "GPUs": run.gpus,
        "Utilization": per_gpu(run, run.average),
        **{field: per_gpu(run, ad.get(attribute)) for field, (_, attribute) in COUNTERS.items()},
        "Memory": figures.memory,
        "MemoryTotal": max(devices, key=lambda device: device["Memory"] or 0, default={}).get("MemoryTotal"),
        "EnergyKWh": None if run.energy is None else round(run.energy / 3.6e6, 9),
        "ProgramSeconds": detail and detail.seconds,
        "SecondsAfterUpdate": detail and round(run.after_update, 2),
        "Extended": run.extended,
        "SuspendedSeconds": run.suspended,
        "IdleSeconds": run.idle_at_end if detail and run.average is not None else None,
        "Updated": detail and detail.updated,
        "Monitor": "ours" if is_ours else None if run.average is None else "stock",
        "Reason": reason_of(run),
        "Errors": figures.errors,
        "CpusBusy": job.busy_cpus,
        "Devices": devices,
    }


def _run_row(job: Job, run: JobRun) -> Row:
    return {
        "Run": run.number,
        "Count": run.stands_for,
        "Machine": run.machine,
        "Start": run.start or None,
        "Seconds": run.seconds,
        "GPUs": run.gpus,
        "Utilization": per_gpu(run, run.average),
        "Memory": job.memory(run),
        **gpu_seconds([run]).hours(),
        "Outcome": run.outcome,
        "Reason": reason_of(run),
    }


def hours_in_words(figures: Row) -> str:
    return ", ".join(f"{hours(figures[it.field])} {str(it.title).lower()}" for it in HOURS_COLUMNS[:4])


def facts(report: Row) -> list[tuple[str, str]]:
    """The labels and texts at the head of a job's report."""
    status, runs, energy = report["Status"], report["Runs"], report["EnergyKWh"]
    if status == "completed" and (report["Outcome"] is Outcome.FAILED or report["ExitSignal"]):
        status = "failed"
    if report["ExitSignal"]:
        status += f", {show_signal(report['ExitSignal'])}"
    elif report["ExitCode"] is not None:
        status += f", exit code {report['ExitCode']}"
    seconds = sum(run["Seconds"] for run in runs if run["Count"])
    program = show_duration(report["ProgramSeconds"] or 0)
    span = f"the first {program} of " if report["SecondsAfterUpdate"] else ""
    cpus = f", {report['RequestCpus']:g} CPU(s)" if report["RequestCpus"] else ""
    lines = {
        "Owner": report["Owner"],
        "Group": report["Group"],
        "Project": report["Project"],
        "Name": report["Name"],
        "Command": report["Cmd"],
        "Status": status,
        "Held for": report["HoldReason"],
        "Requested": f"{report['RequestGpus']:g} GPU(s){cpus}",
        "Ran": runs and f"{show_duration(seconds)} in {sum(run['Count'] for run in runs)} run(s)",
        "Suspended": report["SuspendedSeconds"] and show_duration(report["SuspendedSeconds"]),
        "GPU-hours": runs and hours_in_words(report),
        "Work lost": report["GPUHoursLost"] and f"{hours(report['GPUHoursLost'])} GPU-hours",
        "Energy": energy is not None and f"{energy:.3g} kWh in {span}the latest run",
        "Figures of": report["Updated"] and show_time(report["Updated"]),
        "Figures by": report["Monitor"] == "stock"
        and "HTCondor's own monitor, whose memory includes the driver's reserve",
        "Throttled": _throttling(report["Devices"]),
        "Caution": report["Reason"] and explain(report["Reason"]),
        "Policy": report["Policy"],
    }
    return [(label, value) for label, value in lines.items() if value]


def _throttling(devices: Sequence[Row]) -> str | None:
    """How the most throttled GPU was held back, in words."""
    throttled = [
        (gpu["Throttled"], gpu["Id"])
        for gpu in devices
        if any(map((gpu["Throttled"] or {}).get, _THROTTLING))
    ]
    if not throttled:
        return None
    parts, name = max(
        throttled, key=lambda it: ((it[0]["Heat"] or 0) + (it[0]["PowerBrake"] or 0), it[0]["PowerCap"] or 0)
    )
    causes = [f"{words} for {percent(parts[cause])}" for cause, words in _THROTTLING.items() if parts[cause]]
    looks = f", from {parts['Looks']:.0f} reading(s)" if parts["Looks"] else ""
    others = f"; also {len(throttled) - 1} more GPU(s)" * (len(throttled) > 1)
    return f"{name}, {' and '.join(causes)} of the run{looks}{others}"


def bars(report: Row) -> list[Bar]:
    if not report["Runs"]:
        return []
    use, memory, total = report["Utilization"], report["Memory"], report["MemoryTotal"]
    shown = [Bar("GPU use", use, "not measured" if use is None else percent(use))]
    shown += [
        Bar(label, report[field], percent(report[field]))
        for field, (label, _) in COUNTERS.items()
        if report[field] is not None
    ]
    peak = Bar("Peak memory", None, "not measured" if memory is None else mebibytes(memory))
    if memory is not None and total:
        part = memory / total
        peak = Bar(peak.label, min(part, 1), f"{peak.text} of {mebibytes(total)} ({percent(part)})")
    return [*shown, peak]


def tables(report: Row) -> list[Table]:
    use, peak = Column("Utilization", "USE", percent), Column("Memory", "PEAK", mebibytes)
    of_gpus = [
        Column("Id", "GPU"),
        Column("Model", "MODEL"),
        Column("Share", "SHARE", "{:.2g}".format),
        use,
        Column("SMActivity", "SM", percent),
        peak,
        Column("MemoryTotal", "OF", mebibytes),
        Column("Source", "SOURCE"),
        Column("Reason", "REASON"),
    ]
    of_runs = [
        Column("Label", "RUN"),
        Column("Machine", "MACHINE"),
        Column("Start", "START", show_time),
        Column("Seconds", "TIME", show_duration),
        Column("GPUs", "GPUS", "{:g}".format),
        use,
        peak,
        Column("Outcome", "OUTCOME"),
        Column("Reason", "REASON"),
    ]
    runs = [
        {**run, "Label": f"{run['Run'] - run['Count'] + 1}-{run['Run']}" if run["Count"] > 1 else run["Run"]}
        for run in report["Runs"]
    ]
    both = Table("GPUs of the latest run", of_gpus, report["Devices"]), Table("Runs", of_runs, runs)
    return [table for table in both if table.rows]
