"""From accounts of time to charges: a quantity at a price, by the rate and the tier that hold for it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from condor_gpu_monitor.pool.billing.rates import EXACT, Rate
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.spans import month_of

# In the order of a rate's prices, and of the quantities that `Charges.add` takes.
KINDS = "Used", "Idle", "Unmeasured", "ReservedIdle", "Energy"
ENERGY = KINDS.index("Energy")
RowKey = tuple[Any, ...]


class Charge(NamedTuple):
    rate: Rate
    tier: int
    kind: int  # in KINDS
    quantity: Decimal  # GPU-seconds or joules

    @property
    def price(self) -> Decimal:
        return self.rate.energy if self.kind == ENERGY else self.rate.tiers[self.tier][1][self.kind]


def in_units(quantity: Decimal, kind: int) -> Decimal:
    """GPU-seconds as GPU-hours, or joules as kWh."""
    return EXACT.divide(quantity, 3_600_000 if kind == ENERGY else 3600)


class Charges:
    """A payer's hours at one rate fill its tiers anew each month. Each kind of hour has its part of each."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self.prorated = False  # whether a month's tiers were cut down to a part of it
        self._quantities: dict[tuple[RowKey, Any, Rate, Period | None], list[float]] = {}
        self._seconds: defaultdict[tuple[Any, Rate, Period | None], float] = defaultdict(float)

    def add(self, row: RowKey, payer: Any, rate: Rate, when: float | None, quantities: list[float]) -> None:
        month = month_of(when) if len(rate.tiers) > 1 and when is not None else None
        sums = self._quantities.setdefault((row, payer, rate, month), [0.0] * len(KINDS))
        sums[:] = [one + other for one, other in zip(sums, quantities)]
        self._seconds[payer, rate, month] += sum(quantities[:ENERGY])

    def by_row(self) -> dict[RowKey, list[Charge]]:
        """A row whose quantities are all 0 has an empty list."""
        rows: dict[RowKey, defaultdict[tuple[Rate, int, int], float]] = {}
        for (row, payer, rate, month), quantities in self._quantities.items():
            sums = rows.setdefault(row, defaultdict(float))
            sums[rate, 0, ENERGY] += quantities[ENERGY]
            for tier, part in enumerate(self._parts(rate, month, self._seconds[payer, rate, month])):
                for kind, seconds in enumerate(quantities[:ENERGY]):
                    sums[rate, tier, kind] += seconds * part
        # Five places drop the noise of summing floats, which could tip half a cent either way.
        return {
            row: [Charge(*what, Decimal(f"{amount:.5f}")) for what, amount in sums.items() if amount >= 1e-5]
            for row, sums in rows.items()
        }

    def _parts(self, rate: Rate, month: Period | None, seconds: float) -> Iterator[float]:
        """The part of a payer's `seconds` in each tier. Two bills for halves of a month share its tiers."""
        scale = 1.0
        if month:
            billed = Period(max(month.since, self._period.since), min(month.until, self._period.until))
            scale = billed.overlap(*rate.holds) / (month.until - month.since)
            self.prorated |= scale < 1
        floors = [float(hours) * 3600 * scale for hours, _ in rate.tiers]
        for floor, ceiling in zip(floors, [*floors[1:], math.inf]):
            yield max(min(seconds, ceiling) - floor, 0) / seconds if seconds > 0 else 0
