"""A really idle job leads to one message, through the sendmail that HTCondor finds by default."""

import pytest

from tests.pool.notices.site import parsed, words
from tests.support import images
from tests.support.nvidia import T4
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

CONFIG = """
GPU_MONITOR_IDLE_MARK_AFTER = 5
EMAIL_DOMAIN = example.org
MAIL_FROM = pool@example.org
# Or the schedd mails the admin when it starts.
CONDOR_ADMIN =
"""
SERVER = "/usr/bin/python3 -m aiosmtpd -n -l 127.0.0.1:2525 -c aiosmtpd.handlers.Mailbox /tmp/mail"


def prepare(pool):
    """The pool's network has nothing but loopback."""
    pool.write("/etc/msmtprc", "account default\nhost 127.0.0.1\nport 2525\nfrom condor@example.org\n")
    pool.spawn("sh", "-c", SERVER)
    pool.shell("install -d -o condor /var/lib/condor_gpu_monitor_notify")
    pool.run("condor_gpu_monitor", "configure", "--with", "idle-hold")


def test_an_idle_job_gives_one_message_before_its_hold():
    with Pool("25-nested", [T4, T4], CONFIG, prepare=prepare, layers=images.with_mail("forky")) as pool:

        def mail_after_a_run():
            done = pool.run("condor_gpu_monitor", "notify", user="condor", env={"PATH": f"{images.VENV}/bin"})
            assert done.stdout + done.stderr == ""
            return [parsed(file.read_bytes()) for file in pool.path("/tmp/mail/new").iterdir()]

        def marks():
            return pool.shell(
                f"condor_status -direct $(head -1 {pool.log_dir}/.startd_address) -af JobId GPUsIdleMarked"
            )

        idle, busy = pool.submit("900:0:1024", user="user2"), pool.submit("900:0.8:1024")
        pool.wait_until_running(busy)
        wait_for(lambda: f"{idle} true" in marks() and ":2525" in pool.shell("ss -ltn"), marks, 60, every=1)
        (message,) = mail_after_a_run()
        assert (message["X-RcptTo"], message["From"]) == ("user2@example.org", "pool@example.org")
        assert message["Subject"] == f"[Condor] Job {idle} is not using its GPU and will be held"
        assert f"condor_gpu_monitor report job {idle}" in words(message)
        pool.shell("touch -d '3 days ago' /var/lib/condor_gpu_monitor_notify/*; condor_preen -remove")
        assert len(mail_after_a_run()) == 1
        assert pool.ads("condor_q", idle)[0]["JobStatus"] == 2
