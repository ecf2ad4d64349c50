"""The times for which the archive has each schedd's jobs, and the gaps between them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.pool.archive.manifest import CoveredInterval, Manifest
from condor_gpu_monitor.pool.history.coverage import LULL_FACTOR, Coverage, Period
from condor_gpu_monitor.pool.history.job_ad import FINISHED, QUEUED


class ScheddCoverage(NamedTuple):
    name: str
    since: float
    until: float
    gaps: list[Period]
    from_first_job: bool
    has_queue: bool
    is_retired: bool
    failure: str | None  # why it is silent

    def gap_sentences(self, period: Period) -> Iterator[str]:
        """What is missing from the period, apart from the time before `since`."""
        for gap in self.gaps:
            if period.overlap(*gap):
                yield (
                    f"the archive has nothing of {self.name or 'the history'} from {show_time(gap.since)} to "
                    f"{show_time(gap.until)}: load that time's files with `archive update --history-file`"
                )
        if self.failure and self.until < period.until:
            since = f"has been silent since {show_time(self.until)}" if self.until else "has never answered"
            yield (
                f"the schedd {self.name} {since} ({self.failure}); "
                f"if it is gone for good, run `archive retire {self.name}`"
            )


def schedd_coverages(manifest: Manifest) -> list[ScheddCoverage]:
    """Each schedd that the archive knows, by name. One that has never answered covers 0 to 0."""
    found = []
    for name in sorted({*manifest.schedds, *(it.schedd for it in manifest.coverage)}):
        own = sorted((it for it in manifest.coverage if it.schedd == name), key=lambda it: it.since)
        first = before = own[0] if own else CoveredInterval(name, 0, 0, from_first_job=True)
        gaps = []
        for after in own[1:]:
            if after.since - before.until > max(before.lull, after.lull):
                gaps.append(Period(before.until, after.since))
            before = after if after.until >= before.until else before
        schedd = manifest.schedds.get(name)
        # Ads that name no schedd can't be asked for more.
        is_retired = schedd.is_retired if schedd else bool(manifest.schedds and not name)
        from_first_job = any(it.from_first_job for it in own or [first] if it.since == first.since)
        has_queue = any(it.has_queue for it in own)
        failure = schedd.failure if schedd and not is_retired else None
        found.append(
            ScheddCoverage(
                name, first.since, before.until, gaps, from_first_job, has_queue, is_retired, failure
            )
        )
    return found


def add_intervals(coverage: Coverage, schedds: list[ScheddCoverage]) -> None:
    """Tells a report's coverage where each schedd's records begin and end."""
    end = coverage.period.until if math.isfinite(coverage.period.until) else 0
    end = max([end, *(schedd.until for schedd in schedds)])
    for schedd in filter(lambda it: it.until, schedds):
        interval = coverage.add_interval(schedd.name, FINISHED, schedd.name, schedd.since)
        interval.add(schedd.since, 1 if schedd.from_first_job else None, 0)
        interval.last = end if schedd.is_retired else schedd.until
        if schedd.has_queue:
            coverage.add_interval(schedd.name, QUEUED, schedd.name, schedd.until)


def record_files(manifest: Manifest, read: Coverage) -> None:
    """Records what history files have covered, by the rules of a report on them."""
    for schedd in read.schedds():
        has_queue, own = (schedd.name, QUEUED) in read.intervals, list[CoveredInterval]()
        for interval in schedd.intervals:
            lull = max(3600, LULL_FACTOR * interval.longest_lull)
            own.append(CoveredInterval(schedd.name, interval.first, interval.last, interval.name, lull=lull))
        own = own or [CoveredInterval(schedd.name, schedd.last, schedd.last, "a queue", lull=3600)]
        for before, after, *intervals in zip(own, own[1:], schedd.intervals, schedd.intervals[1:]):
            # One ad says nothing of the usual lull.
            if before.file == after.file or min(it.count for it in intervals) == 1:
                before.until = max(before.until, after.since)
        own[0].from_first_job = bool(schedd.intervals) and schedd.whole_since == -math.inf
        own[-1].until, own[-1].has_queue = schedd.last, has_queue
        manifest.coverage += [it for it in own if it not in manifest.coverage]


def record_read(manifest: Manifest, schedd: str, until: float, start: CoveredInterval | None) -> None:
    """Records a read of a schedd. It has a `start` unless it joined up with the read before."""
    if start:
        manifest.coverage.append(start)
    latest = [it for it in manifest.coverage if it.schedd == schedd and it.file is None][-1]
    # After the clock is set back, the time that comes again is not covered yet.
    latest.since, latest.until = min(latest.since, until), until


def forget(manifest: Manifest, lost: Period) -> None:
    """Leaves a gap for this period, and has the next update read each history and index whole."""
    remaining = []
    for it in manifest.coverage:
        if it.until < lost.since or it.since > lost.until:
            remaining.append(it)
        else:
            earlier = structs.replace(it, until=max(it.since, lost.since), lull=0)
            later = structs.replace(it, since=min(it.until, lost.until + 1), lull=0)
            remaining += [earlier, structs.replace(later, from_first_job=False)]
    manifest.coverage = remaining
    manifest.state = {name: it for name, it in manifest.state.items() if "://" not in name}
    for schedd in manifest.schedds.values():
        schedd.watermarks, schedd.read = {}, None
