"""One starter, and which of its children is the job."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.common.model import ProcessId, RunUsage
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.monitor.tracking import docker
from condor_gpu_monitor.node.monitor.tracking.run_state import RunEvent, RunState, next_run_state
from condor_gpu_monitor.node.monitor.tracking.tracer import run_key
from condor_gpu_monitor.node.startd.slots import Slot

STARTER_NAME = "condor_starter"
# The starter names the job's pid in its first update. A child that it hasn't named by now may be the job too.
_PATIENCE = 0.7


class Starter:
    def __init__(self, process: ProcessId, seen: float) -> None:
        self.process = process
        self.key = run_key(process)
        self.seen = seen
        self.state = RunState.FOUND
        self.slot: Slot | None = None
        self.helpers: Collection[str] = ()  # programs that it runs beside the job, such as the site's hooks
        self.job_leads_session = True
        self.run: RunAccount | None = None
        self.job_process: ProcessId | None = None  # while it lives
        self.exited_pid: int | None = None  # of the job's process that ended last
        self.read_exit_until = 0.0  # till when its log is searched for that one's exit code
        self.guessed = False  # the startd had not named the run's process
        self.latest: tuple[float, RunUsage] | None = None  # when its figures were last computed
        self.recorded_offset: float | None = None  # of the wall clock, when the store first got its run
        self.asked_at = 0.0  # when the last answered query about it began

    def take(self, event: RunEvent) -> None:
        self.state = next_run_state(self.state, event)

    @property
    def may_start_another(self) -> bool:
        """Whether the starter may start another process of the job.

        Without JobPid, our STARTD_JOB_ATTRS are not in force, and a checkpointing job can't be told.
        """
        return not (self.slot and self.slot.job_pid) or self.guessed or self.slot.outlives_first_process

    def may_be_running(self) -> bool:
        """Whether a process of the job may be running, by a look at this moment."""
        return self.state is not RunState.EXITED and bool(self.job_process or self.candidates())

    def candidates(self) -> list[proc.Stat]:
        """The children that may be the job, oldest first: not file transfers, hooks or Docker's errands."""
        named = self.slot.job_pid if self.slot else None
        # An interactive job's sshd is older than its placeholder's end.
        after = 0.0 if self.slot and self.slot.interactive else (self.run and self.run.timeline.end) or 0.0
        found = []
        for child in filter(None, map(proc.stat, proc.children(self.process.pid))):
            # A job leads its own session, and until it has called exec it has the starter's name.
            leads = child.session == child.id.pid or not self.job_leads_session
            plausible = leads and child.name != STARTER_NAME
            if (plausible or child.id.pid == named) and child.id.started >= after - 0.3:
                words = proc.arguments(child.id.pid)
                is_helper = any(word in self.helpers for word in words[:3]) and not docker.attached_container(
                    words
                )
                # One that is ending shows no arguments, and may have been anything.
                if words and not is_helper and not docker.is_errand(words, self.process.pid):
                    found.append(child)
        return sorted(found, key=lambda child: child.id.started)

    def choose(self, candidates: Sequence[proc.Stat]) -> tuple[proc.Stat, bool] | None:
        """The job's process and whether that is certain, or None if the startd must be asked first."""
        assert self.slot
        for child in candidates:
            if child.id.pid == self.slot.job_pid or docker.attached_container(proc.arguments(child.id.pid)):
                return child, True
        oldest = candidates[0]
        if self.run and not self.guessed:
            return oldest, True
        if self.asked_at > oldest.id.started + _PATIENCE and not self.slot.job_is_to_come:
            # A job that the startd knows by another pid has checkpointed, or else has already ended.
            return (oldest, False) if not self.slot.job_pid or self.slot.outlives_first_process else None
        return None

    def wants_query(self, candidates: Sequence[proc.Stat]) -> bool:
        if self.slot is None or (candidates and self.slot.job_is_to_come):
            return True
        return bool(candidates) and self.asked_at <= candidates[0].id.started + _PATIENCE
