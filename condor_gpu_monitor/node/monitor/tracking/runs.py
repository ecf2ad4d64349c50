"""Finds the startd's GPU jobs, and follows each from its first process to its starter's exit."""

from __future__ import annotations

from collections import Counter
from typing import Protocol

from condor_gpu_monitor.common.host import clock, proc, signals
from condor_gpu_monitor.common.model import LOST, ProcessId, RunIdentity
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.node.accounting import limits
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.monitor.tracking import docker
from condor_gpu_monitor.node.monitor.tracking.run_state import RunEvent
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.monitor.tracking.starter import STARTER_NAME, Starter
from condor_gpu_monitor.node.monitor.tracking.suspension import Suspensions
from condor_gpu_monitor.node.monitor.tracking.tracer import Tracer
from condor_gpu_monitor.node.runtime.backoff import Backoff
from condor_gpu_monitor.node.runtime.exits import Exits
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, WorkerThread
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.startd.slots import UNASSIGNED, slot_name, slot_of_starter

# A loop that is this late has stood still, and the exit that it sees now may be as old.
_STALL = 0.5
# Starters that the startd's log says have no GPU are checked with the startd itself, all at once.
_CHECK_HINTS_EVERY = 300.0
_INSPECT_AGAIN_AFTER = 0.5, 60.0
# A starter follows its folder within this time. Scans are no further apart, even where signals work.
_SIGNAL_LASTS = 7.0
# A starter logs its job's exit within this many seconds, if it keeps a log at all.
_EXIT_LOGGED_WITHIN = 5.0


class RunListener(Protocol):
    def gpu_expected(self, starter: Starter) -> None: ...
    def slot_found(self, starter: Starter) -> None: ...
    def job_started(self, starter: Starter) -> None: ...
    def suspension_changed(self, starter: Starter) -> None: ...
    def job_exited(self, starter: Starter) -> None: ...
    def checkpoint_found(self, starter: Starter) -> None: ...
    def starter_exited(self, starter: Starter) -> None: ...
    def no_gpu_after_all(self, starter: Starter) -> None: ...


