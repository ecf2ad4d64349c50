"""The one pricing: quantities of the allocation table at the rate and the tier that hold for them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal, localcontext
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.inputs.times import month_start, show_time
from condor_gpu_monitor.leases.lease import LeasedGpu
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.billing.rates import EXACT, Rate, Rates, cents
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.run import part_of_device
from condor_gpu_monitor.pool.reports.grouping import RowKey

# In the order of a rate's prices, and then energy.
KINDS = "Used", "Idle", "Unmeasured", "ReservedIdle", "Energy"
ENERGY = KINDS.index("Energy")
# The SQL for each kind's seconds or joules. Suspended time is not charged.
BILLED = "used", "idle", "greatest(unmeasured - suspended, 0)", "reserved", "joules"
_SAME_PRICE = " AND ".join(
    f"p.{column} IS NOT DISTINCT FROM a.{column}" for column in ("payer", "span_since", "model", "profile")
)


class Charge(NamedTuple):
    rate: Rate
    tier: int
    kind: int  # in KINDS
    quantity: Decimal  # GPU-seconds or joules

    @property
    def price(self) -> Decimal:
        return self.rate.per_kwh if self.kind == ENERGY else self.rate.tiers[self.tier][1][self.kind]


class Pricing:
    """Prices the selected rows of a table that was built with `cuts=rates.changes`.

    `payer` is the SQL for whoever has tiers of their own. A table has one pricing at a time.
    """

    def __init__(self, table: AllocationTable, rates: Rates, payer: str = "owner") -> None:
        self._database, self._payer = table.database, payer
        self._rates = {rate.line: rate for rate in rates.all}
        self.unpriced: set[str] = set()  # the GPUs that have no rate, in words
        self.prorated = False  # whether a month's tiers were cut down to a part of it
        self._database.execute(
            f"""CREATE OR REPLACE TABLE billed_time AS
            SELECT {payer} AS payer, model, profile, model_name, span_since, month,
                fsum((held - suspended + reserved) * charged * share) AS board_seconds,
                fsum((held - suspended + reserved) * charged * part) AS device_seconds
            FROM allocations WHERE selected AND NOT flocked GROUP BY ALL"""
        )
        chosen, tiers = [], {}
        for model, profile, name, since, month in self._database.rows(
            "SELECT DISTINCT model, profile, model_name, span_since, month FROM billed_time ORDER BY ALL"
        ):
            rate = rates.find(model, profile, -math.inf if since is None else since)
            # A run without dates can have only a price that never changed.
            if not rate or (since is None and rate.holds != Period()):
                self.unpriced.add((name or "GPUs of unknown model") + _when(rates, model, profile, since))
                continue
            chosen.append((model, profile, since, rate.line, bool(rate.profile)))
            tiers[rate.line, month] = self._tier_floors(rate, since, table.coverage.period)
        self._database.create_table(
            "chosen_rates", "model TEXT, profile TEXT, span_since DOUBLE, rate INT, by_slice BOOLEAN", chosen
        )
        self._database.create_table(
            "tiers",
            "rate INT, month TEXT, tier INT, floor DOUBLE, price DOUBLE[]",
            (
                (line, month, tier, floor, [*map(float, (*rate.tiers[tier][1], rate.per_kwh))])
                for (line, month), floors in tiers.items()
                for rate in [self._rates[line]]
                for tier, floor in enumerate(floors)
            ),
        )
        self._database.execute_file(__package__, "pricing.sql")

    def _tier_floors(self, rate: Rate, when: float | None, period: Period) -> list[float]:
        """The seconds at which the rate's tiers begin in that month. A part of a month has a part of each."""
        scale = 1.0
        if len(rate.tiers) > 1 and when is not None:
            month = Period(month_start(when), month_start(when, 1))
            billed = Period(max(month.since, period.since), min(month.until, period.until))
            scale = billed.overlap(*rate.holds) / (month.until - month.since)
            self.prorated |= scale < 1
        return [float(hours) * 3600 * scale for hours, _ in rate.tiers]

    def create_priced_view(self) -> None:
        """Creates the view `priced`: the selected allocations with `payer`, `billed` seconds and `cost`.

        Each has the average price of its payer's tiers. `cost` is unrounded, and NULL where there is no rate.
        """
        prices = ", ".join(f"fsum(tier_part * prices.price[{kind + 1}])" for kind in range(ENERGY))
        hourly = " + ".join(f"{seconds} * price[{kind + 1}]" for kind, seconds in enumerate(BILLED[:ENERGY]))
        self._database.execute(
            f"""CREATE OR REPLACE VIEW priced AS
            SELECT a.*, ({" + ".join(BILLED[:ENERGY])}) * charged * if(by_slice, part, share) AS billed,
                if(flocked, 0, charged * (
                    ({hourly}) * if(by_slice, part, share) / 3600 + joules * per_kwh / 3.6e6)) AS cost
            FROM (SELECT *, {self._payer} AS payer FROM allocations WHERE selected) a
            LEFT JOIN (
                SELECT payer, model, profile, span_since, by_slice, [{prices}] AS price,
                    max(prices.price[{ENERGY + 1}]) AS per_kwh
                FROM prices GROUP BY ALL) p ON {_SAME_PRICE}"""
        )

    def charges(self, keys: Sequence[str], source: str = "allocations") -> dict[RowKey, list[Charge]]:
        """The charges for each value of the SQL expressions `keys`. One with a GPU of no rate is left out.

        `source` is a relation with the columns of `allocations`.
        """
        named = ", ".join(f"{key} AS key_{number}" for number, key in enumerate(keys))
        sums = ", ".join(f"fsum({quantity} * charged) AS sum_{n}" for n, quantity in enumerate(BILLED))
        seconds = ", ".join(f"fsum(sum_{n} * tier_part * if(by_slice, part, share))" for n in range(ENERGY))
        found: dict[RowKey, list[Charge]] = {}
        unpriced = set()
        for row in self._database.stream(
            f"""WITH summed AS (
                SELECT {named}, {self._payer} AS payer, model, profile, span_since, share, part, {sums}
                FROM {source} WHERE selected AND NOT flocked GROUP BY ALL)
            SELECT COLUMNS('^key_'), rate, tier, {seconds}, fsum(if(tier = 0, sum_{ENERGY}, 0))
            FROM summed a LEFT JOIN prices p ON {_SAME_PRICE}
            GROUP BY ALL"""
        ):
            key, (line, tier, *amounts) = row[: len(keys)], row[len(keys) :]
            if line is None:
                unpriced.add(key)
                continue
            found.setdefault(key, []).extend(
                Charge(self._rates[line], tier, kind, _exact(amount))
                for kind, amount in enumerate(amounts)
                if amount and amount >= 1e-5
            )
        return {key: charges for key, charges in found.items() if key not in unpriced}


