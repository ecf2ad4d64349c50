import pytest

from condor_gpu_monitor.errors import UserError
from condor_gpu_monitor.store.times import parse_time
from tests.store.snapshots import T0

HOUR = 3600
NOW = T0 + 10 * HOUR  # noon in Berlin


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", NOW),
        ("2h", NOW - 2 * HOUR),
        ("-90m", NOW - 1.5 * HOUR),
        ("1h30m", NOW - 1.5 * HOUR),
        (" 1.5 Hours ago ", NOW - 1.5 * HOUR),
        ("1w 2d", NOW - 9 * 24 * HOUR),
        ("today", T0 - 2 * HOUR),
        ("yesterday", T0 - 26 * HOUR),
        ("yesterday 14:30", T0 - 11.5 * HOUR),
        ("9:00", T0 + 7 * HOUR),
        ("2025-06-02", T0 - 2 * HOUR),
        ("2025-06-02 03:00", T0 + HOUR),
        ("2025-06-02T03:00:05.25Z", T0 + 3 * HOUR + 5.25),
        ("2025-06-02T03:00-05:30", T0 + 8.5 * HOUR),
        ("2025-06-02 03:00 UTC", T0 + 3 * HOUR),
        ("2025-01-01", 1_735_689_600 - HOUR),
        ("@12", 12),
        (str(T0), T0),
        ("9999w", 0),
    ],
)
def test_times_as_people_type_them(berlin, text, expected):
    assert parse_time(text, NOW) == expected


def test_yesterday_is_a_calendar_day_when_the_clocks_change(berlin):
    monday = 1_743_415_200  # 2025-03-31 10:00 UTC
    assert parse_time("today", monday) - parse_time("yesterday", monday) == 23 * HOUR


@pytest.mark.parametrize(
    "text", ["", "5", "2x", "1 month", "z", "2025-02-30", "25:00", "06/02/2025", "@" + "9" * 30, "1h" * 5000]
)
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="cannot read the time"):
        parse_time(text, NOW)
