"""The writers of jobs' `.update.ad` files: one that appends itself, and one that asks the courier."""

from __future__ import annotations

import _socket as socket  # The module around it would take 200 KiB.
import errno
import os
from contextlib import closing

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.monitor.delivery.states import Route
from condor_gpu_monitor.node.runtime.backoff import Backoff
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.startd import update_ad
from condor_gpu_monitor.node.startd.config import NodeConfig

# A request that waited longer may find the job running, and then nothing may be added to its folder.
_CREATE_WITHIN = 0.05
_ANSWER_WITHIN = 2.0
# The master starts the courier and the startd together, and an upgraded courier restarts.
_ABSENCE_ALLOWED = 2.0
# The folder or the file isn't there yet or is changing hands, or the starter has gone.
_PASSING = errno.ENOENT, errno.EACCES, errno.ESRCH


class UpdateAdWriter:
    """The base class, which writes nothing, as on a node without the courier. A pid names each starter."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._outcomes: dict[int, int] = {}
        self._logged: set[int] = set()

    @property
    def is_ready(self) -> bool:
        """Whether the writer is available, and has answered every request."""
        return False

    def append(self, starter: int, text: str, create: bool) -> None:
        """Append `text` without waiting for the outcome. `create` allows making the file."""

    def reaches(self, starter: int) -> bool:
        """Whether the last append that was answered got through."""
        return self._outcomes.get(starter) == 0

    def forget(self, starter: int) -> None:
        self._outcomes.pop(starter, None)
        self._logged.discard(starter)

    def close(self) -> None:
        """Called when the monitor ends."""

    def _note(self, starter: int, outcome: int, cause: str) -> None:
        # One refusal may only mean that the folder was changing hands.
        last = self._outcomes.get(starter)
        if outcome and outcome not in _PASSING and outcome == last and starter not in self._logged:
            self._logged.add(starter)
            self._log.note("job's .update.ad", f"cannot append for starter {starter}: {cause}")
        self._outcomes[starter] = outcome


class DirectWriter(UpdateAdWriter):
    """Appends as the monitor's own user."""

    def __init__(self, log: Log, config: NodeConfig) -> None:
        super().__init__(log)
        self._folders, self._nested = config.execute_dirs, config.nested_scratch

    @property
    def is_ready(self) -> bool:
        return True

    def append(self, starter: int, text: str, create: bool) -> None:
        try:
            update_ad.append(self._folders, starter, self._nested, text, create)
        except OSError as error:
            self._note(starter, error.errno or errno.EIO, error.strerror or "")
        else:
            self._note(starter, 0, "")


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


class CourierWriter(UpdateAdWriter):
    """Appends through the courier. While that is missing or silent, the log has the problem "courier"."""

    def __init__(self, loop: Loop, log: Log, path: str) -> None:
        super().__init__(log)
        self._loop, self._path = loop, path
        self._socket: socket.socket | None = None
        self._unanswered = 0
        self._backoff = Backoff(0.05, 1.0)
        self._answered_at = clock.now()
        self._connect()

    @property
    def is_ready(self) -> bool:
        return self._socket is not None and not self._unanswered

    def append(self, starter: int, text: str, create: bool) -> None:
        self._outcomes.setdefault(starter, errno.ENOENT)
        if self._socket is None:
            # These may be a job's last figures, so they don't wait for the next try.
            self._connect()
        self._send(f"{starter} {clock.now() + _CREATE_WITHIN if create else 0}\n{text}")

    def _send(self, request: str) -> None:
        if self._socket is None:
            return
        try:
            self._socket.send(request.encode())
        except OSError as error:
            self._drop("it takes no requests" if isinstance(error, BlockingIOError) else "it has gone")
            return
        self._unanswered += 1
        self._loop.soon("courier's answer", _ANSWER_WITHIN, self._miss_answer)

    def _connect(self) -> None:
        self._loop.cancel("courier")
        connection = _new_socket()
        try:
            connection.connect(self._path)
        except OSError as error:
            connection.close()
            self._drop(f"it is not running ({self._path}: {error.strerror or error})")
            return
        self._socket = connection
        self._loop.watch(connection.fileno(), self._receive)
        # No starter has pid 0. The refusal shows that the courier listens to us.
        self._send("0 0\n")

    def _receive(self) -> None:
        while self._socket:
            try:
                answer = self._socket.recv(64)
            except BlockingIOError:
                return
            except OSError:
                answer = b""
            if not answer:
                self._drop("it has gone, or refuses the monitor's user")
                return
            starter, outcome = map(int, answer.split())
            if starter in self._outcomes:
                self._note(starter, outcome, os.strerror(outcome))
            self._unanswered, self._answered_at = self._unanswered - 1, clock.now()
            self._backoff.reset()
            self._log.problem("courier", None)
            self._loop.cancel("courier's answer")
            if not self._unanswered:
                return
            self._loop.soon("courier's answer", _ANSWER_WITHIN, self._miss_answer)

    def _miss_answer(self) -> None:
        self._drop("it does not answer")

    def _drop(self, cause: str) -> None:
        now = clock.now()
        if self._socket:
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            if not self._unanswered:
                self._answered_at = now
        self._socket, self._unanswered = None, 0
        self._outcomes = dict.fromkeys(self._outcomes, errno.ENOENT)
        self._loop.cancel("courier's answer")
        if now - self._answered_at >= _ABSENCE_ALLOWED:
            self._log.problem("courier", cause)
        self._loop.at("courier", now + self._backoff.failed(), self._connect)

    def close(self) -> None:
        """Connect once more, which continues a courier that was stopped, so that the master can end it."""
        with closing(_new_socket()) as connection:
            connection.connect_ex(self._path)


def writer_for(route: Route, loop: Loop, log: Log, config: NodeConfig) -> UpdateAdWriter:
    if route is Route.COURIER:
        return CourierWriter(loop, log, config.courier_socket)
    return DirectWriter(log, config) if route is Route.DIRECT else UpdateAdWriter(log)
