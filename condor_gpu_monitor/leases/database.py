"""The leases and their log, in SQLite. Each change and its log entry are one transaction."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import make_folders
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.names import gpu_key, machine_key, same_machine
from condor_gpu_monitor.common.settings import STANDALONE_STATE_DIR
from condor_gpu_monitor.common.sqlite import explained, open_read_only
from condor_gpu_monitor.leases.lease import (
    Lease,
    LeasedGpu,
    check_one_holder,
    check_text,
    checked,
    differences,
    kind_name,
)
from condor_gpu_monitor.leases.locking import write_transaction

DEFAULT_LEASES = os.path.join(STANDALONE_STATE_DIR, "leases.db")
LOCK_TIMEOUT = 30.0
_SQLITE = b"SQLite format 3\0"
MIGRATIONS = [
    [
        """CREATE TABLE leases (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            owner TEXT NOT NULL,
            reason TEXT NOT NULL,
            machine TEXT NOT NULL,
            start INTEGER NOT NULL,
            expires INTEGER NOT NULL CHECK (expires > start),
            accounting_group TEXT,
            project TEXT,
            released INTEGER
        )""",
        """CREATE TABLE lease_gpus (
            lease INTEGER NOT NULL REFERENCES leases,
            host_key TEXT NOT NULL,
            gpu_key TEXT NOT NULL,
            gpu TEXT NOT NULL,
            model TEXT,
            profile TEXT,
            share REAL NOT NULL,
            PRIMARY KEY (lease, gpu_key)
        )""",
        "CREATE INDEX lease_gpus_by_gpu ON lease_gpus (host_key, gpu_key)",
        """CREATE TABLE lease_log (
            id INTEGER PRIMARY KEY,
            lease INTEGER NOT NULL REFERENCES leases,
            time INTEGER NOT NULL,
            actor TEXT NOT NULL,
            action TEXT NOT NULL,
            old_end INTEGER,
            new_end INTEGER NOT NULL,
            reason TEXT
        )""",
    ],
    [
        "ALTER TABLE leases ADD COLUMN enforced INTEGER",
        "ALTER TABLE lease_gpus ADD COLUMN among INTEGER",
        "CREATE INDEX leases_by_expiry ON leases (expires)",
        "CREATE INDEX leases_by_start ON leases (start)",
        "CREATE INDEX lease_log_by_lease ON lease_log (lease)",
    ],
]
_CHANGES = "action IN ('add', 'import', 'renew', 'release', 'correct', 'withdraw')"
# A withdrawn lease is stored as released before it began, which is all that older releases need to know.
_WITHDRAWN = (
    "(released IS NOT NULL AND EXISTS "
    "(SELECT 1 FROM lease_log WHERE lease_log.lease = leases.id AND action = 'withdraw'))"
)


class LogEntry(NamedTuple):
    lease: int
    time: int
    actor: str
    action: str  # "add", "import", "renew", "release", "correct", "withdraw", "enforce" or "refuse"
    old_end: int | None
    new_end: int
    reason: str | None


class Change(NamedTuple):
    """The number and Unix time of a log entry."""

    revision: int
    time: int


class Overlap(UserError):
    """A lease would take GPUs that the lease numbered `other` has."""

    def __init__(self, what: str, other: Lease) -> None:
        times = f"from {show_time(other.start)} to {show_time(other.end)}"
        super().__init__(f"{what} overlaps lease {other.id}, which {other.owner!r} has {times}")
        self.other = other.id


class LeaseDatabase:
    """An open lease database. Changes are logged as `actor`'s, at the Unix time `now`."""

    def __init__(self, connection: sqlite3.Connection, actor: str = "", now: int = 0) -> None:
        self._connection, self._actor, self._now = connection, actor, now

    def leases(
        self, where: str = "1", values: tuple[Any, ...] = (), *, withdrawn: bool = False
    ) -> list[Lease]:
        """The leases that meet an SQL condition, without the withdrawn ones unless they are asked for."""
        # CROSS JOIN makes SQLite begin with the leases' times, since one GPU may have had thousands.
        rows = self._connection.execute(
            "SELECT owner, reason, machine, start, expires, accounting_group, project, released, id, "
            f"enforced, {_WITHDRAWN}, gpu, model, profile, share, among "
            "FROM leases CROSS JOIN lease_gpus ON lease = id "
            f"WHERE {where} ORDER BY +id, gpu_key",
            values,
        )
        found = []
        for _, group in groupby(rows, itemgetter(8)):
            parts = list(group)
            gpus = tuple([LeasedGpu._make(row[11:]) for row in parts])
            if withdrawn or not parts[0][10]:
                found.append(Lease._make((*parts[0][:3], gpus, *parts[0][3:10], bool(parts[0][10]))))
        return found

    def current(self, now: float) -> list[Lease]:
        """The leases that are active or upcoming."""
        return self.leases("expires > ? AND released IS NULL", (now,))

    def owners(self) -> list[str]:
        return [row[0] for row in self._connection.execute("SELECT DISTINCT owner FROM leases")]

    def revision(self) -> int:
        """The number of the last log entry, which tells an older copy of the leases from a newer."""
        number: int = self._connection.execute("SELECT ifnull(max(id), 0) FROM lease_log").fetchone()[0]
        return number

    def last_changes(self, before: float) -> dict[int, Change]:
        """The last change of each lease that was unexpired at `before` and hasn't changed since."""
        rows = self._connection.execute(
            "SELECT lease, max(lease_log.id), time FROM leases JOIN lease_log ON lease = leases.id "
            f"WHERE expires > ? AND {_CHANGES} GROUP BY lease",
            (before,),
        )
        return {lease: Change(revision, time) for lease, revision, time in rows if time <= before}

    def lease(self, number: int) -> Lease:
        found = self.leases("id = ?", (number,), withdrawn=True) if 0 < number < 2**63 else []
        if not found:
            raise UserError(f"there is no lease {number}")
        return found[0]

    def log(self, number: int | None = None) -> list[LogEntry]:
        where, values = ("1", ()) if number is None else ("lease = ?", (self.lease(number).id,))
        query = f"SELECT {', '.join(LogEntry._fields)} FROM lease_log WHERE {where} ORDER BY id"
        return list(map(LogEntry._make, self._connection.execute(query, values)))

    def add(self, lease: Lease, action: str = "add") -> Lease:
        lease = _checked_entry(lease)
        self.refuse_overlap(lease)
        cursor = self._connection.execute(
            "INSERT INTO leases VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, ?)",
            (
                lease.owner,
                lease.reason,
                lease.machine,
                lease.start,
                lease.expires,
                lease.group,
                lease.project,
                lease.enforced,
            ),
        )
        lease = lease._replace(id=cursor.lastrowid or 0)
        self.write_gpus(lease)
        self._record(action, None, lease, lease.reason)
        return lease

    def write_gpus(self, lease: Lease) -> None:
        self._connection.executemany(
            "REPLACE INTO lease_gpus VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [(lease.id, *gpu_key(lease.machine, gpu.id), *gpu) for gpu in lease.gpus],
        )

    def expiries(self, number: int) -> set[int]:
        """The expiries that the lease has had since it was entered or its expiry was last corrected."""
        found: set[int] = set()
        for entry in self.log(number):
            is_replaced = entry.action == "correct" and entry.old_end != entry.new_end
            found = {entry.new_end} if is_replaced else found | {entry.new_end}
        return found

    def correct(self, lease: Lease, reason: str | None, *, check_overlap: bool = True) -> Lease:
        """Give the lease of this number these values for its whole time, and log what they replace."""
        old, new = self._unwithdrawn(lease.id), _checked_entry(lease)
        changed = differences(old, new)
        if not changed:
            raise UserError(f"lease {old.id} already has these values")
        if "machine" not in changed:
            gpus = new.gpus if changed.keys() & {"GPUs", "model"} else old.gpus
            new = new._replace(gpus=gpus, enforced=old.enforced)
        if check_overlap:
            self.refuse_overlap(new)
        self._connection.execute(
            "UPDATE leases SET owner = ?, reason = ?, machine = ?, start = ?, expires = ?, "
            "accounting_group = ?, project = ?, enforced = ? WHERE id = ?",
            (*new[:3], new.start, new.expires, new.group, new.project, new.enforced, new.id),
        )
        self._connection.execute("DELETE FROM lease_gpus WHERE lease = ?", (new.id,))
        self.write_gpus(new)
        self._record("correct", old, new, reason, "; ".join(changed.values()))
        return new

    def withdraw(self, number: int, reason: str | None) -> Lease:
        """Void a lease for its whole time, so that it is never billed or enforced."""
        old = self._unwithdrawn(number)
        new = old._replace(released=min(self._now, old.start), withdrawn=True)
        self._connection.execute("UPDATE leases SET released = ? WHERE id = ?", (new.released, number))
        self._record("withdraw", old, new, reason)
        return new

    def _unwithdrawn(self, number: int) -> Lease:
        lease = self.lease(number)
        if lease.withdrawn:
            raise UserError(f"lease {number} was withdrawn")
        return lease

    def note_enforced(self, lease: Lease) -> None:
        self._connection.execute("UPDATE leases SET enforced = ? WHERE id = ?", (self._now, lease.id))
        self._record("enforce", lease, lease, None)

    def note_refusal(self, lease: Lease, why: str) -> None:
        self._record("refuse", lease, lease, why)

    def acting_for(self, actor: str) -> LeaseDatabase:
        return LeaseDatabase(self._connection, actor, self._now)

    def renewed(self, number: int, expires: int, now: int) -> Lease:
        """The lease as a renewal would leave it. Nothing is changed."""
        old = self.unreleased(number)
        if expires <= max(old.expires, now):
            limit = "its present expiry" if old.expires > now else "now"
            least = show_time(max(old.expires, now))
            raise UserError(f"lease {number} must be renewed to a time after {limit}, {least}")
        new = old._replace(expires=expires)
        self.refuse_overlap(new)
        return new

    def renew(self, number: int, expires: int, reason: str | None) -> Lease:
        old, new = self.lease(number), self.renewed(number, expires, self._now)
        self._connection.execute("UPDATE leases SET expires = ? WHERE id = ?", (expires, number))
        self._record("renew", old, new, reason)
        return new

    def release(self, number: int, reason: str | None) -> Lease:
        old = self.unreleased(number)
        new = old._replace(released=self._now)
        self._connection.execute("UPDATE leases SET released = ? WHERE id = ?", (self._now, number))
        self._record("release", old, new, reason)
        return new

    def unreleased(self, number: int) -> Lease:
        lease = self._unwithdrawn(number)
        if lease.released is not None:
            raise UserError(f"lease {number} was released at {show_time(lease.released)}")
        return lease

    def _on_machine(self, machine: str, where: str, values: tuple[Any, ...]) -> list[Lease]:
        found = self.leases(f"+host_key = ? AND {where}", (machine_key(machine), *values))
        return [lease for lease in found if same_machine(lease.machine, machine)]

    def refuse_overlap(self, lease: Lease) -> None:
        found = self._on_machine(lease.machine, "+start < ? AND expires > ?", (lease.end, lease.start))
        others = [it for it in found if it.id != lease.id and it.end > max(it.start, lease.start)]
        named = {gpu_key(it.machine, gpu.id): it for it in others if not it.is_count for gpu in it.gpus}
        for gpu in lease.gpus:
            if other := named.get(gpu_key(lease.machine, gpu.id)):
                raise Overlap(f"{gpu.id} of {lease.machine}", other)
        for kind, among in {gpu.kind: gpu.among for gpu in lease.gpus if gpu.among}.items():
            counts = {it: sum(gpu.is_like(kind) for gpu in it.gpus) for it in (*others, lease)}
            for moment in {max(it.start, lease.start) for it in others}:
                competing = [it for it in others if counts[it] and it.start <= moment < it.end]
                left = among - sum(map(counts.__getitem__, competing))
                if competing and left < counts[lease]:
                    raise Overlap(
                        f"only {max(left, 0)} of the {among} {kind_name(kind) or 'GPUs'} of {lease.machine} "
                        "are left to lease: it",
                        competing[-1],
                    )

    def _record(
        self, action: str, old: Lease | None, new: Lease, reason: str | None, detail: str = ""
    ) -> None:
        check_text("reason", reason or "")
        if detail:
            reason = f"{reason}: {detail}" if reason else detail
        self._connection.execute(
            "INSERT INTO lease_log VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (new.id, self._now, self._actor, action, old and old.end, new.end, reason),
        )


