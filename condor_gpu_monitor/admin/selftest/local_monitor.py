"""The monitor's own sampler and ledger, driven by a script instead of a startd."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Device, Reading, RunIdentity
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.sampler import Sampler

_TURN_SECONDS = 0.02


class LocalMonitor:
    """Listens to a sampler, and accounts runs. A script is a generator that yields when it must wait."""

    def __init__(self, settings: Settings) -> None:
        self.log = Log("/dev/null")
        self.inventory = Inventory(self.log, settings.device_map, clock.now())
        self.readings: dict[str, list[Reading]] = {}
        self.on_reading: Callable[[Reading], None] = lambda reading: None
        self._loop, self._ledger = Loop(self.log), Ledger()
        self._sampler = Sampler(self._loop, self.log, settings, self.inventory, self)
        self._starts: dict[str, float] = {}
        self._error: Exception | None = None

    def follow(self, script: Iterator[None]) -> None:
        """Sample until the script ends. An error in it is raised here."""

        def turn() -> None:
            try:
                next(script)
                self._loop.soon("script", _TURN_SECONDS, turn)
            except Exception as error:
                self._error = None if isinstance(error, StopIteration) else error
                self._loop.stop()

        self._sampler.start()
        self._loop.soon("script", 0.0, turn)
        try:
            self._loop.run()
        finally:
            self._sampler.close()
        if self._error:
            raise self._error

    def look_at(self, device_ids: Sequence[str]) -> Iterator[None]:
        """Wait for a fresh reading of each of these devices."""
        asked = clock.now()
        self._sampler.look_at(device_ids)
        while not all(
            self.readings.get(name) and self.readings[name][-1].time > asked for name in device_ids
        ):
            yield

    def begin_run(self, name: str, device: Device, start: float) -> RunAccount:
        run = RunAccount(RunIdentity(name, start), [Holding(device.id, 1.0)])
        self._ledger.bind(run, run.holdings[0], device)
        self._starts = {device.id: start}
        self._sampler.look_at([device.id])
        return run

    def release(self, run: RunAccount) -> None:
        self._ledger.release(run)
        self._starts = {}

    def job_starts(self) -> Mapping[str, float]:
        return self._starts

    def job_count(self) -> int:
        return len(self._starts)

    def expectations(self, tolerance: float) -> Mapping[str, tuple[float, float]]:
        return self._ledger.expectations(self.inventory.states, tolerance)

    def take_readings(self, readings: Sequence[Reading]) -> None:
        for reading in readings:
            self.readings.setdefault(reading.device_id, []).append(reading)
            # With no origins, every process is the run's. The script stops if one isn't.
            self._ledger.add(reading, {})
            self.on_reading(reading)

    def take_as_expected(self, looks: Mapping[str, float]) -> None:
        for device_id, time in looks.items():
            self._ledger.note_as_expected(device_id, time)

    def forget_device(self, device_id: str) -> None:
        self._ledger.forget_device(device_id)

    def before_poll(self, now: float) -> None:
        pass

    def poll_ended(self) -> None:
        pass

    def round_ended(self) -> None:
        pass

    def before_worker_starts(self) -> None:
        pass
