"""A job's `.update.ad`, from which its starter copies our attributes. Of two lines, the later one counts.

This is for the files that the monitor's own user may write. The courier writes the others.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable

from condor_gpu_monitor import courier
from condor_gpu_monitor.common.host.files import FOLDER_ONLY


def append(execute_dirs: Iterable[str], starter: int, nested: bool, text: str, create: bool) -> None:
    """Add whole lines or nothing to the file of the starter with that pid. Raises OSError."""
    paths = (os.path.join(execute, f"dir_{starter}") for execute in execute_dirs)
    path = next(filter(os.path.lexists, paths), None)
    if path is None:
        raise FileNotFoundError(errno.ENOENT, f"no EXECUTE folder holds dir_{starter}")
    folder = _open_own_folder(path, nested)
    try:
        courier.append(folder, text.encode(), create)
    finally:
        os.close(folder)


def _open_own_folder(slot_folder: str, nested: bool) -> int:
    """Open the job's folder through no link, and no folder in which another user could plant one."""
    descriptor = os.open(slot_folder, FOLDER_ONLY)
    try:
        _check_own(descriptor)
        if os.access(".job.ad", os.F_OK, dir_fd=descriptor):
            # The job began before the knob was set.
            if nested:
                raise PermissionError(errno.EPERM, "its scratch is flat")
        elif nested:
            outer, descriptor = descriptor, os.open("htcondor", FOLDER_ONLY, dir_fd=descriptor)
            os.close(outer)
            _check_own(descriptor)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _check_own(descriptor: int) -> None:
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
        raise PermissionError(errno.EPERM, "the folder is not the monitor's own")
