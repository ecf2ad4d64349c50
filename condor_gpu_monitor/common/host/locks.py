"""Locks on files, which end with their process."""

from __future__ import annotations

import contextlib
import os
import sys

__all__ = ["has_only_readers", "is_locked", "stamp", "try_lock"]

if sys.platform == "win32":
    from condor_gpu_monitor.common.host.windows.sharing import is_locked, try_lock

    def stamp(descriptor: int, time: float) -> None:
        """Only the accounting of jobs reads it."""

    def has_only_readers(path: str) -> bool:
        """Windows doesn't tell whose a lock is."""
        return False
else:
    import fcntl

    from condor_gpu_monitor.common.host.files import open_file

    def try_lock(path: str) -> int | None:
        """A descriptor that holds the lock until closed, or None if another holds it. Raises OSError."""
        # Only its owner can open it, so no one else can hold it against us.
        descriptor = open_file(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            if (status := os.fstat(descriptor)).st_mode & 0o044 and status.st_uid == os.geteuid():
                with contextlib.suppress(OSError):  # some file systems have no modes
                    os.fchmod(descriptor, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        return descriptor

    def is_locked(path: str) -> bool:
        """False too where we may not look."""
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def has_only_readers(path: str) -> bool:
        """Whether no other process has a POSIX write lock on the file. It ends this process's POSIX locks."""
        try:
            with open(path, "rb", opener=open_file) as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def stamp(descriptor: int, time: float) -> None:
        """Set the lock file's modification time."""
        os.utime(descriptor, (time, time))
