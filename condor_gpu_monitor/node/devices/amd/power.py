"""Where an AMD card's power is read, and what part of that figure is the card's own."""

from __future__ import annotations

from condor_gpu_monitor.common.model import MOST_WATTS
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.amd import metrics
from condor_gpu_monitor.node.devices.amd.devices import both_dies

_FILES = "power1_average", "power1_input"


class PowerMeter:
    """The first die of an MI250 reports for both, and the second reads 0. Each is given half."""

    def __init__(self, card: sysfs.Card, sysfs_root: str) -> None:
        self._card = self._metered = card
        self._dies = both_dies(card, sysfs_root)
        self._hwmon = self._file = ""
        self.share = 1.0

    def find_files(self) -> None:
        if self._dies and self.share == 1:
            draws = [_microwatts(die) for die in self._dies]
            # The second die may have no power file at all. A die that is asleep has no busy gauge either.
            if sum(map(bool, draws)) == 1 and all(
                sysfs.text(f"{die.path}/device/gpu_busy_percent") for die in self._dies
            ):
                self._metered, self.share = self._dies[bool(draws[1])], 0.5
        self._hwmon = self._metered.hwmon()

    def totals(self, own: metrics.Accumulators | None) -> metrics.Accumulators | None:
        """The accumulators that hold the energy. `own` are the card's."""
        return own if self._metered == self._card else metrics.read(f"{self._metered.path}/device")

    def watts(self, reasons: dict[str, str]) -> float | None:
        """All that the meter reads. Without a figure, it adds why to `reasons`."""
        reason = "no-counters"
        for name in [self._file] if self._file else _FILES:
            try:
                if microwatts := sysfs.sensor(f"{self._hwmon}/{name}", MOST_WATTS * 1e6):
                    self._file = name
                    return microwatts / 1e6
            except sysfs.Missing as missing:
                reason = missing.reason if reason == "no-counters" else reason
            except OSError:
                continue  # the busy gauge tells whether the card has failed
        reasons["power"] = reason
        return None


def _microwatts(die: sysfs.Card) -> int | None:
    """None for one that is asleep or has failed."""
    return sysfs.first_number([f"{die.hwmon()}/{name}" for name in _FILES], MOST_WATTS * 1e6)
