"""A bill: the cost of used, idle, unmeasured and reserved-idle time and of energy, for each payer."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal, localcontext

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, money, to_hours
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu
from condor_gpu_monitor.pool.billing.charges import ENERGY, KINDS, Charge, Charges, RowKey, in_units
from condor_gpu_monitor.pool.billing.rates import EXACT, Rate, Rates, cents
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.reports.accounts import Account, Accounts
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.shares import model_name, part_of_device
from condor_gpu_monitor.pool.reports.spans import Spans


def payer_among(grouping: Grouping) -> str:
    """The first key that names someone who can pay."""
    payers = "owner", "group", "project", *grouping.attributes
    return next((name for name in grouping.names if name in payers), "owner")


def refuse_gaps(coverage: Coverage) -> None:
    if coverage.gaps:
        gaps = "".join(f"\n  {printable(gap)}" for gap in coverage.gaps)
        raise UserError(
            f"the history has gaps, so the bill would be short:{gaps}\n"
            "Narrow the period, or give --allow-partial."
        )


class Bill:
    """Add every run, and then `settle` it. `payer` is the key whose values each have their own tiers."""

    def __init__(
        self, grouping: Grouping, period: Period, rates: Rates, leases: Sequence[Lease], payer: str = ""
    ) -> None:
        self.grouping, self.period, self.rates = grouping, period, rates
        (self.payer,) = Grouping([payer or payer_among(grouping)]).keys
        tiered = any(len(rate.tiers) > 1 for rate in rates.all)
        self._fine = Grouping([*grouping.names, *[self.payer.name] * tiered], grouping.depth)
        self.attributes = self._fine.attributes
        spans = Spans(grouping.unit or ("month" if tiered else None), rates.changes)
        self._accounts = Accounts(self._fine, period, spans, leases)
        self.add = self._accounts.add
        self.charges: dict[RowKey, list[Charge]] = {}

    def settle(self, coverage: Coverage) -> None:
        """Fills `charges`, and adds the bill's warnings to `coverage`."""
        if not self._accounts.add_leases(coverage):
            coverage.notes.append(
                "leases are not charged, since runs that were not read may have used their GPUs"
            )
        deque(self._accounts.settle(divide=True), maxlen=0)
        charges = self._price_accounts()
        self.charges = charges.by_row()
        coverage.notes += self._uncharged()
        if charges.prorated:
            coverage.notes.append(
                "free hours and tiers are cut in proportion where a rate is billed for part of a month"
            )
        if not coverage.has_queue:
            coverage.notes.append(
                "the files have no job that was still in the queue. Those are not charged, and their "
                "leased GPUs look unused: add a file of `condor_q -allusers -long`"
            )
        coverage.notes += self.rates.warnings()
        coverage.notes += self.grouping.warnings(list(map(self.grouping.cells, self.charges)))

    def _price_accounts(self) -> Charges:
        charges, unpriced = Charges(self.period), set()
        for account, sums in zip(self._accounts.accounts, self._accounts.sums):
            seconds = sums.used, sums.idle, sums.unmeasured, sums.reserved
            # An account with no model and no time has given its time to one that names the model.
            if account.of_run is None or not (account.model or any(seconds)):
                continue
            model, rate = model_name(Gpu(model=account.model, profile=account.profile)), self._rate(account)
            if not rate:
                unpriced.add((model or "GPUs of unknown model") + self._when(account))
                continue
            key = self._fine.key(account.of_run, account.span, model, account.gpu)
            payer, weight = self._fine.cells(key).get(self.payer.field), _weight(rate, account)
            quantities = [*(weight * it for it in seconds), sums.joules]
            charges.add(key[: len(self.grouping.keys)], payer, rate, account.span, quantities)
        if unpriced:
            raise UserError(
                f"{self.rates.path} has no rate for {printable(', '.join(sorted(unpriced)[:20]))}: "
                "add a row for each, or one whose Model is *"
            )
        return charges

    def _uncharged(self) -> Iterator[str]:
        """Warnings of the hours that are charged less than the ads say, or on an assumption."""
        accounts = self._accounts
        selected = [pair for pair in zip(accounts.accounts, accounts.sums) if pair[0].of_run is not None]
        has_price = any(rate.energy for rate in self.rates.all)
        energy = "are charged no energy" if has_price else "add no CO2"
        is_flat = all(rate.pattern == ("*", None) for rate in self.rates.all)
        unnamed = [sums for it, sums in selected if not (it.model or it.profile or is_flat)]
        for seconds, what in (
            (
                sum(sums.used + sums.idle + sums.unmeasured + sums.reserved for sums in unnamed),
                "were on GPUs whose model no ad names, and are priced by the row *",
            ),
            (
                sum(sums.overlapped * part_of_device(it.share, it.profile) for it, sums in selected),
                "were on a GPU that another job was paying for, and are not charged",
            ),
            (
                accounts.assumed,
                "of earlier runs with no ad are charged as the kind of GPU that the job had next",
            ),
            (
                sum(sums.suspended * it.share for it, sums in selected),
                "were spent suspended, and are not charged",
            ),
            (
                sum(sums.no_energy * it.share for it, sums in selected if has_price or self.rates.has_co2),
                f"have no energy figure, and {energy}",
            ),
        ):
            if seconds >= 1:
                yield f"{hours(seconds / 3600)} GPU-hours {what}"
        if len(selected) < len(accounts.accounts) and any(sums.reserved for sums in accounts.sums):
            yield "leases belong to no schedd, so a bill for another --name has them too"

    def _rate(self, account: Account) -> Rate | None:
        rate = self.rates.find(
            account.model, account.profile, -math.inf if account.span is None else account.span
        )
        # A run without dates can have only a price that never changed.
        return None if rate and account.span is None and rate.holds != Period() else rate

    def _when(self, account: Account) -> str:
        """For an account with no rate, where the dates may be the cause."""
        if not any(rate.pattern.matches(account.model, account.profile) for rate in self.rates.all):
            return ""
        if account.span is None:
            return " in runs without dates"
        later = [time for time in self.rates.changes if time > account.span]
        return f" before {show_time(later[0])}" if later else f" from {show_time(self.rates.changes[-1])}"

    def table(self) -> Table:
        grouping, currency = self.grouping, self.rates.currency
        rows = {
            key: {**grouping.cells(key), **priced(charges), "Currency": currency}
            for key, charges in self.charges.items()
        }
        titles = "USED", "IDLE", "UNMEASURED", "RESERVED-IDLE", "ENERGY", "TOTAL"
        costs = [Column(f"Cost{kind}", title, money) for kind, title in zip((*KINDS, "Total"), titles)]
        energy = [Column("EnergyKWh")]
        if self.rates.has_co2:
            energy = [Column("EnergyKWh", "KWH", hours), Column("CO2Kg", "CO2-KG", hours)]
        amounts = [Column(f"GPUHours{kind}") for kind in KINDS[:ENERGY]]
        figures = [
            Column("GPUHoursCharged", "GPU-HOURS", hours),
            *costs,
            Column("Currency"),
            *amounts,
            *energy,
        ]

        def summed(keys: Iterable[RowKey]) -> Row:
            cells = {it.field: [rows[key][it.field] for key in keys] for it in figures if it.title}
            return {field: None if None in values else sum(values) for field, values in cells.items()}

        ordered = list(rows.values())
        grouping.sort(ordered, lambda row: row["CostTotal"])
        return Table(
            f"Cost by {grouping.title}" + (f", in {currency}" if currency else ""),
            grouping.columns(figures),
            ordered,
            {**grouping.label("TOTAL"), **summed(rows)},
            "There is nothing to charge.",
            [{**label, **summed(keys)} for label, keys in grouping.families(rows)],
        )


