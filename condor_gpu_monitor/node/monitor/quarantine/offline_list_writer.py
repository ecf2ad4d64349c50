"""Brings the startd's offline list in line with what is wanted, with as few reconfigs as will do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, ids_of, in_words
from condor_gpu_monitor.node.runtime.backoff import Backoff
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import WorkerThread
from condor_gpu_monitor.node.snapshot import QuarantineEntry

PROBLEM = "quarantine"
_SHORTEST_WAIT, _URGENT_RETRY, _LONGEST_WAIT = 5.0, 20.0, 600.0

Entries = list[QuarantineEntry]


class OfflineListWriter:
    """Writes the list on a worker thread. `on_first_answer` gets what an earlier monitor left in force."""

    def __init__(
        self, thread: WorkerThread, log: Log, offline: OfflineList, on_first_answer: Callable[[Entries], None]
    ) -> None:
        self.in_force: Entries | None = None  # None until the startd has answered
        self._log, self._offline, self._on_first_answer = log, offline, on_first_answer
        self._thread = thread
        self._backoff = Backoff(_SHORTEST_WAIT, _LONGEST_WAIT)
        self._is_busy = self._has_failed = False
        self._is_stale = True
        self._answered_at = self._changed_at = float("-inf")

    def mark_stale(self) -> None:
        """Read the list again soon, since someone else may have changed it."""
        self._is_stale = True

    def sync(self, wanted: Entries) -> None:
        """Start a read or a write if one is due. It never waits, so call it at each review."""
        now, in_force = clock.now(), self.in_force
        is_urgent = in_force is None or ids_of(wanted) != ids_of(in_force)
        if in_force is not None and not is_urgent and now - self._changed_at < _LONGEST_WAIT:
            wanted = in_force  # A new cause alone is worth few reconfigs.
        if self._is_busy or not (is_urgent or self._is_stale or wanted != in_force):
            return
        # An attempt that failed made no reconfig, so it disturbed no one.
        wait = (
            min(self._backoff.wait, _URGENT_RETRY) if is_urgent and self._has_failed else self._backoff.wait
        )
        if now - self._answered_at >= wait:
            self._is_busy, self._is_stale = True, False
            work = self._offline.read if in_force is None else partial(self._apply, wanted)
            self._thread.submit(PROBLEM, work, partial(self._take, wanted))

    def _apply(self, wanted: Entries) -> Entries:
        if self._offline.read() == wanted:
            # The next reconfig must find these in the file, and a fault shows before a GPU is sick.
            self._offline.stage(wanted)
            return wanted
        self._offline.write(wanted)
        return self._offline.read()

    def _take(self, wanted: Entries, answer: Entries | None) -> None:
        before = self.in_force
        self._is_busy, self._has_failed, self._answered_at = False, answer is None, clock.now()
        self._is_stale |= answer != wanted or before is None
        if answer is None or (answer != wanted and before is not None):
            self._backoff.failed()
        else:
            self._backoff.reset()
        if answer is None:
            return
        self.in_force = answer
        if before is None:
            self._on_first_answer(answer)
        elif answer != before:
            self._changed_at = clock.now()
            self._log_change(before, answer)

    def _log_change(self, before: Entries, after: Entries) -> None:
        for entry in before:
            if back := [name for name in entry["condor_ids"] if name not in ids_of(after)]:
                self._log.note(f"quarantine of {back[0]}", f"back in matching: {', '.join(back)}")
        for entry in after:
            if entry not in before:
                self._log.note(
                    f"quarantine of {entry['condor_ids'][0]}", f"out of matching: {in_words(entry)}"
                )
