"""A sweep's summary as facts and tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from condor_gpu_monitor.common.tables.columns import (
    Column,
    Row,
    Table,
    count_column,
    hours,
    mebibytes,
    percent,
)
from condor_gpu_monitor.pool.reports.job.sweep import SPREAD
from condor_gpu_monitor.pool.reports.usage.report import HOURS_COLUMNS

SHOWN_OF_EACH = 3
# For each way to stand out: its words, and the field by which the worst come first.
SIGNS = {
    "gpu-errors": ("GPU errors", "GPUHoursAllocated"),
    "wrong-gpu": ("used a GPU not its own", "GPUHoursAllocated"),
    "never-used": ("never used its GPUs", "GPUHoursIdle"),
    "low-use": ("low use", "GPUHoursIdle"),
    "much-idle": ("many idle hours", "GPUHoursIdle"),
    "memory-full": ("memory full", "Memory"),
    "high-memory": ("high peak", "Memory"),
}


def title(sweep: Row) -> str:
    kind = {"dag": "DAG"}.get(sweep["Kind"], sweep["Kind"].title())
    return f"{kind} {sweep['Id']}" + (f" ({sweep['Name']})" if sweep["Name"] and kind != "Batch" else "")


def facts(sweep: Row) -> list[tuple[str, str]]:
    statuses = ", ".join(f"{count:,} {status}" for status, count in sweep["Statuses"].items())
    held, idle = sweep["GPUHoursAllocated"], sweep["GPUHoursIdle"]
    doubts = Counter(job["Reason"] for job in sweep["Jobs"] if job["Reason"])
    lines = {
        "Owner": sweep["Owner"],
        "DAGs": sweep["DAGs"] > 1 and f"{sweep['DAGs']:,}, counting each sub-DAG and each run",
        "Jobs": f"{sweep['Count']:,}" + (f" ({statuses})" if statuses else ""),
        "Without GPUs": sweep["WithoutGPUs"] and f"{sweep['WithoutGPUs']:,}",
        "Failed": sweep["Failed"] and f"{sweep['Failed']:,} ended with an exit code other than 0",
        "Retried": sweep["Retried"]
        and f"{sweep['Retried']:,} were tried again, after {hours(sweep['GPUHoursRetried'])} GPU-hours",
        "Not judged": ", ".join(f"{count:,} {doubt}" for doubt, count in doubts.most_common()),
        "GPU-hours": held
        and ", ".join(f"{hours(sweep[it.field])} {str(it.title).lower()}" for it in HOURS_COLUMNS),
        "Wasted": sweep["Utilization"] is not None
        and f"{hours(idle)} GPU-hours, {percent(1 - sweep['Utilization'])} of those that were measured",
    }
    return [(label, value) for label, value in lines.items() if value]


def spread(sweep: Row) -> Table:
    def row(label: str, points: Row | None, show: Callable[[float], str]) -> Row | None:
        return points and {**points, "Of": label, **{name: show(points[name]) for name in SPREAD}}

    rows = (
        row("GPU use", sweep["UtilizationSpread"], percent),
        row("Peak memory", sweep["MemorySpread"], mebibytes),
    )
    titles = "LEAST", "10%", "MEDIAN", "90%", "MOST"
    columns = [Column("Of", "OF"), count_column("Jobs", "JOBS")]
    columns += [Column(name, heading, str) for name, heading in zip(SPREAD, titles)]
    return Table("Spread", columns, list(filter(None, rows)))


def each_job(sweep: Row) -> Table:
    fields = sweep["Jobs"][0] if sweep["Jobs"] else ["JobId"]
    return Table(title(sweep), [Column(field) for field in fields], sweep["Jobs"])


def standing_out(sweep: Row) -> Table:
    """The worst few of each kind."""
    shown: dict[int, Row] = {}
    for sign, (_, field) in SIGNS.items():
        jobs = sorted((job for job in sweep["Jobs"] if sign in job["StandsOut"]), key=lambda job: -job[field])
        for job in jobs[:SHOWN_OF_EACH]:
            why = [SIGNS[it][0] for it in job["StandsOut"]] + ["retried"] * job["Retried"]
            shown[id(job)] = {**job, "Why": ", ".join(why)}
    count = sum(bool(job["StandsOut"]) for job in sweep["Jobs"])
    schedds = {(job["GlobalJobId"] or "").partition("#")[0] for job in sweep["Jobs"]}
    columns = [
        Column("GlobalJobId" if len(schedds) > 1 else "JobId", "JOB"),
        Column("Node", "NODE" if sweep["DAGs"] else None),
        Column("Utilization", "USE", percent),
        Column("Memory", "PEAK", mebibytes),
        Column("GPUHoursIdle", "IDLE HOURS", hours),
        Column("Why", "WHY"),
    ]
    more = f" ({len(shown)} of {count:,}; --csv lists every job)" if count > len(shown) else ""
    return Table(f"Jobs that stand out{more}", columns, list(shown.values()))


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
