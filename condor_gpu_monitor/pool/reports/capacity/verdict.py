"""What a row of the capacity report means, in words."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import Row, hours, percent

FULL, LITTLE = 0.8, 0.4
LONG_WAIT = 3600  # seconds
WORTH_A_WORD = 0.2  # of the hours
MOST_UNEXPLAINED = 0.1  # the part of the hours that may be unlisted, unrecorded or waited for
SHORTEST_PERIOD = 23  # hours: a day, on which the clocks may go forward
_RECLAIMABLE = {
    "GPUHoursIdle": "idle",
    "GPUHoursReservedIdle": "leased and empty",
    "GPUHoursClaimed": "claimed with no job",
    "GPUHoursStranded": "stranded",
    "GPUHoursOutOfService": "out of service",
}
_KEPT_OFF = {
    "GPUHoursReservedIdle": "Leases",
    "GPUHoursClaimed": "Claims and stale contexts",
    "GPUHoursStranded": "A lack of CPUs or memory",
    "GPUHoursOutOfService": "Outages",
}

RULES = (
    f"Wasted: jobs used under {percent(LITTLE)} of what they held, or held under {percent(LITTLE)} of what "
    f"is installed with no long wait. Short: jobs held {percent(FULL)} or more, or all at the peak, with a "
    f"long wait. Blocked: a long wait beside free GPUs. A long wait is {show_duration(LONG_WAIT)} or more "
    "for the slowest 5% of jobs."
)


class Evidence(NamedTuple):
    """What a verdict depends on, besides its own row."""

    total: Row
    is_whole: bool  # all jobs of the period were read
    is_assumed: bool  # today's GPUs stand for the period's
    by_gpu: bool


def conclude(row: Row, evidence: Evidence) -> Row:
    """The row's Verdict and Conclusion."""
    verdict, because = _judge(row, evidence)
    return {"Verdict": verdict, "Conclusion": " ".join([because, *_remarks(row)])}


def _judge(row: Row, evidence: Evidence) -> tuple[str, str]:
    occupancy, use, wait, queue = row["Occupancy"], row["Utilization"], row["WaitP95"], _long_wait(row)
    if use is not None and use < LITTLE and row["GPUHoursUnmeasured"] <= row["GPUHoursAllocated"] / 2:
        meanwhile = f", while {queue}" if queue else ""
        return "wasted", (
            f"Jobs used only {percent(use)} of the time that they held{meanwhile}. {_reclaiming(row)}"
            "The report on idle GPUs says whose they are; start there before you buy more."
        )
    if why_unknown := _why_unknown(row, evidence):
        return "unknown", why_unknown
    held = f"Jobs held {percent(occupancy)} of the installed hours"
    if queue and occupancy >= FULL:
        return "short", f"{held}, and {queue}. {_reclaiming(row)}{_more(row, 'More GPUs would be used.')}"
    if queue and row["PeakGPUs"] >= row["GPUsInstalled"]:
        advice = _reclaiming(row) + _more(row, "They are short at peaks.")
        return "short", f"{held}, but all of the GPUs at the peak, and {queue}. {advice}"
    if queue:
        advice = "Look at quotas, leases, CPUs and memory, before you buy more."
        return "blocked", f"{held}, yet {queue}. {_reclaiming(row)}{advice}"
    if occupancy < LITTLE:
        return "wasted", f"{held}. {_fewer(row, evidence)}"
    if wait is None:
        return "unknown", f"{held}, and no ad says how long they waited."
    return "enough", f"{held}, and 95% of them started within {show_duration(wait)}."


def _long_wait(row: Row) -> str:
    """A clause on the long wait of the jobs that started or that still wait, if there is one."""
    if (row["WaitP95"] or 0) >= LONG_WAIT:
        return f"the slowest 5% of jobs waited {show_duration(row['WaitP95'])} or more"
    if row["long_queue"] > 0.05 * (row["Jobs"] + row["long_queue"]):
        stood = f"had stood for {show_duration(LONG_WAIT)} or more"
        return f"{row['JobsWaiting']:,} job(s) still waited, in a queue that {stood}"
    return ""


