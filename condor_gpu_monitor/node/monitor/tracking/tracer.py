"""Ties the processes on GPUs to runs: by parentage, or else by session, cgroup or private /tmp."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.common.host.proc import mounted_folders
from condor_gpu_monitor.common.model import Origin, ProcessId

# Finished runs are remembered for the orphans that they leave.
_REMEMBERED_RUNS = 256
# A pid is forgotten at the first round that doesn't list it. One that stays is checked for reuse this often.
_RECHECK_SECONDS = 30.0
# The driver names a process for no longer than this after its end.
_BIRTHS_KEPT_SECONDS = 15.0
# In a pilot, the run of any other job of the batch system outside it, which one of these looks after.
OUTER_RUN = "outer"
_SUPERVISORS = "condor_starter", "slurmstepd"


def run_key(starter: ProcessId) -> str:
    return f"{starter.pid}@{starter.started:.2f}"


def starter_of(run: str) -> proc.Stat | None:
    """The startd's child that `run_key` named, while it lives."""
    found = proc.stat(int(run.partition("@")[0]))
    return found if found and run_key(found.id) == run else None


class _Marks(NamedTuple):
    """What a job's descendants keep when they lose their parent."""

    job_process: ProcessId
    cgroups: frozenset[str]
    scratch_mounts: frozenset[tuple[bytes, bytes]]  # those of MOUNT_UNDER_SCRATCH


class Tracer:
    def __init__(self, startd_pid: int | None, in_pilot: bool = False) -> None:
        self._startd_pid, self.in_pilot = startd_pid, in_pilot
        self._marks: dict[str, _Marks] = {}
        self.origins: dict[int, Origin] = {}
        self._checked: dict[int, float] = {}
        self._births: dict[int, Origin] = {}  # the jobs' newest processes, oldest first
        self.met_brief_process = float("-inf")  # when the driver last named one that had already ended

    def note_job(self, run: str, starter: int, job_process: ProcessId) -> None:
        own_cgroups = proc.cgroups(job_process.pid) - proc.cgroups(starter)
        self._marks.pop(run, None)
        scratch = b"/dir_%d/" % starter
        mounts = frozenset(mount for mount in mounted_folders(job_process.pid) if scratch in mount[1])
        self._marks[run] = _Marks(job_process, own_cgroups, mounts)
        if len(self._marks) > _REMEMBERED_RUNS:
            del self._marks[next(iter(self._marks))]
        for pid in [pid for pid, origin in self.origins.items() if origin.run is None]:
            self.origins[pid] = self._trace(pid) or self.origins[pid]

    def note_births(self, pids: Iterable[int], now: float) -> None:
        """Remember which of these new processes are jobs', at the cost of one read for each."""
        while self._births:
            pid, oldest = next(iter(self._births.items()))
            if now - (oldest.started or 0.0) < _BIRTHS_KEPT_SECONDS:
                break
            del self._births[pid]
        for pid in pids:
            self._births.pop(pid, None)
            if process := proc.stat(pid):
                parent = self._births.get(process.parent)
                if run := (parent.run if parent else self._by_session([process])):
                    self._births[pid] = Origin(run, process.id.started, name=process.name)

    def trace(self, pids: Iterable[int], now: float) -> dict[int, Origin]:
        found = {}
        for pid in pids:
            origin = self.origins.get(pid)
            if origin is None or now - self._checked.get(pid, 0.0) > _RECHECK_SECONDS:
                self._checked[pid] = now
                current = proc.stat(pid) if origin else None
                # One that has exited keeps its origin, since the driver still charges it for a moment.
                if origin is None or (current and current.id.started != origin.started):
                    origin = self.origins[pid] = self._trace(pid) or self._recall(pid, now)
            found[pid] = origin
        return found

    def keep_only(self, pids: Collection[int]) -> None:
        for pid in [pid for pid in self.origins if pid not in pids]:
            del self.origins[pid]
            self._checked.pop(pid, None)

    def _recall(self, pid: int, now: float) -> Origin:
        self.met_brief_process = now
        born = self._births.get(pid)
        return born if born and now - (born.started or 0.0) < _BIRTHS_KEPT_SECONDS else Origin()

    def _trace(self, pid: int) -> Origin | None:
        line = proc.lineage(proc.stat(pid))
        if not line:
            return None
        places = proc.cgroups(pid)
        starter = next((process for process in line if process.parent == self._startd_pid), None)
        run = run_key(starter.id) if starter else self._by_session(line) or self._by_place(line[0], places)
        if run is None and self.in_pilot and self._is_outer_job(line):
            run = OUTER_RUN
        return Origin(run, line[0].id.started, proc.real_uid(pid), proc.container_id(places), line[0].name)

    def _is_outer_job(self, line: list[proc.Stat]) -> bool:
        """Whether a process's ancestry shows it to be of a job outside our pilot.

        Our own jobs' orphans may be adopted by the supervisor of the pilot itself.
        """
        ours = {process.id for process in proc.lineage(proc.stat(self._startd_pid or 0))}
        return any(process.name in _SUPERVISORS and process.id not in ours for process in line)

    def _by_session(self, line: list[proc.Stat]) -> str | None:
        sessions = {process.session for process in line}
        for run, marks in reversed(self._marks.items()):
            job = marks.job_process
            if job.pid in sessions and line[0].id.started >= job.started:
                leader = proc.stat(job.pid)
                if leader is None or leader.id == job:
                    return run
        return None

    def _by_place(self, process: proc.Stat, places: frozenset[str]) -> str | None:
        mounts = mounted_folders(process.id.pid) if self._marks else frozenset()
        # Newest first: a slot's cgroup has the same name for one job after another.
        for run, (job, cgroups, scratch_mounts) in reversed(self._marks.items()):
            in_cgroup = any(f"{place}/".startswith(f"{cgroup}/") for place in places for cgroup in cgroups)
            if process.id.started >= job.started and (in_cgroup or scratch_mounts & mounts):
                return run
        return None
