"""The one declaration of each job attribute.

The writer, the reader's names, the drop-in's metrics, the mappings for condor_adstash and the tables in
docs/attributes.md all follow from it. The courier imports nothing of ours, so it lists the names again.
"""

from __future__ import annotations

from typing import NamedTuple

# The types of attributes. An encoded string is for programs, and is not worth searching.
REAL, INTEGER, INTEGERS, BOOLEAN = "real", "integer", "list of integers", "boolean"
STRING, ENCODED, DATE, AD, ADS = "string", "encoded string", "Unix time", "nested ad", "list of ads"


class Attribute(NamedTuple):
    """A job attribute, or a member of one of its nested ads."""

    name: str
    type: str
    unit: str
    meaning: str  # in Markdown, as docs/attributes.md has it
    # For a figure that is written as it is: its field in `RunUsage`, or its key in that one's `counters`.
    figure: str = ""
    digits: int = 4  # to which such a figure is rounded

    @property
    def key(self) -> str:
        """The name in lower case, as parsed ads have it."""
        return self.name.lower()


AVERAGE = Attribute(
    "GPUsAverageUsage",
    REAL,
    "GPUs",
    "Busy seconds over measured seconds, summed over the run's devices: 0 to N. A full MIG slice is 1. "
    "Undefined if any device has no figure",
    "average",
)
MEMORY = Attribute(
    "GPUsMemoryUsage",
    INTEGER,
    "MiB",
    "The peak on the run's fullest device, without the driver's reserve and others' processes",
)
RECENT = Attribute("RecentGPUsUsage", REAL, "GPUs", "`GPUsAverageUsage` over the last 20 minutes", "recent")
SM_AVERAGE = Attribute(
    "GPUsSMAverageUsage",
    REAL,
    "GPUs",
    "SM activity, 0 to N. It and the next three need profiling counters, and a device that no one else "
    "computes on",
    "sm_activity",
)
ENERGY = Attribute(
    "GPUsEnergyUsage",
    REAL,
    "J",
    "Each board's energy, idle draw included, times the device's `Share`. It goes on while the job is "
    "suspended. Undefined if the readings "
    "[leave a twentieth of it in doubt](accounting.md#gaps-and-reasons)",
    "energy",
    1,
)
COVERAGE = Attribute(
    "GPUsCoverageUsage",
    REAL,
    "",
    "Device-seconds with a utilization figure, over device-seconds held: 0 to 1",
    "coverage",
)
REASON = Attribute(
    "GPUsReasonUsage",
    STRING,
    "",
    "A [code](#reasons) for why the average or the peak is missing or doubtful; undefined when neither is",
)
ERRORS = Attribute(
    "GPUsErrorsUsage",
    STRING,
    "",
    'The hardware errors that the run met, such as `"Xid 48, ECC 2"`; undefined when none',
)
DETAIL = Attribute("GPUsDetailUsage", AD, "", "The run's times and each of its devices, as below")
TIMELINE = Attribute(
    "GPUsTimelineUsage", ENCODED, "", "How the use and the memory [went over the run](#the-timeline)"
)

# The starter forwards only names that end in "Usage".
JOB_ATTRIBUTES = (
    AVERAGE,
    MEMORY,
    RECENT,
    SM_AVERAGE,
    Attribute("GPUsOccupancyAverageUsage", REAL, "GPUs", "SM occupancy, 0 to N", "sm_occupancy"),
    Attribute("GPUsTensorAverageUsage", REAL, "GPUs", "Tensor pipe activity, 0 to N", "tensor_activity"),
    Attribute("GPUsBandwidthAverageUsage", REAL, "GPUs", "Memory bandwidth in use, 0 to N", "bandwidth"),
    ENERGY,
    Attribute("GPUsIdleTimeUsage", REAL, "s", "Measured GPU-seconds less busy ones", "idle_seconds", 2),
    COVERAGE,
    REASON,
    ERRORS,
    DETAIL,
    TIMELINE,
)

