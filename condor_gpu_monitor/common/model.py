"""The values that pass between the parts, and the table of metrics.

They are named tuples because the worker pickles them each poll and `dataclasses` is a heavy import.
Times are seconds on `clock.now()`, unless a name says `wall`. Memory is in MiB.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

MIB = 1024 * 1024

# A device under this utilization is idle.
IDLE_BELOW = 0.05
# No board draws this much.
MOST_WATTS = 10000
# A timeline that would have more steps joins them in pairs.
MOST_STEPS = 96


class Metric(NamedTuple):
    unit: str
    description: str


METRICS: dict[str, Metric] = {
    "utilization": Metric("ratio", "Part of the time in which any kernel ran"),
    "memory_activity": Metric("ratio", "Part of the time in which memory was read or written"),
    "graphics_activity": Metric("ratio", "Part of the time in which any engine was active"),
    "sm_activity": Metric("ratio", "Part of the multiprocessors that were busy"),
    "sm_occupancy": Metric("ratio", "Resident warps over the most that fit"),
    "tensor_activity": Metric("ratio", "Activity of any tensor pipe"),
    "bandwidth": Metric("ratio", "Part of the memory bandwidth in use"),
    "integer_activity": Metric("ratio", "Activity of the integer pipe"),
    "dfma_activity": Metric("ratio", "Activity of the DFMA tensor pipe"),
    "hmma_activity": Metric("ratio", "Activity of the HMMA tensor pipe"),
    "imma_activity": Metric("ratio", "Activity of the IMMA tensor pipe"),
    "fp64_activity": Metric("ratio", "Activity of the FP64 pipe"),
    "fp32_activity": Metric("ratio", "Activity of the FP32 pipe"),
    "fp16_activity": Metric("ratio", "Activity of the FP16 pipe"),
    "pcie_tx": Metric("bytes/s", "Data sent over PCIe"),
    "pcie_rx": Metric("bytes/s", "Data received over PCIe"),
    "nvlink_tx": Metric("bytes/s", "Data sent over NVLink"),
    "nvlink_rx": Metric("bytes/s", "Data received over NVLink"),
    "memory_used": Metric("MiB", "Memory in use, without the driver's reserve"),
    "memory_free": Metric("MiB", "Memory that can still be allocated"),
    "memory_reserved": Metric("MiB", "Memory that the driver keeps for itself"),
    "memory_total": Metric("MiB", "All memory, the reserve included"),
    "power": Metric("W", "Power that the board draws"),
    "energy": Metric("J", "The board's energy counter, which restarts with the driver"),
    "temperature": Metric("C", "Temperature of the chip"),
    "sm_clock": Metric("MHz", "Clock of the multiprocessors"),
    "ecc_uncorrected": Metric("count", "Uncorrected ECC errors since the driver loaded"),
    "memory_temperature": Metric("C", "Temperature of the memory"),
    "power_instant": Metric("W", "Power that the board drew at one instant"),
    "pcie_replays": Metric("count", "PCIe packets that had to be sent again"),
    "remapped_corrected": Metric("rows", "Rows of memory that were replaced after corrected errors"),
    "remapped_uncorrected": Metric("rows", "Rows of memory that were replaced after uncorrected errors"),
    "remap_pending": Metric("flag", "1 while the replacement of a row waits for a reset"),
    "remap_failed": Metric("flag", "1 if a row of memory could not be replaced"),
    "recovery_action": Metric("code", "What the driver asks for: 0 nothing, 1 or 4 a reset, 2 a reboot"),
    "clock_events": Metric("code", "NVML's bits for why the clock is below its highest"),
    "throttle_power_cap": Metric("ratio", "1 while the power limit holds the clock down"),
    "throttle_thermal": Metric("ratio", "1 while heat holds the clock down"),
    "throttle_hardware": Metric("ratio", "1 while the hardware brakes, against heat or a fault of power"),
}

# The bits of "clock_events" behind each. The hardware's brake against heat is in two of them.
THROTTLES = {"throttle_power_cap": 0x4, "throttle_thermal": 0x60, "throttle_hardware": 0xC8}

# What a source may leave to a check-up, about every 25 s. They are the board's, never a slice's.
CHECKED_UP = tuple(METRICS)[tuple(METRICS).index("temperature") :]

# The profiling counters that each job gets.
JOB_COUNTERS = "sm_activity", "sm_occupancy", "tensor_activity", "bandwidth"

# A device's health.
OK = "ok"
LOST = "lost"
HUNG = "hung"
FAILING = "failing"
NO_DRIVER = "no-driver"
PAUSED = "paused"
STARTING = "starting"  # only a driver, never a device


class Span(NamedTuple):
    """A metric's mean over an interval."""

    start: float
    end: float
    value: float


