"""One source inside the worker: it does its scheduler's tasks, and writes the results into reports."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, HUNG, OK, STARTING, Device, Expectation, Reading
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node import devices
from condor_gpu_monitor.node.devices.protocol import Board, DeviceError, Source, SourceAbsent
from condor_gpu_monitor.node.sampling.messages import ABSENT, EVERY_DEVICE, Fault, PollRequest, Report
from condor_gpu_monitor.node.sampling.poll_scheduler import BoardSchedule, PollScheduler, PollTask
from condor_gpu_monitor.node.sampling.states import BoardState

_GPU_HUNG = Fault(HUNG, "the GPU is hung: a driver call has not returned")
_DRIVER_HUNG = Fault(HUNG, "the driver is hung: a call to it has not returned")
_DRIVER_STARTING = Fault(STARTING, "the driver is starting")
_SAY_STARTING_AFTER = 3.0

Result = Callable[[Report], None]


class Driver:
    """Runs one source's tasks. `do` may block, and runs without the worker's lock; all else needs it."""

    def __init__(self, name: str, settings: Settings, others_have_boards: Callable[[], bool]) -> None:
        self.scheduler = PollScheduler(name)
        self._name, self._settings, self._others_have_boards = name, settings, others_have_boards
        self._began = clock.now()
        self._source: Source | None = None
        self._boards: dict[str, Board] = {}
        self._expected: dict[str, tuple[float, float]] = {}
        self._fault: Fault | None = None  # of the last listing
        self._told_fault: Fault | None = None
        self._told: dict[str, tuple[Device, ...]] = {}

    def take_request(self, request: PollRequest) -> None:
        if request.quick:
            self._expected = dict(request.expected)
        for name, schedule in self.scheduler.schedules.items():
            board = self._boards[name]
            schedule.wants_look |= _names(request.quick, board)
            schedule.wants_thorough |= _names(request.thorough, board)
            schedule.urgent |= _names(request.urgent, board)

    def do(self, schedule: BoardSchedule, task: PollTask) -> Result:
        """Do one task, and return a function that puts its result into a report."""
        if task is PollTask.LIST:
            return self._list_boards()
        board, began = self._boards[schedule.name], clock.now()
        try:
            if task is PollTask.LOOK and not self._has_news(board):
                return partial(self._note_as_expected, schedule, board, began)
            if task is PollTask.MEMORY and hasattr(board, "read_memory"):
                return partial(self._note_readings, schedule, task, board, board.read_memory())
            if schedule.is_awaited and hasattr(board, "note_edge"):
                board.note_edge()
            task = task if task is PollTask.THOROUGH else PollTask.READ
            return partial(
                self._note_readings, schedule, task, board, list(board.read(task is PollTask.THOROUGH))
            )
        except Exception as error:
            return partial(self._note_failure, schedule, task, board, error)

    def add_status(self, report: Report, now: float) -> None:
        """Add the source's health to the report, and which of its boards have yet to answer."""
        scheduler, fault = self.scheduler, self._fault
        if fault and fault.health == OK:
            fault = Fault(OK, getattr(self._source, "warning", None))
        all_hung = bool(scheduler.aside) and scheduler.mark_hung(now)
        for name, schedule in scheduler.schedules.items():
            if all_hung or schedule.state is BoardState.HUNG:
                report.faults[name] = _DRIVER_HUNG if all_hung else _GPU_HUNG
                self._tell(self._boards[name], report)
            elif schedule.began is not None or schedule.wants_look:
                report.waiting.append(name)
        settled = all_hung or scheduler.settled
        if all_hung or scheduler.listing.state is BoardState.HUNG:
            fault = _DRIVER_HUNG
        elif not settled and not self._told and now - self._began > _SAY_STARTING_AFTER:
            fault = _DRIVER_STARTING
        if fault and fault != self._told_fault:
            report.sources[self._name] = self._told_fault = fault
        report.settled &= settled

    def _has_news(self, board: Board) -> bool:
        expected = [self._expected.get(device.id) for device in board.devices]
        if not expected or None in expected or not hasattr(board, "has_news"):
            return True
        # A board in slices is held to the one with the least slack.
        return bool(board.has_news(Expectation(*min(filter(None, expected), key=lambda pair: pair[1]))))

    def _list_boards(self) -> Result:
        try:
            if self._source is None:
                self._source = import_module(devices.SOURCES[self._name]).open_source(self._settings)
            return partial(self._note_boards, {board.name: board for board in self._source.boards()})
        except Exception as error:
            return partial(self._note_unlisted, error)

    def _note_boards(self, boards: dict[str, Board], report: Report) -> None:
        for gone in self._boards.keys() - boards.keys():
            report.boards[gone] = None
            self._told.pop(gone, None)
        self._boards, self._fault = boards, Fault(OK)
        self.scheduler.note_listed(boards, clock.now())
        self.scheduler.finish(self.scheduler.listing, PollTask.LIST, clock.now())

    def _note_unlisted(self, error: Exception, report: Report) -> None:
        if getattr(error, "no_hardware", False) and self._others_have_boards():
            self._fault = Fault(ABSENT, str(error))
        else:
            self._fault = _fault_of(error, report)
        self.scheduler.note_listed(None, clock.now())
        self.scheduler.finish(self.scheduler.listing, PollTask.LIST, clock.now())

    def _note_as_expected(self, schedule: BoardSchedule, board: Board, time: float, report: Report) -> None:
        for device in board.devices:
            report.as_expected[device.id] = time
        self.scheduler.finish(schedule, PollTask.LOOK, clock.now())

    def _note_readings(
        self, schedule: BoardSchedule, task: PollTask, board: Board, readings: list[Reading], report: Report
    ) -> None:
        self.scheduler.finish(schedule, task, clock.now())
        if schedule.name in self._boards:
            report.readings += readings
            if task is PollTask.THOROUGH:
                report.thorough.append(schedule.name)
            self._tell(board, report)

    def _note_failure(
        self, schedule: BoardSchedule, task: PollTask, board: Board, error: Exception, report: Report
    ) -> None:
        self.scheduler.finish(schedule, task, clock.now())
        if schedule.name in self._boards:
            report.faults[schedule.name] = _fault_of(error, report)
            self._tell(board, report)

    def _tell(self, board: Board, report: Report) -> None:
        present = tuple(board.devices)
        if self._told.get(board.name) != present:
            report.boards[board.name] = self._told[board.name] = present


def _names(ids: frozenset[str], board: Board) -> bool:
    return bool(ids) and (EVERY_DEVICE in ids or any(device.id in ids for device in board.devices))


def _fault_of(error: Exception, report: Report) -> Fault:
    if not isinstance(error, DeviceError):
        # Only now, since the log's own imports would stay in the worker's memory.
        from condor_gpu_monitor.node.runtime.log import traceback_text

        report.internal_errors.append(traceback_text(error))
        return Fault(FAILING, f"reading it failed: {error!r}")
    report.needs_new_process |= error.needs_new_process
    return Fault(ABSENT if isinstance(error, SourceAbsent) else error.health, str(error), error.xids)
