"""`quarantine clear`: changes the startd's list, and leaves a note for the monitor, which may be dead."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.common.host.files import open_file, replace_file
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, ids_of
from condor_gpu_monitor.node.snapshot import QuarantineEntry
from condor_gpu_monitor.node.startd.config import NodeConfig

EVERY_GPU = "*"
_FILE_NAME = "quarantine-cleared"
_MOST_BYTES = 65536


def clear(config: NodeConfig, names: Collection[str]) -> list[str]:
    """Return the GPUs of these ids to matching, or all if there are none. Returns those that were out."""
    folder, offline = config.settings()[0].state_dir, OfflineList(config)
    if os.path.exists(folder) and os.geteuid() not in (0, os.stat(folder).st_uid):
        raise UserError("permission denied: only root and the monitor's user (condor) may clear a quarantine")
    entries = offline.read()
    _give_up_root_for(offline.startd_pid())
    out = ids_of(entries)
    cleared = sorted({_one_of(out, name) for name in names}) or out
    # A monitor that didn't hear of it would take them out again.
    if os.path.exists(folder):
        words = [*_read_note(folder), *(cleared if names else [EVERY_GPU])]
        try:
            replace_file(os.path.join(folder, _FILE_NAME), " ".join(dict.fromkeys(words)).encode())
        except OSError as error:
            raise UserError(f"nothing was cleared: cannot write in {folder}: {error.strerror}") from None
    if cleared:
        offline.write([rest for entry in entries if (rest := _without(entry, cleared))["condor_ids"]])
        if still_out := sorted(set(cleared) & set(ids_of(offline.read()))):
            raise UserError(f"the startd still keeps {', '.join(still_out)} out of matching; see StartLog")
    return cleared


def _give_up_root_for(startd: int) -> None:
    """Become the user of a startd that is not run as root, since its files are that user's."""
    if os.geteuid() == 0 and (uid := proc.real_uid(startd)):
        os.setgroups([])
        os.setgid(os.stat(f"/proc/{startd}").st_gid)
        os.setuid(uid)


def _one_of(out: list[str], name: str) -> str:
    """The id in `out` that the user means. `status` shortens a UUID, and `nvidia-smi` gives all of it."""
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


def _read_note(folder: str) -> list[str]:
    # The folder is condor's, and root must not be led to copy another file into it.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with open(open_file(os.path.join(folder, _FILE_NAME), flags), errors="replace") as file:
            return file.read(_MOST_BYTES).split()
    except OSError:
        return []


def take_cleared(folder: str) -> list[str]:
    """Return the ids that were cleared since the last call, or EVERY_GPU, and delete the note."""
    with contextlib.suppress(OSError):
        if names := _read_note(folder):
            os.unlink(os.path.join(folder, _FILE_NAME))
            return names
    return []
