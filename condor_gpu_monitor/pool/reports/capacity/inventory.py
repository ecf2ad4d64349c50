"""The GPUs that are installed: from a site's CSV file, or from the collector."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.models import board_of
from condor_gpu_monitor.common.inputs.sheet import Row, read_sheet, refuse_rows
from condor_gpu_monitor.common.inputs.sheet_dates import FROM_NAMES, UNTIL_NAMES, SheetDates
from condor_gpu_monitor.common.inputs.sheet_numbers import read_number
from condor_gpu_monitor.leases.lease import check_machine
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.shares import whole_device

COLUMNS = {
    "Machine": ["host", "hostname", "node", "server", "machine name", "node name"],
    "Model": ["gpu model", "gpu type", "gpu"],
    "Count": ["gpus", "gpu count", "quantity", "qty", "number", "number of gpus"],
    "From": [*FROM_NAMES, "installed", "in service"],
    "Until": [*UNTIL_NAMES, "retired", "removed", "decommissioned"],
}
REQUIRED = "Machine", "Model", "Count"
MOST_GPUS = 10_000  # in one row


class Installed(NamedTuple):
    machine: str
    model: str | None
    gpus: float
    during: Period


class Inventory(NamedTuple):
    rows: list[Installed]
    source: str  # as a sentence says where it is from
    warnings: list[str]
    devices: Mapping[str, Gpu]  # by id, those of the collector's whose ids are unique


def read_inventory(path: str, now: float) -> Inventory:
    sheet = read_sheet(path, COLUMNS, REQUIRED)
    dates = SheetDates(path, sheet, ["From", "Until"])
    rows, problems = [], []
    lines: dict[tuple[str, str, Period], int] = {}
    for row in sheet.rows:
        if row.cells.get("Machine", "").lower().rstrip(":") in ("total", "sum") and "Model" not in row.cells:
            continue
        try:
            rows.append(_installed(row, sheet.delimiter, Period(*dates.validity(row, now))))
            key = rows[-1].machine.lower(), row.cells["Model"].lower(), rows[-1].during
            if lines.setdefault(key, row.line) != row.line:
                raise UserError(f"it repeats line {lines[key]}; give those GPUs one row, with their Count")
        except UserError as error:
            problems.append(f"line {row.line}: {error}")
    refuse_rows(f"the inventory {path} has bad rows:", problems)
    if not rows:
        raise UserError(f"the inventory {path} has no rows")
    return Inventory(
        rows, path, [f"{path}: the column {name!r} is ignored" for name in sheet.other_columns], {}
    )


def _installed(row: Row, delimiter: str, during: Period) -> Installed:
    empty = [column for column in REQUIRED if column not in row.cells]
    if empty:
        raise UserError(f"it has no {', '.join(empty)}")
    check_machine(row.cells["Machine"])
    expected = f"a whole number up to {MOST_GPUS:,}"
    count = read_number("Count", row.cells["Count"], delimiter, expected)
    if count > MOST_GPUS or count != int(count):
        raise UserError(f"Count is {row.cells['Count']!r}, not {expected}")
    return Installed(row.cells["Machine"], " ".join(row.cells["Model"].split()), int(count), during)


def inventory_of(slots: Iterable[LiveSlot]) -> Inventory:
    """Each device once, however many slots list it. A slice counts as its part of the board."""
    devices: dict[tuple[str, str | None], Installed] = {}
    named = {}
    for slot in slots:
        for gpu, _ in slot.gpus:
            # Each pilot on a host counts its own GPUs from CUDA0.
            is_unique = (gpu.id or "").startswith(("GPU-", "MIG-"))
            key = slot.machine if is_unique else str(slot.ad.get("name")).split("@", 1)[-1], gpu.id
            if is_unique and gpu.id and gpu.model:
                named[gpu.id] = gpu
            known = devices.get(key)
            if not (known and known.model):
                share = whole_device(gpu).share
                devices[key] = Installed(slot.machine, board_of(gpu.model), share, Period())
    return Inventory(list(devices.values()), "the collector as it is now", [], named)
