"""Each run once, from the history, epoch and queue ads of its job, in whatever order they come."""

from __future__ import annotations

import pickle
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any, Optional, TypeVar

from condor_gpu_monitor.common.attributes.reading import named_gpu
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.common.sqlite import explained
from condor_gpu_monitor.pool.history.figures import LEFT_OVER, NO_RECORD, less_suspension
from condor_gpu_monitor.pool.history.job_ad import EPOCH, FINISHED
from condor_gpu_monitor.pool.history.records import Record, SkipReason
from condor_gpu_monitor.pool.history.run import JobRun, Outcome

SCRATCH = "the temporary file for sorting (set TMPDIR to a folder with room)"
# The shadow and the schedd each time a run, in whole seconds and a moment apart.
SLACK_PER_RUN = 3
SHADOW_EXIT = 60

Converted = TypeVar("Converted")
# The hashes of a job's id and of the job that it was forwarded from; whether this says all of the job's runs;
# and then those, converted, or else the pickled record. A plain tuple is the quickest between processes.
Keyed = tuple[Optional[int], Optional[int], bool, Any]


class _HashSet:
    """A set of 64-bit hashes in about 12 bytes each. In a `set`, a million take 100 MiB."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def __contains__(self, value: int) -> bool:
        return value.to_bytes(8, "big", signed=True) in self._buckets[value & 0x7FFF]

    def add(self, value: int) -> bool:
        """Adds the hash, and returns whether it was new."""
        bucket, entry = self._buckets[value & 0x7FFF], value.to_bytes(8, "big", signed=True)
        if entry in bucket:
            return False
        bucket += entry
        return True


def keyed(record: Record, convert: Callable[[Iterable[JobRun]], Any]) -> Keyed:
    """The record as `each_job_once` takes it. Most jobs run once, and so are converted here."""
    run = record.run
    job = hash(run.global_job_id)
    original = hash(record.submitted_as) if record.submitted_as not in (None, run.global_job_id) else None
    if run.job_id[0] == "?" and run.global_job_id[0] == "#":
        # Nothing tells this job from another, so nothing can be a copy of it.
        return None, original, True, convert(runs_of_job([record]))
    if record.source != FINISHED or run.number != 1 or record.forwarded:
        return job, original, False, pickle.dumps(record)
    is_plain = not (record.suspension or record.nodes > 1 or record.refused)
    return job, original, True, convert((run,) if is_plain else runs_of_job([record]))


def each_job_once(
    records: Iterable[Keyed], convert: Callable[[Iterable[JobRun]], Converted], skipped: Counter[SkipReason]
) -> Iterator[Converted]:
    """Each job's runs, converted. `skipped` gains the jobs that only mirror another."""
    done, ran_elsewhere = _HashSet(), _HashSet()
    # A record that doesn't say all waits on disk for the rest of its job's.
    with explained(SCRATCH), closing(sqlite3.connect("")) as waiting:
        waiting.execute("CREATE TABLE records (job INTEGER, record BLOB)")
        for job, original, says_all, content in records:
            if original is not None:
                ran_elsewhere.add(original)
            if job is None or (says_all and done.add(job)):
                yield content
            elif job not in done:
                waiting.execute("INSERT INTO records VALUES (?, ?)", (job, content))
        rows = waiting.execute("SELECT job, record FROM records ORDER BY job")
        for job, group in groupby(rows, key=lambda row: row[0]):
            if job in done:
                continue
            found = [pickle.loads(row[1]) for row in group]
            if found[0].forwarded and job in ran_elsewhere:
                skipped[SkipReason.FORWARDED] += 1
            else:
                yield convert(runs_of_job(found))


def each_run_once(records: Iterable[Record], skipped: Counter[SkipReason]) -> Iterator[JobRun]:
    """The runs in the records of any number of jobs."""
    for runs in each_job_once((keyed(record, list) for record in records), list, skipped):
        yield from runs


def runs_of_job(records: Iterable[Record]) -> Iterator[JobRun]:
    """One job's runs, oldest first. Those with no ad of their own come as one run, for NO_RECORD."""
    ranked = sorted(records, key=_quality)
    # A reconnected run has ads under the numbers of both its shadows.
    numbers = {record.run.start: record.run.number for record in ranked if record.reconnected}
    best = {numbers.get(record.run.start, record.run.number): record for record in ranked}
    ordered = [_timed_by_schedd(best[number], best.get(number + 1)) for number in sorted(best)]
    runs = []
    for previous, record, following in zip([None, *ordered], ordered, [*ordered[1:], None]):
        record = _ending_settled(record, previous, following)
        for run in _with_those_before(record, previous):
            runs += [_on_other_nodes(run, record.nodes - 1), run] if record.nodes > 1 else [run]
    is_first = True
    for run in runs:
        # The latest ad speaks for the job, so that a constraint such as ExitCode == 0 takes all its runs.
        latest, wait = ordered[-1].run, None
        if is_first and run.stands_for:
            is_first, wait = False, _wait(run, ordered[0].never_started)
        yield run._replace(selected=latest.selected, extra=latest.extra, wait=wait)


def _wait(first: JobRun, after_refusals: bool) -> float | None:
    """The seconds for which a job waited, if `first` is its first run."""
    start = first.start if after_refusals else first.first_start if first.number == first.stands_for else None
    return max(start - first.submitted, 0) if start and first.submitted else None


