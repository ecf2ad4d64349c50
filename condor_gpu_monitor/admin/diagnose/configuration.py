"""Checks the configuration on disk, and that the starter forwards our attributes to the job's ad."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from condor_gpu_monitor.admin.configure import drop_ins
from condor_gpu_monitor.admin.configure.checks import closed_to_others, policy_complaints
from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.common.attributes.job import NOT_MEASURED
from condor_gpu_monitor.common.host import users
from condor_gpu_monitor.node.startd.config import CRON_JOB, NodeConfig, read_config
from condor_gpu_monitor.node.startd.slots import Slots

_OURS, _STOCK = f"STARTD_CRON_{CRON_JOB}", "STARTD_CRON_GPUS_MONITOR"
_WANTED = "GPU_MONITOR|STARTD_CRON_|STARTER_INITIAL_UPDATE_INTERVAL|STARTD_JOB_ATTRS|CLAIM_WORKLIFE"
_CONFIGURE = "run `condor_gpu_monitor configure`, then condor_reconfig"


def read_knobs(config: NodeConfig, subsystem: str, seconds: float) -> NodeConfig:
    """One daemon's view of the knobs that these checks need."""
    return read_config(_WANTED, subsystem, config.local_name, config.tool("condor_config_val"), seconds)


def _is_ours(program: str) -> bool:
    """Whether `program` is our command, a link to it, or a wrapper script around it."""
    try:
        with open(program, "rb") as file:
            return drop_ins.COMMAND.encode() in file.read(4096)
    except OSError:
        return os.path.basename(program) == drop_ins.COMMAND


def check_configuration(config: NodeConfig, startd: NodeConfig, slots: Slots | None) -> Iterator[Finding]:
    for complaint in *config.settings()[1], *policy_complaints(startd.knobs):
        yield fail("config", "bad-knob", complaint, "correct the knob, then run condor_reconfig")
    program, installed = startd.get("GPU_MONITOR"), is_accounting(startd)
    if not installed and _is_ours(program):
        yield note(
            "config", "GPU_MONITOR is ours, but as a plain replacement: short jobs get no figures", _CONFIGURE
        )
    elif not installed:
        yield fail(
            "config",
            "not-configured",
            f"our configuration is not installed: GPU_MONITOR is {program}",
            _CONFIGURE,
        )
    if not startd.get(f"{_STOCK}_EXECUTABLE"):
        message = "the configuration lacks the line `use feature : GPUs`"
        fix = "add it, then run condor_restart -startd"
        if slots and slots.slots:
            # The startd has found its GPUs unasked, so it needs no restart.
            fix = "add `use feature : GPUsMonitor`, then run condor_reconfig"
        yield fail("config", "no-feature", message, fix)
    elif installed:
        yield from _check_our_job(startd)
    # 23.9 blanks a backfill slot's ids at a reconfig, so one slot without them is no sign.
    if slots and slots.slots and not any(slot.gpu_ids for slot in slots.slots):
        message = (
            "slots have GPUs but no AssignedGPUs, so no one can tell which GPU a job has (unknown-device)"
        )
        fix = "remove the bare count in MACHINE_RESOURCE_GPUs, or list ids there; run condor_restart -startd"
        yield fail("config", "bare-count", message, fix)