class Device(NamedTuple):
    """What stays the same about a GPU or a slice of one."""

    id: str  # the UUID, or another name that outlasts a restart
    model: str
    vendor: str  # "nvidia", "amd" or "intel"
    number: int | None = None  # the vendor's index; a slice has its parent's
    minor: int | None = None
    pci_address: str | None = None  # as sysfs spells it: 0000:3b:00.0
    driver_version: str | None = None
    memory_total: float | None = None
    share: float = 1.0  # a slice's part of its parent's compute
    parent_id: str | None = None
    profile: str | None = None  # a slice's kind: 3g.40gb
    instance_id: int | None = None  # a MIG slice's GPU instance
    partitioned: bool = False  # jobs get its slices, never the device itself
    aliases: tuple[str, ...] = ()  # HTCondor ids that name it, beside `id` and its short form
    max_sm_clock: float | None = None
    max_memory_temperature: float | None = None  # the most that its maker allows

    @property
    def idle_memory(self) -> float:
        """The most MiB that the driver uses on the idle device. A MIG slice has 36 for each seventh."""
        return 64 + (260 * self.share if self.parent_id and self.vendor == "nvidia" else 0)


class GpuProcess(NamedTuple):
    pid: int
    memory: float | None
    # Its weight in the device's busy time since the last reading. None where the driver can't say.
    busy: float | None = None
    # An MPS client, whose work the driver charges to the MPS server.
    mps_client: bool = False


class Clock(NamedTuple):
    """A board's clock at one moment."""

    events: int  # as in the metric "clock_events"
    mhz: float | None


class Reading(NamedTuple):
    """One poll of one device. What was not measured is absent."""

    device_id: str
    time: float
    # By metric, the time since the last reading, in order and never overlapping an earlier span.
    # Jobs are charged from "utilization", "power" (a slice gives its board's) and JOB_COUNTERS.
    spans: Mapping[str, tuple[Span, ...]] = {}
    gauges: Mapping[str, float] = {}
    processes: tuple[GpuProcess, ...] | None = None  # None where they can't be listed
    source: str = ""  # where utilization comes from: "nvml", "gpm", "dcgm", "amdgpu", "drm"
    # By metric, a code from docs/attributes.md for why it is missing or doubtful.
    reasons: Mapping[str, str] = {}
    health: str = OK
    error: str | None = None  # the cause, in words, of a health other than OK
    xids: tuple[int, ...] = ()
    new_ecc_errors: int = 0
    lists_only_jobs: bool = False  # `processes` lacks those that descend from no starter
    ecc_gap_start: float | None = None  # `new_ecc_errors` include those of a gap in the readings from then on
    # The device's memory is a NUMA node, so "memory_used" has file cache in it. Trust only `processes`.
    memory_holds_cache: bool = False
    checked_up: bool = False  # `gauges` has all of CHECKED_UP that the board gives. They hold until the next
    clock: Clock | None = None  # of a check-up; a slice has its board's
    # The ways in which a board's driver misleads at present, as docs/health.md lists them. A reading of the
    # memory alone has None.
    quirks: Mapping[str, float] | None = None

    def unlisted_memory(self) -> float | None:
        """MiB that the device has in use beyond its processes' own figures. None if either is unknown."""
        used = self.gauges.get("memory_used")
        if used is None or self.processes is None:
            return None
        sizes = [process.memory for process in self.processes if process.memory is not None]
        return max(0.0, used - sum(sizes)) if len(sizes) == len(self.processes) else None

    def is_steady(self, before: Reading | None) -> bool:
        """Whether memory and processes are as in `before`.

        They come from two calls, so only an unchanged pair says how much memory is unlisted.
        """
        if before is None or before.gauges.get("memory_used") != self.gauges.get("memory_used"):
            return False
        return [p[:2] for p in before.processes or () if p.memory] == [
            p[:2] for p in self.processes or () if p.memory
        ]


