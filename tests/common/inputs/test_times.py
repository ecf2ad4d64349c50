import pytest

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import parse_time, show_duration
from tests.node.store.snapshots import T0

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
        ("this month", T0 - 26 * HOUR),
        ("Last  Month", T0 - (26 + 31 * 24) * HOUR),
        ("last week", T0 - (2 + 7 * 24) * HOUR),
        ("this year", 1_735_689_600 - HOUR),
        ("2025-06", T0 - 26 * HOUR),
        ("Jun 2025", T0 - 26 * HOUR),
        ("2025 june", T0 - 26 * HOUR),
        ("6/2025", T0 - 26 * HOUR),
        ("3 months ago", NOW - (92 * 24 - 1) * HOUR),  # noon on 2 March, in winter time
        ("a month ago", NOW - 31 * 24 * HOUR),
        ("1 year", NOW - 365 * 24 * HOUR),
        ("20250602", T0 - 2 * HOUR),
        ("2025-06-02t03:00z", T0 + 3 * HOUR),
        ("2025-06-02 03:00 UTC+2", T0 + HOUR),
        ("2 June 2025", T0 - 2 * HOUR),
        ("13.06.2025", T0 + 11 * 24 * HOUR - 2 * HOUR),
        ("45810.125", T0 + HOUR),  # a spreadsheet's day number
        ("tomorrow 2:30 pm", T0 + 36.5 * HOUR),
        ("14:30Z", T0 + 14.5 * HOUR),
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


def test_only_a_bare_duration_counts_ahead():
    found = [parse_time(text, NOW, ahead=True) for text in ("2h", "2h ago", "-2h")]
    assert found == [NOW + 2 * HOUR, NOW - 2 * HOUR, NOW - 2 * HOUR]


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "5",
            "30",
            "2x",
            "1.5 months",
            "2026-13",
            "Sep 26",
            "2026",
            "z",
            "1e99",
            "inf",
            "March 5",
            "2025-02-30",
            "25:00",
            "today 5",
        ),
        *("2026-03-01 05:00 XYZ", "@" + "9" * 30, "1h" * 5000, "9" * 400 + "d"),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="is not a time"):
        parse_time(text, NOW)


def test_a_date_that_reads_two_ways_is_refused():
    with pytest.raises(UserError, match="either number could be the month"):
        parse_time("06/02/2025", NOW)
    with pytest.raises(UserError, match="the year could be first or last"):
        parse_time("26-12-01", NOW)


def test_durations_show_their_two_largest_units():
    assert [show_duration(seconds) for seconds in (0, 61, 3601, 90061)] == ["0s", "1m 1s", "1h", "1d 1h"]
