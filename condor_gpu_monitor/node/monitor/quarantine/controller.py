"""Follows each of the startd's GPUs, and decides which should be out of matching."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.monitor.quarantine import verdicts
from condor_gpu_monitor.node.monitor.quarantine.clearing import EVERY_GPU, take_cleared
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, ids_of, plain_detail
from condor_gpu_monitor.node.monitor.quarantine.offline_list_writer import Entries, OfflineListWriter
from condor_gpu_monitor.node.monitor.quarantine.states import (
    Cause,
    QuarantineState,
    Status,
    Verdict,
    next_state,
    taken_out,
)
from condor_gpu_monitor.node.monitor.quarantine.xid_alarms import XidAlarms
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, WorkerThread
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.snapshot import StaleContext

_SUSPECT_REVIEW_SECONDS = 2.0
# Rounds come more often than this. Time for which the monitor stood still is no evidence.
_LONGEST_STEP = 10.0


class QuarantineController:
    """Reviews the GPUs once a round, and more often while one is suspect. The startd stores what is out."""

    def __init__(self, loop: Loop, log: Log, startd: Startd, inventory: Inventory, folder: str) -> None:
        self._loop, self._startd, self._inventory = loop, startd, inventory
        self._folder, self._thread = folder, WorkerThread(loop, log)
        offline = OfflineList(startd.config, startd.process.pid)
        self._writer = OfflineListWriter(self._thread, log, offline, self._adopt)
        self._gpus: dict[str, QuarantineState] = {}  # by HTCondor's id
        self._out_since: dict[str, int] = {}
        self._stale: Mapping[str, Sequence[StaleContext]] = {}
        self._reviewed_at = clock.now()
        self._stale_limit, complaint = verdicts.stale_limit(startd.config.knobs)
        log.problem(verdicts.STALE_KNOB, complaint)
        self._alarms = XidAlarms(self._thread, log, folder)
        self._writer.sync([])

    @property
    def entries(self) -> Entries:
        return self._writer.in_force or []

    @property
    def ids(self) -> list[str]:
        return ids_of(self.entries)

    def round_ended(self, stale: Mapping[str, Sequence[StaleContext]]) -> None:
        self._stale = stale
        self._review()

    def reconfigured(self) -> None:
        self._writer.mark_stale()
        self._review_soon()

    def _review_soon(self) -> None:
        self._loop.soon("quarantine", _SUSPECT_REVIEW_SECONDS, self._review)

    def _adopt(self, entries: Entries) -> None:
        """Take over the GPUs that an earlier monitor left in quarantine."""
        for entry in entries:
            for name in entry["condor_ids"]:
                self._gpus[name] = taken_out(QuarantineState(), Cause(entry["cause"], entry["detail"]))
                self._out_since[name] = entry["since"]
        self._review_soon()

    def _review(self) -> None:
        now = clock.now()
        elapsed, self._reviewed_at = min(now - self._reviewed_at, _LONGEST_STEP), now
        if self._writer.in_force is not None and self._inventory.settled:
            self._apply_clearing()
            self._alarms.update(self._inventory.states)
            # A GPU that is offline may be in no slot.
            for name in dict.fromkeys([*self._startd.gpu_ids, *self._gpus]):
                before = self._gpus.get(name, QuarantineState())
                self._gpus[name] = next_state(before, self._judge(name, now), elapsed)
        self._writer.sync(self._wanted(int(now + clock.wall_offset())))
        if any(gpu.status is Status.SUSPECT for gpu in self._gpus.values()):
            self._review_soon()

    def _apply_clearing(self) -> None:
        for name in take_cleared(self._folder):
            self._writer.mark_stale()
            if name == EVERY_GPU:
                self._gpus.clear()
                self._alarms.clear_all(self._inventory.states)
            self._gpus.pop(name, None)
            if state := self._inventory.resolve(name):
                self._alarms.clear(state)
                self._alarms.clear(self._inventory.board_of(state))

    def _judge(self, name: str, now: float) -> Cause | Verdict:
        state = self._inventory.resolve(name)
        if state is None:
            return verdicts.judge_unmatched(name, self._inventory)
        verdict = verdicts.judge_board(self._inventory.board_of(state), now)
        if verdict is not Verdict.HEALTHY:
            return verdict
        return verdicts.judge_device(state, self._stale.get(state.device.id, ()), self._stale_limit)

    def _wanted(self, unix_time: int) -> Entries:
        out = {name: gpu.cause for name, gpu in self._gpus.items() if gpu.is_out and gpu.cause}
        self._out_since = {name: self._out_since.get(name, unix_time) for name in out}
        alike: dict[tuple[Cause, int], list[str]] = {}
        for name in sorted(out):
            alike.setdefault((out[name], self._out_since[name]), []).append(name)
        return [
            {"condor_ids": ids, "cause": cause.code, "detail": plain_detail(cause.detail), "since": since}
            for (cause, since), ids in alike.items()
        ]
