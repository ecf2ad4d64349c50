"""The states of the worker and of each board, and what moves them."""

from __future__ import annotations

from enum import Enum, auto

# A call that takes this long is left to its thread, so that other boards are read meanwhile.
SET_ASIDE_AFTER = 0.3
_HUNG_ALONE = 5.0
# While a large job ends, it can hold the driver's lock for 14 s.
_HUNG_WITH_ALL = 20.0
# Without persistence mode, each GPU takes seconds to start.
_HUNG_AT_START = 60.0


class WorkerState(Enum):
    STOPPED = auto()
    IDLE = auto()
    ASKED = auto()
    BACKING_OFF = auto()


class WorkerEvent(Enum):
    STARTED = auto()
    ASKED = auto()
    ANSWERED = auto()
    FAILED = auto()
    WAITED = auto()
    STOPPED = auto()


_WORKER_MOVES = {
    (WorkerState.STOPPED, WorkerEvent.STARTED): WorkerState.IDLE,
    (WorkerState.IDLE, WorkerEvent.ASKED): WorkerState.ASKED,
    (WorkerState.ASKED, WorkerEvent.ANSWERED): WorkerState.IDLE,
    (WorkerState.IDLE, WorkerEvent.STOPPED): WorkerState.STOPPED,
    (WorkerState.ASKED, WorkerEvent.STOPPED): WorkerState.STOPPED,
    (WorkerState.BACKING_OFF, WorkerEvent.WAITED): WorkerState.STOPPED,
}


def worker_after(state: WorkerState, event: WorkerEvent) -> WorkerState:
    """Return the worker's state after an event. One that doesn't apply leaves the state as it is."""
    if event is WorkerEvent.FAILED:
        return WorkerState.BACKING_OFF
    return _WORKER_MOVES.get((state, event), state)


class BoardState(Enum):
    """How promptly a board answers. A source's listing of its boards has these states too."""

    STARTING = auto()  # it has not yet answered
    PROMPT = auto()
    SLOW = auto()  # its present or its last reading was set aside
    HUNG = auto()


class BoardEvent(Enum):
    ANSWERED = auto()
    SET_ASIDE = auto()
    ANSWERED_LATE = auto()
    OVERDUE = auto()


def board_after(state: BoardState, event: BoardEvent) -> BoardState:
    if event is BoardEvent.SET_ASIDE:
        return BoardState.SLOW if state is BoardState.PROMPT else state
    if event is BoardEvent.OVERDUE:
        return BoardState.HUNG
    return BoardState.PROMPT if event is BoardEvent.ANSWERED else BoardState.SLOW


def call_timeout(state: BoardState, overtaken: bool) -> float:
    """Return the seconds that one call may take. It is `overtaken` if other boards answer meanwhile."""
    if overtaken:
        return _HUNG_ALONE
    return _HUNG_AT_START if state is BoardState.STARTING else _HUNG_WITH_ALL
