"""Decides, for one run and one reading, which processes and how much of the busy time are the run's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.model import GpuProcess, Origin, Reading, RunIdentity
from condor_gpu_monitor.common.reasons import Reason

OURS, FOREIGN, UNSURE = "ours", "foreign", "unsure"
_UNTRACED = Origin()


def evidence(origin: Origin, identity: RunIdentity) -> str:
    """Whether a process is the run's: OURS, FOREIGN or UNSURE. It is foreign only on evidence."""
    if origin.run is not None:
        return OURS if origin.run == identity.run else FOREIGN
    if origin.container and identity.container:
        return OURS if origin.container == identity.container else FOREIGN
    if origin.started is not None and origin.started < identity.start:
        return FOREIGN
    if origin.uid is not None and identity.uid is not None and origin.uid != identity.uid:
        return FOREIGN
    return UNSURE


def verdict(origin: Origin, identity: RunIdentity, other_runs: Iterable[RunIdentity]) -> str:
    """As `evidence`, but a process that none of the device's other runs can own is this run's."""
    ours = evidence(origin, identity)
    if ours != UNSURE:
        return ours
    theirs = {evidence(origin, other_run) for other_run in other_runs}
    return FOREIGN if OURS in theirs else UNSURE if UNSURE in theirs else OURS


class ProcessesByOwner(NamedTuple):
    """A device's processes, sorted by whether they are one run's."""

    ours: list[GpuProcess]
    foreign: list[GpuProcess]
    unsure: list[GpuProcess]
    mps_servers: list[GpuProcess]


def sort_processes(
    processes: Sequence[GpuProcess],
    origins: Mapping[int, Origin],
    identity: RunIdentity,
    other_runs: Sequence[RunIdentity],
) -> ProcessesByOwner:
    owners = ProcessesByOwner([], [], [], [])
    groups = {OURS: owners.ours, FOREIGN: owners.foreign, UNSURE: owners.unsure}
    for process in processes:
        origin = origins.get(process.pid, _UNTRACED)
        groups[verdict(origin, identity, other_runs)].append(process)
        if origin.mps_server:
            owners.mps_servers.append(process)
    return owners


class BusyShare(NamedTuple):
    """A run's fraction of a device's busy time, or the reason that it has none."""

    fraction: float | None
    reason: str | None = None
    by_process: bool = False
    vacant: bool = False  # no process is listed
    unsampled: bool = False  # no sample caught any of the processes, so this is a guess


WHOLE, NOTHING = BusyShare(1.0), BusyShare(0.0)


def busy_part(owners: ProcessesByOwner, has_other_runs: bool) -> BusyShare:
    ours, foreign, unsure, servers = owners
    if not foreign and not unsure:
        # With no process listed, the work of one too short to be seen may be another run's.
        return WHOLE if ours or not has_other_runs else BusyShare(None, Reason.SHARED, vacant=True)

    everyone = (*ours, *foreign, *unsure)
    if servers or any(process.mps_client for process in everyone):
        # The driver charges all clients' work to the server, so it is ours only if all clients are.
        ours, foreign, unsure = ([p for p in group if p not in servers] for group in (ours, foreign, unsure))
        if not foreign and not unsure:
            return WHOLE if ours else BusyShare(None, Reason.MPS) if has_other_runs else WHOLE
        if any(process.mps_client for process in (*ours, *unsure)) or (
            ours and not any(process.mps_client for process in foreign)
        ):
            return BusyShare(None, Reason.MPS)
        foreign = [*foreign, *servers]

    if any(process.busy is None for process in everyone):
        return BusyShare(None, Reason.SHARED) if ours or unsure else NOTHING
    if any(process.busy for process in unsure):
        return BusyShare(None, Reason.SHARED)
    own = sum(process.busy or 0.0 for process in ours)
    others = sum(process.busy or 0.0 for process in foreign)
    if others:
        return BusyShare(own / (own + others), by_process=True)
    return WHOLE if own else BusyShare(None if has_other_runs else 1.0, unsampled=True)


class Observation(NamedTuple):
    reading: Reading
    origins: Mapping[int, Origin]


class Ownership(NamedTuple):
    """What of one reading belongs to one run."""

    part: BusyShare
    owners: ProcessesByOwner
    has_other_runs: bool  # other runs hold the device, or unknown processes may be on it
    has_foreign_processes: bool  # the last list of processes had others' in it
    foreign_changed: bool  # the foreign processes, or their memory, since the last reading
    has_newer_foreign: bool  # foreign processes that are younger than the run


def ownership_of(
    seen: Observation,
    previous: Observation | None,
    identity: RunIdentity,
    other_runs: Sequence[RunIdentity],
    had_foreign_processes: bool,
) -> Ownership:
    reading, origins = seen
    processes = reading.processes or ()
    owners = busy_owners = sort_processes(processes, origins, identity, other_runs)
    foreign_changed = False
    if previous and (before := previous.reading.processes) and before != reading.processes:
        earlier = sort_processes(before, previous.origins, identity, other_runs)
        foreign_changed = [p[:2] for p in earlier.foreign] != [p[:2] for p in owners.foreign]
        listed = {process.pid for process in processes}
        gone = [p for p in before if p.pid not in listed and p.busy is None and p.memory != 0]
        if gone and previous.reading.time >= identity.start and all(p.busy is None for p in processes):
            # A process that has just left had its part in these spans.
            busy_owners = sort_processes(
                (*processes, *gone), {**previous.origins, **origins}, identity, other_runs
            )
    batch = reading.spans.get("utilization")
    if batch and batch[0].start < identity.start and not other_runs:
        # The processes of the job before have ended, and their work lies before this run.
        busy_owners = busy_owners._replace(foreign=[p for p in busy_owners.foreign if p.memory != 0])
    if reading.processes is None and had_foreign_processes:
        return Ownership(BusyShare(None, Reason.SHARED), owners, True, True, foreign_changed, False)
    has_foreign_processes = bool(owners.foreign or owners.unsure)
    has_newer_foreign = any(
        (origins.get(p.pid, _UNTRACED).started or 0) >= identity.start for p in owners.foreign
    )
    part = busy_part(busy_owners, bool(other_runs))
    return Ownership(
        part, owners, bool(other_runs), has_foreign_processes, foreign_changed, has_newer_foreign
    )


def total_memory(processes: Iterable[GpuProcess]) -> float | None:
    return sum_if_known(process.memory for process in processes)


def sum_if_known(values: Iterable[float | None]) -> float | None:
    total = 0.0
    for value in values:
        if value is None:
            return None
        total += value
    return total
