"""How dcgmi's rows become spans."""

import pytest
from pytest import approx

from condor_gpu_monitor.node.devices.nvidia.dcgm_output import ROW_SECONDS, Rows
from tests.node.devices.readings import mean, seconds

BUSY = "graphics_activity"


def taken(*rows, times=None):
    """Each row is graphics activity, SM activity and the plain utilization."""
    kept = Rows([1001, 1002])
    for index, row in enumerate(["N/A N/A N/A", "0.000 0.000 0", *rows]):
        kept.add(times[index] if times else 100 + index * ROW_SECONDS, row.split())
    return kept.take()


@pytest.mark.parametrize(
    "junk", ["1.294", "-0.500", "nan", "inf", "2147483632", "9223372036854775794", "1.2..."]
)
def test_an_impossible_ratio_is_dropped_and_flagged(junk):
    spans, reasons = taken(f"0.900 {junk} 90", "0.900 0.500 90")
    assert (seconds(spans[BUSY]), seconds(spans["sm_activity"])) == approx((2 * ROW_SECONDS, ROW_SECONDS))
    assert reasons["sm_activity"] == "bad-values" and BUSY not in reasons


def test_zeros_from_a_stopped_profiler_on_a_busy_gpu_are_unknown_and_not_idle():
    spans, reasons = taken(*["0.000 0.000 100"] * 15, "0.000 0.000 0")
    assert spans == {} and reasons["sm_activity"] == "bad-values"


def test_zeros_while_the_plain_utilization_lags_are_kept():
    spans, _ = taken("1.000 0.500 100", *["0.000 0.000 100"] * 3, "0.000 0.000 0")
    assert mean(spans[BUSY]) == approx(0.2)


def test_rows_that_waited_in_the_pipe_keep_their_own_lengths():
    spans, _ = taken(*(f"0.{n}00 0.500 50" for n in (1, 2, 3, 4)), times=[0, 0.2, 0.4, 1.0, 1.0, 1.0])
    assert [(span.end - span.start, span.value) for span in spans[BUSY]] == [
        (approx(ROW_SECONDS), value) for value in (0.1, 0.2, 0.3, 0.4)
    ]


def test_a_stall_of_dcgmi_is_a_gap():
    spans, _ = taken("0.500 0.500 50", "0.500 0.500 50", times=[0, 0.2, 0.4, 9.0])
    assert seconds(spans[BUSY]) == approx(2 * ROW_SECONDS)
