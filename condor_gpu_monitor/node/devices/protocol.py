"""What a source module must provide.

It has a function `open_source(settings) -> Source`, and is registered in `devices.SOURCES`.
It runs in the worker process, where any call may block: the worker keeps the deadlines. A source that
makes many slow calls for one reading calls `heartbeat()` after each, or their sum is taken for a hang.
"""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Mapping, Sequence
from typing import Protocol

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, Device, Reading

_heartbeats: dict[int, float] = {}


class DeviceError(Exception):
    """A board or a whole source can't be read. The message names the cause."""

    def __init__(self, message: str, health: str = FAILING, *, needs_new_process: bool = False) -> None:
        super().__init__(message)
        self.health = health
        self.needs_new_process = needs_new_process
        self.no_hardware = False  # a library is installed for GPUs that this machine doesn't seem to have
        self.xids: Mapping[str, tuple[int, ...]] = {}  # by device id, those that came before the fault


class SourceAbsent(DeviceError):
    """This machine shows no sign of the source's driver, which is no fault by itself."""


class Board(Protocol):
    """One physical GPU: the unit that hangs or is lost. One thread reads it at a time.

    A board whose driver is costly may also have two cheaper ways to be polled. After either, the next
    `read` still covers all the time since the last.

    - `has_news(expected: Expectation) -> bool` is False if memory and busy time are as expected.
    - `read_memory() -> list[Reading]` gives only memory and processes. It is for a driver that is slow.

    One that leaves `model.CHECKED_UP` to seldom check-ups has `note_edge()`. It is called before the reading
    at a run's start or end, which must be a check-up so that errors go to the right run.
    """

    @property
    def name(self) -> str:
        """The board's name, such as "nvidia:0". It is unique, and known without asking the hardware."""

    @property
    def devices(self) -> Sequence[Device]:
        """The board and its slices, as far as `read` has learned them. Never blocks."""

    def read(self, thorough: bool) -> Sequence[Reading]:
        """A reading for each device, or DeviceError. It is called again after an error.

        Polls come 0.5 to 1.6 s apart. The first, one every 5 to 10 s, and those at a run's start and end are
        `thorough`: leave slow gauges and the search for new slices to those.
        """


class Source(Protocol):
    """One driver's boards. It may also have `warning: str | None`, for a fault that costs some figures."""

    def boards(self) -> Sequence[Board]:
        """The boards present now, the same object for the same board, or DeviceError. Called every 10 s."""


def heartbeat() -> float:
    """Record that a slow driver call of this thread has returned, and return the time.

    The worker thus times single calls and not whole readings.
    """
    now = _heartbeats[get_ident()] = clock.now()
    return now


def last_heartbeat(thread: int) -> float:
    """Return the time of that thread's latest `heartbeat`, or 0."""
    return _heartbeats.get(thread, 0.0)


def forget_heartbeat(thread: int) -> None:
    _heartbeats.pop(thread, None)
