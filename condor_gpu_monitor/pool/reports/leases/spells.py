"""Finding, among thousands of leases, the few that a run may have met."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from operator import itemgetter
from typing import Generic, TypeVar

from condor_gpu_monitor.leases.holder import holder
from condor_gpu_monitor.leases.lease import Lease

_Item = TypeVar("_Item")


class Spells(Generic[_Item]):
    """Items, each given with its start and its end."""

    def __init__(self, spells: Iterable[tuple[float, float, _Item]]) -> None:
        self._spells = sorted(spells, key=itemgetter(0))
        self._starts = [spell[0] for spell in self._spells]
        self._reached = list(accumulate((spell[1] for spell in self._spells), max))
        self.items = [spell[2] for spell in self._spells]

    def touching(self, start: float, end: float) -> list[_Item]:
        near = self._spells[bisect_right(self._reached, start) : bisect_left(self._starts, end)]
        return [item for _, until, item in near if until > start]


class ByHolder:
    def __init__(self, leases: Iterable[Lease]) -> None:
        of_users, of_groups = defaultdict(list), defaultdict(list)
        for lease in leases:
            user, group = lease.holder
            of_users[user].append((lease.start, lease.end, lease))
            if group:
                of_groups[group].append((lease.start, lease.end, lease))
        self._of_users = {name: Spells(spells) for name, spells in of_users.items() if name}
        self._of_groups = {name: Spells(spells) for name, spells in of_groups.items()}

    def leases_for(self, owner: str | None, group: str | None, start: float, end: float) -> list[Lease]:
        """Those that were for such a job at some time from `start` to `end`."""
        job = holder(owner, group)
        found = self._of_users.get(job.user), *map(self._of_groups.get, job.groups)
        return list({it.id: it for spells in found if spells for it in spells.touching(start, end)}.values())