def _checked_entry(lease: Lease) -> Lease:
    """`checked`, with the rules that leases from earlier releases need not meet."""
    check_one_holder("owner", lease.owner)
    check_one_holder("group", lease.group or "")
    return checked(lease)


def is_operator(path: str) -> bool:
    """Whether this user may change the database, which takes new files in its folder."""
    if not os.path.exists(path):
        return True
    folder = os.path.dirname(os.path.realpath(path))
    # The file is another operator's once that one has had to replace it.
    return os.access(folder, os.W_OK) and (os.access(path, os.W_OK) or os.stat(folder).st_uid == os.geteuid())


@contextmanager
def changing(path: str, actor: str, now: int) -> Iterator[LeaseDatabase]:
    """The database, locked against other writers. An error undoes every change."""
    _refuse_export(path)
    try:
        if not is_operator(path):
            raise OSError(0, "Permission denied")
        make_folders(os.path.dirname(os.path.abspath(path)))
        with explained(path), write_transaction(path, MIGRATIONS) as connection:
            yield LeaseDatabase(connection, actor, now)
    except OSError as error:
        raise UserError(
            f"cannot write {error.filename or path}: {error.strerror}; name another file with --leases"
        ) from None


@contextmanager
def reading(path: str, timeout: float = LOCK_TIMEOUT) -> Iterator[LeaseDatabase]:
    """The database, or an empty one if there is no file yet. An older format is migrated in memory."""
    header = _refuse_export(path)
    written = int.from_bytes(header[60:64], "big") if is_database(header) else len(MIGRATIONS)
    with explained(path), ExitStack() as stack:
        if header:
            connection = open_read_only(path, MIGRATIONS[: written or None], timeout=timeout)
            stack.callback(connection.close)
        if not header or written < len(MIGRATIONS):
            copy = stack.enter_context(closing(sqlite3.connect(":memory:")))
            if header:
                connection.backup(copy)
            connection = copy
            for statement in chain.from_iterable(MIGRATIONS[written if header else 0 :]):
                connection.execute(statement)
        yield LeaseDatabase(connection)


def _refuse_export(path: str) -> bytes:
    header = read_header(path)
    if header.startswith(b'{"format":'):
        raise UserError(f"{path} is a copy from `lease export`; name the database itself with --leases")
    return header


def read_header(path: str) -> bytes:
    """The first 100 bytes of the file, or none if it is missing."""
    try:
        with open(path, "rb") as file:
            return file.read(100)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def is_database(header: bytes) -> bool:
    return header.startswith(_SQLITE)
