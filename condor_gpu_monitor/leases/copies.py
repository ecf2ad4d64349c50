"""A copy of the current leases: what `lease export` writes, and what a node keeps of the last good ones."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.leases.database import is_database, read_header, reading
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, checked

FORMAT = 1
MOST_BYTES = 64 * 1024 * 1024
_LOCK_TIMEOUT = 5.0


class LeaseCopy(NamedTuple):
    leases: list[Lease]
    revision: int  # the database's
    exported: int | None = None  # None if it was read from the database itself


def as_bytes(copy: LeaseCopy) -> bytes:
    """Return the copy as JSON, with a line for each lease. Projects, which are for bills, are left out."""
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    head = encode({"format": FORMAT, "revision": copy.revision, "exported": copy.exported})
    lines = ",\n".join(
        encode([it.id, it.machine, it.owner, it.group, it.reason, it.start, it.end, it.gpus])
        for it in copy.leases
    )
    return f'{head[:-1]},"leases":[\n{lines}\n]}}\n'.encode()


_TEXT_OR_NULL, _COUNT_OR_NULL = (str, type(None)), (int, type(None))
_LEASE_TYPES = int, str, str, _TEXT_OR_NULL, str, int, int, list
_GPU_TYPES = str, _TEXT_OR_NULL, _TEXT_OR_NULL, (int, float), _COUNT_OR_NULL


def _typed(row: Any, types: tuple[Any, ...]) -> list[Any]:
    """Return `row` if it is a list of these types, with no negative or huge whole number."""
    if not (isinstance(row, list) and len(row) == len(types) and all(map(isinstance, row, types))):
        raise ValueError(f"{row!r:.100} has the wrong fields")
    if any(isinstance(value, int) and not 0 <= value <= 10**12 for value in row):
        raise ValueError(f"{row!r:.100} has a number out of range")
    return row


def _lease_of(row: Any) -> Lease:
    number, machine, owner, group, reason, start, end, gpus = _typed(row, _LEASE_TYPES)
    leased = tuple(LeasedGpu(*_typed(gpu, _GPU_TYPES)) for gpu in gpus)
    return Lease(owner, reason, machine, leased, start, end, group, id=number)


def read_copy(path: str, now: float) -> LeaseCopy | None:
    """Read the leases that have not ended from a database or an export. None if it is missing or empty."""
    header = read_header(path)
    if not header:
        return None
    if is_database(header):
        with reading(path, _LOCK_TIMEOUT) as database:
            # In this order, a change between the two makes the copy look older, and never newer.
            revision = database.revision()
            return LeaseCopy(database.current(now), revision)
    if os.path.getsize(path) > MOST_BYTES:
        raise UserError(f"{path} is damaged: it is larger than {MOST_BYTES >> 20} MiB")
    with open(path, "rb") as file:
        content = file.read()
    try:
        saved = dict(json.loads(content))
        if saved.get("format") != FORMAT:
            raise ValueError(f"it has format {saved.get('format')}, and this release knows format {FORMAT}")
        fields = [saved.get(name) for name in ("leases", "revision", "exported")]
        rows, revision, exported = _typed(fields, (list, int, _COUNT_OR_NULL))
        return LeaseCopy(
            [checked(lease) for lease in map(_lease_of, rows) if lease.end > now], revision, exported
        )
    except (TypeError, ValueError, RecursionError, UserError) as error:
        raise UserError(f"{path} is damaged, or is no file of leases: {error}") from None
