"""The sums behind one row of the capacity report."""

from __future__ import annotations

import math
from array import array
from typing import Any

import numpy

from condor_gpu_monitor.common.tables.columns import Row, to_hours
from condor_gpu_monitor.pool.reports.accounts import Sums
from condor_gpu_monitor.pool.reports.capacity.fit import Room
from condor_gpu_monitor.pool.reports.capacity.peak import Peak


class Figures:
    """Seconds are of whole GPUs."""

    def __init__(self) -> None:
        self.installed = self.used = self.idle = self.unmeasured = self.reserved = self.unlisted = 0.0
        self.most_installed = Peak()
        self.peak, self.waits = Peak(), array("d")
        self.rooms: set[Room] = set()
        self._sized = self._in_slice = self._in_smaller = 0.0

    def add_stays(self, waits: Any, sized: float, in_slice: float, in_smaller: float) -> None:
        """An array of their waits, and their sums of `seconds_fitting`."""
        self.waits.frombytes(waits[waits >= 0].tobytes())
        self._sized += sized
        self._in_slice += in_slice
        self._in_smaller += in_smaller

    def add_sums(self, sums: Sums, weight: float, listed: bool) -> None:
        self.used += sums.used * weight
        self.idle += sums.idle * weight
        self.unmeasured += (sums.unmeasured + sums.suspended) * weight
        self.reserved += sums.reserved * weight
        if not listed:
            self.unlisted += (sums.used + sums.idle + sums.unmeasured + sums.suspended) * weight

    def absorb(self, other: Figures) -> None:
        """For totals. Peaks don't add up, and are left out."""
        for name, value in vars(other).items():
            if isinstance(value, float):
                setattr(self, name, getattr(self, name) + value)
        self.waits += other.waits
        self.rooms |= other.rooms

    def row(self, has_installed: bool, has_reserved: bool) -> Row:
        measured, waits = self.used + self.idle, numpy.sort(self.waits)
        allocated = measured + self.unmeasured
        smaller = {room.smaller for room in self.rooms if room.smaller}
        has_slices = any(room.in_slice > 0 for room in self.rooms)
        occupancy = (allocated - self.unlisted) / self.installed if self.installed else None
        return {
            "GPUHoursInstalled": to_hours(self.installed) if has_installed else None,
            "GPUHoursAllocated": to_hours(allocated),
            "GPUHoursUsed": to_hours(self.used),
            "GPUHoursIdle": to_hours(self.idle),
            "GPUHoursUnmeasured": to_hours(self.unmeasured),
            "GPUHoursReservedIdle": to_hours(self.reserved) if has_reserved else None,
            "GPUHoursUnlisted": to_hours(self.unlisted) if has_installed else None,
            "Occupancy": None if occupancy is None else round(occupancy, 6),
            "Utilization": round(self.used / measured, 6) if measured else None,
            "GPUsInstalled": self.most_installed.highest() if has_installed else None,
            "PeakGPUs": self.peak.highest(),
            "Jobs": len(waits),
            "WaitMedian": float(numpy.median(waits)) if self.waits else None,
            "WaitP95": float(waits[math.ceil(len(waits) * 95 / 100) - 1]) if self.waits else None,
            "GPUHoursFitSlice": to_hours(self._in_slice) if self._sized and has_slices else None,
            "GPUHoursFitSmaller": to_hours(self._in_smaller) if self._sized and smaller else None,
            "SmallerModel": smaller.pop() if len(smaller) == 1 else None,
        }
