"""What each GPU of each machine is doing. One that several slots share counts once."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from condor_gpu_monitor.common.attributes.reading import (
    UNKNOWN_GPU,
    gpu_ids,
    nested_ads,
    number,
    text,
    within,
)
from condor_gpu_monitor.common.names import board_of, machine_key, same_machine
from condor_gpu_monitor.common.reasons import MONITOR_REASONS, Code
from condor_gpu_monitor.common.tables.columns import mebibytes
from condor_gpu_monitor.leases.lease import MAX_GPUS, Lease
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import SICK_HEALTH, LiveGpu, LiveSlot, blocking_contexts
from condor_gpu_monitor.pool.reports.leases.assignment import assign_leases
from condor_gpu_monitor.pool.reports.pool.failures import FailureSpot
from condor_gpu_monitor.pool.reports.pool.monitors import MonitorState, monitor_of


class GpuUse(Code):
    """What a GPU is doing. Of two uses that fit it, the earlier holds."""

    SICK = "Sick"
    BUSY = "Busy"
    UNMEASURED = "Unmeasured"
    IDLE = "Idle"
    BLOCKED = "Blocked"  # by a stale context
    LEASED = "Leased"
    FREE = "Free"
    CLOSED = "Closed"


_RANK = {use: rank for rank, use in enumerate(GpuUse)}
_NAMELESS = LiveGpu(UNKNOWN_GPU, {})


class SickGpu(Struct, rename="pascal"):
    id: str
    cause: str
    detail: str
    quarantined_since: float | None = None


class Node(NamedTuple):
    """One machine's GPUs and monitor, as the collector has them."""

    machine: str
    models: list[str]
    counts: Counter[GpuUse]
    monitor: MonitorState
    versions: list[str]
    sick: list[SickGpu]
    problems: list[str]  # other than sick GPUs


def nodes_of(
    ads: Iterable[Ad], leases: Iterable[Lease], now: float, spots: Sequence[FailureSpot] = ()
) -> list[Node]:
    startds: defaultdict[str, defaultdict[object, list[LiveSlot]]] = defaultdict(lambda: defaultdict(list))
    for slot in map(LiveSlot, ads):
        startds[slot.machine][text(slot.ad.get("myaddress"))].append(slot)
    active: defaultdict[str, list[Lease]] = defaultdict(list)
    for lease in leases:
        if lease.status(now) == "active":
            active[machine_key(lease.machine)].append(lease)
    nodes = [_node(it, list(startds[it].values()), active[machine_key(it)], now) for it in sorted(startds)]
    for node in nodes:
        node.problems.extend(it.sentence for it in spots if same_machine(it.machine, node.machine))
    return nodes


def _node(machine: str, startds: Sequence[Sequence[LiveSlot]], leases: Sequence[Lease], now: float) -> Node:
    uses: dict[tuple[int, str], GpuUse] = {}
    sick: dict[str, SickGpu] = {}
    models: set[str | None] = set()
    versions: set[str | None] = set()
    states, problems = set(), []
    for place, slots in enumerate(startds):
        whole = [slot for slot in slots if slot.ad.get("dynamicslot") is not True]
        state, problem = monitor_of(whole, now)
        states.add(state)
        problems += [problem, *(text(slot.ad.get("gpusleasesproblem")) for slot in whole)]
        models.update(board_of(live.gpu.model) for slot in whole for live in slot.gpus)
        versions.update(text(slot.ad.get("gpusmonitorversion")) for slot in whole)
        found, ailing = _uses(slots, whole), _sick(slots)
        for name, sentence in _stale_contexts(slots).items():
            found[name] = min(found[name], GpuUse.BLOCKED, key=_RANK.__getitem__)
            problems.append(sentence)
        _set_leased(found, slots, leases, now)
        sick.update(ailing)
        for name, use in found.items():
            # A UUID is the machine's own, but each pilot has a CUDA0.
            key = 0 if name.startswith(("GPU-", "MIG-")) else place, name
            use = (
                GpuUse.SICK if name in ailing else GpuUse.UNMEASURED if state is MonitorState.SILENT else use
            )
            uses[key] = min(use, uses.get(key, use), key=_RANK.__getitem__)
    return Node(
        machine,
        sorted(filter(None, models)),
        Counter(uses.values()),
        next(state for state in MonitorState if state in states),
        sorted(filter(None, versions)),
        sorted(sick.values(), key=lambda gpu: gpu.id),
        list(dict.fromkeys(filter(None, problems))),
    )


