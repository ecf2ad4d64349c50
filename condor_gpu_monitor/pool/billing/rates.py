"""The prices of GPU models and MIG profiles, and which of them holds for a GPU at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import NamedTuple, Optional

from msgspec import Struct

from condor_gpu_monitor.common.names import ModelPattern, board_of, model_words, ranked_matches
from condor_gpu_monitor.pool.history.coverage import Period

CENT = Decimal("0.01")
EXACT = Context(prec=80, rounding=ROUND_HALF_UP)
# msgspec evaluates these, which Python 3.9 can't do for `X | None`.
MaybeText = Optional[str]
MaybeFloat = Optional[float]
MaybeInt = Optional[int]
MaybeDecimal = Optional[Decimal]


class Prices(NamedTuple):
    """The price of a GPU-hour of each kind."""

    used: Decimal
    idle: Decimal
    unmeasured: Decimal
    reserved: Decimal


FREE = Prices(*[Decimal(0)] * 4)


class Rate(Struct):
    """The prices of a model or profile for a period. Closed bills store it, so fields may only be added."""

    name: str  # as its row has it
    line: int
    model: str
    profile: MaybeText
    since: MaybeFloat  # An open end is infinite, which JSON has as null.
    until: MaybeFloat
    prices: Prices
    # The prices from each number of GPU-hours on that a payer has in a month. The first number is 0.
    tiers: list[tuple[Decimal, Prices]]
    per_kwh: Decimal
    grams_per_kwh: MaybeDecimal  # of CO2

    @property
    def pattern(self) -> ModelPattern:
        return ModelPattern(self.model, self.profile)

    @property
    def holds(self) -> Period:
        return Period(
            -math.inf if self.since is None else self.since, math.inf if self.until is None else self.until
        )

    @property
    def is_default(self) -> bool:
        """Whether it is for any GPU."""
        return self.pattern == ("*", None)


class Rates:
    """A sheet's rates. `now` is the Unix time for which `find` gives prices unless it is told another."""

    def __init__(
        self, path: str, rates: Sequence[Rate], currency: str | None, warnings: Sequence[str], now: float
    ) -> None:
        self.path, self.currency, self._warnings, self._now = path, currency, warnings, now
        self.all = sorted(rates, key=lambda rate: rate.pattern.precedence)
        self.has_co2 = any(rate.grams_per_kwh is not None for rate in rates)
        self.changes = sorted({time for rate in rates for time in rate.holds if math.isfinite(time)})
        self._fitting: dict[tuple[str | None, str | None], list[Rate]] = {}
        self._chosen: dict[tuple[str | None, str | None, int], Rate] = {}

    def find(self, model: str | None, profile: str | None, when: float | None = None) -> Rate | None:
        """The most exact row that holds at that time, or None."""
        if (model, profile) not in self._fitting:
            ranked = ranked_matches({rate.pattern for rate in self.all}, model, profile)
            self._fitting[model, profile] = [it for best in ranked for it in self.all if it.pattern == best]
        when = self._now if when is None else when
        for rate in self._fitting[model, profile]:
            if rate.holds.since <= when < rate.holds.until:
                return self._chosen.setdefault((model, profile, rate.line), rate)
        return None

    def warnings(self) -> list[str]:
        """Signs that the file doesn't say what its writer meant, from the GPUs that were priced."""
        found = []
        fitting = {rate.pattern for rates in self._fitting.values() for rate in rates}
        unused = [rate for rate in self.all if rate.pattern not in fitting and not rate.is_default]
        for (model, profile, _), rate in self._chosen.items():
            gpu = f"{board_of(model)} {profile or ''}".strip()
            for remark in self._other_readings(model, profile, rate, unused) if model else ():
                found.append(f"{gpu} is priced by the row {rate.name}, {remark}")
        return [*self._warnings, *(f"{self.path}: {warning}" for warning in dict.fromkeys(found))]

    def _other_readings(
        self, model: str, profile: str | None, rate: Rate, unused: list[Rate]
    ) -> Iterator[str]:
        missed = [it for it in unused if _may_be_meant(it.pattern, rate.pattern, model, profile)]
        if missed:
            names = list(dict.fromkeys(it.name for it in missed))
            yield f"while {', '.join(names[:10])} fit{'s' * (len(names) == 1)} no GPU"
        fitting = self._fitting[model, profile]
        named = rate.pattern.matched_words(model, profile) or frozenset()
        for other in fitting:
            if other.pattern.key == rate.pattern.key:
                continue
            theirs = other.pattern.matched_words(model, profile) or frozenset()
            if fitting.index(other) < fitting.index(rate):
                yield f"at times when no row {other.name} holds"
            elif other.pattern.profile == rate.pattern.profile and (
                theirs & set(model_words(model)) - named
                or (theirs == named and other.pattern.precedence == rate.pattern.precedence)
            ):
                yield f"though the row {other.name} fits it as well"


def _may_be_meant(unused: ModelPattern, chosen: ModelPattern, model: str, profile: str | None) -> bool:
    """Whether a row that fits no GPU looks like a mistyped price for one that a wider row priced."""
    if chosen == ("*", None) or (profile and unused.profile and not chosen.profile):
        return True
    if (unused.profile and not profile) or unused.precedence > chosen.precedence:
        return False
    shared = set(model_words(unused.model)) & set(model_words(model)) - {"rtx"}
    return bool(shared) or chosen.key[0] in unused.key[0]


def cents(amount: Decimal) -> Decimal:
    """The amount, rounded half up to two places."""
    return amount.quantize(CENT, context=EXACT)
