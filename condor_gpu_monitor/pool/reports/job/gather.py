"""Finding a job or a sweep in a pool or in files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from condor_gpu_monitor.common.attributes.reading import Detail, Gpu
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.ads.offers import OFFER_ATTRIBUTES, Offer, OfferedGpu, offers_of
from condor_gpu_monitor.pool.ads.queries import HAS_GPUS
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.job.finding import EXTRA_ATTRIBUTES, FoundJob
from condor_gpu_monitor.pool.reports.job.report import JobReport, describe_job
from condor_gpu_monitor.pool.reports.job.selection import SELECTION_ATTRIBUTES, Wanted, is_dagman, select
from condor_gpu_monitor.pool.reports.job.sweep import KnownGpus, sum_up
from condor_gpu_monitor.pool.reports.job.waiting import lease_advice
from condor_gpu_monitor.pool.reports.shares import model_name
from condor_gpu_monitor.pool.reports.sources import Sources


class Search:
    """`notes` are warnings of what may be missing from the reports."""

    def __init__(self, sources: Sources, wanted: Wanted) -> None:
        self._sources, self._wanted = sources, wanted
        self._history = history = sources.history(Period())
        self._in_files: dict[tuple[str | None, str | None], Gpu] = {}
        self.notes: list[str] = []
        history.pool.local_first = True
        if wanted.schedd and not history.files:
            history.pool.names = [wanted.schedd]
        self.jobs = select(wanted, self._fetch, self.notes, history.pool.names if history.files else None)
        gaps = list(dict.fromkeys(history.coverage.gaps))
        if not self.jobs:
            missing = wanted.not_found_in(", ".join(dict.fromkeys(history.coverage.sources)))
            raise UserError("; ".join([f"{missing}, or is older than its history reaches", *gaps]))
        self.notes += gaps
        self._first_key, self._first = next(iter(self.jobs.items()))
        self.is_sweep = len(self.jobs) > 1 or self._first_key.cluster != wanted.cluster
        if wanted.proc is not None and is_dagman(self._first.latest):
            self.notes.append(f"job {wanted.label} runs a DAG; give {wanted.cluster} for the DAG's jobs")
        self._slots = self._running_slots()

    def _fetch(self, constraint: str) -> Iterator[Ad]:
        for job, ad in self._history.ads(constraint, [*EXTRA_ATTRIBUTES, *SELECTION_ATTRIBUTES]):
            if isinstance(job.detail, Detail):
                for gpu in job.detail.devices:
                    self._in_files[gpu.uuid or job.last_host, gpu.id] = gpu
            yield ad

    def _running_slots(self) -> dict[str, LiveSlot]:
        queued = (job for job in self.jobs.values() if job.latest.get("jobstatus") != 4)
        machines = set() if self._sources.files else set(filter(None, (job.running_on for job in queued)))
        slots = self._sources.slots_if_any(self.notes, machines) if machines else None
        return {slot.global_job_id: slot for slot in slots or () if slot.global_job_id}

    def first_job(self) -> JobReport:
        report = describe_job(self._first, self._slots.values())
        self.notes += report.warnings
        report["Advice"][:0] = self._on_leases([self._first])
        return report

    def sweep(self) -> Row:
        sweep = sum_up(self._wanted, self.jobs, self._slots, self._known_gpus(), self.notes)
        sweep["Advice"][:0] = self._on_leases(self.jobs.values())
        return sweep

    def _on_leases(self, jobs: Iterable[FoundJob]) -> list[Row]:
        """The first job that waits speaks for the rest."""
        idle = next((job.latest for job in jobs if job.latest.get("jobstatus") == 1), None)
        found = lease_advice(self._sources.pool, idle, self.notes) if idle and not self._sources.files else []
        return [{"Code": code, "Text": words, "Submit": setting} for code, words, setting in found]

    def _known_gpus(self) -> KnownGpus:
        pool = self._sources.pool
        if self._sources.files and not pool.collector:
            gpus = [OfferedGpu(model_name(gpu), gpu.memory_total) for gpu in self._in_files.values()]
            return KnownGpus([Offer([gpu], None) for gpu in gpus], "files")
        try:
            return KnownGpus(offers_of(pool.collector_slots(HAS_GPUS, OFFER_ATTRIBUTES)), "pool")
        except UserError as error:
            self.notes.append(f"the pool's GPUs are not known: {error}")
            return KnownGpus([], "pool")


def job_report(sources: Sources, job_id: str) -> tuple[JobReport, list[str]]:
    """One job's report, and its warnings. Of a sweep, it is the first job's."""
    search = Search(sources, Wanted.named(job_id))
    report = search.first_job()
    if search.is_sweep:
        search.notes.append(f"this is only job {report['JobId']}, the first of {len(search.jobs):,}")
    return report, search.notes
