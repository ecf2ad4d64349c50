"""Which operating system this is, and what it calls things."""

from __future__ import annotations

import os
import sys

IS_WINDOWS = sys.platform == "win32"

if sys.platform == "win32":
    from socket import gethostname as host_name
    from subprocess import list2cmdline as command_line

    from condor_gpu_monitor.common.host.windows.console import allow_escapes
    from condor_gpu_monitor.common.host.windows.kernel import boot_id
    from condor_gpu_monitor.common.host.windows.places import STATE as STATE_FOLDER

    NVML_LIBRARY, DRIVER_LOG = "nvml.dll", "the System event log"
    MONITOR_LOG = "the monitor's log"
else:
    STATE_FOLDER = "/var/lib/condor_gpu_monitor"
    NVML_LIBRARY, DRIVER_LOG = "libnvidia-ml.so.1", "dmesg"
    MONITOR_LOG = "the monitor's journal"

    def host_name() -> str:
        return os.uname().nodename

    def command_line(words: list[str]) -> str:
        """As a person would type it."""
        import shlex

        return shlex.join(words)

    def allow_escapes() -> None:
        """Have the terminal obey escape sequences, as Linux's always do."""

    def boot_id() -> str:
        try:
            with open("/proc/sys/kernel/random/boot_id") as file:
                return file.read().strip()
        except OSError:
            return ""


__all__ = ["STATE_FOLDER", "allow_escapes", "boot_id", "command_line", "host_name"]
