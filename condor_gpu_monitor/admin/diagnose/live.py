"""Checks the running monitor, and what the startd has from it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

from condor_gpu_monitor import __version__
from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.common.host import proc, system
from condor_gpu_monitor.common.model import OK
from condor_gpu_monitor.node.snapshot import Snapshot, describe_internal_errors, is_current
from condor_gpu_monitor.node.startd.slots import Slots

SLOT_ATTRIBUTES = ("Name", "AssignedGPUs", "GPUsHealth", "GPUsMonitorUpdated")
_SLOT_AD_AGE = 120
_JOB_FOUND_WITHIN = 15
_SPACE = "free disk space, or make GPU_MONITOR_STATE_DIR writable for the monitor's user"
# A fresh probe finds the other causes of an unfit GPU.
_SEEN_OVER_TIME = "xid", "slowdown"
# By subject, the monitor's own problems that a fresh probe doesn't show.
_PROBLEMS = {
    "state folder": ("cannot-write", _SPACE),
    "state.json": ("cannot-write", _SPACE),
    "snapshot.json": ("cannot-write", _SPACE),
    "store": ("store", _SPACE),
    "stdout": ("startd-silent", "see StartLog: the startd is not reading"),
    "startd access": ("startd-silent", "let user condor READ from the startd on this host"),
    "startd": ("startd-silent", "let user condor READ from the startd on this host"),
    "quarantine": (
        "quarantine-blocked",
        "until this is put right, no GPU goes out of matching or comes back",
    ),
    "xid-alarms.json": ("cannot-write", _SPACE),
    "worker": ("worker", "reinstall the package; if that doesn't help, the driver"),
}


def check_monitor(
    snapshot: Snapshot | str, log_file: str | None, healthy_here: set[str]
) -> Iterator[Finding]:
    """Findings on the monitor's snapshot, or on the text that says why there is none.

    `healthy_here` are the ids of the devices that this command could read.
    """
    log = log_file or system.MONITOR_LOG
    logs = f"read {log}" + " and StartLog" * bool(log_file)
    if isinstance(snapshot, str):
        # The startd never tries again a program that it once failed to start.
        start = "run condor_reconfig, or if that fails, condor_restart -startd" if log_file else "start it"
        yield fail("monitor", "monitor-down", f"the monitor is not running: {snapshot}", f"{logs}; {start}")
        return
    age, pid = time.time() - snapshot["time"], snapshot["pid"]
    if not is_current(snapshot["time"], time.time()):
        state = f"process {pid} is hung or can't write" if proc.stat(pid) else "it is not running"
        message = f"the monitor's snapshot is {abs(age):.0f} s {'old' if age > 0 else 'ahead'}: {state}"
        yield fail(
            "monitor",
            "monitor-down",
            message,
            f"{logs}; free disk space, or kill a hung monitor so that it is started anew",
        )
        return
    if errors := describe_internal_errors(snapshot):
        fix = f"report this bug, with the traceback in {log}; the count ends when the monitor restarts"
        yield fail("monitor", "internal-error", errors, fix)
    if snapshot["paused"]:
        yield fail("monitor", "paused", "the monitor is paused", "run `condor_gpu_monitor resume`")
        return
    yield ok("monitor", f"process {pid} is running, with {len(snapshot['runs'])} GPU jobs")
    if snapshot["program_version"] != __version__:
        yield note("monitor", f"it is version {snapshot['program_version']}, and this command {__version__}")
    for subject, cause in snapshot["problems"].items():
        if subject == "shutdown":
            yield note("monitor", cause)
        elif subject in _PROBLEMS:
            code, fix = _PROBLEMS[subject]
            yield fail("monitor", code, f"{subject}: {cause}", fix)
    seen = {device["id"]: device for device in snapshot["devices"]}
    unread = [name for name in sorted(healthy_here) if name not in seen or seen[name]["health"] != OK]
    if unread:
        causes = {seen[name]["error"] for name in unread if name in seen} or {
            s["error"] for s in snapshot["sources"].values()
        }
        said = "; ".join(sorted(filter(None, causes)))
        message = f"it can't read {', '.join(unread)}, though this command can: {said}"
        yield fail(
            "monitor",
            "monitor-blind",
            message,
            "give user condor, and the startd's environment, access to the driver",
        )
    for device in snapshot["devices"]:
        label, unfit = f"{device['model']} ({device['id']})", device.get("unfit")
        if unfit and unfit["code"] in _SEEN_OVER_TIME and not device["parent_id"]:
            yield fail(
                "monitor", "gpu-unfit", f"{label} should get no new job: {unfit['cause']}", unfit["remedy"]
            )
        if device["xids"]:
            yield note("monitor", f"{label} has had Xids {device['xids']}")
        for context in device["stale_contexts"]:
            holder = f"process {context['pid']} of {context['owner']}"
            yield note("monitor", f"{holder} holds {label} outside any job")


def check_jobs_are_seen(slots: Slots, snapshot: Snapshot) -> Iterator[Finding]:
    """Each GPU job that has run for a while must be known to the monitor."""
    jobs = [*snapshot["runs"], *(job for device in snapshot["devices"] for job in device["jobs"])]
    seen = {job["global_job_id"] for job in jobs}
    for slot in slots.slots:
        is_settled = snapshot["time"] - (slot.job_start or snapshot["time"]) > _JOB_FOUND_WITHIN
        if (
            slot.job
            and slot.job.global_job_id not in seen
            and is_settled
            and slot.job_pid
            and proc.stat(slot.job_pid)
        ):
            message = f"job {slot.job.job_id} has GPUs in {slot.name}, but the monitor is not measuring it"
            yield fail("monitor", "job-unseen", message, "read GPUMonitorLog, and run condor_reconfig")


def check_slot_ads(ads: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    updated = (ad.get("gpusmonitorupdated") for ad in ads)
    waiting = [
        str(ad.get("name"))
        for ad, then in zip(ads, updated)
        if not isinstance(then, int) or time.time() - then > _SLOT_AD_AGE
    ]
    if waiting:
        yield note("slots", f"not yet refreshed by the monitor: {', '.join(waiting)}")
    elif ads:
        yield ok("slots", f"the monitor's figures are in all {len(ads)} GPU slot ads")
