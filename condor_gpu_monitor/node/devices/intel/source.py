"""Intel GPUs under i915 and xe.

Anyone may read how long the GPU slept, and its energy. Its busy time and memory are kept by client, and
can be read only for jobs that run as the monitor's own user.
"""

from __future__ import annotations

from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.protocol import Board, Source


def open_source(settings: Settings, proc: str = "/proc") -> Source:
    def make_board(card: sysfs.Card, number: int) -> Board:
        # A node without such cards saves the memory.
        from condor_gpu_monitor.node.devices.intel.board import IntelBoard

        return IntelBoard(card, number, proc)

    return sysfs.CardSource(settings.sysfs, ["i915", "xe"], make_board)
