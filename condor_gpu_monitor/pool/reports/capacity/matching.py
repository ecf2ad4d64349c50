"""Matches the GPUs that runs were on with an inventory's rows, which may spell their names differently."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.names import (
    ModelPattern,
    best_match,
    board_of,
    machine_key,
    model_words,
    same_machine,
)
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
                boards[self._pattern_of(gpu, own)].add(board_of(gpu.model))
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

    def match(self, gpu: SeenGpu) -> Match:
        own = self._rows_of(gpu.machine)
        pattern = self._pattern_of(gpu, own)
        rows = [row for row in own if self._patterns[row.model] == pattern or not gpu.model]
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
