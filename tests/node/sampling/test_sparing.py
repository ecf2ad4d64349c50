"""What the worker leaves unread while all is as expected, and that nothing is lost by it."""

import os

import pytest
from pytest import approx

from condor_gpu_monitor.common.host import clock
from tests.node.devices.readings import mean, seconds, spans_of
from tests.support.nvidia import A100, H100, sliced

pytestmark = pytest.mark.node


def test_old_steady_jobs_cost_only_a_look_at_memory_until_it_changes(sampling):
    rig = sampling([A100, sliced(H100, 3)])
    gpus, heard, loaded = rig.gpus, rig.heard, (0, 2)
    for number in loaded:
        gpus.load(number, 0.6, 1000, since=clock.now() - 20)
    heard.starts, heard.expected = dict.fromkeys(range(8), 0), dict.fromkeys(gpus.uuids, (0.6, 50))
    rig.until(
        lambda: len(heard.rounds) >= 2 and rig.sampler.warmed_up and spans_of(heard.readings[gpus.uuids[2]])
    )
    rounds = len(heard.rounds)
    rig.until(lambda: len(heard.rounds) > rounds)
    start, calls, looks = clock.now(), gpus.calls(), len(heard.looks[gpus.uuids[2]])
    rig.until(lambda: len(heard.looks[gpus.uuids[2]]) == looks + 2)
    assert gpus.calls() - calls <= 2 * len(loaded) + 1, "and perhaps the count of the boards"
    for number in loaded:
        gpus.load(number, 0.6, 9000)
    rig.until(lambda: all(heard.readings[gpus.uuids[n]][-1].gauges["memory_used"] >= 9000 for n in loaded), 3)
    for number in loaded:
        spans = spans_of(heard.readings[gpus.uuids[number]])
        assert (seconds(spans, start, start + 3), mean(spans, start)) == approx((3, 0.6), abs=0.01)


def test_memory_that_passes_between_sharers_is_seen_though_the_total_stays(sampling):
    rig = sampling([A100])
    readings, pids = rig.heard.readings[rig.gpus.uuids[0]], (os.getpid(), os.getppid())
    for sizes in (9000, 100), (100, 9000):
        for pid, size in zip(pids, sizes):
            rig.gpus.load(0, 0.3, size, pid)
        wanted = dict(zip(pids, sizes))
        rig.until(lambda w=wanted: readings and {p.pid: p.memory for p in readings[-1].processes} == w, 10)
