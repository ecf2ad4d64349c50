"""The one list of the job attributes that runs are derived from, each with its type and range."""

from __future__ import annotations

from typing import Any

from msgspec import field

from condor_gpu_monitor.common.attributes.reading import Amount, Date, Figures, Flag, MaybeAmount, Text

# Where an ad comes from. Of two ads of one run, the higher is the better.
QUEUED, EPOCH, FINISHED = range(3)
# Values of `JobStatus`. A job has a slot while it runs, transfers output or is suspended.
IDLE, REMOVED, COMPLETED, HELD = 1, 3, 4, 5
HOLDING_A_SLOT = (2, 6, 7)


def _named(name: str, default: Any = None) -> Any:
    return field(default=default, name=name.lower())


class JobAd(Figures, gc=False):
    """Dates are Unix times, and 0 where the ad has none."""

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
    routed_to: Any = _named("RoutedToJobId")
    submitted_as: Text = _named("SubmitterGlobalJobId")
    ad_type: Any = _named("MyType")
    epoch_type: Any = _named("EpochAdType", "EPOCH")
    starter_status: Any = _named("StarterExitStatus")  # only in a startd's history

    requested: Amount = _named("RequestGpus", 0)
    request_expression: Text = _named("RequestGpus_EXPR")  # if it needs a slot to evaluate
    provisioned: MaybeAmount = _named("GpusProvisioned")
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
    exit_code: Any = _named("ExitCode")  # negative on Windows
    success_code: Any = _named("JobSuccessExitCode", 0)

    def source_and_time(self) -> tuple[int, float]:
        """Where the ad comes from, and about when it was recorded; 0 if it doesn't say."""
        if self.epoch_written:
            return EPOCH, self.epoch_written
        if self.status in (COMPLETED, REMOVED, None):
            # Its ServerTime is one that the job router or a remote submit copied.
            return FINISHED, self.entered_status or self.completed
        return QUEUED, self.server_time or self.entered_status or self.completed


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

# In lower case. `GPUsTimelineUsage` is read only on request, since it is as long as all of these together.
ATTRIBUTES = [
    *JobAd.__struct_encode_fields__,
    *MODEL_ATTRIBUTES,
    *SIZE_ATTRIBUTES,
    *(name for names in EARLIER_MODEL_ATTRIBUTES for name in names),
]
