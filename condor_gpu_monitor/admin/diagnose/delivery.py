"""Checks how figures reach a job's .update.ad: from the monitor, the courier or only the startd."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from condor_gpu_monitor.admin.configure import privilege
from condor_gpu_monitor.admin.configure.drop_ins import COURIER_DAEMON
from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.node.monitor.delivery.states import Route
from condor_gpu_monitor.node.snapshot import Snapshot
from condor_gpu_monitor.node.startd.config import NodeConfig, read_config

_WANTED = "GPU_COURIER|DAEMON_LIST$|LVM_|STARTD_ENFORCE_DISK_LIMITS|THINPOOL_"
_WITHOUT = "short jobs get no figures, and the others' stop early (stops-early)"
_CONFIGURE = "run `condor_gpu_monitor configure`, then condor_reconfig"
_NESTED = "set STARTER_NESTED_SCRATCH = true while no job runs"


def nested_scratch_is_sound(version: tuple[int, ...]) -> bool:
    """Whether nested scratch works. Earlier releases give wrong paths under SINGULARITY_TARGET_DIR."""
    if version[:2] == (24, 12):
        return version >= (24, 12, 14)
    return version >= (25, 2, 1) or (25, 0, 2) <= version < (25, 1)


def hides_scratch(config: NodeConfig, version: tuple[int, ...]) -> bool:
    """Whether each job's LVM volume is mounted for its starter alone."""
    hide = config.get("LVM_HIDE_MOUNT").lower() or ("auto" if version >= (24, 3) else "false")
    hides = hide == "auto" or config.is_true("LVM_HIDE_MOUNT")
    return hides and config.is_true("STARTD_ENFORCE_DISK_LIMITS")


def check_delivery(config: NodeConfig, snapshot: Snapshot | None, seconds: float) -> Iterator[Finding]:
    """Findings on the way to a job's file. `snapshot` is that of a running monitor."""
    master = read_config(_WANTED, "MASTER", tool=config.tool("condor_config_val"), seconds=seconds)
    return judge_delivery(config, master, snapshot)


def judge_delivery(config: NodeConfig, master: NodeConfig, snapshot: Snapshot | None) -> Iterator[Finding]:
    route = snapshot.get("delivery") if snapshot else None
    or_nested = f"; or {_NESTED}" if nested_scratch_is_sound(config.version) else ""
    if config.nested_scratch:
        yield ok("job ad", "nested scratch: the monitor appends to each job's .update.ad itself")
        return
    if config.is_true("STARTER_NESTED_SCRATCH"):
        version = ".".join(map(str, config.version))
        yield note("job ad", f"HTCondor {version} ignores STARTER_NESTED_SCRATCH, so scratch is flat")
    if route == Route.DIRECT:
        yield ok(
            "job ad", "flat scratch, not run as root: the monitor appends to each job's .update.ad itself"
        )
        return
    if not config.settings()[0].courier:
        declined = f"flat scratch, and {config.place('GPU_MONITOR_COURIER')} declines the courier"
        fix = f"remove GPU_MONITOR_COURIER = false{or_nested}"
        # The courier reaches a hidden mount through the starter's working folder. The startd does not.
        if hides_scratch(master, config.version):
            message = f"{declined}, and LVM hides each job's folder from the startd: jobs get no figures"
            yield fail("job ad", "hidden-scratch", message, f"{fix}; or set LVM_HIDE_MOUNT = false")
        else:
            yield note("job ad", f"{declined}: {_WITHOUT}", fix)
    elif finding := _courier_fault(master, snapshot):
        yield finding._replace(fix=f"{finding.fix}{or_nested}")
    elif route:
        yield ok("job ad", "flat scratch: the courier, a root process, appends to each job's .update.ad")


def _courier_fault(master: NodeConfig, snapshot: Snapshot | None) -> Finding | None:
    def missing(cause: str, fix: str) -> Finding:
        return fail("job ad", "no-courier", f"flat scratch, and {cause}: {_WITHOUT}", fix)

    safe_place = f"install under /opt, with all of it writable by root alone; {_CONFIGURE}"
    if not master.get(COURIER_DAEMON):
        unsafe = privilege.why_unsafe()
        if unsafe:
            return missing(f"the courier is left out, since {unsafe}", safe_place)
        return missing("the courier is not configured", _CONFIGURE)
    arguments = shlex.split(master.get(f"{COURIER_DAEMON}_ARGS").strip('"'))
    unsafe = privilege.writable_by_others([master.get(COURIER_DAEMON), *arguments[2:3]])
    if unsafe:
        return fail("job ad", "courier-unsafe", f"the courier runs as root, but {unsafe}", safe_place)
    folder = os.path.dirname(master.get(COURIER_DAEMON))
    if shlex.split(master.get(f"{COURIER_DAEMON}_ENVIRONMENT").strip('"')) != [f"PATH={folder}"]:
        message = f"the courier runs as root, but {COURIER_DAEMON}_ENVIRONMENT is not just PATH={folder}"
        return fail("job ad", "courier-unsafe", message, f"remove your own setting of it; {_CONFIGURE}")
    problem = snapshot["problems"].get("courier") if snapshot else None
    if not problem:
        return None
    # Whether the list has it depends on who reads the list, so the knob that puts it there is looked for.
    if "GPU_COURIER_IF_NEEDED" not in master.sources.get("DAEMON_LIST", ""):
        fix = "add $(GPU_COURIER_IF_NEEDED) to that line, then run condor_reconfig"
        return missing(f"DAEMON_LIST lacks the courier in {master.place('DAEMON_LIST')}", fix)
    return missing(f"the courier fails ({problem})", "run condor_reconfig; read MasterLog")