class RunTracker:
    def __init__(
        self,
        loop: Loop,
        log: Log,
        startd: Startd,
        inventory: Inventory,
        ledger: Ledger,
        tracer: Tracer,
        listener: RunListener,
    ) -> None:
        self.starters: dict[int, Starter] = {}  # by pid, those that have or may have a GPU
        self.follows_a_monitor = False  # one has run under this startd before
        self.suspensions = Suspensions(loop, ledger, startd.ask, listener.suspension_changed)
        self._loop, self._log, self._startd, self._inventory = loop, log, startd, inventory
        self._ledger, self._tracer, self._listener = ledger, tracer, listener
        self._exits = Exits(loop)
        self._began = clock.now()
        self._docker_thread: WorkerThread | None = None
        self._docker = startd.config.get("DOCKER").split()
        self._helpers = startd.config.hook_programs | set(self._docker[-1:])
        self._others: set[int] = set()  # the startd's children that are no GPU job's starter
        self._unchecked: dict[int, Starter] = {}  # of those, the starters known only from the log
        self._signalled_at = self._scanned_at = float("-inf")
        self._watches_all = True
        self._signals_work = False  # one announced the last starter
        startd.on_answer = self._take_answer
        self._watch_execute_dirs()

    def _watch_execute_dirs(self) -> None:
        """Watch for new scratch folders, which a starter makes first.

        Without this, each poll still finds the starter.
        """
        self._loop.on_signal(signals.NEW_FILE, self._take_signal)
        for folder in self._startd.config.execute_dirs:
            try:
                signals.signal_new_files(folder)
            except OSError:
                self._watches_all = False

    def _take_signal(self) -> None:
        self._signalled_at = clock.now()
        self.scan()

    def scan_unless_signalled(self, now: float) -> None:
        """Scan for new starters unless a signal announces them. Call it at each poll."""
        is_quiet = now - self._signalled_at > _SIGNAL_LASTS > now - self._scanned_at
        if not (self._watches_all and self._signals_work and is_quiet):
            self.scan()

    def scan(self) -> None:
        now, children = clock.now(), set(proc.children(self._startd.process.pid))
        self._scanned_at = now
        for pid in self._others - children:
            self._others.remove(pid)
            self._unchecked.pop(pid, None)
        for child in filter(None, map(proc.stat, children - self._others - self.starters.keys())):
            if child.name == STARTER_NAME and now - child.id.started < 2 and not proc.arguments(child.id.pid):
                # An exec sets the name before the arguments, which say what slot it has.
                self._loop.soon("scan", 0.05, self.scan)
            elif child.name == STARTER_NAME:
                self._signals_work = now - self._signalled_at < _SIGNAL_LASTS
                self._meet(Starter(child.id, now))
            elif now - child.id.started > 2 and child.name != "condor_startd":
                self._others.add(child.id.pid)
        for starter in [starter for starter in self.starters.values() if starter.state.expects_job]:
            self._look_for_job(starter)
            if starter.state.expects_job:
                self._look_for_checkpoint(starter)
                waited = now - max(starter.seen, (starter.run and starter.run.timeline.end) or 0.0)
                self._loop.soon("scan", 0.05 if waited < 1.5 else 0.25 if waited < 60 else 0.5, self.scan)

    def _meet(self, starter: Starter) -> None:
        name = slot_name(proc.arguments(starter.process.pid))
        has_gpus = self._startd.start_log.has_gpus(name or "", starter.process.started + clock.wall_offset())
        if has_gpus is False:
            self._set_aside(starter)
            self._unchecked[starter.process.pid] = starter
            self._loop.soon("check hints", _CHECK_HINTS_EVERY, self._check_hints)
            return
        self._track(starter)
        if has_gpus or any(slot.name == name and not slot.job for slot in self._startd.slots.slots):
            self._listener.gpu_expected(starter)

    def _check_hints(self) -> None:
        if self._unchecked:
            self._startd.ask()

    def _track(self, starter: Starter) -> None:
        starter.helpers = self._helpers
        starter.job_leads_session = self._startd.config.jobs_lead_sessions
        self._others.discard(starter.process.pid)
        self.starters[starter.process.pid] = starter
        self._exits.watch(starter.process, lambda: self._starter_exited(starter))

    def _set_aside(self, starter: Starter) -> None:
        starter.take(RunEvent.HAS_NO_GPU)
        self._others.add(starter.process.pid)
        if self.starters.pop(starter.process.pid, None):
            self._exits.forget(starter.process)
            self._listener.no_gpu_after_all(starter)

    def restore(self, starter: Starter, last_poll: float) -> None:
        """Go on with a starter from the saved state. The monitor before us saw it until `last_poll`."""
        run = starter.run
        assert run
        self._track(starter)
        starter.take(RunEvent.HAS_GPU)
        starter.take(RunEvent.PROCESS_STARTED)
        if run.timeline.suspended:
            starter.take(RunEvent.SUSPENDED)
        lives = starter.job_process and proc.is_alive(starter.job_process)
        if not lives:
            if starter.job_process:
                run.stop_unseen(last_poll, clock.now())
            elif clock.now() - last_poll > limits.STALL_SECONDS and self._may_have_run_unseen(starter):
                run.mark(Reason.PARTIAL)
            self._end_process(starter)
        run.note_watched(last_poll)
        for holding in run.holdings:
            if holding.device:
                self._ledger.bind(run, holding, holding.device)
        if starter.job_process:
            self._follow(starter, starter.job_process, last_poll)

    def _may_have_run_unseen(self, starter: Starter) -> bool:
        """Whether a job that was between two processes may have started and ended another since."""
        if not (starter.slot and starter.slot.checkpoints):
            return False
        return list(self._logged_exits(starter))[-1:] != [starter.exited_pid]

    def _logged_exits(self, starter: Starter) -> dict[int, int | None]:
        from condor_gpu_monitor.node.startd.starter_files import logged_exits

        return logged_exits(self._startd.config, starter.process.pid, proc.arguments(starter.process.pid))

    def _look_for_checkpoint(self, starter: Starter) -> None:
        """Find out whether the job's process exited to checkpoint.

        Only the exit code in the starter's log tells that from the job's end.
        """
        code = starter.slot and starter.slot.checkpoint_exit_code
        if not (code and starter.run and starter.exited_pid) or clock.now() > starter.read_exit_until:
            return
        exits = self._logged_exits(starter)
        if starter.exited_pid in exits:
            starter.read_exit_until = 0.0
            starter.run.is_checkpointing = exits.popitem()[1] == code
            self._listener.checkpoint_found(starter)

    def bind_devices(self) -> None:
        """Tie each run's ids to devices, as far as they are known now."""
        for run in filter(None, (starter.run for starter in self.starters.values())):
            for holding in run.holdings:
                if holding.device and holding.device.id in self._inventory.states:
                    continue
                state = None if holding.device else self._inventory.resolve(holding.condor_id)
                if state:
                    self._ledger.bind(run, holding, state.device)
                else:
                    holding.note_unresolved(LOST if holding.device else self._inventory.why_unresolved())

    def _take_answer(self, asked_at: float) -> None:
        for starter in [*self.starters.values(), *self._unchecked.values()]:
            if starter.seen > asked_at or starter.process.pid in self._startd.slots.unread:
                continue
            pid = starter.process.pid
            slot = slot_of_starter(self._startd.slots.slots, pid, proc.arguments(pid), proc.children(pid))
            self._unchecked.pop(pid, None)
            # Slot names are reused, so the answer counts only if the starter outlived it.
            if not proc.is_alive(starter.process):
                continue
            starter.asked_at = asked_at
            if starter.slot is None and slot is None:
                self._set_aside(starter)
            elif starter.slot is None:
                if pid not in self.starters:
                    self._track(starter)
                starter.slot = slot
                starter.take(RunEvent.HAS_GPU)
                self._listener.slot_found(starter)
            elif slot and slot.job == starter.slot.job:
                if starter.state.expects_job:
                    # A reconfig of HTCondor 23.9 blanks a backfill slot's AssignedGPUs.
                    starter.slot = slot._replace(assigned=slot.assigned or starter.slot.assigned)
                self.suspensions.take_answer(starter, slot.suspended_since)
        self.scan()

    def _look_for_job(self, starter: Starter) -> None:
        candidates = starter.candidates() if starter.slot else []
        choice = starter.choose(candidates) if candidates else None
        if choice:
            self._start_job(starter, *choice)
        elif starter.wants_query(candidates):
            self._startd.ask(since=starter.seen)

    def _start_job(self, starter: Starter, process: proc.Stat, certain: bool) -> None:
        if starter.run and starter.guessed and certain:
            # What we took for the job was something that the starter ran before it.
            self._ledger.release(starter.run)
            starter.run = None
        if starter.run:
            self._ledger.resume(starter.run, process.id.started)
        else:
            starter.run = self._open_account(starter, process.id, certain)
        starter.take(RunEvent.PROCESS_STARTED)
        self._follow(starter, process.id, process.id.started)
        self.bind_devices()
        self._listener.job_started(starter)

    def _open_account(self, starter: Starter, process: ProcessId, certain: bool) -> RunAccount:
        assert starter.slot
        # Docker's client is not run as the job's user.
        uid = None if docker.attached_container(proc.arguments(process.pid)) else proc.real_uid(process.pid)
        copies, held = self._startd.slots.copies, Counter(starter.slot.gpu_ids or [UNASSIGNED])
        holdings = [Holding(name, min(1.0, count / copies.get(name, 1))) for name, count in held.items()]
        run = RunAccount(RunIdentity(starter.key, process.started, uid), holdings)
        starter.guessed = not certain and not starter.slot.job_pid
        if not certain and starter.slot.job_pid:
            run.timeline.earlier_seconds = process.started - starter.process.started
        # An upgrade rewrites the drop-in too, but then a starter in its input transfer has had one before.
        began = process.started if self.follows_a_monitor else starter.process.started
        installed = self._startd.config.installed_at() if began < self._began else None
        if installed and starter.process.started + clock.wall_offset() < installed:
            # Its starter would forward the figures but never a reason, such as that they cover only a part.
            run.miss_start()
        return run

    def _follow(self, starter: Starter, process: ProcessId, last_seen: float) -> None:
        starter.job_process = process
        self._tracer.note_job(starter.key, starter.process.pid, process)
        self._exits.watch(process, lambda: self._job_exited(starter))
        if container := docker.attached_container(proc.arguments(process.pid)):
            self._inspect(starter, container, last_seen, Backoff(*_INSPECT_AGAIN_AFTER))
        else:
            self.suspensions.watch(starter, process.pid, last_seen)

    def _inspect(self, starter: Starter, name: str, last_seen: float, backoff: Backoff) -> None:
        def learn(container: docker.Container | None) -> None:
            if not (starter.run and starter.job_process):
                return
            if container:
                starter.run.identity = starter.run.identity._replace(container=container.id)
            if container and container.pid:
                self.suspensions.watch(starter, container.pid, last_seen)
            else:
                self._loop.soon(
                    name, backoff.failed(), lambda: self._inspect(starter, name, last_seen, backoff)
                )

        self._docker_thread = self._docker_thread or WorkerThread(self._loop, self._log)
        self._docker_thread.submit(
            "docker", lambda: docker.inspect(self._docker or ["docker"], name), learn, name
        )

    def _job_exited(self, starter: Starter) -> None:
        if starter.run and starter.job_process:
            self._exits.forget(starter.job_process)
            if self._loop.overdue > _STALL:
                starter.run.stop_unseen(self._loop.looked_before, clock.now())
            else:
                starter.run.stop(clock.now())
            self._end_process(starter)
            self._listener.job_exited(starter)
            self._loop.soon("scan", 0.05, self.scan)

    def _end_process(self, starter: Starter) -> None:
        starter.exited_pid = starter.job_process.pid if starter.job_process else starter.exited_pid
        starter.job_process, starter.read_exit_until = None, clock.now() + _EXIT_LOGGED_WITHIN
        starter.take(RunEvent.PROCESS_ENDED if starter.may_start_another else RunEvent.JOB_ENDED)
        self.suspensions.forget(starter)

    def _starter_exited(self, starter: Starter) -> None:
        self._job_exited(starter)
        starter.take(RunEvent.JOB_ENDED)
        if starter.run:
            starter.run.is_checkpointing = False
        del self.starters[starter.process.pid]
        self._listener.starter_exited(starter)
