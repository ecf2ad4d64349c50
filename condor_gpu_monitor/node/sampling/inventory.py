"""The node's devices and their health, kept from the worker's reports."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import LOST, NO_DRIVER, OK, STARTING, Device, Reading
from condor_gpu_monitor.node.devices import SOURCES
from condor_gpu_monitor.node.devices.ids import resolve
from condor_gpu_monitor.node.fitness import UNRESPONSIVE, UNRESPONSIVE_SECONDS, Unfit
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.sampling.device_state import DeviceState, with_board_figures, with_counter_gains
from condor_gpu_monitor.node.sampling.messages import ABSENT, Fault, Report

# The worker speaks for every board that it has, so only one that no source has stays silent so long.
_SILENT_AFTER = 6.0
_NO_FAULT = OK, ABSENT, STARTING


class Inventory:
    def __init__(self, log: Log, stated: Mapping[str, str], not_before: float) -> None:
        self.states: dict[str, DeviceState] = {}
        self.sources: dict[str, Fault] = {}
        self.properties: dict[str, Mapping[str, str]] = {}
        self.settled = False  # every source and board has answered, or is known to hang
        self.start_seconds = 0.0  # how long that took
        self.not_before = not_before  # spans are cut here, so that a pause stays a gap
        self.version = 0  # changes with the devices, their ids or their health
        self._log, self._made_at = log, clock.now()
        self._stated = stated
        self._resolved: dict[str, Device | None] = {}
        self._general_fault: str | None = None

    def resolve(self, condor_id: str) -> DeviceState | None:
        if condor_id not in self._resolved:
            devices = [state.device for state in self.states.values()]
            self._resolved[condor_id] = resolve(
                condor_id, self.properties.get(condor_id, {}), devices, self._stated
            )
        device = self._resolved[condor_id]
        return self.states[device.id] if device else None

    def board_of(self, state: DeviceState) -> DeviceState:
        return self.states.get(state.device.parent_id or "", state)

    def unfit_of(self, state: DeviceState) -> Unfit | None:
        """Why a device should get no new job: its board's verdict, or else its own as a slice."""
        return self.board_of(state).hardware.unfit or state.hardware.unfit

    def unfit_unnamed(self) -> Unfit | None:
        """The verdict on a GPU that failed before it could give its UUID, if there is one."""
        unnamed = (state for state in self.states.values() if state.device.id == state.board)
        return next(filter(None, (state.hardware.unfit for state in unnamed)), None)

    def why_unresolved(self) -> str:
        """Return the reason code for an id that names no known device."""
        faults = [fault.health for fault in self.sources.values() if fault.health not in _NO_FAULT]
        faults += [state.health for state in self.states.values() if state.device.id == state.board]
        if self._general_fault or faults:
            return self._general_fault or faults[0]
        return "not-measured" if not self.settled else "unknown-device" if self.states else NO_DRIVER

    def learn_properties(self, properties: Mapping[str, Mapping[str, str]]) -> None:
        for condor_id, more in properties.items():
            self.properties[condor_id] = {**self.properties.get(condor_id, {}), **more}
            self._changed()

    def set_board(self, board: str, devices: Sequence[Device]) -> None:
        present = {device.id for device in devices}
        for state in self._of_board(board):
            if state.device.id not in present:
                if state.device.parent_id or state.device.id == board:
                    del self.states[state.device.id]
                    self._log.problems.pop(_label(state), None)
                else:
                    state.board = ""
        for device in devices:
            state = self.states.setdefault(device.id, DeviceState(device, board))
            state.device, state.board = device, board
            state.busy_through = max(state.busy_through, self.not_before)
        self._changed()

    def absorb(self, report: Report) -> list[Reading]:
        """Take in a report. Return its readings, and one for each device that could not be read."""
        self._general_fault = None
        for board, devices in report.boards.items():
            if devices or devices is None:
                self.set_board(board, devices or ())
        readings = self._record(report.readings) + self._record(self._take_faults(report.faults))
        self._take_sources(report.sources)
        now = clock.now()
        for device_id in [reading.device_id for reading in readings] + list(report.as_expected):
            if state := self.states.get(device_id):
                state.answered, state.looked_at = now, True
        if report.thorough or report.waiting:
            for state in self.states.values():
                state.read_thoroughly |= state.board in report.thorough
                state.answered = now if state.board in report.waiting else state.answered
        if report.settled and not self.settled:
            self.settled, self.start_seconds = True, now - self._made_at
        return readings + self._record(self._unread_failures(now)) if report.settled else readings

    def fail_all(self, health: str, error: str) -> list[Reading]:
        self._general_fault = health
        return self._record(self._failures(self.states.values(), Fault(health, error)))

    def _take_faults(self, faults: Mapping[str, Fault]) -> list[Reading]:
        readings = []
        for board, fault in faults.items():
            if not self._of_board(board):
                vendor, number = board.partition(":")[0], board.rpartition(":")[2]
                self.set_board(
                    board, [Device(board, "unknown", vendor, int(number) if number.isdigit() else None)]
                )
            readings += self._failures(self._of_board(board), fault)
        return readings

    def _take_sources(self, sources: Mapping[str, Fault]) -> None:
        for name, fault in sources.items():
            if self.sources.get(name) != fault:
                self.version += 1
            self.sources[name] = fault
            self._log.problem(f"source {name}", None if fault.health == ABSENT else fault.error)
        if sources and len(self.sources) == len(SOURCES):
            self._note_emptiness()

    def _note_emptiness(self) -> None:
        nothing = bool(self.sources) and all(fault.health == ABSENT for fault in self.sources.values())
        causes = "; ".join(fault.error or name for name, fault in self.sources.items())
        self._log.problem("drivers", f"no GPU driver was found: {causes}" if nothing else None)

    def _unread_failures(self, now: float) -> list[Reading]:
        """Return a failed reading for each device that no board answers for any more."""
        broken = next((fault for fault in self.sources.values() if fault.health not in _NO_FAULT), None)
        readings = []
        for state in self.states.values():
            if not state.board:
                readings += self._failures(
                    [state], Fault(LOST, "the GPU is lost: its driver no longer lists it")
                )
            elif now - state.answered > _SILENT_AFTER:
                readings += self._failures([state], broken or Fault(NO_DRIVER, "no driver lists the GPU"))
        return readings

    def _record(self, readings: list[Reading]) -> list[Reading]:
        recorded = []
        boards: dict[str | None, Reading] = {}
        for reading in readings:
            state = self.states.get(reading.device_id)
            if state is None:
                continue
            if state.device.parent_id is None:
                reading = boards[state.device.id] = with_counter_gains(reading, state)
            elif state.device.parent_id in boards:
                reading = with_board_figures(reading, boards[state.device.parent_id])
            reading = self._cut(reading)
            changed = (state.health, state.error) != (reading.health, reading.error)
            if changed or reading.checked_up or reading.xids or reading.health != OK:
                self._follow_hardware(state, reading)
            if changed:
                self.version += 1
                if not state.device.parent_id and not self._general_fault:
                    self._log.problem(_label(state), reading.error)
            if reading.xids or reading.new_ecc_errors:
                self.version += 1
                self._log.note(
                    _label(state),
                    f"Xids {list(reading.xids)}, {reading.new_ecc_errors} uncorrected ECC errors",
                )
            state.add(reading)
            recorded.append(reading)
        return recorded

    def _follow_hardware(self, state: DeviceState, reading: Reading) -> None:
        before = state.hardware.unfit
        if state.device.parent_id:
            self._follow_slice(state, reading)
        else:
            self._follow_board(state, reading)
        if (unfit := state.hardware.unfit) != before:
            self.version += 1
            words = f"unfit for new jobs: {unfit.cause}; {unfit.remedy}" if unfit else "fit for jobs again"
            self._log.note(_label(state), words)

    def _follow_slice(self, state: DeviceState, reading: Reading) -> None:
        board = self.board_of(state).hardware
        if own := tuple(xid for xid in reading.xids if xid not in board.xids):
            state.hardware.add(Reading(reading.device_id, reading.time, xids=own))

    def _follow_board(self, state: DeviceState, reading: Reading) -> None:
        resets = state.hardware.resets
        state.hardware.add(reading)
        for piece in self._of_board(state.board):
            if piece.device.parent_id:
                # With the board's counter, a later monitor can tell whether there has been a reset since.
                piece.hardware.signs = {k: v for k, v in state.hardware.signs.items() if k == "energy"}
                if piece.hardware.xids and state.hardware.resets != resets:
                    piece.hardware.forgive()
                    self.version += 1
        # If every GPU fails, the driver is at fault.
        error = reading.error or ""
        if not (error.startswith(UNRESPONSIVE) and self._another_answers(state, reading.time)):
            state.failing_since = None
        elif state.failing_since is None:
            state.failing_since = reading.time
        elif reading.time - state.failing_since >= UNRESPONSIVE_SECONDS:
            state.hardware.note_unresponsive(error)

    def _another_answers(self, state: DeviceState, now: float) -> bool:
        """Whether another GPU of the same driver is being read without fault."""
        return any(
            other.health == OK and now - other.answered < _SILENT_AFTER
            for other in self.states.values()
            if other.board != state.board and other.device.vendor == state.device.vendor
        )

    def _failures(self, states: Iterable[DeviceState], fault: Fault) -> list[Reading]:
        now = clock.now()
        return [
            Reading(
                s.device.id, now, health=fault.health, error=fault.error, xids=fault.xids.get(s.device.id, ())
            )
            for s in states
        ]

    def _of_board(self, board: str) -> list[DeviceState]:
        return [state for state in self.states.values() if state.board == board]

    def _changed(self) -> None:
        self._resolved.clear()
        self.version += 1

    def _cut(self, reading: Reading) -> Reading:
        edge = self.not_before
        if reading.time > edge + 60:
            return reading
        cut = {
            name: tuple(span._replace(start=max(span.start, edge)) for span in spans if span.end > edge)
            for name, spans in reading.spans.items()
        }
        return reading._replace(spans={name: spans for name, spans in cut.items() if spans})


def _label(state: DeviceState) -> str:
    return f"{state.device.model} ({state.device.id})"
