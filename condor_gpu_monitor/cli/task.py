"""What Task Scheduler runs. It gives one of our commands what systemd would: settings, a log and a stop."""

from __future__ import annotations

import contextlib
import io
import os
import re
import signal
import sys
import threading
import time

from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import locks
from condor_gpu_monitor.common.host.windows import places
from condor_gpu_monitor.common.host.windows.tasks import Task
from condor_gpu_monitor.common.inputs.encoding import decoded

_LARGEST_LOG, _LARGEST_SETTINGS = 1024 * 1024, 64 * 1024
_LOOK_EVERY = 1.0
_LOCK_TRIES, _LOCK_WAIT = 20, 0.05


def read_settings(path: str) -> dict[str, str]:
    """Read a file of NAME=VALUE lines, as Notepad or PowerShell saves it. A backslash is no escape."""
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_SETTINGS + 1)
    except FileNotFoundError:
        return {}
    text = decoded(content) if len(content) <= _LARGEST_SETTINGS else None
    if text is None:
        raise UserError(
            f"{path} is not a text file of at most {_LARGEST_SETTINGS // 1024} KiB, in one encoding"
        )
    settings = {}
    for number, line in enumerate(map(str.strip, str(text).lstrip("\ufeff").splitlines()), 1):
        if found := re.fullmatch(r"""(\w+)\s*=\s*(["']?)(.*)\2""", line, re.ASCII):
            settings[found[1]] = found[3]
        elif line and not line.startswith("#"):
            # The line may hold a key, and anyone may read the log.
            raise UserError(f"line {number} of {path} is not NAME=VALUE")
    return settings


class _Dated(io.TextIOBase):
    """Puts the time before each line, as the monitor's own log does."""

    def __init__(self) -> None:
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        entry = "".join(f"{time.strftime('%m/%d/%y %H:%M:%S')} {line}\n" for line in lines)
        with contextlib.suppress(OSError):
            os.write(2, entry.encode(errors="replace"))
        return len(text)


def trim_log(path: str) -> None:
    """Shorten a log that has grown too large. It is copied, since an open file can't be renamed."""
    with contextlib.suppress(OSError):
        if os.path.getsize(path) > _LARGEST_LOG:
            with open(path, "r+b") as log, open(f"{path}.old", "wb") as old:
                old.write(log.read())
                log.truncate(0)


def _watch(task: Task) -> None:
    while os.path.exists(task.file):
        time.sleep(_LOOK_EVERY)
        trim_log(task.log)
    signal.raise_signal(signal.SIGINT)


def _claim(task: Task) -> None:
    # Whoever asks if the task is running holds its lock for a moment.
    for _ in range(_LOCK_TRIES):
        if locks.try_lock(task.lock) is not None:
            return
        time.sleep(_LOCK_WAIT)
    raise UserError(f"the task {task.name} is already running")


def run_task(task: Task) -> int:
    trim_log(task.log)
    with open(task.log, "ab") as log:
        os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = _Dated()
    try:
        arguments = task.arguments()
        os.environ.update({"STATE_DIRECTORY": places.TASKS, **read_settings(places.SETTINGS)})
        _claim(task)
    except (UserError, OSError) as error:
        print(f"condor_gpu_monitor: {error}")
        return 1
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_watch, args=(task,), daemon=True).start()
    return main(arguments)


if __name__ == "__main__":
    sys.exit(run_task(Task(sys.argv[1])))
