"""Opening a SQLite database whose format is a list of numbered migrations.

Connections are in autocommit mode: group statements with `transaction`. Functions here raise
`sqlite3.Error` and `OSError` as they are; a command wraps its use of a database in `explained`.
"""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import files, users

# The statements at index N take a database from format N to N + 1. Released ones never change.
Migrations = Sequence[Sequence[str]]
SIDE_FILES = "-journal", "-wal", "-shm"
# Enough for all that the monitor repeats. By default it would keep every statement of a migration, at 4 KiB.
_CACHED_STATEMENTS = 32


def open_database(
    path: str,
    migrations: Migrations,
    *,
    timeout: float = 5.0,
    mode: int = 0o644,
    pragmas: Sequence[str] = (),
) -> sqlite3.Connection:
    """Open for writing, creating the file with `mode` and migrating it as needed."""
    real_path = files.checked_path(path, *SIDE_FILES)
    _create(real_path, mode)
    connection = _connect(real_path, "mode=rw", timeout)
    try:
        _check_opened(connection, real_path)
        version = _version(connection, path, migrations)
        for pragma in pragmas:
            # A change of journal mode meets the locks of other openers.
            _retry(partial(connection.execute, f"PRAGMA {pragma}"), ["locked"], timeout).fetchall()
        if version < len(migrations):
            with transaction(connection):
                # Another opener may have migrated while we waited for the lock.
                for statements in migrations[_version(connection, path, migrations) :]:
                    for statement in statements:
                        connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {len(migrations)}")
    except BaseException:
        connection.close()
        raise
    return connection


def open_read_only(
    path: str, migrations: Migrations, *, timeout: float = 5.0, wal: bool = False, oldest: int | None = None
) -> sqlite3.Connection:
    """Open without write access to the file or its folder. Say `wal` if its writer uses that mode.

    `oldest` is the oldest format that the caller can read as it is, by default only the newest.
    """
    os.stat(path)
    if not files.may_read(path):
        raise UserError(f"cannot read {path}: Permission denied")
    if users.is_root():
        # Even a reader makes the side files, and gives them to the database's owner.
        files.checked_path(path, *SIDE_FILES)
    # A WAL database without its log, such as a copy, has no writer. SQLite would try to create the log.
    at_rest = wal and not os.path.exists(f"{os.path.realpath(path)}-wal")
    connection = _connect(path, "immutable=1" if at_rest else "mode=ro", timeout)
    try:
        version = _version(connection, path, migrations)
        if version < (oldest or len(migrations)):
            raise UserError(
                f"{path} has format {version}, and its writer has yet to bring it to {len(migrations)}"
            )
    except BaseException:
        connection.close()
        raise
    return connection


def close_keeping_log(connection: sqlite3.Connection, path: str) -> None:
    """Close a WAL database and leave its -wal and -shm, which readers need and may not create."""
    try:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        # The last connection removes them, unless it is a read-only one.
        last = _connect(path, "mode=ro", 0)
        try:
            last.execute("PRAGMA user_version").fetchall()
            connection.close()
        finally:
            last.close()
    finally:
        connection.close()


def leave_readers_behind(path: str) -> None:
    """Replace a WAL database, which this process must have closed, with a copy on which nobody has a lock.

    Whoever can read a database can hold a lock that stops its writer. Such readers keep the old files,
    which change no more. New readers wait until `admit_readers`, so that they can't stop the next write.
    """
    path = files.checked_path(path, *SIDE_FILES)
    # The copies are equal to the originals, so a crash between the steps loses nothing.
    files.renew_file(path)
    if os.path.exists(f"{path}-wal"):
        files.renew_file(f"{path}-wal")
    # SQLite would give an empty file the database's mode.
    files.replace_file(f"{path}-shm", b"\0", mode=0o600)


def admit_readers(path: str) -> None:
    """Give the log's index the mode of its database, as it had before `leave_readers_behind`."""
    path = files.checked_path(path, *SIDE_FILES)
    mode = os.stat(path).st_mode & 0o777
    if os.stat(f"{path}-shm").st_mode & 0o777 != mode:
        files.change_mode(f"{path}-shm", mode)


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Run the block as one transaction.

    The write lock is held from the start, so that what was read stays true.
    """
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turn SQLite's errors into a message that names the file and the cause."""
    try:
        yield
    except sqlite3.Error as error:
        raise UserError(describe(error, path)) from None


def describe(error: sqlite3.Error, path: str) -> str:
    if is_corrupt(error):
        return f"{path} is damaged: {error}"
    if "locked" in str(error):
        return f"{path} is locked by another process"
    return f"cannot use {path}: {error}"


def is_corrupt(error: BaseException) -> bool:
    # Python gives SQLite's error codes only from 3.11.
    signs = ("malformed", "not a database", "no such table", "no such column", "unsupported file format")
    return isinstance(error, sqlite3.DatabaseError) and any(sign in str(error) for sign in signs)


def _create(path: str, mode: int) -> None:
    try:
        descriptor = files.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        return
    try:
        files.set_mode(descriptor, mode)  # whatever the umask; SQLite's side files inherit it
    finally:
        os.close(descriptor)


def _check_opened(connection: sqlite3.Connection, real_path: str) -> None:
    """Check that SQLite opened `real_path`.

    It follows links itself, and one may have been made since root checked the path.
    """
    if not users.is_root():
        return
    connection.text_factory = os.fsdecode
    opened = connection.execute("PRAGMA database_list").fetchone()[2]
    connection.text_factory = str
    if opened != real_path:
        raise UserError(f"{real_path} became a link to {opened} while it was being opened")


def _connect(path: str, options: str, timeout: float) -> sqlite3.Connection:
    escaped = "".join(f"%{byte:02x}" for byte in os.fsencode(os.path.abspath(path)))
    kind = sqlite3.Connection if options == "mode=rw" else _Reader
    return sqlite3.connect(
        f"file:{escaped}?{options}",
        timeout=timeout,
        isolation_level=None,
        factory=kind,
        cached_statements=_CACHED_STATEMENTS,
        uri=True,
    )


def _version(connection: sqlite3.Connection, path: str, migrations: Migrations) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if not 0 <= version <= len(migrations):
        raise UserError(
            f"{path} has format {version}, and this release knows formats up to {len(migrations)}: "
            "upgrade condor_gpu_monitor, or move the file away"
        )
    return version


def _retry(
    attempt: Callable[[], sqlite3.Cursor], passing_faults: Sequence[str], timeout: float
) -> sqlite3.Cursor:
    """Repeat `attempt` after the passing errors that SQLite reports at once, whatever its timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if not any(fault in str(error) for fault in passing_faults) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


class _Reader(sqlite3.Connection):
    """A read-only connection that retries its statements.

    It must wait while a writer that has just started rebuilds the log's index, or keeps the index to itself
    after `leave_readers_behind`.
    """

    def execute(self, *arguments: Any) -> sqlite3.Cursor:
        return _retry(partial(super().execute, *arguments), ["readonly database", "unable to open"], 2.0)
