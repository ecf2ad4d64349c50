"""A job's `.update.ad`, from which its starter copies our attributes. Of two lines, the later one counts."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

_NAME = ".update.ad"
# The startd rewrites the file at each collector update. If it doesn't, we drop our outdated lines.
_LARGEST = 256 * 1024
_FOLDER_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def find_folder(execute_dirs: Iterable[str], starter_pid: int, nested: bool) -> str | None:
    """The folder of the job's `.update.ad`, if it is ours to write in. It may not exist yet."""
    for execute in execute_dirs:
        folder = os.path.join(execute, f"dir_{starter_pid}")
        try:
            os.close(_open_own_folder(folder, nested))
        except OSError:
            continue
        return folder
    return None


def _open_own_folder(slot_folder: str, nested: bool) -> int:
    """Follows no link, and enters no folder in which another user could plant one."""
    descriptor = os.open(slot_folder, _FOLDER_FLAGS)
    try:
        _check_own(descriptor)
        if nested:
            outer, descriptor = descriptor, os.open("htcondor", _FOLDER_FLAGS, dir_fd=descriptor)
            os.close(outer)
            _check_own(descriptor)
        elif os.access("htcondor", os.F_OK, dir_fd=descriptor) and not os.access(
            ".job.ad", os.F_OK, dir_fd=descriptor
        ):
            raise PermissionError("the layout is not the configured one")
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _check_own(descriptor: int) -> None:
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
        raise PermissionError("the folder is not the monitor's own")


def append(slot_folder: str, nested: bool, text: str) -> None:
    """Add whole lines or nothing. Raises OSError."""
    folder = _open_own_folder(slot_folder, nested)
    try:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        file = os.open(_NAME, flags, 0o644, dir_fd=folder)
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                raise PermissionError(f"{_NAME} is not a plain file")
            if status.st_size > _LARGEST:
                _compact(folder, os.pread(file, 4 * _LARGEST, 0).rpartition(b"\n")[0] + b"\n" + text.encode())
            else:
                _write_whole(file, text.encode(), status.st_size)
        finally:
            os.close(file)
    finally:
        os.close(folder)


def _write_whole(file: int, content: bytes, size_before: int) -> None:
    if os.write(file, content) < len(content):
        # Half a line would be read as a smaller number.
        os.ftruncate(file, size_before)
        raise OSError(28, os.strerror(28))


def _compact(folder: int, content: bytes) -> None:
    latest = {line.partition(b" ")[0].lower(): line + b"\n" for line in content.splitlines() if line}
    temporary = f"{_NAME}.gpu"
    file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
    try:
        _write_whole(file, b"".join(latest.values()), 0)
        os.rename(temporary, _NAME, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(temporary, dir_fd=folder)
        raise
    finally:
        os.close(file)
