"""Reads one AMD card and its partitions."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import (
    IDLE_BELOW,
    MOST_WATTS,
    Device,
    Expectation,
    GpuProcess,
    Reading,
    Span,
)
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.amd import devices as amd_devices
from condor_gpu_monitor.node.devices.amd import metrics as amd_metrics
from condor_gpu_monitor.node.devices.amd.kfd import Kfd, KfdNode, Users
from condor_gpu_monitor.node.devices.amd.metrics import (
    BUSY_COUNTS_A_SECOND,
    ENERGY_COUNTS_A_JOULE,
    Accumulators,
)
from condor_gpu_monitor.node.devices.amd.sensors import AmdPowerMeter, Memory
from condor_gpu_monitor.node.devices.protocol import DeviceError
from condor_gpu_monitor.node.devices.rates import LONGEST_UNREAD, Counter, Gauge, after

_IDLE_PART_OF_POWER_CAP = 0.25
_POWER_LAG_SECONDS = 1.5


def _busy_counter() -> Counter:
    return Counter(BUSY_COUNTS_A_SECOND, modulus=2**32, slack=BUSY_COUNTS_A_SECOND * 0.1)


def _scaled(span: Span | None, counts_a_unit: float) -> Span | None:
    return span and span._replace(value=span.value / counts_a_unit)


class _Metric:
    """A figure that comes from an accumulator where one works, and otherwise from a gauge."""

    def __init__(self, counter: Counter, counts_a_unit: float) -> None:
        self.gauge = Gauge()
        self.counts = False
        self._counter = counter
        self._counts_a_unit = counts_a_unit
        self._until = float("-inf")

    def spans(
        self, now: float, value: float | None, count: int | None, seconds: float | None
    ) -> tuple[Span, ...]:
        self.gauge.add(now, value)
        found = self.gauge.take()
        if count is None:
            self._counter.forget()
            self.counts = False
        elif step := _scaled(self._counter.step(now, count, seconds), self._counts_a_unit):
            # Some firmware leaves a counter at rest. It is believed once it has moved.
            self.counts = self.counts or step.value > 0
            found = (step,) if self.counts else found
        found = after(found, self._until)
        self._until = found[-1].end if found else self._until
        return found


class AmdBoard:
    def __init__(self, card: sysfs.Card, number: int, kfd: Kfd, sysfs_root: str) -> None:
        self.name = f"amd:{card.pci_address}"
        self.devices: Sequence[Device] = ()
        self._card = card
        self._number = number
        self._kfd = kfd
        self._sysfs_root = sysfs_root
        self._folder = f"{card.path}/device"
        self._hwmon = ""
        self._meter = AmdPowerMeter(card, sysfs_root)
        self._nodes: list[KfdNode] = []
        self._users: Users | None = None
        self._dies: list[Counter] = []
        self._memory = Memory(self._folder)
        self._idle_watts = 0.0
        self._suspect_since: float | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._busy = _Metric(_busy_counter(), BUSY_COUNTS_A_SECOND)
        most_energy = MOST_WATTS * ENERGY_COUNTS_A_JOULE
        self._power = _Metric(Counter(most_energy), ENERGY_COUNTS_A_JOULE)
        self._dies = []
        self._read_at = float("-inf")

    def has_news(self, expected: Expectation) -> bool:
        """Whether memory has changed, or the slack has run out. Unread accumulators lose nothing."""
        now, is_counted = clock.now(), self._busy.counts and self._power.counts
        can_wait = is_counted and now - self._read_at < min(expected.slack_seconds, LONGEST_UNREAD)
        return not can_wait or self._memory.has_changed(now)

    def read(self, thorough: bool) -> Sequence[Reading]:
        try:
            asleep = self._card.is_asleep()
            if thorough or not self.devices:
                self._describe()
            try:
                return self._read(asleep, thorough)
            except OSError as error:
                if self._card.is_asleep():
                    return self._read(True, thorough)
                raise DeviceError(
                    f"amdgpu can't read {self._card.pci_address} ({error.strerror}); it may be in a reset"
                ) from error
        except DeviceError:
            self._start_afresh()
            raise

    def _describe(self) -> None:
        nodes = amd_devices.nodes_of(self._card, self._kfd.nodes())
        if nodes != self._nodes or not self.devices:
            self.devices = amd_devices.describe(self._card, self._number, nodes, self._sysfs_root)
            gpu_ids = [node.gpu_id for node in nodes if node.gpu_id]
            self._users = Users(self._kfd, gpu_ids) if nodes and len(gpu_ids) == len(nodes) else None
            self._nodes, self._dies = nodes, []
        self._hwmon = self._card.hwmon()
        self._meter.find_files()

    def _read(self, asleep: bool, thorough: bool) -> list[Reading]:
        reasons: dict[str, str] = {}
        totals = None if asleep else amd_metrics.read(self._folder)
        now = self._read_at = clock.now()
        busy = 0.0 if asleep else self._busy_gauge(thorough or not totals, reasons)
        busy_spans = self._busy.spans(now, busy, totals and totals.busy, totals and totals.busy_seconds)
        if self._busy.counts:
            reasons.pop("utilization", None)
        gauges: dict[str, float | None] = {"utilization": busy}
        power_spans = self._read_power(now, asleep, thorough, totals, gauges, reasons)
        if thorough and not asleep:
            gauges.update(self._slow_gauges())
        used = self._memory.bytes_used()
        users = self._users.read(used, thorough) if self._users else None
        processes = None if users is None else tuple(process for node in users for process in node)
        gauges.update(self._memory.gauges(now, self.devices[0].memory_total, used, processes, busy))
        if gauges["memory_used"] is None:
            reasons["memory_used"] = "no-memory-figure"

        if not self._busy.counts:
            if self._is_busy_at_idle_power(now, busy, gauges["power"]):
                reasons["utilization"] = "idle-power"
            if not self.devices[0].partitioned and (processes or (busy or 0) >= IDLE_BELOW):
                self._busy.gauge.sample_a_while(self._sample_busy)

        spans = {"utilization": busy_spans, "power": power_spans}
        board = Reading(
            self.devices[0].id,
            now,
            spans={metric: found for metric, found in spans.items() if found},
            gauges={metric: value for metric, value in gauges.items() if value is not None},
            processes=() if processes and self.devices[0].partitioned else processes,
            source="amdgpu",
            reasons=reasons,
        )
        return [board, *self._partitions(board, totals, users)]

    def _busy_gauge(self, anyway: bool, reasons: dict[str, str]) -> float | None:
        """Read the busy gauge. Each read queries the firmware, so it is rare where the accumulator works."""
        if self._busy.counts and not anyway:
            return None
        try:
            return sysfs.sensor(f"{self._folder}/gpu_busy_percent", 100) / 100
        except sysfs.Missing as missing:
            reasons["utilization"] = missing.reason
            return None

    def _read_power(
        self,
        now: float,
        asleep: bool,
        thorough: bool,
        own_totals: Accumulators | None,
        gauges: dict[str, float | None],
        reasons: dict[str, str],
    ) -> tuple[Span, ...]:
        totals, share = None if asleep else self._meter.totals(own_totals), self._meter.share
        energy = totals and totals.energy
        counted = energy and self._power.counts and not thorough
        watts = None if asleep or counted else self._meter.watts(reasons)
        spans = self._power.spans(now, watts, energy, totals and totals.seconds)
        gauges["power"] = watts and watts * share
        if thorough and energy:
            gauges["energy"] = energy / ENERGY_COUNTS_A_JOULE * share
        if self._power.counts:
            reasons.pop("power", None)
        elif asleep:
            reasons["power"] = "no-counters"
        if share == 1:
            return spans
        reasons.setdefault("power", str(Reason.ENERGY_ESTIMATED))
        return tuple(span._replace(value=span.value * share) for span in spans)

    def _sample_busy(self) -> float | None:
        try:
            if self._card.is_asleep():
                return 0.0
            return sysfs.sensor(f"{self._folder}/gpu_busy_percent", 100) / 100
        except (OSError, DeviceError, sysfs.Missing):
            return None

    def _slow_gauges(self) -> dict[str, float | None]:
        def scaled(paths: Sequence[str], most: float, unit: float) -> float | None:
            value = sysfs.first_number(paths, most * unit)
            return None if value is None else value / unit

        cap = scaled([f"{self._hwmon}/power1_cap"], MOST_WATTS, 1e6)
        self._idle_watts = _IDLE_PART_OF_POWER_CAP * (cap or 0)
        return {
            "memory_activity": scaled([f"{self._folder}/mem_busy_percent"], 1, 100),
            "temperature": scaled([f"{self._hwmon}/temp{n}_input" for n in (1, 2)], 200, 1e3),
            "sm_clock": scaled([f"{self._hwmon}/freq1_input"], 10_000, 1e6),
        }

    def _is_busy_at_idle_power(self, now: float, busy: float | None, watts: float | None) -> bool:
        """Whether it reads 100% at idle power, as some Radeons do while a process has a queue."""
        if busy is None or watts is None or busy < 0.95 or watts > self._idle_watts:
            self._suspect_since = None
        elif self._suspect_since is None:
            self._suspect_since = now
        return self._suspect_since is not None and now - self._suspect_since >= _POWER_LAG_SECONDS

    def _partitions(
        self, board: Reading, totals: Accumulators | None, users: list[tuple[GpuProcess, ...]] | None
    ) -> list[Reading]:
        if not self.devices[0].partitioned:
            return []
        steps = self._die_steps(board.time, totals)
        readings = []
        for index, (device, node) in enumerate(zip(self.devices[1:], self._nodes)):
            spans = {metric: found for metric, found in board.spans.items() if metric == "power"}
            reasons = {metric: code for metric, code in board.reasons.items() if metric == "power"}
            gauges = {} if device.memory_total is None else {"memory_total": device.memory_total}
            first = sum(earlier.dies for earlier in self._nodes[:index])
            if steps is None:
                reasons["utilization"] = "no-counters"
            elif len(own := [step for step in steps[first : first + node.dies] if step]) == node.dies:
                gauges["utilization"] = sum(step.value for step in own) / node.dies
                spans["utilization"] = (own[0]._replace(value=gauges["utilization"]),)
            if users is None:
                reasons["memory_used"] = "no-memory-figure"
            else:
                gauges["memory_used"] = sum(process.memory or 0.0 for process in users[index])
            processes = None if users is None else users[index]
            readings.append(Reading(device.id, board.time, spans, gauges, processes, "amdgpu", reasons))
        return readings

    def _die_steps(self, now: float, totals: Accumulators | None) -> list[Span | None] | None:
        """Each compute die's busy part. None if the firmware doesn't count by die."""
        if not totals or len(totals.dies) != sum(node.dies for node in self._nodes):
            self._dies = []
            return None
        if totals.busy and not any(totals.dies):
            return None
        self._dies = self._dies or [_busy_counter() for _ in totals.dies]
        return [
            _scaled(counter.step(now, count, totals.busy_seconds), BUSY_COUNTS_A_SECOND)
            for counter, count in zip(self._dies, totals.dies)
        ]
