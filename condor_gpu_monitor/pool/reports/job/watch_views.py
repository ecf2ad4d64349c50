"""One poll of running jobs, as lines and a table."""

from __future__ import annotations

from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.reasons import explain
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, duration_column, mebibytes, percent
from condor_gpu_monitor.pool.history.run import schedd_of
from condor_gpu_monitor.pool.reports.job.drawing import sparkline
from condor_gpu_monitor.pool.reports.job.watch import WatchPoll

SPARKLINE_COLUMNS = 16
LONGEST_NAME, LONGEST_REASON = 24, 400
MOST_ALERTS = 3  # of each kind
# The columns that a narrow terminal does without, in this order.
FIRST_TO_GO = (
    "Machine",
    "Name",
    "MemoryTotal",
    "GPUs",
    "Span",
    "Memory",
    "Seconds",
    "RecentUtilization",
    "Source",
    "Utilization",
    "Sparkline",
    "MemoryNow",
    "State",
)


def heading(poll: WatchPoll) -> str:
    counts = {"waiting": poll.waiting, "held": len(poll.held), "ended": poll.ended}
    others = "".join(f", {count:,} {state}" for state, count in counts.items() if count)
    return f"{show_time(poll.time)}: {len(poll.running):,} GPU job(s) running{others}"


def table(poll: WatchPoll, encoding: str) -> Table:
    schedds = {schedd_of(row["GlobalJobId"] or "") for row in poll.running}
    rows = [{**row, **_words(row, poll.time, encoding)} for row in poll.running]

    def where_known(field: str, title: str) -> str | None:
        return title if any(row[field] is not None for row in rows) else None

    columns = [
        Column("GlobalJobId" if len(schedds) > 1 else "JobId", "JOB"),
        Column("Name", where_known("Name", "NAME")),
        Column("Machine", "MACHINE"),
        duration_column("Seconds", "TIME"),
        Column("GPUs", "GPUS", "{:g}".format),
        Column("UtilizationNow", where_known("UtilizationNow", "NOW"), percent),
        Column("RecentUtilization", "20 MIN", percent),
        Column("Utilization", "RUN", percent),
        Column("Sparkline", where_known("Sparkline", "TIMELINE")),
        Column("Span", where_known("Span", "OVER"), show_duration),
        Column("MemoryNow", where_known("MemoryNow", "MEMORY"), mebibytes),
        Column("Memory", "PEAK", mebibytes),
        Column("MemoryTotal", "OF", mebibytes),
        Column("Source", "FROM"),
        duration_column("Age", "AGE"),
        Column("State", where_known("State", "STATE"), missing=""),
    ]
    return Table("Running jobs", columns, rows)


def _words(row: Row, now: float, encoding: str) -> Row:
    timeline = row["Timeline"]
    # The steps of a long run are wide, so a few of them reach far back.
    span = timeline and min(timeline.seconds, max(1200, SPARKLINE_COLUMNS * timeline.width))
    name = row["Name"]
    return {
        "Name": name and (name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 3]}..."),
        "Sparkline": timeline and sparkline(timeline, SPARKLINE_COLUMNS, encoding, last=span),
        "Span": span,
        "State": _state(row, now),
    }


def _state(row: Row, now: float) -> str | None:
    if row["HoldTime"]:
        return f"HOLD in {show_duration(row['HoldTime'] - now)}" if row["HoldTime"] > now else "HOLD due"
    if row["Marked"]:
        return "marked idle"
    if row["Status"] != "running":
        return str(row["Status"])
    if row["IdleSeconds"]:
        return f"idle {show_duration(row['IdleSeconds'])}"
    return row["Reason"] and str(row["Reason"])[:LONGEST_NAME]


def alerts(poll: WatchPoll) -> list[str]:
    """Sentences on the marks, GPU errors and holds that the jobs' owner should act on."""
    marked, errors = [], []
    for row in poll.running:
        if row["Marked"]:
            hold = row["HoldTime"]
            threat = f", and will be held at {show_time(hold)} unless it uses its GPUs" if hold else ""
            marked.append(f"Job {row['JobId']} is marked idle{threat}.")
        if row["Errors"]:
            errors.append(f"Job {row['JobId']} met GPU errors: {row['Errors'][:LONGEST_REASON]}")
    held = [f"Job {job} is held: {reason[:LONGEST_REASON]}" for job, reason in poll.held.items()]
    return [line for lines in (marked, errors, held) for line in _first_few(lines)]


def remarks(poll: WatchPoll) -> list[str]:
    reasons = dict.fromkeys(str(row["Reason"])[:LONGEST_REASON] for row in poll.running if row["Reason"])
    explained = [f"Caution: {explain(reason)}." for reason in reasons if explain(reason) != reason]
    return [*_first_few(explained), *_first_few([f"Note: {note}." for note in poll.notes])]


def _first_few(lines: list[str]) -> list[str]:
    more = len(lines) - MOST_ALERTS
    return [*lines[:MOST_ALERTS], f"And {more:,} more like that."] if more > 1 else lines