def _ending_settled(record: Record, previous: Record | None, following: Record | None) -> Record:
    """`record`, with the outcome and the committed time that the job's other ads show."""
    run = record.run
    outcome, committed = run.outcome, run.committed
    if following and (outcome is None or record.ongoing):
        outcome = _outcome_by_counts(1, following, record) or Outcome.EVICTED
    if following or not record.finished:
        # Where runs without an ad came between, checkpoints are taken to have saved the same part of each.
        before = previous.earlier + previous.run.seconds if previous else 0
        lasted = run.seconds + max(record.earlier - before, 0)
        saved = max(record.committed - (previous.committed if previous else 0), 0)
        committed = min(saved / lasted, 1) * run.seconds if lasted else 0
    return record.with_run(outcome=outcome, committed=committed)


def _outcome_by_counts(count: int, record: Record, previous: Record | None) -> Outcome | None:
    """How the `count` runs before `record`'s ended, by the job's counts of exits and holds; None if mixed."""
    own = record.run
    exits = record.exits - (previous.exits if previous else 0)
    exits -= own.exit_code is not None or own.exit_signal is not None
    # An epoch ad is written before its own run's hold is counted.
    holds = record.holds - (own.outcome is Outcome.HELD and record.source != EPOCH)
    if previous:
        holds -= previous.holds + (previous.run.outcome is Outcome.HELD and previous.source == EPOCH)
    if exits > 0:
        return Outcome.FAILED if exits >= count else None
    if holds > 0:
        return Outcome.HELD if holds >= count else None
    return Outcome.EVICTED


def _with_those_before(record: Record, previous: Record | None) -> Iterator[JobRun]:
    """The runs since `previous` that have no ad, as one, and then the record's own."""
    run = record.run
    if previous and _repeats(run, previous.run):
        run = run.without_figures(LEFT_OVER)
    missing = None if record.never_started else _missing_before(record, previous)
    if missing and run.figures_start is None and run.average is not None:
        # The stock monitor's average stands for all of RemoteWallClockTime.
        missing = missing._replace(average=run.average, measured=missing.seconds)
    # Which of them was suspended is unknown. This one goes first, so that none of it passes for idle.
    suspension = record.suspension - (previous.suspension if previous else 0)
    if suspension > 0 and not record.excludes_suspension:
        run = less_suspension(run, suspension)
    if missing:
        yield less_suspension(missing, suspension - run.suspended) if suspension > run.suspended else missing
    if run.seconds > 0 and not record.refused:
        yield run


def _on_other_nodes(run: JobRun, nodes: int) -> JobRun:
    """A parallel job's unmeasured run on its other `nodes`, since its ad tells of only one."""
    return _on_unknown_gpus(run, str(Reason.ONE_NODE))._replace(
        gpus=run.gpus * nodes, suspended=run.suspended, stands_for=0
    )


def _on_unknown_gpus(run: JobRun, reason: str) -> JobRun:
    """A copy of `run` with no figures, machine or GPU ids. The GPUs' model stays, so that it has a price."""
    run = run.without_figures(reason)
    devices = tuple(gpu._replace(id=None, uuid=None) for gpu in run.devices)
    return run._replace(devices=devices, machine=None, startd=None, by_dates=False)


def _quality(record: Record) -> tuple[bool, int, float]:
    """Ranks the records of one run. The highest is used."""
    return not record.ongoing, record.source, record.run.seconds


def _timed_by_schedd(record: Record, following: Record | None) -> Record:
    """`record` with the seconds that the next run's ad gives it, so that runs add up to the wall time."""
    run = record.run
    seconds = following.earlier - record.earlier if following else 0
    if seconds <= 0 or abs(seconds - run.seconds) > SHADOW_EXIT:
        return record
    measured = (
        seconds if run.measured == run.seconds and run.figures_start is None else min(run.measured, seconds)
    )
    idle_at_end = min(run.idle_at_end, measured)
    return record.with_run(
        end=run.start + seconds, seconds=seconds, measured=measured, idle_at_end=idle_at_end
    )


def _repeats(run: JobRun, previous: JobRun) -> bool:
    """Whether `run` still has the figures of the run before."""
    if run.figures_start is not None:
        return run.figures_start == previous.figures_start
    # The stock monitor's figures have no date. A round average can recur; any other was left over.
    return (
        run.average is not None and run.average == previous.average and run.average != round(run.average, 3)
    )


def _missing_before(record: Record, previous: Record | None) -> JobRun | None:
    """One run that stands for those between `previous` and `record`; None if there were none."""
    run = record.run
    count = run.number - 1 - record.reconnected - (previous.run.number if previous else 0)
    seconds = record.earlier - (previous.earlier + previous.run.seconds if previous else 0)
    if count <= 0 or seconds <= (SLACK_PER_RUN if previous else 0):
        return None
    earliest = previous.run.end if previous else run.first_start or run.start
    start = max(min(earliest, run.start - seconds), 0) if run.start else 0
    # Only a first run has a date of its own. Others are spread over the time in which they may have run.
    is_first = count == 1 and not previous and run.first_start
    end = start + seconds if is_first else max(run.start, start + seconds)
    missing = _on_unknown_gpus(run, NO_RECORD)
    models = set(filter(None, record.earlier_models[:count]))
    if len(models) == 1 and (kind := named_gpu(*models)).model:
        own = run.devices[0]
        kind = missing.devices[0] if (kind.model, kind.profile) == (own.model, own.profile) else kind
        missing = missing._replace(devices=(kind,) * len(run.devices))
    saved = record.committed - (previous.committed if previous else 0)
    # The CommittedTime in an epoch ad lacks the part that its own run's end commits.
    saved -= 0 if record.finished and record.source == EPOCH else run.committed
    return missing._replace(
        stands_for=count,
        number=run.number - 1,
        start=start,
        end=end,
        seconds=seconds,
        outcome=_outcome_by_counts(count, record, previous),
        exit_code=None,
        exit_signal=None,
        committed=min(saved, seconds) if saved > SLACK_PER_RUN else 0,
    )
