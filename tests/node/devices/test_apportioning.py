from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from condor_gpu_monitor.common.model import Span
from condor_gpu_monitor.node.devices.nvidia.apportioning import apportioned, busy_intervals


def power(mean, *busy):
    return apportioned(Span(0, 8, mean), busy_intervals(0, 8, [Span(*span) for span in busy]), 50, 1000)


def test_a_late_reading_gives_a_run_its_own_seconds_of_power():
    assert power(100, (-1, 6, 0.0), (6, 7.9, 0.8)) == ((0, 6, 50), (6, 8, 250))


def test_the_gap_between_two_runs_gets_only_the_idle_draw():
    assert power(162.5, (0, 2, 1.0), (2, 5, 0.0), (5, 8, 0.5)) == (
        (0, 2, approx(50 + 900 / 3.5)),
        (2, 5, 50),
        (5, 8, approx(50 + 450 / 3.5)),
    )


def test_nothing_is_shaped_by_samples_that_cover_only_a_part():
    assert power(100, (3, 6, 0.0), (6, 8, 0.8)) == power(100, (0, 2, 0.0), (6, 8, 0.8)) == ((0, 8, 100),)


@given(st.lists(st.sampled_from([0.0, 0.01, 0.5, 1.0]), min_size=8, max_size=8), st.floats(1, 900))
def test_apportioning_keeps_the_energy_and_the_time(loads, mean):
    spans = power(mean, *[(second, second + 1, load) for second, load in enumerate(loads)])
    assert sum(value * (end - start) for start, end, value in spans) == approx(8 * mean)
    assert [span.start for span in spans] + [8] == [0] + [span.end for span in spans]
    assert all(0 < span.value <= 1000 for span in spans)
