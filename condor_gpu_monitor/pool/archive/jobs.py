"""The tables `ads` and `runs`. All of one job's ads are in one part, with the runs derived from them."""

from __future__ import annotations

import hashlib
import re
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec import json

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.attributes.declared import TIMELINE
from condor_gpu_monitor.common.attributes.reading import read
from condor_gpu_monitor.common.batching import batched
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.allocation.runs import COLUMNS, TIMELINES_IN_ROWS, json_scan, run_rows
from condor_gpu_monitor.pool.archive.manifest import Part
from condor_gpu_monitor.pool.archive.store import Archive
from condor_gpu_monitor.pool.history.job_ad import FINISHED, QUEUED, SOURCE_ATTRIBUTES, JobAd, source_values
from condor_gpu_monitor.pool.history.records import Record, SkipReason, global_id_of, read_record
from condor_gpu_monitor.pool.history.runs import each_run_once

# Runs that another release derived are derived again, so that a corrected rule corrects old months.
RULES = f"{__version__}-{hashlib.sha256(repr(COLUMNS).encode()).hexdigest()[:8]}"
PAGE_ADS = 20_000
MOST_BYTES = 100_000  # of one attribute's value, as JSON
KNOB = "GPU_MONITOR_ARCHIVE_ATTRIBUTES"
# Beside those that runs are derived from: what `report job` and `report policy` read, and common keys.
OTHER_ATTRIBUTES = """
    Cmd JobBatchName JobBatchId DAGManJobId DAGNodeName DAG_NodesDone DAG_NodesTotal TotalSubmitProcs
    HoldReason HoldReasonSubCode LastHoldReasonSubCode RequestCpus RequestMemory RequestDisk MemoryUsage
    CpusUsage RemoteUserCpu RemoteSysCpu SuccessCheckpointExitCode GPUsMinMemory GPUsMinCapability
    GPUsMaxCapability GPUsOccupancyAverageUsage GPUsTensorAverageUsage GPUsBandwidthAverageUsage
    GPUsErrorsUsage JobPrio InteractiveJob IsPilot RoutedFromJobId GlideinName GlideinClient
    VacateReasonSubCode
""".lower().split()
_SECRET = re.compile(r"env(ironment)?|args|arguments|.*(claimids?|password|secret|token|transferkey|cred\w*)")


class _Head(NamedTuple):
    """The columns of `ads` that are no attributes. In the files, each name begins with `ad_`."""

    job: str  # its GlobalJobId
    original: str | None  # that of the job which another schedd forwarded as this one
    source: int  # QUEUED, EPOCH or FINISHED
    number: float  # of the run
    began: float  # the job's first start, or 0
    recorded: float
    attributes: int  # how many it has
    attribute_list: int  # the index, in `Manifest.attribute_lists`, of those that were asked for
    is_whole: bool  # The job ran once, and this ad says all.
    skipped: str | None  # why it can't be counted

    @property
    def key(self) -> tuple[str, int, float]:
        """The same for all copies of one ad. A job has one ad in the queue at a time."""
        return self.job, self.source, 0 if self.source == QUEUED else self.number

    def beats(self, other: _Head) -> bool:
        """Whether it replaces another copy of one ad. An index's copy may have fewer attributes."""
        ranks = [(it.recorded, it.attributes, it.attribute_list) for it in (self, other)]
        return ranks[0] > ranks[1]


_HEAD_TYPES = "TEXT", "TEXT", "TINYINT", "DOUBLE", "BIGINT", "BIGINT", "SMALLINT", "INT", "BOOLEAN", "TEXT"
_HEAD = dict(zip((f"ad_{name}" for name in _Head._fields), _HEAD_TYPES))


class _Entry(NamedTuple):
    head: _Head
    ad: Ad | None = None  # None for one that is stored, and has not been fetched
    record: Record | SkipReason | None = None


