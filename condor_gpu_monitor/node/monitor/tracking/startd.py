"""The startd that we run under, and its latest answer about its slots."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.common.host.python import module_command
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.runtime.backoff import Backoff
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, WorkerThread
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.discovery import cuda_properties, lacks_cuda_order
from condor_gpu_monitor.node.startd.slots import Slots, query_slots
from condor_gpu_monitor.node.startd.start_log import StartLog
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

if TYPE_CHECKING:
    from condor_gpu_monitor.node.monitor.tracking.file_slots import FileSlots

_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 30.0
# A startd that has refused us logs each further try, so those are this many seconds apart.
_RETRY_REFUSAL = 300.0
_REFUSAL = re.compile(r"\b(AUTHENTICATE|SECMAN):\d+:(?!.*[Tt]ime)")
# An admin may wrap the monitor in a script or two.
_MOST_WRAPPERS = 3


def find_startd() -> ProcessId | None:
    """The startd whose cron job this process is. A job that runs us has a starter in between."""
    for process in proc.lineage(proc.stat(os.getppid()))[: _MOST_WRAPPERS + 1]:
        if process.name.startswith("condor_start"):
            return process.id if process.name == "condor_startd" else None
    return None


def local_name(startd: ProcessId) -> str:
    arguments = proc.arguments(startd.pid)
    return next((name for flag, name in zip(arguments, arguments[1:]) if flag.startswith("-loc")), "")


def opencl_properties(seconds: float = 30.0) -> dict[str, dict[str, str]]:
    """Ask OpenCL for its devices' properties, in a child process, since that loads every vendor's library."""
    found: dict[str, dict[str, str]] = json.loads(
        run_tool(module_command("condor_gpu_monitor.node.devices.opencl"), seconds)
    )
    return found


class Startd:
    """Queries the startd about its slots.

    `on_answer(asked_at)` runs after each answer. `request_update(slot)` is as in `FileSlots`.
    """

    def __init__(
        self, loop: Loop, log: Log, process: ProcessId, config: NodeConfig, inventory: Inventory
    ) -> None:
        self.process, self.config = process, config
        self.slots = Slots((), {}, {})
        self.start_log = StartLog(config.get("STARTD_LOG"))
        self.on_answer: Callable[[float], None] = lambda asked_at: None
        self.request_update: Callable[[str], None] = lambda slot: None
        self.thread = WorkerThread(loop, log)
        self._loop, self._log, self._inventory = loop, log, inventory
        self._ids: list[str] = []
        self._described: set[str] = set()
        self._asked_at: float | None = None  # while a query is out
        self._asked_again = False
        self._backoff = Backoff(2 * _SHORTEST_WAIT, _LONGEST_WAIT)
        self._not_before = 0.0
        self._refused_at: float | None = None
        self._files: FileSlots | None = None

    @property
    def gpu_ids(self) -> list[str]:
        return self._ids

    def ask(self, since: float | None = None) -> None:
        """Make sure of an answer to a query that began after `since`, or else after now."""
        if self._asked_at is not None:
            self._asked_again |= since is None or since > self._asked_at
            return
        asked_at = clock.now()
        if asked_at < self._not_before:
            self._loop.at("startd", self._not_before, self.ask)
            return
        self._asked_at, self._asked_again = asked_at, False
        self._loop.cancel("startd")
        undescribed = [name for name in self._ids if name not in self._described]
        self.thread.submit("startd", lambda: self._query(undescribed), lambda s: self._take(s, asked_at))

    def reconfigured(self) -> None:
        """Note a reconfig of the startd, which may have changed its slots and whom it answers."""
        self._refused_at = None
        self.ask()

    def _query(self, with_properties: Sequence[str]) -> Slots:
        """Fetch the slots. It blocks, so it runs on the worker thread."""
        now = clock.now()
        if self.config.has_tools and (self._refused_at is None or now - self._refused_at > _RETRY_REFUSAL):
            try:
                slots = query_slots(self.config, with_properties, startd_pid=self.process.pid)
            except ToolError as error:
                if not _REFUSAL.search(str(error)):
                    raise
                self._refused_at, cause = now, f"it refuses us, so jobs are found from their files: {error}"
                self._loop.post(lambda: self._log.problem("startd access", cause))
            else:
                self._refused_at = None
                self._loop.post(lambda: self._log.problem("startd access", None))
                return slots
        if self._files is None:
            from condor_gpu_monitor.node.monitor.tracking.file_slots import FileSlots

            self._files = FileSlots(self._loop, self._log, self.process, self.config, self.request_update)
        return self._files.query(with_properties)

    def _take(self, slots: Slots | None, asked_at: float) -> None:
        self._asked_at = None
        # A startd that is starting up may not have written its address yet.
        self._not_before = clock.now() + (_SHORTEST_WAIT if slots else self._backoff.failed())
        if slots:
            self._backoff.reset()
            self.slots = slots
            self.start_log.note_without_gpus(slots.static_without_gpus, slots.dynamic_without_gpus)
            self._ids = list(
                dict.fromkeys([*self._ids, *(name for slot in slots.slots for name in slot.gpu_ids)])
            )
            self._described.update(slots.properties)
            self._inventory.learn_properties(slots.properties)
            if any(name.startswith("OCL") for name in slots.properties):
                WorkerThread(self._loop, self._log).submit("OpenCL", opencl_properties, self._take_properties)
            if lacks_cuda_order(slots.properties):
                WorkerThread(self._loop, self._log).submit(
                    "CUDA ids", lambda: cuda_properties(self.config), self._take_properties
                )
        if not slots or self._asked_again or not self._described.issuperset(self._ids):
            self._loop.at("startd", self._not_before, self.ask)
        if slots:
            self.on_answer(asked_at)

    def _take_properties(self, properties: dict[str, dict[str, str]] | None) -> None:
        self._inventory.learn_properties(properties or {})