def priced(charges: Sequence[Charge]) -> Row:
    """A row's figures. Each cost is rounded once, and totals are sums of rounded costs."""
    row: Row = {}
    with localcontext(EXACT):
        for index, kind in enumerate(KINDS):
            amount = sum((it.price * it.quantity for it in charges if it.kind == index), Decimal(0))
            row[f"Cost{kind}"] = cents(in_units(amount, index))
        row["CostTotal"] = sum(row.values())
    *seconds, joules = (float(sum(it.quantity for it in charges if it.kind == n)) for n in range(len(KINDS)))
    row.update({f"GPUHours{kind}": to_hours(value) for kind, value in zip(KINDS, seconds)})
    energies = [charge for charge in charges if charge.kind == ENERGY]
    grams = [in_units(it.quantity, ENERGY) * it.rate.grams for it in energies if it.rate.grams is not None]
    return {
        **row,
        "GPUHoursCharged": to_hours(sum(seconds)),
        "EnergyKWh": round(joules / 3_600_000, 9),
        "CO2Kg": round(float(sum(grams)) / 1000, 6) if len(grams) == len(energies) else None,
    }


def _weight(rate: Rate, gpu: Account | Gpu | LeasedGpu) -> float:
    """A profile's price is for the slice, and a model's for the board."""
    return part_of_device(gpu.share, gpu.profile) if rate.pattern.profile else gpu.share


def cost_of(rates: Rates | None, gpus: Iterable[tuple[Gpu | LeasedGpu, float]], price: str) -> Decimal | None:
    """What these GPUs' seconds cost at the field `price` of `Prices`, unrounded. None if one has no rate."""
    amount = Decimal(0)
    for gpu, seconds in gpus:
        rate = rates.find(gpu.model, gpu.profile) if rates else None
        if not rate:
            return None
        amount += getattr(rate.prices, price) * Decimal(f"{_weight(rate, gpu) * seconds:.5f}") / 3600
    return amount if rates else None
