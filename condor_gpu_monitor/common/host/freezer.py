"""Whether a process is kept from running: by a signal, or by its cgroup's freezer."""

from __future__ import annotations

import os

from condor_gpu_monitor.common.host import proc


def freezer_files(cgroups: frozenset[str], root: str = "/sys/fs/cgroup") -> list[str]:
    """The files that say whether these cgroups, as `proc.cgroups` gives them, are frozen."""
    files = []
    for line in cgroups:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            files += [f"{root}{path}/cgroup.events", f"{root}/unified{path}/cgroup.events"]
        elif "freezer" in controllers.split(","):
            files.append(f"{root}/freezer{path}/freezer.state")
    return [file for file in files if os.path.exists(file)]


def is_halted(pid: int, freezers: list[str]) -> bool:
    """Whether the process is stopped or frozen. False for one that has gone."""
    if (proc.read(f"/proc/{pid}/stat") or b"").rpartition(b") ")[2].startswith(b"T"):
        return True
    states = (proc.read(file) or b"" for file in freezers)
    return any(b"frozen 1" in state or state.startswith(b"FROZEN") for state in states)
