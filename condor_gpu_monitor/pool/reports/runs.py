"""One flat row for each run, for analysts. runs.sql has the columns."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, hours, money, percent
from condor_gpu_monitor.pool.allocation.table import AllocationTable
from condor_gpu_monitor.pool.billing.charges import Pricing
from condor_gpu_monitor.pool.billing.rates import Rates, cents


def _in_cents(amount: Decimal) -> str:
    return money(cents(amount))


_TIMES = "Submitted", "Start", "End"
_FORMATTED = [
    *(Column(field, "START" if field == "Start" else None, show_time) for field in _TIMES),
    *(Column(field, field.upper()) for field in ("Owner", "Machine", "Outcome")),
    Column("JobId", "JOB"),
    Column("Run", "RUN", str),
    Column("GPUs", "GPUS", "{:g}".format),
    Column("GPUHoursAllocated", "GPU-HOURS", hours),
    Column("Utilization", "USE", percent),
    Column("Cost", "COST", _in_cents),
]


class RunRows:
    """The selected runs of a table, by start. `payer` is the SQL for whoever has tiers of their own."""

    def __init__(self, table: AllocationTable, rates: Rates | None, payer: str) -> None:
        self._database = database = table.database
        if rates:
            pricing = Pricing(table, rates, payer)
            pricing.create_priced_view()
            if pricing.unpriced:
                unpriced = ", ".join(sorted(pricing.unpriced)[:20])
                table.coverage.notes.append(
                    f"some runs have no cost: {rates.path} has no rate for {unpriced}"
                )
            table.coverage.notes += rates.warnings()
        else:
            database.execute(
                "CREATE VIEW priced AS SELECT *, NULL::DOUBLE AS cost FROM allocations WHERE selected"
            )
        database.set_variable("currency", "TEXT", rates and rates.currency)
        database.execute_file(__package__, "runs.sql")
        *fields, _ = (row[0] for row in database.rows("DESCRIBE run_rows"))
        for name in {name.lower() for name in table.attributes} & {field.lower() for field in fields}:
            raise UserError(f"--attribute can't take {name}, since the report has such a field")
        formatted = {column.field: column for column in _FORMATTED if rates or column.field != "Cost"}
        self.columns = [formatted.get(field, Column(field)) for field in fields]
        self.columns += [Column(name, name.upper()) for name in table.attributes]
        self._attributes = "".join(
            f", attributes[{number}] ->> '$' AS \"{name}\"" for number, name in enumerate(table.attributes, 1)
        )

    def _query(self, replacements: str = "") -> str:
        return f"""SELECT * EXCLUDE (attributes) {replacements} {self._attributes}
            FROM run_rows ORDER BY Start, GlobalJobId, Run, Runs DESC"""

    def __iter__(self) -> Iterator[Row]:
        fields = [column.field for column in self.columns]
        return (dict(zip(fields, row)) for row in self._database.stream(self._query()))

    def as_parquet(self) -> bytes:
        """The content of a Parquet file, in which times are timestamps."""
        times = ", ".join(f'to_timestamp("{field}") AS "{field}"' for field in _TIMES)
        return self._database.as_parquet(self._query(f"REPLACE ({times})"))