def _check_our_job(startd: NodeConfig) -> Iterator[Finding]:
    program = startd.get(f"{_STOCK}_EXECUTABLE")
    through_shell = startd.get(f"{_OURS}_EXECUTABLE") == "/bin/sh" and program in startd.get(f"{_OURS}_ARGS")
    knobs = ["GPU_MONITOR", f"{_STOCK}_EXECUTABLE", *[f"{_OURS}_EXECUTABLE"] * (not through_shell)]
    displaced = next((name for name in knobs if not _is_ours(startd.get(name))), None)
    wrong = [
        name
        for name, right in {
            "STARTD_CRON_JOBLIST": CRON_JOB in startd.words("STARTD_CRON_JOBLIST"),
            f"{_OURS}_MODE": startd.get(f"{_OURS}_MODE").lower() == "waitforexit",
            f"{_OURS}_ENV": "GPU_MONITOR_ACCOUNTING=1" in startd.get(f"{_OURS}_ENV"),
            f"{_OURS}_METRICS": not startd.get(f"{_OURS}_METRICS"),
            f"{_STOCK}_MODE": startd.get(f"{_STOCK}_MODE").lower() == "ondemand",
        }.items()
        if not right
    ]
    if displaced:
        wrong.insert(0, displaced)
    for name in wrong:
        subject = name if name == "GPU_MONITOR" or name != displaced else f"GPU_MONITOR, through {name},"
        message = f"{subject} is overridden to {startd.get(name)!r} in {startd.place(name)}"
        yield fail("config", "overridden", message, "remove that line, then run condor_reconfig")
    closed = closed_to_others(program) if os.path.exists(program) else None
    if displaced:
        return
    if not os.access(program, os.X_OK) or closed:
        cause = f"user condor can't enter {closed}" if closed else "it is missing or not executable"
        yield fail(
            "config",
            "program-missing",
            f"the startd can't run {program}: {cause}",
            f"install under /opt; {_CONFIGURE}",
        )
    elif not wrong:
        yield ok("config", f"GPU_MONITOR is {program}, set in {startd.place('GPU_MONITOR')}")


def is_accounting(startd: NodeConfig) -> bool:
    return f"{_OURS}_MODE" in startd.knobs


def check_way_to_job_ad(startd: NodeConfig, starter: NodeConfig) -> Iterator[Finding]:
    forwarded = set()
    for job in starter.words("STARTD_CRON_JOBLIST"):
        for metric in starter.words(f"STARTD_CRON_{job}_METRICS"):
            name = metric.partition(":")[2]
            forwarded |= {f"{name}USAGE", f"{name}AVERAGEUSAGE", f"RECENT{name}USAGE"}
    dropped = [name for name in NOT_MEASURED if name.upper() not in forwarded]
    if dropped:
        places = ", ".join(
            dict.fromkeys(
                map(starter.place, ("STARTD_CRON_JOBLIST", f"{_OURS}_METRICS", f"{_STOCK}_METRICS"))
            )
        )
        message = f"the starter won't forward {', '.join(dropped)}"
        yield fail(
            "job ad",
            "not-forwarded",
            message,
            f"undo the change to its cron job list or metrics in: {places}",
        )

    interval, knob = starter.get("STARTER_INITIAL_UPDATE_INTERVAL"), "STARTER_INITIAL_UPDATE_INTERVAL"
    if interval != "0":
        message = f"{knob} is {interval} in {starter.place(knob)}, so jobs of under a second get no figures"
        yield note("job ad", message, "remove that line, then run condor_reconfig")
    if "JOBPID" not in startd.words("STARTD_JOB_ATTRS"):
        place = startd.place("STARTD_JOB_ATTRS")
        message = f"STARTD_JOB_ATTRS lacks JobPid in {place}, so a job's process is guessed"
        yield note("job ad", message, "start that line's value with $(STARTD_JOB_ATTRS)")
    if startd.get("STARTD_CRON_AUTOPUBLISH").lower() in ("always", "if_changed"):
        place = startd.place("STARTD_CRON_AUTOPUBLISH")
        message = f"STARTD_CRON_AUTOPUBLISH in {place} makes each of the monitor's ads a collector update"
        message += ", which with flat scratch writes in every job's folder"
        yield note("job ad", message, "set it to Never, if no other cron job needs it")
    if _hides_processes():
        fix = "add user condor to the group of /proc's gid= option"
        yield fail("job ad", "hidepid", "/proc is mounted with hidepid, so the monitor can't see jobs", fix)

    if not any("cgroup" in line for line in _mounts()):
        yield note("job ad", "no cgroups: a job's detached processes are traced by session and user only")


def _mounts() -> list[str]:
    return Path("/proc/mounts").read_text(errors="replace").splitlines()


def _hides_processes() -> bool:
    options = [line.split()[3] for line in _mounts() if line.split()[1:3] == ["/proc", "proc"]][-1:]
    settings = dict(option.partition("=")[::2] for option in "".join(options).split(","))
    if settings.get("hidepid", "off") in ("0", "off"):
        return False
    return not users.is_in_group("condor", int(settings.get("gid", 0)))
