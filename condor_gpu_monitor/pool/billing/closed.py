"""Closed bills, which are kept in the archive's folder `bills`.

NAME.json has a bill with its rates, leases and time zone. NAME.parquet has the cost of each job and lease.
A bill is closed from the moment that its JSON file exists, and neither file changes afterwards.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, json

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import make_folder_like, replace_file
from condor_gpu_monitor.common.host.locks import try_lock
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.billing.invoice import Adjustment, IssuedBill
from condor_gpu_monitor.pool.billing.rates import Rate, Rates
from condor_gpu_monitor.pool.history.coverage import Coverage, Period

FORMAT = 1
_LOCALTIME = "/etc/localtime"
_Read = TypeVar("_Read")


class _BillFormat(Struct):
    format: int


class _Adjustments(Struct):
    adjustments: list[Adjustment]


class _Header(_BillFormat):
    since: float
    until: float
    local_period: list[str]  # the same two times, by the clock of `time_zone`


class _Summary(_Header):
    """What must be known of every closed bill, which is quick to read."""

    bill: _Adjustments


class ClosedBill(_Header):
    closed: float
    time_zone: str  # a value for TZ, or the name of a zone file beside this one
    rates: list[Rate]
    leases: list[dict[str, Any]]
    statement: str
    gaps: list[str]
    notes: list[str]
    bill: IssuedBill

    @property
    def period(self) -> Period:
        return Period(self.since, self.until)

    def read_rates(self) -> Rates:
        return Rates(f"the closed bill {self.bill.name}", self.rates, self.bill.currency, [], self.until - 1)


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Turns an OSError into a UserError that has the words `failure`, and then the cause."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{failure}: {error.strerror}") from None


def _local(period: Period) -> list[str]:
    return [datetime.fromtimestamp(end).isoformat() for end in period if math.isfinite(end)]


class ClosedBills:
    """The closed bills of the archive in `archive`."""

    def __init__(self, archive: str) -> None:
        self.folder = Path(archive, "bills")

    def _summaries(self) -> dict[str, _Summary]:
        """The closed bills' summaries by name, oldest first."""
        with _explained(f"cannot read the closed bills in {self.folder}"):
            files = os.listdir(self.folder) if os.path.lexists(self.folder) else []
        names = [file.removesuffix(".json") for file in files if file.endswith(".json") and file[0] != "."]
        return dict(sorted(((it, self._read(it, _Summary)) for it in names), key=lambda it: it[1].since))

    def _read(self, name: str, kind: type[_Read]) -> _Read:
        path = self.folder / f"{name}.json"
        with _explained(f"cannot read the closed bill {path}"):
            content = path.read_bytes()
        try:
            if json.decode(content, type=_BillFormat).format > FORMAT:
                raise UserError(f"the closed bill {path} is of a later release; upgrade to read it")
            return json.decode(content, type=kind)
        except DecodeError as error:
            raise UserError(
                f"the closed bill {path} is damaged, so restore it from a backup: {error}"
            ) from None

    def of(self, period: Period) -> ClosedBill | None:
        """The bill of just that period. Its dates may be given in another time zone than the bill's."""
        for name, it in self._summaries().items():
            if period == (it.since, it.until) or _local(period) == it.local_period:
                return self._read(name, ClosedBill)
        return None

    def overlapping(self, period: Period) -> list[str]:
        return [name for name, it in self._summaries().items() if period.overlap(it.since, it.until)]

    def before(self, period: Period) -> Iterator[ClosedBill]:
        summaries = self._summaries().items()
        return (self._read(name, ClosedBill) for name, it in summaries if it.until <= period.since)

    def carried(self, bill: str) -> list[tuple[str, Adjustment]]:
        """The adjustments to the bill of that name, each with the name of the closed bill that has it."""
        summaries = self._summaries().items()
        return [(name, each) for name, it in summaries for each in it.bill.adjustments if each.bill == bill]

    def create_closed_items(self, bill: str, database: Database) -> None:
        """Creates the table `closed_items`: the bill's table `items`, as it was when it was closed."""
        path, copy = self.folder / f"{bill}.parquet", Path(database.folder, "closed")
        with _explained(f"cannot read {path}"):
            copy.write_bytes(path.read_bytes())  # DuckDB would take a * in the archive's path for a pattern.
        if not database.load_parquet("closed_items", str(copy)):
            raise UserError(f"{path} is damaged, so restore it from a backup")

    @contextmanager
    def time_zone_of(self, closed: ClosedBill) -> Iterator[None]:
        """Makes the bill's time zone this process's own for a while."""
        old, zone = os.environ.get("TZ"), closed.time_zone
        os.environ["TZ"] = f":{self.folder.absolute() / zone}" if zone.endswith(".tzif") else zone
        time.tzset()
        try:
            yield
        finally:
            del os.environ["TZ"]
            os.environ.update({} if old is None else {"TZ": old})
            time.tzset()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps others from closing a bill, so that no period or adjustment is billed twice."""
        with _explained(f"cannot write to {self.folder}"):
            make_folder_like(str(self.folder), str(self.folder.parent))
            lock = try_lock(str(self.folder / ".lock"))
        if lock is None:
            raise UserError(f"another command is closing a bill in {self.folder}")
        try:
            yield
        finally:
            os.close(lock)

    def close(
        self,
        bill: IssuedBill,
        rates: Rates,
        leases: Sequence[Lease],
        coverage: Coverage,
        database: Database,
        read_files: Iterable[str],
    ) -> ClosedBill:
        """Stores the bill, and the table `items` of `database`. The caller holds the lock.

        Others may read it only if they may read each of `read_files`, from which it was made.
        """
        is_public = all(os.stat(path).st_mode & 0o004 for path in read_files if os.path.isfile(path))
        period, files = coverage.period, {}
        if os.path.lexists(self.folder / f"{bill.name}.json"):
            raise UserError(f"{self.folder} already has a bill named {bill.name}")
        zone = os.environ.get("TZ", os.path.realpath(_LOCALTIME).partition("/zoneinfo/")[2])
        if not zone and "TZ" not in os.environ and os.path.exists(_LOCALTIME):
            zone = f"{bill.name}.tzif"
            files[zone] = Path(_LOCALTIME).read_bytes()
        closed = ClosedBill(
            FORMAT,
            *period,
            _local(period),
            time.time(),
            zone or "UTC0",
            rates.all,
            [
                {**lease._asdict(), "gpus": [gpu._asdict() for gpu in lease.gpus]}
                for lease in leases
                if period.overlap(lease.start, lease.end)
            ],
            coverage.statement(),
            list(coverage.gaps),
            list(coverage.notes),
            bill,
        )
        files[f"{bill.name}.parquet"] = database.as_parquet("FROM items")
        files[f"{bill.name}.json"] = json.encode(closed)
        mode = 0o644 if is_public else 0o600
        with _explained(f"the bill is not closed: cannot write to {self.folder}"):
            for name, content in files.items():
                replace_file(str(self.folder / name), content, durable=True, mode=mode)
        return closed
