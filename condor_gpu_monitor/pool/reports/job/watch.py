"""Follows jobs in the queue by polling their schedds and startds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.names import owner_key
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.queries import Pool, quoted
from condor_gpu_monitor.pool.history.job_ad import ATTRIBUTES, HELD, HOLDING_A_SLOT, IDLE
from condor_gpu_monitor.pool.history.schedds import RUNNING, ask_queues, queue_ads
from condor_gpu_monitor.pool.reports.job.current import current_row
from condor_gpu_monitor.pool.reports.job.selection import (
    SELECTION_ATTRIBUTES,
    JobKey,
    Selection,
    Wanted,
    dag_of,
    is_dagman,
    key_of,
)
from condor_gpu_monitor.pool.reports.job.startds import Startds

SPOOLING = 16  # the HoldReasonCode of a job whose input is on its way
_OF_ANY_JOB = [
    *SELECTION_ATTRIBUTES,
    *("Cmd", "JobStatus", "HoldReason", "HoldReasonCode", "RequestGpus", "RequestGpus_EXPR"),
]
_OF_A_RUNNING_JOB = [*{*map(str.lower, _OF_ANY_JOB), *ATTRIBUTES}, "RecentGPUsUsage", "GPUsTimelineUsage"]


class NotQueued(UserError):
    """The schedds answered, and have none of the jobs that are wanted."""


class WatchPoll(NamedTuple):
    """The state of the watched jobs at one poll."""

    time: float
    running: list[Row]  # those that need their owner come first
    waiting: int
    held: dict[str, str]  # each job's reason, by id, newest first
    ended: int  # since the first poll
    notes: list[str]
    is_last: bool  # nothing more will happen unless someone acts


def queued_jobs(location: Ad, constraint: str) -> Iterator[list[Ad]]:
    """A schedd's matching jobs with few attributes, and then its running ones again with more."""
    yield from queue_ads(location, constraint, _OF_ANY_JOB)
    yield from queue_ads(location, f"({constraint}) && {RUNNING}", _OF_A_RUNNING_JOB)


class Watch:
    """Polls the jobs `wanted`, or else all the GPU jobs of `owner`."""

    def __init__(self, pool: Pool, wanted: Wanted | None, owner: str) -> None:
        self._pool, self._wanted, self._owner = pool, wanted, owner
        pool.local_first = True
        if wanted and wanted.schedd:
            pool.names = [wanted.schedd]
        self._startds = Startds(pool)
        self._schedds: list[Ad] = []
        self._unfound: list[str] = []
        self._jobs: dict[JobKey, Ad] = {}
        self._seen: set[JobKey] = set()
        self._batch_ids: set[tuple[str, object]] = set()  # of the DAGs that have had a GPU job
        self._has_polled = False

    def poll(self, now: float) -> WatchPoll:
        notes: list[str] = []
        silent: dict[str, str] = {}
        found = self._in_queue(notes, silent)
        # A schedd's silence is not its jobs' end.
        jobs = self._jobs = {**{key: ad for key, ad in self._jobs.items() if key.schedd in silent}, **found}
        notes += [*self._unfound, *silent.values()]
        if not self._has_polled and not jobs and (self._wanted or len(silent) == len(self._schedds)):
            answered = [ad["name"] for ad in self._schedds if ad["name"] not in silent]
            where = ", ".join(f"the queue of {name}" for name in answered)
            missing = [self._wanted.not_found_in(where)] if self._wanted and where else []
            raise (UserError if silent else NotQueued)("; ".join([*missing, *notes]))
        self._has_polled = True
        ours = {key: ad for key, ad in sorted(jobs.items()) if _has_gpus(ad) and not is_dagman(ad)}
        self._batch_ids |= {(key.schedd, ad.get("jobbatchid")) for key, ad in ours.items() if dag_of(ad)}
        running = {key: ad for key, ad in ours.items() if ad.get("jobstatus") in HOLDING_A_SLOT}
        held = {key: ad for key, ad in ours.items() if ad.get("jobstatus") == HELD and not _goes_on(ad)}
        active = {key for key, ad in ours.items() if _goes_on(ad)}
        self._seen |= active
        more_to_come = any(
            _goes_on(ad)
            and is_dagman(ad)
            and (self._wanted or (key.schedd, ad.get("jobbatchid")) in self._batch_ids)
            for key, ad in jobs.items()
        )
        slots = self._startds.poll(list(running.values()), now)
        rows = [current_row(key, ad, slots.get(key.global_id), now, notes) for key, ad in running.items()]
        rows.sort(key=lambda row: (not row["Marked"], row["HoldTime"] or 0, not row["Errors"]))
        notes += self._startds.notes()
        if any(row["Marked"] is None and row["IdleSeconds"] for row in rows):
            notes.append("the queue does not say whether an idle job is about to be held")
        return WatchPoll(
            now,
            rows,
            len(active) - len(running),
            {key.job_id: text(held[key].get("holdreason")) or "no reason is given" for key in reversed(held)},
            len(self._seen - active - held.keys()),
            notes,
            not (active or more_to_come),
        )

    def _in_queue(self, notes: list[str], silent: dict[str, str]) -> dict[JobKey, Ad]:
        if not self._schedds:
            self._schedds, self._unfound = self._pool.schedds()

        def fetch(constraint: str, clusters: object = ()) -> Iterator[Ad]:
            query = partial(queued_jobs, constraint=constraint)
            return ask_queues(self._schedds, query, self._pool.timeout, silent)

        if self._wanted:
            with ExitStack() as cleanup:
                jobs = {key: ads[-1] for key, ads in Selection(self._wanted, fetch, notes, cleanup, None)}
            # Once the owner's jobs have left, another's batch of that name must not take their place.
            owners = (text(ad.get("owner")) for ad in jobs.values())
            self._wanted = self._wanted._replace(owner=self._wanted.owner or next(owners, None))
        else:
            owned = fetch(f"Owner == {quoted(owner_key(self._owner))}")
            jobs = {key: ad for ad in owned if (key := key_of(ad))}
        if silent:
            self._find_schedds_again()
        return jobs

    def _find_schedds_again(self) -> None:
        """Look up the schedds again, since one that restarts may come back at another address."""
        try:
            addresses = {ad["name"]: ad for ad in self._pool.schedds()[0]}
        except UserError:
            return
        self._schedds = [addresses.get(ad["name"], ad) for ad in self._schedds]


def _has_gpus(ad: Ad) -> bool:
    return any(ad.get(name) for name in ("requestgpus", "requestgpus_expr", "gpusprovisioned"))


def _goes_on(ad: Ad) -> bool:
    status = ad.get("jobstatus")
    return status in (IDLE, *HOLDING_A_SLOT) or (status == HELD and ad.get("holdreasoncode") == SPOOLING)
