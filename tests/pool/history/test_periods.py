"""One period out of a long history: its runs, and what is missing from it."""

import random
from datetime import datetime, timezone

import pytest
from pytest import approx

from tests.pool.reports.ads import DAY, HOUR, MARCH, job, native, restarted

PERIOD = "--since", "2026-03-21", "--until", "2026-03-31"


@pytest.fixture(scope="module")
def rotated():
    """60 days in files of 10. user1 runs for an hour in every six. user2's jobs are long or restarted."""
    ads = [job(100 + hour, at=hour) for hour in range(0, 60 * 24, 6)]
    ads.append(job(2, "user2", at=29 * 24, hours=25 * 24))
    history, epochs = restarted(*(job(3, "user2", at=day * 24, hours=5) for day in (3, 4, 5, 25)))
    ads += [history, *epochs, *(restarted(ad)[1][0] for ad in ads[:80:2])]
    files = {}
    for ad in sorted(ads, key=lambda ad: ad.get("EpochWriteDate") or ad["CompletionDate"]):
        written = ad.get("EpochWriteDate") or ad["CompletionDate"]
        end = datetime.fromtimestamp(written + (MARCH - written) % (10 * DAY), timezone.utc)
        files.setdefault(
            f"{'epochs' if 'EpochWriteDate' in ad else 'history'}.{end:%Y%m%dT%H%M%S}", []
        ).append(ad)
    return {name: native(ads) for name, ads in files.items()}


def test_a_period_has_its_part_of_long_and_restarted_jobs(command, rotated):
    files = [command.file(text, name) for name, text in rotated.items()]
    random.Random(1).shuffle(files)
    result = command("report", "usage", "--json", *PERIOD, "--history-file", *files)
    assert result.by("Owner", "GPUHoursAllocated") == {"user1": (40,), "user2": approx((24 + 5,))}
    assert "PARTIAL" not in result.err and "guess" not in result.err


def test_a_missing_file_of_the_period_is_still_noticed(command, rotated):
    files = [command.file(text, name) for name, text in rotated.items() if name != "history.20260331T000000"]
    assert "seems to be missing" in command("report", "usage", *PERIOD, "--history-file", *files).err


def test_a_job_that_was_left_in_the_queue_stops_nothing(command):
    ads = [job(n + 200, at=n) for n in range(48)]
    ads.insert(40, job(2, at=-900))
    result = command.report("usage", ads, "--json", "--since", MARCH + 24 * HOUR)
    assert result.by("Owner", "GPUHoursAllocated") == {"user1": (24,)}


def queued(cluster):
    return job(cluster, at=0, hours=99, JobStatus=2, CompletionDate=None, ServerTime=MARCH + 99 * HOUR)


@pytest.mark.parametrize(
    "ads, is_partial",
    [
        ([job(1, at=50), job(2, at=51)], False),
        ([job(2, at=50), job(1, at=51)], False),
        ([queued(1), queued(2), job(3, at=50)], False),
        ([queued(1), job(30, at=50), job(31, at=51)], True),
        ([job(30, at=50), job(1, hours=52)], True),
        ([queued(1), job(1, at=50, ProcId=40, GlobalJobId="ap1#1.40#1")], True),
    ],
)
def test_a_history_reaches_back_only_if_it_has_all_of_the_first_jobs(command, ads, is_partial):
    result = command.report("usage", ads, "--json", "--since", MARCH)
    assert ("reaches back only to" in result.err, "PARTIAL" in result.err) == (is_partial, is_partial)
