"""The sample ring, against a made-up driver whose clock and load are known."""

import random
import struct
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_gpu_monitor.common.model import Expectation
from condor_gpu_monitor.node.devices.nvidia import utilization
from condor_gpu_monitor.node.devices.nvidia.sample_ring import SampleRing

START, EPOCH = 5000.0, 1.7e9


def follow(
    percent_at, seconds, base=EPOCH, period=1 / 6, step_at=None, step=0.0, poll_every=1.0, omits_idle=False
):
    """The spans that polls yield. The ring comes shuffled; a step moves its clock and the wall's alike."""
    ring, spans, shuffler = SampleRing(), [], random.Random(1)

    def stepped(time):
        return time + (step if step_at and time >= START + step_at else 0)

    for poll in range(int(seconds / poll_every) + 1):
        now = START + poll * poll_every + 0.01
        times = [k * period for k in range(int(now / period) - 71, int(now / period) + 1)]
        held = [(int((base + stepped(time)) * 1e6), percent_at(time - START)) for time in times]
        rate = held[-1][1] / 100
        held = [sample for sample in held if sample[1] or not omits_idle]
        samples = [sample for sample in held if sample[0] > ring.since]
        shuffler.shuffle(samples)
        spans += ring.take(samples, now, (EPOCH + stepped(now), now))
        if ring.silent:
            spans += ring.fill(rate, now)
    return [span for span in spans if span.end > START]


def totals(spans):
    lengths = [span.end - max(span.start, START) for span in spans]
    return sum(length * span.value for length, span in zip(lengths, spans)), sum(lengths)


@pytest.mark.parametrize("base", [EPOCH, 0, 7e6], ids=["epoch", "boot", "opaque"])
@pytest.mark.parametrize("period", [1 / 6, 0.5, 1.0])
@pytest.mark.parametrize("poll_every", [0.5, 1.0, 8.0])
def test_nothing_between_polls_is_lost(base, period, poll_every):
    busy, measured = totals(
        follow(lambda t: 100 if 10 < t <= 13 else 0, 40, base, period, poll_every=poll_every)
    )
    assert busy == pytest.approx(3, abs=0.1 + period / 2)
    assert measured == pytest.approx(40, abs=0.1 + 2 * period)


@given(
    st.sampled_from([EPOCH, 7e6]),
    st.floats(2, 30),
    st.floats(-4000, 4000) | st.floats(-15, 15),
    st.integers(0, 100),
)
def test_a_clock_step_costs_seconds_and_invents_nothing(base, step_at, step, percent):
    spans = follow(lambda t: percent, 50, base, step_at=step_at, step=step)
    assert all(span.start < span.end and span.value == percent / 100 for span in spans)
    assert all(earlier.end <= later.start for earlier, later in zip(spans, spans[1:]))
    assert 45 < totals(spans)[1] <= 50.01


@pytest.mark.parametrize("step", [-3600, -5, 5, 3600])
def test_samples_from_before_a_step_are_not_replayed_after_it(step):
    busy, _ = totals(follow(lambda t: 100 if t <= 20 else 0, 50, step_at=20.5, step=step))
    assert busy == pytest.approx(20, abs=0.7)


@pytest.mark.parametrize(("on", "off"), [(1, 1), (2 / 3, 1 / 3), (2, 5)])
def test_holes_in_a_ring_that_omits_idle_samples_are_idle(on, off):
    spans = follow(lambda t: 100 if t > 3 and (t - 3.01) % (on + off) < on else 0, 45, omits_idle=True)
    busy, measured = totals(spans)
    assert busy == pytest.approx(42 * on / (on + off), abs=0.6) and measured > 43


def test_impossible_samples_are_missing_not_zero():
    assert totals(follow(lambda t: 0x7FFFFFF0 if 10 < t <= 20 else 50, 30)) == pytest.approx(
        (10, 20), abs=0.3
    )


def test_an_old_ring_on_an_unknown_clock_is_not_taken_for_the_present():
    assert SampleRing().take([(k * 166667, 100) for k in range(1, 72)], START, (EPOCH + START, START)) == []


@pytest.mark.parametrize("hole", [False, True])
def test_looks_without_news_lose_no_sample_and_a_change_is_news(monkeypatch, hole):
    now = START

    def ring_after(name, handle, kind, after):
        times = [k / 6 for k in range(int(now * 6) - 71, int(now * 6) + 1)]
        times = [time for time in times if not (hole and 14 < time - START <= 15)]
        rows = [(int((EPOCH + time) * 1e6), 60 if time - START <= 32 else 0) for time in times]
        return kind, [struct.pack("QI", *row) for row in rows if row[0] > after]

    monkeypatch.setattr(utilization, "clock", SimpleNamespace(now=lambda: now))
    monkeypatch.setattr(utilization, "time", SimpleNamespace(time=lambda: EPOCH + now, monotonic=lambda: now))
    device = utilization.Utilization(SimpleNamespace(need=ring_after))
    device.spans("gpu")
    spans, news = [], []
    for poll in range(1, 22):
        now = START + 1.6 * poll
        news.append(device.deviates_from("gpu", Expectation(0.6, 0.5)))
        if news[-1] or poll % 5 == 0:
            spans += device.spans("gpu")[0]
    assert news == [False] * 20 + [True]
    assert totals(spans) == pytest.approx((0.6 * (32 - hole), 33.6 - hole), abs=0.2)
