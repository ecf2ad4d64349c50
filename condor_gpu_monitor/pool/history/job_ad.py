"""The job attributes from which runs are derived, each with its type and range."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Optional

from msgspec import Meta, defstruct, field, inspect, structs

from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.common.attributes.reading import (
    Amount,
    Date,
    Figures,
    Flag,
    MaybeAmount,
    Text,
    number,
    within,
)
from condor_gpu_monitor.common.model import MOST_STEPS
from condor_gpu_monitor.pool.ads.classads import Ad

# Where an ad comes from. Of two ads of one run, the higher is the better.
QUEUED, EPOCH, FINISHED = range(3)
# Values of `JobStatus`. A job has a slot while it runs, transfers output or is suspended.
IDLE, REMOVED, COMPLETED, HELD = 1, 3, 4, 5
HOLDING_A_SLOT = (2, 6, 7)

_ExitCode = Optional[Annotated[float, Meta(ge=-(2**32), le=2**32)]]  # negative on Windows
_Timeline = Optional[Annotated[str, Meta(max_length=10 * MOST_STEPS)]]  # empty where it is damaged


def _named(name: str, default: Any = None) -> Any:
    return field(default=default, name=name.lower())


# Where sites and pilots record the slot's GPUs, for runs on nodes without this monitor. The first counts.
MODEL_ATTRIBUTES = [
    form.format(name).lower()
    for form in ("MachineAttr{}0", "MATCH_{}", "{}0", "{}")
    for name in ("GPUs_DeviceName", "CUDADeviceName", "CUDA0DeviceName", "OCLDeviceName", "GPU_NAMES")
]
SIZE_ATTRIBUTES = ["machineattrgpus_globalmemorymb0", "machineattrcudaglobalmemorymb0"]
# The models of the run before the latest, of the one before that, and so on.
EARLIER_MODEL_ATTRIBUTES = [
    (f"machineattrgpus_devicename{back}", f"machineattrcudadevicename{back}") for back in range(1, 5)
]

if TYPE_CHECKING:
    _WithSlotAttributes = Figures
else:
    _SLOT_ATTRIBUTES = [
        *((name, Text, None) for names in (MODEL_ATTRIBUTES, *EARLIER_MODEL_ATTRIBUTES) for name in names),
        *((name, MaybeAmount, None) for name in SIZE_ATTRIBUTES),
    ]
    _WithSlotAttributes = defstruct("_WithSlotAttributes", _SLOT_ATTRIBUTES, bases=(Figures,))


class JobAd(_WithSlotAttributes, gc=False):
    """The checked values of a job ad. Dates are Unix times, and 0 where the ad has none."""

    global_job_id: Text = _named("GlobalJobId")
    cluster: MaybeAmount = _named("ClusterId")
    proc: Amount = _named("ProcId", 0)
    owner: Text = _named("Owner")
    user: Text = _named("User")
    group: Text = _named("AcctGroup")
    group_user: Text = _named("AcctGroupUser")
    accounting_group: Text = _named("AccountingGroup")
    project: Text = _named("ProjectName")
    status: MaybeAmount = _named("JobStatus")
    last_status: MaybeAmount = _named("LastJobStatus")
    universe: MaybeAmount = _named("JobUniverse")
    nodes: Amount = _named("MaxHosts", 1)
    routed_to: Text = _named("RoutedToJobId")
    submitted_as: Text = _named("SubmitterGlobalJobId")
    ad_type: Text = _named("MyType")  # see `is_job_ad`
    epoch_type: Text = _named("EpochAdType", "EPOCH")
    starter_status: _ExitCode = _named("StarterExitStatus")  # only in a startd's history

    # These two are as found, since a damaged number differs from none.
    request: Any = _named("RequestGpus", 0)
    provisioned: Any = _named("GpusProvisioned")
    request_expression: Text = _named("RequestGpus_EXPR")  # if it needs a slot to evaluate
    assigned: str = _named("AssignedGPUs", "")
    host: Text = _named("RemoteHost")
    last_host: Text = _named("LastRemoteHost")
    pool: Text = _named("RemotePool")  # only of a job that flocked
    last_pool: Text = _named("LastRemotePool")

    submitted: Date = _named("QDate", 0)
    materialized: Date = _named("JobMaterializeDate", 0)
    first_start: Date = _named("JobStartDate", 0)
    start: Date = _named("JobCurrentStartDate", 0)
    shadow_start: Date = _named("ShadowBday", 0)
    transfer_queued: Date = _named("TransferInQueued", 0)
    transfer_started: Date = _named("TransferInStarted", 0)
    executing: Date = _named("JobCurrentStartExecutingDate", 0)
    vacated: Date = _named("LastVacateTime", 0)
    completed: Date = _named("CompletionDate", 0)
    entered_status: Date = _named("EnteredCurrentStatus", 0)
    epoch_written: Date = _named("EpochWriteDate", 0)
    server_time: Date = _named("ServerTime", 0)
    wall: MaybeAmount = _named("RemoteWallClockTime")
    last_wall: MaybeAmount = _named("LastRemoteWallClockTime")
    suspension: Amount = _named("CumulativeSuspensionTime", 0)
    suspended_since: Date = _named("LastSuspensionTime", 0)
    shadow_starts: Amount = _named("NumShadowStarts", 0)
    job_starts: MaybeAmount = _named("NumJobStarts")
    reconnects: Amount = _named("NumJobReconnects", 0)

    committed: Amount = _named("CommittedTime", 0)
    exits: Amount = _named("NumJobCompletions", 0)
    holds: Amount = _named("NumHolds", 0)
    # HTCondor deletes these two when a run starts, but keeps an earlier run's exit code and signal.
    vacate_code: MaybeAmount = _named("VacateReasonCode")
    hold_code: MaybeAmount = _named("HoldReasonCode")
    last_hold_code: MaybeAmount = _named("LastHoldReasonCode")
    by_signal: Flag = _named("ExitBySignal")
    exit_signal: MaybeAmount = _named("ExitSignal")
    exit_code: _ExitCode = _named("ExitCode")
    success_code: _ExitCode = _named("JobSuccessExitCode", 0)

    timeline: _Timeline = _named(declared.TIMELINE.key)

    @property
    def requested(self) -> float:
        """The number of GPUs that the job asks for, or 0."""
        return within(self.request, 1e15) or 0

    def source_and_time(self) -> tuple[int, float]:
        """Where the ad comes from, and about when it was recorded; 0 if it doesn't say."""
        if self.epoch_written:
            return EPOCH, self.epoch_written
        if self.status in (COMPLETED, REMOVED, None):
            # Its ServerTime is one that the job router or a remote submit copied.
            return FINISHED, self.entered_status or self.completed
        return QUEUED, self.server_time or self.entered_status or self.completed


