"""The stretches in which a past run's GPUs were idle, from its timeline."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.timeline_reading import (
    ATTRIBUTE,
    BadTimeline,
    may_be_idle,
    timeline_of,
)
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.history.records import Record
from condor_gpu_monitor.pool.history.run import Pause

_SHORTEST = 5.0


class PauseRule(NamedTuple):
    below: float  # per GPU
    long: float  # seconds that always count; in a shorter run, a tenth of it does

    def applied(self, record: Record, ad: Ad) -> Record:
        """`record`, with its run's pauses."""
        run = record.run
        if ATTRIBUTE not in ad or run.average is None:
            return record
        shortest = max(min(self.long, run.measured / 10), _SHORTEST)
        try:
            pauses = self._pauses(ad, shortest) if may_be_idle(ad[ATTRIBUTE], self.below, shortest) else ()
        except BadTimeline:
            pauses = None
        return record if pauses == () else record.with_run(pauses=pauses)

    def _pauses(self, ad: Ad, shortest: float) -> tuple[Pause, ...]:
        timeline = timeline_of(ad)
        assert timeline
        limit, pauses = self.below * timeline.gpus, []
        measured = [step for step in timeline.steps if step.average is not None]
        for is_idle, group in groupby(measured, lambda step: (step.average or 0) < limit):
            steps = list(group)
            if (
                is_idle
                and len(steps) < len(measured)
                and (seconds := sum(s.seconds for s in steps)) >= shortest
            ):
                busy = sum(step.seconds * (step.average or 0) for step in steps)
                end = steps[-1].start + steps[-1].seconds
                pauses.append(
                    Pause(
                        steps[0].start,
                        end,
                        seconds,
                        busy,
                        steps[0] is timeline.steps[0],
                        steps[-1] is measured[-1],
                    )
                )
        return tuple(pauses)
