"""Finds the GPU runs that the monitor never saw, so that the store lists them too."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from condor_gpu_monitor.common.attributes.job import NOT_MEASURED
from condor_gpu_monitor.node.monitor.tracking.entries import job_entry
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.snapshot import RunEntry

if TYPE_CHECKING:
    from condor_gpu_monitor.node.startd.startd_history import EndedRun

# By then the startd has written the run's ad, and a new monitor knows its devices.
_WAIT_SECONDS = 3.0


def _ended_runs(path: str, since: float) -> list[EndedRun]:
    if os.path.exists(path) and os.path.getmtime(path) < since:
        return []
    # Most monitors never need the parser's memory.
    from condor_gpu_monitor.node.startd.startd_history import read_ended_runs

    return read_ended_runs(path, since)


class MissedRuns:
    """Records runs from the startd's history.

    `record(entry)` must keep a record of the same run that the store has already.
    """

    def __init__(
        self, loop: Loop, startd: Startd, inventory: Inventory, record: Callable[[RunEntry], None]
    ) -> None:
        self._loop, self._startd, self._inventory, self._record = loop, startd, inventory, record
        self._since = float("inf")

    def look(self, since: float) -> None:
        """Soon record each run that has ended from the Unix time `since` on."""
        self._since = min(self._since, since)
        self._loop.soon("missed runs", _WAIT_SECONDS, self._read)

    def _read(self) -> None:
        path, since, self._since = self._startd.config.get("STARTD_HISTORY"), self._since, float("inf")
        if path:
            self._startd.thread.submit(
                "startd history", lambda: _ended_runs(path, since), self._add, str(since)
            )

    def _add(self, runs: list[EndedRun] | None) -> None:
        for run in runs or ():
            states = {name: self._inventory.resolve(name) for name in run.gpu_ids}
            self._record(
                {
                    **job_entry(run.job),
                    "start": run.start,
                    "end": run.end,
                    "device_ids": [state.device.id if state else name for name, state in states.items()],
                    "attributes": NOT_MEASURED,
                }
            )
