"""Decides, for one run and one reading, which processes and how much of the busy time are the run's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.model import GpuProcess, Origin, Reading, RunIdentity
from condor_gpu_monitor.common.reasons import Reason

OURS, FOREIGN, UNSURE = "ours", "foreign", "unsure"
_UNTRACED = Origin()


def evidence(origin: Origin, claim: RunIdentity) -> str:
    """Whether a process is the run's: OURS, FOREIGN or UNSURE. It is foreign only on evidence."""
    if origin.run is not None:
        return OURS if origin.run == claim.run else FOREIGN
    if origin.container and claim.container:
        return OURS if origin.container == claim.container else FOREIGN
    if origin.started is not None and origin.started < claim.start:
        return FOREIGN
    if origin.uid is not None and claim.uid is not None and origin.uid != claim.uid:
        return FOREIGN
    return UNSURE


def verdict(origin: Origin, claim: RunIdentity, rivals: Iterable[RunIdentity]) -> str:
    """As `evidence`, but a process that none of the device's other runs can own is this run's."""
    ours = evidence(origin, claim)
    if ours != UNSURE:
        return ours
    theirs = {evidence(origin, rival) for rival in rivals}
    return FOREIGN if OURS in theirs else UNSURE if UNSURE in theirs else OURS


class Parties(NamedTuple):
    """A device's processes, sorted by whether they are one run's."""

    ours: list[GpuProcess]
    foreign: list[GpuProcess]
    unsure: list[GpuProcess]
    mps_servers: list[GpuProcess]


def sort_processes(
    processes: Sequence[GpuProcess],
    origins: Mapping[int, Origin],
    claim: RunIdentity,
    rivals: Sequence[RunIdentity],
) -> Parties:
    parties = Parties([], [], [], [])
    groups = {OURS: parties.ours, FOREIGN: parties.foreign, UNSURE: parties.unsure}
    for process in processes:
        origin = origins.get(process.pid, _UNTRACED)
        groups[verdict(origin, claim, rivals)].append(process)
        if origin.mps_server:
            parties.mps_servers.append(process)
    return parties


class Part(NamedTuple):
    """A run's fraction of a device's busy time, or the reason that it has none."""

    fraction: float | None
    reason: str | None = None
    by_process: bool = False
    vacant: bool = False  # no process is listed
    unsampled: bool = False  # no sample caught any of the processes, so this is a guess


WHOLE, NOTHING = Part(1.0), Part(0.0)


def busy_part(parties: Parties, has_rivals: bool) -> Part:
    ours, foreign, unsure, servers = parties
    if not foreign and not unsure:
        # With no process listed, the work of one too short to be seen may be a rival's.
        return WHOLE if ours or not has_rivals else Part(None, Reason.SHARED, vacant=True)

    everyone = (*ours, *foreign, *unsure)
    if servers or any(process.mps_client for process in everyone):
        # The driver charges all clients' work to the server, so it is ours only if all clients are.
        ours, foreign, unsure = ([p for p in group if p not in servers] for group in (ours, foreign, unsure))
        if not foreign and not unsure:
            return WHOLE if ours else Part(None, Reason.MPS) if has_rivals else WHOLE
        if any(process.mps_client for process in (*ours, *unsure)) or (
            ours and not any(process.mps_client for process in foreign)
        ):
            return Part(None, Reason.MPS)
        foreign = [*foreign, *servers]

    if any(process.busy is None for process in everyone):
        return Part(None, Reason.SHARED) if ours or unsure else NOTHING
    if any(process.busy for process in unsure):
        return Part(None, Reason.SHARED)
    own = sum(process.busy or 0.0 for process in ours)
    others = sum(process.busy or 0.0 for process in foreign)
    if others:
        return Part(own / (own + others), by_process=True)
    return WHOLE if own else Part(None if has_rivals else 1.0, unsampled=True)


class Observation(NamedTuple):
    reading: Reading
    origins: Mapping[int, Origin]


class Stake(NamedTuple):
    """What of one reading belongs to one run."""

    part: Part
    parties: Parties
    has_rivals: bool  # other runs hold the device, or unknown processes may be on it
    has_company: bool  # the last list of processes had others' in it
    foreign_changed: bool  # the foreign processes, or their memory, since the last reading
    has_newcomers: bool  # foreign processes that are younger than the run


def stake_of(
    seen: Observation,
    previous: Observation | None,
    claim: RunIdentity,
    rivals: Sequence[RunIdentity],
    had_company: bool,
) -> Stake:
    reading, origins = seen
    processes = reading.processes or ()
    parties = busy_parties = sort_processes(processes, origins, claim, rivals)
    foreign_changed = False
    if previous and (before := previous.reading.processes) and before != reading.processes:
        earlier = sort_processes(before, previous.origins, claim, rivals)
        foreign_changed = [p[:2] for p in earlier.foreign] != [p[:2] for p in parties.foreign]
        listed = {process.pid for process in processes}
        gone = [p for p in before if p.pid not in listed and p.busy is None and p.memory != 0]
        if gone and previous.reading.time >= claim.start and all(p.busy is None for p in processes):
            # A process that has just left had its part in these spans.
            busy_parties = sort_processes((*processes, *gone), {**previous.origins, **origins}, claim, rivals)
    batch = reading.spans.get("utilization")
    if batch and batch[0].start < claim.start and not rivals:
        # The processes of the job before have ended, and their work lies before this run.
        busy_parties = busy_parties._replace(foreign=[p for p in busy_parties.foreign if p.memory != 0])
    if reading.processes is None and had_company:
        return Stake(Part(None, Reason.SHARED), parties, True, True, foreign_changed, False)
    has_company = bool(parties.foreign or parties.unsure)
    has_newcomers = any((origins.get(p.pid, _UNTRACED).started or 0) >= claim.start for p in parties.foreign)
    part = busy_part(busy_parties, bool(rivals))
    return Stake(part, parties, bool(rivals), has_company, foreign_changed, has_newcomers)


def total_memory(processes: Iterable[GpuProcess]) -> float | None:
    return sum_if_known(process.memory for process in processes)


def sum_if_known(values: Iterable[float | None]) -> float | None:
    total = 0.0
    for value in values:
        if value is None:
            return None
        total += value
    return total
