"""The monitor's state as others see it: the snapshot's entries, and the slots' device attributes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.attributes.job import rounded, whole_mib
from condor_gpu_monitor.common.model import OK, SlotJob
from condor_gpu_monitor.node.fitness import Unfit
from condor_gpu_monitor.node.monitor.tracking.entries import job_entry
from condor_gpu_monitor.node.monitor.tracking.stale import Outsiders
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.snapshot import DeviceEntry, StaleContext

_MOST_STALE_IN_AN_AD = 4


def device_entries(
    inventory: Inventory,
    condor_ids: Iterable[str],
    starters: Iterable[Starter],
    outsiders: Mapping[str, Outsiders],
    wall_offset: float,
) -> list[DeviceEntry]:
    names: dict[str, list[str]] = {name: [] for name in inventory.states}
    jobs: dict[str, list[SlotJob]] = {name: [] for name in inventory.states}
    for condor_id in condor_ids:
        if state := inventory.resolve(condor_id):
            names[state.device.id].append(condor_id)
    for slot in (starter.slot for starter in starters if starter.slot):
        for state in set(map(inventory.resolve, slot.gpu_ids)):
            if state and slot.job:
                jobs[state.device.id].append(slot.job)
    return [
        _device_entry(s, inventory.unfit_of(s), names[name], jobs[name], outsiders[name], wall_offset)
        for name, s in inventory.states.items()
    ]


def _device_entry(
    state: DeviceState,
    unfit: Unfit | None,
    condor_ids: list[str],
    jobs: Iterable[SlotJob],
    outsiders: Outsiders,
    wall_offset: float,
) -> DeviceEntry:
    device = state.device
    return {
        "id": device.id,
        "model": device.model,
        "vendor": device.vendor,
        "index": device.number,
        "minor": device.minor,
        "pci_address": device.pci_address,
        "driver_version": device.driver_version,
        "share": device.share,
        "parent_id": device.parent_id,
        "profile": device.profile,
        "instance_id": device.instance_id,
        "partitioned": device.partitioned,
        "condor_ids": condor_ids,
        "health": state.health,
        "error": state.error,
        "source": state.source,
        "updated": None if state.updated is None else round(state.updated + wall_offset, 2),
        "metrics": {name: round(v, 4) if v % 1 else v for name, v in state.metrics.items()},
        "memory_peak": state.memory_peak,
        "reasons": state.reasons,
        "xids": state.xids,
        "jobs": [job_entry(job) for job in jobs],
        "stale_contexts": outsiders.stale,
        "wrong_gpu_processes": outsiders.misplaced,
        "offline": outsiders.offline,
        "lists_all_processes": state.lists_all_processes,
        "unfit": {"code": unfit.code, "cause": unfit.cause, "remedy": unfit.remedy} if unfit else None,
        "max_memory_temperature": device.max_memory_temperature,
        "quirks": dict(state.quirks),
    }


def slot_attributes(
    condor_ids: Sequence[str],
    inventory: Inventory,
    stale: Mapping[str, list[StaleContext]],
    now: float,
    wall_offset: float,
) -> dict[str, Any]:
    states = {name: inventory.resolve(name) for name in condor_ids}
    status = [
        _status(name, state, inventory, stale.get(state.device.id, []), wall_offset)
        if state
        else {"Id": name, "Health": inventory.why_unresolved()}
        for name, state in states.items()
    ]
    known = [state for state in states.values() if state]
    peaks = [state.lifetime_peak for state in known if state.lifetime_peak is not None]
    attributes = {
        "GPUsHealth": next((entry["Health"] for entry in status if entry["Health"] != OK), OK),
        "GPUsStatus": status,
        "GPUsMonitorUpdated": int(now + wall_offset),
        "GPUsMonitorVersion": __version__,
    }
    # The startd turns these two into DeviceGPUsAverageUsage and DeviceGPUsMemoryPeakUsage.
    if len(known) == len(states) and all(state.has_utilization for state in known):
        attributes["UptimeGPUsSeconds"] = round(sum(state.busy_seconds for state in known), 3)
    if peaks:
        attributes["UptimeGPUsMemoryPeakUsage"] = whole_mib(max(peaks))
    return attributes


def _status(
    condor_id: str, state: DeviceState, inventory: Inventory, stale: list[StaleContext], wall_offset: float
) -> dict[str, Any]:
    # The collector keeps these for minutes, so they must not reach back to before the job.
    device, metrics = (
        state.device,
        {name: state.latest.get(name, mean) for name, mean in state.metrics.items()},
    )
    board = inventory.board_of(state)
    unfit = inventory.unfit_of(state)
    largest = sorted(stale, key=lambda context: -(context["memory"] or 0))[:_MOST_STALE_IN_AN_AD]
    return {
        "Id": condor_id,
        "Uuid": device.id,
        "Index": device.number,
        "Model": device.model,
        "Profile": device.profile,
        "Share": round(device.share, 6),
        "Health": state.health,
        "Cause": state.error,
        "Unfit": unfit and unfit.code,
        "UnfitCause": unfit and unfit.cause,
        "Utilization": rounded(metrics.get("utilization"), 3),
        "SMActivity": rounded(metrics.get("sm_activity"), 3),
        "SMIdleSince": None if state.sm_idle_since is None else int(state.sm_idle_since + wall_offset),
        "Memory": whole_mib(metrics.get("memory_used")),
        "MemoryTotal": whole_mib(device.memory_total),
        "Power": rounded(metrics.get("power"), 1),
        "Xids": state.xids or None,
        "EccErrors": int(board.metrics.get("ecc_uncorrected", 0)) or None,
        "StaleContexts": list(map(_stale_ad, largest)) if largest or state.lists_all_processes else None,
    }


def _stale_ad(context: StaleContext) -> dict[str, Any]:
    return {
        "Pid": context["pid"],
        "Owner": context["owner"],
        "Name": context["name"],
        "Age": None if context["age"] is None else int(context["age"]),
        "Memory": whole_mib(context["memory"]),
        "JobId": context["job_id"],
    }
