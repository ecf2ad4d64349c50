"""An AMD card's power, and its memory in use without the driver's reserve."""

from __future__ import annotations

from condor_gpu_monitor.common.model import IDLE_BELOW, MIB, MOST_WATTS, GpuProcess
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.amd import metrics
from condor_gpu_monitor.node.devices.amd.devices import both_dies

_FILES = "power1_average", "power1_input"
_MOST_RESERVE_MIB = 1024
# The driver takes back a process's memory a little after KFD stops listing it.
_RELEASE_SECONDS = 2.5


class AmdPowerMeter:
    """Finds a card's power sensor, and the card's `share` of what that reads.

    The first die of an MI250 reports for both, and the second reads 0. Each is given half.
    """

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
        """Return the sensor's watts, before `share` is applied. Without a figure, add why to `reasons`."""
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
    """Return a die's power in microwatts; None if it is asleep or has failed."""
    return sysfs.first_number([f"{die.hwmon()}/{name}" for name in _FILES], MOST_WATTS * 1e6)


class Memory:
    """Works out a card's memory in use, and the driver's reserve."""

    def __init__(self, folder: str) -> None:
        self._file = f"{folder}/mem_info_vram_used"
        self._reserve: float | None = None
        self._used_bytes: int | None = None
        self._had_users = False
        self._last_user_seen = float("-inf")

    def bytes_used(self) -> int | None:
        return sysfs.first_number([self._file], 2**44)

    def has_changed(self, now: float) -> bool:
        """Whether the memory in use has changed since the last call of `gauges`."""
        if self._used_bytes is None or self.bytes_used() != self._used_bytes:
            return True
        if self._had_users:
            self._last_user_seen = now
        return False

    def gauges(
        self,
        now: float,
        total: float | None,
        used_bytes: int | None,
        processes: tuple[GpuProcess, ...] | None,
        busy: float | None,
    ) -> dict[str, float | None]:
        """Return the memory gauges, in MiB.

        amdgpu doesn't state its reserve, so KFD's figures come first. They omit Vulkan and OpenGL.
        """
        used = None if used_bytes is None or used_bytes / MIB > (total or 0) else used_bytes / MIB
        self._used_bytes, self._had_users = used_bytes, bool(processes)
        if processes:
            self._last_user_seen = now
        in_use: float | None = None
        if processes is not None and (used is None or now - self._last_user_seen < _RELEASE_SECONDS):
            in_use = sum(process.memory or 0.0 for process in processes)
        elif used is not None:
            if busy is not None and busy < IDLE_BELOW and used <= _MOST_RESERVE_MIB and self._reserve is None:
                self._reserve = used
            if self._reserve is not None:
                self._reserve = min(self._reserve, used)
                in_use = used - self._reserve
        return {
            "memory_used": in_use,
            "memory_total": total,
            "memory_reserved": self._reserve,
            "memory_free": None if used is None or total is None else total - used,
        }
