"""Adds a pool's, some files' or a search index's records to an archive. The caller commits them."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.ads.queries import COLLECTOR_TIMEOUT, Pool
from condor_gpu_monitor.pool.archive import coverage, states
from condor_gpu_monitor.pool.archive.demand import waiting_jobs
from condor_gpu_monitor.pool.archive.jobs import JobWriter
from condor_gpu_monitor.pool.archive.manifest import CoveredInterval, FileWarnings, Manifest, Schedd
from condor_gpu_monitor.pool.archive.sampling import sample_pool
from condor_gpu_monitor.pool.archive.schedds import HISTORY, ScheddRead, new_ads
from condor_gpu_monitor.pool.archive.store import Archive
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.files import each_file
from condor_gpu_monitor.pool.history.formats import JobAdParser
from condor_gpu_monitor.pool.history.job_ad import FINISHED
from condor_gpu_monitor.pool.history.records import SkipReason

if TYPE_CHECKING:
    from condor_gpu_monitor.pool.history.opensearch import Index

# A history that was empty this few seconds ago has not filled all its files since.
_NO_ROTATION_WITHIN = 3600


def add_sample(archive: Archive, pool: Pool) -> None:
    """Adds what each GPU is doing now, and which GPU jobs wait. The manifest records a failure."""
    try:
        sample = sample_pool(pool)
    except UserError as error:
        states.record_failure(archive.manifest, str(error))
        return
    listed = {str(location["name"]): location for location in sample.schedds}
    unlisted = [
        name for name, it in archive.manifest.schedds.items() if name not in listed and not it.is_retired
    ]
    own, asked = archive.manifest.pool, pool.known_collector()
    # Another pool's sample would record each of this one's machines as down. A renamed collector is no other.
    if own not in (None, asked) and unlisted and not listed.keys() & archive.manifest.schedds:
        raise UserError(
            f"{archive.folder} is the archive of the pool {own}, and {asked} lists none of its schedds. "
            "Give another folder with --archive, or if they are gone for good, `archive retire` them"
        )
    states.record_sample(
        archive, sample, waiting_jobs(listed, unlisted, min(pool.timeout, COLLECTOR_TIMEOUT))
    )


def add_from_pool(jobs: JobWriter, pool: Pool) -> None:
    """Adds what is new at each schedd of the pool. The manifest says which of them were silent, and why."""
    manifest = jobs.archive.manifest
    collector = pool.known_collector()
    try:
        locations, problems = pool.schedds()
    except UserError as error:
        locations, problems = [], [str(error)]
    listed = {str(location["name"]): location for location in locations}
    manifest.pool = collector if listed else manifest.pool or collector
    for name in {*listed, *(it.schedd for it in manifest.coverage if it.schedd)}:
        manifest.schedds.setdefault(name, Schedd())
    if not manifest.schedds:
        raise UserError(problems[0])
    for schedd in manifest.schedds.values():
        schedd.failure = problems[0] if problems else "the collector does not list it"
    questions = {
        name: partial(new_ads, location, jobs.attributes, manifest.schedds[name].watermarks)
        for name, location in listed.items()
    }

    def ads() -> Iterator[Ad]:
        for name, answer in ask_each(questions, pool.timeout):
            if isinstance(answer, Failure):
                manifest.schedds[name].failure = answer.cause
            elif isinstance(answer, ScheddRead):
                _record(manifest, name, answer)
            else:
                yield from answer

    jobs.add(ads(), is_live=True)
    manifest.updated = time.time()


def _record(manifest: Manifest, name: str, read: ScheddRead) -> None:
    before, start = manifest.schedds[name], None
    if not read.has_joined:
        reach = Coverage(Period())
        for source in read.starts:
            reach.add_start(name, source)
        is_whole = reach.whole_since() == -math.inf
        oldest = min([read.time, *(source.time for source in read.starts if source.source == FINISHED)])
        was_empty = before.read is not None and HISTORY not in before.watermarks
        if not (was_empty and (is_whole or abs(read.time - (before.read or 0)) < _NO_ROTATION_WITHIN)):
            start = CoveredInterval(name, oldest, read.time, from_first_job=is_whole, has_queue=True)
    coverage.record_read(manifest, name, read.time, start)
    manifest.schedds[name] = Schedd(read.watermarks, read.time)


def add_from_files(jobs: JobWriter, paths: Sequence[str]) -> Coverage:
    """Adds history files, and returns what they covered and lacked."""
    manifest, whole = jobs.archive.manifest, Coverage(Period())

    def ads() -> Iterator[Ad]:
        for path, own_ads, own in each_file(paths, JobAdParser((), jobs.attributes)):
            yield from (ad for _, ad in own_ads)
            if damaged := own.skipped.pop(SkipReason.DAMAGED, 0):
                own.notes.append(f"{path}: {SkipReason.DAMAGED.sentence(damaged)}")
            intervals = [it for found in own.intervals.values() for it in found]
            manifest.file_warnings.pop(os.path.abspath(path), None)
            if intervals and (own.gaps or damaged):
                times = min(it.first for it in intervals), max(it.last for it in intervals)
                manifest.file_warnings[os.path.abspath(path)] = FileWarnings(*times, own.gaps, own.notes)
            whole.merge(own)

    jobs.add(ads())
    coverage.record_files(manifest, whole)
    return whole


def add_from_index(jobs: JobWriter, index: Index) -> Iterator[None]:
    """Adds what is new in an index. It yields after each page, when the archive can be committed."""
    state = jobs.archive.manifest.state
    for ads, position in index.pages(jobs.attributes, state.get(index.url, {})):
        jobs.add(ads)
        state[index.url] = position
        yield
