"""The worker's child process, and the pipes to it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

import condor_gpu_monitor
from condor_gpu_monitor.common.host import pipes
from condor_gpu_monitor.common.host.python import start_with_pipes
from condor_gpu_monitor.node.sampling.messages import Receiver, send

# Without `site` and tracebacks' columns, the worker starts faster and smaller.
_OPTIONS = "-I", "-S", "-X", "no_debug_ranges"
_START = (
    "import sys; sys.path[:] = sys.argv[4:]; from condor_gpu_monitor.node.sampling.worker import main; "
    "from condor_gpu_monitor.common.host.pipes import inherited; main(*map(inherited, sys.argv[1:4]))"
)


class WorkerProcess:
    """Starts a worker, or raises OSError. `stderr` is a descriptor that never blocks."""

    def __init__(self) -> None:
        (requests, self._requests), (alarm, self._alarm) = pipes.make(), pipes.make()
        (reports, their_reports), (self.stderr, their_stderr) = pipes.make(), pipes.make()
        self.reports = Receiver(reports)
        passed = requests, alarm, their_reports
        paths = [os.path.dirname(condor_gpu_monitor.__path__[0]), *filter(None, sys.path[1:])]
        try:
            self._child = start_with_pipes(
                lambda names: [*_OPTIONS, "-c", _START, *names, *paths], passed, their_stderr
            )
        except OSError:
            self._close_pipes()
            raise
        finally:
            for descriptor in (*passed, their_stderr):
                os.close(descriptor)
        pipes.never_block(self._alarm)
        pipes.never_block(self.stderr)

    def send(self, message: object) -> None:
        # The end of the other pipe tells of a dead worker.
        with contextlib.suppress(OSError):
            send(self._requests, message)

    def hurry(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._alarm, b"!")

    def kill(self) -> None:
        self._close_pipes()
        self._child.kill()

    def has_ended(self, wait: float = 0.0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(wait)
        return self._child.returncode is not None

    def _close_pipes(self) -> None:
        for descriptor in self._requests, self._alarm, self.reports.descriptor, self.stderr:
            pipes.close(descriptor)
