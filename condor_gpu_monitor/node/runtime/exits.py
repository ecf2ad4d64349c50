"""Tells the loop when a process exits."""

from __future__ import annotations

import contextlib
import os

from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.runtime.loop import Action, Loop

_POLL_EVERY = 0.2


class Exits:
    """Calls an action when a process exits: by pidfd, or before Linux 5.3 by polling every 0.2 s."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._descriptors: dict[ProcessId, int] = {}
        self._polled: dict[ProcessId, Action] = {}

    def watch(self, process: ProcessId, action: Action) -> None:
        def fire() -> None:
            self.forget(process)
            action()

        with contextlib.suppress(AttributeError, OSError):
            self._descriptors[process] = os.pidfd_open(process.pid)
        if process in self._descriptors:
            # A descriptor's number may be reused within one round of the loop.
            self._loop.watch(self._descriptors[process], lambda: None if proc.is_alive(process) else fire())
        if process not in self._descriptors or not proc.is_alive(process):
            self._polled[process] = fire
            self._loop.soon("exits", 0, self._poll)

    def forget(self, process: ProcessId) -> None:
        self._polled.pop(process, None)
        descriptor = self._descriptors.pop(process, None)
        if descriptor is not None:
            self._loop.unwatch(descriptor)
            os.close(descriptor)

    def _poll(self) -> None:
        for process, fire in list(self._polled.items()):
            if process in self._polled and not proc.is_alive(process):
                self._loop.attempt(fire)
        if self._polled:
            self._loop.soon("exits", _POLL_EVERY, self._poll)
