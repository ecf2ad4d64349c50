"""Divides a stream of items into batches, as `itertools.batched` does from Python 3.12 on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")


def batched(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """The items in lists of `size`. The last may be shorter, but none is empty."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
