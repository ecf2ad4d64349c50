"""The monitor's folder: its lock, and its markers."""

from __future__ import annotations

import contextlib
import os
import time

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import locks
from condor_gpu_monitor.common.host.files import make_folders, remove_file, replace_file
from condor_gpu_monitor.common.host.system import boot_id

_PAUSED = "paused"
XID_ALARMS = "xid-alarms.json"
# The process before us may still be on its way out.
_LOCK_TRIES, _LOCK_WAIT = 20, 0.05


class FolderTaken(UserError):
    pass


def acquire(folder: str) -> int:
    """Make the folder, and hold it until this process ends or calls exec. Raises OSError or FolderTaken."""
    make_folders(folder, 0o755)
    for _ in range(_LOCK_TRIES):
        if (descriptor := locks.try_lock(os.path.join(folder, "lock"))) is not None:
            return descriptor
        time.sleep(_LOCK_WAIT)
    raise FolderTaken(f"another monitor is using {folder}")


def is_claimed(folder: str) -> bool:
    return locks.is_locked(os.path.join(folder, "lock"))


def note_poll(lock: int, time: float) -> None:
    """Save the time of the last poll as the lock file's time, which is far cheaper than saving the state."""
    with contextlib.suppress(OSError):
        locks.stamp(lock, time)


def last_poll(lock: int) -> float:
    return os.fstat(lock).st_mtime


def is_paused(folder: str) -> bool:
    """Whether a pause is in force. It outlasts a restart of the monitor, but not of the machine."""
    path = os.path.join(folder, _PAUSED)
    if not os.access(path, os.F_OK):
        return False
    try:
        with open(path, errors="replace") as file:
            return file.read(100).strip() == boot_id()
    except OSError:
        return False


def forget_xid_alarms(folder: str) -> None:
    with contextlib.suppress(OSError):
        remove_file(os.path.join(folder, XID_ALARMS))


def set_paused(folder: str, paused: bool) -> None:
    path = os.path.join(folder, _PAUSED)
    if paused:
        replace_file(path, f"{boot_id()}\n".encode())
    else:
        with contextlib.suppress(FileNotFoundError):
            remove_file(path)
