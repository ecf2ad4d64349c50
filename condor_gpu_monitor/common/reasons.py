"""The codes that ads, snapshots and reports carry. Each is a string, and prints as one."""

from __future__ import annotations

from enum import Enum


class Code(str, Enum):
    """A string enum that prints as its value, in Python 3.9 as in 3.11."""

    def __str__(self) -> str:
        return str.__str__(self)

    def __format__(self, form: str) -> str:
        return str.__format__(self, form)


class _Explained(Code):
    words: str  # for the job's owner
    advice: str  # what to do about it, with {host} for the execute node

    def __new__(
        cls, code: str, words: str = "", advice: str = "run `condor_gpu_monitor diagnose` on {host}"
    ) -> _Explained:
        member = str.__new__(cls, code)
        member._value_, member.words, member.advice = code, words, advice
        return member


class Reason(_Explained):
    """Why the monitor says that a figure is missing or doubtful, as in docs/attributes.md."""

    NOT_MEASURED = "not-measured", "the run was too short, has not started, or ran while the monitor was down"
    PARTIAL = (
        "partial",
        "a part of the run had no readings, so the peak may have been missed",
        "see GPUMonitorLog on {host}",
    )
    START_UNSEEN = "start-unseen", "the run began before the monitor did"
    WRONG_GPU = "wrong-gpu", "the job used a GPU that it was not given"
    UNKNOWN_DEVICE = "unknown-device", "the monitor can't tell which device this GPU id means"
    LOST = "lost", "the GPU was lost"
    HUNG = "hung", "the GPU's driver stopped answering"
    FAILING = "failing", "the GPU's driver returns errors"
    NO_DRIVER = "no-driver", "the node has no working GPU driver"
    PAUSED = ("paused", "an admin paused the monitor", "run `condor_gpu_monitor resume` on {host}")
    NO_COUNTERS = (
        "no-counters",
        "this kind of device reports no utilization",
        "for MIG on an A100 or A30, set GPU_MONITOR_DCGM on {host}",
    )
    NO_MEMORY_FIGURE = "no-memory-figure", "the driver reports no memory figure"
    NO_PERMISSION = "no-permission", "the monitor may not read this GPU"
    BAD_VALUES = "bad-values", "the driver returned impossible values"
    SHARED = (
        "shared",
        "others used the GPU too, and the driver can't split its use",
        "run on a GPU that is not shared",
    )
    MPS = (
        "mps",
        "the GPU was shared under MPS, which hides each client's use",
        "run without MPS, or alone on the GPU",
    )
    IDLE_POWER = (
        "idle-power",
        "the GPU read as busy while it drew idle power",
        "judge this job by its energy",
    )
    NO_PROCESS = (
        "no-process",
        "the GPU read as fully busy while the driver listed no process on it",
        "judge this job by its energy",
    )
    PART_OF_INSTANCE = (
        "part-of-instance",
        "the figure is for a whole MIG instance, of which the job has a part",
        "give each instance one compute instance",
    )
    MIXED_SLICES = (
        "mixed-slices",
        "DCGM may read too low on a MIG slice that has smaller ones beside it",
        "give all the slices of an A100 or A30 one size",
    )
    STOPS_EARLY = (
        "stops-early",
        "the figures stop before the run's end",
        "run `condor_gpu_monitor diagnose` on {host}; `samples --runs` there has the whole run",
    )
    ONE_NODE = "one-node", "the figures are for one node of a parallel job"
    THROTTLED = (
        "throttled",
        "the latest change may be missing from the figures",
        "use nested scratch on {host}, and run `condor_gpu_monitor diagnose` there",
    )
    SHUTDOWN = (
        "shutdown",
        "the figures stop where the node's startd began to shut down",
        "`condor_gpu_monitor samples --runs` on {host} has the whole run",
    )
    AWAKE_TIME = (
        "awake-time",
        "the figure is the time that the GPU was awake, which is at least its busy time",
        "see the docs on Intel GPUs",
    )
    ENERGY_ESTIMATED = (
        "energy-estimated",
        "the energy is a share of the board's, or comes from its power gauge",
    )


class ReportReason(_Explained):
    """Why a report has no figure to use."""

    NO_FIGURE = "no-figure", "the job's ad has no GPU average"
    IMPOSSIBLE = "impossible", "the job's ad has an impossible GPU average"
    LEFT_OVER = "left-over", "the figures in the job's ad are an earlier run's"
    NO_RECORD = "no-record", "the run has no ad in an epoch history"
    NO_MONITOR = "no-monitor", "no word from this monitor has reached the machine's slots"
    STALE = "stale", "the machine's monitor has stopped reporting"
    SUSPENDED = "suspended", "the job is suspended"
    NO_READING = "no-reading", "the GPU has no recent reading"


MONITOR_REASONS = {str(reason): reason.words for reason in Reason}
_EXPLANATIONS = {**MONITOR_REASONS, **{str(reason): reason.words for reason in ReportReason}}


def explain(codes: str) -> str:
    """Codes, separated by commas, in words. An unknown one stays as it is."""
    return "; ".join(
        f"{_EXPLANATIONS[code]} ({code})" if code in _EXPLANATIONS else code for code in codes.split(",")
    )
