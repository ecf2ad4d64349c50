"""Finding our drop-ins inside a configuration file, and replacing them while the site's own lines stay.

A file may hold several drop-ins, as `configure --print --with ...` gives them, and may have been edited.
So ours are known by their statements, and not by the file's name or by a marker.
"""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

_PLACEHOLDER = re.compile(r"@[A-Z_]+@")
# A file holds a drop-in if it has this many statements that are in no smaller drop-in.
_ENOUGH_STATEMENTS = 3
# By drop-in, the names that mean nothing without it. An edited line that has one goes with the drop-in.
_PRIVATE_NAMES = {
    "monitor": r"GPU_ACCOUNTING|GPU_COURIER|STARTD\.STARTD_CRON_GPUs_MONITOR_",
    "idle-mark": r"\bGPU_IDLE_",
    "idle-hold": r"\bGPU_IDLE_",
    "leases": r"GPU_LEASES",
    "quarantine": r"GPU_MONITOR_OFFLINE",
}


def _digest(text: str) -> str:
    return f"{zlib.crc32(' '.join(text.split()).encode(errors='surrogateescape')):08x}"


def _digests(statement: str) -> set[str]:
    """The statement's digest, and that of its knob's name alone."""
    return {_digest(statement), _digest(statement.partition("=")[0] + "=")}


def _is_comment(statement: str) -> bool:
    return statement.lstrip()[:1] in ("", "#")


def _statements(text: str, known_blocks: Collection[str] | None = None) -> Iterator[str]:
    """Split into statements, comments and blank lines. An `if` block is one statement, if it is known."""
    lines, start = text.splitlines(keepends=True), 0
    while start < len(lines):
        end = start + 1
        if re.match(r"\s*if\s", lines[start], re.IGNORECASE):
            block_end = _end_of_block(lines, start)
            if known_blocks is None or _digest("".join(lines[start:block_end])) in known_blocks:
                end = block_end
        elif opened := re.match(r"\s*[\w.]+\s*@=(\w+)", lines[start]):
            while end < len(lines) and lines[end - 1].strip() != f"@{opened[1]}":
                end += 1
        while end < len(lines) and lines[end - 1].rstrip().endswith("\\") and not _is_comment(lines[start]):
            end += 1
        yield "".join(lines[start:end])
        start = end


def _end_of_block(lines: list[str], start: int) -> int:
    depth = 0
    for number in range(start, len(lines)):
        depth += {"if": 1, "endif": -1}.get("".join(lines[number].lower().split()[:1]), 0)
        if not depth:
            return number + 1
    return start + 1


def fingerprint(template: str) -> set[str]:
    """The digests of a template's statements and comments. One with a placeholder is known by its knob."""
    return {
        _digest(statement.partition("=")[0] + "=" if _PLACEHOLDER.search(statement) else statement)
        for statement in _statements(template)
        if statement.strip()
    }


class ConfigFile:
    """A configuration file's text, and the drop-ins that it holds.

    `known` has each drop-in's fingerprint, and `named` is the drop-in that the file's name implies.
    """

    def __init__(self, text: str, known: Mapping[str, set[str]], named: str | None = None) -> None:
        self._known = known
        self._statements = list(_statements(text.removeprefix("\ufeff"), set[str]().union(*known.values())))
        self._starts = self._find_drop_ins()
        if named and named not in self._starts and not (self._starts and named == "monitor"):
            own = (index for index, it in enumerate(self._statements) if _digests(it) & known[named])
            self._starts[named] = next(own, 0)

    @property
    def drop_ins(self) -> list[str]:
        return sorted(self._starts, key=self._starts.__getitem__)

    def _find_drop_ins(self) -> dict[str, int]:
        """The index of each drop-in's first statement."""
        left = {index: _digests(it) for index, it in enumerate(self._statements) if not _is_comment(it)}
        starts = {}
        # Largest first, since idle-hold has all the statements of idle-mark.
        names = sorted(self._known, key=lambda name: -len(self._known[name]))
        for rank, name in enumerate(names):
            own = self._known[name]
            telling = own.difference(*(self._known[smaller] for smaller in names[rank + 1 :]))
            found = [index for index, digests in left.items() if digests & telling]
            if len({min(left[index] & telling) for index in found}) < _ENOUGH_STATEMENTS:
                continue
            starts[name] = found[0]
            seen: Counter[str] = Counter()
            # It takes one copy of each statement, the nearest, and leaves any other to a smaller drop-in.
            for index in sorted(left, key=lambda index: abs(index - found[0])):
                if (digest := min(left[index] & own, default=None)) and not seen[digest]:
                    seen[digest] += 1
                    del left[index]
        return starts

    def value(self, knob: str) -> str | None:
        """The last value that the file gives a knob."""
        found = (re.match(rf"\s*{re.escape(knob)}\s*=(.*)", it, re.IGNORECASE) for it in self._statements)
        return [None, *(it[1].strip() for it in found if it)][-1]

    def rewritten(self, texts: Mapping[str, str], dropped: Collection[str] = ()) -> tuple[str, list[str]]:
        """The text with the drop-ins in `texts` replaced or added, and those in `dropped` taken out.

        Also returns the statements that were left as they are. The text is empty if only comments remain.
        """
        dropped = [name for name in dropped if name in self._starts]
        ours = set[str]().union(*(self._known[name] for name in (*texts, *dropped) if name in self._starts))
        staying = {_PRIVATE_NAMES.get(name) for name in self._starts if name not in dropped}
        orphaned = {_PRIVATE_NAMES[name] for name in dropped if name in _PRIVATE_NAMES} - staying
        if "idle-hold" in dropped:
            orphaned.add(r"\bGPU_IDLE_HOLD")
        # Each drop-in stays in its place, since what a list or a policy ends up as depends on the order.
        parts, kept = [""], []
        for index, statement in enumerate([*self._statements, ""]):
            for name, text in texts.items():
                if self._starts.get(name, len(self._statements)) == index:
                    parts += [text, ""]
            if _digests(statement) & ours or any(re.search(it, statement, re.IGNORECASE) for it in orphaned):
                continue
            parts[-1] += statement
            if not _is_comment(statement):
                kept.append(statement.strip())
        if not kept and not texts:
            return "", []
        return "\n".join(part.strip("\r\n") + "\n" for part in parts if part.strip()), kept
