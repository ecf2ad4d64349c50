"""One period out of a long history: the same result as from reading it all, for little of the reading."""

import random
from datetime import datetime, timezone

import pytest
from pytest import approx

from condor_gpu_monitor.pool.history import pieces, skim
from tests.pool.reports.ads import DAY, HOUR, MARCH, job, native, restarted

PERIOD = "--since", "2026-03-21", "--until", "2026-03-31"


@pytest.fixture(scope="module")
def rotated():
    """60 days in files of 10. Each hour, user1 ends an hour's job. user2's are long, or were restarted."""
    ads = [job(100 + hour, at=hour) for hour in range(60 * 24)]
    ads.append(job(2, "user2", at=29 * 24, hours=25 * 24))
    history, epochs = restarted(*(job(3, "user2", at=day * 24, hours=5) for day in (3, 4, 5, 25)))
    ads += [history, *epochs, *(restarted(ad)[1][0] for ad in ads[:480:2])]
    files = {}
    for ad in sorted(ads, key=lambda ad: ad.get("EpochWriteDate") or ad["CompletionDate"]):
        written = ad.get("EpochWriteDate") or ad["CompletionDate"]
        end = datetime.fromtimestamp(written + (MARCH - written) % (10 * DAY), timezone.utc)
        files.setdefault(
            f"{'epochs' if 'EpochWriteDate' in ad else 'history'}.{end:%Y%m%dT%H%M%S}", []
        ).append(ad)
    return {name: native(ads) for name, ads in files.items()}


@pytest.mark.parametrize("names", ["as rotated", "renamed", "wrongly dated"])
def test_a_period_costs_little_more_than_its_own_ads(command, monkeypatch, rotated, names):
    monkeypatch.setattr(skim, "FIRST_ADS", 2)
    parsed, read = [], pieces.read
    monkeypatch.setattr(pieces, "read", lambda ad, kind: parsed.append(1) or read(ad, kind))
    rename = {"as rotated": "{1}", "renamed": "old.{0}", "wrongly dated": "{0}.20200101T000000"}[names].format
    files = [command.file(text, rename(n, name)) for n, (name, text) in enumerate(rotated.items())]
    random.Random(1).shuffle(files)
    result = command("report", "usage", "--json", *PERIOD, "--history-file", *files)
    assert result.by("Owner", "GPUHoursAllocated") == {"user1": (240,), "user2": approx((24 + 5,))}
    assert "PARTIAL" not in result.err and "guess" not in result.err
    assert 240 < len(parsed) < 290


def test_a_file_that_was_rotated_before_the_period_is_left_after_its_first_ads(command, rotated):
    name = "history.20260311T000000"
    files = [command.file(text + "Owner = " * (it == name), it) for it, text in rotated.items()]
    assert "truncated" in command("report", "usage", "--history-file", *files).err
    assert "truncated" not in command("report", "usage", *PERIOD, "--history-file", *files).err


def test_a_missing_file_of_the_period_is_still_noticed(command, rotated):
    files = [command.file(text, name) for name, text in rotated.items() if name != "history.20260331T000000"]
    assert "seems to be missing" in command("report", "usage", *PERIOD, "--history-file", *files).err


def test_a_job_that_was_left_in_the_queue_stops_nothing(command):
    ads = [job(n + 200, at=n) for n in range(48)]
    ads.insert(40, job(2, at=-900))
    result = command.report("usage", ads, "--json", "--since", MARCH + 24 * HOUR)
    assert result.by("Owner", "GPUHoursAllocated") == {"user1": (24,)}
