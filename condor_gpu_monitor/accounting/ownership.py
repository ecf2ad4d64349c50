"""Whose use is it: one run's part of one reading."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from condor_gpu_monitor.model import Claim, GpuProcess, Origin

OURS, FOREIGN, UNSURE = "ours", "foreign", "unsure"
_UNTRACED = Origin()


def evidence(origin: Origin, claim: Claim) -> str:
    """What is known of a process and one run. A process is foreign only on evidence."""
    if origin.run is not None:
        return OURS if origin.run == claim.run else FOREIGN
    if origin.container and claim.container:
        return OURS if origin.container == claim.container else FOREIGN
    if origin.started is not None and origin.started < claim.start:
        return FOREIGN
    if origin.uid is not None and claim.uid is not None and origin.uid != claim.uid:
        return FOREIGN
    return UNSURE


def verdict(origin: Origin, claim: Claim, rivals: Iterable[Claim]) -> str:
    """The same, given the other runs on the device: a process that only one can own is that one's."""
    ours = evidence(origin, claim)
    if ours != UNSURE:
        return ours
    theirs = {evidence(origin, rival) for rival in rivals}
    return FOREIGN if OURS in theirs else UNSURE if UNSURE in theirs else OURS


class Parties(NamedTuple):
    """A device's processes as one run sees them."""

    ours: list[GpuProcess]
    foreign: list[GpuProcess]
    unsure: list[GpuProcess]
    mps_servers: list[GpuProcess]


def sort_processes(
    processes: Sequence[GpuProcess], origins: Mapping[int, Origin], claim: Claim, rivals: Sequence[Claim]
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


WHOLE, NOTHING = Part(1.0), Part(0.0)


def busy_part(parties: Parties, has_rivals: bool) -> Part:
    ours, foreign, unsure, servers = parties
    if not foreign and not unsure:
        # With no process listed, the work of one too short to be seen may be a rival's.
        return WHOLE if ours or not has_rivals else Part(None, "shared", vacant=True)

    everyone = (*ours, *foreign, *unsure)
    if servers or any(process.mps_client for process in everyone):
        # The driver charges all clients' work to the server, so it is ours only if all clients are.
        ours, foreign, unsure = ([p for p in group if p not in servers] for group in (ours, foreign, unsure))
        if not foreign and not unsure:
            return WHOLE if ours else Part(None, "mps") if has_rivals else WHOLE
        if any(process.mps_client for process in (*ours, *unsure)) or (
            ours and not any(process.mps_client for process in foreign)
        ):
            return Part(None, "mps")
        foreign = [*foreign, *servers]

    if any(process.busy is None for process in everyone):
        return Part(None, "shared") if ours or unsure else NOTHING
    if any(process.busy for process in unsure):
        return Part(None, "shared")
    own = sum(process.busy or 0.0 for process in ours)
    others = sum(process.busy or 0.0 for process in foreign)
    if others:
        return Part(own / (own + others), by_process=True)
    return WHOLE if own or not has_rivals else Part(None)


def own_memory(parties: Parties) -> float | None:
    """The memory of the run's own processes, if all of it is known."""
    return None if parties.unsure else total_memory(parties.ours)


def total_memory(processes: Iterable[GpuProcess]) -> float | None:
    return sum_if_known(process.memory for process in processes)


def sum_if_known(values: Iterable[float | None]) -> float | None:
    total = 0.0
    for value in values:
        if value is None:
            return None
        total += value
    return total
