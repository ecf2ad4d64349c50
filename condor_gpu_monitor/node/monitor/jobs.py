"""The part of the monitor that serves a startd: what follows from a run's start, progress and end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.monitor.delivery.publisher import Publisher
from condor_gpu_monitor.node.monitor.tracking.run_state import RunEvent
from condor_gpu_monitor.node.monitor.tracking.runs import RunTracker
from condor_gpu_monitor.node.monitor.tracking.stale import StaleContexts
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.monitor.tracking.tracer import Tracer
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.pace import AWAITED

# A run's last samples reach the driver's ring within a period of its exit.
_SECOND_LOOK, _LAST_LOOK = 0.2, 1.3
# A slow driver may take this long to answer.
_LONGEST_WAIT = 10.0
_SHORT_RUN, _SAVE_SHORT_RUNS_EVERY = 300.0, 2.0


class Jobs:
    """Accounts for the startd's jobs.

    `poll(ids)` reads devices thoroughly, and `on_change()` asks for the state to be saved.

    `on_finish(starter)` asks for its run to be stored, or to be looked for if none was seen.
    """

    def __init__(
        self,
        loop: Loop,
        log: Log,
        startd: Startd,
        publisher: Publisher,
        inventory: Inventory,
        ledger: Ledger,
        tracer: Tracer,
        stale: StaleContexts,
        poll: Callable[[Collection[str]], None],
        on_change: Callable[[], None],
        on_finish: Callable[[Starter], None],
    ) -> None:
        self._loop, self._publisher = loop, publisher
        self._inventory, self._ledger, self._stale = inventory, ledger, stale
        self._poll, self._on_change, self._on_finish = poll, on_change, on_finish
        self._bound_version = -1
        self._saved_marks: dict[str, object] = {}
        self._unrecorded: list[Starter] = []
        self.tracker = RunTracker(loop, log, startd, inventory, ledger, tracer, self)

    @property
    def starters(self) -> Collection[Starter]:
        return self.tracker.starters.values()

    def device_ids(self, starter: Starter) -> list[str]:
        states = map(self._inventory.resolve, starter.slot.gpu_ids if starter.slot else ())
        return [state.device.id for state in states if state]

    def starts(self) -> dict[str, float]:
        """By device id, when its youngest job started, or AWAITED if one is about to."""
        starts: dict[str, float] = {}
        for starter in self.starters:
            if starter.run and starter.job_process:
                start = starter.job_process.started
            elif starter.state.expects_job:
                start = AWAITED
            else:
                continue
            for device_id in self.device_ids(starter):
                starts[device_id] = max(start, starts.get(device_id, start))
        return starts

    def readings_added(self, device_ids: Collection[str]) -> None:
        if self._bound_version != self._inventory.version:
            self._bound_version = self._inventory.version
            self.tracker.bind_devices()
        for starter in self.starters:
            holdings = starter.run.holdings if starter.run else ()
            if any(holding.device is None or holding.device.id in device_ids for holding in holdings):
                self.tracker.suspensions.follow_readings(starter)
                self._publisher.update(starter)
                self._save_if_at_risk(starter, holdings)

    def _save_if_at_risk(self, starter: Starter, holdings: Sequence[Holding]) -> None:
        """Have the state saved if a crash would lose figures.

        NVML's ring replays the busy time since the last round, but nothing replays the rest.
        """
        now = clock.now()
        has_no_ring = now - starter.process.started < _SHORT_RUN and any(h.source != "nvml" for h in holdings)
        marks = starter.run and starter.run.irreplaceable, has_no_ring and now // _SAVE_SHORT_RUNS_EVERY
        if self._saved_marks.get(starter.key) != marks:
            self._saved_marks[starter.key] = marks
            self._on_change()

    def restore(self, starter: Starter, last_poll: float) -> None:
        self.tracker.restore(starter, last_poll)
        self.slot_found(starter)
        if not starter.job_process:
            self.job_exited(starter)

    def republish(self) -> None:
        for starter in self.starters:
            self._publisher.update(starter, at_once=True)

    def gpu_expected(self, starter: Starter) -> None:
        self._publisher.open(starter)

    def no_gpu_after_all(self, starter: Starter) -> None:
        self._publisher.close(starter)

    def slot_found(self, starter: Starter) -> None:
        assert starter.slot and starter.slot.job
        self._stale.note_run(starter.key, starter.slot.job.job_id)
        self._publisher.open(starter)
        # A counter's span that ends here keeps the time before the job apart from the job's.
        self._poll(self.device_ids(starter))

    def suspension_changed(self, starter: Starter) -> None:
        self._poll(self.device_ids(starter))
        self._on_change()

    def job_started(self, starter: Starter) -> None:
        if starter.exited_pid:
            # It has checkpointed, so its figures are not final.
            self._publisher.update(starter, at_once=True)
        self._poll(self.device_ids(starter))
        self._on_change()

    def job_exited(self, starter: Starter) -> None:
        self._publisher.post_job_hook(starter)
        # The monitor may not live to take the last look.
        self._on_finish(starter)
        self._poll(self.device_ids(starter))
        self._loop.soon(f"second look {starter.key}", _SECOND_LOOK, lambda: self._look_again(starter))
        self._on_change()

    def checkpoint_found(self, starter: Starter) -> None:
        self._publisher.update(starter, at_once=True)
        self._on_change()

    def _look_again(self, starter: Starter) -> None:
        # The startd may have put its older ad over our lines.
        self._publisher.post_job_hook(starter)
        self._poll(self.device_ids(starter))

    def starter_exited(self, starter: Starter) -> None:
        self._publisher.close(starter)
        self._saved_marks.pop(starter.key, None)
        if starter.run:
            states = [self._inventory.states[name] for name in self.device_ids(starter)]
            self._stale.adopt_leftovers(starter.key, states)
            self._unrecorded.append(starter)
            self._await_last_look(starter, clock.now() + _LONGEST_WAIT)
        else:
            self._on_finish(starter)

    def _await_last_look(self, starter: Starter, deadline: float) -> None:
        def look() -> None:
            assert starter.run
            end = starter.run.timeline.end or 0.0
            answered = all(h.device is None or h.last_reading > end for h in starter.run.holdings)
            if answered or clock.now() > deadline:
                self._record(starter)
            else:
                self._await_last_look(starter, deadline)

        self._loop.soon(f"last look {starter.key}", _LAST_LOOK, look)

    def close(self) -> None:
        """Record the runs that still wait for their last reading, since they are in no saved state."""
        for starter in list(self._unrecorded):
            self._record(starter)

    def _record(self, starter: Starter) -> None:
        assert starter.run
        self._unrecorded.remove(starter)
        starter.take(RunEvent.RECORDED)
        self._ledger.release(starter.run)
        self._on_finish(starter)
