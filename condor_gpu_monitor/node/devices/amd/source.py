"""AMD GPUs and their partitions, from the files of amdgpu and KFD. It needs no ROCm library."""

from __future__ import annotations

from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.amd.kfd import Kfd
from condor_gpu_monitor.node.devices.protocol import Board, Source


def open_source(settings: Settings) -> Source:
    kfd = Kfd(settings.sysfs)

    def make_board(card: sysfs.Card, number: int) -> Board:
        # A node without such cards saves the memory.
        from condor_gpu_monitor.node.devices.amd.board import AmdBoard

        return AmdBoard(card, number, kfd, settings.sysfs)

    return sysfs.CardSource(settings.sysfs, ["amdgpu"], make_board)
