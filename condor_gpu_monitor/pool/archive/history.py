"""The archive as a report's history, with whatever is newer from the pool."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager

from msgspec import json

from condor_gpu_monitor.common.attributes.reading import read
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad, Constraint
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.allocation.database import Database, temporary_database
from condor_gpu_monitor.pool.allocation.leases import Outage
from condor_gpu_monitor.pool.allocation.runs import COLUMNS, attribute_json
from condor_gpu_monitor.pool.archive import jobs, states
from condor_gpu_monitor.pool.archive.coverage import add_intervals, schedd_coverages
from condor_gpu_monitor.pool.archive.jobs import KNOB, RULES, JobWriter, as_json, attributes_in, stored_ads
from condor_gpu_monitor.pool.archive.manifest import Part
from condor_gpu_monitor.pool.archive.store import Archive
from condor_gpu_monitor.pool.archive.update import add_from_pool, add_sample
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.job_ad import QUEUED, JobAd
from condor_gpu_monitor.pool.history.reader import JobHistory
from condor_gpu_monitor.pool.history.records import SkipReason, global_id_of
from condor_gpu_monitor.pool.history.run import schedd_of

FEW_ADS = 1000
_NO_RUNS = f"(SELECT {', '.join(f'NULL::{kind} AS {it}' for it, kind in COLUMNS.items())} LIMIT 0)"
_IN_PERIOD = "NOT (0 < ad_recorded AND ad_recorded <= ?) AND ad_began < ?"


class ArchiveHistory(JobHistory):
    """Reads the archive in `folder`, and with `asks_pool` also what its last update could not know."""

    archive: Archive  # from `create_runs` on
    _has_sampled = False

    def __init__(
        self, folder: str, pool: Pool, period: Period, constraint: Constraint | None, asks_pool: bool
    ) -> None:
        super().__init__((), pool, period, constraint)
        self.folder, self._asks_pool = folder, asks_pool

    @property
    def has_all_schedds(self) -> bool:
        return True

    def create_runs(self, database: Database, attributes: Sequence[str]) -> bool:
        """Creates the view `runs`, and completes `coverage`. Returns whether the runs are few."""
        names = [name.lower() for name in attributes]
        self._open(database, attributes)
        stale = [part for part in self.archive.parts("ads", self.period) if part.rules != RULES]
        JobWriter(self.archive, ()).derive_again(stale)
        parts = self.archive.parts("ads", self.period)
        named = [it.name for it in schedd_coverages(self.archive.manifest) if self.is_named(it.name)]
        database.set_variable("named_schedds", "TEXT[]", named)
        is_named = "list_contains(getvariable('named_schedds'), {})".format if self.pool.names else None
        runs = self.archive.scan("runs", parts) if parts else _NO_RUNS
        selected, values, join_runs, join_ads = "true", "NULL::TEXT[]", "", ""
        if parts and (names or self.constraint):
            self._choose_jobs(self.archive.scan("ads", parts), names)
            selected, values = "is_chosen", "chosen_values"
            join_runs = "JOIN chosen_jobs ON chosen_job = global_job_id"
            join_ads = "JOIN chosen_jobs ON chosen_job = ad_job"
        of_runs = f"{selected} AND {is_named('schedd') if is_named else 'true'}"
        database.execute(
            f"""CREATE VIEW runs AS SELECT r.*
            REPLACE (coalesce({of_runs}, false) AS selected, {values} AS attributes)
            FROM {runs} r {join_runs}"""
        )
        jobs.create_with_timelines(self.archive, parts)
        if with_skipped := [part for part in parts if part.has_skipped]:
            of_ads = is_named("split_part(ad_job, '#', 1)") if is_named else "true"
            self._count_skipped(
                f"{self.archive.scan('ads', with_skipped)} {join_ads}", f"{selected} AND {of_ads}"
            )
        self._add_coverage()
        self.finish()
        return sum(part.rows for part in parts) <= FEW_ADS

    def samples(self) -> states.SampleLog:
        """The log of the GPUs' samples, after a new one if the period needs it. Call `create_runs` first."""
        last = states.SampleLog.of(self.archive.manifest).last
        if self._asks_pool and last and last < self.period.until and not self._has_sampled:
            self._has_sampled = True
            add_sample(self.archive, self.pool)
        return states.SampleLog.of(self.archive.manifest)

    def outages(self) -> list[Outage]:
        """The times at which a machine was down, or a GPU offline or in quarantine."""
        lost = self.samples().discard_sentences("gpu_states", self.period)
        self.coverage.gaps += [f"{it}, so leases may be charged for GPUs that were down" for it in lost]
        return states.outages(self.archive, self.period)

    def _open(self, database: Database, attributes: Sequence[str]) -> None:
        self.archive = archive = database.cleanup.enter_context(closing(Archive(self.folder, database)))
        asked = [*attributes, *(self.constraint.references if self.constraint else ())]
        lists = archive.manifest.attribute_lists
        schedds = [it for it in schedd_coverages(archive.manifest) if not it.is_retired]
        self.coverage.sources.append(f"the archive {self.folder}")
        if self._asks_pool and min((it.until for it in schedds), default=0) < self.period.until:
            own = lists[-1] if lists else jobs.kept_attributes(None)
            whole_pool = Pool(self.pool.collector, (), self.pool.timeout)
            add_from_pool(JobWriter(archive, sorted({*own, *map(str.lower, asked)})), whole_pool)
            self.coverage.sources.append("the pool")
        for name in asked:
            self._check_kept(name)

    def _check_kept(self, name: str) -> None:
        """Refuses an attribute that some of the period's jobs may have had, and that was not kept."""
        lists = self.archive.manifest.attribute_lists
        lacking = {index for index, names in enumerate(lists) if name.lower() not in names}
        parts = [it for it in self.archive.parts("ads", self.period) if lacking & set(it.attribute_lists)]
        query = "FROM {} WHERE list_contains({}, ad_attribute_list) AND {} LIMIT 1".format
        if parts and self.archive.database.rows(
            query(self.archive.scan("ads", parts), sorted(lacking), _IN_PERIOD), *self.period.finite()
        ):
            raise UserError(
                f"the archive does not keep the attribute {name} for all these jobs. Add it to {KNOB} and "
                f'load the history files again, or give --no-archive. Text needs quotes: "{name}"'
            )

    def _choose_jobs(self, scan: str, names: Sequence[str], constraint: Constraint | None = None) -> None:
        """Creates the table `chosen_jobs`: whether each job is selected, and its named attributes."""
        database, constraint = self.archive.database, constraint or self.constraint
        asked = {*names, *(constraint.attributes if constraint else ())}
        present = [name for name in attributes_in(database, scan) if name in asked]
        self.coverage.attributes.update(present)
        # The latest ad speaks for its job. Python sees each combination of values only once.
        columns = f"ad_job, {as_json(present)} AS ad"
        database.execute(
            f"""CREATE OR REPLACE TEMP TABLE asked AS SELECT {columns} FROM {scan} WHERE ad_is_whole
            UNION ALL SELECT {columns} FROM {scan} WHERE NOT ad_is_whole
            QUALIFY row_number() OVER (PARTITION BY ad_job ORDER BY ad_number DESC, ad_source DESC) = 1"""
        )

        def lines() -> Iterator[bytes]:
            for (source,) in database.stream("SELECT DISTINCT ad FROM asked"):
                ad = json.decode(source)
                values = [attribute_json(ad.get(name)) for name in names] or None
                is_chosen = not constraint or constraint.selects(ad)
                yield json.encode({"ad": source, "is_chosen": is_chosen, "chosen_values": values})

        types = {"ad": "TEXT", "is_chosen": "BOOLEAN", "chosen_values": "TEXT[]"}
        database.execute(
            f"""CREATE OR REPLACE TABLE chosen_jobs AS SELECT ad_job AS chosen_job, is_chosen, chosen_values
            FROM asked JOIN {database.json_scan("choices", lines(), types)} USING (ad); DROP TABLE asked"""
        )

    def _count_skipped(self, ads: str, selected: str) -> None:
        query = (
            f"SELECT ad_skipped, count(*) FROM {ads} WHERE ad_skipped NOTNULL AND {selected} AND {_IN_PERIOD}"
        )
        for reason, count in self.archive.database.rows(f"{query} GROUP BY ALL", *self.period.finite()):
            self.coverage.skipped[SkipReason(reason)] += count

    def _add_coverage(self) -> None:
        manifest, coverage = self.archive.manifest, self.coverage
        schedds = schedd_coverages(manifest)
        add_intervals(coverage, schedds)
        self._gaps_of_others: list[str] = []
        for schedd in schedds:
            gaps = (
                coverage.gaps if not self.pool.names or self.is_named(schedd.name) else self._gaps_of_others
            )
            gaps += schedd.gap_sentences(self.period)
        for file in manifest.file_warnings.values():
            if file.since <= self.period.until and self.period.since <= file.until:
                coverage.gaps += file.gaps
                coverage.notes += file.notes
        if not schedds and manifest.parts:
            coverage.gaps.append("the archive's jobs are from a search index, which may lack some")

    def finish(self) -> None:
        super().finish()
        if self.coverage.unnamed:
            self.coverage.unnamed.gaps += self._gaps_of_others

    def gpu_job_ads(self, attributes: list[str], extra: Sequence[str]) -> Iterator[tuple[JobAd, Ad]]:
        with temporary_database() as database:
            self._open(database, extra)
            if parts := self.archive.parts("ads", self.period):
                yield from (
                    (read(ad, JobAd), ad) for ad in stored_ads(database, self.archive.scan("ads", parts))
                )
            self._add_coverage()

    def ads(
        self, of_schedds: str, extra: Sequence[str], clusters: Collection[int] = ()
    ) -> Iterator[tuple[JobAd, Ad]]:
        """The pool's ads, which are whole and new, and then those that only the archive still has."""
        seen, answered = set(), set[str]()
        if self._asks_pool:
            try:
                for job, ad in super().ads(of_schedds, extra):
                    seen.add(hash((global_id_of(job), job.source_and_time()[0], job.shadow_starts)))
                    yield job, ad
                answered = {name.removeprefix("schedd ") for name in self.coverage.sources}
            except UserError as error:
                self.coverage.gaps.append(f"only the archive was read, because {error}")
        # On an access point, a job's id is that of its own schedd.
        is_local = bool(answered) and self.pool.local_first and not self.pool.names
        self.coverage.sources.append(f"the archive {self.folder}")
        with self._stored(of_schedds, clusters) as ads:
            for ad in ads:
                job = read(ad, JobAd)
                schedd, source = schedd_of(job.global_job_id or ""), job.source_and_time()[0]
                if (
                    hash((global_id_of(job), source, job.shadow_starts)) not in seen
                    and (source != QUEUED or schedd not in answered)
                    and (schedd in answered if is_local else not self.pool.names or self.is_named(schedd))
                ):
                    yield job, ad

    @contextmanager
    def _stored(self, expression: str, clusters: Collection[int]) -> Iterator[Iterator[Ad]]:
        """The stored ads of these clusters and their DAGs, or else those that the expression selects."""
        with temporary_database() as database, closing(Archive(self.folder, database)) as archive:
            self.archive = archive
            parts: list[Part] = archive.parts("ads")
            if not parts:
                yield iter(())
                return
            scan = archive.scan("ads", parts)
            if clusters:
                forms = {"clusterid": "'{}'", "dagmanjobid": "'{}'", "jobbatchid": "'\"{}.0\"'"}
                tests = [
                    f"{name}::TEXT IN ({', '.join(forms[name].format(int(it)) for it in clusters)})"
                    for name in attributes_in(database, scan)
                    if name in forms
                ]
                yield stored_ads(database, scan, " OR ".join(tests) or "false")
            else:
                self._choose_jobs(scan, (), Constraint([expression]))
                yield stored_ads(
                    database, scan, "ad_job IN (SELECT chosen_job FROM chosen_jobs WHERE is_chosen)"
                )
