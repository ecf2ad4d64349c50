"""The quarantine switches on the startd's runtime configuration, which would wake the site's lists too."""

from __future__ import annotations

import re
from collections.abc import Iterator

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.startd.config import NodeConfig, read_config
from condor_gpu_monitor.node.startd.tools import ToolMissing

KNOBS = "SETTABLE_ATTRS_|ENABLE_RUNTIME_CONFIG"
NOTICE = (
    "The quarantine needs one restart of the startd. After that, each GPU that goes out or comes back is a "
    "reconfig of the startd, which loads the configuration on disk, and with flat scratch writes once in "
    "each running job's folder."
)
UNCHECKED = (
    "The quarantine enables the startd's runtime configuration, and it was not checked which SETTABLE_ATTRS "
    "lists of yours that wakes: run `condor_config_val -subsystem STARTD -dump SETTABLE_ATTRS` on a node."
)
_OURS = {"GPU_MONITOR_OFFLINE", "GPU_MONITOR_OFFLINE_CAUSES"}
# Any other prefix may be a startd's local name. STARTD's own lists stand under their bare names too.
_SKIPPED = "STARTD", "MASTER", "SCHEDD", "COLLECTOR", "NEGOTIATOR", "SHADOW", "STARTER", "CREDD", "TOOL"


def other_lists(startd: NodeConfig) -> Iterator[str]:
    """In words, each list of knobs that may be set in a startd, beyond ours."""
    for name in sorted(startd.knobs):
        found = re.fullmatch(r"(?:(\w+)\.)?SETTABLE_ATTRS_\w+", name)
        others = [word for word in startd.words(name) if word not in _OURS]
        if found and found[1] not in _SKIPPED and others:
            yield f"{name} = {' '.join(others)} ({startd.place(name)})"


def refuse_to_wake_lists() -> list[str]:
    """Call it before the drop-in is first installed. It returns a warning where it can't tell."""
    try:
        startd = read_config(KNOBS)
    except ToolMissing:
        return [UNCHECKED]
    asleep = [] if startd.is_true("ENABLE_RUNTIME_CONFIG") else list(other_lists(startd))
    if asleep:
        raise UserError(
            "nothing was changed: the quarantine enables the startd's runtime configuration, which would "
            f"also let these be set: {'; '.join(asleep)}. Remove those lists, or accept them by setting "
            "STARTD.ENABLE_RUNTIME_CONFIG = true in a file of your own"
        )
    return []
