"""Sums the time for which a run's device was throttled, from the clock readings during the run."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.common.model import THROTTLES, Clock, ThrottledFractions
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline

# A look says nothing about a longer gap before it.
_LONGEST_INTERVAL = 90.0
# The look at a run's start shows the GPU before the job used it.
_SHORTEST_INTERVAL = 0.5


class Throttling(NamedTuple):
    """A holding's seconds of work, by cause of throttling.

    A clock reading stands for the time since the last. `state.json` depends on the fields' order.
    """

    through: float = 0.0
    looks: int = 0
    seconds: float = 0.0
    heat: float = 0.0
    power_brake: float = 0.0
    power_cap: float = 0.0
    clocked: float = 0.0  # those of heat and the brake for which the clock is known
    megacycles: float = 0.0  # in them

    def after(self, clock: Clock, time: float, timeline: ProcessTimeline) -> Throttling:
        seconds = timeline.worked_between(max(self.through, time - _LONGEST_INTERVAL), time)
        # Once the job has stopped, the GPU is idle, which says nothing of the time before.
        if seconds < _SHORTEST_INTERVAL or not timeline.worked_between(time - 0.01, time):
            return self
        is_hot = bool(clock.events & THROTTLES["throttle_thermal"])
        is_braked = not is_hot and bool(clock.events & THROTTLES["throttle_hardware"])
        is_capped = not (is_hot or is_braked) and bool(clock.events & THROTTLES["throttle_power_cap"])
        clocked = seconds if (is_hot or is_braked) and clock.mhz else 0.0
        return Throttling(
            time,
            self.looks + 1,
            self.seconds + seconds,
            self.heat + seconds * is_hot,
            self.power_brake + seconds * is_braked,
            self.power_cap + seconds * is_capped,
            self.clocked + clocked,
            self.megacycles + clocked * (clock.mhz or 0.0),
        )

    def parts(self) -> ThrottledFractions | None:
        if not (self.heat or self.power_brake or self.power_cap):
            return None
        return ThrottledFractions(
            self.looks,
            self.heat / self.seconds,
            self.power_brake / self.seconds,
            self.power_cap / self.seconds,
            self.megacycles / self.clocked if self.clocked else None,
        )
