"""Matches the GPUs that runs were on with an inventory's rows, which may spell their names differently."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from condor_gpu_monitor.common.names import (
    ModelPattern,
    best_match,
    board_of,
    machine_key,
    model_words,
    same_machine,
)
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.inventory import Installed

# The report's name for each of an inventory's machines, in lower case, and for each of its models.
Spellings = dict[object, "str | None"]


class SeenGpu(NamedTuple):
    """A kind of GPU on one machine, as runs' ads describe it."""

    machine: str | None
    model: str | None
    profile: str | None


class Match(NamedTuple):
    """The names under which a report counts a GPU, and when the inventory lists it."""

    machine: str | None
    model: str | None
    is_slice: bool  # the inventory counts such slices as GPUs
    listed: Sequence[Period]


def listed_as(
    patterns: Collection[ModelPattern], model: str | None, profile: str | None
) -> ModelPattern | None:
    """Which of a machine's listed models one of its GPUs is. The same model number will do."""
    if not model:
        return next(iter(patterns)) if len(patterns) == 1 else None
    alike = (it for it in patterns if not it.profile and _model_numbers(it.model) & _model_numbers(model))
    return best_match(patterns, model, profile) or next(alike, None)


def _model_numbers(model: str) -> set[str]:
    """The words of a model's name that have a digit, and are not its memory's size or its socket."""
    numbers = (it for it in model_words(model) if re.search(r"\d", it))
    return {it for it in numbers if not re.match(r"\d\d?g?b?$|\d+gb|sxm|hbm", it)}


class InventoryMatcher:
    """Names machines and models as the runs in `seen` do, unless `spellings` has a name. It adds to those."""

    def __init__(self, rows: Sequence[Installed], seen: Iterable[SeenGpu], spellings: Spellings) -> None:
        self._spellings = spellings
        self._patterns = {it: ModelPattern.of(it or "*") for it in {row.model for row in rows}}
        self._on_host: defaultdict[str, list[Installed]] = defaultdict(list)
        for row in rows:
            self._on_host[machine_key(row.machine)].append(row)
        boards: defaultdict[ModelPattern | None, set[str | None]] = defaultdict(set)
        for gpu in seen:
            own = self._rows_of(gpu.machine)
            for row in own:
                spellings.setdefault(row.machine.lower(), gpu.machine)
            if gpu.model:
                best = self._pattern_of(gpu, own)
                for meaning in best, *(self._patterns[row.model] for row in self._listing(gpu, own, best)):
                    boards[meaning].add(board_of(gpu.model))
        every = set().union(*boards.values())
        for row in rows:
            spellings.setdefault(row.machine.lower(), row.machine)
            if (pattern := self._patterns[row.model]) not in spellings:
                meant = boards[pattern] or {it for it in every if pattern.matches(it, pattern.profile)}
                is_clear = len(meant) == 1 and pattern.model != "*"
                spellings[pattern] = (
                    f"{meant.pop()} {pattern.profile or ''}".strip() if is_clear else row.model
                )

    def _rows_of(self, machine: str | None) -> list[Installed]:
        rows = self._on_host.get(machine_key(machine), ()) if machine else ()
        return [row for row in rows if same_machine(row.machine, machine or "")]

    def _pattern_of(self, gpu: SeenGpu, own: Sequence[Installed]) -> ModelPattern | None:
        """The inventory's model for the GPU: one of its own machine's if any fits, or else another's."""
        every = set(self._patterns.values())
        if not gpu.machine and not gpu.model:
            return listed_as(every, None, None)
        found = listed_as(dict.fromkeys(self._patterns[row.model] for row in own), gpu.model, gpu.profile)
        return found or best_match((it for it in every if it.model != "*"), gpu.model, gpu.profile)

    def _listing(self, gpu: SeenGpu, own: list[Installed], best: ModelPattern | None) -> list[Installed]:
        """The machine's rows that list the GPU. Those for other times may have other names for its model."""
        if not gpu.model or not best:
            return [] if gpu.model else own
        times = [row.during for row in own if self._patterns[row.model] == best]

        def lists(pattern: ModelPattern, during: Period) -> bool:
            competes = pattern.profile != best.profile or any(it.overlap(*during) for it in times)
            return pattern == best or (not competes and listed_as([pattern], *gpu[1:]) is not None)

        return [row for row in own if lists(self._patterns[row.model], row.during)]

    def match(self, gpu: SeenGpu) -> Match:
        own = self._rows_of(gpu.machine)
        pattern = self._pattern_of(gpu, own)
        rows = self._listing(gpu, own, pattern)
        listed = [during for during, _ in counts_over_time((row.during, row.gpus) for row in rows)]
        if not gpu.machine and (pattern or (self._patterns and not gpu.model)):
            listed = [Period()]
        machine = self.names(own[0])[0] if own else gpu.machine
        if not pattern or pattern.model == "*":
            return Match(machine, board_of(gpu.model), False, listed)
        return Match(machine, self._spellings[pattern], bool(pattern.profile), listed)

    def lacks_model(self, gpu: SeenGpu) -> bool:
        """Whether the inventory lists the GPU's machine, but only with other models."""
        own = self._rows_of(gpu.machine)
        return bool(own) and self._pattern_of(gpu, own) not in [self._patterns[row.model] for row in own]

    def names(self, row: Installed) -> tuple[str | None, str | None]:
        """The row's machine and model, as the report spells them."""
        return self._spellings[row.machine.lower()], self._spellings[self._patterns[row.model]]


