"""Pipes to a child. It inherits handles, not descriptors."""

from __future__ import annotations

import _winapi
import msvcrt
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import subprocess

assert sys.platform == "win32"

# Linux's size. In the usual 4 KiB, a request to a worker that stands still could block the core.
_ROOM = 65536


def make() -> tuple[int, int]:
    reading, writing = _winapi.CreatePipe(None, _ROOM)
    return inherited(reading), inherited(writing)


def inherited(handle: str | int) -> int:
    return msvcrt.open_osfhandle(int(handle), os.O_NOINHERIT)


def has_input(descriptor: int) -> bool:
    try:
        return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
    except OSError:
        return True


def start_python(
    arguments: Callable[[list[str]], list[str]], passed: Sequence[int], stderr: int
) -> subprocess.Popen[bytes]:
    import subprocess  # only here, since the worker has no use for it

    handles = [msvcrt.get_osfhandle(descriptor) for descriptor in passed]
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    # A virtual environment's python.exe only starts this one, and would hold the pipes open beside it.
    python = getattr(sys, "_base_executable", sys.executable)
    return subprocess.Popen(
        [python, *arguments(list(map(str, handles)))],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
        creationflags=subprocess.DETACHED_PROCESS,
    )
