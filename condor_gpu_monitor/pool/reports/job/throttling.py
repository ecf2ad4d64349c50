"""In words, how a run's GPUs were throttled."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.tables.columns import Row, percent

HARMFUL = 0.05  # of the run, for heat and the brake together
_CAUSES = {"Heat": "by heat", "PowerBrake": "by its hardware's brake", "PowerCap": "by its power limit"}


def throttling_fact(devices: Sequence[Row]) -> str | None:
    """The worst GPU speaks for all."""
    throttled = [gpu for gpu in devices if any(map((gpu["Throttled"] or {}).get, _CAUSES))]
    if not throttled:
        return None
    worst = max(throttled, key=lambda gpu: (_harm(gpu), gpu["Throttled"]["PowerCap"] or 0))
    parts = worst["Throttled"]
    causes = [f"{words} for {percent(parts[cause])}" for cause, words in _CAUSES.items() if parts[cause]]
    looks = f", from {parts['Looks']:.0f} look(s)" if parts["Looks"] else ""
    others = f"; also {len(throttled) - 1} more GPU(s)" * (len(throttled) > 1)
    return f"{worst['Id']}, {' and '.join(causes)} of the run{looks}{others}"


def throttling_advice(devices: Sequence[Row], machine: str | None) -> str | None:
    """A GPU at its power limit is only working hard."""
    worst = max(devices, key=_harm, default=None)
    if not worst or _harm(worst) < HARMFUL:
        return None
    parts = worst["Throttled"]
    cause = "Heat" if (parts["Heat"] or 0) >= (parts["PowerBrake"] or 0) else "A hardware brake"
    clocks = parts["Clock"], parts["MaxClock"]
    clock = ", to {:.0f} of its {:.0f} MHz".format(*clocks) if all(clocks) else ""
    return (
        f"{cause} slowed {worst['Id']} for {percent(min(_harm(worst), 1))} of the run{clock}. "
        "The job may have taken longer through no fault of its own. "
        f"Tell the admins of {machine or 'its node'}."
    )


def _harm(gpu: Row) -> float:
    parts = gpu["Throttled"]
    return (parts["Heat"] or 0.0) + (parts["PowerBrake"] or 0.0) if parts else 0.0
