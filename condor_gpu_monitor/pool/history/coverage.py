"""The period that a history really covers, and what is missing from it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.pool.history.job_ad import EPOCH, FINISHED, QUEUED
from condor_gpu_monitor.pool.history.records import SkipReason

# The time between two files is a gap if it passes both an hour and this many times their longest lull.
LULL_FACTOR = 3
# A schedd's first jobs, by which we tell that rotation has deleted nothing, have ids up to these.
FIRST_CLUSTERS, FIRST_PROCS = 100, 500
_MAX_LATE_ADS = 100
CAP_KNOB = "HISTORY_HELPER_MAX_HISTORY"


class Period(NamedTuple):
    """From one Unix time to another."""

    since: float = -math.inf
    until: float = math.inf

    def overlap(self, start: float, end: float) -> float:
        """The seconds from `start` to `end` that are within the period."""
        return max(min(end, self.until) - max(start, self.since), 0)

    def finite(self) -> Period:
        """The period with a far date for each open end, since JSON has no infinity."""
        return Period(*(min(max(end, -1e18), 1e18) for end in self))


class _Mark(NamedTuple):
    time: float
    cluster: float | None
    proc: float


class RecordedInterval:
    """The times of one schedd's ads in the file or query `name`, which may run forwards or backwards.

    A job that was left in the queue is recorded late, with old dates. So ads that are older than all before
    them move the interval's start only if many follow each other, or if the file ends with them.
    """

    def __init__(self, name: str, time: float) -> None:
        self.name, self.last, self.count = name, time, 0
        self.first_jobs: set[tuple[float, float]] = set()  # those of the schedd's first jobs that it has
        self._previous, self._step, self._longest_step = time, 0.0, 0.0
        self._oldest = _Mark(time, None, 0)
        self._older: list[_Mark] = []

    def add(self, time: float, cluster: float | None, proc: float) -> None:
        step, self._previous = time - self._previous, time
        # A step that the next one takes back was no lull.
        if abs(self._step + step) < abs(self._step) / 2:
            step = 0.0
        elif abs(self._step) > self._longest_step:
            self._longest_step = abs(self._step)
        self._step = step
        self.count += 1
        if time > self.last:
            self.last = time
        if time <= self._oldest.time:
            self._older.append(_Mark(time, cluster, proc))
            if len(self._older) >= _MAX_LATE_ADS or self.count == 1:
                self._oldest, self._older = self.oldest, []
        elif self._older:
            self._older = []
        if cluster is not None and cluster <= FIRST_CLUSTERS and proc <= FIRST_PROCS:
            self.first_jobs.add((cluster, proc))

    @property
    def oldest(self) -> _Mark:
        return min([*self._older[-1:], *self._older[:1], self._oldest], key=lambda ad: ad.time)

    @property
    def first(self) -> float:
        return self.oldest.time

    @property
    def longest_lull(self) -> float:
        """The most seconds between one ad and the next."""
        return max(self._longest_step, abs(self._step))


class SourceStart(NamedTuple):
    """How far back a schedd's queue, history or epoch history could be read."""

    source: int
    time: float
    jobs: list[tuple[float | None, float]]  # the ids of its oldest ad, then of the schedd's first jobs in it
    cap: int | None = None  # the limit on a query's ads, if the query stopped there


class ScheddHistory(NamedTuple):
    """The times that were read of one schedd."""

    name: str
    intervals: list[RecordedInterval]  # of its finished jobs, or else of its epoch ads, oldest first
    whole_since: float  # Rotation has deleted nothing that was recorded later.
    last: float  # the latest time in any of its ads


