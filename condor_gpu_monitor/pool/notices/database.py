"""The notices database: which events have been reported, and the mail queue.

An event is noted in the same transaction that queues its message, so no crash or second run parts them.
"""

from __future__ import annotations

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Optional, Union

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import make_folders
from condor_gpu_monitor.common.sqlite import explained, open_database, open_read_only, transaction
from condor_gpu_monitor.pool.notices.message import Message

# Not in SPOOL, where condor_preen would delete it, nor beside the leases, whose folder users may write.
DEFAULT_PATH = "/var/lib/condor_gpu_monitor_notify/notices.db"
KEEP = 14 * 86400  # seconds: for a note after it was last of use, and for a message that can't be sent
LOCK_TIMEOUT = 30.0
MIGRATIONS = [
    [
        "CREATE TABLE notes (topic BLOB PRIMARY KEY, time REAL NOT NULL, used REAL NOT NULL) WITHOUT ROWID",
        """CREATE TABLE outbox (
            id TEXT PRIMARY KEY,
            recipient TEXT NOT NULL,
            subject TEXT NOT NULL,
            body TEXT NOT NULL,
            written REAL NOT NULL,
            tries INTEGER NOT NULL DEFAULT 0
        )""",
    ],
]

Topic = tuple[Optional[Union[str, int]], ...]


class NoticeDatabase:
    def __init__(self, connection: sqlite3.Connection, now: float) -> None:
        self._connection, self.now = connection, now

    def transaction(self) -> AbstractContextManager[None]:
        return transaction(self._connection)

    def noted(self, topic: Topic) -> float | None:
        """The Unix time that was last noted for `topic`, or None. Asking keeps the note from expiring."""
        key = _key(topic)
        row = self._connection.execute("SELECT time, used FROM notes WHERE topic = ?", (key,)).fetchone()
        if row and self.now - row[1] > KEEP / 14:
            self._connection.execute("UPDATE notes SET used = ? WHERE topic = ?", (self.now, key))
        return row[0] if row else None

    def covers(self, topic: Topic, time: float) -> bool:
        """Whether `topic` has been reported up to the Unix time `time`."""
        noted = self.noted(topic)
        return noted is not None and time <= noted

    def is_recent(self, topic: Topic, seconds: float) -> bool:
        """Whether `topic` was noted in the last `seconds`.

        A note from far ahead, made under a wrong clock, doesn't count.
        """
        noted = self.noted(topic)
        return noted is not None and abs(self.now - noted) < seconds

    def note(self, topic: Topic, time: float) -> None:
        self._connection.execute("REPLACE INTO notes VALUES (?, ?, ?)", (_key(topic), time, self.now))

    def forget_old_notes(self) -> None:
        self._connection.execute("DELETE FROM notes WHERE used < ?", (self.now - KEEP,))

    def queue(self, message: Message) -> None:
        self._connection.execute(
            "INSERT INTO outbox (recipient, subject, body, written, id) VALUES (?, ?, ?, ?, ?)", message
        )

    def waiting(self) -> list[Message]:
        """The queued messages.

        Those tried least come first, so that one which hangs the mailer holds up no other for long.
        """
        query = "SELECT recipient, subject, body, written, id FROM outbox ORDER BY tries, rowid"
        return [Message(*row) for row in self._connection.execute(query)]

    def count_try(self, message: Message) -> None:
        self._connection.execute("UPDATE outbox SET tries = tries + 1 WHERE id = ?", (message.id,))

    def remove(self, message: Message) -> None:
        self._connection.execute("DELETE FROM outbox WHERE id = ?", (message.id,))


def _key(topic: Topic) -> bytes:
    """A digest of the topic, which has one size however long a batch's name is."""
    return hashlib.sha256(json.dumps(topic).encode()).digest()[:16]


@contextmanager
def open_notices(path: str, now: float) -> Iterator[NoticeDatabase]:
    """Open the database for writing, or create it so that only its owner may read it."""
    with explained(path):
        try:
            make_folders(os.path.dirname(os.path.abspath(path)))
            connection = open_database(path, MIGRATIONS, timeout=LOCK_TIMEOUT, mode=0o600)
        except OSError as error:
            raise UserError(
                f"cannot write {path}: {error.strerror}; name another file with --state"
            ) from None
        with closing(connection):
            yield NoticeDatabase(connection, now)


@contextmanager
def copy_in_memory(path: str, now: float) -> Iterator[NoticeDatabase]:
    """Open a copy of the database in memory, whose changes are thrown away."""
    with explained(path), closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
        if os.path.exists(path) and os.path.getsize(path):
            with closing(open_read_only(path, MIGRATIONS, timeout=LOCK_TIMEOUT)) as connection:
                connection.backup(copy)
        else:
            copy.executescript(";".join(statement for step in MIGRATIONS for statement in step))
        yield NoticeDatabase(copy, now)
