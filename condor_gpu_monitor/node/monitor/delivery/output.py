"""Writes ads to the startd's pipe without blocking, and ends the monitor when the pipe is closed."""

from __future__ import annotations

import select

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, describe
from condor_gpu_monitor.node.startd.cron import CronOutput

_COMPLAIN_AFTER = 2.0


class Output(CronOutput):
    def __init__(self, loop: Loop, log: Log) -> None:
        super().__init__()
        self.closed = False
        self._loop, self._log = loop, log
        self._was_blocked = False

    def flush(self) -> None:
        try:
            super().flush()
        except OSError as error:
            self.closed = True
            self._log.problem("stdout", f"closed ({describe(error)}); exiting")
            self._loop.stop()
            return
        if self.blocked and not self._was_blocked:
            self._loop.watch(self.descriptor, self.flush, select.POLLOUT)
            self._loop.at("stdout", clock.now() + _COMPLAIN_AFTER, self._complain)
        elif self._was_blocked and not self.blocked:
            self._loop.unwatch(self.descriptor)
            self._loop.cancel("stdout")
            self._log.problem("stdout", None)
        self._was_blocked = self.blocked

    def _complain(self) -> None:
        self._log.problem("stdout", "blocked: its reader takes no ads, so only the latest are kept")
