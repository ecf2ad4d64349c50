"""What a report's reader should know about the runs that it counted."""

from __future__ import annotations

from collections.abc import Iterator

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.figures import IMPOSSIBLE, NO_RECORD
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.history.runs import SHADOW_EXIT


def is_unknown_slice(gpu: Gpu) -> bool:
    return gpu.share == 1 and not gpu.profile and (gpu.id or "").startswith("MIG-")


class RunNotes:
    """Counts the runs whose figures need a warning, and words those warnings."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self._impossible = self._unrecorded = self._by_dates = self._slices = self._parallel = 0
        self._guessed = self._after_update = self._extended = self._suspended = 0.0  # GPU-seconds

    def add(self, run: JobRun) -> None:
        self._impossible += run.reason == IMPOSSIBLE
        self._by_dates += run.by_dates
        self._parallel += not run.stands_for
        self._slices += is_unknown_slice(run.devices[0])
        self._suspended += (
            run.gpus * run.suspended * self._period.overlap(run.start, run.end) / (run.end - run.start)
        )
        late = run.gpus * self._period.overlap(run.end - run.after_update, run.end)
        if run.extended:
            self._extended += late
        else:
            self._after_update += late
        if run.reason == NO_RECORD:
            self._unrecorded += run.stands_for if run.average is None else 0
            is_spread = run.end - run.start > run.seconds + SHADOW_EXIT
            if is_spread and (run.start < self._period.since or self._period.until < run.end):
                self._guessed += run.gpus * run.seconds

    def sentences(self) -> Iterator[str]:
        if self._impossible:
            yield f"{self._impossible} run(s) have an impossible average, and count as unmeasured"
        if self._unrecorded:
            yield (
                f"{self._unrecorded} earlier run(s) of restarted jobs have no ad in an epoch history, and "
                "count as unmeasured"
            )
        if self._guessed:
            yield (
                f"{show_duration(self._guessed)} of GPU time in earlier runs has no dates, so its part in "
                "this period is a guess"
            )
        if self._after_update:
            yield (
                f"{show_duration(self._after_update)} of GPU time came after its jobs' figures were last "
                "updated, and counts as unmeasured: they still run, or their figures stopped early"
            )
        if self._extended:
            yield (
                f"{show_duration(self._extended)} of GPU time came after the last update of steady jobs on "
                "flat scratch, and counts at their averages"
            )
        if self._suspended >= 1:
            yield f"{show_duration(self._suspended)} of GPU time was suspended, and counts as unmeasured"
        if self._by_dates:
            yield f"{self._by_dates} run(s) have no believable wall time, and count by their dates"
        if self._parallel:
            yield f"{self._parallel} run(s) of parallel jobs count as unmeasured on all nodes but one"
        if self._slices:
            yield f"{self._slices} run(s) held a MIG slice of unknown size, which counts as a whole GPU"
