"""The GPUs that are in quarantine, and whether one could be. The startd is asked, so no monitor is needed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.node.monitor.quarantine import SWITCH
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, in_words, why_overridden
from condor_gpu_monitor.node.monitor.quarantine.verdicts import stale_limit
from condor_gpu_monitor.node.startd.config import NodeConfig, read_config
from condor_gpu_monitor.node.startd.tools import ToolError

_CHECK = "offline"


def check_quarantine(config: NodeConfig, seconds: float) -> Iterator[Finding]:
    if not config.is_true(SWITCH):
        return
    if complaint := stale_limit(config.knobs)[1]:
        yield fail("config", "bad-knob", complaint, "correct the knob, then run condor_reconfig")
    if cause := why_overridden(config):
        yield fail("config", "overridden", cause, "add that to it, then run condor_reconfig")
    offline = OfflineList(config, seconds=seconds)
    try:
        entries = offline.read()
        if offline.has_runtime_config():
            yield from _check_settable_lists(config)
    except ToolError as error:
        yield note(_CHECK, f"the startd doesn't say which GPUs are in quarantine: {error}")
        return
    clear = "condor_gpu_monitor quarantine clear" + f" --local-name {config.local_name}" * bool(
        config.local_name
    )
    for entry in entries:
        fix = f"cure the cause, and the monitor returns it; or, if it is well, run `{clear}`"
        yield fail(_CHECK, "quarantined", f"in quarantine: {in_words(entry)}", fix)
    if not entries:
        yield ok(_CHECK, "no GPU is in quarantine")


def _check_settable_lists(config: NodeConfig) -> Iterator[Finding]:
    """Name the lists that a startd obeys only because it was started with runtime configuration on."""
    tool = config.tool("condor_config_val")
    startd = read_config("SETTABLE_ATTRS_|ENABLE_RUNTIME_CONFIG", "STARTD", config.local_name, tool)
    lists = [
        name for name in startd.knobs if re.match("(STARTD_)?SETTABLE_ATTRS_", name) and startd.get(name)
    ]
    if lists and not startd.is_true("ENABLE_RUNTIME_CONFIG"):
        yield note(
            "config",
            f"the startd was started with runtime configuration on, so it obeys {', '.join(lists)}",
            "run condor_restart -startd -peaceful",
        )
