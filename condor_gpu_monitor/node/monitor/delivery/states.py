"""The routes by which figures reach a job's ad, and whether the startd still reads the monitor's ads."""

from __future__ import annotations

from enum import Enum, auto

from condor_gpu_monitor.common.reasons import Code


class Route(Code):
    """Who writes our figures to a job's `.update.ad`."""

    DIRECT = "direct"  # the monitor appends to the job's file
    COURIER = "courier"
    STARTD = "startd"  # only the startd's own collector updates bring the slot's figures into the file


def choose_route(nested: bool, as_root: bool, courier_allowed: bool) -> Route:
    if nested or not as_root:
        return Route.DIRECT
    return Route.COURIER if courier_allowed else Route.STARTD


class CronState(Enum):
    """The state of the monitor's cron job in the startd."""

    RUNNING = auto()
    SHUTTING_DOWN = auto()  # the ads that it takes now are the last, so they must not expire
    ENDED = auto()  # the startd reads no more ads, and only files reach jobs


class StartdEvent(Enum):
    SHUTDOWN_BEGAN = auto()
    CRON_JOB_ENDED = auto()


def next_cron_state(cron_state: CronState, event: StartdEvent) -> CronState:
    if event is StartdEvent.CRON_JOB_ENDED or cron_state is CronState.ENDED:
        return CronState.ENDED
    return CronState.SHUTTING_DOWN
