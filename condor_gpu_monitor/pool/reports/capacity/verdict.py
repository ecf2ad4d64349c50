"""What a row of the capacity report means, in words."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.tables.columns import Row, hours, percent

FULL, LITTLE = 0.8, 0.4
LONG_WAIT = 3600  # seconds
WORTH_A_WORD = 0.2  # of the hours
MOST_UNLISTED = 0.1  # of the allocated hours
SHORTEST_PERIOD = 23  # hours: a day, on which the clocks may go forward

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
    occupancy, use, wait = row["Occupancy"], row["Utilization"], row["WaitP95"]
    waits_long = wait is not None and wait >= LONG_WAIT
    queue = f"the slowest 5% of jobs waited {show_duration(wait)} or more" if waits_long else ""
    if use is not None and use < LITTLE and row["GPUHoursUnmeasured"] <= row["GPUHoursAllocated"] / 2:
        meanwhile = f", while {queue}" if queue else ""
        return "wasted", (
            f"Jobs used only {percent(use)} of the time that they held{meanwhile}. "
            "The report on idle GPUs says whose they are; start there before you buy more."
        )
    if occupancy is None:
        return "unknown", "No installed GPUs are known, to compare the allocated hours with."
    if not evidence.is_whole:
        return "unknown", "Some of the period's jobs were not read, so the GPUs may have been fuller."
    if evidence.by_gpu:
        return "unknown", "One GPU's hours don't say whether the pool has enough."
    # A row with no hours may be the misspelt name of the machines that have them.
    seen = row if row["GPUHoursAllocated"] else evidence.total
    if occupancy < FULL and seen["GPUHoursUnlisted"] > MOST_UNLISTED * seen["GPUHoursAllocated"]:
        return "unknown", "Many jobs ran on GPUs that are not listed, so the list may be wrong."
    held = f"Jobs held {percent(occupancy)} of the installed hours"
    if waits_long and occupancy >= FULL:
        return "short", f"{held}, and {queue}. More GPUs would be used."
    if waits_long and row["PeakGPUs"] >= row["GPUsInstalled"]:
        return "short", f"{held}, but all of the GPUs at the peak, and {queue}. They are short at peaks."
    if waits_long:
        return (
            "blocked",
            f"{held}, yet {queue}. Look at quotas, leases, CPUs and memory, before you buy more.",
        )
    if occupancy < LITTLE:
        return "wasted", f"{held}. {_fewer(row, evidence)}"
    if wait is None:
        return "unknown", f"{held}, and no ad says how long they waited."
    return "enough", f"{held}, and 95% of them started within {show_duration(wait)}."


def _fewer(row: Row, evidence: Evidence) -> str:
    """Whether a row of which jobs held little has too many GPUs."""
    installed = row["GPUHoursInstalled"]
    if row["Occupancy"] + (row["GPUHoursReservedIdle"] or 0) / installed >= LITTLE:
        return "Leases kept other jobs off much of the rest."
    if installed < SHORTEST_PERIOD * row["GPUsInstalled"] - 1e-6:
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
