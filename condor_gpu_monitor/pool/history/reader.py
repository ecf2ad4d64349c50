"""A history to report on: saved files, or a pool's schedds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

from condor_gpu_monitor.common.attributes.reading import read
from condor_gpu_monitor.common.batching import batched
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad, Constraint
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.history.coverage import Coverage, Period, SourceStart
from condor_gpu_monitor.pool.history.files import BATCH_ADS, file_ads, file_records
from condor_gpu_monitor.pool.history.formats import JobAdParser
from condor_gpu_monitor.pool.history.job_ad import ATTRIBUTES, SOURCE_ATTRIBUTES, JobAd
from condor_gpu_monitor.pool.history.records import Record, read_record
from condor_gpu_monitor.pool.history.run import JobRun, schedd_of
from condor_gpu_monitor.pool.history.runs import Converted, Keyed, each_job_once, keyed
from condor_gpu_monitor.pool.history.schedds import HELD_A_GPU, job_ads
from condor_gpu_monitor.pool.history.timing import VACATING


class JobHistory:
    """Reads `files` if there are any, else `pool`. `coverage` is final once it has been read through."""

    def __init__(
        self, files: Sequence[str], pool: Pool, period: Period, constraint: Constraint | None = None
    ) -> None:
        self.files, self.pool, self.period, self.constraint = (
            list(dict.fromkeys(files)),
            pool,
            period,
            constraint,
        )
        self.coverage = Coverage(period)

    def converted_jobs(
        self,
        convert: Callable[[Iterable[JobRun]], Converted],
        extra: Sequence[str] = (),
        shortcut: Callable[[JobAd, Period], Converted | None] | None = None,
    ) -> Iterator[Converted]:
        """What `convert` makes of each job's runs that touch the period or have no dates.

        Several processes may call it. Runs that the options leave out aren't `selected`, and each run's
        `extra` has the values of the job attributes named here. A `shortcut` may give the result for a
        selected job that ran once from its ad alone, or else None.
        """
        since, until = self.period

        def in_period(runs: Iterable[JobRun]) -> Converted:
            return convert([run for run in runs if not run.start or (since < run.end and run.start < until)])

        names = [name.lower() for name in extra]
        theirs = [*names, *(self.constraint.attributes if self.constraint else ())]
        chosen = convert if self.period == Period() else in_period
        to_records = partial(
            self._to_records, extra=names, convert=chosen, shortcut=None if extra else shortcut
        )
        if self.files:
            records = file_records(
                self.files, JobAdParser(SOURCE_ATTRIBUTES, theirs), self.coverage, to_records
            )
        else:
            records = to_records(self.gpu_job_ads(_union(theirs, SOURCE_ATTRIBUTES), names), self.coverage)
        yield from each_job_once(records, chosen, self.coverage.skipped)
        self.finish()

    @property
    def has_all_schedds(self) -> bool:
        """Whether it reads the schedds that `--name` leaves out, too."""
        return bool(self.files)

    def finish(self) -> None:
        """Completes `coverage`, once all ads have been read."""
        coverage = self.coverage
        if self.constraint and coverage.intervals:
            coverage.notes += [
                f'no job ad has the attribute {name}, which the constraint names; text needs quotes: "{name}"'
                for name in self.constraint.references
                if name.lower() not in coverage.attributes
            ]
        if self.has_all_schedds and self.pool.names:
            self._keep_named_schedds()
        elif self.pool.leaves_out_schedds:
            coverage.unnamed = Coverage(self.period)
        coverage.finish()

    def is_named(self, schedd: str) -> bool:
        return any(f"{schedd}.".lower().startswith(f"{name}.".lower()) for name in self.pool.names)

    def _keep_named_schedds(self) -> None:
        intervals = self.coverage.intervals
        named = {key: found for key, found in intervals.items() if self.is_named(key[0])}
        if not named:
            known = ", ".join(sorted({schedd for schedd, _ in intervals if schedd})) or "none"
            raise UserError(
                f"the files have no job of {', '.join(self.pool.names)}; they have jobs of {known}"
            )
        self.coverage.intervals = named
        if len(named) < len(intervals):
            self.coverage.unnamed = unnamed = Coverage(self.period)
            unnamed.intervals = {key: found for key, found in intervals.items() if key not in named}
            unnamed.finish()

    def gpu_job_ads(self, attributes: list[str], extra: Sequence[str]) -> Iterator[tuple[JobAd, Ad]]:
        """The period's ads with these attributes, of which the user has named the `extra` ones."""
        return self._schedd_ads(HELD_A_GPU, attributes, find_starts=True)

    def _to_records(
        self,
        ads: Iterable[tuple[JobAd, Ad]],
        coverage: Coverage,
        extra: Sequence[str],
        convert: Callable[[Iterable[JobRun]], object],
        shortcut: Callable[[JobAd, Period], object] | None,
    ) -> Iterator[Keyed]:
        constraint, by_name = self.constraint, bool(self.has_all_schedds and self.pool.names)
        for batch in batched(ads, BATCH_ADS):
            records, usual = [], []
            for job, ad in batch:
                if constraint:
                    coverage.attributes.update(filter(ad.__contains__, constraint.attributes))
                # The others' runs are read too, since they may have been on a leased or shared GPU.
                selected = (not by_name or self.is_named(schedd_of(job.global_job_id or ""))) and (
                    not constraint or constraint.selects(ad)
                )
                if selected and shortcut and (converted := shortcut(job, self.period)) is not None:
                    usual.append((hash(job.global_job_id), None, True, converted))
                    continue
                record = read_record(job, selected, tuple(map(ad.get, extra)) if extra else ())
                if isinstance(record, Record):
                    records.append(record)
                elif record and selected and self._may_touch_period(job):
                    coverage.skipped[record] += 1
            yield from usual
            yield from [keyed(record, convert) for record in records]

    def _may_touch_period(self, job: JobAd) -> bool:
        since, until = self.period
        written = job.source_and_time()[1]
        return not 0 < written <= since and min(job.first_start or job.start, written) < until

    def ads(
        self, of_schedds: str, extra: Sequence[str], clusters: Collection[int] = ()
    ) -> Iterator[tuple[JobAd, Ad]]:
        """All the files' ads, or those of the schedds' that the expression `of_schedds` selects.

        If it selects only jobs of some clusters and of their DAGs, then `clusters` may name those, for speed.
        """
        if self.files:
            return file_ads(self.files, JobAdParser((), [*extra, *ATTRIBUTES]), self.coverage)
        return self._schedd_ads(of_schedds, _union(extra, ATTRIBUTES), find_starts=False)

    def _schedd_ads(
        self, constraint: str, attributes: list[str], find_starts: bool
    ) -> Iterator[tuple[JobAd, Ad]]:
        coverage = self.coverage
        locations, missing = self.pool.schedds()
        questions = {
            str(location["name"]): partial(
                job_ads, location, constraint, attributes, self.period.since - VACATING, find_starts
            )
            for location in locations
        }
        failures: dict[str, str] = {}
        answered = set()
        for name, answer in ask_each(questions, self.pool.timeout):
            if isinstance(answer, Failure):
                what = "answered only in part" if name in answered else "did not answer"
                failures[name] = f"the schedd {name} {what}: {answer.cause}"
                continue
            answered.add(name)
            if isinstance(answer, SourceStart):
                coverage.add_start(name, answer)
            else:
                yield from ((read(ad, JobAd), ad) for ad in answer)
        if not answered:
            raise UserError("; ".join([*failures.values(), *missing]))
        coverage.sources += [f"schedd {name}" for name in sorted(answered)]
        coverage.gaps += [*missing, *(failures[name] for name in sorted(failures))]


def _union(theirs: Iterable[str], ours: Iterable[str]) -> list[str]:
    """The attribute names in either, each once whatever its case."""
    return list({name.lower(): name for name in (*theirs, *ours)}.values())
