"""KFD, the kernel's side of ROCm: its GPUs and partitions, and the processes on them. Anyone may read it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.model import MIB, GpuProcess
from condor_gpu_monitor.node.devices import sysfs

# A process may hold this much on a GPU that it has only opened.
_ONLY_OPENED_BYTES = 16 * MIB


class KfdNode(NamedTuple):
    """What HIP sees as one GPU."""

    gpu_id: int | None
    pci_slot: str  # the address without its function
    function: int  # or a partition's number
    dies: int
    memory_total: float | None
    # HIP's number for it. None among mixed models, since ROCm skips those that it doesn't support.
    ordinal: int | None


class Kfd:
    """Reads KFD's files. The boards share it, and their threads only ever replace what it holds."""

    def __init__(self, sysfs_root: str) -> None:
        self._root = f"{sysfs_root}/class/kfd/kfd"
        self._topology: tuple[object, list[KfdNode]] = (None, [])

    def nodes(self) -> list[KfdNode]:
        folder = f"{self._root}/topology/nodes"
        numbers = sorted(int(name) for name in sysfs.names(folder) if name.isdigit())
        generation = (sysfs.text(f"{self._root}/topology/generation_id"), numbers)
        if generation != self._topology[0]:
            self._topology = (generation, _read_nodes([f"{folder}/{number}" for number in numbers]))
        return self._topology[1]

    def pids(self) -> frozenset[int] | None:
        try:
            return frozenset(int(name) for name in os.listdir(f"{self._root}/proc") if name.isdigit())
        except OSError:
            return None

    def memory(self, pid: int, gpu_id: int) -> int | None:
        """Return a process's bytes on a GPU; None if it has gone or may not open that GPU."""
        held = sysfs.number(f"{self._root}/proc/{pid}/vram_{gpu_id}")
        return held if held is None or held < 2**44 else None

    def queue_gpus(self, pid: int) -> set[int | None]:
        folder = f"{self._root}/proc/{pid}/queues"
        return {sysfs.number(f"{folder}/{queue}/gpuid") for queue in sysfs.names(folder)}


def _read_nodes(folders: Sequence[str]) -> list[KfdNode]:
    gpus = [(folder, facts) for folder in folders if (facts := _properties(folder)).get("simd_count")]
    one_model = len({facts.get("gfx_target_version") for _, facts in gpus}) == 1
    nodes = []
    for ordinal, (folder, facts) in enumerate(gpus):
        domain, location = facts.get("domain", 0), facts.get("location_id", 0)
        size = _properties(f"{folder}/mem_banks/0").get("size_in_bytes")
        nodes.append(
            KfdNode(
                gpu_id=sysfs.number(f"{folder}/gpu_id"),
                pci_slot=f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}",
                function=location & 7,
                dies=facts.get("num_xcc") or 1,
                memory_total=size / MIB if size else None,
                ordinal=ordinal if one_model else None,
            )
        )
    return nodes


def _properties(folder: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in sysfs.text(f"{folder}/properties").splitlines())
    return {name: value for name, _, digits in pairs if (value := sysfs.whole_number(digits)) is not None}


class Users:
    """The processes that use each node of one board.

    Every ROCm process has files for every GPU, so reading them all each poll would cost the square of the
    GPUs. Between searches only the known users are read, and the board's own total tells when to search.
    """

    def __init__(self, kfd: Kfd, gpu_ids: Sequence[int]) -> None:
        self._kfd = kfd
        self._gpu_ids = gpu_ids
        self._held: dict[tuple[int, int], int] = {}
        self._pids: frozenset[int] = frozenset()
        self._unexplained = 0

    def read(self, board_bytes: int | None, thorough: bool) -> list[tuple[GpuProcess, ...]] | None:
        pids = self._kfd.pids()
        if pids is None:
            return None
        held = {key: size for key in self._held if (size := self._kfd.memory(*key)) is not None}
        moved = board_bytes is None or abs(board_bytes - sum(held.values()) - self._unexplained) > MIB
        if thorough or moved:
            held = self._search(pids)
        else:
            held.update(self._search(pids - self._pids))
        self._held, self._pids = held, pids
        if thorough or moved:
            self._unexplained = (board_bytes or 0) - sum(held.values())
        return [
            tuple(GpuProcess(pid, size / MIB) for (pid, gpu), size in sorted(held.items()) if gpu == gpu_id)
            for gpu_id in self._gpu_ids
        ]

    def _search(self, pids: frozenset[int]) -> dict[tuple[int, int], int]:
        held = {}
        for pid in pids:
            queue_gpus = None
            for gpu_id in self._gpu_ids:
                size = self._kfd.memory(pid, gpu_id)
                if size is None:
                    continue
                if size <= _ONLY_OPENED_BYTES:
                    queue_gpus = self._kfd.queue_gpus(pid) if queue_gpus is None else queue_gpus
                    if gpu_id not in queue_gpus:
                        continue
                held[pid, gpu_id] = size
        return held
