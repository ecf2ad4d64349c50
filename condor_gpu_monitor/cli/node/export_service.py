"""What every exporter needs to run as a service."""

from __future__ import annotations

import logging
import signal
import time

from condor_gpu_monitor.common.host import signals
from condor_gpu_monitor.common.tables.text import printable

log = logging.getLogger("condor_gpu_monitor")
_REMIND_EVERY = 600


class _OneLine(logging.Formatter):
    """Formats each log message as one line, since it may quote a server or a user's name."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{record.name}: {printable(record.message)}"


class Service:
    """An exporter's logging to stderr, and its stopping.

    A signal to stop takes effect between two steps, so nothing is left half done.
    """

    def __init__(self) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLine())
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        self.stopping = False
        self._problem: str | None = None
        self._logged = 0.0
        for number in signal.SIGTERM, signal.SIGINT, *signals.HANG_UP:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)

    def _stop(self, *_: object) -> None:
        # A second signal ends even a step that hangs.
        if self.stopping:
            raise KeyboardInterrupt
        self.stopping = True

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.stopping and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.5))

    def report(self, problem: str | None) -> None:
        """Log when a problem begins and ends, and every 10 minutes between."""
        if problem and (not self._problem or time.monotonic() - self._logged > _REMIND_EVERY):
            log.warning(problem)
            self._logged = time.monotonic()
        elif self._problem and not problem:
            log.info("working again")
        self._problem = problem
