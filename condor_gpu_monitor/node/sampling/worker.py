"""The process that talks to drivers.

One thread answers the monitor's requests, a call at a time. The main thread sleeps until the monitor says
that an answer is late. It then sends what there is, and if a call is stuck, leaves it to its thread and
starts another for the rest.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from condor_gpu_monitor.common.host import clock, imports, pipes, signals
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node import devices
from condor_gpu_monitor.node.devices.protocol import forget_heartbeat, last_heartbeat
from condor_gpu_monitor.node.sampling.driver import Driver
from condor_gpu_monitor.node.sampling.messages import PollRequest, Receiver, Report, send
from condor_gpu_monitor.node.sampling.poll_scheduler import BoardSchedule, PollTask
from condor_gpu_monitor.node.sampling.states import SET_ASIDE_AFTER

# A run's end does not wait longer than this, and one board's reading, for a long request.
_LISTEN_EVERY = 0.01
_STATUS_EVERY = 2.0


class _RunningTask(NamedTuple):
    driver: Driver
    schedule: BoardSchedule
    task: PollTask
    thread: int

    def call_began(self) -> float:
        return max(self.schedule.began or 0.0, last_heartbeat(self.thread))


class Worker:
    def __init__(self, settings: Settings, requests: Receiver, reports: int) -> None:
        self._requests, self._reports = requests, reports
        self._lock = threading.Lock()
        self._report = Report()
        self._drivers = [Driver(name, settings, self._has_boards) for name in devices.SOURCES]
        self._current: _RunningTask | None = None
        self._aside: list[_RunningTask] = []
        self._taken = 0  # how many requests
        self._listened_at = self._status_due = 0.0

    def start(self) -> None:
        _start_thread(self._serve)

    def take(self, requests: Sequence[PollRequest]) -> None:
        with self._lock:
            for request in requests:
                self._taken += 1
                for driver in self._drivers:
                    driver.take_request(request)
        self._listened_at = clock.now()

    def hurry(self) -> None:
        with self._lock:
            running = self._current
            if running and clock.now() - running.call_began() > SET_ASIDE_AFTER:
                running.driver.scheduler.set_aside(running.schedule, running.call_began())
                self._aside.append(running)
                self._current = None
                self.start()
            self._send()

    def _has_boards(self) -> bool:
        return any(driver.scheduler.schedules for driver in self._drivers)

    def _serve(self) -> None:
        while True:
            with self._lock:
                running = self._current = self._next_task()
                if running is None:
                    self._finish_request()
            if running and not self._attempt(running):
                forget_heartbeat(running.thread)
                return
            if running is None or self._has_request():
                self._listen()

    def _next_task(self) -> _RunningTask | None:
        now = clock.now()
        for running in self._aside:
            running.schedule.call_began = running.call_began()
        for driver in self._drivers:
            if chosen := driver.scheduler.take(now):
                return _RunningTask(driver, *chosen, threading.get_ident())
        return None

    def _attempt(self, running: _RunningTask) -> bool:
        """Do a task. False if it took so long that another thread has taken over the serving."""
        result = running.driver.do(running.schedule, running.task)
        with self._lock:
            result(self._report)
            serving = self._current is running
            if serving:
                self._current = None
            else:
                self._aside.remove(running)
            if running.schedule.is_awaited or not serving:
                self._send()
        return serving

    def _has_request(self) -> bool:
        if clock.now() - self._listened_at < _LISTEN_EVERY:
            return False
        self._listened_at = clock.now()
        return pipes.has_input(self._requests.descriptor)

    def _listen(self) -> None:
        requests: list[PollRequest] = []
        try:
            while not requests:
                requests = self._requests.read()
        except EOFError:
            os._exit(0)
        self.take(requests)

    def _finish_request(self) -> None:
        self._report.complete = True
        self._send()

    def _send(self) -> None:
        report, self._report = self._report, Report()
        report.taken = self._taken
        report.over_budget = any(driver.scheduler.over_budget for driver in self._drivers)
        # A worker that always has more to do must still say how the drivers are.
        if report.complete or clock.now() > self._status_due:
            self._status_due = clock.now() + _STATUS_EVERY
            report.settled = True
            for running in self._aside:
                running.schedule.call_began = running.call_began()
            for driver in self._drivers:
                driver.add_status(report, clock.now())
        try:
            send(self._reports, report)
        except OSError:
            os._exit(0)


def _start_thread(work: Callable[[], None]) -> None:
    def run() -> None:
        try:
            work()
        except BaseException:
            # Without this thread nothing would be answered. The monitor logs our stderr, and replaces us.
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def main(requests: int, alarm: int, reports: int) -> NoReturn:
    # A signal to the whole process group is for the monitor, whose end is ours.
    for number in signal.SIGTERM, *signals.QUIT, *signals.HANG_UP:
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()
    for descriptor in requests, alarm, reports:
        os.set_inheritable(descriptor, False)
    # pynvml and ctypes import these, which take over 2 MiB, and seldom or never call them.
    imports.defer("ctypes.util", "find_library")
    imports.defer("sysconfig")
    imports.defer("warnings")
    receiver = Receiver(requests)
    messages: list[Any] = []
    try:
        while len(messages) < 2:
            messages += receiver.read()
    except EOFError:
        os._exit(0)
    worker = Worker(messages[0], receiver, reports)
    worker.take(messages[1:])
    worker.start()
    while os.read(alarm, 64):
        worker.hurry()
    os._exit(0)