def _why_unknown(row: Row, evidence: Evidence) -> str | None:
    """Why the row's occupancy can't bear a verdict, if it can't."""
    if row["Occupancy"] is None:
        return "No installed GPUs are known, to compare the allocated hours with."
    if (
        not evidence.is_whole
        or (row["GPUHoursUnrecorded"] or 0) > MOST_UNEXPLAINED * row["GPUHoursAllocated"]
    ):
        return "Some of the period's jobs were not read, so the GPUs may have been fuller."
    if evidence.by_gpu:
        return "One GPU's hours don't say whether the pool has enough."
    # A row with no hours may be the misspelt name of the machines that have them.
    seen = row if row["GPUHoursAllocated"] else evidence.total
    unlisted = seen["GPUHoursUnlisted"] - seen["flocked_hours"]
    if row["Occupancy"] < FULL and unlisted > MOST_UNEXPLAINED * seen["GPUHoursAllocated"]:
        return "Many jobs ran on GPUs that are not known to have been installed."
    return None


def _reclaiming(row: Row) -> str:
    """A sentence on what the hours that went to no work amount to, where an archive knows them all."""
    if row["GPUHoursStranded"] is None or not row["GPUHoursInstalled"]:
        return ""
    parts = {words: row[field] for field, words in _RECLAIMABLE.items() if row[field]}
    listed = ", ".join(f"{hours(parts[it])} {it}" for it in sorted(parts, key=lambda it: -parts[it]))
    gpus = sum(parts.values()) / row["period_hours"]
    return f"Reclaiming GPU-hours ({listed}) would free up to {gpus:,.1f} GPUs on average. " if parts else ""


def _more(row: Row, otherwise: str) -> str:
    """The advice on buying: `otherwise`, unless reclaimed hours would meet the demand."""
    if not (waiting := row["GPUHoursWaiting"]):
        return otherwise
    asked = f"Waiting jobs asked for {waiting / row['period_hours']:,.1f} GPUs on average"
    if sum(row[field] or 0 for field in _RECLAIMABLE) >= waiting:
        return f"{asked}, so reclaim before you buy."
    return f"{asked}, which is more. {otherwise}" if _reclaiming(row) else f"{asked}. {otherwise}"


def _fewer(row: Row, evidence: Evidence) -> str:
    """Whether a row of which jobs held little has too many GPUs."""
    installed = row["GPUHoursInstalled"]
    kept = {words: row[field] or 0 for field, words in _KEPT_OFF.items()}
    if row["Occupancy"] + sum(kept.values()) / installed >= LITTLE:
        return f"{max(kept, key=kept.__getitem__)} kept other jobs off much of the rest."
    if (row["GPUHoursWaiting"] or 0) > MOST_UNEXPLAINED * installed:
        return "Yet jobs that these GPUs may suit waited, so look at quotas and at their requirements."
    if installed / (row["GPUsInstalled"] or 1) < SHORTEST_PERIOD - 1e-6:
        return "Less than a day doesn't show how many GPUs are needed."
    if evidence.is_assumed:
        return "If today's GPUs were all there throughout, they can take other work."
    return "Fewer GPUs would do, or these can take other work."


def _remarks(row: Row) -> list[str]:
    remarks, allocated = [], row["GPUHoursAllocated"]
    if (row["GPUHoursReservedIdle"] or 0) > WORTH_A_WORD * (row["GPUHoursInstalled"] or allocated):
        remarks.append(f"Leases kept {hours(row['GPUHoursReservedIdle'])} GPU-hours without a job.")
    for field, where in (
        ("GPUHoursFitSlice", "a slice of half the GPU"),
        ("GPUHoursFitSmaller", row["SmallerModel"]),
    ):
        if where and row[field] and row[field] >= WORTH_A_WORD * allocated:
            where = where if field == "GPUHoursFitSlice" else f"the model {where}"
            remarks.append(f"{percent(row[field] / allocated)} of the held hours would have fitted {where}.")
    return remarks
