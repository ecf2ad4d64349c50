"""Reads one Intel card."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import IDLE_BELOW, MIB, MOST_WATTS, Device, GpuProcess, Reading, Span
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.intel.drm_clients import Client, JobClients
from condor_gpu_monitor.node.devices.protocol import DeviceError
from condor_gpu_monitor.node.devices.rates import LONGEST_COUNTER_STEP, Counter, Gauge

_SEARCH_SECONDS = 1.0
# While clients come and go there is a gap. After this long, the time awake is better than nothing.
_LONGEST_GAP_SECONDS = 3.0


class _Engines:
    """Each client's busy part between two readings."""

    def __init__(self) -> None:
        self._time = float("-inf")
        self._counts: dict[int, Mapping[str, tuple[int, int | None]]] = {}

    def step(self, now: float, clients: Mapping[int, Client]) -> tuple[float, dict[int, float] | None]:
        """The step's start, and the parts. None if a client came or went, whose time can't be known."""
        start, before = self._time, self._counts
        self._time, self._counts = now, {}
        parts = dict.fromkeys(clients, 0.0)
        known = before.keys() == clients.keys() and 0 < now - start <= LONGEST_COUNTER_STEP
        for number, client in clients.items():
            known = known and bool(client.engines) and before[number].keys() == client.engines.keys()
            counts = dict(client.engines)
            self._counts[number] = counts
            for engine, (was_busy, was_total) in before.get(number, {}).items():
                if engine not in counts:
                    continue
                # A counter may step back, and then catches up.
                busy, total = max(counts[engine][0], was_busy), counts[engine][1]
                counts[engine] = (busy, total)
                elapsed = (now - start) * 1e9 if total is None or was_total is None else total - was_total
                known = known and elapsed > 0
                parts[number] += (busy - was_busy) / elapsed if elapsed > 0 else 0.0
        return start, parts if known and clients else None


