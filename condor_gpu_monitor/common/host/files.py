"""Replacing a file so that a reader sees the old one or the new one, and never a part."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

if sys.platform == "win32":
    from condor_gpu_monitor.common.host.windows.sharing import when_free as when_free

    FOLDER_ONLY = 0  # only a startd's monitor opens folders

    def set_mode(descriptor: int, mode: int) -> None:
        """A file takes its access list from its folder."""

    def may_read(path: str) -> bool:
        """Only opening it tells."""
        return True
else:
    FOLDER_ONLY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    set_mode = os.fchmod

    def may_read(path: str) -> bool:
        return os.access(path, os.R_OK, effective_ids=True)

    def when_free(use: Callable[[], _Result]) -> _Result:
        """Read, replace or remove a file that another process may have open, which only Windows minds."""
        return use()


def replace_file(path: str, content: bytes, *, durable: bool = False, mode: int = 0o644) -> None:
    """The file has `mode` whatever the umask. `durable` waits for the disk."""
    # Each writer has a name of its own. HTCondor skips dotfiles in a configuration folder.
    temporary = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.new")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            set_mode(file.fileno(), mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        when_free(lambda: os.replace(temporary, path))
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, path) from None
        raise
