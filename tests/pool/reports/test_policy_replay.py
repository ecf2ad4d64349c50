"""`report policy`, on timelines with steps of four minutes."""

import pytest
from pytest import approx

from tests.pool.reports import timelines
from tests.pool.reports.ads import HOUR, MARCH, job, restarted, stock
from tests.pool.reports.timelines import timed

BUSY, IDLE = (15, 0.8, 1000), (45, 0, 1000)  # an hour, and three
TOUCHING = [(4, 0, 1000), (1, 0.1, 1000)] * 9
FIELDS = "HoldTime", "GPUHoursSaved", "GPUHoursLost"


@pytest.fixture(autouse=True)
def _wider_steps(monkeypatch):
    monkeypatch.setattr(timelines, "WIDTH", 240)


def held(command, ads, *options, fields=FIELDS):
    return command.report("policy", ads, "--json", *options).by("JobId", *fields)


def test_the_hold_and_the_hours_after_it(command):
    ads = [timed(1, BUSY, IDLE), timed(2, IDLE, BUSY, gpus=2), timed(3, BUSY, (27, 0, 1000), BUSY)]
    assert held(command, ads) == {
        "1.0": (MARCH + 3 * HOUR, approx(1), 0),
        "2.0": (MARCH + 2 * HOUR, approx(2.4), approx(1.6)),
    }
    assert list(held(command, ads, "--since", "2026-03-01 02:30")) == ["1.0"]
    compared = command.report("policy", ads, "--json", "--hold-after=4h", "--hold-after=1h")
    assert compared.by("HoldAfter", "Jobs", "GPUHoursLost") == {HOUR: (3, approx(2.4)), 4 * HOUR: (0, 0)}


@pytest.mark.parametrize(("reason", "hold"), [(None, 3), ("partial", 4), ("mixed-slices", None)])
def test_a_suspension_is_left_out_and_a_gap_starts_the_time_again(command, reason, hold):
    ad = timed(1, (15, 0, 1000), (15, None, 1000), IDLE, BUSY, GPUsReasonUsage=reason)
    assert held(command, [ad], fields=["HoldTime"]) == ({"1.0": (MARCH + hold * HOUR,)} if hold else {})


def test_low_use_is_not_certain_unless_the_ad_tells(command):
    low = (45, 0.02, 1000)
    ads = [
        timed(1, low, BUSY),
        timed(2, low, detail={"IdleSince": MARCH}),
        timed(3, low, detail={"IdleSince": MARCH + 3 * HOUR - 60}),
    ]
    assert held(command, ads, fields=["Certain"]) == {"1.0": (False,), "2.0": (True,)}
    assert "3.0" in held(command, ads, "--mostly-idle-hold-after=2h")


def test_the_other_rules_hold_only_where_asked(command):
    ads = [
        timed(1, *TOUCHING),
        timed(2, (45, 0.9, 1000), gpus=3, unused=1),
        timed(3, (45, 0.9, 1000), unused=3, RequestGPUs=1),
        timed(4, IDLE, InteractiveJob=True),
        timed(5, IDLE, InteractiveJob=True, IsPilot=True),
        timed(6, IDLE, RequestGPUs=0),
    ]
    text = command.report("policy", ads).out
    assert (
        "would have held no job" in text
        and "With --mostly-idle-hold-after 7200s it would have held 1 more" in text
    )
    asked = [f"--{rule}-hold-after=1h" for rule in ("mostly-idle", "partly-idle", "interactive")]
    assert held(command, ads, *asked, fields=["Rule"]) == {
        "1.0": ("mostly-idle",),
        "2.0": ("partly-idle",),
        "4.0": ("interactive",),
    }
    assert held(command, ads, *asked)["2.0"] == (MARCH + HOUR, approx(2.6), approx(5.4))


def test_owners_exempt_jobs_and_unjudged_runs_follow(command, monkeypatch):
    ads = [
        timed(1, IDLE),
        timed(2, IDLE),
        timed(3, IDLE, Owner="boss", InteractiveJob=True),
        timed(4, IDLE, RoutedFromJobId="1.0"),
        stock(5, None, hours=3),
        job(6, hours=3),
        job(7, hours=1),
    ]
    options = "--exempt", 'Owner == "boss"', "--interactive-hold-after=1h"
    tables = {
        name: command.report("policy", ads, *options, "--json", "--show", name)
        for name in ("owners", "exempt", "unjudged")
    }
    assert tables["owners"].by("Owner", "Jobs", "GPUHoursSaved") == {"user1": (2, approx(2))}
    assert set(tables["exempt"].by("JobId", "Owner")) == {"3.0", "4.0"}
    assert tables["unjudged"].by("JobId", "Why") == {"5.0": ("no-figures",), "6.0": ("no-timeline",)}
    text = command.report("policy", ads, *options).out
    assert all(
        words in text for words in ("Totals by owner", "Exempt jobs", "can't be judged", "steps of 4m")
    )


def test_a_limit_that_the_steps_cannot_show_is_not_judged(command):
    ads = [timed(1, (30, 0.3, 1000)), timed(2, (30, 1.0, 1000))]
    unjudged = command.report("policy", ads, "--hold-after=60", "--show=unjudged", "--json")
    assert unjudged.by("JobId", "Why") == {"1.0": ("coarse-steps",)}


def test_an_archive_gives_the_same_rows_as_its_files(command):
    ads = [timed(1, BUSY, IDLE), timed(2, IDLE, IsPilot=True), timed(3, *TOUCHING)]
    options = "--json", "--mostly-idle-hold-after=2h"
    assert command("archive", "update", "--archive", "archive", "--history-file", command.file(ads)).code == 0
    rows = command("report", "policy", "--archive", "archive", *options).json
    assert rows == command.report("policy", ads, *options).json and len(rows) == 2


def test_a_job_has_one_row_for_all_its_runs(command):
    last, epochs = restarted(timed(1, IDLE), timed(1, BUSY, IDLE, at=5))
    assert held(command, [*epochs, last]) == {"1.0": (MARCH + 2 * HOUR, approx(2), 0)}


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--exempt", "Owner =="], "not a ClassAd expression"), (["--hold-after", "0"], "a second or more")],
)
def test_bad_options(command, options, words):
    result = command.report("policy", [], *options)
    assert result.code and words in result.err