class Expectation(NamedTuple):
    """The utilization that a device is expected to have, and by how many busy seconds it may deviate."""

    utilization: float
    slack_seconds: float


class ProcessId(NamedTuple):
    """A process's pid and start time, which tell it from a later one with the same pid."""

    pid: int
    started: float


class SlotJob(NamedTuple):
    global_job_id: str
    job_id: str
    owner: str
    slot: str
    backfill: bool = False


class Origin(NamedTuple):
    """Where a process on a GPU comes from. For one that can't be traced, every field is empty."""

    run: str | None = None  # the run that parentage, session or cgroup ties it to
    started: float | None = None
    uid: int | None = None
    container: str | None = None
    name: str | None = None

    @property
    def mps_server(self) -> bool:
        return self.name is not None and self.name.startswith("nvidia-cuda-mps")


class RunIdentity(NamedTuple):
    """The facts about a run by which its processes are told from foreign ones."""

    run: str
    start: float
    uid: int | None = None
    container: str | None = None


class ThrottledFractions(NamedTuple):
    """The fractions of a run in which its device was throttled, by cause."""

    looks: int  # how many these rest on
    heat: float
    power_brake: float
    power_cap: float
    mhz: float | None  # the mean clock under the first two


class IdlePeriod(NamedTuple):
    """The time up to now in which a run's GPU has been idle on average."""

    since: float
    seconds: float = 0.0  # measured ones
    busy_seconds: float = 0.0
    recent_work: float = 0.0  # the latest busy seconds that idle time has not yet outweighed


class DeviceUsage(NamedTuple):
    """A run's figures for one of its devices."""

    condor_id: str
    device: Device | None
    share: float
    average: float | None
    memory: float | None
    counters: Mapping[str, float]
    energy: float | None
    source: str
    main_reason: str | None  # for the average or the peak
    reasons: tuple[str, ...]
    xids: tuple[int, ...]
    ecc_errors: int
    memory_gap: float | None = None  # the longest wait between two looks at memory, if over 2 s
    throttled: ThrottledFractions | None = None  # None if it was never seen to be


class RunUsage(NamedTuple):
    """A run's figures. docs/attributes.md defines them."""

    start: float
    seconds: float
    final: bool
    average: float | None
    memory: float | None
    recent: float | None
    counters: Mapping[str, float | None]
    energy: float | None
    idle_seconds: float | None
    coverage: float
    idle_since: float | None
    reason: str | None
    devices: tuple[DeviceUsage, ...]
    suspended_seconds: float = 0.0  # not a part of `seconds`
    mostly_idle: Sequence[IdlePeriod | None] = ()  # for each of `devices`


class RunSteps(NamedTuple):
    """A run's timeline. Each sequence has an item for each step, which is None if it wasn't measured."""

    start: float
    seconds: float  # suspensions and gaps included; the last step may be short
    width: float
    gpus: int
    averages: Sequence[float | None]  # summed over the GPUs
    measured: Sequence[float]  # the seconds that each average is of
    memory: Sequence[float | None]  # whole MiB
