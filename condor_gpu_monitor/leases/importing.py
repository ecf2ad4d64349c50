"""Reading a lease sheet, and bringing the database in line with it: all rows or none."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.cells import Choice, Model, Text, Time, count
from condor_gpu_monitor.common.inputs.sheet import (
    FROM,
    LAST_DAY,
    MACHINE,
    UNTIL,
    Layout,
    Row,
    Sheet,
    SheetColumn,
    refuse_rows,
)
from condor_gpu_monitor.common.names import gpu_key, machine_key, owner_key
from condor_gpu_monitor.leases.database import LeaseDatabase, Overlap
from condor_gpu_monitor.leases.lease import (
    MAX_GPUS,
    Lease,
    LeasedGpu,
    check_one_holder,
    checked,
    differences,
    is_gpu_id,
)

_STATUSES = {
    "held": "approved, granted, confirmed, accepted, booked, reserved, scheduled, upcoming, active, in use, "
    "running, expired, ended, completed, done, ok, yes, y, true, 1, x",
    "cancelled": "denied, rejected, declined, cancelled, canceled, withdrawn, deleted, no, n, false, 0",
    "skipped": "released, revoked, new, pending, requested, tentative, waitlisted, draft",
}
_STATUS = Choice({word: meaning for meaning, words in _STATUSES.items() for word in words.split(", ")})
LAYOUT = Layout(
    {
        "Owner": SheetColumn(Text(), "user, username, user id, login, account, reserved by, who, holder"),
        "Group": SheetColumn(Text(), "accounting group, team"),
        "Project": SheetColumn(Text(), "project name"),
        "Machine": MACHINE,
        "GPUs": SheetColumn(Text(), "gpu, gpu id, gpu ids, device, devices"),
        "Count": SheetColumn(
            count(MAX_GPUS),
            "# gpus, # gpu, # of gpus, gpus #, number of gpus, num gpus, "
            "no of gpus, n gpus, gpus requested, quantity, qty",
        ),
        "Model": SheetColumn(Model(), "gpu model, gpu type"),
        "Start": SheetColumn(Time(is_relative=True), f"from, expected start, {FROM.headings}"),
        "Expires": SheetColumn(Time(is_end=True, is_relative=True), f"until, {UNTIL.headings}"),
        "Last day": LAST_DAY,
        "Reason": SheetColumn(Text(is_free=True), "purpose, why, justification"),
        "Status": SheetColumn(_STATUS, "state"),
        "Approved": SheetColumn(_STATUS, "approval, confirmed, granted, decision"),
    },
    ["Owner or Group", "Machine", "Start", "Expires or Last day", "Reason"],
    r"gpus?\b(?! hours)|repeat|recur|weekly|daily|weekdays?|denied|reject|revoke|withdraw|extend|renew|return"
    r"|\b(mig|profile|slices?|zone|timezone|tz|cards?|nodes|machines|users|owners|members|every|start|end)\b"
    r"|^(date|day|time|type|number|amount|how many|share|ok)$",
)
# These differ between two leases, rather than between two versions of one.
_IDENTITY = {"owner"}, {"machine"}, {"GPUs", "model"}, {"start", "expiry"}

# From a machine, the ids that were typed, a model and a count, to the GPUs that they mean.
FindGpus = Callable[[str, list[str], "str | None", "int | None"], tuple[LeasedGpu, ...]]


class LeaseSheet(NamedTuple):
    path: str
    held: dict[int, Lease]  # by line
    cancelled: dict[int, Lease]  # the rows that are denied or cancelled, where they are complete
    columns: set[str]
    warnings: list[str]


class Imported(NamedTuple):
    added: list[Lease]
    present: list[Lease]
    changes: list[str]  # a sentence for each lease that was corrected or withdrawn
    warnings: list[str]


def split_ids(text: str) -> list[str]:
    """The GPU ids in a list. `all` gives an empty list, which means the whole machine."""
    ids = [name for name in re.split(r"[\s,;|]+", text) if name]
    return [] if [name.lower() for name in ids] in (["all"], ["*"]) else ids


def read_leases(path: str, date_order: str | None, now: int, find_gpus: FindGpus) -> LeaseSheet:
    sheet = Sheet(path, LAYOUT, now, date_order)
    # Our own `lease list --csv` escapes control characters, and has columns that only describe a lease.
    is_ours = {"Lease", "Released"} <= set(sheet.ignored)
    found = LeaseSheet(path, {}, {}, set(sheet.headings), [] if is_ours else sheet.warnings)
    skipped: defaultdict[str, list[str]] = defaultdict(list)

    def add(row: Row) -> None:
        if is_ours:
            row.values.update(
                {name: _unescaped(it) for name, it in row.values.items() if isinstance(it, str)}
            )
        if "Approved" in sheet.headings and "Approved" not in row.values:
            raise UserError(f"its {sheet.headings['Approved']} is empty; write yes or no")
        column = next((it for it in ("Status", "Approved") if row.values.get(it, "held") != "held"), None)
        if not column:
            found.held[row.line] = _lease(row, find_gpus, is_ours)
            return
        skipped[f"{sheet.headings[column]} is {row.texts[column]!r}"].append(str(row.line))
        if row.values[column] == "cancelled":
            try:
                found.cancelled[row.line] = _lease(row, find_gpus, is_ours)
            except UserError:  # Such a row never became a lease.
                return

    sheet.read(add, f"nothing was imported from {path}:")
    for group in sorted({it.group for it in found.held.values() if it.group and " " in it.group}):
        found.warnings.append(f"{path}: no job can be in the group {group!r}, since it has a space")
    for why, lines in skipped.items():
        shown = ", ".join(lines[:10]) + ", ..." * (len(lines) > 10)
        found.warnings.append(f"{path}: {len(lines)} row(s) whose {why} give no lease (line {shown})")
    return found


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nrt]|x[01][0-9a-f])", lambda found: found[0].encode().decode("unicode_escape"), text)


def _lease(row: Row, find_gpus: FindGpus, is_ours: bool) -> Lease:
    values = row.values
    if empty := [it.split(" or ")[0] for it in LAYOUT.required if values.keys().isdisjoint(it.split(" or "))]:
        raise UserError(f"it has no {', '.join(empty)}")
    owner = values.get("Owner") or values["Group"]
    check_one_holder("owner", owner, spaces_too=not (is_ours or "Group" in values))
    start, expires = map(int, row.period("Start", "Expires"))
    listed, model = values.get("GPUs", ""), values.get("Model")
    number = int(values["Count"]) if "Count" in values else None
    if re.fullmatch(r"[1-9]\d*", listed):
        raise UserError(f"GPUs {listed} could be an index or a count: write #{listed}, or use a column Count")
    ids = split_ids(listed)
    if number is not None and not model and ids and not any(is_gpu_id(it) or it[0] == "#" for it in ids):
        listed, ids, model = "", [], listed  # Beside a count, a column "GPU" has the model.
    gpus = find_gpus(values["Machine"], ids, model, None if listed else number)
    if number not in (None, len(gpus)):
        raise UserError(f"its Count is {number}, but its GPUs are {len(gpus)}")
    names = owner, values["Reason"], values["Machine"]
    return checked(Lease(*names, gpus, start, expires, values.get("Group"), values.get("Project")))


def import_leases(sheet: LeaseSheet, database: LeaseDatabase, changed_rows: str | None) -> Imported:
    """Add the sheet's new leases.

    A row that looks like a changed version of a lease is refused, unless `changed_rows` is "update", which
    corrects or withdraws that lease, or "add", which takes the row for another lease.
    """
    imported = Imported([], [], [], [])
    matcher = _Matcher(sheet, database)
    new = matcher.without_present(imported)
    why = f"imported from {sheet.path}"[:200]
    lines: dict[int, int] = {}  # by the number of a lease that this import writes
    problems = []
    for line, row in sheet.cancelled.items() if changed_rows != "add" else ():
        if lease := matcher.take(row, lambda changed: not any(changed & fields for fields in _IDENTITY)):
            database.withdraw(lease.id, why)
            imported.changes.append(f"line {line}: lease {lease.id} is withdrawn")
    for line, row in list(new.items()) if changed_rows != "add" else ():
        if lease := matcher.take(row, _is_correction, at_same_time=True):
            corrected = matcher.corrected(lease, new.pop(line))
            changed = "; ".join(differences(lease, corrected).values())
            imported.changes.append(f"line {line}: lease {lease.id} gets {changed}")
            # Two leases may swap their GPUs or times, so overlaps are checked once all are changed.
            lines[database.correct(corrected, why, check_overlap=False).id] = line
    if changed_rows is None:
        refuse_rows(
            f"nothing was imported, since {sheet.path} differs from leases on record. "
            "Give --update to change them as follows, or --add if these rows are other leases:",
            imported.changes,
        )
    corrections = {line: database.lease(number) for number, line in lines.items()}
    for line, lease in {**corrections, **new}.items():
        try:
            if lease.id:
                database.refuse_overlap(lease)
                continue
            imported.added.append(database.add(lease, "import"))
            lines[imported.added[-1].id] = line
        except Overlap as error:
            # A lease of this same file has no number once the import is undone.
            other = f"line {lines[error.other]}" if error.other in lines else f"lease {error.other}"
            problems.append(f"line {line}: " + str(error).replace(f"lease {error.other},", f"{other},", 1))
    refuse_rows(f"nothing was imported from {sheet.path}:", problems)
    if changed_rows != "add" and (moved := list(matcher.moved(new))):
        pairs = ", ".join(f"line {line} and lease {number}" for line, number in moved[:5])
        imported.warnings.append(
            f"{len(moved)} new row(s) differ only in time from a lease not in the sheet, such as {pairs}; "
            "if a row replaces its lease, run `lease withdraw` on that"
        )
    return imported


def _is_correction(changed: set[str]) -> bool:
    """Whether a row that overlaps a lease in time, and differs in these fields, is probably that lease."""
    if "reason" in changed:
        return changed.isdisjoint({"owner", "machine", "GPUs", "start"})
    return sum(bool(changed & fields) for fields in _IDENTITY) <= 1 or changed.isdisjoint(
        {"owner", "machine"}
    )


class _Matcher:
    """Pairs a sheet's rows with the leases on record. Each lease pairs with one row at most."""

    def __init__(self, sheet: LeaseSheet, database: LeaseDatabase) -> None:
        self._sheet, self._database = sheet, database
        self._taken: set[int] = set()
        self._alike: defaultdict[object, list[Lease]] = defaultdict(list)
        self._leases = database.leases(withdrawn=True)
        for lease in self._leases:
            for key in self._keys(lease):
                self._alike[key].append(lease)

    @staticmethod
    def _keys(lease: Lease) -> Iterable[object]:
        """A lease and a row must share one of these to be compared. An equal pair shares the first."""
        owner, machine = owner_key(lease.owner), machine_key(lease.machine)
        return (owner, machine, lease.start), (lease.reason, owner), (lease.reason, None, machine)

    def without_present(self, imported: Imported) -> dict[int, Lease]:
        """The rows, by line, that equal no lease and no earlier row. The others are noted in `imported`."""
        new: dict[int, Lease] = {}
        seen = set()
        for line, row in self._sheet.held.items():
            alike = [] if row in seen else self._alike[next(iter(self._keys(row)))]
            equal = (it for it in alike if it.id not in self._taken and not self._changed(it, row))
            lease = min(equal, key=lambda it: it.withdrawn, default=None)
            if lease:
                self._taken.add(lease.id)
                if lease.withdrawn:
                    imported.warnings.append(f"line {line} is lease {lease.id}, which stays withdrawn")
            if lease or row in seen:
                imported.present.append(lease or row)
            else:
                new[line] = row
            seen.add(row)
        return new

    def take(self, row: Lease, fits: Callable[[set[str]], bool], at_same_time: bool = False) -> Lease | None:
        """The free lease that differs least from the row, among those whose changed fields fit."""
        changes = {
            lease: self._changed(lease, row)
            for key in self._keys(row)
            for lease in self._alike[key]
            if lease.id not in self._taken
            and not lease.withdrawn
            and (not at_same_time or (lease.start < row.expires and row.start < lease.end))
        }
        found = min(
            (it for it in changes if fits(changes[it])), key=lambda it: len(changes[it]), default=None
        )
        if found:
            self._taken.add(found.id)
        return found

    def moved(self, rows: dict[int, Lease]) -> Iterator[tuple[int, int]]:
        """The line of each row that is an unpaired lease at another time, with that lease's number."""

        def key(lease: Lease) -> object:
            gpus = tuple(gpu_key(lease.machine, gpu.id) for gpu in lease.gpus)
            return owner_key(lease.owner), lease.reason, gpus

        free = {key(it): it.id for it in self._leases if it.id not in self._taken and it.released is None}
        return ((line, free[key(row)]) for line, row in rows.items() if key(row) in free)

    def _changed(self, lease: Lease, row: Lease) -> set[str]:
        return set(differences(lease, self.corrected(lease, row)))

    def corrected(self, lease: Lease, row: Lease) -> Lease:
        """The lease as the row has it. It keeps its renewals, and what the sheet has no column for."""
        columns = self._sheet.columns
        is_renewed = row.expires < lease.expires and row.expires in self._database.expiries(lease.id)
        return row._replace(
            id=lease.id,
            released=lease.released,
            expires=lease.expires if is_renewed else row.expires,
            group=row.group if "Group" in columns else lease.group,
            project=row.project if "Project" in columns else lease.project,
        )
