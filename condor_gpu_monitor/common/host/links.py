"""Resolving a path as root, without following a link that another user could have put in it."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_MOST_NESTED_LINKS = 40  # as in the kernel
_OWN_DESCRIPTORS = "/proc/self/fd"


class UnsafeLink(PermissionError):
    def __init__(self, link: str, kind: str) -> None:
        super().__init__(
            errno.EACCES, f"{link} is {kind} that another user could have put there, so root does not use it"
        )


@contextmanager
def locate(path: str, *, follow: bool) -> Iterator[tuple[int | None, str]]:
    """Yield the `dir_fd` and the name with which to use `path`. `follow` resolves a link at its end too.

    For root, the folder is held open, so that nobody can swap it once it is checked. For other users,
    and on Windows, there is no `dir_fd`. An OSError, of the block too, is raised again naming `path`.
    """
    try:
        if sys.platform == "win32" or os.geteuid() != 0:
            is_resolved = follow and os.path.islink(path) and not _names_descriptor(path)
            yield None, os.path.realpath(path) if is_resolved else path
            return
        with ExitStack() as opened:
            yield _walk(opened, None, os.fspath(path), follow, 0)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def others_can_write(folder: int) -> bool:
    """Whether any user but root can add a name to the open folder. An ACL shows in the group's bits."""
    status = os.fstat(folder)
    return status.st_uid != 0 or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def path_of(folder: int | None, name: str) -> str:
    """The path, free of links, of what `locate` found."""
    return name if folder is None else os.path.join(os.readlink(f"{_OWN_DESCRIPTORS}/{folder}"), name)


def _names_descriptor(path: str) -> bool:
    """Whether `path` is /dev/stdout or the like, which only the kernel can resolve."""
    hops = path, os.path.join(os.path.dirname(path), os.readlink(path))
    return any(os.path.realpath(os.path.dirname(hop)) == os.path.realpath(_OWN_DESCRIPTORS) for hop in hops)


if sys.platform != "win32":

    def _open(opened: ExitStack, folder: int | None, name: str, flags: int = 0) -> int:
        descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW | flags, dir_fd=folder)
        opened.callback(os.close, descriptor)
        return descriptor

    def _walk(opened: ExitStack, start: int | None, path: str, follow: bool, depth: int) -> tuple[int, str]:
        """The open folder that holds the last name of `path`, and that name."""
        if not path:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        folder = _open(opened, start, "/" if path.startswith("/") else ".")
        *parents, name = [part for part in path.split("/") if part] or ["."]
        for part in parents:
            # O_DIRECTORY also has an automounter mount it.
            folder = _open(opened, *_resolve(opened, folder, part, depth), os.O_DIRECTORY)
        return _resolve(opened, folder, name, depth) if follow else (folder, name)

    def _resolve(opened: ExitStack, folder: int, name: str, depth: int) -> tuple[int, str]:
        """Where one name leads. Another user's link may lead only to what is that user's anyway."""
        try:
            link = _open(opened, folder, name)
        except FileNotFoundError:
            return folder, name
        status, parent = os.fstat(link), os.fstat(folder)
        if not stat.S_ISLNK(status.st_mode) or os.path.samestat(parent, os.stat(_OWN_DESCRIPTORS)):
            return folder, name
        if depth > _MOST_NESTED_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        target = _walk(opened, folder, os.readlink("", dir_fd=link), True, depth + 1)
        # Whoever can write a folder can rename root's link in it, unless the folder is sticky.
        is_sticky = parent.st_uid == 0 and parent.st_mode & stat.S_ISVTX and status.st_nlink == 1
        if status.st_uid == 0 and (is_sticky or not others_can_write(folder)):
            return target
        author = status.st_uid or parent.st_uid
        if author == 0 or author != _folder_owner(*target):
            raise UnsafeLink(path_of(folder, name), "a link")
        return target

    def _folder_owner(folder: int, name: str) -> int:
        """The owner of `name` if that is a folder, or else of the folder that holds it."""
        try:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return os.fstat(folder).st_uid
        return (status if stat.S_ISDIR(status.st_mode) else os.fstat(folder)).st_uid
