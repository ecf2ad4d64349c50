"""The kernel's files for DRM cards, as the AMD and Intel sources read them."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from condor_gpu_monitor.common.model import LOST, NO_DRIVER
from condor_gpu_monitor.node.devices.protocol import Board, DeviceError, SourceAbsent

_UNSUPPORTED = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.EOPNOTSUPP, errno.ENODATA)
# Firmware's markers for "no value", which as microwatts would pass for a draw.
_BLANKS = {*range(0x7FFFFFF0, 0x80000000), 0xFFFFFFFF}


class Missing(Exception):
    """A figure can't be had, though the device works."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def read_bytes(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


def text(path: str) -> str:
    """Return a file's text; empty if it can't be read."""
    try:
        return read_bytes(path).decode("ascii", "replace").strip("\0 \t\n")
    except OSError:
        return ""


def whole_number(digits: str) -> int | None:
    """Parse a whole number; None for junk, or for 64 ones, by which drivers mean no value."""
    is_number = digits.isascii() and digits.isdigit() and len(digits) <= 20
    return int(digits) if is_number and int(digits) < 2**64 - 1 else None


def number(path: str) -> int | None:
    return whole_number(text(path))


def sensor(path: str, most: float) -> int:
    """A value from 0 to `most`, or Missing. An OSError means that the device itself didn't answer."""
    try:
        value = whole_number(read_bytes(path).decode("ascii", "replace").strip("\0 \t\n"))
    except OSError as error:
        if error.errno == errno.EACCES:
            raise Missing("no-permission") from None
        if error.errno in _UNSUPPORTED:
            raise Missing("no-counters") from None
        raise
    if value is None or value > most or value in _BLANKS:
        raise Missing("bad-values")
    return value


def first_number(paths: Sequence[str], most: float) -> int | None:
    """Return the number in the first of the files that gives one, or None."""
    return next((value for value in map(number, paths) if value is not None and value <= most), None)


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


class Card(NamedTuple):
    path: str  # class/drm/cardN
    driver: str
    pci_address: str
    pci_id: str  # vendor and device: 1002:73bf

    def hwmon(self) -> str:
        """The folder of the whole card's sensors."""
        folders = [f"{self.path}/device/hwmon/{name}" for name in names(f"{self.path}/device/hwmon")]
        found = (folder for folder in folders if text(f"{folder}/name") == self.driver)
        return next(found, f"{self.path}/device/hwmon/none")

    def is_asleep(self) -> bool:
        """Whether the kernel has powered the card down. A read of its sensors then fails or wakes it."""
        status = text(f"{self.path}/device/power/runtime_status")
        if status == "error":
            raise DeviceError(f"the kernel could not wake {self.pci_address}; see dmesg")
        if not status and not os.path.exists(f"{self.path}/device/uevent"):
            raise DeviceError(f"{self.pci_address} has left the bus or its driver; see dmesg", LOST)
        return status in ("suspended", "suspending", "resuming")


def cards(sysfs: str) -> list[Card]:
    """Every DRM card on the PCI bus, in the order of their addresses."""
    found = {}
    for name in names(f"{sysfs}/class/drm"):
        if name.startswith("card") and name[4:].isdigit():
            path = f"{sysfs}/class/drm/{name}"
            facts = dict(line.partition("=")[::2] for line in text(f"{path}/device/uevent").splitlines())
            if address := facts.get("PCI_SLOT_NAME", "").lower():
                found[address] = Card(path, facts.get("DRIVER", ""), address, facts.get("PCI_ID", "").lower())
    return [found[address] for address in sorted(found)]


B = TypeVar("B", bound=Board)


class CardSource(Generic[B]):
    """A board for each card of some drivers. `make_board` gets the card and its place among them."""

    def __init__(self, sysfs: str, drivers: Collection[str], make_board: Callable[[Card, int], B]) -> None:
        self._sysfs = sysfs
        self._drivers = drivers
        self._make_board = make_board
        self._boards: dict[Card, B] = {}

    def boards(self) -> Sequence[B]:
        present = [card for card in cards(self._sysfs) if card.driver in self._drivers]
        if not present:
            message = f"no card in {self._sysfs}/class/drm has the driver {' or '.join(self._drivers)}"
            raise (DeviceError if self._boards else SourceAbsent)(message, NO_DRIVER)
        self._boards = {
            card: self._boards.get(card) or self._make_board(card, place)
            for place, card in enumerate(present)
        }
        return list(self._boards.values())
