"""The period that a history really covers, and what is missing from it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.pool.history.aside import SetAside
from condor_gpu_monitor.pool.history.job_ad import EPOCH, FINISHED, QUEUED

# A hole between two files is a gap if it passes both an hour and this many times their longest quiet spell.
QUIET_FACTOR = 3
FIRST_CLUSTERS = 100
_LONGEST_DIP = 100  # ads


class Period(NamedTuple):
    since: float = -math.inf
    until: float = math.inf

    def overlap(self, start: float, end: float) -> float:
        return max(min(end, self.until) - max(start, self.since), 0)


class Stretch:
    """The times of one schedd's ads in one file or query, which may run forwards or backwards.

    A job that was left in the queue is recorded among far later ones, and says nothing of their start.
    So ads before the oldest count only once the file has stayed there, or ends there.
    """

    def __init__(self, name: str, time: float) -> None:
        self.name, self.last = name, time
        self._longest_step, self.count = 0.0, 0
        self._previous, self._step = time, 0.0
        self._oldest: tuple[float, object] = time, None  # with its cluster
        self._dip: list[tuple[float, object]] = []
        self._has_first_job = False
        self.known_quiet: float | None = None  # where it was given only a sample of the ads

    def add(self, time: float, cluster: float | None, proc: float | None) -> None:
        step, self._previous = time - self._previous, time
        # A step that the next one takes back was no quiet spell.
        if abs(self._step + step) < abs(self._step) / 2:
            step = 0.0
        elif abs(self._step) > self._longest_step:
            self._longest_step = abs(self._step)
        self._step = step
        self.count += 1
        if time > self.last:
            self.last = time
        if time <= self._oldest[0]:
            self._dip.append((time, cluster))
            if len(self._dip) >= _LONGEST_DIP or self.count == 1:
                self._oldest, self._dip = self._start(), []
        elif self._dip:
            self._dip = []
        if cluster == 1 and proc == 0:
            self._has_first_job = True

    def _start(self) -> tuple[float, object]:
        return min([*self._dip[-1:], *self._dip[:1], self._oldest], key=lambda ad: ad[0])

    @property
    def first(self) -> float:
        return self._start()[0]

    @property
    def longest_quiet(self) -> float:
        return max(self._longest_step, abs(self._step)) if self.known_quiet is None else self.known_quiet

    def is_from_the_start(self) -> bool:
        """Whether it has the schedd's first jobs. If so, rotation has deleted nothing."""
        oldest = self._start()[1]
        return self._has_first_job and isinstance(oldest, int) and oldest <= FIRST_CLUSTERS


class Coverage:
    """`gaps` are what may be missing from the figures; `notes` are other warnings."""

    def __init__(self, period: Period) -> None:
        self.period = period
        self.stretches: dict[tuple[str, int], list[Stretch]] = {}  # by schedd and source
        self.gaps: list[str] = []
        self.notes: list[str] = []
        self.sources: list[str] = []
        self.first_run = math.inf
        self.set_aside: Counter[SetAside] = Counter()  # ads, by cause
        self.unnamed: Coverage | None = None  # of the schedds that `--name` leaves out
        self._edges: list[str] = []

    def add_stretch(self, schedd: str, source: int, stretch: Stretch) -> None:
        self.stretches.setdefault((schedd, source), []).append(stretch)

    def _by_schedd(self) -> Iterator[tuple[str, list[Stretch], float]]:
        """Each schedd's records of finished work, oldest first, and the last time that it was seen."""
        for schedd in sorted({schedd for schedd, _ in self.stretches}):
            finished, epochs, queued = (
                self.stretches.get((schedd, s), []) for s in (FINISHED, EPOCH, QUEUED)
            )
            last = max(stretch.last for stretch in (*finished, *epochs, *queued))
            yield schedd, sorted(finished or epochs, key=lambda stretch: stretch.first), last

    def complete(self) -> Period | None:
        """The part of the period in which every schedd's history has all its runs, gaps aside."""
        since, until = self.period
        for _, stretches, last in self._by_schedd():
            if stretches and not stretches[0].is_from_the_start():
                since = max(since, stretches[0].first)
            until = min(until, last) if math.isfinite(self.period.until) else until
        lasts = [last for _, _, last in self._by_schedd()]
        if not lasts:
            return None
        if not math.isfinite(since):
            since = min(self.first_run, *lasts)
        until = min(until, max(lasts))
        return Period(since, until) if since <= until else None

    @property
    def has_queue(self) -> bool:
        return any(source == QUEUED for _, source in self.stretches)

    def whole_since(self) -> float:
        """From then on, rotation has taken no run out of the period."""
        oldest = [stretches[0] for _, stretches, _ in self._by_schedd() if stretches]
        return max([self.period.since, *(it.first for it in oldest if not it.is_from_the_start())])

    def certain(self) -> Period | None:
        """The period in which a GPU with no run on record really had none."""
        ours = self.complete() if self.gaps == self._edges else None
        theirs = self.unnamed.certain() if self.unnamed else ours
        if not ours or not theirs or max(ours.since, theirs.since) > min(ours.until, theirs.until):
            return None
        return Period(max(ours.since, theirs.since), min(ours.until, theirs.until))

    def finish(self) -> None:
        since, until = self.period
        for schedd, stretches, last in self._by_schedd():
            whose = f"the history of {schedd}" if schedd else "the history"
            if stretches and -math.inf < since < stretches[0].first and not stretches[0].is_from_the_start():
                self._edges.append(f"{whose} reaches back only to {show_time(stretches[0].first)}")
            if last < until < math.inf:
                self._edges.append(f"{whose} ends at {show_time(last)}, before the period does")
            self.gaps += [f"{whose} {hole}" for hole in self._holes(stretches)]
        self.gaps += self._edges
        self.set_aside = +self.set_aside
        self.notes += [cause.sentence(count) for cause, count in sorted(self.set_aside.items())]
        if not self.stretches and not self.gaps:
            self.gaps.append("the history has no dated record")

    def _holes(self, stretches: list[Stretch]) -> Iterator[str]:
        reached = stretches[0] if stretches else None
        for stretch in stretches[1:]:
            assert reached
            usual = max(3600, QUIET_FACTOR * reached.longest_quiet, QUIET_FACTOR * stretch.longest_quiet)
            known = min(reached.count, stretch.count) > 1 and reached.name != stretch.name
            if (
                known
                and stretch.first - reached.last > usual
                and self.period.overlap(reached.last, stretch.first)
            ):
                yield (
                    f"has nothing from {show_time(reached.last)} to {show_time(stretch.first)}: "
                    f"a file between {reached.name} and {stretch.name} seems to be missing"
                )
            if stretch.last > reached.last:
                reached = stretch

    def statement(self) -> str:
        """One sentence on what the report covers."""
        shown = (
            self.sources if len(self.sources) <= 4 else [*self.sources[:3], f"{len(self.sources) - 3} more"]
        )
        where = f"from {', '.join(shown)}" if shown else "from no source"
        complete = self.complete()
        partial = "PARTIAL: " if self.gaps else ""
        if not complete:
            return f"{partial}Covers no period in full, {where}."
        earliest = max(self.first_run, self.period.since)
        before = f", and some runs back to {show_time(earliest)}" if earliest < complete.since else ""
        return f"{partial}Covers {show_time(complete.since)} to {show_time(complete.until)}{before}, {where}."
