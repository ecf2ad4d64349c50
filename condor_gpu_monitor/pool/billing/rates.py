"""The prices of GPU models and MIG profiles, and which of them holds for a GPU at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import NamedTuple

from condor_gpu_monitor.common.inputs.models import ModelPattern, board_of, words
from condor_gpu_monitor.pool.history.coverage import Period

CENT = Decimal("0.01")
EXACT = Context(prec=80, rounding=ROUND_HALF_UP)
_BRANDS = {"nvidia", "tesla", "geforce", "rtx", "amd", "instinct", "radeon", "intel", "gpu"}


class Prices(NamedTuple):
    """For a GPU-hour of each kind."""

    used: Decimal
    idle: Decimal
    unmeasured: Decimal
    reserved: Decimal


FREE = Prices(*[Decimal(0)] * 4)


class Rate(NamedTuple):
    name: str  # as its row has it
    line: int
    pattern: ModelPattern
    holds: Period
    prices: Prices
    energy: Decimal  # for a kWh
    grams: Decimal | None  # of CO2, for a kWh
    # The prices from each number of GPU-hours on that a payer has in a month. The first number is 0.
    tiers: tuple[tuple[Decimal, Prices], ...]


class Rates:
    """`now` is the Unix time for which `find` gives prices unless it is told another."""

    def __init__(
        self, path: str, rates: Sequence[Rate], currency: str | None, ignored: Sequence[str], now: float
    ) -> None:
        self.path, self.currency, self._ignored, self._now = path, currency, ignored, now
        self.all = sorted(rates, key=lambda rate: rate.pattern.precedence)
        self.has_co2 = any(rate.grams is not None for rate in rates)
        self.changes = sorted({time for rate in rates for time in rate.holds if math.isfinite(time)})
        self._fitting: dict[tuple[str | None, str | None], list[Rate]] = {}
        self._chosen: dict[tuple[str | None, str | None, int], Rate] = {}

    def find(self, model: str | None, profile: str | None, when: float | None = None) -> Rate | None:
        """The most exact row that holds at that time, or None."""
        if (model, profile) not in self._fitting:
            self._fitting[model, profile] = [it for it in self.all if it.pattern.matches(model, profile)]
        when = self._now if when is None else when
        for rate in self._fitting[model, profile]:
            if rate.holds.since <= when < rate.holds.until:
                return self._chosen.setdefault((model, profile, rate.line), rate)
        return None

    def warnings(self) -> list[str]:
        """Signs that the file doesn't say what its writer meant, from the GPUs that were priced."""
        found = [f"the column {name!r} is ignored" for name in self._ignored]
        fitting = {rate.pattern for rates in self._fitting.values() for rate in rates}
        unused = [rate for rate in self.all if rate.pattern not in fitting and rate.pattern != ("*", None)]
        for (model, profile, _), rate in self._chosen.items():
            gpu = f"{board_of(model)} {profile or ''}".strip()
            for doubt in self._doubts(model, profile, rate, unused) if model else ():
                found.append(f"{gpu} is priced by the row {rate.name}, {doubt}")
        return [f"{self.path}: {warning}" for warning in dict.fromkeys(found)]

    def _doubts(self, model: str, profile: str | None, rate: Rate, unused: list[Rate]) -> Iterator[str]:
        missed = [it for it in unused if _may_be_meant(it.pattern, rate.pattern, model, profile)]
        if missed:
            names = list(dict.fromkeys(it.name for it in missed))
            yield f"while {', '.join(names[:10])} fit{'s' * (len(names) == 1)} no GPU"
        for other in self._fitting[model, profile]:
            if other.pattern.precedence < rate.pattern.precedence:
                yield f"at times when no row {other.name} holds"
            elif other.pattern != rate.pattern and other.pattern.precedence == rate.pattern.precedence:
                yield f"though the row {other.name} fits it as well"


def _may_be_meant(unused: ModelPattern, chosen: ModelPattern, model: str, profile: str | None) -> bool:
    """Whether a row that fits no GPU looks like a mistyped price for one that a wider row priced."""
    if chosen == ("*", None) or (profile and unused.profile and not chosen.profile):
        return True
    if (unused.profile and not profile) or unused.precedence > chosen.precedence:
        return False
    shared = set(words(unused.model)) & set(words(model)) - _BRANDS
    return bool(shared) or "".join(words(chosen.model)) in "".join(words(unused.model))


def cents(amount: Decimal) -> Decimal:
    """Rounded half up to two places."""
    return amount.quantize(CENT, context=EXACT)
