"""Signals, beyond a handler on the loop."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable

if sys.platform == "win32":
    # Ctrl-C and Ctrl-Break are all that a process there can be sent.
    QUIT, HANG_UP, NEW_FILE = (signal.SIGINT, signal.SIGBREAK), (), 0
else:
    import fcntl

    QUIT, HANG_UP, NEW_FILE = (signal.SIGINT, signal.SIGQUIT), (signal.SIGHUP,), signal.SIGIO
_PR_SET_PDEATHSIG = 1


def hold(*numbers: int) -> None:
    """Block these signals in this thread, in those that it starts, and through an exec."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def release(number: int) -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def await_sender(number: int) -> int:
    """Wait for the signal, which every thread must hold, and return the pid that sent it."""
    if sys.platform == "win32":
        import threading

        threading.Event().wait()
    return signal.sigwaitinfo([number]).si_pid


def signal_new_files(folder: str) -> None:
    """From now on, each new name in `folder` sends this process NEW_FILE. Raises OSError."""
    fcntl.fcntl(os.open(folder, os.O_RDONLY), fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT)


def ending_with_us() -> Callable[[], None]:
    """A `preexec_fn` that gets the child a SIGTERM when the thread that started it ends."""
    import ctypes  # The core has no use for it.

    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def prepare() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        if os.getppid() != parent:
            os._exit(1)

    return prepare
