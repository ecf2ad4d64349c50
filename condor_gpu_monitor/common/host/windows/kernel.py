"""The clock, the boot, and when a process started."""

from __future__ import annotations

import ctypes
import sys

assert sys.platform == "win32"

_kernel32, _ntdll = ctypes.WinDLL("kernel32"), ctypes.WinDLL("ntdll")
_TIME_OF_DAY = 3
_TICKS = 10**7  # a second, in the kernel's dates
_UNIX_EPOCH = 11_644_473_600  # in seconds since 1601

_frequency = ctypes.c_int64()
_kernel32.QueryPerformanceFrequency(ctypes.byref(_frequency))


def now() -> float:
    """Seconds on a precise clock that all processes share.

    `time.monotonic` moves in steps of 16 ms, and 3.9's `perf_counter` differs between processes.
    """
    count = ctypes.c_int64()
    _kernel32.QueryPerformanceCounter(ctypes.byref(count))
    return count.value / _frequency.value


def _booted() -> int:
    """The date of the boot. Setting the clock moves the kernel's date and its bias alike."""
    fields = (ctypes.c_int64 * 6)()
    _ntdll.NtQuerySystemInformation(_TIME_OF_DAY, fields, ctypes.sizeof(fields), None)
    date, bias = fields[0], fields[4]
    return int(date - bias)


def boot_id() -> str:
    return str(_booted())


def start_of(pid: int) -> float | None:
    """When the process started, in seconds after the boot. None for one that is gone."""
    import psutil  # only here, since the worker has no use for it

    try:
        return round(psutil.Process(pid).create_time() + _UNIX_EPOCH - _booted() / _TICKS, 3)
    except psutil.Error:
        return None