def kept_attributes(of_the_site: str | None) -> list[str]:
    """The lower-case names of the job attributes that an update keeps, given the knob's value."""
    added = (of_the_site or "").replace(",", " ").split()
    for name in added:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name.lower() in _HEAD:
            raise UserError(f"{KNOB} has {name!r}, which is no name of a job attribute")
        if _SECRET.fullmatch(name.lower()):
            raise UserError(f"{KNOB} has {name}, which may hold secrets, so the archive never keeps it")
    return sorted({*SOURCE_ATTRIBUTES, *OTHER_ATTRIBUTES, *map(str.lower, added)})


def _entry(ad: Ad, attribute_list: int) -> _Entry | None:
    """None for an ad that doesn't tell of time on a GPU."""
    job = read(ad, JobAd)
    record = read_record(job)
    if record is None:
        return None
    source, recorded = job.source_and_time()
    number = job.shadow_starts
    is_whole = isinstance(record, Record) and source == FINISHED and record.run.number == 1
    if job.cluster is None and not job.global_job_id:
        # Only its content tells a job with no id from another.
        number, is_whole = -int(hashlib.sha256(repr(sorted(ad.items())).encode()).hexdigest()[:12], 16), False
    head = _Head(
        global_id_of(job),
        job.submitted_as,
        source,
        number,
        int(min(job.first_start or job.start, recorded)),
        int(recorded),
        len(ad),
        attribute_list,
        is_whole and not getattr(record, "forwarded", False),
        str(record) if isinstance(record, SkipReason) else None,
    )
    return _Entry(head, ad, record)


def _current(entries: Iterable[_Entry], is_live: bool) -> list[_Entry]:
    """Those of one job's ads that still count, of which the stored ones come first."""
    best: dict[tuple[str, int, float], _Entry] = {}
    for entry in entries:
        head = entry.head
        # What a schedd says now is the latest, even if the clock has been set back.
        if head.key not in best or head.beats(best[head.key].head) or (is_live and head.source == QUEUED):
            best[head.key] = entry
    found = list(best.values())
    if any(it.head.source == FINISHED for it in found):
        found = [it for it in found if it.head.source != QUEUED]
    return [it for it in found if it.head.is_whole][:1] or found


def _submitted(global_job_id: str) -> int:
    date = global_job_id.rpartition("#")[2]
    return int(date) if date.isascii() and date.isdigit() and len(date) < 12 else 0


