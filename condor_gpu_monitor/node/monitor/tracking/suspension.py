"""Notices that HTCondor has suspended a job. A job that stops itself is merely idle."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.node.accounting import limits
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.monitor.tracking.run_state import RunEvent, RunState
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.runtime.loop import Loop

_ASK_AGAIN_AFTER, _LOOK_WHILE_BUSY = 60.0, 4.0
# The ledger can take back this many seconds of what it has charged.
_LATEST_NEWS = 15.0
# A suspended job is looked at so often that its return is dated within this part of its run.
_PRECISION, _SHORTEST_LOOK, _LONGEST_LOOK = 0.005, 0.1, 1.0


class _Watch:
    def __init__(self, pid: int, ran_at: float) -> None:
        self.pid = pid
        self.freezers = proc.freezer_files(proc.cgroups(pid))
        self.ran_at = ran_at  # when it was last seen not to be halted
        self.halted_at = ran_at  # when it was last seen halted
        self.asked_at: float | None = None  # about this halt
        self.answered = False


class Suspensions:
    """Tracks runs' suspensions.

    `ask()` queries the startd, and `on_change(starter)` follows each suspension and its end.
    """

    def __init__(
        self, loop: Loop, ledger: Ledger, ask: Callable[[], None], on_change: Callable[[Starter], None]
    ) -> None:
        self._loop, self._ledger, self._ask, self._on_change = loop, ledger, ask, on_change
        self._watches: dict[str, _Watch] = {}

    def watch(self, starter: Starter, pid: int, last_seen: float) -> None:
        """Start to watch the job's first process, `pid`. Its state was last known at `last_seen`."""
        self._watches[starter.key] = _Watch(pid, last_seen)
        if starter.state is RunState.SUSPENDED:
            self.look(starter)

    def forget(self, starter: Starter) -> None:
        self._watches.pop(starter.key, None)

    def follow_readings(self, starter: Starter) -> None:
        """Check for a suspension if the readings suggest one.

        It stops a GPU's work, so they show it first, unless a kernel runs on.
        """
        watch, holdings = self._watches.get(starter.key), starter.run.holdings if starter.run else ()
        is_busy = any(holding.is_busy_now and not holding.had_foreign_processes for holding in holdings)
        is_due = watch and clock.now() - watch.ran_at > _LOOK_WHILE_BUSY
        if watch and (watch.asked_at is not None or not is_busy or is_due):
            self.look(starter)

    def look(self, starter: Starter) -> None:
        watch, now = self._watches.get(starter.key), clock.now()
        if not (watch and starter.run):
            return
        if not proc.is_halted(watch.pid, watch.freezers):
            self._note_running(starter, starter.run, watch, now)
            return
        watch.halted_at = now
        if starter.state is RunState.SUSPENDED:
            delay = min(max(_PRECISION * (now - starter.run.identity.start), _SHORTEST_LOOK), _LONGEST_LOOK)
            self._loop.soon(f"suspended {starter.key}", delay, partial(self.look, starter))
        elif watch.asked_at is None or now - watch.asked_at > _ASK_AGAIN_AFTER:
            watch.asked_at = now
            self._ask()

    def _note_running(self, starter: Starter, run: RunAccount, watch: _Watch, now: float) -> None:
        if starter.state is RunState.SUSPENDED:
            if now - watch.halted_at > limits.STALL_SECONDS:
                # It may have worked for all this time.
                run.flag_working_time()
            self._ledger.unsuspend(run, now)
            starter.take(RunEvent.CONTINUED)
            self._on_change(starter)
        elif not watch.answered and now - (watch.asked_at or now) > limits.average_slack(
            now - run.identity.start
        ):
            # The startd has not said whether this was a suspension.
            run.flag_working_time()
        watch.ran_at, watch.asked_at, watch.answered = now, None, False

    def take_answer(self, starter: Starter, suspended_since: int | None) -> None:
        """Take in the startd's answer on whether the job is suspended.

        `suspended_since` is in Unix seconds.
        """
        watch, now = self._watches.get(starter.key), clock.now()
        if not (watch and starter.run and starter.state is RunState.RUNNING):
            return
        if not proc.is_halted(watch.pid, watch.freezers):
            return
        watch.answered = True
        if suspended_since:
            since = min(max(watch.ran_at, suspended_since - clock.wall_offset()), now)
            if now - since > _LATEST_NEWS + limits.average_slack(now - starter.run.identity.start):
                starter.run.flag_working_time()
            self._ledger.suspend(starter.run, since)
            starter.take(RunEvent.SUSPENDED)
            self._on_change(starter)
            self.look(starter)
