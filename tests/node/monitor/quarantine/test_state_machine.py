"""The quarantine's transitions, and the text in which the startd keeps its causes."""

import pytest

from condor_gpu_monitor.node.monitor.quarantine.states import (
    Cause,
    QuarantineState,
    Status,
    Verdict,
    next_state,
)
from condor_gpu_monitor.node.monitor.quarantine.verdicts import STALE_KNOB, stale_limit

LOST, HUNG, XID = Cause("lost", "gone"), Cause("hung", "stuck"), Cause("xid", "Xid 119")
WELL, UNKNOWN = Verdict.HEALTHY, Verdict.UNKNOWN


def after(*periods, gpu=None):
    """Each period is a sign and its seconds, with a look every second."""
    gpu = gpu or QuarantineState()
    for sign, seconds in periods:
        for _ in range(seconds):
            gpu = next_state(gpu, sign, 1.0)
    return gpu


@pytest.mark.parametrize(
    ("periods", "status"),
    [
        ([(XID, 1)], Status.OUT),
        ([(LOST, 7)], Status.OUT),
        ([(HUNG, 14)], Status.SUSPECT),
        ([(HUNG, 14), (WELL, 1)] * 5, Status.IN_SERVICE),
        ([(HUNG, 5), (UNKNOWN, 100)], Status.SUSPECT),
        ([(Cause("stale-context", ""), 25), (HUNG, 2)], Status.SUSPECT),
        ([(UNKNOWN, 100)], Status.IN_SERVICE),
        ([(XID, 1), (UNKNOWN, 100)], Status.OUT),
        ([(XID, 1), (WELL, 15), (UNKNOWN, 100)], Status.ON_PROBATION),
        ([(XID, 1), (WELL, 15), (HUNG, 1), (WELL, 15)], Status.ON_PROBATION),
        ([(XID, 1), (WELL, 25)], Status.IN_SERVICE),
    ],
)
def test_status(periods, status):
    assert after(*periods).status is status


def test_a_flapping_gpu_stays_out_longer_each_time_until_it_has_served_an_hour():
    gpu, waits = QuarantineState(), []
    for served in [1] * 9 + [3700, 0]:
        gpu, looks = next_state(gpu, XID, 1.0), 0
        while gpu.is_out:
            gpu, looks = next_state(gpu, WELL, 20.0), looks + 1
        waits.append(20 * (looks - 1))
        gpu = next_state(gpu, WELL, served)
    assert waits == [20, 40, 80, 160, 320, 640, 1280, 2560, 3600, 3600, 20]


@pytest.mark.parametrize(
    ("text", "limit"), [("", None), ("25", 0.25), ('"50%"', 0.5), ("0", None), ("nan", None), ("half", None)]
)
def test_the_stale_limit(text, limit):
    found, complaint = stale_limit({STALE_KNOB: text})
    assert found == limit and bool(complaint) == bool(text and not limit)
