"""A run's memory on a device: how much one reading shows, and the peak of all."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.common.model import Reading
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.node.accounting.limits import BLIND_SECONDS, PEAK_SECONDS
from condor_gpu_monitor.node.accounting.ownership import Ownership, total_memory
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline

# Memory of no process that grows by more than this is managed memory, not the driver's bookkeeping.
_DRIFT = 64.0


class MemoryLook(NamedTuple):
    mib: float | None
    baseline: float | None  # memory that the device shows for no process, and that can't be the run's
    why_unknown: str | None = None
    flag: str | None = None  # memory was seen that may or may not be the run's


def memory_of(
    reading: Reading, before: Reading | None, ownership: Ownership, known: float | None, idle: float
) -> MemoryLook:
    """The run's memory in one reading.

    `known` is the baseline so far. Up to `idle` MiB that belong to no process count as the driver's own.
    """
    owners, unlisted, steady = ownership.owners, reading.unlisted_memory(), reading.is_steady(before)
    baseline = known
    if unlisted is not None:
        includes_reserve = reading.source == "nvml" and "memory_reserved" not in reading.gauges
        if steady and known is not None:
            baseline = known = min(known, unlisted)
        elif known is None and (unlisted <= idle or includes_reserve):
            baseline, known = unlisted, unlisted if steady else None

    if any(process.memory != 0 for process in owners.unsure):
        return MemoryLook(None, known, Reason.SHARED, flag=Reason.SHARED)
    mib = None if reading.processes is None else total_memory(owners.ours)
    used, foreign = reading.gauges.get("memory_used"), total_memory(owners.foreign)
    flag = None
    if reading.memory_holds_cache or ownership.has_other_runs or ownership.foreign_changed:
        pass  # only the processes' own figures count
    elif owners.foreign and (ownership.has_newer_foreign or baseline is None):
        # Managed memory is in no process's figure, and here it may be anyone's.
        if steady and (unlisted or 0.0) - (baseline or 0.0) > _DRIFT:
            flag = Reason.SHARED
    elif used is not None and foreign is not None:
        mib = max(used - foreign - (baseline or 0.0), mib or 0.0)
    cause = (
        Reason.SHARED if ownership.has_other_runs and reading.processes is None else Reason.NO_MEMORY_FIGURE
    )
    return MemoryLook(mib, known, reading.reasons.get("memory_used", cause) if mib is None else None, flag)


class Peak:
    """A holding's peak memory.

    No driver replays it, so it is only as good as the longest gap between two readings.
    """

    def __init__(self) -> None:
        self.mib: float | None = None
        self.seen_at = 0.0
        self.longest_gap = 0.0  # in seconds of work
        self.why_unknown: str | None = None  # why the looks since `seen_at` have failed
        self.missed_seconds = 0.0  # of work before `seen_at`, in which the looks failed
        self.why_missed: str | None = None  # why the last of those did
        self.flag: str | None = None  # why it may be too low, for good

    def see(self, mib: float | None, time: float, timeline: ProcessTimeline) -> None:
        """Record a reading of the memory. None means that it is unchanged."""
        self.flag, self.longest_gap = self.flag_at(time, timeline), self.gap_at(time, timeline)
        if self.why_unknown:
            self.missed_seconds, self.why_missed = self._missed_until(time, timeline), self.why_unknown
        self.seen_at, self.why_unknown = max(self.seen_at, time), None
        if mib is not None and (self.mib is None or mib > self.mib):
            self.mib = mib

    def miss(self, cause: str | None) -> None:
        self.why_unknown = cause

    def set_flag(self, reason: str) -> None:
        self.flag = self.flag or reason

    def figure_at(self, time: float, timeline: ProcessTimeline) -> tuple[float | None, str | None]:
        """The peak up to `time`, and why it is missing or may be too low."""
        # Even a job whose memory can't be read shows none before its process starts and after it exits.
        is_unread = self.mib == 0 and self._missed_until(time, timeline) > timeline.worked_until(time) / 2
        if self.mib is None or is_unread:
            return None, self.why_unknown or self.why_missed or Reason.NOT_MEASURED
        return self.mib, self.flag_at(time, timeline)

    def _missed_until(self, time: float, timeline: ProcessTimeline) -> float:
        return self.missed_seconds + (timeline.worked_between(self.seen_at, time) if self.why_unknown else 0)

    def gap_at(self, time: float, timeline: ProcessTimeline) -> float:
        """The longest gap between readings up to `time`, in seconds of work.

        Those within PEAK_SECONDS don't count.
        """
        if time - self.seen_at <= PEAK_SECONDS:
            return self.longest_gap
        return max(self.longest_gap, timeline.worked_between(self.seen_at, time))

    def flag_at(self, time: float, timeline: ProcessTimeline) -> str | None:
        if self.flag or self.gap_at(time, timeline) <= BLIND_SECONDS:
            return self.flag
        return self.why_unknown or Reason.PARTIAL
