"""Which of an inventory's machines and models a run was on, though the two may spell them differently."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple

from condor_gpu_monitor.common.names import ModelPattern, board_of, gpu_key, model_words, same_machine
from condor_gpu_monitor.pool.reports.accounts import Account
from condor_gpu_monitor.pool.reports.capacity.inventory import Installed
from condor_gpu_monitor.pool.reports.shares import part_of_device


class Placed(NamedTuple):
    model: str | None
    weight: float  # the installed GPUs that one of the account's devices stands for
    listed: bool  # false for a GPU that the inventory lacks


def _pattern(model: str | None) -> ModelPattern:
    return ModelPattern.of(model or "*")


def _family(model: str) -> set[str]:
    """The numbers in a model's name that aren't its size or its socket's."""
    return {
        it
        for it in model_words(model)
        if re.search(r"\d", it) and not re.match(r"\d\d?g?b?$|\d+gb|sxm|hbm", it)
    }


class Placing:
    """Give `site_of` to the accounts. Once they are full, call `learn`, and then the rest."""

    def __init__(self, rows: Iterable[Installed]) -> None:
        self._by_host: defaultdict[str, list[Installed]] = defaultdict(list)
        self._names: dict[ModelPattern, str | None] = {}
        for row in rows:
            self._by_host[gpu_key(row.machine, "")[0]].append(row)
            self._names.setdefault(_pattern(row.model), row.model)
        self._machines: dict[str, str] = {}
        self.unlisted: set[str] = set()  # some of the machines and models that the inventory lacks
        self.site_of = lru_cache(maxsize=1 << 15)(self._site_of)
        self._fit = lru_cache(maxsize=None)(self._find_fit)

    def _site_of(self, machine: str | None) -> Hashable:
        """The models that are listed for it. Machines that have the same ones share their accounts."""
        if not machine:
            return None
        rows = self._by_host.get(gpu_key(machine, "")[0], ())
        own = [row for row in rows if same_machine(row.machine, machine)]
        for row in own:
            self._machines.setdefault(row.machine.lower(), machine)
        if not own and len(self.unlisted) < 1000:
            self.unlisted.add(machine)
        return frozenset(_pattern(row.model) for row in own)

    def _find_fit(
        self, site: Hashable, model: str | None, profile: str | None
    ) -> tuple[ModelPattern | None, bool]:
        """The inventory's model for this GPU, and whether its machine may have it."""
        own = site if isinstance(site, frozenset) else self._names
        if not model and len(own) == 1:
            return next(iter(own)), True
        for among in own, self._names:
            fitting = [it for it in among if it.matches(model, profile) and (among is own or it.model != "*")]
            if among is site and not fitting:
                # On its own machine, H100 SXM means the H100 80GB HBM3.
                fitting = [it for it in among if not it.profile and _family(it.model) & _family(model or "")]
            if fitting:
                return min(fitting, key=lambda it: (it.precedence, it.model)), among is own
        return None, not model and bool(own)

    def learn(self, accounts: Iterable[Account]) -> None:
        """A model takes the name that ads give it, where its name in the inventory means only that one."""
        boards: defaultdict[ModelPattern | None, set[str | None]] = defaultdict(set)
        for it in accounts:
            if it.model and it.lease is None:
                boards[self._fit(it.site, it.model, it.profile)[0]].add(board_of(it.model))
        every = set().union(*boards.values())
        for pattern in self._names:
            meant = boards[pattern] or {it for it in every if pattern.matches(it, pattern.profile)}
            if len(meant) == 1 and pattern.model != "*":
                self._names[pattern] = f"{meant.pop()} {pattern.profile or ''}".strip()

    def place(self, account: Account) -> Placed:
        pattern, listed = self._fit(account.site, account.model, account.profile)
        if not listed and account.site and account.model:
            self.unlisted.add(account.model)
        if not pattern or pattern.model == "*":
            return Placed(board_of(account.model), account.share, listed)
        weight = part_of_device(account.share, account.profile) if pattern.profile else account.share
        return Placed(self._names[pattern], weight, listed)

    def names_of(self, row: Installed) -> tuple[str, str | None]:
        """Its machine and its model, as the report's rows spell them."""
        return self._machines.get(row.machine.lower(), row.machine), self._names[_pattern(row.model)]
