"""Judges from the readings whether a GPU is healthy, sick with a cause, or unknown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from condor_gpu_monitor.common.model import HUNG, LOST, OK
from condor_gpu_monitor.node.monitor.quarantine.states import STALE_CONTEXT, Cause, Verdict
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.snapshot import StaleContext

STALE_KNOB = "GPU_MONITOR_QUARANTINE_STALE_PERCENT"
_FRESH_SECONDS = 30.0


def stale_limit(knobs: Mapping[str, str]) -> tuple[float | None, str | None]:
    """The part of a GPU's memory at which stale contexts take it out, and a complaint about a bad knob."""
    text = knobs.get(STALE_KNOB, "").strip('" ')
    try:
        if not text or 0 < float(text.rstrip("%")) <= 100:
            return float(text.rstrip("%")) / 100 if text else None, None
    except ValueError:
        pass
    return None, f"{STALE_KNOB} = {text!r} must be above 0 and at most 100; stale contexts take no GPU out"


def judge_board(board: DeviceState, now: float) -> Cause | Verdict:
    """Judge a board. That holds for each of its slices, since a reset or a repair is of the whole board."""
    if board.health == LOST:
        return Cause(LOST, f"{board.error}")
    if unfit := board.hardware.unfit:
        return Cause(unfit.code, unfit.cause)
    if board.health == HUNG:
        return Cause(HUNG, f"{board.error}")
    if board.health != OK or board.updated is None or now - board.updated > _FRESH_SECONDS:
        return Verdict.UNKNOWN
    return Verdict.HEALTHY


def judge_device(state: DeviceState, stale: Sequence[StaleContext], limit: float | None) -> Cause | Verdict:
    """Judge a GPU or slice of a healthy board. Stale contexts may hold the part `limit` of its memory."""
    if unfit := state.hardware.unfit:
        return Cause(unfit.code, unfit.cause)
    held, total = sum(context["memory"] or 0 for context in stale), state.device.memory_total
    if limit and total and held >= limit * total:
        largest = max(stale, key=lambda context: context["memory"] or 0)
        process = f"pid {largest['pid']} ({largest['name'] or '?'}) of {largest['owner'] or '?'}"
        return Cause(
            STALE_CONTEXT, f"processes of no job hold {held / total:.0%} of its memory, such as {process}"
        )
    return Verdict.HEALTHY if state.health == OK else Verdict.UNKNOWN


def judge_unmatched(condor_id: str, inventory: Inventory) -> Cause | Verdict:
    """Judge an id that names no device. A GPU that failed before the monitor began can't say its UUID."""
    properties = inventory.properties.get(condor_id, {})
    has_uuid = condor_id.startswith(("GPU-", "MIG-")) or "DeviceUuid" in properties
    health = inventory.why_unresolved()
    if has_uuid and health in (LOST, HUNG):
        return Cause(health, f"no GPU answers to this id, and one is {health}")
    if has_uuid and (unfit := inventory.unfit_unnamed()):
        return Cause(unfit.code, unfit.cause)
    return Verdict.UNKNOWN