def _value_type(field_type: inspect.Type) -> type:
    first = field_type.types[0] if isinstance(field_type, inspect.UnionType) else field_type
    return {inspect.StrType: str, inspect.BoolType: bool, inspect.StructType: dict}.get(type(first), float)


# All that runs are derived from, by lower-case name, with the type of each: float, str, bool or dict.
SOURCE_ATTRIBUTES = {it.encode_name: _value_type(it.type) for it in inspect.type_info(JobAd).fields}  # type: ignore[attr-defined]
# Without the timeline, which is as long as all the others together and is read only on request.
ATTRIBUTES = [name for name in SOURCE_ATTRIBUTES if name != declared.TIMELINE.key]
DATE_ATTRIBUTES = {it.encode_name for it in structs.fields(JobAd) if it.type == Date}
# For these a damaged value differs from an absent one, so it is kept as a value that is just as impossible.
_DAMAGED = {
    declared.AVERAGE.key: -1,
    declared.COVERAGE.key: -1,
    "gpusprovisioned": -1,
    "requestgpus": -1,
    declared.DETAIL.key: "",
    declared.TIMELINE.key: "",
}


def is_job_ad(ad: Ad) -> bool:
    """Whether it is a job's ad. A busy slot's ad has some of a job's attributes too, but another MyType."""
    has_job = "clusterid" in ad or not ad.keys().isdisjoint(
        ("globaljobid", "jobstatus", "remotewallclocktime")
    )
    return has_job and ad.get("mytype", "Job") in ("Job", "job", "")


def source_values(ad: Ad) -> Ad:
    """The ad's `SOURCE_ATTRIBUTES`, each of its declared type. They give the same runs as the whole ad.

    The one exception to the types is a damaged GPUsDetailUsage, which is an empty string.
    """
    values = {}
    for name, value in ad.items():
        if kind := SOURCE_ATTRIBUTES.get(name):
            if number(value) is not None if kind is float else type(value) is kind:
                values[name] = value
            elif name in _DAMAGED:
                values[name] = _DAMAGED[name]
    return values
