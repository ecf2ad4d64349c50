"""Nothing is lost or sent twice, and the record stays small."""

import os
import sqlite3
from contextlib import closing

import pytest

from condor_gpu_monitor.cli.pool import notify
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.locks import try_lock
from condor_gpu_monitor.pool.notices.mailer import find_mailer
from tests.pool.notices.site import FAKE_SENDMAIL
from tests.pool.reports.ads import DAY


def query(site, statement):
    with closing(sqlite3.connect(site.state, isolation_level=None)) as connection:
        return connection.execute(statement).fetchone()


def test_a_dry_run_prints_what_would_go_and_records_nothing(site):
    site.mark()
    printed = site.notify("--dry-run")
    assert printed.code == 0 and not site.state.parent.exists() and site.received() == []
    (message,) = site.mail()
    assert printed.out == f"To: {message['To']}\nSubject: {message['Subject']}\n\n{message.get_content()}\n"
    site.mark("2.0", "user2")
    before = site.state.read_bytes()
    assert site.notify("--dry-run").out.count("To: ") == 1 and site.state.read_bytes() == before


@pytest.mark.parametrize(
    "script, cause",
    [
        ("#!/bin/sh\nprintf 'disk \\033full' >&2; exit 75\n", r"status 75: disk \x1bfull"),
        ("#!/bin/sh\nkill -9 $$\n", "status -9"),
        ("#!/no/such/shell\n", "cannot run the mail program"),
    ],
)
def test_a_message_that_fails_goes_at_the_next_run_though_its_job_has_gone(site, script, cause):
    site.mark()
    site.program("fake-sendmail", script)
    result = site.notify()
    assert result.code == 1 and cause in result.err and "1 message(s) wait" in result.err
    site.end("1.0")
    site.program("fake-sendmail", FAKE_SENDMAIL)
    assert [len(site.mail(after=300)) for _ in range(2)] == [1, 0]


def test_a_refused_message_holds_up_no_other_and_is_given_up_aloud(site):
    site.configure(SENDMAIL=site.program("picky", '#!/bin/sh\n! grep -q "^To: user1"\n'))
    site.mark("1.0", "user1")
    site.mark("2.0", "user2")
    assert site.notify("--verbose").out.startswith("Sent to user2@example.org")
    assert "gave up" not in site.notify(after=13 * DAY).err
    assert "gave up after 14d on user1@example.org" in site.notify(after=2 * DAY).err
    assert site.notify() == (0, "", "")


def test_an_admin_can_drop_what_waits(site):
    site.program("fake-sendmail", "#!/bin/sh\nexit 67\n")
    site.mark()
    assert site.notify().code == 1
    assert site.notify("--drop-waiting").out.startswith("Dropped for user1@example.org")
    assert site.notify() == (0, "", "")


def test_a_run_that_overlaps_another_leaves_its_news_to_be_sent_once(site):
    site.mail()
    site.mark()
    lock = try_lock(f"{site.state}.lock")
    assert site.mail() == site.mail() == []
    os.close(lock)
    site.end("1.0")
    assert len(site.mail()) == 1


def test_a_silent_schedd_and_bad_rates_keep_back_no_other_news(site, monkeypatch):
    def silent(*_):
        raise UserError("the schedd ap1 did not answer")

    monkeypatch.setattr(notify, "find_marked", silent)
    site.rates("Model,PerHour\n*,free\n")
    site.command.lease("user1", "GPU-00000000", "2026-03-01", "2026-03-11")
    result = site.notify()
    assert result.code == 1 and "did not answer" in result.err and "no money" in result.err
    assert len(site.received()) == 1


def test_the_record_is_private_and_forgets_jobs_that_have_gone(site):
    for proc in range(100):
        site.mark(f"1.{proc}")
    site.mail()
    assert site.state.stat().st_mode & 0o777 == 0o600 and query(site, "PRAGMA user_version") == (1,)
    assert query(site, "SELECT count(*) > 100 FROM notes") == (1,)
    for proc in range(100):
        site.end(f"1.{proc}")
    site.mail(after=15 * DAY)
    assert query(site, "SELECT count(*) FROM notes") == (0,)


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_a_newer_or_damaged_record_is_refused_and_left_alone(site, options):
    site.mail()
    site.mark()
    query(site, "PRAGMA user_version = 2")
    assert "has format 2" in site.notify(*options).err
    site.state.write_text("not a database" * 100)
    assert "is damaged" in site.notify(*options).err
    assert site.state.read_text() == "not a database" * 100 and site.received() == []


def test_the_mail_program_is_chosen_as_in_htcondor(site, monkeypatch):
    monkeypatch.setenv("PATH", str(site.folder))
    for sendmail, chosen in (
        ("/opt/sendmail", ("/opt/sendmail", True)),
        ("true", ("/bin/true", True)),
        ("fake-sendmail", ("/bin/false", False)),  # on the PATH, but in no system folder
        ("no-such-program", ("/bin/false", False)),
        ("", ("/bin/false", False)),
    ):
        site.configure(SENDMAIL=sendmail)
        assert find_mailer(1)[:2] == chosen
    site.configure(MAIL="")
    with pytest.raises(UserError, match="set SENDMAIL or MAIL"):
        find_mailer(1)
