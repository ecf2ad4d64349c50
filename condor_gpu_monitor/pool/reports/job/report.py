"""One job: its facts, its latest run's figures, each GPU and each run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import to_builtins

from condor_gpu_monitor.common.attributes.reading import Detail, number, read, text, within
from condor_gpu_monitor.common.attributes.timeline_reading import (
    ATTRIBUTE,
    BadTimeline,
    Timeline,
    timeline_of,
)
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.reasons import Reason, explain
from condor_gpu_monitor.common.tables.columns import (
    Column,
    Row,
    Table,
    duration_column,
    hours,
    mebibytes,
    percent,
)
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.history.aside import SetAside
from condor_gpu_monitor.pool.history.figures import IMPOSSIBLE, LEFT_OVER, NO_RECORD
from condor_gpu_monitor.pool.history.job_ad import JobAd
from condor_gpu_monitor.pool.history.records import read_record
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.history.runs import runs_of_job
from condor_gpu_monitor.pool.reports.job.advice import ONGOING, advise
from condor_gpu_monitor.pool.reports.job.cpus import busy_cpus
from condor_gpu_monitor.pool.reports.job.finding import FoundJob, latest_of, record_of
from condor_gpu_monitor.pool.reports.job.throttling import throttling_fact
from condor_gpu_monitor.pool.reports.shares import model_name
from condor_gpu_monitor.pool.reports.usage.report import HOURS_COLUMNS, Tally

STATUSES = {
    1: "idle",
    2: "running",
    3: "removed",
    4: "completed",
    5: "held",
    6: "transferring output",
    7: "suspended",
}
# By field of the report: its label, and the job attribute that holds it summed over the GPUs.
COUNTERS = {
    "SMActivity": ("SM activity", "gpussmaverageusage"),
    "Occupancy": ("Occupancy", "gpusoccupancyaverageusage"),
    "TensorActivity": ("Tensor cores", "gpustensoraverageusage"),
    "Bandwidth": ("Bandwidth", "gpusbandwidthaverageusage"),
}


class Bar(NamedTuple):
    label: str
    part: float | None
    text: str


class JobReport(dict[str, Any]):
    """Its items are the report's JSON, of which the latest run's timeline is no part."""

    timeline: Timeline | None = None
    warnings: Sequence[str] = ()


def describe_job(found: FoundJob, slots: Iterable[LiveSlot] = ()) -> JobReport:
    """A running job's figures lag in the schedd, so its slot's are used."""
    global_id = found.latest.get("globaljobid")
    slot = next((slot for slot in slots if slot.global_job_id == global_id), None)
    found = found.as_seen_by(slot)
    ads, latest = found.ads, found.latest
    runs = list(runs_of_job(filter(None, map(record_of, ads))))
    job = read(latest, JobAd)
    aside = None if runs else read_record(job, latest)
    total = Tally()
    for run in runs:
        total.add(run, 1, run.gpus, run.average)
    status = latest.get("jobstatus") if "epochwritedate" not in latest else None
    fields: Row = {
        "JobId": f"{latest['clusterid']}.{latest.get('procid', 0)}",
        "GlobalJobId": text(latest.get("globaljobid")),
        "Owner": text(latest.get("owner")),
        "Group": runs[-1].group if runs else text(latest.get("acctgroup")),
        "Project": text(latest.get("projectname")),
        "Name": text(latest.get("jobbatchname")),
        "Cmd": text(latest.get("cmd")),
        "Status": STATUSES.get(status) if isinstance(status, int) else None,
        "ExitCode": number(latest.get("exitcode")) if status == 4 else None,
        "HoldReason": text(latest.get("holdreason")) if status == 5 else None,
        "RequestGpus": runs[-1].requested if runs else job.requested,
        "RequestCpus": number(latest.get("requestcpus")),
        "CpusUsage": number(latest.get("cpususage")),
        "GPUsMinMemory": number(latest.get("gpusminmemory")),
        **total.hours(),
        **_figures(runs[-1] if runs else None, ads),
        "Policy": slot.policy_note if slot and runs and runs[-1].requested else None,
        "Runs": [_run_row(run, ads) for run in runs],
        "SetAside": aside if isinstance(aside, SetAside) else None,
        "RoutedTo": text(job.routed_to),
    }
    report = JobReport(fields)
    try:
        report.timeline = _timeline(runs[-1], ads) if runs else None
    except BadTimeline as error:
        report.warnings = [f"the timeline of job {report['JobId']} {error}, so it is set aside"]
    ended = runs and report["Status"] not in ONGOING and not report["SecondsAfterUpdate"]
    seconds = (report["ProgramSeconds"] or runs[-1].seconds) if ended else None
    report["CpusBusy"] = busy_cpus(_own_ad(runs[-1], ads), seconds) if runs else None
    if report["Status"] in ONGOING and report["Reason"] == Reason.STOPS_EARLY:
        report["Reason"] = report["Runs"][-1]["Reason"] = None  # It only says that the run hasn't ended.
    report["Advice"] = [
        {"Code": code, "Text": words, "Submit": setting}
        for code, words, setting in advise(report, report.timeline)
    ]
    return report


def _own_ad(run: JobRun | None, ads: list[Ad]) -> Ad:
    """The ad with the run's figures; an empty one if they aren't its own."""
    if not run or run.reason in (NO_RECORD, LEFT_OVER) or not run.stands_for:
        return {}
    own = [ad for ad in ads if (record := record_of(ad)) and _is_same_run(record.run, run)]
    return latest_of(own) if own else {}


def _timeline(run: JobRun, ads: list[Ad]) -> Timeline | None:
    if run.reason == LEFT_OVER and latest_of(ads).get(ATTRIBUTE):
        raise BadTimeline("is an earlier run's")
    timeline = timeline_of(_own_ad(run, ads))
    if timeline and run.reason == IMPOSSIBLE:
        raise BadTimeline("belongs to impossible figures")
    return timeline


def _is_same_run(one: JobRun, other: JobRun) -> bool:
    return one.number == other.number or one.start == other.start > 0


def _figures(run: JobRun | None, ads: list[Ad]) -> Row:
    ad = _own_ad(run, ads)
    figures = read(ad, JobAd)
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
        for gpu in (run.devices if run else ())
        if gpu.id
    ]
    fullest = max(devices, key=lambda device: device["Memory"] or 0, default={})
    gpus = run.gpus if run else 0

    def per_gpu(value: Any) -> float | None:
        summed = within(value, gpus) if run and run.average is not None else None
        return None if summed is None else round(summed / gpus, 6)

    return {
        "GPUs": gpus,
        "Utilization": per_gpu(run and run.average),
        **{field: per_gpu(ad.get(attribute)) for field, (_, attribute) in COUNTERS.items()},
        "Memory": figures.memory,
        "MemoryTotal": fullest.get("MemoryTotal"),
        "EnergyKWh": round(run.energy / 3.6e6, 9) if run and run.energy is not None else None,
        "ProgramSeconds": detail and detail.seconds,
        "SecondsAfterUpdate": round(run.after_update, 2) if run and detail else None,
        "Extended": bool(run and run.extended),
        "SuspendedSeconds": run.suspended if run else None,
        "IdleSeconds": run.idle_at_end if run and detail and run.average is not None else None,
        "Updated": detail and detail.updated,
        "Monitor": "ours" if is_ours else "stock" if run and run.average is not None else None,
        "Reason": run.reason if run else None,
        "Errors": figures.errors,
        "Devices": devices,
    }


def _run_row(run: JobRun, ads: list[Ad]) -> Row:
    tally = Tally()
    tally.add(run, 1, run.gpus, run.average)
    return {
        "Run": run.number,
        "Count": run.stands_for,
        "Machine": run.machine,
        "Start": run.start or None,
        "Seconds": run.seconds,
        "GPUs": run.gpus,
        "Utilization": None if run.average is None else round(run.average / run.gpus, 6),
        "Memory": read(_own_ad(run, ads), JobAd).memory,
        **tally.hours(),
        "Reason": run.reason,
    }


def facts(report: Row) -> list[tuple[str, str]]:
    status = report["Status"] and report["Status"] + (
        "" if report["ExitCode"] is None else f", exit code {report['ExitCode']}"
    )
    amounts = ", ".join(
        f"{hours(report[column.field])} {str(column.title).lower()}" for column in HOURS_COLUMNS
    )
    seconds, energy, runs = (
        sum(run["Seconds"] for run in report["Runs"] if run["Count"]),
        report["EnergyKWh"],
        report["Runs"],
    )
    span = "the latest run"
    if report["SecondsAfterUpdate"]:
        span = f"the first {show_duration(report['ProgramSeconds'] or 0)} of {span}"
    lines = {
        "Owner": report["Owner"],
        "Group": report["Group"],
        "Project": report["Project"],
        "Name": report["Name"],
        "Command": report["Cmd"],
        "Status": status,
        "Held for": report["HoldReason"],
        "Requested": f"{report['RequestGpus']:g} GPU(s)"
        + (f", {report['RequestCpus']:g} CPU(s)" if report["RequestCpus"] else ""),
        "Ran": runs and f"{show_duration(seconds)} in {sum(run['Count'] for run in runs)} run(s)",
        "Suspended": report["SuspendedSeconds"] and show_duration(report["SuspendedSeconds"]),
        "GPU-hours": runs and amounts,
        "Energy": energy is not None and f"{energy:.3g} kWh in {span}",
        "Figures of": report["Updated"] and show_time(report["Updated"]),
        "Figures by": report["Monitor"] == "stock"
        and "HTCondor's own monitor, whose memory includes the driver's reserve",
        "Throttled": throttling_fact(report["Devices"]),
        "Caution": report["Reason"] and explain(report["Reason"]),
        "Policy": report["Policy"],
    }
    return [(label, value) for label, value in lines.items() if value]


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
    if memory is None:
        return [*shown, Bar("Peak memory", None, "not measured")]
    of_total = f" of {mebibytes(total)} ({percent(memory / total)})" if total else ""
    return [
        *shown,
        Bar("Peak memory", min(memory / total, 1) if total else None, mebibytes(memory) + of_total),
    ]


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
        duration_column("Seconds", "TIME"),
        Column("GPUs", "GPUS", "{:g}".format),
        use,
        peak,
        Column("Reason", "REASON"),
    ]
    runs = [
        {**run, "Label": f"{run['Run'] - run['Count'] + 1}-{run['Run']}" if run["Count"] > 1 else run["Run"]}
        for run in report["Runs"]
    ]
    both = Table("GPUs of the latest run", of_gpus, report["Devices"]), Table("Runs", of_runs, runs)
    return [table for table in both if table.rows]
