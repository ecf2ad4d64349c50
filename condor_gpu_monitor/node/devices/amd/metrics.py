"""The accumulators in amdgpu's binary `gpu_metrics`. Only Instinct cards from the MI200 on fill them."""

from __future__ import annotations

import struct
from typing import NamedTuple

from condor_gpu_monitor.node.devices import sysfs

# Each tick of the firmware adds that moment's busy percentage.
BUSY_COUNTS_A_SECOND = 100 * 1000
ENERGY_COUNTS_A_JOULE = 2**16

_MOST_DIES = 8


class Accumulators(NamedTuple):
    busy: int
    energy: int | None
    seconds: float | None  # the driver's clock
    busy_seconds: float | None  # the clock of `busy`: the firmware's own ticks, where it shows them
    dies: tuple[int, ...]  # `busy` of each compute die, in the order of the partitions


class _Layout(NamedTuple):
    energy: int
    clock: int
    busy: int
    ticks: int | None = None
    first_partition: int | None = None  # where its dies' counters start
    partition_size: int = 0


# Byte offsets, by the minor version of format 1.
_LAYOUTS = {
    1: _Layout(24, 32, 80),
    2: _Layout(24, 32, 80),
    3: _Layout(24, 32, 80),
    4: _Layout(24, 32, 56),
    5: _Layout(88, 96, 120),
    6: _Layout(16, 24, 68, 32, 416, 168),
    7: _Layout(24, 32, 76, 40, 448, 232),
    8: _Layout(24, 32, 76, 40, 464, 440),
}
# From 1.9 the table is a list of attributes, each with an id.
_LISTED_VERSION = 9
_ENERGY_ID, _CLOCK_ID, _TICKS_ID, _BUSY_ID, _DIES_ID = 7, 8, 9, 20, 43
_FORMATS = {1: "B", 2: "H", 4: "I", 8: "Q"}


def read(folder: str) -> Accumulators | None:
    try:
        return parse(sysfs.read_bytes(f"{folder}/gpu_metrics"))
    except OSError:
        return None


def parse(table: bytes) -> Accumulators | None:
    """Return a table's accumulators; None if it has none, is damaged, or has an unknown version."""
    try:
        size, major, minor = struct.unpack_from("<HBB", table)
        if major != 1 or size > len(table):
            return None
        if minor == _LISTED_VERSION:
            return _from_list(table[:size])
        return _from_layout(table[:size], _LAYOUTS[minor]) if minor in _LAYOUTS else None
    except (struct.error, KeyError):
        return None


def _filled(table: bytes, offset: int | None, width: int, count: int = 1) -> list[int]:
    if offset is None:
        return []
    unfilled = 256**width - 1
    return [
        value
        for value in struct.unpack_from(f"<{count}{_FORMATS[width]}", table, offset)
        if value != unfilled
    ]


def _from_layout(table: bytes, layout: _Layout) -> Accumulators | None:
    dies = []
    if layout.first_partition is not None:
        for partition in range(_MOST_DIES):
            dies += _filled(table, layout.first_partition + partition * layout.partition_size, 8, _MOST_DIES)
    return _accumulators(
        _filled(table, layout.busy, 4),
        _filled(table, layout.energy, 8),
        _filled(table, layout.clock, 8),
        _filled(table, layout.ticks, 4),
        dies,
    )


def _from_list(table: bytes) -> Accumulators | None:
    found: dict[int, list[int]] = {
        name: [] for name in (_BUSY_ID, _ENERGY_ID, _CLOCK_ID, _TICKS_ID, _DIES_ID)
    }
    offset = 8
    for _ in range(struct.unpack_from("<I", table, 4)[0]):
        (code,) = struct.unpack_from("<Q", table, offset)
        width, name, count = 1 << ((code >> 20 & 0xF) // 2), code >> 10 & 0x3FF, code & 0x3FF
        if name in found:
            found[name] = _filled(table, offset + 8, width, count)
        offset += 8 + width * count
    return _accumulators(*found.values()) if offset == len(table) else None


def _accumulators(
    busy: list[int], energy: list[int], clock: list[int], ticks: list[int], dies: list[int]
) -> Accumulators | None:
    # A Radeon fills the energy field too, but not in this unit.
    if not busy:
        return None
    seconds = clock[0] / 1e9 if clock and clock[0] else None
    return Accumulators(
        busy=busy[0],
        energy=energy[0] if energy and 0 < energy[0] < 2**60 else None,
        seconds=seconds,
        busy_seconds=ticks[0] / 1000 if ticks and ticks[0] else seconds,
        dies=tuple(dies),
    )
