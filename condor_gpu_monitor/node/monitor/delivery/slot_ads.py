"""Each slot's device attributes, for `condor_status`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.text import lines, quoted
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.monitor.delivery.output import Output
from condor_gpu_monitor.node.monitor.delivery.views import slot_attributes
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.runtime.backoff import TokenBucket
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.snapshot import StaleContext
from condor_gpu_monitor.node.startd.cron import slot_tag
from condor_gpu_monitor.node.startd.slots import split_ids

# Each ad makes the startd go through all its slots and ads, so a large node's come less often.
_SECONDS_PER_AD, _SHORTEST, _LONGEST = 2.0, 9.0, 60.0
_EXPIRY = 300


class _Told(NamedTuple):
    time: float
    assigned: str
    health: object  # as the startd has it
    published_health: object  # as the collector was last asked to take it
    contexts: object


class SlotAds:
    """One ad for each distinct AssignedGPUs. They reach the collector with the startd's own updates.

    An update makes the startd write beside each job, or with flat scratch in its working folder. So only
    with nested scratch may a change of health ask for one.
    """

    def __init__(self, output: Output, startd: Startd, inventory: Inventory) -> None:
        self._output, self._startd, self._inventory = output, startd, inventory
        self._sent: dict[str, _Told] = {}
        # For the whole node, since some releases update every slot at each request.
        self._budget = TokenBucket(burst=6, refill_seconds=60)

    def update(self, stale: Mapping[str, list[StaleContext]]) -> None:
        now, slots, is_first = clock.now(), self._startd.slots.slots, not self._sent
        tags = {slot.assigned: slot_tag("Devices", slot.name) for slot in reversed(slots) if slot.assigned}
        groups = {tag: assigned for assigned, tag in tags.items()}
        interval = min(max(_SECONDS_PER_AD * len(groups), _SHORTEST), _LONGEST)
        for tag in self._sent.keys() - groups.keys():
            del self._sent[tag]
            self._output.retire(tag)
        may_update = None if self._startd.config.nested_scratch else False
        for tag, assigned in groups.items():
            ids = list(dict.fromkeys(split_ids(assigned)))
            states = [self._inventory.resolve(name) for name in ids]
            health = [
                (s.health, tuple(s.xids), s.ecc_errors, self._inventory.unfit_of(s))
                if s
                else self._inventory.why_unresolved()
                for s in states
            ]
            contexts = [(c["pid"], c["job_id"]) for s in states if s for c in stale.get(s.device.id, ())]
            told = self._sent.get(tag)
            told = told if told and told.assigned == assigned else None
            changed = is_first or bool(told and told.published_health != health)
            if changed and may_update is None:
                may_update = self._budget.take(now)
            update = changed and bool(may_update)
            is_current = (
                told and (told.health, told.contexts) == (health, contexts) and now - told.time <= interval
            )
            if update or not is_current:
                self._send(tag, assigned, ids, stale, update)
                published = told.published_health if told and not update else health
                self._sent[tag] = _Told(now, assigned, health, published, contexts)

    def _send(
        self, tag: str, assigned: str, ids: list[str], stale: Mapping[str, list[StaleContext]], update: bool
    ) -> None:
        now, offset = clock.now(), clock.wall_offset()
        text = lines(slot_attributes(ids, self._inventory, stale, now, offset))
        # Readings that a dead monitor left must not pass for current.
        constraint = f"TARGET.AssignedGPUs =?= {quoted(assigned)} && time() < {int(now + offset) + _EXPIRY}"
        self._output.send(tag, constraint, text, update)
