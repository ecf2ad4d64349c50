"""The idle policy's rules, which the monitor applies to readings and `report policy` to timelines.

The drop-ins optional-idle-mark.conf and optional-idle-hold.conf compare the results with the site's limits.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from condor_gpu_monitor.common.model import IDLE_BELOW, IdlePeriod
from condor_gpu_monitor.common.reasons import Reason


class IdleRule(NamedTuple):
    """One way in which a job comes to be marked, and then held."""

    name: str  # as in a slot's GPUsIdleRule
    knob_prefix: str

    @property
    def mark_knob(self) -> str:
        return f"{self.knob_prefix}_MARK_AFTER"

    @property
    def hold_knob(self) -> str:
        return f"{self.knob_prefix}_HOLD_AFTER"


# Every reading of every GPU is idle.
IDLE = IdleRule("idle", "GPU_MONITOR_IDLE")
# Every GPU is idle on average.
MOSTLY_IDLE = IdleRule("mostly-idle", "GPU_MONITOR_IDLE_MOSTLY")
# One of several GPUs is idle on average.
PARTLY_IDLE = IdleRule("partly-idle", "GPU_MONITOR_IDLE_PARTLY")
# As IDLE, for a job that is exempt only because it is interactive.
INTERACTIVE = IdleRule("interactive", "GPU_MONITOR_IDLE_INTERACTIVE")
RULES = IDLE, MOSTLY_IDLE, PARTLY_IDLE, INTERACTIVE

EXEMPT_KNOB = "GPU_MONITOR_IDLE_EXEMPT"
DEFAULT_EXEMPT = (
    "(InteractiveJob =?= true || IsPilot =?= true || "
    'eval("RoutedFromJobId") =!= undefined || eval("GlideinName") =!= undefined)'
)
DEFAULT_HOLD_SECONDS = 7200
HOLD_SUBCODE = 7301
# A longer gap in the readings ends an idle period: the job may have worked in it.
LONGEST_GAP_SECONDS = 15.0

# This many busy seconds close together are real work, however long the GPU was idle before.
_REAL_WORK_SECONDS = 300.0
# These reasons tell of a gap in the readings. No idle period counts a gap's time.
_GAPS = {Reason.PARTIAL, Reason.LOST, Reason.HUNG, Reason.FAILING, Reason.NO_DRIVER, Reason.PAUSED}
# Beside a gap, a device may have these, which are about its energy and its profiling counters.
_OF_OTHER_FIGURES = {Reason.ENERGY_ESTIMATED, Reason.NO_COUNTERS}


def is_idle(busy_seconds: float, seconds: float) -> bool:
    return busy_seconds < IDLE_BELOW * seconds


def extend_idle_period(
    period: IdlePeriod | None, start: float, seconds: float, busy_seconds: float
) -> IdlePeriod | None:
    """Add an interval to the period in which a GPU has been idle on average. None if that ends it."""
    period = period or IdlePeriod(start)
    period = IdlePeriod(
        period.since,
        period.seconds + seconds,
        period.busy_seconds + busy_seconds,
        max(0.0, period.recent_work + busy_seconds - IDLE_BELOW * seconds),
    )
    goes_on = is_idle(period.busy_seconds, period.seconds) and period.recent_work < _REAL_WORK_SECONDS
    return period if goes_on else None


def idle_time_is_measured(reason: str | None, device_reasons: Iterable[str]) -> bool:
    """Whether a run's idle periods may count against it, given its reason and all those of its devices."""
    if reason in (None, Reason.STOPS_EARLY):
        return True
    return reason in _GAPS and _GAPS.union(_OF_OTHER_FIGURES).issuperset(device_reasons)
