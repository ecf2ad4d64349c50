"""Follows each of the startd's GPUs, and decides which should be out of matching."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.monitor.quarantine import signs
from condor_gpu_monitor.node.monitor.quarantine.alarms import Alarms
from condor_gpu_monitor.node.monitor.quarantine.clearing import EVERY_GPU, take_cleared
from condor_gpu_monitor.node.monitor.quarantine.messenger import Entries, Messenger
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, ids_of, plain_detail
from condor_gpu_monitor.node.monitor.quarantine.states import (
    Case,
    Cause,
    Sign,
    Standing,
    case_after,
    taken_out,
)
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Lane, Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.snapshot import StaleContext

_CLOSE_WATCH = 2.0
# Rounds come more often than this. Time for which the monitor stood still is no evidence.
_LONGEST_STEP = 10.0


class Warden:
    """It looks once a round, and more often at a suspect GPU. The startd remembers what is out, and why."""

    def __init__(self, loop: Loop, log: Log, startd: Startd, inventory: Inventory, folder: str) -> None:
        self._loop, self._startd, self._inventory = loop, startd, inventory
        self._folder, self._lane = folder, Lane(loop, log)
        offline = OfflineList(startd.config, startd.process.pid)
        self._messenger = Messenger(self._lane, log, offline, self._adopt)
        self._cases: dict[str, Case] = {}  # by HTCondor's id
        self._out_since: dict[str, int] = {}
        self._stale: Mapping[str, Sequence[StaleContext]] = {}
        self._reviewed_at = clock.now()
        self._stale_limit, complaint = signs.stale_limit(startd.config.knobs)
        log.problem(signs.STALE_KNOB, complaint)
        self._alarms = Alarms(self._lane, log, folder)
        self._messenger.bring([])

    @property
    def entries(self) -> Entries:
        return self._messenger.in_force or []

    @property
    def ids(self) -> list[str]:
        return ids_of(self.entries)

    def round_ended(self, stale: Mapping[str, Sequence[StaleContext]]) -> None:
        self._stale = stale
        self._review()

    def reconfigured(self) -> None:
        self._messenger.doubt()
        self._review_soon()

    def _review_soon(self) -> None:
        self._loop.soon("quarantine", _CLOSE_WATCH, self._review)

    def _adopt(self, entries: Entries) -> None:
        for entry in entries:
            for name in entry["condor_ids"]:
                self._cases[name] = taken_out(Case(), Cause(entry["cause"], entry["detail"]))
                self._out_since[name] = entry["since"]
        self._review_soon()

    def _review(self) -> None:
        now = clock.now()
        elapsed, self._reviewed_at = min(now - self._reviewed_at, _LONGEST_STEP), now
        if self._messenger.in_force is not None and self._inventory.settled:
            self._obey_admin()
            self._alarms.follow(self._inventory.states)
            for name in self._startd.gpu_ids:
                self._cases[name] = case_after(self._cases.get(name, Case()), self._sign(name, now), elapsed)
        self._messenger.bring(self._wanted(int(now + clock.wall_offset())))
        if any(case.standing is Standing.SUSPECT for case in self._cases.values()):
            self._review_soon()

    def _obey_admin(self) -> None:
        for name in take_cleared(self._folder):
            self._messenger.doubt()
            if name == EVERY_GPU:
                self._cases.clear()
                self._alarms.forgive_all(self._inventory.states)
            self._cases.pop(name, None)
            if state := self._inventory.resolve(name):
                self._alarms.forgive(self._inventory.board_of(state))

    def _sign(self, name: str, now: float) -> Cause | Sign:
        state = self._inventory.resolve(name)
        if state is None:
            return signs.sign_of_unmatched(name, self._inventory)
        sign = signs.sign_of_board(self._inventory.board_of(state), now)
        if sign is not Sign.HEALTHY:
            return sign
        return signs.sign_of_device(state, self._stale.get(state.device.id, ()), self._stale_limit)

    def _wanted(self, unix_time: int) -> Entries:
        out = {name: case.cause for name, case in self._cases.items() if case.is_out and case.cause}
        self._out_since = {name: self._out_since.get(name, unix_time) for name in out}
        alike: dict[tuple[Cause, int], list[str]] = {}
        for name in sorted(out):
            alike.setdefault((out[name], self._out_since[name]), []).append(name)
        return [
            {"condor_ids": ids, "cause": cause.code, "detail": plain_detail(cause.detail), "since": since}
            for (cause, since), ids in alike.items()
        ]
