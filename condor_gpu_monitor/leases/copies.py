"""A copy of the current leases: what `lease export` writes, and what a node keeps of the last good ones."""

from __future__ import annotations

import codecs
import os
from typing import Annotated, Optional

import msgspec

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.leases.database import is_database, read_header, reading
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, checked

FORMAT = 1
MOST_BYTES = 64 * 1024 * 1024
_LOCK_TIMEOUT = 5.0


class Copy(msgspec.Struct):
    leases: list[Lease]
    revision: int  # the book's
    exported: int | None = None  # None if it was read from the book itself


def as_bytes(copy: Copy) -> bytes:
    """JSON, with a line for each lease. It leaves out the projects, which are for bills."""
    head = {"format": FORMAT, "revision": copy.revision, "exported": copy.exported}
    lines = b",\n".join(
        msgspec.json.encode([it.id, it.machine, it.owner, it.group, it.reason, it.start, it.end, it.gpus])
        for it in copy.leases
    )
    return msgspec.json.encode(head)[:-1] + b',"leases":[\n' + lines + b"\n]}\n"


# Python 3.9 can't evaluate `X | None` for msgspec.
_Text = Optional[str]
_Time = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
_Gpu = tuple[str, _Text, _Text, float, Optional[int]]


class _Head(msgspec.Struct):
    format: int


class _File(_Head):
    revision: _Time
    exported: Optional[_Time]  # noqa: UP045
    leases: list[tuple[_Time, str, str, _Text, str, _Time, _Time, list[_Gpu]]]


def read_copy(path: str, now: float) -> Copy | None:
    """From the book or from an exported file. None if the file is missing or empty."""
    header = read_header(path)
    if not header:
        return None
    if is_database(header):
        with reading(path, _LOCK_TIMEOUT) as book:
            # In this order, a change between the two makes the copy look older, and never newer.
            revision = book.revision()
            return Copy(book.current(now), revision)
    if os.path.getsize(path) > MOST_BYTES:
        raise UserError(f"{path} is damaged: it is larger than {MOST_BYTES >> 20} MiB")
    with open(path, "rb") as file:
        content = file.read()
    try:
        text = content.decode("utf-16" if content.startswith(codecs.BOM_UTF16) else "utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Head).format) != FORMAT:
            raise ValueError(f"it has format {found}, and this release knows format {FORMAT}")
        saved = msgspec.json.decode(text, type=_File)
        leases = [
            Lease(owner, reason, machine, tuple(map(LeasedGpu._make, gpus)), start, end, group, id=number)
            for number, machine, owner, group, reason, start, end, gpus in saved.leases
            if end > now
        ]
        return Copy(list(map(checked, leases)), saved.revision, saved.exported)
    except (msgspec.MsgspecError, ValueError, RecursionError, UserError) as error:
        raise UserError(f"{path} is damaged, or is no file of leases: {error}") from None
