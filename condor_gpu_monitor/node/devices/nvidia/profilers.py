"""Notices users' profilers, which fail if DCGM has the counters when their first kernel runs."""

from __future__ import annotations

from collections.abc import Iterable

from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.node.devices import sysfs

# By the name that the kernel gives it, cut to 15 characters: the argument with which it needs the counters.
PROFILERS = {"ncu": "", "nv-nsight-cu-cl": "", "nvprof": "", "nsys": "--gpu-metrics"}
_MOST_NEW_PIDS = 500


def _last_pid() -> int:
    return sysfs.whole_number(sysfs.text("/proc/loadavg").rpartition(" ")[2]) or 0


def _name_and_parent(pid: int) -> tuple[str, int]:
    name, _, rest = sysfs.text(f"/proc/{pid}/stat").partition("(")[2].rpartition(")")
    fields = rest.split(None, 2)
    return (name, int(fields[1])) if len(fields) > 1 and fields[0] != "Z" else ("", 0)


def _is_profiler(pid: int, name: str) -> bool:
    return name in PROFILERS and PROFILERS[name] in sysfs.text(f"/proc/{pid}/cmdline")


class Profilers:
    """Finds running profilers. After its first scan it reads only new processes."""

    def __init__(self) -> None:
        self._last_pid: int | None = None
        self._found: set[int] = set()

    def running(self) -> bool:
        suspects = set(self._found)
        for pid in self._new_pids():
            # A job's script that becomes the profiler keeps its pid, and then starts the program.
            suspects.update((pid, _name_and_parent(pid)[1]))
        self._found = {pid for pid in suspects if _is_profiler(pid, _name_and_parent(pid)[0])}
        return bool(self._found)

    def _new_pids(self) -> Iterable[int]:
        before, self._last_pid = self._last_pid, _last_pid()
        if before is not None and 0 <= self._last_pid - before <= _MOST_NEW_PIDS:
            return range(before + 1, self._last_pid + 1)
        return proc.pids()
