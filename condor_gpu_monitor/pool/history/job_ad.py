"""The attributes of a job ad that reports read, each with the values that are believed."""

from __future__ import annotations

from typing import Any

from msgspec import field

from condor_gpu_monitor.common.attributes.reading import Amount, Date, Figures, MaybeAmount, Text

# Where an ad comes from. Of two ads of one run, the higher is the better.
QUEUED, EPOCH, FINISHED = range(3)
# Values of `JobStatus`. A job has a slot while it runs, transfers output or is suspended.
REMOVED, COMPLETED = 3, 4
HOLDING_A_SLOT = (2, 6, 7)


def _named(name: str, default: Any = None) -> Any:
    return field(default=default, name=name.lower())


class JobAd(Figures, gc=False):
    """Dates are Unix times, and 0 where the ad has none."""

    global_job_id: Text = _named("GlobalJobId")
    cluster: MaybeAmount = _named("ClusterId")
    proc: Amount = _named("ProcId", 0)
    owner: Text = _named("Owner")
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
    epoch_type: Any = _named("EpochAdType", "EPOCH")

    requested: Amount = _named("RequestGpus", 0)
    request_expression: Text = _named("RequestGpus_EXPR")  # if it needs a slot to evaluate
    provisioned: MaybeAmount = _named("GpusProvisioned")
    assigned: str = _named("AssignedGPUs", "")
    host: Text = _named("RemoteHost")
    last_host: Text = _named("LastRemoteHost")

    submitted: Date = _named("QDate", 0)
    first_start: Date = _named("JobStartDate", 0)
    start: Date = _named("JobCurrentStartDate", 0)
    shadow_start: Date = _named("ShadowBday", 0)
    completed: Date = _named("CompletionDate", 0)
    entered_status: Date = _named("EnteredCurrentStatus", 0)
    epoch_written: Date = _named("EpochWriteDate", 0)
    server_time: Date = _named("ServerTime", 0)
    wall: MaybeAmount = _named("RemoteWallClockTime")
    last_wall: MaybeAmount = _named("LastRemoteWallClockTime")
    suspension: Amount = _named("CumulativeSuspensionTime", 0)
    suspended_since: Date = _named("LastSuspensionTime", 0)
    shadow_starts: Amount = _named("NumShadowStarts", 0)
    job_starts: Amount = _named("NumJobStarts", 0)
    reconnects: Amount = _named("NumJobReconnects", 0)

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

ATTRIBUTES = [*JobAd.__struct_encode_fields__, *MODEL_ATTRIBUTES, *SIZE_ATTRIBUTES]
