"""The startd's cron job for leases. It runs apart, so a hung file system can't stop the monitor."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable

from condor_gpu_monitor.common.attributes.text import Expression, lines
from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.leases.enforcement.expressions import slot_expressions
from condor_gpu_monitor.leases.enforcement.placing import Placement, place_leases
from condor_gpu_monitor.leases.enforcement.slots import SlotReader, StartdGpus
from condor_gpu_monitor.leases.enforcement.source import LeaseSource, leases_file
from condor_gpu_monitor.leases.lease import HEARTBEAT, SILENT_AFTER
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.cron import BASE_TAG, CronOutput
from condor_gpu_monitor.node.startd.tools import ToolError

REFRESH_EVERY = 5
_STARTER_NAME = "condor_starter"
# A lease is published this long before it begins, and then begins on the second.
AHEAD = 3600
# The startd is asked this often while a count lease may have to follow its holder from slot to slot.
_FOLLOW_EVERY = 15
# A later file, or a slot type's own START, may leave our clause out.
_IS_ENFORCED = Expression('regexp("GPUsLeaseRefuses", unparse(Start)) =?= true')


class LeasePublisher:
    """Sends the leases' expressions to the startd, and on to the collector at once if `may_update()`."""

    def __init__(
        self,
        source: LeaseSource,
        read_node: Callable[[], StartdGpus],
        output: CronOutput,
        may_update: Callable[[], bool],
    ) -> None:
        self._source, self._read_node, self._output, self._may_update = source, read_node, output, may_update
        self._node: StartdGpus | None = None
        self._asked = self._beat = 0.0
        self._places: list[Placement] = []
        self._since: dict[tuple[int, int], int] = {}  # by slot and lease
        self._leases: object = None
        self._sent: dict[str, object] = {}

    def refresh(self, now: float) -> None:
        """Read the leases, and send the expressions that have changed."""
        self._source.refresh(now)
        copy = self._source.copy
        leases = [lease for lease in copy.leases if lease.start - AHEAD <= now < lease.end]
        is_split = self._node and len({device.slot for device in self._node.devices}) > 1
        wait = _FOLLOW_EVERY if is_split and any(lease.is_count for lease in leases) else SILENT_AFTER
        if self._node and not self._node.has_rollup:
            wait = 0
        problem = self._source.problem
        if leases != self._leases or (leases and not 0 <= now - self._asked < wait):
            try:
                self._node, self._asked, self._leases = self._read_node(), now, leases
            except ToolError as error:
                problem = problem or f"the startd can't be asked: {error}"
        changed = False
        if self._node:
            self._places = place_leases(leases, self._node, now, {place.key for place in self._places})
            changed = self._send_slots(self._node, now)
        state = {"GPUsLeasesProblem": problem, "GPUsLeasesRevision": copy.revision}
        state["GPUsLeasesExported"] = copy.exported
        if changed or state != self._sent.get(BASE_TAG) or not 0 <= now - self._beat < HEARTBEAT:
            self._sent[BASE_TAG], self._beat = state, now
            text = lines({**state, "GPUsLeasesEnforced": _IS_ENFORCED, "GPUsLeasesUpdated": int(now)})
            self._output.send(BASE_TAG, "size(TARGET.AssignedGPUs) > 0", text, changed and self._may_update())
        self._output.flush()

    def _send_slots(self, node: StartdGpus, now: float) -> bool:
        # The second allows for the ad's way to the startd.
        self._since = {
            key: max(place.lease.start, self._since.get(key, int(now) + 1))
            for place in self._places
            for key in [(place.device.slot, place.lease.id)]
        }
        changed = False
        for slot in sorted({device.slot for device in node.devices}):
            since = {lease: time for (number, lease), time in self._since.items() if number == slot}
            expressions, tag = slot_expressions(node, slot, self._places, since), f"Slot{slot}"
            if expressions != self._sent.get(tag):
                self._sent[tag], changed = expressions, True
                text = "".join(f"{name} = {source}\n" for name, source in expressions.items())
                self._output.send(tag, f"TARGET.SlotID == {slot} && size(TARGET.AssignedGPUs) > 0", text)
        return changed


def publish_leases(config: NodeConfig, startd: ProcessId) -> int:
    """Publish the leases until the startd ends. A reconfig ends this too, and the startd restarts it."""
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
    reader = SlotReader(config, startd.pid)
    node = reader.read()
    saved = os.path.join(config.settings()[0].state_dir, "leases.json")
    source, output = LeaseSource(leases_file(config), saved, node.machine, time.time()), CronOutput()
    output.discard_half_ad()

    def may_update() -> bool:
        # An update writes in each job's folder where scratch is flat.
        children = filter(None, map(proc.stat, proc.children(startd.pid)))
        return config.nested_scratch or not any(child.name == _STARTER_NAME for child in children)

    publisher = LeasePublisher(source, reader.read, output, may_update)
    while proc.is_alive(startd):
        if node.devices:
            publisher.refresh(time.time())
        time.sleep(REFRESH_EVERY)
    return 0
