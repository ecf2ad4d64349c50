"""Each transition function, by the paths that matter."""

from functools import reduce

import pytest

from condor_gpu_monitor.node.monitor.delivery.states import (
    CronState,
    StartdEvent,
    choose_route,
    next_cron_state,
)
from condor_gpu_monitor.node.monitor.phase import Event, Phase, next_phase
from condor_gpu_monitor.node.monitor.tracking.run_state import RunEvent, RunState, next_run_state


@pytest.mark.parametrize(
    ("events", "phase"),
    [
        ("ROUND_MEASURED", "MEASURING"),
        ("PAUSE_ASKED ROUND_MEASURED", "PAUSING"),
        ("ROUND_MEASURED DRIVER_LET_GO", "MEASURING"),
        ("ROUND_MEASURED PAUSE_ASKED DRIVER_LET_GO", "PAUSED"),
        ("PAUSE_ASKED RESUME_ASKED DRIVER_LET_GO", "RESUMING"),
        ("PAUSE_ASKED DRIVER_LET_GO RESUME_ASKED PAUSE_ASKED", "PAUSING"),
        ("PAUSE_ASKED DRIVER_LET_GO RESUME_ASKED ROUND_MEASURED", "MEASURING"),
    ],
)
def test_monitor(events, phase):
    assert reduce(next_phase, [Event[name] for name in events.split()], Phase.STARTING) is Phase[phase]


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ("HAS_NO_GPU PROCESS_STARTED", "NO_GPU"),
        ("HAS_NO_GPU HAS_GPU", "AWAITING_JOB"),
        ("HAS_GPU JOB_ENDED RECORDED", "AWAITING_JOB"),
        ("HAS_GPU PROCESS_STARTED HAS_NO_GPU", "RUNNING"),
        ("HAS_GPU PROCESS_STARTED SUSPENDED CONTINUED", "RUNNING"),
        ("HAS_GPU PROCESS_STARTED SUSPENDED PROCESS_ENDED CONTINUED", "BETWEEN_CHECKPOINTS"),
        ("HAS_GPU PROCESS_STARTED PROCESS_ENDED PROCESS_STARTED", "RUNNING"),
        ("HAS_GPU PROCESS_STARTED SUSPENDED JOB_ENDED PROCESS_STARTED", "EXITED"),
        ("HAS_GPU PROCESS_STARTED PROCESS_ENDED JOB_ENDED RECORDED", "RECORDED"),
    ],
)
def test_run(events, state):
    assert (
        reduce(next_run_state, [RunEvent[name] for name in events.split()], RunState.FOUND) is RunState[state]
    )


def test_a_startd_that_has_stopped_listening_never_listens_again():
    assert next_cron_state(CronState.RUNNING, StartdEvent.SHUTDOWN_BEGAN) is CronState.SHUTTING_DOWN
    assert next_cron_state(CronState.RUNNING, StartdEvent.CRON_JOB_ENDED) is CronState.ENDED
    assert {next_cron_state(CronState.ENDED, event) for event in StartdEvent} == {CronState.ENDED}


@pytest.mark.parametrize(
    ("nested", "as_root", "allowed", "route"),
    [
        (1, 1, 1, "direct"),
        (1, 1, 0, "direct"),
        (0, 0, 0, "direct"),
        (0, 1, 1, "courier"),
        (0, 1, 0, "startd"),
    ],
)
def test_route(nested, as_root, allowed, route):
    assert choose_route(nested, as_root, allowed) == route
