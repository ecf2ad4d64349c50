"""The messages between the monitor's main process and its worker, and how they are sent."""

from __future__ import annotations

import _pickle as pickle  # The module around it would take 300 KiB in each of the two processes.
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from condor_gpu_monitor.common.host import pipes
from condor_gpu_monitor.common.model import Device, Reading

EVERY_DEVICE = "*"
ABSENT = "absent"


class PollRequest(NamedTuple):
    """The devices to read, by id or EVERY_DEVICE. A driver that is too slow for all of it gets less."""

    quick: frozenset[str] = frozenset()
    thorough: frozenset[str] = frozenset()
    # A device that does as expected is left out of a quick answer. Plain tuples pickle faster.
    expected: Mapping[str, tuple[float, float]] = {}
    urgent: frozenset[str] = frozenset()  # thorough, first, and however slow the driver is


class Fault(NamedTuple):
    health: str
    error: str | None = None
    xids: Mapping[str, tuple[int, ...]] = {}  # by device id


class Report:
    """What the worker has learned since its last report."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.as_expected: dict[str, float] = {}  # by device, when it was looked at
        self.thorough: list[str] = []  # the boards that were read so
        self.waiting: list[str] = []  # the boards whose turn has not come, or not ended
        self.boards: dict[str, tuple[Device, ...] | None] = {}  # those that changed; None for one that left
        self.faults: dict[str, Fault] = {}  # by board
        self.sources: dict[str, Fault] = {}
        self.internal_errors: list[str] = []  # tracebacks
        self.taken = 0  # how many requests the worker has seen
        self.complete = False  # the answer to those is all there, but for the boards that are waiting
        self.settled = False  # every source and board has answered this worker, or is hung
        self.over_budget = False  # a driver is too slow for what is asked
        self.needs_new_process = False


def send(descriptor: int, message: object) -> None:
    body = pickle.dumps(message, protocol=5)
    rest = len(body).to_bytes(4, "little") + body
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Receiver:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._buffer = b""

    def read(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError when the sender has gone."""
        chunk = pipes.read(self.descriptor, 32768)
        if not chunk:
            raise EOFError
        self._buffer += chunk
        messages = []
        while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4], "little")):
            messages.append(pickle.loads(self._buffer[4:end]))
            self._buffer = self._buffer[end:]
        return messages
