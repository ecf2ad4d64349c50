"""The monitor's states."""

from __future__ import annotations

from enum import Enum, auto


class Phase(Enum):
    STARTING = auto()  # counters have no earlier readings yet, so slots get no ads
    MEASURING = auto()
    PAUSING = auto()  # a worker may still have the driver open
    PAUSED = auto()
    RESUMING = auto()  # the first round since is not over

    @property
    def is_gap(self) -> bool:
        """Whether this time must stay unmeasured, though a driver may later tell of it."""
        return self in (Phase.PAUSING, Phase.PAUSED, Phase.RESUMING)


class Event(Enum):
    PAUSE_ASKED = auto()
    RESUME_ASKED = auto()
    DRIVER_LET_GO = auto()
    ROUND_MEASURED = auto()


_TRANSITIONS = {
    (Phase.STARTING, Event.ROUND_MEASURED): Phase.MEASURING,
    (Phase.STARTING, Event.PAUSE_ASKED): Phase.PAUSING,
    (Phase.MEASURING, Event.PAUSE_ASKED): Phase.PAUSING,
    (Phase.RESUMING, Event.PAUSE_ASKED): Phase.PAUSING,
    (Phase.PAUSING, Event.DRIVER_LET_GO): Phase.PAUSED,
    (Phase.PAUSING, Event.RESUME_ASKED): Phase.RESUMING,
    (Phase.PAUSED, Event.RESUME_ASKED): Phase.RESUMING,
    (Phase.RESUMING, Event.ROUND_MEASURED): Phase.MEASURING,
}


def next_phase(phase: Phase, event: Event) -> Phase:
    return _TRANSITIONS.get((phase, event), phase)
