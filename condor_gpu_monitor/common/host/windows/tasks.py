"""Our tasks. Each has a file with its arguments, runs while that is there, and holds a lock meanwhile."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import locks
from condor_gpu_monitor.common.host.files import replace_file, when_free
from condor_gpu_monitor.common.host.windows import places, scheduler

_PREFIX, _SUFFIX = "condor_gpu_monitor", ".json"
_STOP_SECONDS = 30.0


class Task(NamedTuple):
    name: str

    @property
    def file(self) -> str:
        return os.path.join(places.ROOT, self.name + _SUFFIX)

    @property
    def log(self) -> str:
        return os.path.join(places.TASKS, f"{self.name}.log")

    @property
    def lock(self) -> str:
        return os.path.join(places.TASKS, f"{self.name}.lock")

    def arguments(self) -> list[str]:
        with open(self.file, "rb") as file:
            try:
                return list(map(str, json.load(file)["arguments"]))
            except (ValueError, LookupError, TypeError):
                fix = "run `condor_gpu_monitor autostart --remove`, and register the tasks again"
                raise UserError(f"{self.file} is damaged; {fix}") from None

    def is_running(self) -> bool:
        return locks.is_locked(self.lock)

    def register(self, launcher: Sequence[str], arguments: Sequence[str]) -> None:
        """Register the task and start it afresh.

        `launcher`, with the task's name after it, runs us with `arguments`.
        """
        # First, so that a refusal leaves a running task as it is.
        scheduler.create(self.name, [*launcher, self.name], places.ROOT)
        try:
            self._stop()
        finally:
            replace_file(self.file, json.dumps({"arguments": list(arguments)}).encode(), durable=True)
        scheduler.start(self.name)

    def remove(self) -> None:
        try:
            self._stop()
            scheduler.delete(self.name)
        except BaseException:
            # So that it is found at the next try.
            replace_file(self.file, b"")
            raise

    def _stop(self) -> None:
        """Ask the task to stop.

        Task Scheduler can only kill it, which would lose the readings that it has yet to store.
        """
        with contextlib.suppress(FileNotFoundError):
            when_free(lambda: os.unlink(self.file))
        deadline = time.monotonic() + _STOP_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.1)
        scheduler.end(self.name)


MONITOR = Task(_PREFIX)


def exporter(destination: str) -> Task:
    return Task(f"{_PREFIX}-{destination}")


def registered() -> list[Task]:
    """Our registered tasks, with the monitor's first."""
    files = os.listdir(places.ROOT) if os.path.isdir(places.ROOT) else []
    ours = (name for name in files if name.startswith(_PREFIX) and name.endswith(_SUFFIX))
    return sorted(Task(name.removesuffix(_SUFFIX)) for name in ours)
