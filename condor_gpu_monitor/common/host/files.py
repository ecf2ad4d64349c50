"""Writing files. Use these in place of `open`, `os.unlink` and the like wherever root may be the writer.

As root, none of them follows a link that another user could have made. They raise OSError, naming the path.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

from condor_gpu_monitor.common.host.links import UnsafeLink, locate, others_can_write, path_of

_Result = TypeVar("_Result")

if sys.platform == "win32":
    from condor_gpu_monitor.common.host.windows.sharing import when_free as when_free

    FOLDER_ONLY = 0  # only a startd's monitor opens folders
    _NO_FOLLOW = _NO_WAIT = _PATH_ONLY = 0

    def set_mode(descriptor: int, mode: int) -> None:
        """A file takes its access list from its folder."""

    def may_read(path: str) -> bool:
        """Only opening it tells."""
        return True
else:
    FOLDER_ONLY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    _NO_FOLLOW, _NO_WAIT, _PATH_ONLY = os.O_NOFOLLOW, os.O_NONBLOCK, os.O_PATH
    set_mode = os.fchmod

    def may_read(path: str) -> bool:
        return os.access(path, os.R_OK, effective_ids=True)

    def when_free(use: Callable[[], _Result]) -> _Result:
        """Read, replace or remove a file that another process may have open, which only Windows minds."""
        return use()


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    """As `os.open`, for a file that is used in place. It also serves as the `opener` of `open`."""
    with locate(path, follow=not flags & (_NO_FOLLOW | os.O_EXCL)) as (folder, name):
        return _open_in(folder, name, flags, mode)


def _open_in(folder: int | None, name: str, flags: int, mode: int = 0o666) -> int:
    if folder is None or not others_can_write(folder):
        return os.open(name, flags, mode, dir_fd=folder)
    _check_plain(folder, name)
    # It is checked again once it is open, since it may have been swapped, and only then truncated.
    descriptor = os.open(name, flags & ~os.O_TRUNC | _NO_FOLLOW | _NO_WAIT, mode, dir_fd=folder)
    try:
        _check_status(os.fstat(descriptor), folder, name)
        if flags & os.O_TRUNC:
            os.ftruncate(descriptor, 0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _check_plain(folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _check_status(os.stat(name, dir_fd=folder, follow_symlinks=False), folder, name)


def _check_status(status: os.stat_result, folder: int, name: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        return
    if not stat.S_ISREG(status.st_mode):
        raise UnsafeLink(path_of(folder, name), "a link or a special file")
    if status.st_nlink > 1:
        raise UnsafeLink(path_of(folder, name), "a hard link")


def checked_path(path: str, *suffixes: str) -> str:
    """The real path, for a library that opens the file by name, and those beside it with these suffixes."""
    with locate(path, follow=True) as (folder, name):
        if folder is None:
            return os.path.realpath(name)
        if others_can_write(folder):
            for suffix in ("", *suffixes):
                _check_plain(folder, name + suffix)
        return path_of(folder, name)


def replace_file(path: str, content: bytes, *, durable: bool = False, mode: int = 0o644) -> None:
    """Replace whatever has this name, a link too, so that a reader sees the old file or the new one whole.

    The file has `mode` whatever the umask. `durable` waits for the disk.
    """
    with locate(path, follow=False) as (folder, name):
        _replace_in(folder, name, [content], durable, mode)


def _replace_in(folder: int | None, name: str, chunks: Iterable[bytes], durable: bool, mode: int) -> None:
    # Each writer has a name of its own. HTCondor skips dotfiles in a configuration folder.
    temporary = os.path.join(os.path.dirname(name), f".{os.urandom(8).hex()}.new")
    try:
        with open(
            os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb"
        ) as file:
            set_mode(file.fileno(), mode)
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        when_free(lambda: os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder))
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        raise


def save_output(path: str, content: bytes, *, durable: bool = False, mode: int | None = None) -> None:
    """Write to a path that the user named, which may be a link, a device or /dev/stdout.

    A file is replaced whole. Without `mode`, it keeps its mode, and a new one's follows the umask.
    """
    with locate(path, follow=True) as (folder, name):
        try:
            old = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            old = None
        if old and not stat.S_ISREG(old.st_mode):
            with open(_open_in(folder, name, os.O_WRONLY | os.O_APPEND), "wb") as device:
                device.write(content)
            return
        if mode is None:
            os.umask(umask := os.umask(0o077))
            mode = old.st_mode & 0o777 if old else 0o666 & ~umask
        _replace_in(folder, name, [content], durable, mode)


def renew_file(path: str) -> None:
    """Replace a file with an equal copy, which no other process has open."""
    with locate(path, follow=False) as (folder, name), open(_open_in(folder, name, os.O_RDONLY), "rb") as old:
        mode = os.fstat(old.fileno()).st_mode & 0o777
        _replace_in(folder, name, iter(lambda: old.read(2**16), b""), True, mode)


def change_mode(path: str, mode: int) -> None:
    """As `os.chmod`. It leaves this process's POSIX locks on the file, which closing it would end."""
    with locate(path, follow=False) as (folder, name):
        if folder is None:
            os.chmod(name, mode)
            return
        descriptor = _open_in(folder, name, _PATH_ONLY | _NO_FOLLOW)
        try:
            os.chmod(f"/proc/self/fd/{descriptor}", mode)
        finally:
            os.close(descriptor)


def remove_file(path: str) -> None:
    """As `os.unlink`."""
    with locate(path, follow=False) as (folder, name):
        when_free(lambda: os.unlink(name, dir_fd=folder))


def rename_file(path: str, new_path: str) -> None:
    """As `os.replace`."""
    with locate(path, follow=False) as (folder, name), locate(new_path, follow=False) as (new_folder, new):
        os.replace(name, new, src_dir_fd=folder, dst_dir_fd=new_folder)


def make_folders(path: str, mode: int = 0o777, *, ignore_umask: bool = False) -> None:
    """Make the folder with `mode`, and its parents, where they are missing."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(os.path.abspath(path))
    if parent != os.path.abspath(path) and not os.path.exists(parent):
        make_folders(parent, mode & 0o755 if ignore_umask else mode, ignore_umask=ignore_umask)
    # A chmod afterwards could be led to another folder.
    umask = os.umask(0) if ignore_umask else None
    try:
        with locate(path, follow=False) as (folder, name):
            os.mkdir(name, mode, dir_fd=folder)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
    finally:
        if umask is not None:
            os.umask(umask)


def make_folder_like(path: str, model: str) -> None:
    """Make a missing folder that all may read. Root gives it to the owner of the folder `model`."""
    if not os.path.isdir(path):
        make_folders(path, 0o755, ignore_umask=True)
        descriptor = open_file(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            give_to_owner_of(descriptor, model)
        finally:
            os.close(descriptor)


def give_to_owner_of(descriptor: int, model: str) -> None:
    """As root, give an open file of root's the user and group of the file `model`."""
    if os.geteuid() == os.fstat(descriptor).st_uid == 0:
        status = os.stat(model)
        os.fchown(descriptor, status.st_uid, status.st_gid)
