"""The freshest slot ads of running jobs that can be had without burdening the startds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.ads.queries import HAS_GPUS, Pool, quoted
from condor_gpu_monitor.pool.history.run import schedd_of

# A query costs a startd tens of milliseconds, in which it does nothing else.
STARTDS_PER_POLL = 16
# Seconds before a startd that gave no answer is asked again, and before the collector is.
STARTD_RETRY, COLLECTOR_RETRY = 120, 30


class SlotReading(NamedTuple):
    slot: LiveSlot
    source: str  # startd or collector
    at: float  # when the slot's ad was made, by our clock where that is known


def _startd_of(slot_name: object) -> str:
    return str(slot_name).split("@", 1)[-1].lower()


class Startds:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._addresses: dict[str, str] = {}  # from the collector, since owners can edit a job's own
        self._next_turn: dict[str, float] = {}  # by startd
        self._collector_turn = -math.inf
        self._readings: dict[str, SlotReading] = {}  # by GlobalJobId
        self._silent: set[str] = set()
        self._collector_problem: str | None = None

    def poll(self, running: Sequence[Ad], now: float) -> dict[str, SlotReading]:
        """The latest slot ad of each running job that has one, by GlobalJobId."""
        homes = {str(ad.get("globaljobid")): _startd_of(ad.get("remotehost")) for ad in running}
        startds = set(homes.values())
        self._silent &= startds
        needs_collector = self._silent or len(startds) > STARTDS_PER_POLL or startds - self._addresses.keys()
        if needs_collector and now >= self._collector_turn:
            self._ask_collector({schedd_of(job) for job in homes}, now)
            if not self._collector_problem and startds - self._addresses.keys() - self._next_turn.keys():
                # A slot that has just been made reaches the collector within seconds.
                self._collector_turn = now + COLLECTOR_RETRY / 10
                self._next_turn.update(dict.fromkeys(startds - self._addresses.keys(), now))
        due = [name for name in startds & self._addresses.keys() if self._next_turn.get(name, now) <= now]
        due.sort(key=lambda name: (self._next_turn.get(name, -math.inf), name))
        asked = {self._addresses[name]: name for name in due[:STARTDS_PER_POLL]}
        for address, ads in self._pool.ask_startds(asked):
            name = asked[address]
            (self._silent.discard if ads else self._silent.add)(name)
            self._next_turn[name] = now if ads else now + STARTD_RETRY
            for slot in map(LiveSlot, ads):
                self._note(SlotReading(slot, "startd", now))
        self._readings = {
            job: seen
            for job, seen in self._readings.items()
            if homes.get(job) == _startd_of(seen.slot.ad.get("name"))
        }
        return self._readings

    def notes(self) -> Iterator[str]:
        """Warnings of the daemons that did not answer."""
        if silent := sorted(self._silent):
            names = ", ".join(silent[:3]) + (", ..." if len(silent) > 3 else "")
            yield f"{len(silent)} startd(s) may not be read or did not answer, so figures are older: {names}"
        if self._collector_problem:
            yield self._collector_problem

    def _ask_collector(self, schedds: set[str], now: float) -> None:
        self._collector_turn, self._collector_problem = now + COLLECTOR_RETRY, None
        names = ", ".join(map(quoted, sorted(schedds)))
        try:
            ads = self._pool.collector_slots(f'{HAS_GPUS} && member(split(GlobalJobId, "#")[0], {{{names}}})')
        except UserError as error:
            self._collector_problem = str(error)
            return
        for slot in map(LiveSlot, ads):
            if address := text(slot.ad.get("myaddress")):
                self._addresses[_startd_of(slot.ad.get("name"))] = address
            self._note(SlotReading(slot, "collector", slot.now))

    def _note(self, seen: SlotReading) -> None:
        job = seen.slot.global_job_id
        known = self._readings.get(job or "")
        if job and (not known or seen.source == "startd" or seen.slot.now > known.slot.now):
            self._readings[job] = seen
