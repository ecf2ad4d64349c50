"""Reads what is new at a schedd since the last update, by the order of its history and not by dates."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import classad2

from condor_gpu_monitor.common.attributes.reading import number, text
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.queries import quoted
from condor_gpu_monitor.pool.archive.manifest import Watermark
from condor_gpu_monitor.pool.history import schedds
from condor_gpu_monitor.pool.history.coverage import SourceStart
from condor_gpu_monitor.pool.history.job_ad import EPOCH, FINISHED
from condor_gpu_monitor.pool.history.schedds import HELD_A_GPU, History

HISTORY, EPOCHS = "history", "epochs"
# The bindings hold a query's ads in memory, so a longer history is read in several scans.
SCAN_ADS = 30_000
# A scan stops this many ads beyond the watermark. A schedd that crashes may record its last few jobs again.
MARGIN_ADS = 8
TRIES = 3


class ScheddRead(NamedTuple):
    """The end of a whole read."""

    time: float  # when it began
    watermarks: dict[str, Watermark]
    has_joined: bool  # It found the history's last watermark, so nothing between the two reads is missing.
    starts: list[SourceStart]  # how far back the schedd's records reach, if it has not joined


def new_ads(
    location: Ad, attributes: list[str], watermarks: Mapping[str, Watermark]
) -> Iterator[list[Ad] | ScheddRead]:
    """Batches of the GPU jobs' ads in a schedd's queue, and of those recorded since `watermarks`."""
    began, schedd = time.time(), schedds.connect(location)
    # The queue comes first: a job that leaves it meanwhile is then seen twice rather than never.
    yield from schedds.queue_ads(location, HELD_A_GPU, attributes)
    scans = {
        HISTORY: Scan(History(schedd.history, FINISHED, HELD_A_GPU), watermarks.get(HISTORY)),
        EPOCHS: Scan(History(schedd.jobEpochHistory, EPOCH, HELD_A_GPU), watermarks.get(EPOCHS)),
    }
    for scan in scans.values():
        yield from scan.batches(attributes)
    has_joined, starts = scans[HISTORY].has_joined, []
    if not has_joined:
        starts = [schedds.queue_start(schedd), *scans[HISTORY].history.start(schedds.cap(location))]
    yield ScheddRead(began, {name: it.new for name, it in scans.items() if it.new}, has_joined, starts)


class Scan:
    """Reads a history backwards, from its newest ad to the `old` watermark."""

    def __init__(self, history: History, old: Watermark | None) -> None:
        self.history, self._old = history, old
        self.new: Watermark | None = None
        self.has_joined = False

    def _id(self, ad: Any) -> tuple[str, int]:
        return text(ad.get("GlobalJobId")) or "", int(number(ad.get(self.history.clock)) or 0)

    def _is(self, ad_id: tuple[str, int]) -> str:
        return (
            f'((GlobalJobId ?: "") =?= {quoted(ad_id[0])} && int({self.history.clock} ?: 0) =?= {ad_id[1]})'
        )

    def batches(self, attributes: list[str]) -> Iterator[list[Ad]]:
        """A rotation during a scan can hide a whole file from it. Such a scan misses a watermark."""
        for tries_left in reversed(range(TRIES)):
            newest = self.history.query("true", ["GlobalJobId", self.history.clock], match=MARGIN_ADS)
            ids = list(dict.fromkeys(map(self._id, newest)))
            self.new = Watermark(ids[0], ids[-1] if len(ids) > 1 else None) if ids else None
            if not self.new and not (self._old and tries_left):
                return
            marks = {it.newest for it in (self._old, self.new) if it}
            missed = set[tuple[str, int]]()
            for ads in self._pages(marks, attributes) if self.new else [[]]:
                missed |= marks.difference(map(self._id, ads))
                yield from schedds.batches(ads, attributes)
            self.has_joined = bool(self._old) and not missed
            if not missed or (self.new and self.new.newest not in missed and not tries_left):
                return
        raise RuntimeError("its history kept rotating while it was read")

    def _pages(self, marks: set[tuple[str, int]], attributes: list[str]) -> Iterator[list[Any]]:
        """Lists of the new ads of GPU jobs. Each has the ads of the `marks` too, if its scan met them."""
        stop = classad2.ExprTree(self._is(self._old.older)) if self._old and self._old.older else None
        is_mark = " || ".join(map(self._is, marks))
        ask: Callable[..., list[Any]] = self.history.query
        ads = ask(f"({HELD_A_GPU}) || {is_mark}", attributes, since=stop, match=SCAN_ADS)
        if len(ads) < SCAN_ADS:
            yield ads
            return
        del ads
        pages = len(ask(HELD_A_GPU, ["ProcId"], since=stop)) // SCAN_ADS + 1
        for page in range(pages):
            on_page = f"((ClusterId ?: 0) + (ProcId ?: 0)) % {pages} == {page}"
            yield ask(f"({on_page} && {HELD_A_GPU}) || {is_mark}", attributes, since=stop)
