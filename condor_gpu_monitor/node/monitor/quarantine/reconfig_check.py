"""Checks that a reconfig is safe. It loads all that is on disk, and a bad value ends the startd's jobs."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

# At a reconfig, a startd that can't parse one of these exits, and so ends its jobs.
_POLICY = (
    "START|RANK|IS_?OWNER|CPU_?BUSY|SLOT_?WEIGHT|CLAIM_WORKLIFE|MAXJOBRETIREMENTTIME|MACHINEMAXVACATETIME|"
    "(SUSPEND|CONTINUE|PREEMPT|KILL|WANT_SUSPEND|WANT_VACATE)(_VANILLA)?|WANT_HOLD(_REASON|_SUBCODE)?|"
    "PERIODIC_CHECKPOINT|RUNBENCHMARKS|(START|EVICT)_BACKFILL|FETCHWORKDELAY|(UN)?HIBERNATE"
)
# Unlike `read_config`, it keeps all of a value that has several lines.
_WHOLE_VALUE = re.compile(r"^[\w.]+ (?:=(.*?)|@=(\w+)(.*?)\n@\2)\n # at: ", re.MULTILINE | re.DOTALL)
_SUMMARY_ITEM = re.compile(
    r"^(?:# from (.*?)$|([\w.]+) (?:=(.*?)$|@=(\w+)(.*?)\n@\4$))", re.MULTILINE | re.DOTALL
)
_HARMLESS_VALUE = re.compile(r"true|false|[1-9]\d{0,8}", re.IGNORECASE)


class _Knob(NamedTuple):
    value: str  # before macros are expanded
    source: str  # a file, a command, or a name such as <Environment>


def check_reconfig(config: NodeConfig, address: str) -> None:
    """Raise ToolError if a reconfig might end the startd at `address`."""
    name, tool = config.local_name, config.tool("condor_config_val")
    on_disk = [tool, "-subsystem", "STARTD", *(("-local-name", name) if name else ())]
    try:
        dump = run_tool([*on_disk, "-verbose", "-dump", "-expand", _policy_pattern(name)])
        values = {(line or lines).strip() for line, _, lines in _WHOLE_VALUE.findall(dump)} - {""}
        # This sorts no ads, but it parses each key as the startd would. The space keeps a minus from a flag.
        keys = [word for value in sorted(values) for word in ("-sort", f" {value}")]
        run_tool([config.tool("condor_status"), "-ads", "/dev/null", "-json", *keys])
        written = run_tool([*on_disk, "-summary"])
    except ToolError as error:
        raise ToolError(f"no reconfig while the configuration on disk is faulty: {error}") from None
    loaded = run_tool([tool, "-startd", "-address", address, "-summary"])
    # A daemon writes its address file anew at each reconfig.
    loaded_at = _changed_at(config.get(f"{name}.STARTD_ADDRESS_FILE".lstrip(".")), 0.0)
    if edits := unchecked_edits(loaded, written, name, loaded_at):
        raise ToolError(
            "no reconfig while an edit that the startd has not loaded may be unfinished: "
            f"{'; '.join(edits[:3])}. Run condor_reconfig once it is right"
        )


def unchecked_edits(loaded: str, written: str, local_name: str, loaded_at: float) -> list[str]:
    """Name each edited knob whose new value we can't tell to be safe, with its file.

    `loaded` and `written` are `condor_config_val -summary` of the startd and of the disk. `loaded_at` is the
    Unix time of the startd's last reconfig.
    """
    before, after = _parse_summary(loaded, local_name), _parse_summary(written, local_name)
    edits = []
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name), after.get(name)
        knobs = [knob for knob in (new, old) if knob]
        if (old and new and old.value == new.value) or _HARMLESS_VALUE.fullmatch(knobs[0].value):
            continue
        # The policy has been parsed, and our own knobs reach the startd only through that.
        if name.startswith("GPU_MONITOR_") or re.match(_policy_pattern(local_name), name, re.IGNORECASE):
            continue
        # The environment, or a command's output, may differ between the startd and us with no edit.
        if any(knob.source.startswith("<") or knob.source.endswith("|") for knob in knobs):
            continue
        if files := [knob.source for knob in knobs if _changed_at(knob.source, loaded_at) >= loaded_at - 1]:
            edits.append(f"{name} in {files[0]}")
    return edits


def _policy_pattern(local_name: str) -> str:
    return rf"^((STARTD|{re.escape(local_name or 'STARTD')})\.)?(SLOT(_TYPE_)?\d+_)?({_POLICY})$"


def _changed_at(path: str, if_missing: float) -> float:
    try:
        return os.stat(path).st_ctime
    except OSError:
        return if_missing


def _parse_summary(text: str, local_name: str) -> dict[str, _Knob]:
    """The knobs that count for the startd, by their names in capitals and without a prefix."""
    found, source = {}, ""
    for heading, name, line, _, lines in _SUMMARY_ITEM.findall(text):
        source = heading.strip() or source
        if name:
            found[name.upper()] = _Knob(" ".join((line or lines).split()), source)
    return {
        name.removeprefix(prefix): knob
        for prefix in ("", "STARTD.", f"{local_name.upper()}.")
        for name, knob in found.items()
        if name.startswith(prefix) and "." not in name.removeprefix(prefix)
    }