class IntelBoard:
    def __init__(self, card: sysfs.Card, number: int, proc: str) -> None:
        self.name = f"intel:{card.pci_address}"
        device = Device(f"INTEL-{card.pci_address}", f"Intel GPU {card.pci_id}", "intel", number)
        self.devices: Sequence[Device] = (device._replace(pci_address=card.pci_address),)
        self._card = card
        self._clients = JobClients(proc, card.pci_address)
        self._searched = float("-inf")
        self._had_clients = False
        self._sleep: dict[str, Counter] = {}
        self._hwmon = ""
        self._energy_file = ""
        self._energy = Counter(MOST_WATTS * 1e6)
        self._engines = _Engines()
        self._powered_down = Gauge()
        self._exact_until = clock.now()

    def read(self, thorough: bool) -> Sequence[Reading]:
        try:
            return [self._read_asleep(thorough) if self._card.is_asleep() else self._read(thorough)]
        except (OSError, DeviceError) as error:
            self._forget()
            self._powered_down = Gauge()
            if isinstance(error, DeviceError):
                raise
            address = self._card.pci_address
            raise DeviceError(
                f"{self._card.driver} can't read {address} ({error.strerror}); see dmesg"
            ) from error

    def _forget(self) -> None:
        for counter in (self._energy, *self._sleep.values()):
            counter.forget()
        self._engines = _Engines()

    def _read_asleep(self, thorough: bool) -> Reading:
        """Read a suspended card without its counters, any of which would wake it."""
        now = self._exact_until = clock.now()
        self._forget()
        self._powered_down.add(now, 0.0)
        idle = self._powered_down.take()
        spans = {"utilization": idle} if idle else {}
        gauges, reasons = {"utilization": 0.0}, {"power": "no-counters"}
        if thorough:
            self._clients.search()
        if self._clients.are_none():
            gauges["memory_used"] = 0.0
            return Reading(self.devices[0].id, now, spans, gauges, (), "drm", reasons, lists_only_jobs=True)
        reasons["memory_used"] = self._clients.reason or "no-memory-figure"
        return Reading(self.devices[0].id, now, spans, gauges, None, "drm", reasons)

    def _read(self, thorough: bool) -> Reading:
        if thorough or not self._hwmon:
            self._find_files()
        gauges: dict[str, float] = {}
        reasons: dict[str, str] = {}
        now = clock.now()
        self._powered_down.add(now, None)
        awake = self._awake(now, reasons)
        power = self._power(now, gauges, reasons)

        is_idle = awake is not None and awake.value < IDLE_BELOW
        may_be_new_client = not is_idle and not self._had_clients and self._clients.reason is None
        if thorough or may_be_new_client or now - self._searched >= _SEARCH_SECONDS:
            self._clients.search()
            self._searched = now
        held = self._clients.read()
        self._had_clients = bool(held)
        start, parts = self._engines.step(now, {number: client for number, (_, client) in held.items()})
        busy = self._busy(now, start, parts, awake, reasons)

        processes = None
        sizes = [client.memory for _, client in held.values()]
        # A GPU that goes on working for no client of ours works for one that we can't see.
        if self._clients.reason is None and (held or now - self._exact_until < _LONGEST_GAP_SECONDS):
            processes = _processes(held, parts)
        if processes is not None and None not in sizes:
            gauges["memory_used"] = sum(size or 0 for size in sizes) / MIB
        else:
            reasons["memory_used"] = self._clients.reason or "no-memory-figure"
        if thorough:
            gauges.update(self._slow_gauges())
        steps = {metric: span for metric, span in (("utilization", busy), ("power", power)) if span}
        gauges.update({metric: span.value for metric, span in steps.items()})
        spans = {metric: (span,) for metric, span in steps.items()}
        return Reading(
            self.devices[0].id, now, spans, gauges, processes, "drm", reasons, lists_only_jobs=True
        )

    def _busy(
        self,
        now: float,
        start: float,
        parts: dict[int, float] | None,
        awake: Span | None,
        reasons: dict[str, str],
    ) -> Span | None:
        if parts is not None:
            self._exact_until = now
            reasons.pop("utilization", None)
            # Engines that work side by side add up to more than the time in which any worked.
            return Span(start, now, min(sum(parts.values()), awake.value if awake else 1.0))
        if awake is None:
            return None
        if awake.value < IDLE_BELOW:
            self._exact_until = now
            return awake
        if self._clients.reason is None and now - self._exact_until < _LONGEST_GAP_SECONDS:
            return None
        reasons["utilization"] = "awake-time"
        return awake

    def _find_files(self) -> None:
        card = self._card
        self._hwmon = card.hwmon()
        if card.driver == "i915":
            folders = [f"{card.path}/gt/{name}" for name in sysfs.names(f"{card.path}/gt")] or [
                f"{card.path}/power"
            ]
            paths = [f"{gt}/rc6_residency_ms" for gt in folders if sysfs.text(f"{gt}/rc6_enable") != "0"]
        else:
            tiles = [
                f"{card.path}/device/{name}"
                for name in sysfs.names(f"{card.path}/device")
                if name[:4] == "tile"
            ]
            folders = [
                f"{tile}/{name}/gtidle" for tile in tiles for name in sysfs.names(tile) if name[:2] == "gt"
            ]
            paths = [f"{gt}/idle_residency_ms" for gt in folders if sysfs.text(f"{gt}/name").endswith("-rc")]
        # i915 prints 32 bits of it, which last 49 days.
        self._sleep = {
            path: self._sleep.get(path) or Counter(1000, modulus=2**32, slack=100) for path in paths
        }

    def _awake(self, now: float, reasons: dict[str, str]) -> Span | None:
        """The part of the time out of the sleep state, of the tile that slept least."""
        try:
            slept = {path: sysfs.sensor(path, 2**53) for path in self._sleep}
            # One that has never slept may be unable to, and would read as busy for ever.
            if not slept or not all(slept.values()):
                raise sysfs.Missing("no-counters")
        except sysfs.Missing as missing:
            reasons["utilization"] = missing.reason
            for counter in self._sleep.values():
                counter.forget()
            return None
        steps = [step for path, count in slept.items() if (step := self._sleep[path].step(now, count))]
        if len(steps) < len(slept):
            return None
        return Span(max(step.start for step in steps), now, 1 - min(step.value for step in steps) / 1000)

    def _power(self, now: float, gauges: dict[str, float], reasons: dict[str, str]) -> Span | None:
        reason = "no-counters"
        # The first is the card's. Where it stays at 0, the second is the chip's alone.
        for name in [self._energy_file] if self._energy_file else ["energy1_input", "energy2_input"]:
            try:
                microjoules = sysfs.sensor(f"{self._hwmon}/{name}", 2**60)
            except sysfs.Missing as missing:
                reason = missing.reason if reason == "no-counters" else reason
                continue
            if microjoules:
                self._energy_file, gauges["energy"] = name, microjoules / 1e6
                step = self._energy.step(now, microjoules)
                return step and step._replace(value=step.value / 1e6)
        reasons["power"] = reason
        return None

    def _slow_gauges(self) -> dict[str, float]:
        path = self._card.path
        heat = sysfs.first_number([f"{self._hwmon}/temp{n}_input" for n in (1, 2)], 200_000)
        speed = sysfs.first_number(
            [f"{path}/gt_act_freq_mhz", f"{path}/device/tile0/gt0/freq0/act_freq"], 10_000
        )
        found = {"temperature": None if heat is None else heat / 1000, "sm_clock": speed}
        return {metric: value for metric, value in found.items() if value is not None}


def _processes(
    held: Mapping[int, tuple[int, Client]], parts: dict[int, float] | None
) -> tuple[GpuProcess, ...]:
    processes = []
    for pid in sorted({pid for pid, _ in held.values()}):
        own = [client for holder, client in held.values() if holder == pid]
        sizes = [client.memory for client in own]
        memory = None if None in sizes else sum(size or 0 for size in sizes) / MIB
        # Listing the GPUs opens every one of them.
        if memory or any(busy for client in own for busy, _ in client.engines.values()):
            processes.append(
                GpuProcess(pid, memory, sum(parts[client.number] for client in own) if parts else None)
            )
    return tuple(processes)
