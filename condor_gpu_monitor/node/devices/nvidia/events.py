"""A board's Xid errors, and the other NVML events that mean a fault."""

from __future__ import annotations

from typing import Any

from condor_gpu_monitor.node.devices.nvidia.errors import Calls

_NO_INSTANCE = 0xFFFFFFFF
_XID, _GPU_UNAVAILABLE = 0x8, 0x4000
# These carry no Xid, and a check-up finds their cause: an uncorrected ECC error, a failure to retire memory,
# a fatal poison error, and a new recovery action.
_OTHER_FAULTS = 0x2 | 0x800 | 0x2000 | 0x8000
# The GPU's firmware has stopped answering. The driver sends this Xid as _GPU_UNAVAILABLE.
_FIRMWARE_TIMEOUT = 119
_MOST_EVENTS_A_POLL = 32


class Events:
    """Each event comes only once, so its Xid is kept until a reading or a fault has carried it off."""

    def __init__(self, calls: Calls, handle: Any) -> None:
        self._calls = calls
        self._xids: list[tuple[int, int]] = []
        self._set = calls.maybe("nvmlEventSetCreate")
        if self._set is not None:
            # One unsupported type would fail the whole registration.
            supported = calls.maybe("nvmlDeviceGetSupportedEventTypes", handle) or _XID
            wanted = supported & (_XID | _GPU_UNAVAILABLE | _OTHER_FAULTS)
            calls.maybe("nvmlDeviceRegisterEvents", handle, wanted, self._set)

    def poll(self) -> bool:
        """Read the waiting events. True if there were any."""
        for count in range(_MOST_EVENTS_A_POLL):
            event = None if self._set is None else self._calls.maybe("nvmlEventSetWait_v2", self._set, 0)
            if event is None:
                return count > 0
            if event.eventType & _XID:
                self._xids.append((event.eventData, event.gpuInstanceId))
            elif event.eventType & _GPU_UNAVAILABLE:
                self._xids.append((event.eventData or _FIRMWARE_TIMEOUT, _NO_INSTANCE))
        return True

    def take_xids(self) -> list[tuple[int, int]]:
        """Each Xid that was read since the last call, with the MIG GPU instance that it names."""
        xids, self._xids = self._xids, []
        return xids

    def close(self) -> None:
        if self._set is not None:
            self._calls.maybe("nvmlEventSetFree", self._set)
