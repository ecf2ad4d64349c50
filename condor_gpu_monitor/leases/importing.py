"""Leases from a spreadsheet's CSV: all of them or none."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.sheet import Row, read_sheet, refuse_rows
from condor_gpu_monitor.common.inputs.sheet_dates import SheetDates
from condor_gpu_monitor.leases.database import LeaseBook
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, checked

COLUMNS = {
    "Owner": ["user", "username", "account", "reserved by", "who"],
    "Machine": ["host", "hostname", "node", "server"],
    "GPUs": ["gpu", "gpu id", "gpu ids", "device", "devices"],
    "Count": ["gpu count", "number of gpus"],
    "Start": ["starts", "start date", "start time", "expected start", "from", "begin"],
    "Expires": ["expiry", "expiry date", "expiration", "end", "ends", "end date", "end time", "until", "to"],
    "Reason": ["purpose", "why"],
    "Group": ["accounting group"],
    "Project": ["project name"],
    "Model": ["gpu model"],
    "Status": [],
}
REQUIRED = "Owner", "Machine", "Start", "Expires", "Reason"
CALLED_OFF = "released", "cancelled", "canceled", "withdrawn", "rejected", "deleted"

# From a machine, the ids that were typed, a model and a count, to the GPUs that they mean.
FindGpus = Callable[[str, list[str], "str | None", "int | None"], tuple[LeasedGpu, ...]]


class Imported(NamedTuple):
    added: list[Lease]
    present: list[Lease]


def split_ids(text: str) -> list[str]:
    """The ids in a list. None, as for `all`, means the whole machine."""
    ids = [name for name in re.split(r"[\s,;|]+", text) if name]
    return [] if [name.lower() for name in ids] in (["all"], ["*"]) else ids


def read_leases(path: str, day_first: bool | None, now: int, find_gpus: FindGpus) -> dict[int, Lease]:
    """By line. A row whose Status calls it off is passed over."""
    sheet = read_sheet(path, COLUMNS, REQUIRED, free_text=["Reason"])
    rows = [row for row in sheet.rows if row.cells.get("Status", "").lower() not in CALLED_OFF]
    if {"Lease", "Released"} <= set(sheet.other_columns):
        # Our own `lease list --csv` spells out line breaks and other control characters.
        rows = [row._replace(cells={name: _unspelled(it) for name, it in row.cells.items()}) for row in rows]
    dates = SheetDates(path, sheet._replace(rows=rows), ["Start", "Expires"], day_first)
    leases, problems = {}, []
    for row in rows:
        try:
            leases[row.line] = _lease(row, dates, now, find_gpus)
        except UserError as error:
            problems.append(f"line {row.line}: {error}")
    refuse_rows(f"nothing was imported from {path}:", problems)
    return leases


def _unspelled(text: str) -> str:
    return re.sub(r"\\([nrt]|x[01][0-9a-f])", lambda found: found[0].encode().decode("unicode_escape"), text)


def _lease(row: Row, dates: SheetDates, now: int, find_gpus: FindGpus) -> Lease:
    cells = row.cells
    empty = [column for column in REQUIRED if column not in cells]
    if empty:
        raise UserError(f"it has no {', '.join(empty)}")
    start = dates.read(row, "Start", now)
    expires = dates.read(row, "Expires", start)
    listed, count = cells.get("GPUs", ""), None if "GPUs" in cells else cells.get("Count")
    if re.fullmatch(r"[1-9]\d*", listed):
        raise UserError(f"GPUs {listed} could be an index or a count: write #{listed}, or use a column Count")
    whole = re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", count or "", re.ASCII)
    if count and not whole:
        raise UserError(f"the Count {count!r} is not a whole number")
    gpus = find_gpus(
        cells["Machine"], split_ids(listed), cells.get("Model"), int(whole[1]) if whole else None
    )
    names = cells["Owner"], cells["Reason"], cells["Machine"]
    return checked(Lease(*names, gpus, start, expires, cells.get("Group"), cells.get("Project")))


def import_leases(path: str, leases: dict[int, Lease], book: LeaseBook) -> Imported:
    imported, problems = Imported([], []), []
    lines: dict[str, int] = {}
    rows: dict[int, Lease] = {}  # by a lease's number
    for line, lease in leases.items():
        # Two rows may lease the same count for different purposes.
        twins = (it for it in book.twins_of(lease) if not it.is_count or rows.get(it.id, lease) == lease)
        twin = next(twins, None)
        try:
            if twin:
                imported.present.append(twin)
                rows[twin.id] = lease
            else:
                imported.added.append(book.add(lease, "import"))
                rows[imported.added[-1].id] = lease
                lines[f"overlaps lease {imported.added[-1].id},"] = line
        except UserError as error:
            # A lease of this same file will have no number once the import is undone.
            told = re.sub(
                r"overlaps lease \d+,",
                lambda match: f"overlaps line {lines[match[0]]}," if match[0] in lines else match[0],
                str(error),
                count=1,
            )
            problems.append(f"line {line}: {told}")
    refuse_rows(f"nothing was imported from {path}:", problems)
    return imported
