"""Charges each reading to the runs that hold its device.

For each run, `ownership_of` finds whose use it is, `charge_of` computes the amounts, and `Holding.add` adds
them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping

from condor_gpu_monitor.common.model import OK, Device, GpuProcess, Origin, Reading
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.charge import charge_of
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.limits import STALL_SECONDS
from condor_gpu_monitor.node.accounting.ownership import Observation, ownership_of
from condor_gpu_monitor.node.accounting.timeline import clip
from condor_gpu_monitor.node.accounting.totals import integral

# Readings are kept this long, for a start or an end of a suspension that is found late.
_HISTORY_SECONDS = 12.0
# Errors are read at a run's start and end, so one that is read this soon after the end is the run's.
_ERROR_DELAY = 0.5
_LEAST_SLACK = 0.05


class Ledger:
    """The runs on each device, and its recent readings. Times are seconds on the monitor's clock."""

    def __init__(self) -> None:
        self._history: dict[str, deque[Observation]] = {}
        self._holders: dict[str, list[tuple[RunAccount, Holding]]] = {}
        self._runs: dict[str, RunAccount] = {}
        self._last_look: float | None = None  # at any device
        self._last_silence = 0.0, 0.0

    def bind(self, run: RunAccount, holding: Holding, device: Device) -> None:
        """Start charging `holding` from `device`, and catch up with the readings that it missed."""
        holding.bind(device)
        self._runs[run.identity.run] = run
        self._holders.setdefault(device.id, []).append((run, holding))
        run.note_silence(*self._last_silence)
        self._catch_up(run, holding, 0.0)

    def resume(self, run: RunAccount, time: float) -> None:
        """Record that the run's process started again at `time`, which may be a few readings ago."""
        worked_until = max((end for _, end in run.timeline.working()), default=time)
        time = run.timeline.resume(time)
        run.is_checkpointing = False
        run.skip_idle_time(max(0.0, time - worked_until))
        self._charge_afresh(run, time, with_power=True)

    def suspend(self, run: RunAccount, time: float) -> None:
        """Record that the run was suspended at `time`, which may be a few polls ago. A repeat is ignored."""
        if run.timeline.end is None and not run.timeline.suspended:
            self._charge_afresh(run, run.timeline.suspend(time), with_power=False)

    def unsuspend(self, run: RunAccount, time: float) -> None:
        """Record that the run's suspension, if any, ended at `time`, which may be a few polls ago."""
        if run.timeline.suspended:
            time = run.timeline.unsuspend(time)
            run.skip_idle_time(time - run.timeline.suspensions[-1][0])
            self._charge_afresh(run, time, with_power=False)

    def release(self, run: RunAccount) -> None:
        if self._runs.get(run.identity.run) is run:
            del self._runs[run.identity.run]
        for device_id in [holding.device.id for holding in run.holdings if holding.device]:
            others = [pair for pair in self._holders.pop(device_id, ()) if pair[0] is not run]
            if others:
                self._holders[device_id] = others

    def holders(self, device_id: str) -> list[RunAccount]:
        return [run for run, _ in self._holders.get(device_id, ())]

    def wrong_gpu_pids(self, device_id: str) -> set[int]:
        """The processes in the device's last reading whose runs were given other GPUs."""
        history = self._history.get(device_id)
        return {process.pid for _, process in self._on_wrong_gpu(history[-1])} if history else set()

    def expectations(self, device_ids: Iterable[str], tolerance: float) -> dict[str, tuple[float, float]]:
        """By device, its utilization so far and the busy seconds that would move that by `tolerance`."""
        found = {}
        for device_id in device_ids:
            holders = self._holders.get(device_id)
            if self.wrong_gpu_pids(device_id):
                continue
            if not holders:
                found[device_id] = 0.0, float("inf")
                continue
            run, holding = holders[0]
            busy = holding.total("utilization")
            if len(holders) == 1 and busy.seconds and run.timeline.end is None and holding.health == OK:
                average = 0.0 if run.timeline.suspended else busy.amount / busy.seconds
                found[device_id] = average, _LEAST_SLACK + tolerance * busy.seconds
        return found

    def note_as_expected(self, device_id: str, time: float) -> None:
        """Record that a poll found the device as `expectations` predicted."""
        self._note_look(time)
        for run, holding in self._holders.get(device_id, ()):
            holding.note_as_expected(time, run.timeline)

    def forget_device(self, device_id: str) -> None:
        self._history.pop(device_id, None)

    def add(self, reading: Reading, origins: Mapping[int, Origin]) -> None:
        """Charge a reading to its device's runs. `origins` has what is known of its processes, by pid."""
        self._note_look(reading.time)
        history = self._history.setdefault(reading.device_id, deque())
        previous, seen = history[-1] if history else None, Observation(reading, origins)
        history.append(seen)
        while history[0].reading.time < reading.time - _HISTORY_SECONDS:
            history.popleft()
        for run, holding in self._holders.get(reading.device_id, ()):
            self._charge(run, holding, seen, previous)
        for run, process in self._on_wrong_gpu(seen):
            self._charge_wrong_gpu(run, process, reading)

    def _note_look(self, time: float) -> None:
        last, self._last_look = self._last_look, max(time, self._last_look or time)
        if last is not None and time - last > STALL_SECONDS:
            self._last_silence = last, time
            for run in self._runs.values():
                run.note_silence(last, time)

    def _charge_afresh(self, run: RunAccount, time: float, with_power: bool) -> None:
        for holding in run.holdings:
            holding.rewind(time, with_power)
            self._catch_up(run, holding, time)

    def _catch_up(self, run: RunAccount, holding: Holding, since: float) -> None:
        previous = None
        for seen in self._history.get(holding.device.id, ()) if holding.device else ():
            if seen.reading.time >= since:
                self._charge(run, holding, seen, previous)
            previous = seen

    def _charge(
        self, run: RunAccount, holding: Holding, seen: Observation, previous: Observation | None
    ) -> None:
        reading, timeline, start = seen.reading, run.timeline, run.identity.start
        now = reading.time
        if now < start:
            holding.note_before_start(reading)
            return
        has_errors = (reading.xids or reading.new_ecc_errors) and now > holding.last_reading
        if has_errors and timeline.lives_between(now - _ERROR_DELAY, now):
            # Of a gap in which the run began, the errors may be the last run's.
            undated = reading.ecc_gap_start is not None and reading.ecc_gap_start < start
            holding.note_errors(reading.xids, 0 if undated else reading.new_ecc_errors)
        if reading.health != OK:
            holding.note_fault(reading, timeline)
            return
        before = previous.reading if previous else None
        since = max((before or reading).time, start)
        other_runs = [
            other.identity
            for other, _ in self._holders[reading.device_id]
            if other is not run and other.timeline.lives_between(since, now)
        ]
        ownership = ownership_of(seen, previous, run.identity, other_runs, holding.had_foreign_processes)
        holding.add(reading, charge_of(reading, before, ownership, timeline, holding), timeline)

    def _on_wrong_gpu(self, seen: Observation) -> list[tuple[RunAccount, GpuProcess]]:
        """The processes of living runs that don't hold this device."""
        found = []
        for process in seen.reading.processes or ():
            origin = seen.origins.get(process.pid)
            run = self._runs.get(origin.run or "") if origin else None
            if run and not _may_hold(run, seen.reading.device_id):
                found.append((run, process))
        return found

    def _charge_wrong_gpu(self, run: RunAccount, process: GpuProcess, reading: Reading) -> None:
        busy, _ = integral(clip(reading.spans.get("utilization", ()), run.timeline.working(), 0.0))
        weights = sum(other.busy or 0.0 for other in reading.processes or ())
        # Where the driver can't tell, a context on a GPU that others use too proves nothing.
        alone = all(other.pid == process.pid or other.memory == 0 for other in reading.processes or ())
        fraction = (process.busy or 0.0) / weights if weights else float(alone)
        if busy * fraction:
            run.note_wrong_gpu(busy * fraction, reading.time)


def _may_hold(run: RunAccount, device_id: str) -> bool:
    """Whether the run holds the device or its slice, or has an unresolved id, which may name any device."""
    return any(h.device is None or device_id in (h.device.id, h.device.parent_id) for h in run.holdings)
