"""The main process's link to its worker: it asks, never waits, and replaces a worker that fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping

from condor_gpu_monitor.common.host import clock, pipes
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.runtime.backoff import Backoff
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, describe
from condor_gpu_monitor.node.sampling.messages import EVERY_DEVICE, PollRequest, Report
from condor_gpu_monitor.node.sampling.states import WorkerEvent, WorkerState, worker_after
from condor_gpu_monitor.node.sampling.worker_process import WorkerProcess

EVERYTHING = frozenset([EVERY_DEVICE])
_HURRY_EVERY = 0.15
_DEAD_AFTER = 10.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 8.0
# A worker stuck in the kernel can't be killed. Past this many, another would only join them.
_MOST_UNKILLED = 3
# More could fill the pipe to a worker that stands still, and so block the monitor.
_MOST_UNTAKEN = 2
_STDERR_SECONDS, _STDERR_BYTES = 0.2, 8192
_CRASH_MARKS = "Traceback (most recent call last)", "Fatal Python error", "Windows fatal exception"


class WorkerLink:
    """Starts and polls the worker. It calls `on_loss(cause)` if that fails, `before_start()` before each."""

    def __init__(
        self,
        loop: Loop,
        log: Log,
        settings: Settings,
        on_report: Callable[[Report], object],
        on_loss: Callable[[str], object],
        before_start: Callable[[], None] = lambda: None,
        spawn: Callable[[], WorkerProcess] = WorkerProcess,
    ) -> None:
        self.state = WorkerState.STOPPED
        self._loop, self._log, self._settings = loop, log, settings
        self._on_report, self._on_loss, self._before_start = on_report, on_loss, before_start
        self._spawn = spawn
        self._process: WorkerProcess | None = None
        self._unkilled: list[WorkerProcess] = []
        self._next: PollRequest | None = None
        self._sent = self._taken = self._unheeded = 0
        self._started_at = 0.0
        self._backoff = Backoff(_FIRST_BACKOFF, _LONGEST_BACKOFF)
        self._renew_at: float | None = None  # when a new worker takes the place of this one, or of none
        self._stderr = b""

    @property
    def holds_driver(self) -> bool:
        self._unkilled = [process for process in self._unkilled if not process.has_ended()]
        return bool(self._process or self._unkilled)

    def poll(
        self,
        quick: Collection[str] = (),
        thorough: Collection[str] = (),
        expected: Mapping[str, tuple[float, float]] | None = None,
        urgent: Collection[str] = (),
    ) -> None:
        """Send a PollRequest with these fields."""
        waiting = self._next or PollRequest()
        self._next = PollRequest(
            waiting.quick.union(quick),
            waiting.thorough.union(thorough),
            waiting.expected if expected is None else expected,
            waiting.urgent.union(urgent),
        )
        if self._renew_at is not None and clock.now() >= self._renew_at:
            self.stop()
            self._renew_at = None
            self._move(WorkerEvent.WAITED)
        if self.state is WorkerState.STOPPED:
            self._start()
        self._ask()

    def stop(self) -> None:
        """End the worker, without waiting for it."""
        if self._process:
            self._read_stderr()
            self._log_stderr()
            process, self._process, self._renew_at = self._process, None, None
            self._loop.unwatch(process.reports.descriptor)
            self._loop.unwatch(process.stderr)
            self._loop.cancel("worker")
            process.kill()
            self._unkilled.append(process)
        self._move(WorkerEvent.STOPPED)

    def close(self) -> None:
        """End the worker and wait a moment, so that no zombie is left to the process that replaces ours."""
        self.stop()
        for process in self._unkilled:
            process.has_ended(wait=0.1)

    def _move(self, event: WorkerEvent) -> None:
        self.state = worker_after(self.state, event)

    def _start(self) -> None:
        self._started_at = clock.now()
        if self.holds_driver and len(self._unkilled) >= _MOST_UNKILLED:
            self._fail("earlier workers are stuck in the kernel")
            return
        self._before_start()
        try:
            self._process = self._spawn()
        except OSError as error:
            self._fail(f"cannot start the worker: {describe(error)}")
            return
        self._move(WorkerEvent.STARTED)
        self._sent = self._taken = 0
        self._loop.watch(self._process.reports.descriptor, self._receive)
        self._loop.watch(self._process.stderr, self._read_stderr)
        self._process.send(self._settings)

    def _ask(self) -> None:
        if not (self._process and self._next) or self._sent - self._taken >= _MOST_UNTAKEN:
            return
        request, self._next = self._next, None
        self._process.send(request)
        self._sent += 1
        if self.state is WorkerState.IDLE:
            self._unheeded = 0
            self._loop.at("worker", clock.now() + _HURRY_EVERY, self._hurry)
        self._move(WorkerEvent.ASKED)

    def _hurry(self) -> None:
        # Counted, not timed: a whole machine that stood still has not lost its worker.
        self._unheeded += 1
        if self._unheeded * _HURRY_EVERY > _DEAD_AFTER:
            self._fail("the worker stopped answering")
        elif self._process:
            self._process.hurry()
            self._loop.at("worker", clock.now() + _HURRY_EVERY, self._hurry)

    def _receive(self) -> None:
        process = self._process
        assert process
        try:
            reports: list[Report] = process.reports.read()
        except EOFError:
            self._fail("the worker that reads the drivers died")
            return
        except Exception as error:
            self._fail(f"the worker's answer can't be read: {describe(error)}")
            return
        for report in reports:
            if self._process is process:
                self._take(report)
        self._ask()

    def _take(self, report: Report) -> None:
        self._taken, self._unheeded = report.taken, 0
        report.complete = report.complete and report.taken == self._sent
        if report.complete:
            self._move(WorkerEvent.ANSWERED)
            self._loop.cancel("worker")
            self._log.problem("worker", None)
        for text in report.internal_errors:
            self._log.internal_error(text, "worker")
        if report.needs_new_process and self._renew_at is None:
            self._back_off()
        self._on_report(report)

    def _read_stderr(self) -> None:
        assert self._process
        with contextlib.suppress(BlockingIOError):
            chunk = pipes.read(self._process.stderr, 65536)
            self._stderr = (self._stderr + chunk)[:_STDERR_BYTES]
            if chunk:
                self._loop.soon("worker's stderr", _STDERR_SECONDS, self._log_stderr)
            else:
                self._loop.unwatch(self._process.stderr)

    def _log_stderr(self) -> None:
        text, self._stderr = self._stderr.decode(errors="replace").strip(), b""
        if any(mark in text for mark in _CRASH_MARKS):
            # The log takes the last line for the cause, and a fatal error has it first.
            cause = [line for line in text.splitlines() if line.startswith(_CRASH_MARKS[1:])]
            self._log.internal_error("\n".join([text, *cause]), "worker")
        elif text:
            self._log.note("worker", text[:500])

    def _back_off(self) -> None:
        now = clock.now()
        if now - self._started_at > 2 * _LONGEST_BACKOFF:
            self._backoff.reset()
            self._renew_at = now
        else:
            self._renew_at = now + self._backoff.failed()

    def _fail(self, cause: str) -> None:
        self.stop()
        self._move(WorkerEvent.FAILED)
        self._back_off()
        self._log.problem("worker", cause)
        self._on_loss(cause)
