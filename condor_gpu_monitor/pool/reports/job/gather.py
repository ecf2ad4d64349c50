"""Reads a job or a sweep from a pool or from files, with what the pool knows about it now."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import cached_property

from condor_gpu_monitor.common.attributes.reading import Detail, Gpu
from condor_gpu_monitor.common.errors import UserError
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
from condor_gpu_monitor.pool.reports.job.selection import SELECTION_ATTRIBUTES, Selection, Wanted, is_dagman
from condor_gpu_monitor.pool.reports.job.sweep import Sweep
from condor_gpu_monitor.pool.reports.job.waiting import why_waiting
from condor_gpu_monitor.pool.reports.sources import Sources


class JobSearch:
    """The wanted jobs, which are kept until `cleanup` closes. `notes` warn of what may be missing."""

    def __init__(self, sources: Sources, wanted: Wanted, cleanup: ExitStack) -> None:
        self._sources = sources
        self._history = history = sources.history(Period())
        self._in_files: dict[tuple[str | None, str | None], Gpu] = {}
        self.notes: list[str] = []
        history.pool.local_first = True
        if wanted.schedd and not history.files:
            history.pool.names = [wanted.schedd]
        schedds = history.pool.names if history.files else None
        self._jobs = Selection(wanted, self._fetch, self.notes, cleanup, schedds)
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
        job = Job(key, ads, self._slots.get(key.global_id))
        report = describe_job(job, lambda: self._known_gpus)
        self.notes += report.warnings
        if job.is_waiting and (cause := why_waiting(job, self._known_gpus, self._sources, self.notes)):
            others = [it for it in report["Advice"] if (cause.code, it["Code"]) != ("no-match", "no-run")]
            report["Advice"] = [cause.row(), *others]
        return report

    def sweep(self) -> Sweep:
        sweep = Sweep(self._jobs, self._slots, self._known_gpus, self.notes)
        job = sweep.first_waiting
        if job and (cause := why_waiting(job, self._known_gpus, self._sources, self.notes)):
            sweep.summary["Advice"].insert(0, cause.row())
        return sweep

    @cached_property
    def _known_gpus(self) -> KnownGpus:
        pool = self._sources.pool
        if not (self._sources.is_live or pool.collector):
            gpus = [OfferedGpu(model_name(gpu), gpu.memory_total) for gpu in self._in_files.values()]
            return KnownGpus([Offer([gpu], None) for gpu in gpus], "files")
        try:
            return KnownGpus(offers_of(pool.collector_slots(HAS_GPUS, OFFER_ATTRIBUTES)), "pool")
        except UserError as error:
            self.notes.append(f"the pool's GPUs are not known: {error}")
            return KnownGpus([], "pool")


def job_report(sources: Sources, job_id: str) -> tuple[JobReport, list[str]]:
    """One job's report, and its warnings. Of a sweep, it is the first job's."""
    with ExitStack() as cleanup:
        search = JobSearch(sources, Wanted.named(job_id), cleanup)
        report = search.first_job()
    if search.is_sweep:
        search.notes.append(f"this is only job {report['JobId']}, the first of {search.count:,}")
    return report, search.notes
