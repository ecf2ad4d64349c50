"""How one startd's monitor is, by its static and partitionable slots in the collector."""

from __future__ import annotations

import re
from collections.abc import Sequence

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.attributes.reading import number, text
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.model import PAUSED
from condor_gpu_monitor.common.reasons import Code
from condor_gpu_monitor.pool.ads.live import STALE_AFTER, LiveSlot

# A startd updates the collector every 5 minutes by default, and this allows for one lost update.
_SILENT_AFTER = 660


class MonitorState(Code):
    """The states of a monitor, worst first."""

    SILENT = "silent"  # the startd itself
    MISSING = "missing"
    STALE = "stale"
    PAUSED = "paused"
    OLD = "old"
    STARTING = "starting"
    UNKNOWN = "unknown"  # it reports only on GPUs that have ids
    OK = "ok"


def monitor_of(slots: Sequence[LiveSlot], now: float) -> tuple[MonitorState, str | None]:
    """The state of a startd's monitor, and a sentence if that needs attention."""
    heard = max((number(slot.ad.get("lastheardfrom")) or now for slot in slots), default=now)
    if now - heard > _SILENT_AFTER:
        return MonitorState.SILENT, f"the startd has sent no ad for {show_duration(now - heard)}"
    named = [slot for slot in slots if slot.gpus]
    if not named:
        return MonitorState.UNKNOWN, None
    latest = max(named, key=lambda slot: number(slot.ad.get("gpusmonitorupdated")) or 0)
    updated, version = number(latest.ad.get("gpusmonitorupdated")), text(latest.ad.get("gpusmonitorversion"))
    if not updated:
        # A startd's first ads leave before its monitor has read the GPUs.
        if latest.now - (number(latest.ad.get("daemonstarttime")) or 0) < STALE_AFTER:
            return MonitorState.STARTING, None
        return MonitorState.MISSING, "the monitor is not installed, or has been dead for over 5 minutes"
    if latest.now - updated > STALE_AFTER:
        return MonitorState.STALE, f"the monitor had not reported for {show_duration(latest.now - updated)}"
    if any(live.status.get("Health") == PAUSED for live in latest.gpus):
        return MonitorState.PAUSED, "the monitor is paused"
    if version and _numbers(version) < _numbers(__version__):
        return MonitorState.OLD, f"the monitor is version {version}, and this command {__version__}"
    return MonitorState.OK, None


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d{1,9}", version, re.ASCII)[:3]))
