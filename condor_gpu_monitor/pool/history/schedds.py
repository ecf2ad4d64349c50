"""Job ads from a schedd's queue, history and epoch history, and how far back those reach."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import classad2
import htcondor2

from condor_gpu_monitor.common.attributes.reading import number
from condor_gpu_monitor.pool.ads.classads import Ad, from_classad
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.history.coverage import CAP_KNOB, FIRST_CLUSTERS, FIRST_PROCS, SourceStart
from condor_gpu_monitor.pool.history.job_ad import EPOCH, FINISHED, QUEUED

# It selects some other jobs too, since a request may be an expression that has no value without a slot.
HELD_A_GPU = (
    '((GpusProvisioned ?: RequestGpus) > 0 || AssignedGPUs != "" || (isUndefined(GpusProvisioned) '
    '&& !isInteger(RequestGpus) && regexp("TARGET|Total", unparse(RequestGpus), "i"))) '
    "&& (JobCurrentStartDate > 0 || JobStartDate > 0 || RemoteWallClockTime > 0 || JobStatus == 4)"
)
RUNNING = "(JobStatus == 2 || JobStatus == 6 || JobStatus == 7)"
# Up to this cap on a query, we count every ad to see if it was reached. Above it, we count one in SAMPLE.
COUNT_UP_TO, SAMPLE = 200_000, 101
BATCH_ADS = 1000
QUEUE_TIMEOUT = 30.0
# A scan backwards may end after this many ads that are older than the period. Epoch ads are in order, but a
# job that was left in the queue is recorded late, with old dates.
OLDER_ADS = {FINISHED: 2000, EPOCH: 10}

_FIRST_JOBS = f"(ClusterId <= {FIRST_CLUSTERS} && ProcId <= {FIRST_PROCS})"
_TIME = {FINISHED: "EnteredCurrentStatus", EPOCH: "EpochWriteDate"}
_ID_AND_TIME = ["ClusterId", "ProcId", *_TIME.values()]


def queue_ads(location: Ad, constraint: str, attributes: list[str]) -> Iterator[list[Ad]]:
    """Batches of the ads in the queue of the schedd whose own ad is `location`."""
    # A schedd adds ServerTime to a query's ads only when it is asked to.
    ads, now = connect(location).query(constraint, attributes), int(time.time())
    for batch in batches(ads, attributes):
        yield [{"servertime": now, **ad} for ad in batch]


def ask_queues(
    locations: Iterable[Ad], query: Callable[[Ad], Iterable[list[Ad]]], timeout: float, silent: dict[str, str]
) -> Iterator[Ad]:
    """The ads that `query` gives for each schedd. `silent` gains a warning, by name, for each that fails."""
    questions = {location["name"]: partial(query, location) for location in locations}
    for name, answer in ask_each(questions, min(timeout, QUEUE_TIMEOUT)):
        if isinstance(answer, Failure):
            silent[name] = f"the schedd {name} did not answer: {answer.cause}"
        else:
            yield from answer


def whole_ads(location: Ad, constraint: str) -> list[classad2.ClassAd]:
    """Jobs in the queue with all their attributes and expressions, as matchmaking sees them."""
    return list(connect(location).query(constraint))


def job_ads(
    location: Ad, constraint: str, attributes: list[str], since: float, find_starts: bool
) -> Iterator[list[Ad] | SourceStart]:
    """Batches of the ads that `constraint` selects, of jobs that were queued or recorded after `since`.

    With `find_starts`, it also finds how far back the histories reach, which may take further scans.
    """
    schedd, since = connect(location), int(max(since, 0))
    history = History(schedd.history, FINISHED, constraint)
    epochs = History(schedd.jobEpochHistory, EPOCH, constraint)
    seen: set[str] = set()
    first_starts = [since]

    def noted(found: Iterator[list[Ad]]) -> Iterator[list[Ad]]:
        for batch in found:
            seen.update(str(ad.get("globaljobid")) for ad in batch)
            restarted = (ad for ad in batch if ad.get("numshadowstarts", 1) != 1)
            first_starts.extend(int(number(ad.get("jobstartdate")) or 0) for ad in restarted)
            yield batch

    # The queue comes first: a job that leaves it meanwhile is then seen twice rather than never.
    yield from noted(queue_ads(location, constraint, attributes))
    yield queue_start(schedd) if find_starts else SourceStart(QUEUED, time.time(), [(None, 0)])

    # Any number of old jobs may leave the queue at once, and hide newer ones behind them. So the scan of the
    # history ends early only if it has found every job that the epoch history has in the period.
    ran = (
        epochs.scan(since, ["GlobalJobId"])
        if epochs.stop_before(since) and history.stop_before(since)
        else []
    )
    ads = history.scan(since, attributes)
    if {ad.get("GlobalJobId") for ad in ran} - seen - {ad.get("GlobalJobId") for ad in ads}:
        history.stop = None
        ads = history.scan(since, attributes)
    yield from noted(batches(ads, attributes))

    # A restarted job's older runs say what the sums in its newer ads are made of.
    epochs.stop_before(min(first_starts))
    yield from batches(epochs.scan(min(first_starts), attributes), attributes)
    for source in (history, epochs) if find_starts else ():
        yield from source.start(cap(location))


def queue_start(schedd: Any) -> SourceStart:
    """The present time, with those of the schedd's first jobs that are still queued."""
    first_jobs = schedd.query(_FIRST_JOBS, _ID_AND_TIME)
    return SourceStart(QUEUED, time.time(), [(None, 0), *map(_job_id, first_jobs)])


