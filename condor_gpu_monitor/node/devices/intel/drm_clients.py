"""The jobs' DRM clients, from /proc/PID/fdinfo. Only a process's own user, or root, may read those."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from condor_gpu_monitor.node.devices import sysfs

# A search gives up past this many threads and open files, so that no job can make it slow.
_MOST_ENTRIES = 5000
# The kernel gives a page at a time, so a longer list of children may have been cut.
_ONE_READ = 4000
_UNITS = {"": 1, "ns": 1, "KiB": 1024, "MiB": 1024**2}
# Render and compute, in the names of i915 and of xe. Copies and video are not kernels.
_ENGINES = ("render", "compute", "rcs", "ccs")


class Client(NamedTuple):
    pci_address: str
    number: int
    # By engine, how long it was busy and the clock that counts in: None for nanoseconds.
    engines: Mapping[str, tuple[int, int | None]]
    memory: int | None  # bytes


def parse_client(fdinfo: str) -> Client | None:
    facts, address = {}, ""
    for line in fdinfo.splitlines():
        key, _, rest = line.partition(":")
        digits, _, unit = rest.strip().partition(" ")
        if key == "drm-pdev":
            address = digits.lower()
        elif key.startswith("drm-") and unit in _UNITS and (value := sysfs.whole_number(digits)) is not None:
            facts[key[4:]] = value * _UNITS[unit]
    if not address or "client-id" not in facts:
        return None
    engines: dict[str, tuple[int, int | None]] = {}
    for engine in _ENGINES:
        if f"engine-{engine}" in facts:
            engines[engine] = (facts[f"engine-{engine}"], None)
        elif f"cycles-{engine}" in facts and f"total-cycles-{engine}" in facts:
            engines[engine] = (facts[f"cycles-{engine}"], facts[f"total-cycles-{engine}"])
    resident = {key[9:]: value for key, value in facts.items() if key.startswith("resident-")}
    on_card = [value for region, value in resident.items() if region.startswith(("local", "vram"))]
    # An integrated GPU has no memory of its own.
    sizes = on_card or [value for region, value in resident.items() if not region.startswith("stolen")]
    return Client(address, facts["client-id"], engines, sum(sizes) if sizes and sum(sizes) < 2**44 else None)


class _TooMany(Exception):
    pass


class JobClients:
    """Finds DRM clients. It looks only beneath our startd's starters, so other processes cost nothing."""

    def __init__(self, proc: str, pci_address: str) -> None:
        self._proc = proc
        self._pci_address = pci_address
        self._startd = self._find_startd()
        self._files: list[tuple[int, str]] = []
        self._entries = 0
        # Why the clients are not known; None when they are.
        self.reason: str | None = "no-memory-figure"

    def search(self) -> None:
        self._files, self._entries = [], 0
        if self._startd is None:
            return
        try:
            files = [(pid, path) for pid in self._job_pids(self._startd) for path in self._drm_files(pid)]
        except PermissionError:
            self.reason = "no-permission"
        except _TooMany:
            self.reason = "no-memory-figure"
        else:
            self._files, self.reason = files, None

    def are_none(self) -> bool:
        return self.reason is None and not self._files

    def read(self) -> dict[int, tuple[int, Client]]:
        """By number, each client on this card and its first holder. An inherited file repeats a client."""
        clients: dict[int, tuple[int, Client]] = {}
        files = []
        for pid, path in self._files:
            client = parse_client(sysfs.text(path))
            if client and client.pci_address == self._pci_address:
                clients.setdefault(client.number, (pid, client))
                files.append((pid, path))
        self._files = files
        return clients

    def _name(self, pid: object) -> str:
        return sysfs.text(f"{self._proc}/{pid}/comm")

    def _find_startd(self) -> str | None:
        pid = "self"
        for _ in range(8):
            after_name = sysfs.text(f"{self._proc}/{pid}/stat").rpartition(")")[2].split()
            if len(after_name) < 2:
                return None
            pid = after_name[1]
            if self._name(pid) == "condor_startd":
                return pid
        return None

    def _list(self, folder: str) -> list[str]:
        try:
            entries = os.listdir(folder)
        except (FileNotFoundError, ProcessLookupError):
            return []
        self._entries += len(entries)
        if self._entries > _MOST_ENTRIES:
            raise _TooMany
        return entries

    def _children(self, pid: object) -> list[int]:
        tasks = f"{self._proc}/{pid}/task"
        listed = [sysfs.text(f"{tasks}/{task}/children") for task in self._list(tasks)]
        if any(len(children) > _ONE_READ for children in listed):
            raise _TooMany
        return [int(child) for children in listed for child in children.split() if child.isdigit()]

    def _job_pids(self, startd: str) -> Iterator[int]:
        children = self._children(startd)
        if not children:
            raise _TooMany  # we are one of them, so this kernel doesn't list children
        pids = [
            job
            for child in children
            if self._name(child) == "condor_starter"
            for job in self._children(child)
        ]
        for pid in pids:
            name = self._name(pid)
            if name == "docker":
                raise PermissionError  # the container's processes are the Docker daemon's
            if name != "condor_starter":  # a file transfer
                yield pid
            pids += self._children(pid)

    def _drm_files(self, pid: int) -> Iterator[str]:
        try:
            descriptors = self._list(f"{self._proc}/{pid}/fd")
        except PermissionError:
            # A process that has exited belongs to root until it is reaped.
            if sysfs.text(f"{self._proc}/{pid}/stat").rpartition(")")[2].split()[:1] in ([], ["Z"]):
                return
            raise
        for descriptor in descriptors:
            try:
                target = os.readlink(f"{self._proc}/{pid}/fd/{descriptor}")
            except (FileNotFoundError, ProcessLookupError):
                continue
            if target.startswith("/dev/dri/"):
                yield f"{self._proc}/{pid}/fdinfo/{descriptor}"
