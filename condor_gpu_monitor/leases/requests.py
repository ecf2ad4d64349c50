"""Holders' requests to renew or release: files in a sticky folder, each known by the uid that owns it."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, NamedTuple, Optional

import msgspec

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import replace_file
from condor_gpu_monitor.common.host.users import user_name
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.leases.database import LeaseBook
from condor_gpu_monitor.leases.lease import MAX_REASON, Lease, check_text

_SUFFIX = ".request"
_MOST_BYTES = 16 * 1024
# One user's flood must not hold up the others. The rest wait for the next run.
_MOST_OF_A_USER = 50


class Request(msgspec.Struct, forbid_unknown_fields=True):
    """With no `expires`, it is for a release. One that is applied twice changes nothing more."""

    lease: int
    # Python 3.9 can't evaluate `X | None` for msgspec.
    expires: Optional[Annotated[int, msgspec.Meta(ge=0, le=10**11)]]  # noqa: UP045
    reason: Optional[Annotated[str, msgspec.Meta(max_length=MAX_REASON)]]  # noqa: UP045


class Limits(NamedTuple):
    """Seconds: from now to a renewed lease's end, and from its start to that end."""

    ahead: float
    length: float


class Outcome(NamedTuple):
    path: str
    user: str
    lease: int | None
    action: str  # renew, release or refuse
    detail: str


def folder_beside(book_path: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(book_path)), "lease-requests")


def check_holder(lease: Lease, user: str) -> None:
    """A group's members may use a lease, but only its owner may ask to change it."""
    if not lease.is_for(user, None):
        raise UserError(f"lease {lease.id} is for {lease.owner!r}, not for {user}; ask an operator")


def check_unexpired(lease: Lease, asked_at: float) -> None:
    if lease.expires <= asked_at:
        raise UserError(
            f"lease {lease.id} expired at {show_time(lease.expires)}; ask an operator to renew it"
        )


def file_request(folder: str, request: Request) -> None:
    check_text("reason", request.reason or "")
    try:
        path = os.path.join(folder, f"{request.lease}-{os.urandom(8).hex()}{_SUFFIX}")
        replace_file(path, msgspec.json.encode(request), durable=True)
    except OSError as error:
        raise UserError(
            f"you can't write the lease database, nor leave a request in {folder}: {error.strerror}. "
            "Ask an operator to change the lease, or to run `lease apply` from cron"
        ) from None


def open_folder(folder: str) -> None:
    """Makes it if need be."""
    if not os.path.exists(folder):
        os.mkdir(folder)
        os.chmod(folder, 0o1777)
    if not os.stat(folder).st_mode & stat.S_ISVTX:
        raise UserError(f"users could remove each other's requests in {folder}: run chmod 1777 on it")


def apply_requests(folder: str, book: LeaseBook, limits: Limits, now: int) -> list[Outcome]:
    """Oldest first. Remove the outcomes' files once the book's changes are saved."""
    outcomes = []
    for path, uid in _waiting(folder):
        user, number = user_name(uid), None
        try:
            request, filed = _read(path, uid)
            number = request.lease
            check_holder(lease := book.lease(number), user)
        except UserError as error:
            outcomes.append(Outcome(path, user, number, "refuse", str(error)))
            continue
        theirs = book.acting_for(user)
        try:
            done = _apply(theirs, lease, request, filed, limits, now)
        except UserError as error:
            done = "refuse", str(error)
            theirs.note_refusal(lease, str(error))
        outcomes.append(Outcome(path, user, number, *done))
    return outcomes


def _apply(
    book: LeaseBook, lease: Lease, request: Request, filed: float, limits: Limits, now: int
) -> tuple[str, str]:
    if request.expires is None:
        return "release", f"it ended at {show_time(book.release(lease.id, request.reason).end)}"
    check_unexpired(lease, filed)
    wanted = f"a renewal to {show_time(request.expires)}"
    if request.expires > now + limits.ahead:
        raise UserError(f"{wanted} is more than the site's {show_duration(limits.ahead)} ahead")
    if request.expires > lease.start + limits.length:
        raise UserError(f"{wanted} makes it longer than the site's {show_duration(limits.length)}")
    return "renew", f"it ends at {show_time(book.renew(lease.id, request.expires, request.reason).end)}"


def _waiting(folder: str) -> Iterator[tuple[str, int]]:
    found = []
    for entry in os.scandir(folder):
        try:
            if entry.name.endswith(_SUFFIX) and not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                found.append((status.st_ctime_ns, entry.path, status.st_uid))
        except FileNotFoundError:  # Its owner took it back.
            continue
    taken: Counter[int] = Counter()
    for _, path, uid in sorted(found):
        taken[uid] += 1
        if taken[uid] <= _MOST_OF_A_USER:
            yield path, uid


def _read(path: str, uid: int) -> tuple[Request, float]:
    """And when it was filed. Only a plain file that no one else could have written speaks for its owner."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            if not is_plain or status.st_uid != uid or status.st_mode & 0o022:
                raise UserError("it is not a plain file that only its owner can write")
            return msgspec.json.decode(file.read(_MOST_BYTES), type=Request), status.st_ctime
    except OSError as error:
        raise UserError(f"it can't be read: {error.strerror}") from None
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UserError(f"it is no request: {error}") from None
