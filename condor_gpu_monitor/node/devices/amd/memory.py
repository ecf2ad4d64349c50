"""An AMD card's memory in use, without the driver's reserve."""

from __future__ import annotations

from condor_gpu_monitor.common.model import IDLE_BELOW, MIB, GpuProcess
from condor_gpu_monitor.node.devices import sysfs

_MOST_RESERVE_MIB = 1024
# The driver takes back a process's memory a little after KFD stops listing it.
_RELEASE_SECONDS = 2.5


class Memory:
    def __init__(self, folder: str) -> None:
        self._file = f"{folder}/mem_info_vram_used"
        self._reserve: float | None = None
        self._used_bytes: int | None = None
        self._had_users = False
        self._last_user_seen = float("-inf")

    def bytes_used(self) -> int | None:
        return sysfs.first_number([self._file], 2**44)

    def has_changed(self, now: float) -> bool:
        """Since the last `gauges`."""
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
        """amdgpu doesn't state its reserve, so KFD's figures come first. They omit Vulkan and OpenGL."""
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