class JobWriter:
    """Adds job ads to an archive. Adding an ad again, or after a later one of its run, changes nothing."""

    def __init__(self, archive: Archive, attributes: Sequence[str]) -> None:
        self.archive, self.attributes, self._database = archive, list(attributes), archive.database
        self.changed_jobs = 0
        self.refused: Counter[SkipReason] = Counter()  # ads that are not kept
        self._others = [name for name in attributes if name not in SOURCE_ATTRIBUTES]

    def add(self, ads: Iterable[Ad], is_live: bool = False) -> None:
        """Adds ads that were read with `attributes`. `is_live` says that they come from a schedd."""
        lists = self.archive.manifest.attribute_lists
        if self.attributes not in lists[-1:]:
            lists.append(self.attributes)
        values = ({**source_values(ad), **self._other_values(ad)} for ad in ads)
        entries = filter(None, (_entry(ad, len(lists) - 1) for ad in values))
        for page in batched(entries, PAGE_ADS):
            # It would pass for the schedd's own ad of the job.
            kept = [entry for entry in page if entry.record is not SkipReason.STARTD]
            self.refused[SkipReason.STARTD] += len(page) - len(kept)
            self._add_page(kept, is_live)
            if len(page) == PAGE_ADS:
                self.archive.merge_small_parts()

    def _other_values(self, ad: Ad) -> Ad:
        return {name: ad[name] for name in self._others if name in ad}

    def derive_again(self, parts: Iterable[Part]) -> None:
        """Derives the runs of these parts from their ads, by this release's rules."""
        for part in parts:
            pages, scan = -(-part.rows // PAGE_ADS), self.archive.scan("ads", [part])
            for page in range(pages):
                entries = self._fetch(scan, f"hash(ad_job) % {pages} = {page}")
                self._write(sorted(entries, key=lambda it: it.head.job))
            self.archive.remove_part(part)

    def _add_page(self, page: list[_Entry], is_live: bool) -> None:
        jobs: defaultdict[str, list[_Entry]] = defaultdict(list)
        parts: dict[str, Part] = {}
        for part, head in self._stored("ad_job", {name for it in page for name in it.head[:2] if name}):
            jobs[head.job].append(_Entry(head))
            parts[head.job] = part
        stored = {job: len(entries) for job, entries in jobs.items()}
        for entry in page:
            jobs[entry.head.job].append(entry)
        current = {job: _current(entries, is_live) for job, entries in jobs.items()}
        news = [it for entries in current.values() for it in entries if it.ad is not None]
        self.changed_jobs += len({it.head.job for it in news})
        # A forwarded job no longer counts once the job that it became is known.
        changed = {name for it in news for name in it.head[:2] if name in current}
        if kept := {it.head.key for job in changed for it in current[job] if it.ad is None}:
            holding = list({parts[job].number: parts[job] for job, *_ in kept}.values())
            self._name_jobs({job for job, *_ in kept})
            fetched = self._fetch(self.archive.scan("ads", holding), "ad_job IN (FROM named_jobs)")
            news += [it for it in fetched if it.head.key in kept]
        leaving: Counter[int] = Counter()
        for job in changed & parts.keys():
            leaving[parts[job].number] += stored[job]
        for part in [part for part in self.archive.parts("ads") if leaving[part.number]]:
            if leaving[part.number] == part.rows:
                self.archive.remove_part(part)
            else:
                self._name_jobs(job for job in changed if parts.get(job) is part)
                others = "{} NOT IN (FROM named_jobs)".format
                self.archive.rewrite([part], {"ads": others("ad_job"), "runs": others("global_job_id")})
        self._write(sorted(news, key=lambda it: it.head.job))

    def _fetch(self, scan: str, condition: str) -> list[_Entry]:
        ad = as_json(attributes_in(self._database, scan))
        rows = self._database.stream(f"SELECT {ad}, ad_attribute_list FROM {scan} WHERE {condition}")
        return list(filter(None, (_entry(json.decode(ad), index) for ad, index in rows)))

    def _name_jobs(self, names: Iterable[str]) -> None:
        self._database.execute(
            "CREATE OR REPLACE TABLE named_jobs AS SELECT unnest(?::JSON::TEXT[]) AS job",
            json.encode(list(names)).decode(),
        )

    def _stored(self, column: str, names: Collection[str]) -> list[tuple[Part, _Head]]:
        """The stored ads that have one of these GlobalJobIds in a column, each with its part."""
        dates = sorted(map(_submitted, names))
        parts = [
            part
            for part in self.archive.parts("ads")
            if bisect_left(dates, part.submitted[0]) < bisect_right(dates, part.submitted[1])
        ]
        if not parts:
            return []
        self._name_jobs(names)
        found = f"""SELECT file_index, {", ".join(_HEAD)} FROM {self.archive.scan("ads", parts)}
            WHERE {column} IN (FROM named_jobs)"""
        return [(parts[index], _Head(*head)) for index, *head in self._database.stream(found)]

    def _write(self, entries: Sequence[_Entry]) -> None:
        """Adds parts with all the ads of some jobs, which come in the order of their jobs."""
        records = [it.record for it in entries if isinstance(it.record, Record)]
        forwarded = {record.run.global_job_id for record in records if record.forwarded}
        ran_elsewhere = {head.original for _, head in self._stored("ad_original", forwarded)}
        runs = defaultdict(list)
        for run in each_run_once(records, Counter()):
            if run.global_job_id not in ran_elsewhere:
                runs[run.global_job_id].append(run)
        groups: defaultdict[tuple[str, bool], list[_Entry]] = defaultdict(list)
        for job, group in groupby(entries, lambda it: it.head.job):
            own = list(group)
            if job in forwarded and job not in runs:
                own[0] = own[0]._replace(head=own[0].head._replace(skipped=str(SkipReason.FORWARDED)))
            month = time.strftime("%Y-%m", time.gmtime(max(it.head.recorded for it in own)))
            groups[month, all(it.head.source != FINISHED for it in own)] += own
        manifest = self.archive.manifest
        for (month, is_open), own in groups.items():
            own.sort(key=lambda it: it.head.recorded)
            heads = [it.head for it in own]
            own_runs = [run for job in dict.fromkeys(head.job for head in heads) for run in runs.get(job, ())]
            in_ads = {it.head.job: it.ad.get(TIMELINE.key) for it in own if it.ad and it.head.is_whole}
            for run in own_runs:
                if run.timeline and run.timeline == in_ads.get(run.global_job_id):
                    # It would be two thirds of the run's size; see `create_with_timelines`.
                    run.timeline = ""
            rows = json_scan(self._database, "runs", map(json.encode, run_rows(own_runs)))
            dates = [_submitted(name) for head in heads for name in head[:2] if name]
            self.archive.add_part(
                {
                    "ads": _ad_rows(self._database, own),
                    "runs": f"SELECT * REPLACE (run + {manifest.next_run} AS run) FROM {rows}",
                },
                month,
                since=min([*(it.start for it in own_runs), *(it.began or it.recorded for it in heads)]),
                until=max([*(it.end for it in own_runs), heads[-1].recorded]),
                is_open=is_open,
                submitted=(min(dates), max(dates)),
                attribute_lists=tuple(sorted({head.attribute_list for head in heads})),
                rules=RULES,
                has_skipped=any(head.skipped for head in heads),
            )
            manifest.next_run += len(own_runs)


def _ad_rows(database: Database, entries: Sequence[_Entry]) -> str:
    """A query for the rows of `ads`. An attribute's cell is its value as JSON, so that it keeps its type."""
    encode = json.Encoder(enc_hook=str).encode

    def line(entry: _Entry) -> bytes:
        ad, head = entry.ad or {}, dict(zip(_HEAD, entry.head))
        whole = encode({**ad, **head})
        if len(whole) <= MOST_BYTES:
            return whole
        return encode({**{name: it for name, it in ad.items() if len(encode(it)) <= MOST_BYTES}, **head})

    names = sorted({name for entry in entries for name in entry.ad or ()})
    return "FROM " + database.json_scan("ads", map(line, entries), {**_HEAD, **dict.fromkeys(names, "JSON")})


def attributes_in(database: Database, scan: str) -> list[str]:
    """The attributes that some ad in the scanned files has."""
    return [name for name, *_ in database.rows(f"DESCRIBE FROM {scan}") if name not in _HEAD]


def create_with_timelines(archive: Archive, parts: Sequence[Part]) -> None:
    """Creates the macro `with_timelines`. Where a run's timeline is empty, its job's only ad has it."""
    ads = parts and archive.scan("ads", parts)
    if not ads or TIMELINE.key not in attributes_in(archive.database, ads):
        archive.database.execute(TIMELINES_IN_ROWS)
        return
    archive.database.execute(
        f"""CREATE MACRO with_timelines(relation) AS TABLE
        SELECT r.* REPLACE (if(timeline = '', coalesce(in_ad ->> '$', '?'), timeline) AS timeline)
        FROM query_table(relation) r
        LEFT JOIN (SELECT ad_job, {TIMELINE.key} AS in_ad FROM {ads} WHERE ad_is_whole)
            ON ad_job = if(timeline = '', global_job_id, NULL)"""
    )


def as_json(attributes: Iterable[str]) -> str:
    """An SQL expression for a row of `ads` as a JSON object, with those of the attributes that it has."""
    pairs = "".join(f""", '"{name}":' || "{name}"::TEXT""" for name in attributes)
    return f"'{{' || concat_ws(',', NULL{pairs}) || '}}'"


def stored_ads(database: Database, scan: str, condition: str = "true") -> Iterator[Ad]:
    """The ads of the scanned files' rows that meet an SQL condition."""
    query = f"SELECT {as_json(attributes_in(database, scan))} FROM {scan} WHERE {condition}"
    return (json.decode(ad) for (ad,) in database.stream(query))
