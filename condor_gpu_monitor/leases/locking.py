"""Changing a SQLite database that everyone can read, so that no reader's lock can stop the change.

Writers take turns by a lock file that readers can't open. A writer changes the database in place if it can
lock it. If a reader is in the way, it changes a private copy, and renames that over the database.
"""

from __future__ import annotations

import os
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import files
from condor_gpu_monitor.common.host.locks import try_lock
from condor_gpu_monitor.common.sqlite import Migrations, open_database, open_read_only, transaction

WRITER_TIMEOUT = 30.0  # seconds
READER_TIMEOUT = 1.0
_ACCESS_LIST = "system.posix_acl_access"


@contextmanager
def write_transaction(path: str, migrations: Migrations) -> Iterator[sqlite3.Connection]:
    """A connection whose changes are all saved at the end, or none. It creates and migrates the database."""
    path = files.checked_path(path)
    with _writers_turn(path), ExitStack() as stack:
        try:
            # Not in WAL mode, which needs write access to read and fails on a network file system.
            connection = stack.enter_context(closing(open_database(path, migrations, timeout=READER_TIMEOUT)))
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) and "readonly" not in str(error):
                raise
            stack.close()
            yield stack.enter_context(_replacing(path, migrations))
        else:
            yield connection
            connection.execute("COMMIT")


@contextmanager
def _writers_turn(path: str) -> Iterator[None]:
    """Hold the lock file. It exists only meanwhile, so its access follows the database's."""
    lock, deadline = f"{path}.lock", time.monotonic() + WRITER_TIMEOUT
    while (descriptor := _take(lock)) is None:
        if time.monotonic() > deadline:
            raise UserError(f"{path} is being changed by another command; if none runs, remove {lock}")
        time.sleep(0.02)
    try:
        # So that another operator can take it over if this process is killed.
        with suppress(OSError):
            status = os.stat(path)
            _copy_owner(descriptor, status)
            writers = status.st_mode & 0o022
            files.set_mode(descriptor, 0o600 | writers | writers << 1)
        yield
    finally:
        with suppress(OSError):
            files.remove_file(lock)
        os.close(descriptor)


def _take(lock: str) -> int | None:
    try:
        descriptor = try_lock(lock)
    except PermissionError:
        if os.access(os.path.dirname(lock), os.W_OK):  # Another operator has just made it.
            return None
        raise
    if descriptor is not None:
        with suppress(FileNotFoundError):  # Its last holder may have removed it.
            if os.path.samestat(os.fstat(descriptor), os.stat(lock)):
                return descriptor
        os.close(descriptor)
    return None


@contextmanager
def _replacing(path: str, migrations: Migrations) -> Iterator[sqlite3.Connection]:
    """A transaction on a copy, which then takes the database's place. Readers keep the old file."""
    copy_path = f"{path}.{os.urandom(4).hex()}.new"
    try:
        with closing(open_read_only(path, migrations, timeout=WRITER_TIMEOUT, oldest=-1)) as old:
            # Our own read lock keeps other programs from saving a change that the copy would lack.
            old.execute("BEGIN")
            with closing(open_database(copy_path, [], mode=0o600)) as copy:
                old.execute("PRAGMA user_version").fetchall()
                old.backup(copy)
            with closing(open_database(copy_path, migrations)) as copy, transaction(copy):
                yield copy
            _copy_access(path, copy_path)
            for log in f"{path}-journal", f"{path}-wal":
                if os.path.exists(log):
                    raise UserError(f"another program is changing {path}, as {log} shows; try again")
            files.rename_file(copy_path, path)
    finally:
        with suppress(OSError):
            files.remove_file(copy_path)


def _copy_access(path: str, copy_path: str) -> None:
    status = os.stat(path)
    descriptor = files.open_file(copy_path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            _copy_owner(descriptor, status)
        except PermissionError:
            if status.st_mode >> 3 & 0o7 != status.st_mode & 0o7:
                raise UserError(
                    f"a reader has locked {path}, and a copy would lose its group, which you are not in; "
                    "give its folder that group and run chmod g+s on the folder"
                ) from None
        with suppress(OSError):  # Most files have none.
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))
        files.set_mode(descriptor, stat.S_IMODE(status.st_mode))
    finally:
        os.close(descriptor)


def _copy_owner(descriptor: int, status: os.stat_result) -> None:
    """Give the file this group, and this owner too if we are root."""
    os.fchown(descriptor, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
