"""Holders' requests to renew or release: files in a sticky folder, each known by the uid that owns it."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, NamedTuple, Optional

import msgspec

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import make_folders, replace_file
from condor_gpu_monitor.common.host.users import user_name
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.leases.database import LeaseDatabase
from condor_gpu_monitor.leases.lease import MAX_REASON, Lease, check_text

_SUFFIX = ".request"
_MOST_BYTES = 16 * 1024
# One user's flood must not hold up the others. The rest wait for the next run.
_MOST_OF_A_USER = 50


class LeaseRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A request to renew, or with no `expires` to release. Applying it twice changes nothing more."""

    lease: int
    # Python 3.9 can't evaluate `X | None` for msgspec.
    expires: Optional[Annotated[int, msgspec.Meta(ge=0, le=10**11)]]  # noqa: UP045
    reason: Optional[Annotated[str, msgspec.Meta(max_length=MAX_REASON)]]  # noqa: UP045


class RenewalLimits(NamedTuple):
    """The most seconds that a renewed lease's end may be after now, and after its start."""

    ahead: float
    length: float


class RequestResult(NamedTuple):
    path: str
    user: str
    lease: int | None
    action: str  # renew, release or refuse
    detail: str


def folder_beside(database_path: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(database_path)), "lease-requests")


def check_holder(lease: Lease, user: str) -> None:
    """Refuse anyone but the lease's owner. A group's members may use a lease, but not change it."""
    if not lease.is_for(user, None):
        raise UserError(f"lease {lease.id} is for {lease.owner!r}, not for {user}; ask an operator")


def check_unexpired(lease: Lease, asked_at: float) -> None:
    if lease.expires <= asked_at:
        raise UserError(
            f"lease {lease.id} expired at {show_time(lease.expires)}; ask an operator to renew it"
        )


def file_request(folder: str, request: LeaseRequest) -> None:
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
    """Make the folder for requests if it is missing, and refuse one that is not sticky."""
    if not os.path.exists(folder):
        make_folders(folder, 0o1777, ignore_umask=True)
    if not os.stat(folder).st_mode & stat.S_ISVTX:
        raise UserError(f"users could remove each other's requests in {folder}: run chmod 1777 on it")


def apply_requests(
    folder: str, database: LeaseDatabase, limits: RenewalLimits, now: int
) -> list[RequestResult]:
    """Apply the waiting requests, oldest first. The caller removes their files once the changes are saved."""
    outcomes = []
    for path, uid in _waiting(folder):
        user, number = user_name(uid), None
        try:
            request, filed = _read(path, uid)
            number = request.lease
            check_holder(lease := database.lease(number), user)
        except UserError as error:
            outcomes.append(RequestResult(path, user, number, "refuse", str(error)))
            continue
        theirs = database.acting_for(user)
        try:
            done = _apply(theirs, lease, request, filed, limits, now)
        except UserError as error:
            done = "refuse", str(error)
            theirs.note_refusal(lease, str(error))
        outcomes.append(RequestResult(path, user, number, *done))
    return outcomes


def _apply(
    database: LeaseDatabase,
    lease: Lease,
    request: LeaseRequest,
    filed: float,
    limits: RenewalLimits,
    now: int,
) -> tuple[str, str]:
    if request.expires is None:
        return "release", f"it ended at {show_time(database.release(lease.id, request.reason).end)}"
    check_unexpired(lease, filed)
    wanted = f"a renewal to {show_time(request.expires)}"
    if request.expires > now + limits.ahead:
        raise UserError(f"{wanted} is more than the site's {show_duration(limits.ahead)} ahead")
    if request.expires > lease.start + limits.length:
        raise UserError(f"{wanted} makes it longer than the site's {show_duration(limits.length)}")
    return "renew", f"it ends at {show_time(database.renew(lease.id, request.expires, request.reason).end)}"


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


def _read(path: str, uid: int) -> tuple[LeaseRequest, float]:
    """The request and the time it was filed. A file that another user could have written is refused."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            if not is_plain or status.st_uid != uid or status.st_mode & 0o022:
                raise UserError("it is not a plain file that only its owner can write")
            return msgspec.json.decode(file.read(_MOST_BYTES), type=LeaseRequest), status.st_ctime
    except OSError as error:
        raise UserError(f"it can't be read: {error.strerror}") from None
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UserError(f"it is no request: {error}") from None
