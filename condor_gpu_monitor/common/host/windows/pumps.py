"""Windows can't wait for several pipes at once, so a thread empties each watched pipe into memory."""

from __future__ import annotations

import os
import threading

READABLE = 1
_CHUNK = 65536


class _Pump:
    """A thread that reads one pipe.

    It owns its descriptor, since closing one that a thread is reading waits for that read.
    """

    def __init__(self, descriptor: int, changed: threading.Condition) -> None:
        self.is_ready = False
        self._descriptor, self._changed = descriptor, changed
        self._content, self._ended, self._abandoned = b"", False, False
        threading.Thread(target=self._run, daemon=True).start()

    def read(self, size: int) -> bytes:
        with self._changed:
            if not self.is_ready:
                raise BlockingIOError
            chunk, self._content = self._content[:size], self._content[size:]
            self.is_ready = self._ended or bool(self._content)
            return chunk

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            if self._ended:
                os.close(self._descriptor)

    def _run(self) -> None:
        while not self._ended:
            try:
                chunk = os.read(self._descriptor, _CHUNK)
            except OSError:
                chunk = b""
            with self._changed:
                self._content += chunk
                self.is_ready, self._ended = True, self._abandoned or not chunk
                self._changed.notify_all()
                if self._abandoned:
                    os.close(self._descriptor)


_pumps: dict[int, _Pump] = {}


class Poll:
    """As `select.poll`, for reading."""

    def __init__(self) -> None:
        self._watched: dict[int, _Pump] = {}
        self._changed = threading.Condition()

    def register(self, descriptor: int, events: int = READABLE) -> None:
        if descriptor not in _pumps:
            _pumps[descriptor] = _Pump(descriptor, self._changed)
        self._watched[descriptor] = _pumps[descriptor]

    def unregister(self, descriptor: int) -> None:
        del self._watched[descriptor]

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        with self._changed:
            return self._changed.wait_for(
                lambda: [(number, READABLE) for number, pump in self._watched.items() if pump.is_ready],
                None if milliseconds is None else milliseconds / 1000,
            )


def read(descriptor: int, size: int) -> bytes:
    """Read up to `size` bytes. A pipe that was ever watched doesn't block, but raises BlockingIOError."""
    pump = _pumps.get(descriptor)
    return pump.read(size) if pump else os.read(descriptor, size)


def close(descriptor: int) -> None:
    if pump := _pumps.pop(descriptor, None):
        pump.abandon()
    else:
        os.close(descriptor)