# By the name of a nested ad or a list of ads, its members.
MEMBERS = {
    DETAIL.name: (
        Attribute("Start", DATE, "", "When the run's first process started"),
        Attribute(
            "Seconds",
            REAL,
            "s",
            "How long its processes had run by `Updated`. Energy and idle time cover this time",
        ),
        Attribute("Suspended", REAL, "s", "How long HTCondor had it suspended"),
        Attribute("Updated", DATE, "", "When these figures were computed"),
        Attribute(
            "Final",
            BOOLEAN,
            "",
            "True if they were computed after the job's process exited. "
            "Otherwise [they stop at `Updated`](#figures-that-stop-early)",
        ),
        Attribute(
            "IdleSince",
            DATE,
            "",
            "Since when every device has been measured under 5%; undefined if one is busy or unmeasured now. "
            "It moves forward by any time in which the job's program doesn't run",
        ),
        Attribute("Backfill", BOOLEAN, "", "True in a backfill slot"),
        Attribute("MostlyIdleSince", DATE, "", "Since when every device has been under 5% on average"),
        Attribute("PartlyIdleSince", DATE, "", "Since when one of several devices has"),
        Attribute(
            "RecentlyBusy",
            BOOLEAN,
            "",
            "True while such a device has worked [so lately](policy.md#the-rules) that no hold may follow",
        ),
        Attribute(
            "IdleMeasured",
            BOOLEAN,
            "",
            "True if the idle times are sure: the run has no reason, or only that of an earlier gap",
        ),
        Attribute("Devices", ADS, "", "An ad for each assigned GPU"),
    ),
    "Devices": (
        Attribute("Id", STRING, "", "HTCondor's id of the device"),
        Attribute("Uuid", STRING, "", "The UUID of the device behind that id"),
        Attribute("Model", STRING, "", "Its model"),
        Attribute("Profile", STRING, "", "A slice's kind, such as `3g.40gb`"),
        Attribute(
            "Share",
            REAL,
            "",
            "1 for a whole GPU, 1/N under `-repeat N` or `-divide N`, and a slice's part of its parent's "
            "compute",
        ),
        Attribute("Average", REAL, "", "This device's part of `GPUsAverageUsage`"),
        Attribute("SMAverage", REAL, "", "This device's part of `GPUsSMAverageUsage`"),
        Attribute("MostlyIdleSince", DATE, "", "Since when this device has been under 5% on average"),
        Attribute("Memory", INTEGER, "MiB", "The run's peak on this device"),
        Attribute(
            "MemoryGap",
            REAL,
            "s",
            "The longest time for which its memory went unread, where that was over 2 s. "
            "A shorter peak may have been missed",
        ),
        Attribute("MemoryTotal", INTEGER, "MiB", "The device's size"),
        Attribute(
            "Source",
            STRING,
            "",
            "Where `Average` comes from: `nvml`, `gpm`, `dcgm`, `amdgpu` or `drm`, with `-process` added "
            "where it was split by per-process samples",
        ),
        Attribute(
            "Reason",
            STRING,
            "",
            "The codes, joined by commas, for all that is missing, doubtful or estimated",
        ),
        Attribute("Xids", INTEGERS, "", "The Xid numbers, where there were any"),
        Attribute("EccErrors", INTEGER, "", "The count of uncorrected ECC errors, where there were any"),
        Attribute("Throttled", AD, "", "Present if its [clock was held down](health.md#what-a-job-is-told)"),
    ),
    "Throttled": (
        Attribute("Looks", INTEGER, "", "The number of check-ups on which the next three rest"),
        Attribute("Heat", REAL, "", "The part of the run in which heat held the clock down"),
        Attribute("PowerBrake", REAL, "", "The part in which the hardware's power brake did"),
        Attribute("PowerCap", REAL, "", "The part in which the power limit did"),
        Attribute("Clock", INTEGER, "MHz", "The mean clock under heat and the power brake"),
        Attribute("MaxClock", INTEGER, "MHz", "The GPU's highest clock"),
    ),
}

# HTCondor's `use feature : GPUs` has the starter forward these already.
FORWARDED_BY_HTCONDOR = AVERAGE, MEMORY, RECENT


def starter_metrics() -> str:
    """The value of the cron job's METRICS knob that makes the starter forward the other attributes."""
    # The starter forwards both NAMEUsage and NAMEAverageUsage for a metric NAME.
    names = [
        attribute.name.removesuffix("Usage").removesuffix("Average")
        for attribute in JOB_ATTRIBUTES
        if attribute not in FORWARDED_BY_HTCONDOR
    ]
    return ", ".join(f"PEAK:{name}" for name in names)
