"""Which marked jobs give a message, to whom, and what it says."""

import pytest

from tests.pool.notices.site import words
from tests.pool.reports.ads import DAY, HOUR, gpu


def test_a_message_says_what_happened_what_it_costs_and_what_to_type(site):
    site.rates()
    site.mark("12.3", gpus=2, idle=0.75 * HOUR)
    (message,) = site.mail()
    assert message["To"] == "user1@example.org"
    assert message["Subject"] == "[Condor] Job 12.3 is not using its GPUs and will be held"
    for part in (
        "12.3 (train) on node1, for 45m",
        "1.50 GPU-hours",
        "cost 3.00 USD, and each further hour costs 4.00 USD",
        "held at 2026-03-10 11:15 UTC",
        "condor_gpu_monitor report job 12.3",
        "condor_rm 12.3",
        "admin@example.org",
    ):
        assert part in words(message)


@pytest.mark.parametrize("job", [{"hold": None}, {"RequestGpus": 0}])
def test_no_hold_is_foretold_where_none_will_come_and_no_cost_without_rates(site, job):
    site.mark(**job)
    (message,) = site.mail()
    assert "will be held" not in message["Subject"] + words(message) and "cost" not in words(message)


@pytest.mark.parametrize(
    "job",
    [
        {"slot": {"GPUsIdleMarked": False}},
        {"slot": {"GPUsIdleMarked": None}},
        {"slot": {"GlobalJobId": "ap2#1.0#1"}},
        {"JobCurrentStartDate": 2e9, "NumShadowStarts": 2},
    ],
    ids=["not marked", "no policy", "another access point's", "the slot of an earlier run"],
)
def test_no_message(site, job):
    site.mark(**job)
    assert site.mail() == []


def test_one_spell_gives_one_message_however_long_and_the_next_spell_another(site):
    site.mark()
    assert len(site.mail()) == 1
    assert [site.mail(after=seconds) for seconds in (0, 300, DAY, 10 * DAY, 10 * DAY)] == [[]] * 5
    site.mark(idle=HOUR / 2 + 300 + 21 * DAY - 3)  # the same spell, dated a little later
    assert site.mail() == []
    site.mark()
    assert len(site.mail()) == 1


def test_word_of_a_mark_is_no_warning_of_a_hold(site):
    site.mark(hold=None)
    assert len(site.mail()) == 1
    site.mark()
    assert ["will be held" in message["Subject"] for message in site.mail()] == [True]
    site.mark(hold=None)
    assert site.mail(after=DAY) == []


SWEEPS = {
    "cluster": lambda n: (f"7.{n}", {}),
    "DAG": lambda n: (f"{n + 10}.0", {"DAGManJobId": 5}),
    "sub-DAGs": lambda n: (f"{n + 10}.0", {"DAGManJobId": 5 + n % 3, "JobBatchId": "4.0"}),
    "batch": lambda n: (f"{n + 10}.0", {"JobBatchName": "scan", "QDate": 1000}),
    "addresses of its own for each job": lambda n: (f"7.{n}", {"NotifyUser": f"user{n}@example.net"}),
}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_sweep_that_is_marked_over_weeks_gives_one_message(site, sweep):
    messages = []
    for week in range(4):
        for job, attributes in map(SWEEPS[sweep], range(250 * week, 250 * (week + 1))):
            site.mark(job, **attributes)
        messages += site.mail()
        site.now += 7 * DAY
    (message,) = messages
    assert message["To"] == "user1@example.org" and "250 jobs" in message["Subject"]
    assert "and 240 more" in words(message) and "125.00 GPU-hours" in words(message)


def test_a_batch_that_is_submitted_anew_is_told_anew(site):
    site.mark("1.0", JobBatchName="scan")
    assert len(site.mail()) == 1
    site.now += DAY
    site.mark("2.0", JobBatchName="scan")
    assert ["Job 2.0" in message["Subject"] for message in site.mail()] == [True]


def test_unrelated_jobs_of_one_owner_wait_for_the_quiet_time_and_other_owners_do_not(site):
    site.mark("1.0")
    assert len(site.mail()) == 1
    for cluster in range(2, 6):
        site.mark(f"{cluster}.0")
        assert site.mail(after=HOUR) == []
    site.mark("9.0", "user2")
    assert [message["To"] for message in site.mail()] == ["user2@example.org"]
    site.end("2.0")
    (later,) = site.mail(after=8 * HOUR)
    assert "condor_rm 3.0 4.0 5.0 " in words(later)


@pytest.mark.parametrize(
    "notify_user, to",
    [
        ("first.o'last+gpu@lab.example.net", "first.o'last+gpu@lab.example.net"),
        (" user2 ", "user2@example.org"),
        *(
            (bad, "user1@example.org")
            for bad in (
                "a@example.net, b@example.net",
                "a@example.net b@example.net",
                "a@example.net\nBcc: b@example.net",
                "A <a@example.net>",
                "-oQ/tmp@example.net",
                "|id@example.net",
                "/tmp/file",
                "+folder",
                "b%example.com@example.net",
                "a@",
                "a..b@example.net",
                "ü@example.net",
                "a" * 300,
                "",
                7,
            )
        ),
    ],
)
def test_notify_user_counts_only_if_it_is_one_address(site, notify_user, to):
    site.mark(NotifyUser=notify_user)
    assert [message["To"] for message in site.mail()] == [to]


@pytest.mark.parametrize(
    "email_domain, of_job, domain",
    [
        ("mail.example", "job.example", "mail.example"),
        ("", "job.example", "job.example"),
        ("", None, "uid.example"),
        ("", "job.example, b@example.net", "uid.example"),
    ],
)
def test_the_domain_falls_back_as_in_htcondor(site, email_domain, of_job, domain):
    site.configure(EMAIL_DOMAIN=email_domain, UID_DOMAIN="uid.example")
    site.mark(UidDomain=of_job)
    assert [message["To"] for message in site.mail()] == [f"user1@{domain}"]


def test_a_jobs_text_stays_one_short_line_on_a_terminal(site):
    site.mark(JobBatchName="\x1b[2J\x9b\u202e\r\nTo: b@example.net\udcff" + "x" * 100_000)
    printed = site.notify("--dry-run").out
    assert r"\x1b[2J" in printed and printed.replace("\n", "").isprintable()
    assert printed.count("\nTo:") == 0 and len(printed) < 2000


def test_each_rule_is_explained(site):
    since, not_all = site.now - HOUR, {"IdleSince": None}
    one_idle = {
        **not_all,
        "PartlyIdleSince": since,
        "Devices": [gpu(0.9), gpu(0.0, 1, MostlyIdleSince=since)],
    }
    partly = {"GPUsIdleRule": "partly-idle", "GPUsIdleHoldTimePartly": since + 2 * HOUR}
    site.mark("1.0", gpus=2, slot=partly, detail=one_idle)
    site.mark("2.0", slot={"GPUsIdleRule": "mostly-idle"}, detail={**not_all, "MostlyIdleSince": since})
    site.mark("3.0", slot={"GPUsIdleRule": "interactive"})
    site.mark("4.0", gpus=2, slot=partly, detail=one_idle, RequestGpus=1)
    [message] = site.mail()
    text = words(message)
    assert "3 jobs are not using all their GPUs" in message["Subject"] and "4.0" not in text
    assert "1.0 (train) on node1, for 1h: 1 of its 2 GPUs" in text and "wasted 2.50 GPU-hours" in text
    assert "for 1h, but for moments of work" in text and "for 30m; it is interactive" in text
    assert "Unless they start work on every GPU, the first will be held" in text
