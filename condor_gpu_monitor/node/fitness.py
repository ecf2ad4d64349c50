"""Whether a GPU that still answers should get no new job, and the signs that it has been reset.

The rules are those of NVIDIA's Xid catalogue and memory error guide, and of gpud for slowdowns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

NEEDS_RESET = "the GPU needs a reset"
UNRESPONSIVE = "the driver's calls for the GPU fail"
FABRIC_DOWN = "it has not joined its NVLink fabric, so CUDA fails on it"
# While a large job ends, it can hold the driver's lock for 14 s.
UNRESPONSIVE_SECONDS = 20.0
# Our own hold on the driver would block a reset.
_RESET = "run `condor_gpu_monitor pause`, reset the GPU with `nvidia-smi -r -i INDEX`, and `resume`"
_REBOOT = "reboot the machine"
_REPLACE = "have the GPU replaced"
_COOL = "check the machine's cooling and power supply"

BARRING_XIDS = {
    **dict.fromkeys((46, 48, 62, 64, 74, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158), _RESET),
    **dict.fromkeys((79, 151), _REBOOT),
}
# By NVML's number. The others, 3 and 5, are about the links between GPUs.
_BARRING_ACTIONS: dict[float | None, tuple[str, str]] = {
    1: ("a reset", _RESET),
    2: ("a reboot", _REBOOT),
    4: ("a reset once its jobs have ended", _RESET),
    6: ("a reset of its bus", _REBOOT),
    7: ("a reboot of the whole system", _REBOOT),
}
_SLOWED_MINUTES, _OF_MINUTES = 6, 10

# The figures that `verdict` and `was_reset` look at.
SIGNS = "energy", "ecc_uncorrected", "recovery_action", "remap_pending", "remap_failed", "fabric_down"


class Unfit(NamedTuple):
    code: str
    cause: str
    remedy: str


def verdict(
    xids: Sequence[int], figures: Mapping[str, float], slowed_for_long: bool, error: str | None = None
) -> Unfit | None:
    """Return why a GPU should get no new job, or None. Of several causes, the most lasting is named.

    `xids` are those since the last reset, and `error` is the last reading's.
    """
    if figures.get("remap_failed"):
        return Unfit("remap-failed", "a faulty row of its memory could not be remapped", _REPLACE)
    if action := _BARRING_ACTIONS.get(figures.get("recovery_action")):
        return Unfit("recovery-action", f"its driver asks for {action[0]}", action[1])
    if barring := [xid for xid in xids if xid in BARRING_XIDS]:
        xid = max(barring, key=lambda xid: BARRING_XIDS[xid] == _REBOOT)
        return Unfit("xid", f"it had Xid {xid}, and no reset since", BARRING_XIDS[xid])
    if error and error.startswith(NEEDS_RESET):
        return Unfit("needs-reset", "its driver refuses it until it is reset", _RESET)
    if error and error.startswith(UNRESPONSIVE):
        return Unfit("failing", f"{error}, while other GPUs answer", f"{_RESET}; if that fails, {_REBOOT}")
    if figures.get("fabric_down"):
        return Unfit("fabric", FABRIC_DOWN, "see `systemctl status nvidia-fabricmanager`")
    if slowed_for_long:
        cause = f"its hardware slowed it down in {_SLOWED_MINUTES} of the last {_OF_MINUTES} minutes"
        return Unfit("slowdown", cause, _COOL)
    return None


def symptoms(
    figures: Mapping[str, float],
    max_memory_temperature: float | None,
    quirks: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, str]]:
    """Yield the faults that an admin should know of though they bar no job, each with its remedy."""
    clock = f" to {figures['sm_clock']:.0f} MHz" if "sm_clock" in figures else ""
    if figures.get("throttle_thermal"):
        yield f"heat holds its clock down{clock}", "check the machine's cooling"
    elif figures.get("throttle_hardware"):
        yield f"its hardware brakes its clock{clock}", _COOL
    if max_memory_temperature and (celsius := figures.get("memory_temperature", 0)) > max_memory_temperature:
        limit = f"over its limit of {max_memory_temperature:.0f} C"
        yield f"its memory is at {celsius:.0f} C, {limit}", "check the machine's cooling"
    if figures.get("remap_pending"):
        yield "a faulty row of its memory waits to be remapped", f"when it is free, {_RESET}"
    yield from describe_quirks(quirks or {}).values()


def describe_quirks(quirks: Mapping[str, float]) -> dict[str, tuple[str, str]]:
    """By name, each of a `Reading`'s quirks in words, with what the monitor does about it."""
    found = {}
    if "stuck_utilization" in quirks:
        found["stuck_utilization"] = (
            "it reads 100% busy with no process and no memory in use",
            "that counts as idle, and ends when a program next opens the GPU",
        )
    if lag := quirks.get("sample_lag"):
        found["sample_lag"] = (
            f"the clock of its utilization samples is {abs(lag):.1f} s {'behind' if lag > 0 else 'ahead'}",
            "the monitor corrects for that",
        )
    if (ratio := quirks.get("energy_counter_ratio")) is not None:
        found["energy_counter_ratio"] = (
            f"its energy counter gives {ratio:.0%} of its power gauge"
            if ratio
            else "its energy counter has stopped",
            "jobs' energy is estimated from the power gauge",
        )
    return found


def recent_slowdowns(times: Sequence[float], now: float) -> list[float]:
    """Of the rising `times` at which a hardware slowdown was seen, the last of each minute that counts."""
    return list({time // 60: time for time in times if now // 60 - time // 60 < _OF_MINUTES}.values())


def is_slowed_for_long(times: Sequence[float], now: float) -> bool:
    """Whether the hardware braked in most of the last ten minutes, and in the latest of them."""
    recent = recent_slowdowns(times, now)
    return len(recent) >= _SLOWED_MINUTES and now - recent[-1] < 60


def was_reset(before: Mapping[str, float], after: Mapping[str, float]) -> bool:
    """Whether the GPU or its driver started afresh between two sets of figures. A missing one is no sign."""
    if before.get("recovery_action") in _BARRING_ACTIONS and after.get("recovery_action") == 0:
        return True
    restarting = "energy", "ecc_uncorrected", "remap_pending"
    return any(after[name] < before[name] for name in restarting if name in before and name in after)
