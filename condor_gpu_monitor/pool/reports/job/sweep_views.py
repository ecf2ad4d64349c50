"""A sweep's summary as facts and tables."""

from __future__ import annotations

from heapq import nlargest
from operator import itemgetter

from condor_gpu_monitor.common.tables.columns import (
    Column,
    Row,
    Table,
    count_column,
    hours,
    mebibytes,
    percent,
)
from condor_gpu_monitor.pool.reports.job.report import hours_in_words
from condor_gpu_monitor.pool.reports.job.sweep import SPREAD, Sweep

SHOWN_OF_EACH = 3
# For each way to stand out: its words, and the field by which the worst come first.
SIGNS = {
    "gpu-errors": ("GPU errors", "GPUHoursAllocated"),
    "wrong-gpu": ("used a GPU not its own", "GPUHoursAllocated"),
    "failed": ("failed", "GPUHoursAllocated"),
    "never-used": ("never used its GPUs", "GPUHoursIdle"),
    "low-use": ("low use", "GPUHoursIdle"),
    "much-idle": ("many idle hours", "GPUHoursIdle"),
    "memory-full": ("memory full", "Memory"),
    "high-memory": ("high peak", "Memory"),
}


def title(sweep: Row) -> str:
    kind = {"dag": "DAG"}.get(sweep["Kind"], sweep["Kind"].title())
    return f"{kind} {sweep['Id']}" + (f" ({sweep['Name']})" if sweep["Name"] and kind != "Batch" else "")


def facts(sweep: Sweep) -> list[tuple[str, str]]:
    """The labels and texts at the head of a sweep's report."""
    totals = sweep.summary
    counts = {**totals["Statuses"], "failed": totals["Failed"]}
    counts["completed"] = counts.get("completed", 0) - totals["Failed"]
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    idle, use, surplus = totals["GPUHoursIdle"], totals["Utilization"], totals["GPUHoursSurplus"]
    lines = {
        "Owner": totals["Owner"],
        "DAGs": totals["DAGs"] > 1 and f"{totals['DAGs']:,}, counting each sub-DAG and each run",
        "Jobs": f"{totals['Count']:,}" + (f" ({statuses})" if statuses else ""),
        "Without GPUs": totals["WithoutGPUs"] and f"{totals['WithoutGPUs']:,}",
        "Retried": totals["Retried"]
        and f"{totals['Retried']:,} were tried again, after {hours(totals['GPUHoursRetried'])} GPU-hours",
        "Not judged": ", ".join(f"{count:,} {reason}" for reason, count in sweep.unjudged.most_common()),
        "GPU-hours": totals["GPUHoursAllocated"] and hours_in_words(totals),
        "Wasted": use is not None
        and f"{hours(idle)} GPU-hours, {percent(1 - use)} of those that were measured",
        "Surplus": surplus and f"{hours(surplus)} of those GPU-hours were on GPUs that no job asked for",
        "Work lost": totals["GPUHoursLost"] and f"{hours(totals['GPUHoursLost'])} GPU-hours",
    }
    return [(label, value) for label, value in lines.items() if value]


def spread(sweep: Row) -> Table:
    kinds = ("GPU use", "UtilizationSpread", percent), ("Peak memory", "MemorySpread", mebibytes)
    rows = [
        {**points, "Of": label, **{name: show(points[name]) for name in SPREAD}}
        for label, field, show in kinds
        if (points := sweep[field])
    ]
    titles = "LEAST", "10%", "MEDIAN", "90%", "MOST"
    columns = [Column("Of", "OF"), count_column("Jobs", "JOBS")]
    columns += [Column(name, heading, str) for name, heading in zip(SPREAD, titles)]
    return Table("Spread", columns, rows)


def standing_out(sweep: Sweep) -> Table:
    """The worst few jobs for each way to stand out."""
    worst: dict[str, list[Row]] = {sign: [] for sign in SIGNS}
    count = 0
    for job in sweep.rows():
        count += bool(job["StandsOut"])
        for sign in job["StandsOut"]:
            worst[sign] = nlargest(SHOWN_OF_EACH, [*worst[sign], job], key=itemgetter(SIGNS[sign][1]))
    shown = list({id(job): job for jobs in worst.values() for job in jobs}.values())
    for job in shown:
        job["Why"] = ", ".join([SIGNS[it][0] for it in job["StandsOut"]] + ["retried"] * job["Retried"])
    columns = [
        Column("GlobalJobId" if sweep.has_schedds else "JobId", "JOB"),
        Column("Node", "NODE" if sweep.summary["DAGs"] else None),
        Column("Utilization", "USE", percent),
        Column("Memory", "PEAK", mebibytes),
        Column("GPUHoursIdle", "IDLE HOURS", hours),
        Column("Why", "WHY"),
    ]
    more = f" ({len(shown)} of {count:,}; --csv lists every job)" if count > len(shown) else ""
    return Table(f"Jobs that stand out{more}", columns, shown)


def matches(sweep: Row) -> Table:
    columns = [
        Column("Model", "MODEL"),
        Column("Memory", "MEMORY", mebibytes),
        count_column("GPUs", "GPUS"),
        count_column("Matching", "MATCH"),
        Column("WhyNot", "WHY NOT", missing=""),
    ]
    if sweep["MatchesFrom"] == "files":
        heading = "GPUs in these files that have that memory (give --pool for the pool's own)"
    else:
        heading = "GPUs of this pool that those lines match, before your other requirements"
    return Table(heading, columns, sweep["Matches"])