class History:
    """A schedd's history or epoch history. A query scans it from its newest ad backwards."""

    def __init__(self, method: Callable[..., list[Any]], source: int, constraint: str) -> None:
        self._method, self._source, self.clock, self._constraint = method, source, _TIME[source], constraint
        self.stop: classad2.ClassAd | None = None  # the ad at which scans end

    def query(self, constraint: str, attributes: list[str], **options: Any) -> list[Any]:
        try:
            return self._method(constraint, attributes, **options)
        except Exception as error:
            if self._source == EPOCH and "undefined in remote configuration" in str(error):
                return []
            raise

    def stop_before(self, start: int) -> bool:
        """Makes scans end at an ad from well before the time `start`, and returns whether there is one."""
        enough = OLDER_ADS[self._source]
        ads = self.query(f"{self.clock} < {start}", _ID_AND_TIME, match=enough) if start > 0 else []
        self.stop = ads[-1] if len(ads) >= enough else None
        return self.stop is not None

    def scan(self, start: int, attributes: list[str]) -> list[Any]:
        """The selected ads that were recorded from the time `start` on."""
        last = None
        if self.stop is not None:
            terms = [
                f"{it} =?= {number(self.stop.get(it)) or 0}" for it in ("ClusterId", "ProcId", self.clock)
            ]
            last = classad2.ExprTree(" && ".join(terms))
        return self.query(f"({self._constraint}) && {self.clock} >= {start}", attributes, since=last)

    def start(self, cap: int) -> Iterator[SourceStart]:
        """The oldest ad that a scan reaches, if any. Jobs without GPUs count, since they fill the files."""
        if self.stop is not None:
            yield SourceStart(self._source, self.stop[self.clock], [(None, 0)])
            return
        if cap <= COUNT_UP_TO:
            ads = self.query("true", _ID_AND_TIME)
            is_capped = len(ads) >= cap
        else:
            ads = self.query(f"(ClusterId + ProcId) % {SAMPLE} == 0", _ID_AND_TIME)
            is_capped = len(ads) * SAMPLE >= 0.95 * cap
            older = f"{self.clock} <= {int(ads[-1].get(self.clock, 0))}" if ads else "true"
            ads = self.query(f"{older} || {_FIRST_JOBS}", _ID_AND_TIME)
        if ads and (oldest := number(ads[-1].get(self.clock))):
            jobs = [(None, 0.0)] if is_capped else [_job_id(ad) for ad in reversed(ads)]
            first_jobs = [job for job in jobs[1:] if (job[0] or 0) <= FIRST_CLUSTERS]
            yield SourceStart(self._source, oldest, [jobs[0], *first_jobs], cap if is_capped else None)


def _job_id(ad: classad2.ClassAd) -> tuple[float | None, float]:
    return number(ad.get("ClusterId")), number(ad.get("ProcId")) or 0


def connect(location: Ad) -> Any:
    """The bindings' `Schedd` for the schedd whose own ad is `location`."""
    return htcondor2.Schedd(_location(location))


def _location(ad: Ad) -> Any:
    names = "Name", "MyAddress", "CondorVersion"
    return classad2.ClassAd({"MyType": "Scheduler", **{name: ad.get(name.lower(), "") for name in names}})


def batches(ads: list[Any], attributes: list[str]) -> Iterator[list[Ad]]:
    """Converts the ads, and empties the list on the way to free their memory."""
    while ads:
        batch, ads[-BATCH_ADS:] = ads[-BATCH_ADS:], []
        yield [from_classad(ad, attributes) for ad in batch]


def cap(location: Ad) -> int:
    """The most ads that the schedd reads for one query. It doesn't say when it has stopped there."""
    try:
        value = number(classad2.ExprTree(htcondor2.RemoteParam(_location(location))[CAP_KNOB]).eval())
    except Exception:
        value = None
    version = re.search(r"\d+", str(location.get("condorversion")))
    return int(value or (2_000_000_000 if version and int(version[0]) >= 25 else 50_000))
