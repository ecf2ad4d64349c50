"""Finds the slots of a startd that can't be asked: a pilot's, or one that refuses the monitor's user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.monitor.tracking.starter import STARTER_NAME
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import Slots, slot_name
from condor_gpu_monitor.node.startd.starter_files import StarterFiles

# Ads that are missing after this many seconds will never come.
_GIVE_UP_AFTER = 120.0
_UPDATE_AGAIN_AFTER = 10.0


class FileSlots:
    """Finds slots from starters' files.

    `request_update(slot)` has the startd update the collector, and so rewrite the slot's `.update.ad`.
    """

    def __init__(
        self,
        loop: Loop,
        log: Log,
        startd: ProcessId,
        config: NodeConfig,
        request_update: Callable[[str], None],
    ) -> None:
        self._loop, self._log, self._startd, self._config = loop, log, startd, config
        self._request_update = request_update
        self._files = StarterFiles(config)
        self._given_up: set[int] = set()
        self._requested_at: dict[int, float] = {}  # by starter

    def query(self, with_properties: Sequence[str]) -> Slots:
        children = filter(None, map(proc.stat, proc.children(self._startd.pid)))
        starters = {
            child.id: proc.arguments(child.id.pid) for child in children if child.name == STARTER_NAME
        }
        slots, now, late = self._files.slots(starters, with_properties), clock.now(), set()
        self._requested_at = {pid: time for pid, time in self._requested_at.items() if pid in slots.unread}
        for starter in [starter for starter in starters if starter.pid in slots.unread]:
            due = self._ads_due(starter)
            if due is not None and now - due > _GIVE_UP_AFTER:
                late.add(starter.pid)
            elif due is not None and self._awaits_startd:
                self._ask_for_ad(starter.pid, slot_name(starters[starter]) or "slot1", now)
        if new := late - self._given_up:
            text = f"cannot measure the jobs of {sorted(new)} without their .job.ad and .machine.ad"
            self._loop.post(lambda: self._log.note("starters", text))
        self._given_up = late
        return slots._replace(unread=[pid for pid in slots.unread if pid not in late])

    @property
    def _awaits_startd(self) -> bool:
        """Whether a slot can be known only once the startd has written its `.update.ad`.

        With nested scratch, that is the only file of another user's job that we can read.
        """
        return self._config.has_tools and self._config.nested_scratch

    def _ads_due(self, starter: ProcessId) -> float | None:
        """From when the ads can exist. A starter writes them at once, and the startd once the job runs."""
        if not self._awaits_startd:
            return starter.started
        children = filter(None, map(proc.stat, proc.children(starter.pid)))
        return min((child.id.started for child in children if child.session == child.id.pid), default=None)

    def _ask_for_ad(self, starter: int, slot: str, now: float) -> None:
        if now - self._requested_at.get(starter, float("-inf")) > _UPDATE_AGAIN_AFTER:
            self._requested_at[starter] = now
            self._loop.post(partial(self._request_update, slot))
