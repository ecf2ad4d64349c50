"""Files that several processes use."""

from __future__ import annotations

import msvcrt
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

assert sys.platform == "win32"

_Result = TypeVar("_Result")
_TRIES, _WAIT = 50, 0.02


def when_free(use: Callable[[], _Result]) -> _Result:
    """Call `use`, and retry while its file is busy.

    A file can't be replaced while a reader has it open, nor be opened while it is being replaced.
    """
    for _ in range(_TRIES):
        try:
            return use()
        except PermissionError:
            time.sleep(_WAIT)
    return use()


def try_lock(path: str) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    if _take(descriptor):
        return descriptor
    os.close(descriptor)
    return None


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            if not _take(file.fileno()):
                return True
            # Closing the file frees it too, but not at once.
            msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
    except OSError:
        pass
    return False


def _take(descriptor: int) -> bool:
    try:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    except OSError:  # not only PermissionError, since Wine gives no cause
        return False
    return True
