"""An admin's word that GPUs are well. It goes to the startd itself, since the monitor may be dead."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import replace_file
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, ids_of
from condor_gpu_monitor.node.snapshot import QuarantineEntry
from condor_gpu_monitor.node.startd.config import NodeConfig

EVERY_GPU = "*"
_FILE_NAME = "quarantine-cleared"
_MOST_BYTES = 65536


def clear(config: NodeConfig, names: Collection[str]) -> list[str]:
    """Return the GPUs of these ids to matching, or all if there are none. Gives those that were out."""
    folder, offline = config.settings()[0].state_dir, OfflineList(config)
    if os.path.exists(folder) and os.geteuid() not in (0, os.stat(folder).st_uid):
        raise UserError("permission denied: only root and the monitor's user (condor) may clear a quarantine")
    entries = offline.read()
    out = ids_of(entries)
    cleared = sorted({_one_of(out, name) for name in names}) or out
    # A monitor that didn't hear of it would take them out again.
    if os.path.exists(folder):
        words = [*_waiting(folder), *(cleared if names else [EVERY_GPU])]
        replace_file(os.path.join(folder, _FILE_NAME), " ".join(dict.fromkeys(words)).encode())
    if cleared:
        offline.write([rest for entry in entries if (rest := _without(entry, cleared))["condor_ids"]])
    return cleared


def _one_of(out: list[str], name: str) -> str:
    """`status` shortens a UUID, and `nvidia-smi` gives all of it."""
    typed = name.lower()
    found = [one for one in out if one.lower() == typed] or [
        one
        for one in out
        if min(len(one), len(typed)) >= 12 and one.lower()[: len(typed)] == typed[: len(one)]
    ]
    if len(found) != 1:
        raise UserError(
            f"{name} names no one GPU that is in quarantine; those are: {', '.join(out) or 'none'}"
        )
    return found[0]


def _without(entry: QuarantineEntry, cleared: Collection[str]) -> QuarantineEntry:
    return {**entry, "condor_ids": [name for name in entry["condor_ids"] if name not in cleared]}


def _waiting(folder: str) -> list[str]:
    # The folder is condor's, and root must not be led to copy another file into it.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with open(os.open(os.path.join(folder, _FILE_NAME), flags), errors="replace") as file:
            return file.read(_MOST_BYTES).split()
    except OSError:
        return []


def take_cleared(folder: str) -> list[str]:
    """For the monitor: the ids that were cleared since it last asked, or EVERY_GPU."""
    with contextlib.suppress(OSError):
        if names := _waiting(folder):
            os.unlink(os.path.join(folder, _FILE_NAME))
            return names
    return []
