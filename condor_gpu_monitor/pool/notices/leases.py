"""Notices to the holders of leases that are about to end, or lie unused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from condor_gpu_monitor.leases.lease import Lease, LeasedGpu
from condor_gpu_monitor.pool.billing.charges import cost_of
from condor_gpu_monitor.pool.billing.rates import Rates, cents
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.notices.addresses import address_of
from condor_gpu_monitor.pool.notices.database import NoticeDatabase, Topic
from condor_gpu_monitor.pool.notices.message import Notice
from condor_gpu_monitor.pool.reports.leases.gather import present_lease_use
from condor_gpu_monitor.pool.reports.leases.use import LeaseUse, Use
from condor_gpu_monitor.pool.reports.sources import Sources

# Finding a lease unused takes the history of every schedd, so it is tried this often in `unused_for`.
LOOKS = 24
_LOOKED = ("leases' use",)


class LeaseRules(NamedTuple):
    within: float = 2 * 86400  # seconds before the end
    unused_for: float = 86400
    database: str | None = None  # for the commands to name, if they wouldn't find it


class Unused(NamedTuple):
    since: float  # Unix time
    # Each GPU's seconds since then. Those in which others' jobs had it are in neither.
    without_a_job: list[tuple[LeasedGpu, float]]
    under_idle_jobs: list[tuple[LeasedGpu, float]]


def find_unused(
    sources: Sources, leases: Sequence[Lease], rules: LeaseRules, database: NoticeDatabase, notes: list[str]
) -> dict[int, Unused] | None:
    """By id, the leases that have surely done no work for long enough. None if it is too soon to look."""
    now = database.now
    old = [
        lease for lease in leases if lease.status(now) == "active" and now - lease.start >= rules.unused_for
    ]
    if not old or database.is_recent(_LOOKED, rules.unused_for / LOOKS):
        return None
    joined, coverage = present_lease_use(sources, old, sources.slots_if_any(notes), now)
    notes += coverage.gaps
    return unused_among(joined, coverage, rules)


def unused_among(joined: LeaseUse, coverage: Coverage, rules: LeaseRules) -> dict[int, Unused]:
    dated = ((use, joined.idle_since(use, coverage)) for use in joined.uses)
    return {
        use.lease.id: _unused(joined, coverage, use, since)
        for use, since in dated
        if since is not None and joined.now - since >= rules.unused_for
    }


def _unused(joined: LeaseUse, coverage: Coverage, use: Use, since: float) -> Unused:
    held = {
        leased.id
        for slot, _ in use.claims
        for live in slot.gpus
        for found, leased in joined.on(slot.machine, live.gpu)
        if found is use
    }
    known = joined.is_known(use, coverage, since)
    empty = use.seconds_without_a_job(since) if known else []
    return Unused(
        since,
        [(gpu, seconds) for gpu, seconds in empty if gpu.id not in held],
        [(use.gpus[name], joined.now - since) for name in held],
    )


def lease_news(
    leases: Sequence[Lease],
    unused: Mapping[int, Unused] | None,
    rules: LeaseRules,
    rates: Rates | None,
    database: NoticeDatabase,
) -> Iterator[Notice]:
    """One notice for each owner, on all of their leases that have news."""
    if unused is not None:
        database.note(_LOOKED, database.now)
    by_owner = defaultdict(list)
    for lease in leases:
        if lease.status(database.now) != "active":
            continue
        ending = _is_newly_ending(lease, rules, database)
        idle = _newly_unused(lease, (unused or {}).get(lease.id), database)
        if ending or idle:
            by_owner[lease.owner].append(_lease_facts(lease, ending, idle, rates, database.now))
    for owner, theirs in by_owner.items():
        facts = {"leases": theirs, "currency": rates and rates.currency, "database": rules.database}
        yield Notice("leases.txt", owner, address_of(owner), facts)


def _topic(event: str, lease: Lease) -> Topic:
    """The key of an event of one lease.

    The id alone won't do, since a new lease database counts from 1 again.
    """
    return event, lease.id, lease.owner, lease.machine, lease.start


def _is_newly_ending(lease: Lease, rules: LeaseRules, database: NoticeDatabase) -> bool:
    told = database.noted(_topic("ending", lease))
    # No one needs word of the end of a short lease or renewal the moment that they have made it.
    lead = min(rules.within, (lease.expires - (told or lease.start)) / 2)
    if lease.expires - database.now > lead:
        return False
    database.note(_topic("ending", lease), lease.expires)
    return True


def _newly_unused(lease: Lease, unused: Unused | None, database: NoticeDatabase) -> Unused | None:
    told = database.noted(_topic("unused", lease))
    if not unused or (told and unused.since <= told):
        return None
    database.note(_topic("unused", lease), database.now)
    return unused


def _lease_facts(
    lease: Lease, ending: bool, unused: Unused | None, rates: Rates | None, now: float
) -> dict[str, Any]:
    empty, idle = (unused.without_a_job, unused.under_idle_jobs) if unused else ([], [])
    reserved, held = cost_of(rates, empty, "reserved"), cost_of(rates, idle, "idle")
    per_day = cost_of(rates, [(gpu, 86400) for gpu in lease.gpus], "reserved")
    return {
        "id": lease.id,
        "machine": lease.machine,
        "gpus": len(lease.gpus),
        "reason": lease.reason,
        "expires": lease.expires,
        "ending": ending,
        "gpu_hours_left": (lease.expires - now) * len(lease.gpus) / 3600,
        "cost_per_day": None if per_day is None else cents(per_day),
        "unused_since": unused and unused.since,
        "gpu_hours": sum(seconds for _, seconds in (*empty, *idle)) / 3600,
        "cost": None if reserved is None or held is None else cents(reserved + held),
    }
