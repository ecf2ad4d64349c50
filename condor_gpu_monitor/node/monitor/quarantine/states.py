"""Where a GPU stands with the quarantine, and what moves it. It does no I/O and reads no clock."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from condor_gpu_monitor.common.model import HUNG, LOST

STALE_CONTEXT = "stale-context"
# The seconds for which a cause must last. A stalled driver looks hung, and an ending process looks stale.
_PATIENCE = {LOST: 5.0, HUNG: 15.0, STALE_CONTEXT: 30.0}
_FIRST_PROBATION, _LONGEST_PROBATION = 20.0, 3600.0
_FORGIVEN_AFTER = 3600.0


class Standing(Enum):
    IN_SERVICE = auto()
    SUSPECT = auto()  # sick, but not yet for long enough
    OUT = auto()
    ON_PROBATION = auto()  # well again, but not yet for long enough


class Cause(NamedTuple):
    code: str
    detail: str


class Sign(Enum):
    HEALTHY = auto()
    UNKNOWN = auto()  # as in a pause, or after a fault of ours


class Case(NamedTuple):
    standing: Standing = Standing.IN_SERVICE
    cause: Cause | None = None
    seconds: float = 0.0  # for which the signs have borne out this standing
    probation: float = 0.0  # it doubles each time that the GPU goes out, until it is forgiven

    @property
    def is_out(self) -> bool:
        return self.standing in (Standing.OUT, Standing.ON_PROBATION)


def taken_out(case: Case, cause: Cause) -> Case:
    return Case(Standing.OUT, cause, 0.0, min(max(2 * case.probation, _FIRST_PROBATION), _LONGEST_PROBATION))


def case_after(case: Case, sign: Cause | Sign, elapsed: float) -> Case:
    """`elapsed` is the time since the last sign. What isn't known neither takes a GPU out nor returns it."""
    if isinstance(sign, Cause):
        return _when_sick(case, sign, elapsed)
    return _when_healthy(case, elapsed) if sign is Sign.HEALTHY else case


def _when_sick(case: Case, cause: Cause, elapsed: float) -> Case:
    is_same = case.cause is not None and case.cause.code == cause.code
    if case.is_out:
        # Each new wording would cost a reconfig.
        return Case(Standing.OUT, case.cause if is_same else cause, 0.0, case.probation)
    seconds = case.seconds + elapsed if is_same else 0.0
    if seconds >= _PATIENCE.get(cause.code, 0.0):
        return taken_out(case, cause)
    return Case(Standing.SUSPECT, cause, seconds, case.probation)


def _when_healthy(case: Case, elapsed: float) -> Case:
    seconds = case.seconds + elapsed
    if case.standing is Standing.OUT:
        return case._replace(standing=Standing.ON_PROBATION)
    if case.standing is Standing.ON_PROBATION and seconds < case.probation:
        return case._replace(seconds=seconds)
    if case.standing is Standing.IN_SERVICE:
        return case._replace(seconds=seconds) if case.probation and seconds < _FORGIVEN_AFTER else Case()
    return Case(probation=case.probation)