def _exact(amount: float) -> Decimal:
    # Five places drop the noise of summing floats, which could tip half a cent either way.
    return Decimal(f"{amount:.5f}")


def _when(rates: Rates, model: str | None, profile: str | None, since: float | None) -> str:
    """For a GPU with no rate at that time, the words that say when, if the dates may be the cause."""
    if not any(rate.pattern.matches(model, profile) for rate in rates.all):
        return ""
    if since is None:
        return " in runs without dates"
    later = [time for time in rates.changes if time > since]
    return f" before {show_time(later[0])}" if later else f" from {show_time(rates.changes[-1])}"


def in_units(quantity: Decimal, kind: int) -> Decimal:
    """GPU-seconds as GPU-hours, or joules as kWh."""
    return EXACT.divide(quantity, 3_600_000 if kind == ENERGY else 3600)


def costs(charges: Sequence[Charge]) -> list[Decimal]:
    """The cost of each of `KINDS`, each rounded once. Their sum is the total."""
    with localcontext(EXACT):
        amounts = [Decimal(0)] * len(KINDS)
        for charge in charges:
            amounts[charge.kind] += charge.price * charge.quantity
        return [cents(in_units(amount, kind)) for kind, amount in enumerate(amounts)]


def cost_of(rates: Rates | None, gpus: Iterable[tuple[Gpu | LeasedGpu, float]], price: str) -> Decimal | None:
    """The list price now of these GPUs' seconds, unrounded, for time that no history has yet.

    `price` is a field of `Prices`. The result is None if a GPU has no rate.
    """
    amount = Decimal(0)
    for gpu, seconds in gpus:
        rate = rates.find(gpu.model, gpu.profile) if rates else None
        if not rate:
            return None
        part = part_of_device(Gpu(model=gpu.model, profile=gpu.profile, share=gpu.share))
        amount += getattr(rate.prices, price) * _exact(seconds * (part if rate.profile else gpu.share))
    return amount / 3600 if rates else None
