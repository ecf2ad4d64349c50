"""The archive's folder. Files never change, and replacing the manifest commits an update.

A reader takes no lock. It opens all the listed files at once, so that it keeps those that a writer deletes.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import DecodeError, Struct, json

from condor_gpu_monitor.common.archive_folder import MANIFEST
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import files, locks
from condor_gpu_monitor.pool.allocation.database import Database, quoted, temporary_database
from condor_gpu_monitor.pool.archive.manifest import FORMAT, Manifest, Part
from condor_gpu_monitor.pool.history.coverage import Period

TABLES = "ads", "runs", "gpu_states", "demand"
# A month's small parts are merged once there are more than this many, into parts of up to so many rows.
SMALL_PARTS, MOST_ROWS = 4, 250_000
_PARQUET = (
    "FORMAT parquet, COMPRESSION zstd, WRITE_BLOOM_FILTER false, ROW_GROUP_SIZE 16384, "
    f"KV_METADATA {{condor_gpu_monitor_archive_format: '{FORMAT}'}}"
)
_OURS = re.compile(r"\d{4}-\d\d\.\d+\.parquet|\.[0-9a-f]{16}\.new")
_ALWAYS = Period()


class Damaged(UserError):
    """A file of the archive is missing, or is not as it was written."""


class _Format(Struct):
    format: int


def exists(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, MANIFEST))


def read_manifest(folder: str) -> Manifest:
    path = os.path.join(folder, MANIFEST)
    try:
        with open(path, "rb", opener=files.open_file) as file:
            content = file.read()
        if (version := json.decode(content, type=_Format).format) > FORMAT:
            raise UserError(f"the archive {folder} has format {version}, which needs a newer release")
        return json.decode(content, type=Manifest)
    except FileNotFoundError:
        raise UserError(f"there is no archive in {folder}: it has no {MANIFEST}") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError as error:
        raise Damaged(f"{path} is damaged ({error}): restore the archive from a backup") from None


class Archive:
    """The archive as one update left it. Changes are in temporary files, and private, until `commit`."""

    def __init__(self, folder: str, database: Database) -> None:
        self.folder, self.database = folder, database
        # It goes by path, and those of our descriptors recur.
        database.execute("SET enable_external_file_cache = false")
        self._descriptors: dict[str, int] = {}  # by the file's path within the archive, as are the next two
        self._checked: set[str] = set()
        self._uncommitted: set[str] = set()
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        while True:
            self.manifest = read_manifest(folder)
            # A file that has gone meanwhile was replaced by an update. One that is still listed is missing.
            if self._open_files() or read_manifest(folder).parts == self.manifest.parts:
                break
            self.close()

    def _open_files(self) -> bool:
        """Returns whether all were there."""
        names = [part.file(table) for part in self.manifest.parts for table in part.checksums]
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._descriptors[name] = files.open_file(os.path.join(self.folder, name), os.O_RDONLY)
        return len(self._descriptors) == len(names)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def parts(self, table: str, period: Period = _ALWAYS) -> list[Part]:
        """The table's parts that may tell of the period."""
        return [
            part
            for part in self.manifest.parts
            if table in part.checksums and (not part.since or part.until >= period.since)
            if part.since <= period.until
        ]

    def size(self) -> int:
        """The bytes of all files."""
        return sum(os.fstat(descriptor).st_size for descriptor in self._descriptors.values())

    def check(self, part: Part, table: str) -> None:
        """Raises `Damaged` unless the part's file in this table is as it was written."""
        name = part.file(table)
        if name in self._checked:
            return
        if name not in self._descriptors or _checksum(self._descriptors[name]) != part.checksums[table]:
            fault = "damaged" if name in self._descriptors else "missing"
            raise Damaged(
                f"{os.path.join(self.folder, name)} is {fault}: restore it from a backup, or give it up with "
                f"`condor_gpu_monitor archive discard {name}`"
            )
        self._checked.add(name)

    def is_sound(self, part: Part, table: str) -> bool:
        try:
            self.check(part, table)
        except Damaged:
            return False
        return True

    def scan(self, table: str, parts: Sequence[Part]) -> str:
        """The SQL table function that reads these parts of a table. There must be at least one."""
        for part in parts:
            self.check(part, table)
        paths = [f"/proc/self/fd/{self._descriptors[part.file(table)]}" for part in parts]
        return f"read_parquet({paths}, union_by_name = true)"

    def add_part(self, queries: Mapping[str, str], month: str, **fields: Any) -> Part:
        """Adds a part with each table's query's rows. `fields` are those of `Part` from `since` on."""
        named = Part(month, self.manifest.next_number, {}, 0, 0, 0)
        self.manifest.next_number += 1
        counts, temporary = [], os.path.join(self.database.folder, "part.parquet")
        # An open part lasts only until the next update, so it is not worth compressing well.
        form = f"{_PARQUET}, COMPRESSION_LEVEL {3 if fields.get('is_open') else 9}"
        for table, query in queries.items():
            counts.append(self.database.rows(f"COPY ({query}) TO {quoted(temporary)} ({form})")[0][0])
            name = named.file(table)
            self._descriptors[name] = os.open(temporary, os.O_RDONLY)
            os.unlink(temporary)
            named.checksums[table] = _checksum(self._descriptors[name])
            self._checked.add(name)
            self._uncommitted.add(name)
        part = Part(month, named.number, named.checksums, counts[0], **fields)
        self.manifest.parts.append(part)
        if not part.rows:
            self.remove_part(part)
        return part

    def remove_part(self, part: Part) -> None:
        self.manifest.parts.remove(part)
        for name in map(part.file, part.checksums):
            self._uncommitted.discard(name)
            if name in self._descriptors:
                os.close(self._descriptors.pop(name))

    def rewrite(self, parts: Sequence[Part], conditions: Mapping[str, str] | None = None) -> None:
        """Replaces parts of one month and kind by one, with the rows that meet each table's condition."""
        tables = parts[0].checksums
        self.add_part(
            {it: f"FROM {self.scan(it, parts)} WHERE {(conditions or {}).get(it, 'true')}" for it in tables},
            parts[0].month,
            since=min(part.since for part in parts),
            until=max(part.until for part in parts),
            is_open=parts[0].is_open,
            submitted=(min(it.submitted[0] for it in parts), max(it.submitted[1] for it in parts)),
            attribute_lists=tuple(sorted({index for part in parts for index in part.attribute_lists})),
            rules=parts[0].rules,
            has_skipped=any(part.has_skipped for part in parts),
        )
        for part in parts:
            self.remove_part(part)

    def merge_small_parts(self) -> None:
        """Merges parts of like size, so that a row is rewritten only a few times in its life."""
        groups = defaultdict(list)
        for part in sorted(self.manifest.parts, key=lambda part: part.rows):
            if part.rows < MOST_ROWS / 2:
                groups[part.month, part.is_open, part.rules, tuple(part.checksums)].append(part)
        latest = max((part.month for part in self.manifest.parts), default="")
        for (month, *_), small in groups.items():
            most = SMALL_PARTS if month == latest else 2
            if len(small) > most:
                # A damaged file must not stop the updates, while the schedds' histories rotate away.
                small = [part for part in small if all(self.is_sound(part, it) for it in part.checksums)]
            if len(small) <= most:
                continue
            chosen = small[:2]
            for part in small[2:]:
                rows = sum(it.rows for it in chosen)
                if rows + part.rows <= MOST_ROWS and part.rows <= 2 * rows:
                    chosen.append(part)
            self.rewrite(chosen)

    def commit(self) -> None:
        """Makes all changes lasting and visible at once. Only `writing` may give the archive for this."""
        self.merge_small_parts()
        try:
            # Files that a killed update left may take the room that this one needs.
            self._delete_unlisted(read_manifest(self.folder).parts)
            for name in sorted(self._uncommitted):
                make_subfolder(self.folder, os.path.dirname(name))
                path = os.path.join(self.folder, name)
                files.replace_file(path, b"".join(_blocks(self._descriptors[name])), durable=True)
            _sync_folders({os.path.join(self.folder, os.path.dirname(name)) for name in self._uncommitted})
            _write_manifest(self.folder, self.manifest)
        except OSError as error:
            self._delete_unlisted(read_manifest(self.folder).parts)
            raise UserError(
                f"cannot write in {self.folder}: {error.strerror}. Nothing in it is lost"
            ) from None
        self._uncommitted.clear()
        self._delete_unlisted(self.manifest.parts)

    def _delete_unlisted(self, parts: Iterable[Part]) -> None:
        listed = {part.file(table) for part in parts for table in part.checksums}
        for table in "", *TABLES:
            with contextlib.suppress(FileNotFoundError):
                for name in os.listdir(os.path.join(self.folder, table)):
                    if _OURS.fullmatch(name) and f"{table}/{name}" not in listed:
                        files.remove_file(os.path.join(self.folder, table, name))


