"""The stock monitor's protocol: for a terminal, and for a startd that has only GPU_MONITOR set."""

from __future__ import annotations

import signal

from condor_gpu_monitor.common.attributes.job import whole_mib
from condor_gpu_monitor.common.attributes.text import lines, quoted
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, OK, ProcessId
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices.ids import own_ids
from condor_gpu_monitor.node.monitor.delivery.output import Output
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.runtime.exits import Exits
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.worker_link import EVERYTHING, WorkerLink
from condor_gpu_monitor.node.startd.config import NodeConfig

_FIRST_REPORT, _REPORT_EVERY = 2, 10


class StockMonitor:
    """Prints ads as HTCondor's own monitor does.

    It writes no file and takes no lock, so it never disturbs the live monitor.
    """

    def __init__(self, log: Log, settings: Settings, config: NodeConfig, startd: ProcessId | None) -> None:
        self._loop = loop = Loop(log)
        self._output = Output(loop, log)
        self._inventory = inventory = Inventory(log, settings.device_map, clock.now())
        self._worker = WorkerLink(
            loop, log, settings, inventory.absorb, lambda cause: inventory.fail_all(FAILING, cause)
        )
        self._startd = Startd(loop, log, startd, config, inventory) if startd else None
        self._polls = 0
        self._reported_busy: dict[str, float] = {}
        self._tags: dict[str, str] = {}
        if self._startd:
            Exits(loop).watch(self._startd.process, loop.stop)
            self._startd.ask()

    def run(self) -> int:
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP:
            self._loop.on_signal(number, self._loop.stop)
        self._tick()
        self._loop.run()
        self._worker.close()
        return int(self._output.closed)

    def _tick(self) -> None:
        self._loop.at("tick", clock.now() + 1, self._tick)
        if self._polls % _REPORT_EVERY == _FIRST_REPORT:
            for state in list(self._inventory.states.values()):
                self._report(state)
        self._worker.poll(EVERYTHING, EVERYTHING if self._polls % 5 == 0 else ())
        self._polls += 1

    def _report(self, state: DeviceState) -> None:
        state.close_window(0.0)
        device = state.device
        attributes: dict[str, object] = {}
        # The startd adds up the busy seconds, so each report has only the new ones.
        if "utilization" in state.metrics:
            attributes["UptimeGPUsSeconds"] = round(
                state.busy_seconds - self._reported_busy.get(device.id, 0.0), 6
            )
            self._reported_busy[device.id] = state.busy_seconds
        if state.memory_peak is not None:
            attributes["UptimeGPUsMemoryPeakUsage"] = whole_mib(state.memory_peak)
        if attributes and state.health == OK and not device.partitioned:
            known = self._startd.gpu_ids if self._startd else []
            ids = dict.fromkeys(
                [*(name for name in known if self._inventory.resolve(name) is state), *own_ids(device)]
            )
            constraint = " || ".join(f"StringListMember({quoted(name)}, AssignedGPUs)" for name in ids)
            tag = self._tags.setdefault(device.id, self._free_tag(state))
            self._output.send(tag, constraint, lines(attributes))

    def _free_tag(self, state: DeviceState) -> str:
        """Choose a device's tag.

        The startd keeps its totals by tag, so a device should get the same one after a restart.
        """
        device = state.device
        tag = f"GPUsSlot{device.number}"
        if device.parent_id is None and device.vendor == "nvidia" and tag not in self._tags.values():
            return tag
        return "GPUsSlot_" + "".join(filter(str.isalnum, device.id))
