"""Checks of the installed configuration, for the warnings of `configure` and for `diagnose`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from condor_gpu_monitor.admin.configure.drop_ins import COURIER_DAEMON, PACKAGE, program
from condor_gpu_monitor.common.idle_policy import EXEMPT_KNOB, RULES
from condor_gpu_monitor.node.startd.config import CRON_JOB, read_config
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

_CHECKED = "GPU_MONITOR|STARTD_CRON_|GPU_COURIER|DAEMON_LIST$|GPU_LEASES_ALLOW|START$|CLAIM_WORKLIFE$"
# By knob that the leases' drop-in adds to: the attribute that it adds, and the remedy where that is missing.
_LEASE_KNOBS = {
    "START": ("GPUsLeaseRefuses", "add `&& $(GPU_LEASES_ALLOW)` to it"),
    "CLAIM_WORKLIFE": ("GPUsLeaseClosesClaim", "set only CLAIM_WORKLIFE, in a file that is read before ours"),
}
_SECONDS = [knob for rule in RULES for knob in (rule.mark_knob, rule.hold_knob)]


def policy_complaints(knobs: Mapping[str, str]) -> Iterator[str]:
    """What is wrong with the idle policy's knobs, which the startd pastes into expressions unchecked."""
    for name in filter(knobs.get, (*_SECONDS, EXEMPT_KNOB)):
        import classad2

        try:
            expression = classad2.ClassAd(f"[ Value = ({knobs[name]}) ]")
            value = expression.eval("Value")
        except Exception:  # The bindings' exceptions differ from version to version.
            value = None
        if name in _SECONDS and (value is None or isinstance(value, (str, bool))):
            yield f"{name} = {knobs[name]!r} must be a number of seconds; the idle policy can't work"
        elif value is None:
            yield f"{name} = {knobs[name]!r} is not a ClassAd expression; the idle policy can't work"


def closed_to_others(path: str) -> str | None:
    """The first part of `path` that user condor can't pass, where it isn't the owner."""
    parts = [*reversed(Path(path).resolve().parents), Path(path).resolve()]
    closed = (
        part
        for part in parts
        if part.exists() and part.stat().st_uid == 0 and not part.stat().st_mode & 0o001
    )
    return next(map(str, closed), None)


def warnings(check_effect: bool) -> list[str]:
    """What will keep the installed configuration from working."""
    found = []
    closed = closed_to_others(program()) or closed_to_others(sys.executable) or closed_to_others(str(PACKAGE))
    if closed and os.geteuid() == 0:
        found.append(
            f"user condor can't enter {closed}, so the startd can't run the monitor. Install it under /opt"
        )
    try:
        config = read_config(_CHECKED) if check_effect else None
    except ToolError as error:
        return [*found, str(error)]
    if config is None:
        return found
    if not config.get("STARTD_CRON_GPUs_MONITOR_EXECUTABLE"):
        found.append(
            "the node's configuration lacks the line `use feature : GPUs`, which switches the monitor on"
        )
    elif config.get("GPU_MONITOR") != program() or CRON_JOB not in config.words("STARTD_CRON_JOBLIST"):
        found.append("a later file overrides our settings; condor_gpu_monitor diagnose names it")
    daemons = config.words("DAEMON_LIST")
    if config.get("GPU_COURIER_IF_NEEDED") and "STARTD" in daemons and COURIER_DAEMON not in daemons:
        found.append(f"add $(GPU_COURIER_IF_NEEDED) to DAEMON_LIST in {config.place('DAEMON_LIST')}")
    for name in config.knobs if config.get("GPU_LEASES_ALLOW") else ():
        knob = re.sub(r"^SLOT(_TYPE_)?\d+_", "", name)
        if knob in _LEASE_KNOBS and config.get(name):
            attribute, remedy = _LEASE_KNOBS[knob]
            # A dump has only the first line of a value that has several.
            if attribute not in run_tool(["condor_config_val", "-subsystem", "STARTD", name]):
                found.append(f"{name} in {config.place(name)} leaves out the leases: {remedy}")
    return [*found, *config.settings()[1], *policy_complaints(config.knobs)]
