"""A small event loop. asyncio would add a third to the monitor's memory."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock, pipes, signals
from condor_gpu_monitor.node.runtime.log import Log

Action = Callable[[], object]
_Result = TypeVar("_Result")


def describe(error: BaseException) -> str:
    """Return an error's cause in one line, with its place if it is a fault in our code."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename}" if error.filename else "")
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    place = f" at {os.path.basename(frame.tb_frame.f_code.co_filename)}:{frame.tb_lineno}" if frame else ""
    return f"{error!r}{place}"


class Loop:
    """Runs actions on timers and descriptors. One that fails is logged, and the others go on."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._poll = pipes.Poll()
        self._watched: dict[int, Action] = {}
        self._timers: dict[str, tuple[float, Action]] = {}
        self._posted: deque[Action] = deque()
        self._running = True
        self.looked_before = self._looked = clock.now()  # what is ready now was not ready then
        self._wake_read, self._wake_write = pipes.make()
        pipes.never_block(self._wake_read)
        pipes.never_block(self._wake_write)
        self.watch(self._wake_read, self._run_posted)

    def watch(self, descriptor: int, action: Action, events: int = pipes.READABLE) -> None:
        self._watched[descriptor] = action
        self._poll.register(descriptor, events)

    def unwatch(self, descriptor: int) -> None:
        if self._watched.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def at(self, name: str, time: float, action: Action) -> None:
        """Run `action` at `time`, in place of the timer of this name."""
        self._timers[name] = time, action

    def soon(self, name: str, delay: float, action: Action) -> None:
        """Run `action` in `delay` seconds, unless the timer of this name is due earlier."""
        time = clock.now() + delay
        if name not in self._timers or time < self._timers[name][0]:
            self._timers[name] = time, action

    def cancel(self, name: str) -> None:
        self._timers.pop(name, None)

    def post(self, action: Action) -> None:
        """Run `action` on the loop. Safe from threads and signal handlers."""
        self._posted.append(action)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def on_signal(self, number: int, action: Action) -> None:
        signal.signal(number, lambda *_: self.post(action))
        # Another thread may take the signal, and must still wake this one.
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        signals.release(number)

    @property
    def overdue(self) -> float:
        """Seconds by which its earliest timer is late: at least so long has the process stood still."""
        now = clock.now()
        return max([now - time for time, _ in self._timers.values()], default=0.0)

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        while self._running:
            first = min([time for time, _ in self._timers.values()], default=None)
            self._turn(None if first is None else max(0.0, first - clock.now()))

    def _turn(self, wait: float | None) -> None:
        ready = self._poll.poll(None if wait is None else wait * 1000)
        self.looked_before, self._looked = self._looked, clock.now()
        for descriptor, _ in ready:
            if descriptor in self._watched:
                self.attempt(self._watched[descriptor])
        now = clock.now()
        for name in [name for name, (time, _) in self._timers.items() if time <= now]:
            if self._running and name in self._timers and self._timers[name][0] <= now:
                self.attempt(self._timers.pop(name)[1])

    def attempt(self, action: Action) -> None:
        try:
            action()
        except Exception as error:
            self._log.internal_error(error)

    def _run_posted(self) -> None:
        pipes.read(self._wake_read, 4096)
        while self._posted:
            self.attempt(self._posted.popleft())


class WorkerThread:
    """A thread for work that may block. Of waiting tasks with one name and key, only the latest runs."""

    def __init__(self, loop: Loop, log: Log) -> None:
        self._loop = loop
        self._log = log
        self._tasks: dict[str, Action] = {}
        self._busy = False
        self._changed = threading.Condition()
        self._start()

    def submit(
        self,
        name: str,
        work: Callable[[], _Result],
        done: Callable[[_Result | None], object] | None = None,
        key: str = "",
    ) -> None:
        """Run `work` on the thread, and then `done` on the loop, with the result or None after a failure.

        A failure is logged as the problem of `name`.

        A failure other than a UserError or an OSError is an internal error too.
        """

        def task() -> None:
            result, cause = None, None
            try:
                result = work()
            except (UserError, OSError) as error:
                cause = describe(error)
            except Exception as error:
                cause, fault = describe(error), error
                self._loop.post(lambda: self._log.internal_error(fault, name))
            if cause or name in self._log.problems:
                self._loop.post(lambda: self._log.problem(name, cause))
            if done:
                self._loop.post(lambda: done(result))

        with self._changed:
            self._tasks[name + key] = task
            self._changed.notify_all()

    def drain(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks and not self._busy, seconds)

    def _start(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._tasks)
                task, self._busy = self._tasks.pop(next(iter(self._tasks))), True
            task()
