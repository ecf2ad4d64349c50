"""Facts about processes. A process that is gone, or hidden from us, gives None."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

from condor_gpu_monitor.common.model import ProcessId

_TICK = 0.01 if sys.platform == "win32" else 1 / os.sysconf("SC_CLK_TCK")
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_MOST_ANCESTORS = 512


class Stat(NamedTuple):
    id: ProcessId
    name: str
    parent: int
    session: int


def read(path: str) -> bytes | None:
    if sys.platform == "win32":
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        content = b""
        while chunk := os.read(descriptor, 4096):
            content += chunk
        return content
    except OSError:
        return None
    finally:
        os.close(descriptor)


def parse_stat(pid: int, line: bytes) -> Stat | None:
    # The name is the user's to choose, brackets and line ends included.
    name, _, rest = line.partition(b"(")[2].rpartition(b")")
    fields = rest.split(None, 20)
    try:
        # A leader that has exited shows as a zombie while its other threads work on.
        if fields[0] in (b"Z", b"X") and fields[17] == b"1":
            return None
        started = round(int(fields[19]) * _TICK, 3)
        return Stat(ProcessId(pid, started), name.decode(errors="replace"), int(fields[1]), int(fields[3]))
    except (IndexError, ValueError, OverflowError):
        return None


def stat(pid: int) -> Stat | None:
    """Read a process's /proc/PID/stat.

    psutil's start times are on the wall clock, and so change when that is set.
    """
    if sys.platform == "win32":
        from condor_gpu_monitor.common.host.windows.kernel import start_of

        # No job is traced there, so its name and its kin are not looked up.
        started = start_of(pid)
        return None if started is None else Stat(ProcessId(pid, started), "", 0, 0)
    line = read(f"/proc/{pid}/stat")
    return parse_stat(pid, line) if line else None


def is_alive(process: ProcessId) -> bool:
    found = stat(process.pid)
    return found is not None and found.id == process


def pids() -> list[int]:
    """Every process on the host. psutil is compiled, so the node's package can't have it."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children(pid: int) -> list[int]:
    """The children of a single-threaded process."""
    listed = read(f"/proc/{pid}/task/{pid}/children")
    if listed is not None:
        return [int(child) for child in listed.split()]
    # Some kernels lack that file.
    return [process.id.pid for process in map(stat, pids()) if process and process.parent == pid]


def lineage(process: Stat | None) -> list[Stat]:
    """The process, its parent, and so on."""
    line: list[Stat] = []
    while process and len(line) < _MOST_ANCESTORS:
        line.append(process)
        parent = stat(process.parent) if process.parent else None
        # A younger "parent" is another process with a reused pid.
        process = parent if parent and parent.id.started <= process.id.started else None
    return line


def arguments(pid: int) -> list[str]:
    line = os.fsdecode(read(f"/proc/{pid}/cmdline") or b"")
    return line.removesuffix("\0").split("\0") if line else []


def real_uid(pid: int) -> int | None:
    uids = (read(f"/proc/{pid}/status") or b"").partition(b"\nUid:")[2].split(None, 1)
    return int(uids[0]) if uids else None


def cgroups(pid: int) -> frozenset[str]:
    """The paths of the process's cgroups, in every hierarchy."""
    return frozenset((read(f"/proc/{pid}/cgroup") or b"").decode(errors="replace").splitlines())


def container_id(places: frozenset[str]) -> str | None:
    """The id of the outermost container among these cgroups, which Docker and Podman name after it."""
    return next((found.group() for found in map(_CONTAINER_ID.search, sorted(places)) if found), None)


def mounted_folders(pid: int) -> frozenset[tuple[bytes, bytes]]:
    """Each mount's device, and its folder on that device. Empty for a process that is gone."""
    try:
        with open(f"/proc/{pid}/mountinfo", "rb") as file:
            rows = [line.split(b" ", 4) for line in file]
    except OSError:
        return frozenset()
    return frozenset((row[2], row[3]) for row in rows if len(row) > 4)


def freezer_files(places: frozenset[str], root: str = "/sys/fs/cgroup") -> list[str]:
    """The files that say whether these cgroups, as `cgroups` gives them, are frozen."""
    files = []
    for line in places:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            files += [f"{root}{path}/cgroup.events", f"{root}/unified{path}/cgroup.events"]
        elif "freezer" in controllers.split(","):
            files.append(f"{root}/freezer{path}/freezer.state")
    return [file for file in files if os.path.exists(file)]


def is_halted(pid: int, freezers: list[str]) -> bool:
    """Whether the process is stopped or frozen. False for one that has gone."""
    if (read(f"/proc/{pid}/stat") or b"").rpartition(b") ")[2].startswith(b"T"):
        return True
    states = (read(file) or b"" for file in freezers)
    return any(b"frozen 1" in state or state.startswith(b"FROZEN") for state in states)