def counts_over_time(parts: Iterable[tuple[Period, float]]) -> Iterator[tuple[Period, float]]:
    """Adds up numbers of GPUs whose periods may overlap. Yields disjoint periods, where the sum is not 0."""
    changes: Counter[float] = Counter()
    for (since, until), gpus in parts:
        changes[since] += round(gpus * 1e6)
        changes[until] -= round(gpus * 1e6)
    moments, level = sorted(it for it in changes if changes[it]), 0
    for since, until in zip(moments, moments[1:]):
        level += changes[since]
        if level:
            yield Period(since, until), level / 1e6


def with_gpu_names(
    table: AllocationTable, rows: list[tuple[Any, Any, Installed]]
) -> list[tuple[Any, Any, Installed]]:
    """Divides the rows that only count GPUs among those that runs named, and numbers the rest.

    Each row comes after its machine and model, as the view `matched` has them.
    """
    named, counted, seen = [it for it in rows if it[2].gpu], defaultdict(list), defaultdict(list)
    for machine, model, row in rows:
        if not row.gpu:
            counted[machine, model].append((row.during, row.gpus))
    for machine, model, *device in table.database.stream(
        """SELECT machine, model_name, gpu, max(weight / part), min(since), max(until) FROM matched
        WHERE gpu NOTNULL AND NOT starts_with(gpu, 'any@') AND listed > 0 GROUP BY ALL ORDER BY ALL"""
    ):
        seen[machine, model].append(device)
    for (machine, model), counts in counted.items():
        for during, gpus in counts_over_time(counts):
            devices = sorted(seen[machine, model], key=lambda it: not during.overlap(*it[2:]))
            shares: dict[str, float] = {}
            for name, share, *ends in devices:
                if during.overlap(*ends) or sum(shares.values()) + share <= gpus + 1e-3:
                    shares[name] = share
            rest = round(gpus - sum(shares.values()), 3)
            shares.update(
                {f"#{math.ceil(gpus) - n}@{machine}": min(rest - n, 1) for n in range(math.ceil(rest))}
            )
            # With more GPUs seen than listed, some were replaced, and it is not known when.
            for name, share in (shares if rest >= 0 else {f"any@{machine}": gpus}).items():
                named.append((machine, model, Installed(machine, model, share, during, name)))
    return named
