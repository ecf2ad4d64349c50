"""Finds the wanted attributes in the text of many ads at once.

A job ad has over a hundred lines, of which a report reads a fifth. Looking at each in Python, even with one
regular expression, takes as long as all the rest of the report.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from condor_gpu_monitor.pool.ads.classads import Lines

# Otherwise numpy starts a thread for each core, for algebra that we never use, in a process that forks.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

_LOWER_CASE = np.uint64(0x2020202020202020)  # the bit that tells a from A, in each of 8 bytes
_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # spreads 8 bytes over the top bits of their product with it
_UNDEFINED = b"undefined"
_SEPARATOR = "\n,"  # JSON allows no newline in a string, so an unclosed one can't swallow the next value.


def _slot(words: Any) -> Any:
    return (words * _SCATTER >> np.uint64(48)).view(np.int64)


class _Names:
    """Tells which of `wanted` a line has. It compares a line's head, `name = `, 8 bytes at a time."""

    def __init__(self, wanted: Sequence[str]) -> None:
        heads = [f"{name} = ".encode() for name in wanted]
        self.width = width = -(-max(map(len, heads)) // 8) * 8
        # By the length of a name.
        self._masks = np.tril(np.full((width, width), 0xFF, np.uint8), 2).view("<u8")
        self._factors = _SCATTER ** np.arange(1, width // 8 + 1, dtype=np.uint64)
        rows = np.array(heads, f"S{width}").view(np.uint8).reshape(-1, width)
        self._heads = self._lower_heads(rows)[0]
        self._numbers = np.argsort(self._heads @ self._factors)
        self._hashes = (self._heads @ self._factors)[self._numbers]
        self._first_bytes = np.uint64((1 << 8 * min(*map(len, heads), 8)) - 1)
        self._may_be_wanted = np.zeros(1 << 16, bool)
        self._may_be_wanted[_slot(self._heads[:, 0] & self._first_bytes)] = True

    def _lower_heads(self, rows: Any) -> tuple[Any, Any]:
        lengths = (rows == ord(" ")).argmax(1)
        return (rows.view("<u8") | _LOWER_CASE) & self._masks.take(lengths, 0), lengths

    def find(self, data: bytes, starts: Any) -> tuple[Any, Any, Any]:
        """Which of the lines at `starts` are wanted, and the numbers and the lengths of their names."""
        first = _at(data, starts, 8).view("<u8")
        likely = self._may_be_wanted.take(_slot((first | _LOWER_CASE) & self._first_bytes)).nonzero()[0]
        rows = _at(data, starts[likely], self.width).view(np.uint8).reshape(-1, self.width)
        heads, lengths = self._lower_heads(rows)
        numbers = self._numbers.take(self._hashes.searchsorted(heads @ self._factors), mode="clip")
        differences = heads ^ self._heads.take(numbers, 0)
        exact = (reduce(or_, differences.T) == 0).nonzero()[0]
        return likely[exact], numbers[exact], lengths[exact]


def _at(data: bytes, positions: Any, width: int) -> Any:
    """The `width` bytes from each position on."""
    return np.ndarray(len(data) - width + 1, f"S{width}", data, strides=1)[positions]


class LineFinder:
    """For lines of the form `Name = value`, with the name in any case."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._names, self._wanted = _Names(wanted), np.array(wanted, object)

    def find(self, text: str, edges: Sequence[int]) -> list[Lines]:
        """The lines of each ad, from one of `edges` to the next. A line needs a newline on both sides."""
        # One byte for each character, so that positions are the text's own.
        data = text.encode("ascii", "replace").ljust(edges[-1] + self._names.width + len(_UNDEFINED))
        newlines = (np.frombuffer(data, np.uint8, edges[-1]) == ord("\n")).nonzero()[0]
        found, numbers, lengths = self._names.find(data, newlines[:-1] + 1)
        begins, ends = newlines[found] + lengths + len("\n = "), newlines[1:][found]
        defined = ends - begins != len(_UNDEFINED)
        defined[~defined] = _at(data, begins[~defined], len(_UNDEFINED)) != _UNDEFINED
        names, undefined = (self._wanted[numbers[which]].tolist() for which in (defined, ~defined))
        firsts = begins[defined].searchsorted(edges)
        values, offsets = _as_json(text, data, begins[defined], ends[defined])
        named, cut, other = (
            it.tolist() for it in (firsts, offsets[firsts], begins.searchsorted(edges) - firsts)
        )
        return [
            (
                names[named[ad] : named[ad + 1]],
                f"[{values[cut[ad] + len(_SEPARATOR) : cut[ad + 1]]}]",
                undefined[other[ad] : other[ad + 1]],
            )
            for ad in range(len(edges) - 1)
        ]


def _as_json(text: str, data: bytes, begins: Any, ends: Any) -> tuple[str, Any]:
    """These parts of `text`, each after a separator, and the places of the separators and of the end."""
    lengths = ends - begins + len(_SEPARATOR)
    offsets = np.concatenate(([0], lengths.cumsum()))
    positions = (ends - offsets[1:]).repeat(lengths)
    positions += np.arange(len(positions))
    encoding, kind = "ascii", "u1"
    if not text.isascii():
        encoding, kind, data = "utf-32-le", "<u4", text.encode("utf-32-le", "surrogatepass")
    characters = np.frombuffer(data, kind).take(positions)
    _write(characters, offsets[:-1], _SEPARATOR)
    _respell_nested(characters)
    return str(characters, encoding, "surrogatepass").replace("\tundefined", "\tnull     "), offsets


def _respell_nested(characters: Any) -> None:
    """Makes JSON of nested ads and lists, spaced as HTCondor writes them.

    A change within a string leaves invalid JSON: a tab in the string, or a letter or a colon after its end.
    """
    spaces = (characters == ord(" ")).nonzero()[0]
    before, after = characters.take(spaces - 1), characters.take(spaces + 1, mode="clip")
    is_name = (after | 0x20) - ord("a") < 26  # They are unsigned.
    is_value = (before == ord("=")) & (characters.take(spaces - 2) == ord(" "))
    for which, offset, spelling in (
        (is_value, -2, '":\t'),
        (is_name & (before == ord(";")), -1, ',"'),
        (is_name & (before == ord("[")), -1, '{"'),
        (before == ord("{"), -1, "[\t"),
        (after == ord("}"), 0, "\t]"),
        (after == ord("]"), 0, "\t}"),
    ):
        _write(characters, spaces.compress(which) + offset, spelling)


def _write(characters: Any, places: Any, text: str) -> None:
    for index, character in enumerate(text):
        characters[index:][places] = ord(character)
