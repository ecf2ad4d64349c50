"""The weekly digests."""

import pytest

from condor_gpu_monitor.cli.pool import notify
from condor_gpu_monitor.pool.reports.sources import Sources
from tests.pool.notices.site import words
from tests.pool.reports.ads import DAY, job

BOTH = "--about", "digest,operators"
# The week runs from hour 24 to hour 192 of March.
JOBS = [
    job(1, at=14, hours=20, gpus=[0.5]),
    job(2, at=50, hours=10, gpus=[0.1, 0.1]),
    job(3, "user2", at=60, hours=4, gpus=[1.0]),
    job(4, "user2", at=70, hours=1, gpus=[None]),
    job(5, "user3", at=80, hours=9, GlobalJobId="ap2#5.0#1"),
    job(6, "user2", at=200, hours=3),
    job(7, at=24 * 40),
]


@pytest.fixture(autouse=True)
def history(site, monkeypatch):
    monkeypatch.setattr(notify, "Sources", lambda pool, **_: Sources(pool, ["history"]))
    site.command.file(JOBS)


def test_each_owner_has_their_own_figures_and_the_operators_have_all(site):
    site.rates()
    first, second, operators = site.mail(*BOTH)
    assert [it["To"].partition("@")[0] for it in (first, second, operators)] == ["user1", "user2", "admin"]
    assert first["Subject"] == "[Condor] Your GPU week: 30.00 GPU-hours, 23% used"
    for part in (
        "Allocated 30.00 GPU-hours Used 7.00 Idle 23.00 Unmeasured 0.00",
        "cost 60.00 USD, of which 46.00 USD",
        "Cluster 2: 18.00 GPU-hours idle, 10% used Cluster 1: 5.00 GPU-hours idle",
        "report job 2",
        "--since 2026-03-02 --until 2026-03-09",
    ):
        assert part in words(first)
    assert "user2" not in words(first) and "too low" not in words(first)
    assert "Idle 0.00 Unmeasured 1.00" in words(second)
    table = (
        "user1 30.00 7.00 23.00 0.00 60.00 user2 5.00 4.00 0.00 1.00 10.00 TOTAL 35.00 11.00 23.00 1.00 70.00"
    )
    assert table in words(operators)


def test_each_week_is_told_once_and_only_when_asked_for(site):
    assert site.mail() == []
    assert len(site.mail("--about", "operators", "--operators", "a@example.net, b")) == 2
    assert len(site.mail(*BOTH)) == 2
    assert [len(site.mail(*BOTH, after=3 * DAY)) for _ in range(5)] == [0, 2, 0, 0, 0]


def test_a_history_that_starts_late_is_owned_up_to(site):
    site.command.file(JOBS[1:])
    owner, _, operators = site.mail(*BOTH)
    assert "may be too low" in words(owner) and "reaches back only to" in words(operators)


def test_a_gpu_without_a_rate_costs_the_digest_only_its_money(site):
    site.rates("Model,PerHour\nT4,1\n")
    result = site.notify(*BOTH)
    assert result.code == 1 and "the digest has no costs" in result.err
    assert ["cost" in words(message).lower() for message in site.received()] == [False] * 3


def test_a_history_that_cannot_be_read_is_tried_again(site):
    (site.folder / "history").unlink()
    assert site.notify(*BOTH).code == 1
    site.command.file(JOBS)
    assert len(site.mail(*BOTH)) == 3


def test_operators_without_an_address_keep_back_no_owners_digest_and_lose_nothing(site):
    site.configure(CONDOR_ADMIN="")
    assert "give --operators" in site.notify(*BOTH).err
    assert len(site.received()) == 2
    assert [message["To"] for message in site.mail(*BOTH, "--operators", "ops")] == ["ops@example.org"]
