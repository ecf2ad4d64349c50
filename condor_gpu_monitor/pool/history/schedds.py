"""Job ads from a schedd's queue, history and epoch history, and how far back those reach."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import classad2
import htcondor2

from condor_gpu_monitor.common.attributes.reading import number
from condor_gpu_monitor.pool.ads.classads import Ad, from_classad
from condor_gpu_monitor.pool.history.coverage import FIRST_CLUSTERS
from condor_gpu_monitor.pool.history.job_ad import EPOCH, FINISHED, QUEUED

# Only a first sieve: a request may be an expression that has no value without a slot.
HELD_A_GPU = (
    '((GpusProvisioned ?: RequestGpus) > 0 || AssignedGPUs != "" || (isUndefined(GpusProvisioned) '
    '&& !isInteger(RequestGpus) && regexp("TARGET|Total", unparse(RequestGpus), "i"))) '
    "&& (JobCurrentStartDate > 0 || JobStartDate > 0 || RemoteWallClockTime > 0)"
)
RUNNING = "(JobStatus == 2 || JobStatus == 6 || JobStatus == 7)"
FIRST_JOB = "(ClusterId == 1 && ProcId == 0)"
CAP_KNOB = "HISTORY_HELPER_MAX_HISTORY"
# Up to this cap, a census counts every ad. Above it, one in SAMPLE.
COUNT_UP_TO = 200_000
SAMPLE = 101
BATCH = 1000
# A job that was left in the queue is recorded late, with old dates, and may no longer show that it was left.
# So a scan of the history ends only after this many older ads. Epoch ads are in order.
OLDER_ADS = {FINISHED: 2000, EPOCH: 10}
NOT_LEFT_IN_QUEUE = 'member(unparse(LeaveJobInQueue), {"false", ""})'

_TIME = {FINISHED: "EnteredCurrentStatus", EPOCH: "EpochWriteDate"}
_IDENTITY = {source: ("ClusterId", "ProcId", clock) for source, clock in _TIME.items()}
_CENSUS_ATTRIBUTES = ["ClusterId", "ProcId", *_TIME.values()]


class Reach(NamedTuple):
    """How far back one of a schedd's histories can be read."""

    source: int
    # Its oldest ad within reach, then job 1.0's if it is there. For the queue, only the time.
    ads: list[Ad]
    cap: int | None = None  # set if the query stopped there


def queue_ads(location: Ad, constraint: str, attributes: list[str]) -> Iterator[list[Ad]]:
    yield from _batches(_schedd(location).query(constraint, attributes), attributes, time.time())


def whole_ads(location: Ad, constraint: str) -> list[classad2.ClassAd]:
    """Of jobs in the queue, as matchmaking sees them."""
    return list(_schedd(location).query(constraint))


def job_ads(
    location: Ad, constraint: str, attributes: list[str], since: float, census: bool
) -> Iterator[list[Ad] | Reach]:
    """Every ad that `constraint` selects, of a job that may have run after `since`."""
    # The queue comes first: a job that leaves it meanwhile is then seen twice rather than never.
    first_starts: list[float] = []
    yield from _noting_restarts(queue_ads(location, constraint, attributes), first_starts)
    yield Reach(QUEUED, [{"jobstatus": 2, "servertime": time.time()}])
    schedd = _schedd(location)
    for source, query in (FINISHED, schedd.history), (EPOCH, schedd.jobEpochHistory):
        # A restarted job's older runs say what its newer ads' sums and figures are made of.
        start = int(max(min([since, *first_starts] if source == EPOCH else [since]), 0))
        try:
            older = _last_to_read(source, query, start) if start else None
            stop = older and classad2.ExprTree(
                " && ".join(f"{name} =?= {older.get(name.lower(), 0)}" for name in _IDENTITY[source])
            )
            ads = query(f"({constraint}) && {_TIME[source]} >= {start}", attributes, since=stop)
        except Exception as error:
            if source == EPOCH and "undefined in remote configuration" in str(error):
                return
            raise
        yield from _noting_restarts(_batches(ads, attributes, None), first_starts)
        if older:
            yield Reach(source, [older])
        elif census:
            yield _reach(source, query, _cap(location), schedd.query(FIRST_JOB, _CENSUS_ATTRIBUTES))


def _last_to_read(source: int, query: Callable[..., list[Any]], start: int) -> Ad | None:
    """An ad that was surely recorded before `start`; None if the history doesn't reach that far."""
    older = f"{_TIME[source]} < {start}" + (f" && {NOT_LEFT_IN_QUEUE}" if source == FINISHED else "")
    ads = query(older, _CENSUS_ATTRIBUTES, match=OLDER_ADS[source])
    return from_classad(ads[-1], _CENSUS_ATTRIBUTES) if len(ads) >= OLDER_ADS[source] else None


def _noting_restarts(batches: Iterator[list[Ad]], first_starts: list[float]) -> Iterator[list[Ad]]:
    for batch in batches:
        restarted = (ad for ad in batch if ad.get("numshadowstarts", 1) != 1)
        first_starts += [number(ad.get("jobstartdate")) or 0 for ad in restarted]
        yield batch


def _schedd(location: Ad) -> Any:
    return htcondor2.Schedd(_location(location))


def _location(ad: Ad) -> Any:
    names = "Name", "MyAddress", "CondorVersion"
    return classad2.ClassAd({"MyType": "Scheduler", **{name: ad.get(name.lower(), "") for name in names}})


def _batches(ads: list[Any], attributes: list[str], now: float | None) -> Iterator[list[Ad]]:
    # A schedd adds ServerTime to a query's ads only when it is asked to.
    defaults = {"servertime": int(now)} if now else {}
    while ads:
        batch, ads[-BATCH:] = ads[-BATCH:], []
        yield [{**defaults, **from_classad(ad, attributes)} for ad in batch]


def _cap(location: Ad) -> int:
    """The most ads that the schedd reads for one query. It doesn't say when it has stopped there."""
    try:
        value = number(classad2.ExprTree(htcondor2.RemoteParam(_location(location))[CAP_KNOB]).eval())
    except Exception:
        value = None
    version = re.search(r"\d+", str(location.get("condorversion")))
    return int(value or (2_000_000_000 if version and int(version[0]) >= 25 else 50_000))


def _reach(
    source: int, query: Callable[[str, list[str]], list[Any]], cap: int, first_in_queue: list[Any]
) -> Reach:
    """Jobs without GPUs count too: they fill the files, and the cap."""
    clock = _TIME[source]
    if cap <= COUNT_UP_TO:
        ads = query("true", _CENSUS_ATTRIBUTES)
        capped = len(ads) >= cap
    else:
        ads = query(f"(ClusterId + ProcId) % {SAMPLE} == 0", _CENSUS_ATTRIBUTES)
        capped = len(ads) * SAMPLE >= 0.95 * cap
        older = f"{clock} <= {int(ads[-1].get(clock, 0))}" if ads else "true"
        ads = query(f"{older} || {FIRST_JOB}", _CENSUS_ATTRIBUTES)
    early = [ad for ad in ads[:-1] if ad.get("ClusterId") == 1 and ad.get("ProcId") == 0]
    # Job 1.0 can outlast a rotation, but hardly while the oldest ad is among a cluster's first.
    if ads and ads[-1].get("ProcId", 0) <= FIRST_CLUSTERS:
        early += first_in_queue
    # Ads come newest first.
    kept = [from_classad(ad, _CENSUS_ATTRIBUTES) for ad in (*ads[-1:], *early)]
    return Reach(source, kept, cap if capped else None)
