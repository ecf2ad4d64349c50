"""How a closed bill differs from one that is made now, with its rates and time zone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, money
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.table import AllocationTable, allocation_table
from condor_gpu_monitor.pool.billing.closed import ClosedBill, ClosedBills
from condor_gpu_monitor.pool.billing.cost import Bill
from condor_gpu_monitor.pool.billing.invoice import (
    ZERO,
    Adjustment,
    create_items,
    issue,
    item_name,
    summed_table,
    total_of,
)
from condor_gpu_monitor.pool.billing.rates import cents
from condor_gpu_monitor.pool.reports.grouping import Grouping, id_fields
from condor_gpu_monitor.pool.reports.sources import Sources

# If jobs with more than this part of a bill's hours are no longer on record, then records were lost.
_MOST_VANISHED = 0.001
_COLUMNS = [
    Column("Item", "ITEM"),
    Column("GPUHoursClosed", "HOURS-CLOSED", hours, ""),
    Column("GPUHoursNow", "HOURS-NOW", hours, ""),
    Column("Amount", "DIFFERENCE", money),
    *map(Column, ("Currency", "JobId", "ClusterId", "ProcId", "Schedd", "Lease")),
]


class Changes:
    """What each payer owes beyond a closed bill. `leases` include the withdrawn ones.

    Raises UserError if the records are now less complete than they were, which is no cause for a credit.
    """

    def __init__(
        self, bills: ClosedBills, closed: ClosedBill, sources: Sources, leases: Sequence[Lease]
    ) -> None:
        self._closed = old = closed.bill
        self._by_payer = Grouping([old.payer])
        self._names: dict[Any, Any] = {}
        self._lines: defaultdict[Any, list[Row]] = defaultdict(list)
        if missing := {it["id"] for it in closed.leases} - {lease.id for lease in leases}:
            raise UserError(f"the lease database lacks its lease {min(missing)}")
        owed: defaultdict[Any, Decimal] = defaultdict(Decimal)
        for payer, rows in old.rows_by_payer().items():
            owed[self._key(payer)] -= total_of(rows)
        for adjustment in old.adjustments:
            owed[self._key(adjustment.payer)] += adjustment.amount
        with bills.time_zone_of(closed):
            bill = Bill(old.grouping, closed.period, closed.read_rates(), old.payer)
            history, valid = sources.history(closed.period), [it for it in leases if not it.withdrawn]
            with allocation_table(history, valid, **bill.table_options) as table:
                if gaps := [gap for gap in table.coverage.gaps if gap not in closed.gaps]:
                    raise UserError(gaps[0])
                bill.settle(table)
                for payer, rows in issue(bill, table).rows_by_payer().items():
                    owed[self._key(payer)] += total_of(rows)
                bills.create_closed_items(old.name, table.database)
                self._compare_items(bill, table)
        for name, adjustment in bills.carried(old.name):
            owed[self._key(adjustment.payer)] -= adjustment.amount
            self._add_line(adjustment.payer, f"already on {name}", -adjustment.amount)
        for key, amount in owed.items():
            if left := amount - sum(line["Amount"] for line in self._lines[key]):
                self._add_line(self._names[key], "rounding", left)
        self.adjustments = [Adjustment(old.name, self._names[key], it) for key, it in owed.items() if it]

    def _key(self, payer: Any) -> Any:
        key = self._closed.payer_key(payer)
        self._names.setdefault(key, payer)
        return key

    def _add_line(self, payer: Any, item: str, amount: Decimal, **fields: Any) -> None:
        key = self._key(payer)
        cells = {**dict.fromkeys(it.field for it in _COLUMNS), **self._by_payer.cells([self._names[key]])}
        self._lines[key].append(
            {**cells, "Item": item, "Amount": amount, "Currency": self._closed.currency, **fields}
        )

    def _compare_items(self, bill: Bill, table: AllocationTable) -> None:
        create_items(bill, table)
        [(count, vanished, billed)] = table.database.rows(
            """SELECT count(*), sum(hours), (SELECT sum(hours) FROM closed_items)
            FROM closed_items ANTI JOIN items USING (global_job_id) WHERE lease ISNULL"""
        )
        if count and vanished > _MOST_VANISHED * billed:
            raise UserError(f"{count:,} of its jobs are no longer on record")
        for payer, job_id, schedd, lease, before, now, difference in table.database.stream(
            """SELECT min(payer), job_id, schedd, lease, sum(if(is_closed, hours, 0)) AS before,
                sum(if(is_closed, 0, hours)) AS now, sum(if(is_closed, -cost, cost)) AS difference
            FROM (
                SELECT *, true AS is_closed FROM closed_items
                UNION ALL BY NAME SELECT *, false AS is_closed FROM items)
            GROUP BY if(?, lower(payer), payer), global_job_id, job_id, schedd, lease
            HAVING abs(difference) >= 0.005 OR abs(now - before) >= 0.0001
            ORDER BY lease, min(since), job_id""",
            bool(bill.payer.column),
        ):
            self._add_line(
                bill.by_payer.decoded([payer])[0],
                item_name(job_id, schedd, lease),
                cents(difference) + ZERO,
                GPUHoursClosed=round(before, 9),
                GPUHoursNow=round(now, 9),
                JobId=job_id,
                Schedd=schedd,
                Lease=lease,
                **id_fields(job_id),
            )

    def table(self) -> Table:
        """A line for each job and lease that changed. A payer's lines add up to what is still owed."""
        lines = [line for key in sorted(self._lines, key=str) for line in self._lines[key]]
        title = f"Changes since {self._closed.name} was closed"
        title += f", in {self._closed.currency}" if self._closed.currency else ""
        table = summed_table(title, self._by_payer.columns(_COLUMNS), lines)
        return table._replace(when_empty="Nothing has changed.")


def outstanding(
    bills: ClosedBills, later: Bill, sources: Sources, leases: Sequence[Lease], notes: list[str]
) -> Iterator[Adjustment]:
    """The adjustments to earlier closed bills that no closed bill has yet. `notes` gains what is left out."""
    for closed in bills.before(later.period):
        old = closed.bill
        try:
            found = Changes(bills, closed, sources, leases).adjustments
            terms = later.payer.name, later.by_payer.depth, later.rates.currency
            if found and (old.payer, old.roll_up, old.currency) != terms:
                raise UserError("it has another kind of payer, or another currency")
            yield from found
        except UserError as error:
            notes.append(f"no changes to {old.name} are carried over: {error}")
