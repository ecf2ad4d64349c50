"""What the monitor remembers of one device: its health, its recent figures and its counters."""

from __future__ import annotations

from collections.abc import Mapping

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import (
    CHECKED_UP,
    IDLE_BELOW,
    MOST_WATTS,
    OK,
    Clock,
    Device,
    GpuProcess,
    Reading,
    Span,
)
from condor_gpu_monitor.node.sampling.hardware import Hardware

_MOST_XIDS = 8
# A slow driver leaves a minute or so between two check-ups.
_CHECKUP_HOLDS = 120.0
_SHORTEST_ENERGY_BRIDGE, _LONGEST_ENERGY_BRIDGE = 0.5, 20.0


class DeviceState:
    def __init__(self, device: Device, board: str) -> None:
        self.device = device
        self.board = board
        self.health = OK
        self.error: str | None = None
        self.source = ""
        self.answered = clock.now()  # the last word from its board, good or bad
        self.updated: float | None = None
        self.processes: tuple[GpuProcess, ...] = ()
        self.lists_all_processes = False
        self.xids: list[int] = []
        self.ecc_errors = 0  # since the monitor began
        self.energy: tuple[float, float] | None = None  # the time and value of the last counter reading
        self.ecc_counter: tuple[float, float] | None = None  # the same
        self.sm_idle_since: float | None = None
        self.hardware = Hardware()  # a slice's has only the Xids that name it
        self.quirks: Mapping[str, float] = {}  # as in `Reading`
        self.failing_since: float | None = None  # while the driver answers for other GPUs
        self._checkup: dict[str, float] = {}
        self._checked_up_at = 0.0
        self._reserve = 0.0
        self._last: Reading | None = None
        # Since the startd began, for its DeviceGPUs attributes.
        self.busy_seconds = self.busy_through = 0.0
        self.has_utilization = False
        self.lifetime_peak: float | None = None
        # Since the last `close_window`.
        self.looked_at = self.read_thoroughly = False
        self._sums: dict[str, list[float]] = {}
        self._gauges: dict[str, float] = {}
        self._peak: float | None = None
        self._reasons: dict[str, str] = {}
        self.latest: dict[str, float] = {}  # each metric's mean in the last reading that had it
        # The last closed window.
        self.metrics: dict[str, float] = {}
        self.memory_peak: float | None = None
        self.reasons: dict[str, str] = {}

    def add(self, reading: Reading) -> None:
        self.health, self.error = reading.health, reading.error
        self.lists_all_processes = reading.processes is not None and not reading.lists_only_jobs
        self.ecc_errors += reading.new_ecc_errors
        if reading.xids:
            self.xids = [*self.xids, *reading.xids][-_MOST_XIDS:]
        if reading.health != OK:
            self._sums, self._gauges, self.metrics, self.processes, self.sm_idle_since = {}, {}, {}, (), None
            self._peak = self.memory_peak = None
            self.quirks = {}
            return
        self.updated, self.source = reading.time, reading.source
        self.processes = reading.processes or ()
        self._gauges.update(reading.gauges)
        if reading.quirks is not None:
            self.quirks = reading.quirks
        if reading.checked_up:
            self._checkup = {name: reading.gauges[name] for name in CHECKED_UP if name in reading.gauges}
            self._checked_up_at = reading.time
        self._reasons.update(reading.reasons)
        if "energy" in reading.gauges:
            is_wrong = "energy_counter_ratio" in self.quirks
            self.energy = None if is_wrong else (reading.time, reading.gauges["energy"])
        if "ecc_uncorrected" in reading.gauges:
            self.ecc_counter = reading.time, reading.gauges["ecc_uncorrected"]
        if "memory_used" in reading.gauges:
            self._add_memory(reading)
        for name, spans in reading.spans.items():
            amount = seconds = 0.0
            for start, end, value in spans:
                amount += value * (end - start)
                seconds += end - start
            if seconds:
                sums = self._sums.setdefault(name, [0.0, 0.0])
                sums[0] += amount
                sums[1] += seconds
                self.latest[name] = amount / seconds
        for start, end, value in reading.spans.get("utilization", ()):
            if end > self.busy_through:
                self.busy_seconds += value * (end - max(start, self.busy_through))
                self.busy_through, self.has_utilization = end, True

    def _add_memory(self, reading: Reading) -> None:
        used = reading.gauges["memory_used"]
        if reading.source == "nvml" and "memory_reserved" not in reading.gauges:
            # An old driver counts its reserve as used. It is the least that no process accounts for.
            unlisted = reading.unlisted_memory()
            if reading.is_steady(self._last):
                self._reserve = min(filter(None, (self._reserve, unlisted)), default=0.0)
            self._last = reading
            used = self._gauges["memory_used"] = max(0.0, used - (self._reserve or unlisted or 0.0))
        self._peak = max(used, self._peak or 0.0)
        self.lifetime_peak = max(used, self.lifetime_peak or 0.0)

    def close_window(self, opened: float) -> None:
        # A slow driver can't give everything in each round. A board that gave nothing leaves a gap.
        behind = self.looked_at and not self.read_thoroughly
        if self.read_thoroughly and self.health == OK and opened - self._checked_up_at < _CHECKUP_HOLDS:
            self._gauges.update(self._checkup)
        self.looked_at = self.read_thoroughly = False
        if behind:
            kept = {name: value for name, value in self.metrics.items() if name not in self._reasons}
            self._reasons = {
                **{n: r for n, r in self.reasons.items() if n not in self._gauges},
                **self._reasons,
            }
            self._gauges = {**kept, **self._gauges}
            self._peak = self._gauges.get("memory_used") if self._peak is None else self._peak
        self.metrics = self._gauges
        self.metrics.update(
            {name: amount / seconds for name, (amount, seconds) in self._sums.items() if seconds}
        )
        if self.device.parent_id:
            self.metrics.pop("power", None)
        self.memory_peak, self.reasons = self._peak, self._reasons
        self._sums, self._gauges, self._peak, self._reasons = {}, {}, None, {}
        idle = self.metrics.get("sm_activity", 1.0) < IDLE_BELOW
        self.sm_idle_since = (self.sm_idle_since or opened) if idle else None