def _blocks(descriptor: int) -> Iterator[bytes]:
    os.lseek(descriptor, 0, os.SEEK_SET)
    return iter(partial(os.read, descriptor, 1 << 20), b"")


def _checksum(descriptor: int) -> int:
    checksum = 0
    for block in _blocks(descriptor):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _sync_folders(folders: Iterable[str]) -> None:
    """Waits until the names of their files are on the disk."""
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write_manifest(folder: str, manifest: Manifest) -> None:
    files.replace_file(os.path.join(folder, MANIFEST), json.encode(manifest) + b"\n", durable=True)
    _sync_folders([folder])


def make_subfolder(folder: str, name: str) -> None:
    """Makes a folder in the archive that the archive's owner can write, though root made it."""
    files.make_folder_like(os.path.join(folder, name), folder)


@contextlib.contextmanager
def writing(folder: str) -> Iterator[Archive]:
    """Yields the archive in an existing folder, under its lock. An empty folder becomes an archive."""
    with contextlib.ExitStack() as cleanup:
        try:
            lock = locks.try_lock(os.path.join(folder, "lock"))
            if lock is None:
                raise UserError(f"another update of {folder} is running; try again when it has ended")
            held = cleanup.enter_context(open(lock, "rb"))
            # A process that asks a daemon may outlive a killed update, and must not keep the lock.
            os.register_at_fork(after_in_child=held.close)
            files.give_to_owner_of(lock, folder)
            if not exists(folder):
                if stored := set(os.listdir(folder)) & set(TABLES):
                    raise Damaged(
                        f"{folder} has {min(stored)}/ but no {MANIFEST}: restore that from a backup"
                    )
                _write_manifest(folder, Manifest())
        except OSError as error:
            raise UserError(f"cannot write in {folder}: {error.strerror}") from None
        database = cleanup.enter_context(temporary_database())
        yield cleanup.enter_context(contextlib.closing(Archive(folder, database)))
