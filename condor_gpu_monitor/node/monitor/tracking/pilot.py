"""Answers for the startd of a pilot, which we can't ask."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.monitor.tracking.starter import STARTER_NAME
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import Slots
from condor_gpu_monitor.node.startd.starter_files import StarterFiles

# A starter writes its ads before it fetches any input. Those that are missing by now will never come.
_PATIENCE = 120.0


class PilotSlots:
    def __init__(self, loop: Loop, log: Log, startd: ProcessId, config: NodeConfig) -> None:
        self._loop, self._log, self._startd = loop, log, startd
        self._files = StarterFiles(config)
        self._given_up: set[int] = set()

    def query(self, with_properties: Sequence[str]) -> Slots:
        children = filter(None, map(proc.stat, proc.children(self._startd.pid)))
        starters = [child.id for child in children if child.name == STARTER_NAME]
        slots = self._files.slots({one: proc.arguments(one.pid) for one in starters}, with_properties)
        late = {pid for pid, started in starters if pid in slots.unread and clock.now() - started > _PATIENCE}
        if new := late - self._given_up:
            text = f"cannot measure the jobs of {sorted(new)} without their .job.ad and .machine.ad"
            self._loop.post(lambda: self._log.note("starters", text))
        self._given_up = late
        return slots._replace(unread=[pid for pid in slots.unread if pid not in late])