def with_counter_gains(reading: Reading, before: DeviceState) -> Reading:
    """A board's reading, with what its counters have gained since `before` last had them."""
    gauges = reading.gauges
    if "ecc_uncorrected" in gauges and before.ecc_counter:
        then, count = before.ecc_counter
        if gauges["ecc_uncorrected"] > count:
            reading = reading._replace(
                new_ecc_errors=int(gauges["ecc_uncorrected"] - count), ecc_gap_start=then
            )
    if "clock_events" in gauges:
        reading = reading._replace(clock=Clock(int(gauges["clock_events"]), gauges.get("sm_clock")))
    # A new worker has no earlier counter reading to make a span from.
    if (
        "energy" in gauges
        and "power" not in reading.spans
        and before.energy
        and "power" not in reading.reasons
    ):
        seconds, joules = reading.time - before.energy[0], gauges["energy"] - before.energy[1]
        if _SHORTEST_ENERGY_BRIDGE < seconds < _LONGEST_ENERGY_BRIDGE and 0 < joules < MOST_WATTS * seconds:
            bridge = Span(before.energy[0], reading.time, joules / seconds)
            reading = reading._replace(spans={**reading.spans, "power": (bridge,)})
    return reading


def with_board_figures(reading: Reading, board: Reading) -> Reading:
    """A slice's reading, with its board's power, clock and ECC errors."""
    if "power" in board.spans and "power" not in reading.spans:
        reading = reading._replace(spans={**reading.spans, "power": board.spans["power"]})
    if "power" in board.reasons:
        reading = reading._replace(reasons={**reading.reasons, "power": board.reasons["power"]})
    if board.clock:
        reading = reading._replace(clock=board.clock)
    if board.new_ecc_errors:
        reading = reading._replace(new_ecc_errors=board.new_ecc_errors, ecc_gap_start=board.ecc_gap_start)
    return reading
