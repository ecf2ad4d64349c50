"""The states of a starter and its run."""

from __future__ import annotations

from enum import Enum, auto


class RunState(Enum):
    FOUND = auto()  # its slot is not known yet
    NO_GPU = auto()
    AWAITING_JOB = auto()
    RUNNING = auto()
    SUSPENDED = auto()
    BETWEEN_CHECKPOINTS = auto()  # its process has ended, and the starter may start another
    EXITED = auto()
    RECORDED = auto()

    @property
    def expects_job(self) -> bool:
        return self in (RunState.FOUND, RunState.AWAITING_JOB, RunState.BETWEEN_CHECKPOINTS)


class RunEvent(Enum):
    HAS_GPU = auto()
    HAS_NO_GPU = auto()
    PROCESS_STARTED = auto()
    SUSPENDED = auto()
    CONTINUED = auto()
    PROCESS_ENDED = auto()  # and another may follow
    JOB_ENDED = auto()
    RECORDED = auto()


_State, _Event = RunState, RunEvent
_TRANSITIONS = {
    (_State.FOUND, _Event.HAS_GPU): _State.AWAITING_JOB,
    (_State.FOUND, _Event.HAS_NO_GPU): _State.NO_GPU,
    # The startd's own word corrects its log's.
    (_State.NO_GPU, _Event.HAS_GPU): _State.AWAITING_JOB,
    (_State.AWAITING_JOB, _Event.PROCESS_STARTED): _State.RUNNING,
    (_State.BETWEEN_CHECKPOINTS, _Event.PROCESS_STARTED): _State.RUNNING,
    (_State.RUNNING, _Event.SUSPENDED): _State.SUSPENDED,
    (_State.SUSPENDED, _Event.CONTINUED): _State.RUNNING,
    (_State.RUNNING, _Event.PROCESS_ENDED): _State.BETWEEN_CHECKPOINTS,
    (_State.SUSPENDED, _Event.PROCESS_ENDED): _State.BETWEEN_CHECKPOINTS,
    (_State.RUNNING, _Event.JOB_ENDED): _State.EXITED,
    (_State.SUSPENDED, _Event.JOB_ENDED): _State.EXITED,
    (_State.BETWEEN_CHECKPOINTS, _Event.JOB_ENDED): _State.EXITED,
    (_State.EXITED, _Event.RECORDED): _State.RECORDED,
}


def next_run_state(state: RunState, event: RunEvent) -> RunState:
    return _TRANSITIONS.get((state, event), state)