def _uses(slots: Sequence[LiveSlot], whole: Sequence[LiveSlot]) -> dict[str, GpuUse]:
    """The use of each of one startd's GPUs, by id. `whole` are its static and partitionable slots."""
    uses = {name: GpuUse.CLOSED for slot in whole for name in gpu_ids(slot.ad.get("offlinegpus"))}
    for place, slot in enumerate(slots):
        for live in slot.gpus:
            use, name = _use(slot, live), str(live.gpu.id)
            if name not in uses or _RANK[use] < _RANK[uses[name]]:
                uses[name] = use
        # Where the GPUs are a bare count, each slot has its own, and none can be measured.
        if not slot.gpus and slot.ad.get("backfillslot") is not True:
            for each in range(int(within(slot.ad.get("gpus"), MAX_GPUS) or 0)):
                uses[f"{place}.{each}"] = GpuUse.UNMEASURED if slot.claimed else _use(slot, _NAMELESS)
    return uses


def _use(slot: LiveSlot, live: LiveGpu) -> GpuUse:
    if not slot.claimed:
        return GpuUse.CLOSED if slot.closed_by(live.gpu) else GpuUse.FREE
    if not slot.global_job_id:
        return GpuUse.IDLE
    activity = slot.activity(live)
    return GpuUse.UNMEASURED if activity.unmeasured else GpuUse.IDLE if activity.idle else GpuUse.BUSY


def _latest_statuses(slots: Iterable[LiveSlot]) -> dict[str, Ad]:
    by_age = sorted(slots, key=lambda slot: number(slot.ad.get("gpusmonitorupdated")) or 0)
    return {str(live.gpu.id): live.status for slot in by_age for live in slot.gpus if live.status}


def _stale_contexts(slots: Sequence[LiveSlot]) -> dict[str, str]:
    """A sentence for each GPU that stale contexts block, by id."""
    sentences = {}
    for name, status in _latest_statuses(slot for slot in slots if not slot.monitor_problem).items():
        if contexts := blocking_contexts(status):
            memory, first = sum(number(it.get("Memory")) or 0 for it in contexts), contexts[0]
            size = f" with {mebibytes(memory)}" if memory else ""
            sentences[name] = (
                f"{name} has {len(contexts)} stale context(s){size}, "
                f"such as process {first.get('Pid')} of {text(first.get('Owner')) or 'an unknown user'}"
            )
    return sentences


def _sick(slots: Sequence[LiveSlot]) -> dict[str, SickGpu]:
    sick = {}
    for name, status in _latest_statuses(slots).items():
        if (health := status.get("Health")) in SICK_HEALTH:
            sick[name] = SickGpu(name, health, text(status.get("Cause")) or MONITOR_REASONS[health])
        elif unfit := text(status.get("Unfit")):
            sick[name] = SickGpu(name, unfit, text(status.get("UnfitCause")) or "it is unfit for new jobs")
    for entry in (entry for slot in slots for entry in nested_ads(slot.ad.get("gpusquarantine"))):
        cause = text(entry.get("Cause")) or "unknown"
        detail = text(entry.get("Detail")) or "no cause is given"
        for name in gpu_ids(entry.get("Ids")):
            sick[name] = SickGpu(name, cause, detail, number(entry.get("Since")) or 0)
    return sick


def _set_leased(
    uses: dict[str, GpuUse], slots: Sequence[LiveSlot], leases: Sequence[Lease], now: float
) -> None:
    """Marks the free GPUs that leases keep: as many as the node says, or else those in the database."""
    whole = (slot for slot in slots if slot.ad.get("dynamicslot") is not True)
    kept = [(slot, count) for slot in whole if (count := within(slot.ad.get("gpuskept"), 1e6)) is not None]
    for slot, shares in kept:
        names = [str(live.gpu.id) for live in slot.gpus]
        count = math.ceil(shares * len(set(names)) / len(names)) if names else 0
        free = [name for name in dict.fromkeys(names) if uses[name] is GpuUse.FREE]
        uses.update(dict.fromkeys(free[:count], GpuUse.LEASED))
    for _, name in assign_leases(leases, slots, now) if leases and not kept else ():
        if uses.get(str(name)) is GpuUse.FREE:
            uses[str(name)] = GpuUse.LEASED
