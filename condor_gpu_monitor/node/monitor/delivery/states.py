"""The ways to a job's ad, and whether the startd still takes ours."""

from __future__ import annotations

from enum import Enum, auto

from condor_gpu_monitor.common.reasons import Code


class Route(Code):
    DIRECT = "direct"  # the monitor appends to the job's file
    COURIER = "courier"
    STARTD = "startd"  # only the startd's own collector updates bring the slot's figures into the file


def choose_route(nested: bool, as_root: bool, courier_allowed: bool) -> Route:
    if nested or not as_root:
        return Route.DIRECT
    return Route.COURIER if courier_allowed else Route.STARTD


class Audience(Enum):
    LISTENING = auto()
    SHUTTING_DOWN = auto()  # the ads that it takes now are the last, so they must not expire
    DEAF = auto()  # we are the successor, and only files reach jobs


class StartdEvent(Enum):
    SHUTDOWN_BEGAN = auto()
    CRON_JOB_ENDED = auto()


def next_audience(audience: Audience, event: StartdEvent) -> Audience:
    if event is StartdEvent.CRON_JOB_ENDED or audience is Audience.DEAF:
        return Audience.DEAF
    return Audience.SHUTTING_DOWN
