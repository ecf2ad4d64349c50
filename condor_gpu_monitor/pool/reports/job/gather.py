"""Reads a job or a sweep from a pool or from files, with what the pool knows about it now."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack

from condor_gpu_monitor.common.attributes.reading import Detail, Gpu
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.queries import HAS_GPUS
from condor_gpu_monitor.pool.allocation.shares import model_name
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.job.job import EXTRA_ATTRIBUTES, Job
from condor_gpu_monitor.pool.reports.job.report import JobReport, describe_job
from condor_gpu_monitor.pool.reports.job.request import (
    OFFER_ATTRIBUTES,
    KnownGpus,
    Offer,
    OfferedGpu,
    offers_of,
)
from condor_gpu_monitor.pool.reports.job.selection import SELECTION_ATTRIBUTES, Wanted, is_dagman, select
from condor_gpu_monitor.pool.reports.job.sweep import Sweep
from condor_gpu_monitor.pool.reports.job.waiting import lease_advice, no_match_advice, require_gpus_advice
from condor_gpu_monitor.pool.reports.sources import Sources


class JobSearch:
    """The wanted jobs, which are kept until `cleanup` closes. `notes` warn of what may be missing."""

    def __init__(self, sources: Sources, wanted: Wanted, cleanup: ExitStack) -> None:
        self._sources = sources
        self._history = history = sources.history(Period())
        self._in_files: dict[tuple[str | None, str | None], Gpu] = {}
        self._known: KnownGpus | None = None
        self.notes: list[str] = []
        history.pool.local_first = True
        if wanted.schedd and not history.files:
            history.pool.names = [wanted.schedd]
        schedds = history.pool.names if history.files else None
        self._jobs = cleanup.enter_context(select(wanted, self._fetch, self.notes, schedds))
        self.count, gaps = self._jobs.count(), list(dict.fromkeys(history.coverage.gaps))
        if not self.count:
            missing = wanted.not_found_in(", ".join(dict.fromkeys(history.coverage.sources)))
            raise UserError("; ".join([f"{missing}, or is older than its history reaches", *gaps]))
        self.notes += gaps
        self._first = key, ads = next(iter(self._jobs))
        self.is_sweep = self.count > 1 or key.cluster != wanted.cluster
        if wanted.proc is not None and any(map(is_dagman, ads)):
            self.notes.append(f"job {wanted.label} runs a DAG; give {wanted.cluster} for the DAG's jobs")
        machines = self._jobs.values("SELECT DISTINCT machine FROM ads WHERE machine NOTNULL")
        slots = sources.slots_if_any(self.notes, machines) if machines else None
        self._slots = {slot.global_job_id: slot for slot in slots or () if slot.global_job_id}

    def _fetch(self, constraint: str, clusters: Collection[int]) -> Iterator[Ad]:
        for job, ad in self._history.ads(constraint, [*EXTRA_ATTRIBUTES, *SELECTION_ATTRIBUTES], clusters):
            if isinstance(job.detail, Detail):
                for gpu in job.detail.devices:
                    self._in_files[gpu.uuid or job.last_host, gpu.id] = gpu
            yield ad

    def first_job(self) -> JobReport:
        key, ads = self._first
        slot = self._slots.get(key.global_id)
        job = Job(ads, slot)
        report = describe_job(key, job, slot, self._known_gpus)
        self.notes += report.warnings
        obstacles = self._obstacles(job)
        is_unmatched = any(it["Code"] == "no-match" for it in obstacles)
        report["Advice"] = obstacles + [
            it for it in report["Advice"] if not (is_unmatched and it["Code"] == "no-run")
        ]
        return report

    def sweep(self) -> Sweep:
        sweep = Sweep(self._jobs, self._slots, self._known_gpus(), self.notes)
        sweep.summary["Advice"][:0] = self._obstacles(sweep.first_waiting) if sweep.first_waiting else []
        return sweep

    def _obstacles(self, job: Job) -> list[Row]:
        """Advice on why a job waits in the queue."""
        if job.status != "idle" or not job.gpus:
            return []
        found = no_match_advice(job, self._known_gpus())
        if not found and self._sources.is_live:
            pool = self._sources.pool
            found = require_gpus_advice(pool, job.ad, self._known_gpus()) or lease_advice(
                pool, job.ad, self.notes
            )
        return [advice.row() for advice in found]

    def _known_gpus(self) -> KnownGpus:
        pool = self._sources.pool
        if self._known is None and not self._sources.is_live and not pool.collector:
            gpus = [OfferedGpu(model_name(gpu), gpu.memory_total) for gpu in self._in_files.values()]
            self._known = KnownGpus([Offer([gpu], None) for gpu in gpus], "files")
        elif self._known is None:
            self._known = KnownGpus([], "pool")
            try:
                self._known = KnownGpus(offers_of(pool.collector_slots(HAS_GPUS, OFFER_ATTRIBUTES)), "pool")
            except UserError as error:
                self.notes.append(f"the pool's GPUs are not known: {error}")
        return self._known


def job_report(sources: Sources, job_id: str) -> tuple[JobReport, list[str]]:
    """One job's report, and its warnings. Of a sweep, it is the first job's."""
    with ExitStack() as cleanup:
        search = JobSearch(sources, Wanted.named(job_id), cleanup)
        report = search.first_job()
    if search.is_sweep:
        search.notes.append(f"this is only job {report['JobId']}, the first of {search.count:,}")
    return report, search.notes
