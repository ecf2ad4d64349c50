"""Word of leases that end or lie unused."""

import pytest

from condor_gpu_monitor.cli.pool import notify
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.reports.sources import Sources
from tests.pool.notices.site import NOW, words
from tests.pool.reports.ads import A100, DAY, HOUR, gpu, job

ENDS_ONLY = "--idle-for", "1000d"


def lease(site, start, end, owner="user1", gpus="GPU-00000000"):
    """The times are days from the test's start."""
    added = site.command.lease(
        owner, gpus, *(f"@{NOW + days * DAY}" for days in (start, end)), "--model", A100
    )
    assert added.code == 0, added.err


@pytest.fixture
def history(site, monkeypatch):
    """Sets the jobs that the schedds know, beside one elsewhere that shows the history to be whole."""
    monkeypatch.setattr(notify, "Sources", lambda pool, ask_startds: Sources(pool, ["history"]))
    others = [job(n, "user3", at=at, LastRemoteHost="slot1@node2") for n, at in ((1, 0), (999, 24 * 60))]
    return lambda *jobs: site.command.file([others[0], *jobs, others[1]])


def test_an_ending_lease_is_told_once(site):
    site.rates()
    lease(site, -5, 3, gpus="GPU-00000000,GPU-00000001")
    assert site.mail(*ENDS_ONLY) == []
    (message,) = site.mail(*ENDS_ONLY, after=DAY + 12 * HOUR)
    assert message["Subject"] == "[Condor] Your GPU lease 1 is about to end"
    for part in "at 2026-03-13 10:00 UTC", "72.00 GPU-hours left", "96.00 USD", "lease renew 1 --for 7d":
        assert part in words(message)
    assert [site.mail(*ENDS_ONLY, after=DAY) for _ in range(3)] == [[]] * 3


def test_a_short_lease_or_renewal_is_told_halfway_through(site, monkeypatch):
    monkeypatch.setattr("time.time", lambda: site.now)
    lease(site, 0, 1)
    assert [len(site.mail(*ENDS_ONLY, after=7 * HOUR)) for _ in range(3)] == [0, 1, 0]
    assert site.command("lease", "renew", 1, "--for", "1d").code == 0
    assert [len(site.mail(*ENDS_ONLY, after=8 * HOUR)) for _ in range(3)] == [0, 1, 0]


def test_an_owners_leases_share_a_message_and_a_released_one_has_none(site):
    for number, owner in enumerate(["user1", "user1", "user2", "user3@example.net"]):
        lease(site, -5, 1, owner, f"GPU-0000000{number}")
    assert site.command("lease", "release", 3).code == 0
    assert [(message["To"], message["Subject"]) for message in site.mail(*ENDS_ONLY)] == [
        ("user1@example.org", "[Condor] 2 of your GPU leases need attention"),
        ("user3@example.net", "[Condor] Your GPU lease 4 is about to end"),
    ]


def test_an_owner_without_an_address_is_named_once(site):
    lease(site, -5, 1, "the vision lab")
    result = site.notify(*ENDS_ONLY)
    assert result.code == 1 and "'the vision lab', which makes no mail address" in result.err
    assert site.mail(*ENDS_ONLY) == []


def test_an_unused_lease_is_told_once_for_each_spell_and_others_jobs_are_no_waste(site, history):
    site.rates()
    lease(site, -2, 40)
    borrowed = job(2, "user2", at=9 * 24, hours=8)
    history(borrowed)
    (message,) = site.mail()
    assert message["Subject"] == "[Condor] Your GPU lease 1 lies unused"
    for part in "since 2026-03-08 10:00 UTC", "40.00 GPU-hours, which cost 80.00 USD", "lease release 1":
        assert part in words(message)
    assert site.mail(after=2 * DAY) == []
    history(borrowed, job(3, at=12 * 24, hours=10))
    assert site.mail(after=DAY + 12 * HOUR) == []
    (again,) = site.mail(after=12 * HOUR)
    assert "since 2026-03-13 10:00 UTC" in words(again) and "wasted 24.00 GPU-hours" in words(again)


def test_a_lease_whose_use_is_not_known_is_not_called_unused(site):
    lease(site, -5, 30)
    assert site.mail() == []
    assert "past use is not known" in site.notify("--verbose", after=DAY).err


@pytest.mark.parametrize("idle_since, told", [(NOW - 2 * DAY, 1), (NOW - HOUR, 0), (None, 0)])
def test_a_lease_under_its_holders_idle_job_is_unused_at_the_idle_price(
    site, history, monkeypatch, idle_since, told
):
    site.rates("Model,PerHour,IdlePerHour,ReservedPerHour\n*,5,3,1\n")
    lease(site, -3, 40, gpus="GPU-00000000,GPU-00000001")
    history()
    claim = {"machine": "node1", "state": "Claimed", "remoteuser": "user1@ap1", "globaljobid": "ap1#2.0#1"}
    detail = {"Start": NOW - 3 * DAY, "Updated": NOW, "IdleSince": idle_since, "Devices": [gpu(0.3)]}
    slot = LiveSlot(
        {**claim, "mycurrenttime": NOW, "assignedgpus": "GPU-00000000", "gpusdetailusage": detail}
    )
    monkeypatch.setattr(Sources, "slots_if_any", lambda *_: [slot])
    assert ["96.00 GPU-hours, which cost 192.00" in words(it) for it in site.mail()] == [True] * told
