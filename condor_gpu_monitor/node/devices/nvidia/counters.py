"""The choice between GPM and DCGM for a device's profiling counters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Device, Span
from condor_gpu_monitor.node.devices.nvidia.errors import ASK_AGAIN_SECONDS, Calls, Unavailable
from condor_gpu_monitor.node.devices.nvidia.gpm import Gpm

if TYPE_CHECKING:
    from condor_gpu_monitor.node.devices.nvidia.dcgm import Dcgm


class Counters:
    """Reads a device's profiling counters from GPM, or else from DCGM.

    `gpm_sample` is None without GPM, and `dcgm` is None unless the site has switched it on.
    """

    def __init__(
        self,
        calls: Calls,
        gpm_sample: Callable[[Any], float] | None,
        dcgm: Dcgm | None,
        board: Device,
        instance_id: int | None = None,
    ) -> None:
        try:
            self._gpm = Gpm(calls, gpm_sample) if gpm_sample else None
        except Unavailable:
            self._gpm = None
        self._dcgm = dcgm
        self._place = board, instance_id
        self._made_at = clock.now()
        self._refused_until = 0.0
        self.source = "gpm" if self._gpm else "dcgm" if dcgm else ""

    @property
    def may_gain_gpm(self) -> bool:
        """Whether it is time to ask again if the device has GPM."""
        return not self._gpm and clock.now() - self._made_at > ASK_AGAIN_SECONDS

    def take(self, thorough: bool) -> tuple[dict[str, tuple[Span, ...]], dict[str, str]]:
        if self._gpm and clock.now() >= self._refused_until:
            spans, reasons = self._gpm.take(thorough)
            # DCGM reads GPM too, but as root. So it can help with this failure, and with no other.
            if not (self._dcgm and reasons.get("graphics_activity") == "no-permission"):
                self.source = "gpm"
                return spans, reasons
            self.source, self._refused_until = "dcgm", clock.now() + ASK_AGAIN_SECONDS
        if self._dcgm:
            spans, reasons = self._dcgm.take(*self._place)
            return dict(spans), dict(reasons)
        return {}, {}

    def close(self) -> None:
        if self._gpm:
            self._gpm.close()
