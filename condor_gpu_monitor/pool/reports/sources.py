"""Where a report reads from: a pool, the archive, or saved history files."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.ads.classads import Constraint
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.archive.history import ArchiveHistory
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.reader import JobHistory


class Sources(NamedTuple):
    """The `files` if there are any, else the `archive` and what is newer in the `pool`."""

    pool: Pool
    files: Sequence[str] = ()
    constraint: Constraint | None = None
    ask_startds: bool = True
    archive: str | None = None  # its folder
    has_pool: bool = True  # False for an archive that is read apart from its pool

    @property
    def is_live(self) -> bool:
        """Whether the pool tells of the same GPUs and jobs as the history does."""
        return self.has_pool and not self.files

    def history(self, period: Period) -> JobHistory:
        if self.archive:
            return ArchiveHistory(self.archive, self.pool, period, self.constraint, self.has_pool)
        return JobHistory(self.files, self.pool, period, self.constraint)

    @property
    def options(self) -> list[str]:
        """The options that make another command read what this one reads."""
        if self.files:
            return ["--history-file", *(self.files if len(self.files) <= 3 else ["FILE..."])]
        if self.archive and not self.has_pool:
            return ["--archive", self.archive]
        return ["--pool", self.pool.collector] if self.pool.collector else []

    def leases_to_count(self, leases: Sequence[Lease], notes: list[str]) -> Sequence[Lease]:
        """The leases that a report counts.

        There are none under a constraint, which can't say whose leases are meant.
        """
        if leases and self.constraint:
            notes.append("leases are not charged or counted, since a constraint selects only jobs")
        return [] if self.constraint else leases

    def slots(self, notes: list[str], machines: Collection[str] = ()) -> list[LiveSlot]:
        """The pool's slots that have GPUs."""
        slots = self.pool.gpu_slots(machines, direct=self.ask_startds)
        if slots.unanswered:
            names = ", ".join(slots.unanswered[:5]) + (", ..." if len(slots.unanswered) > 5 else "")
            count = len(slots.unanswered)
            notes.append(f"{count} startd(s) did not answer, so the collector's older ads stand in: {names}")
        return sorted(map(LiveSlot, slots.ads), key=lambda slot: (slot.machine, str(slot.ad.get("name"))))

    def slots_if_any(self, notes: list[str], machines: Collection[str] = ()) -> list[LiveSlot] | None:
        """The pool's GPU slots, or None for a report on files or where the collector doesn't answer."""
        try:
            return self.slots(notes, machines) if self.is_live else None
        except UserError as error:
            notes.append(f"the GPUs' present state is not known: {error}")
            return None
