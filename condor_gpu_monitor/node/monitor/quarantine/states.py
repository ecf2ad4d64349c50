"""The state machine that takes one GPU into quarantine and out of it. It does no I/O and reads no clock."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from condor_gpu_monitor.common.model import HUNG, LOST

STALE_CONTEXT = "stale-context"
# The seconds for which a cause must last. A stalled driver looks hung, and an ending process looks stale.
_GRACE_SECONDS = {LOST: 5.0, HUNG: 15.0, STALE_CONTEXT: 30.0}
_FIRST_PROBATION, _LONGEST_PROBATION = 20.0, 3600.0
_PROBATION_RESET_AFTER = 3600.0


class Status(Enum):
    IN_SERVICE = auto()
    SUSPECT = auto()  # sick, but not yet for long enough
    OUT = auto()
    ON_PROBATION = auto()  # well again, but not yet for long enough


class Cause(NamedTuple):
    """Why a GPU is sick: a code such as `lost`, and a sentence for people."""

    code: str
    detail: str


class Verdict(Enum):
    """What the readings say of a GPU for which they show no Cause."""

    HEALTHY = auto()
    UNKNOWN = auto()  # as in a pause, or after a fault of ours


class QuarantineState(NamedTuple):
    status: Status = Status.IN_SERVICE
    cause: Cause | None = None
    seconds: float = 0.0  # for which the readings have confirmed this status
    probation: float = 0.0  # seconds; it doubles each time that the GPU goes out, until it is reset

    @property
    def is_out(self) -> bool:
        return self.status in (Status.OUT, Status.ON_PROBATION)


def taken_out(gpu: QuarantineState, cause: Cause) -> QuarantineState:
    return QuarantineState(
        Status.OUT, cause, 0.0, min(max(2 * gpu.probation, _FIRST_PROBATION), _LONGEST_PROBATION)
    )


def next_state(gpu: QuarantineState, verdict: Cause | Verdict, elapsed: float) -> QuarantineState:
    """The next state, `elapsed` seconds after the last verdict. An unknown verdict changes nothing."""
    if isinstance(verdict, Cause):
        return _when_sick(gpu, verdict, elapsed)
    return _when_healthy(gpu, elapsed) if verdict is Verdict.HEALTHY else gpu


def _when_sick(gpu: QuarantineState, cause: Cause, elapsed: float) -> QuarantineState:
    is_same = gpu.cause is not None and gpu.cause.code == cause.code
    if gpu.is_out:
        # Each new wording would cost a reconfig.
        return QuarantineState(Status.OUT, gpu.cause if is_same else cause, 0.0, gpu.probation)
    seconds = gpu.seconds + elapsed if is_same else 0.0
    if seconds >= _GRACE_SECONDS.get(cause.code, 0.0):
        return taken_out(gpu, cause)
    return QuarantineState(Status.SUSPECT, cause, seconds, gpu.probation)


def _when_healthy(gpu: QuarantineState, elapsed: float) -> QuarantineState:
    seconds = gpu.seconds + elapsed
    if gpu.status is Status.OUT:
        return gpu._replace(status=Status.ON_PROBATION)
    if gpu.status is Status.ON_PROBATION and seconds < gpu.probation:
        return gpu._replace(seconds=seconds)
    if gpu.status is Status.IN_SERVICE:
        return (
            gpu._replace(seconds=seconds)
            if gpu.probation and seconds < _PROBATION_RESET_AFTER
            else QuarantineState()
        )
    return QuarantineState(probation=gpu.probation)
