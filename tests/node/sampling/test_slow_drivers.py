"""Slow is not hung, and late is not wrong: the real worker, on a driver that takes its time."""

import pytest
from pytest import approx

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import HUNG, LOST, OK, PAUSED, STARTING
from tests.node.devices.readings import mean, seconds, spans_of
from tests.support.nvidia import A100, BUSY_WATTS, GPU_IS_LOST, H100, IDLE_WATTS, SM_PER_BUSY, T4

pytestmark = pytest.mark.node


@pytest.mark.parametrize(("latency", "most_of_lock"), [(0.003, 0.45), (0.05, 0.95)])
def test_eight_jobs_behind_one_slow_lock(sampling, latency, most_of_lock):
    rig = sampling([A100, H100] * 4)
    gpus, heard, length = rig.gpus, rig.heard, 20
    rig.until(lambda: rig.sampler.warmed_up and all("power" in m for m in heard.rounds[-1][1].values()))
    gpus.set_driver(latency=latency)
    rig.run(4)

    start = clock.now()
    for number, uuid in enumerate(gpus.uuids):
        gpus.load(number, 0.8, 1000, since=start)
        heard.starts[uuid], heard.expected[uuid] = start, (0.8, 0.3)
    rig.sampler.look_at(gpus.uuids)
    # Eight runs that start together may take all of a slow driver for a while.
    rig.run(length / 2)
    settled, held = clock.now(), gpus.meter().lock_seconds
    rig.run(length / 2)
    end, held = clock.now(), gpus.meter().lock_seconds - held
    for number in range(8):
        gpus.load(number, 0, 0, kind=-1, since=end)
    rig.sampler.look_at(gpus.uuids)
    rig.until(lambda: all(seconds(spans_of(heard.readings[uuid], "power"), end) for uuid in gpus.uuids))

    for number, uuid in enumerate(gpus.uuids):
        readings = heard.readings[uuid]
        assert heard.healths(uuid) == {OK}
        truths = {"utilization": 0.8, "power": IDLE_WATTS + 0.8 * BUSY_WATTS}
        for metric, truth in {**truths, **({"sm_activity": 0.8 * SM_PER_BUSY} if number % 2 else {})}.items():
            spans = spans_of(readings, metric)
            assert seconds(spans, start, end) == approx(end - start, abs=0.3), metric
            assert mean(spans, start, end) == approx(truth, rel=0.02), metric
        looks = sorted(time for time in heard.looks[uuid] if start + 4 < time < end)
        assert max(later - earlier for earlier, later in zip(looks, looks[1:])) < 2.3
        for time, metrics in heard.rounds:
            assert time < start or {"utilization", "power", "temperature"} <= metrics[uuid].keys()
    assert held < most_of_lock * (end - settled)


def test_a_board_that_is_slow_from_the_start_holds_back_no_ads(sampling):
    rig = sampling([{**T4, "delay": 0.04}, A100])
    rig.until(lambda: rig.inventory.settled and rig.sampler.warmed_up, 15)
    assert [rig.heard.healths(uuid) for uuid in rig.gpus.uuids] == [{OK}, {OK}]


def test_a_stall_of_the_whole_driver_hangs_no_gpu_and_loses_no_energy(sampling):
    rig = sampling([A100, H100] * 2)
    rig.gpus.load(0, 1.0, 1000)
    rig.until(lambda: rig.sampler.warmed_up)
    start = clock.now()
    rig.gpus.stall(16)
    rig.run(19)
    assert [rig.heard.healths(uuid) for uuid in rig.gpus.uuids] == [{OK}] * 4
    power = spans_of(rig.heard.readings[rig.gpus.uuids[0]], "power")
    assert seconds(power, start, start + 16) == approx(16)
    assert [span.value for span in power if span.end > start] == approx(
        [IDLE_WATTS + BUSY_WATTS] * sum(span.end > start for span in power), rel=0.1
    )


def test_a_slow_start_after_a_long_pause_still_reads_paused(sampling):
    rig = sampling([T4])
    [uuid] = rig.gpus.uuids
    rig.until(lambda: rig.sampler.warmed_up)
    rig.sampler.set_paused(True)
    rig.run(6.5)
    rig.gpus.set_driver(start_seconds=7)
    rig.sampler.set_paused(False)
    rig.until(lambda: rig.inventory.states[uuid].health != PAUSED)
    assert rig.heard.healths(uuid) == {OK, PAUSED}
    assert STARTING in rig.heard.source_healths and HUNG not in rig.heard.source_healths


def test_the_ring_of_a_gpu_that_was_lost_from_the_start_is_not_trusted(sampling):
    rig = sampling([{**T4, "error": GPU_IS_LOST}])
    rig.until(lambda: rig.heard.healths("nvidia:0") == {LOST})
    lost_at = rig.heard.readings["nvidia:0"][0].time
    rig.gpus.set(0, error=0)
    readings = rig.heard.readings[rig.gpus.uuids[0]]
    rig.until(lambda: spans_of(readings))
    assert spans_of(readings)[0].start > lost_at - 0.5


def test_two_gpus_never_sample_their_counters_at_once(sampling):
    rig = sampling([{**H100, "gpm_delay": 0.8}, H100])
    rig.until(lambda: all(spans_of(rig.heard.readings[uuid], "sm_activity") for uuid in rig.gpus.uuids), 20)
    assert [rig.heard.healths(uuid) for uuid in rig.gpus.uuids] == [{OK}, {OK}]
    assert "died" not in (rig.log_file.read_text() if rig.log_file.exists() else "")
