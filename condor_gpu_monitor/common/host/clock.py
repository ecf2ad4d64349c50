"""The monitor's clock: it never steps, and the kernel dates processes by it."""

import sys
import time

__all__ = ["now", "wall_offset"]

if sys.platform == "win32":
    from condor_gpu_monitor.common.host.windows.kernel import now
else:

    def now() -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME)


def wall_offset() -> float:
    """What to add to `now()` to get Unix time. It changes when the wall clock is set."""
    return time.time() - now()
