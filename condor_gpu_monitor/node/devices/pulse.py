"""When each thread's last driver call returned, so that the worker times calls and not whole readings."""

from __future__ import annotations

from _thread import get_ident

from condor_gpu_monitor.common.host import clock

_last: dict[int, float] = {}


def beat() -> float:
    """A source calls this after each driver call that may be slow. Returns the time."""
    now = _last[get_ident()] = clock.now()
    return now


def last_beat(thread: int) -> float:
    """The time of that thread's latest `beat`, or 0."""
    return _last.get(thread, 0.0)


def forget(thread: int) -> None:
    _last.pop(thread, None)
