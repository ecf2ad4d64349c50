"""The weekly digests of this access point's jobs: one for each owner, and one for the operators."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import parse_time
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.billing.cost import Bill
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.notices.addresses import address_of
from condor_gpu_monitor.pool.notices.database import NoticeDatabase
from condor_gpu_monitor.pool.notices.message import Notice
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.sources import Sources
from condor_gpu_monitor.pool.reports.usage.report import usage_figures

OWNERS, OPERATORS = "digest", "operators"
MOST_CLUSTERS = 5


def last_week(now: float) -> Period:
    """The last whole week, from Monday to Monday in local time."""
    return Period(parse_time("last week", now), parse_time("this week", now))


def is_due(kind: str, schedd: str, database: NoticeDatabase) -> bool:
    """Whether last week's digest for `OWNERS` or `OPERATORS` has yet to be written."""
    # Half a week allows for a run in another time zone.
    told = database.noted((kind, schedd))
    return told is None or abs(last_week(database.now).until - told) > 3.5 * 86400


class Week:
    """Each owner's use in the `period`, from the runs of one schedd."""

    def __init__(self, sources: Sources, period: Period, rates: Rates | None, problems: list[str]) -> None:
        self.period, self._rates = period, rates
        self._costs: dict[str, Row] = {}
        bill = Bill(Grouping(["owner"]), period, rates) if rates else None
        history = sources.history(period)
        with allocation_table(history, cuts=rates.changes if rates else ()) as table:
            self.gaps = list(history.coverage.gaps)
            self._clusters: defaultdict[str, dict[str, list[float]]] = defaultdict(dict)
            for owner, cluster, *sums in table.database.stream(
                """SELECT owner, split_part(job_id, '.', 1), fsum(held), fsum(used), fsum(idle), sum(runs)
                FROM allocations WHERE selected AND owner NOTNULL GROUP BY ALL ORDER BY ALL"""
            ):
                self._clusters[owner][cluster] = sums
            if bill:
                try:
                    bill.settle(table)
                    self._costs = {row["Owner"]: row for row in bill.table().rows}
                except UserError as error:
                    problems.append(f"the digest has no costs: {error}")

    def owners(self) -> list[dict[str, Any]]:
        """Each owner's figures for the digest, with the most idle hours first."""
        return sorted(map(self._of_owner, self._clusters), key=lambda it: (-it["idle"], it["name"]))

    def total(self) -> dict[str, Any]:
        every = (sums for clusters in self._clusters.values() for sums in clusters.values())
        return {**_hours(every), **self._cost(self._clusters)}

    def _of_owner(self, owner: str) -> dict[str, Any]:
        clusters = self._clusters[owner]
        wasteful = ({"id": name, **_hours([sums])} for name, sums in clusters.items())
        idlest = heapq.nlargest(MOST_CLUSTERS, wasteful, key=lambda it: it["idle"])
        figures = {**_hours(clusters.values()), **self._cost([owner])}
        return {"name": owner, **figures, "clusters": [it for it in idlest if it["idle"]]}

    def _cost(self, owners: Iterable[str]) -> dict[str, Any]:
        rows = [self._costs[owner] for owner in owners if owner in self._costs]
        return {
            "cost": sum((row["CostTotal"] for row in rows), Decimal(0)) if rows else None,
            "idle_cost": sum((row["CostIdle"] for row in rows), Decimal(0)) if rows else None,
            "currency": self._rates and self._rates.currency,
        }


def _hours(parts: Iterable[Sequence[float]]) -> dict[str, Any]:
    row = usage_figures(parts)
    hours = {kind.lower(): row[f"GPUHours{kind}"] for kind in ("Allocated", "Used", "Idle", "Unmeasured")}
    return {**hours, "use": row["Utilization"], "runs": row["Runs"]}


def digest_news(
    week: Week, kinds: Sequence[str], schedd: str, operators: Sequence[str], database: NoticeDatabase
) -> Iterator[Notice]:
    """Yield the digests that are due. A week in which no job held a GPU has none."""
    owners = week.owners()
    facts = {"schedd": schedd, "since": week.period.since, "until": week.period.until, "gaps": week.gaps}
    for kind in kinds:
        if not is_due(kind, schedd, database):
            continue
        database.note((kind, schedd), week.period.until)
        if kind == OWNERS:
            for owner in owners:
                yield Notice("digest.txt", owner["name"], address_of(owner["name"]), {**facts, **owner})
        elif owners:
            for name in operators:
                yield Notice(
                    "operators.txt", name, address_of(name), {**facts, **week.total(), "owners": owners}
                )
