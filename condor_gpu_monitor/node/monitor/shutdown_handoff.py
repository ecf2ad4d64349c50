"""Hands over to a detached monitor when the startd shuts down.

The startd ends its cron jobs at once, though its jobs may retire for days.

The detached monitor is no cron job, and ends with the startd.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from condor_gpu_monitor.common.host import proc, signals
from condor_gpu_monitor.common.host.python import module_command
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.runtime.loop import Loop

_VARIABLE = "GPU_MONITOR_SUCCEEDS"
# The startd kills a cron job a second after it has asked it to end.
_LONGEST_WAIT = 3.0


def on_termination(loop: Loop, action: Callable[[int], None]) -> None:
    """Run `action` with the pid that sent SIGTERM, which every thread must have blocked."""

    def wait() -> None:
        sender = signals.await_sender(signal.SIGTERM)
        loop.post(lambda: action(sender))

    threading.Thread(target=wait, daemon=True).start()


def start_detached_monitor(startd: ProcessId) -> None:
    myself = proc.stat(os.getpid())
    subprocess.Popen(
        module_command("condor_gpu_monitor"),
        env={**os.environ, _VARIABLE: json.dumps([startd, myself.id if myself else startd])},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def inherited_startd() -> ProcessId | None:
    """In a detached monitor, wait for the previous one to exit, and return their startd. Otherwise None."""
    if _VARIABLE not in os.environ:
        return None
    startd, predecessor = (ProcessId(*fields) for fields in json.loads(os.environ[_VARIABLE]))
    deadline = time.monotonic() + _LONGEST_WAIT
    while proc.is_alive(predecessor) and time.monotonic() < deadline:
        time.sleep(0.02)
    return startd