class Coverage:
    """What a report has read. `gaps` are what may be missing from its figures; `notes` are other warnings."""

    def __init__(self, period: Period) -> None:
        self.period = period
        self.intervals: dict[tuple[str, int], list[RecordedInterval]] = {}  # by schedd and source
        self.gaps: list[str] = []
        self.notes: list[str] = []
        self.sources: list[str] = []
        self.first_run = math.inf
        self.skipped: Counter[SkipReason] = Counter()  # ads
        self.attributes: set[str] = set()  # those of the constraint's that some ad has
        self.unnamed: Coverage | None = None  # of the schedds that `--name` leaves out
        self._gaps_at_ends: list[str] = []

    def add_interval(self, schedd: str, source: int, name: str, time: float) -> RecordedInterval:
        """Returns a new interval of a schedd's ads from the file or query `name`, to which to add them."""
        interval = RecordedInterval(name, time)
        self.intervals.setdefault((schedd, source), []).append(interval)
        return interval

    def add_start(self, schedd: str, start: SourceStart) -> None:
        """Records how far back a query of a schedd reached, and a gap if its cap stopped it."""
        interval = self.add_interval(schedd, start.source, schedd, start.time)
        interval.add(start.time, *start.jobs[0])
        interval.first_jobs.update((cluster, proc) for cluster, proc in start.jobs if cluster)
        if start.cap and start.time > self.period.since:
            kind = "epoch history" if start.source == EPOCH else "history"
            self.gaps.append(
                f"the schedd {schedd} caps a query of its {kind} at {start.cap:,} ads, which reach back to "
                f"{show_time(start.time)}: raise {CAP_KNOB} there, or read its files with --history-file"
            )

    def merge(self, other: Coverage) -> None:
        """Adds what another process has read."""
        for key, intervals in other.intervals.items():
            self.intervals.setdefault(key, []).extend(intervals)
        self.gaps += other.gaps
        self.notes += other.notes
        self.sources += other.sources
        self.skipped += other.skipped
        self.attributes |= other.attributes

    def schedds(self) -> Iterator[ScheddHistory]:
        """Each schedd of which a dated ad was read."""
        for name in sorted({schedd for schedd, _ in self.intervals}):
            finished, epochs, queued = (
                self.intervals.get((name, it), []) for it in (FINISHED, EPOCH, QUEUED)
            )
            intervals = sorted(finished or epochs, key=lambda it: it.first)
            has_rotated = intervals and not _has_first_jobs(intervals[0].oldest, [*intervals, *queued])
            last = max(it.last for it in (*finished, *epochs, *queued))
            yield ScheddHistory(name, intervals, intervals[0].first if has_rotated else -math.inf, last)

    @property
    def has_queue(self) -> bool:
        return any(source == QUEUED for _, source in self.intervals)

    def whole_since(self) -> float:
        """The time from which rotation has taken no run out of the period."""
        return max([self.period.since, *(schedd.whole_since for schedd in self.schedds())])

    def complete(self) -> Period | None:
        """The part of the period that every schedd's history spans. It may still have gaps."""
        lasts = [schedd.last for schedd in self.schedds()]
        if not lasts:
            return None
        since, until = self.whole_since(), self.period.until
        if not math.isfinite(since):
            since = min(self.first_run, *lasts)
        until = min(until, *lasts) if math.isfinite(until) else max(lasts)
        return Period(since, until) if since <= until else None

    def certain(self) -> Period | None:
        """The period in which a GPU with no run on record really had none."""
        ours = self.complete() if self.gaps == self._gaps_at_ends else None
        theirs = ours
        if self.unnamed:
            self.unnamed.first_run = self.first_run
            theirs = self.unnamed.certain()
        if not ours or not theirs or max(ours.since, theirs.since) > min(ours.until, theirs.until):
            return None
        return Period(max(ours.since, theirs.since), min(ours.until, theirs.until))

    def finish(self) -> None:
        """Adds the gaps and notes that show only once all ads are read."""
        since, until = self.period
        for schedd in self.schedds():
            whose = f"the history of {schedd.name}" if schedd.name else "the history"
            if -math.inf < since < schedd.whole_since:
                self._gaps_at_ends.append(f"{whose} reaches back only to {show_time(schedd.whole_since)}")
            if schedd.last < until < math.inf:
                self._gaps_at_ends.append(f"{whose} ends at {show_time(schedd.last)}, before the period does")
            self.gaps += [f"{whose} {words}" for words in self._missing_files(schedd.intervals)]
        self.gaps += self._gaps_at_ends
        self.skipped = +self.skipped
        self.notes += [reason.sentence(count) for reason, count in sorted(self.skipped.items())]
        if not self.intervals and not self.gaps:
            self.gaps.append("the history has no dated record")

    def _missing_files(self, intervals: list[RecordedInterval]) -> Iterator[str]:
        if not intervals:
            return
        before = intervals[0]
        for after in intervals[1:]:
            usual = max(3600, LULL_FACTOR * before.longest_lull, LULL_FACTOR * after.longest_lull)
            if (
                before.name != after.name
                and min(before.count, after.count) > 1
                and after.first - before.last > usual
                and self.period.overlap(before.last, after.first)
            ):
                yield (
                    f"has nothing from {show_time(before.last)} to {show_time(after.first)}: "
                    f"a file between {before.name} and {after.name} seems to be missing"
                )
            if after.last > before.last:
                before = after

    def statement(self) -> str:
        """One sentence on what the report covers."""
        shown = (
            self.sources if len(self.sources) <= 4 else [*self.sources[:3], f"{len(self.sources) - 3} more"]
        )
        where = f"from {', '.join(shown)}" if shown else "from no source"
        complete = self.complete()
        partial = "PARTIAL: " if self.gaps else ""
        if not complete:
            return f"{partial}Covers no period in full, {where}."
        earliest = max(self.first_run, self.period.since)
        before = f", and some runs back to {show_time(earliest)}" if earliest < complete.since else ""
        return f"{partial}Covers {show_time(complete.since)} to {show_time(complete.until)}{before}, {where}."


def _has_first_jobs(oldest: _Mark, intervals: list[RecordedInterval]) -> bool:
    """Whether every job that was submitted before that of the oldest ad is on record, or still queued.

    Job 1.0 alone proves nothing, since it may have stayed in the queue through any number of rotations.
    """
    if oldest.cluster is None or oldest.cluster > FIRST_CLUSTERS or oldest.proc > FIRST_PROCS:
        return False
    known = set().union(*(it.first_jobs for it in intervals))
    clusters = [(cluster, 0) for cluster in range(1, int(oldest.cluster))]
    return known.issuperset([(1, 0), *clusters, *((oldest.cluster, n) for n in range(int(oldest.proc)))])
