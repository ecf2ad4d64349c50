"""Processes that hold a GPU and belong to no job that was given it. Those of no running job are stale."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

from condor_gpu_monitor.common.host.users import user_name
from condor_gpu_monitor.common.model import GpuProcess, Origin
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.accounting.ownership import FOREIGN, evidence
from condor_gpu_monitor.node.monitor.tracking.starter import STARTER_NAME
from condor_gpu_monitor.node.monitor.tracking.tracer import OUTER_RUN, Tracer, starter_of
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, WorkerThread
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.snapshot import StaleContext

_REMEMBERED_JOBS = 256
_MOST_PER_DEVICE = 64


class Outsiders(NamedTuple):
    """What is on a device besides the jobs that hold it."""

    stale: list[StaleContext]
    misplaced: list[StaleContext]  # processes of running jobs that were not given the device
    offline: bool  # HTCondor gives it to no new job, so what an admin runs there is not stale


class StaleContexts:
    def __init__(self, loop: Loop, log: Log, tracer: Tracer, ledger: Ledger) -> None:
        self.job_ids: dict[str, str] = {}  # by run
        self._loop, self._log, self._tracer, self._ledger = loop, log, tracer, ledger
        self._owners: dict[int, str] = {}
        self._thread: WorkerThread | None = None

    def note_run(self, run: str, job_id: str) -> None:
        self.job_ids[run] = job_id
        if len(self.job_ids) > _REMEMBERED_JOBS:
            leavers = {origin.run for origin in self._tracer.origins.values()}
            self.job_ids.pop(next((old for old in self.job_ids if old not in leavers), ""), None)

    def adopt_leftovers(self, run: str, states: Iterable[DeviceState]) -> None:
        """Remember the untraced processes that were charged to an ending run as the ones that it leaves."""
        for state in states:
            identities = [holder.identity for holder in self._ledger.holders(state.device.id)]
            for process in state.processes:
                origin = self._tracer.origins.get(process.pid)
                if origin and [c.run for c in identities if evidence(origin, c) != FOREIGN] == [run]:
                    self._tracer.origins[process.pid] = origin._replace(run=run)

    def of(self, state: DeviceState, live_runs: Collection[str], offline: bool, now: float) -> Outsiders:
        """The device's processes that belong to none of its jobs.

        `live_runs` are the runs that have or may have a GPU.
        """
        holders = [
            run.identity for run in self._ledger.holders(state.device.id) if run.identity.run in live_runs
        ]
        wrong_gpu_pids = self._ledger.wrong_gpu_pids(state.device.id)
        stale, misplaced = [], []
        for process in state.processes:
            origin = self._tracer.origins.get(process.pid, Origin())
            if process.memory == 0:
                continue  # it has left
            if self._tracer.in_pilot and origin.run in (None, OUTER_RUN):
                continue  # the machine is not ours, so we judge only what our own jobs started
            if origin.run in live_runs:
                misplaced += [process] * (process.pid in wrong_gpu_pids)
            elif origin.run and (starter := starter_of(origin.run)) and starter.name == STARTER_NAME:
                misplaced.append(process)
            elif not offline and all(evidence(origin, identity) == FOREIGN for identity in holders):
                stale.append(process)
        return Outsiders(self._contexts(stale, now), self._contexts(misplaced, now), offline)

    def _contexts(self, processes: Iterable[GpuProcess], now: float) -> list[StaleContext]:
        largest = sorted(processes, key=lambda process: -(process.memory or 0))[:_MOST_PER_DEVICE]
        origins = [self._tracer.origins.get(process.pid, Origin()) for process in largest]
        return [
            {
                "pid": process.pid,
                "owner": self._owner(origin.uid),
                "name": origin.name,
                "age": None if origin.started is None else round(now - origin.started, 1),
                "memory": process.memory,
                "job_id": self.job_ids.get(origin.run or ""),
            }
            for process, origin in zip(largest, origins)
        ]

    def look_up_owners(self, origins: Iterable[Origin]) -> None:
        for uid in {origin.uid for origin in origins if origin.uid is not None} - self._owners.keys():
            self._owners[uid] = str(uid)
            self._thread = self._thread or WorkerThread(self._loop, self._log)
            self._thread.submit("user names", partial(self._look_up, uid), key=str(uid))

    def _look_up(self, uid: int) -> None:
        self._owners[uid] = user_name(uid)

    def _owner(self, uid: int | None) -> str | None:
        return None if uid is None else self._owners.get(uid, str(uid))
