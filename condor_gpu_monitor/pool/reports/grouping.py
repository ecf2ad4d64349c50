"""What a report has a row for: the keys of `--by`."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.names import group_key
from condor_gpu_monitor.common.tables.columns import Column, Row
from condor_gpu_monitor.pool.allocation.table import AllocationTable

RowKey = tuple[Any, ...]


class Key(NamedTuple):
    name: str
    field: str  # in JSON and CSV
    missing: str  # how a table shows the row of the runs that have no value
    column: str = ""  # of the allocation table; empty for a job attribute


KEYS = {
    key.name: key
    for key in (
        Key("owner", "Owner", "(unknown)", "owner"),
        Key("group", "Group", "(none)", "acct_group"),
        Key("project", "Project", "(none)", "project"),
        Key("schedd", "Schedd", "(unknown)", "schedd"),
        Key("job", "JobId", "(none)", "job_id"),
        Key("lease", "Lease", "(none)", "lease"),
        Key("outcome", "Outcome", "(none)", "outcome"),
        Key("machine", "Machine", "(unknown)", "machine"),
        Key("model", "Model", "(unknown)", "model_name"),
        Key("gpu", "GPU", "(unknown)", "gpu"),
        Key("day", "Day", "(undated)", "day"),
        Key("month", "Month", "(undated)", "month"),
    )
}
_DATES = "day", "month"
_DEEPEST = 20  # levels of subgroups that have subtotals
MOST_KEYS = 8


def _key_named(name: str) -> Key:
    if name.lower() in KEYS:
        return KEYS[name.lower()]
    if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII):
        raise UserError(f"--by takes {', '.join(KEYS)} or a job attribute's name, and not {name!r}")
    return Key(name, name, "(none)")


class Grouping:
    """The keys of a report's rows. A `RowKey` has a value for each of `keys`.

    `names` may each hold several, with commas. Groups deeper than `depth` count as their parents.
    """

    def __init__(self, names: Iterable[str], depth: int | None = None) -> None:
        keys = [_key_named(name.strip()) for text in names for name in text.split(",")]
        if len({key.name.lower() for key in keys}) > MOST_KEYS:
            raise UserError(f"--by takes at most {MOST_KEYS} keys")
        keys += [KEYS["schedd"]] if KEYS["job"] in keys else []  # Each schedd numbers its own jobs.
        self.keys = list({key.name.lower(): key for key in keys}.values())
        self.names, self.depth = [key.name for key in self.keys], depth
        self.attributes = [name for name in self.names if name not in KEYS]

    @property
    def table_options(self) -> dict[str, Any]:
        """The keyword arguments with which `allocation_table` has these keys."""
        return {"attributes": self.attributes, "daily": "day" in self.names}

    def sql(self, table: AllocationTable) -> list[str]:
        """Each key's expression on `allocations`. Pass the values that they give through `decoded`."""
        known = [name.lower() for name in table.attributes]
        found = [key.column or f"attributes[{known.index(key.name.lower()) + 1}]" for key in self.keys]
        if self.depth and "acct_group" in found:
            groups = table.database.rows(
                "SELECT DISTINCT acct_group FROM allocations WHERE acct_group NOTNULL"
            )
            parents = {group: ".".join(group.split(".")[: self.depth]) for (group,) in groups}
            spellings = {group_key(name): name for name in sorted(parents.values())}
            parents = {group: spellings[group_key(parent)] for group, parent in parents.items()}
            table.database.set_variable(f"parents_{self.depth}", "MAP(TEXT, TEXT)", parents)
            found[found.index("acct_group")] = f"""coalesce(getvariable('parents_{self.depth}')[acct_group],
                array_to_string(string_split(acct_group, '.')[:{self.depth}], '.'))"""
        return [sql if key.column else f"nullif({sql}, 'null')" for key, sql in zip(self.keys, found)]

    def decoded(self, values: Sequence[Any]) -> RowKey:
        """A row's key, from a query's row that begins with the expressions of `sql`."""
        return tuple(it if key.column or it is None else json.loads(it) for key, it in zip(self.keys, values))

    @property
    def title(self) -> str:
        *others, last = self.names
        return f"{', '.join(others)} and {last}" if others else last

    def columns(self, figures: Sequence[Column]) -> list[Column]:
        """The keys' columns, and then `figures`."""
        for name in {key.field for key in self.keys} & {column.field for column in figures}:
            raise UserError(f"--by can't take the attribute {name}, since the report has such a field")
        keys = [Column(key.field, key.field.upper(), missing=key.missing) for key in self.keys]
        ids = id_fields(None) if "job" in self.names else {}
        return [*keys, *(Column(field) for field in ids if field not in self.names), *figures]

    def cells(self, key: Sequence[Any]) -> Row:
        """The keys' fields, for a row with these values."""
        cells = {it.field: value for it, value in zip(self.keys, key)}
        return {**id_fields(cells["JobId"]), **cells} if "job" in self.names else cells

    def label(self, text: str) -> Row:
        """The keys' cells in a row of totals."""
        return self.cells([text, *[""] * len(self.keys)])

    def sort(self, rows: list[Row], size: Callable[[Row], Any]) -> None:
        """Sort the rows key by key: dates in their order, and other values largest first."""
        sizes: defaultdict[RowKey, Any] = defaultdict(int)

        def prefixes(row: Row) -> list[RowKey]:
            values = tuple(row[key.field] for key in self.keys)
            return [values[: count + 1] for count in range(len(values))]

        for row in rows:
            for prefix in prefixes(row):
                sizes[prefix] += size(row)
        rows.sort(
            key=lambda row: [
                (0 if name in _DATES else -sizes[prefix], "" if prefix[-1] is None else str(prefix[-1]))
                for name, prefix in zip(self.names, prefixes(row))
            ]
        )

    def by_group(self, keys: Iterable[RowKey]) -> dict[str, list[RowKey]]:
        """For each group and each of its parents: the keys of its own rows and of its subgroups'."""
        if "group" not in self.names:
            return {}
        index, members = self.names.index("group"), defaultdict(list)
        spellings: dict[str, str] = {}
        for key in sorted(keys, key=lambda key: key[index] or "", reverse=True):
            parts = key[index].split(".", _DEEPEST) if key[index] else []
            for count in range(1, len(parts) + 1):
                name = ".".join(parts[:count])
                members[spellings.setdefault(group_key(name), name)].append(key)
        return members

    def families(self, keys: Iterable[RowKey]) -> list[tuple[Row, list[RowKey]]]:
        """A label and the keys of a subtotal, for each group that has subgroups."""
        groups = self.by_group(keys)
        return [
            ({**self.label(""), "Group": f"all of {name}"}, groups[name])
            for name in sorted(groups, key=str.lower)
            if any(len(key[self.names.index("group")]) > len(name) for key in groups[name])
        ]

    def warnings(self, rows: Sequence[Row]) -> list[str]:
        """Warnings of keys that may be mistyped, since they read as an attribute that no job has."""
        return [
            f"no job has the attribute {name}"
            + "".join(f"; did you mean --by {key}?" for key in get_close_matches(name.lower(), KEYS, 1))
            for name in self.attributes
            if rows and all(row[name] is None for row in rows)
        ]


def id_fields(job_id: str | None, prefix: str = "") -> Row:
    """`ClusterId` and `ProcId` of a job's id, which a spreadsheet would read as a decimal fraction."""
    found = re.fullmatch(r"(\d{1,19})\.(\d{1,19})", job_id or "", re.ASCII)
    cluster, proc = map(int, found.groups()) if found else (None, None)
    return {f"{prefix}ClusterId": cluster, f"{prefix}ProcId": proc}
