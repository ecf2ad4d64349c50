"""Mail through real programs, to an SMTP server on loopback. Each is told of that server and no other."""

import socket
import subprocess
import sys
import time

import psutil
import pytest
from aiosmtpd.controller import Controller

from tests.pool.notices.site import parsed, words
from tests.pool.reports.ads import A100
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node

# Each `mail` reads no start-up file, and is given our sendmail in place of the machine's.
MAIL_PROGRAMS = {
    "mailutils": '/usr/bin/mail.mailutils --no-config -n -E "set sendmail=sendmail://{sendmail}"',
    "s-nail": "/usr/bin/s-nail -:/ -S mta={sendmail} -S nosave",
}


class Server:
    def __init__(self):
        self.envelopes, self.reply = [], "250 OK"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    async def handle_DATA(self, server, session, envelope):
        if self.reply == "250 OK":
            self.envelopes.append(envelope)
        return self.reply


def use(site, program, port):
    options = f"-C /dev/null --host=127.0.0.1 --port={port} --from=condor@example.org"
    sendmail = site.program("sendmail", f'#!/bin/sh\nexec /usr/bin/msmtp {options} "$@"\n')
    if program == "sendmail":
        site.configure(SENDMAIL=sendmail)
    else:
        script = f'#!/bin/sh\nexec {MAIL_PROGRAMS[program].format(sendmail=sendmail)} "$@"\n'
        site.configure(SENDMAIL="", MAIL=site.program("mail", script))


@pytest.fixture
def server(site, monkeypatch):
    monkeypatch.setenv("HOME", str(site.folder))
    server = Server()
    controller = Controller(server, "127.0.0.1", server.port, ready_timeout=60, server_hostname="localhost")
    controller.start()
    yield server
    controller.stop()


@pytest.mark.parametrize("program", ["sendmail", *MAIL_PROGRAMS])
def test_a_message_outlasts_a_server_that_refuses_it(site, server, program):
    use(site, program, server.port)
    site.configure(MAIL_FROM='"The GPU pool" <pool@example.org>')
    site.mark(NotifyUser="user1@example.net", JobBatchName="größe")
    server.reply = "451 Try again later"
    assert site.notify().code == 1
    server.reply = "250 OK"
    site.end("1.0")
    assert [site.notify() for _ in range(2)] == [(0, "", "")] * 2
    (envelope,) = server.envelopes
    message = parsed(envelope.content)
    assert envelope.rcpt_tos == ["user1@example.net"]
    assert message["From"].addresses[0].addr_spec == "pool@example.org"
    assert "Job 1.0" in message["Subject"]
    assert "1.0 (größe) on node1" in message.get_payload(decode=True).decode()  # GNU mail names no charset


@pytest.mark.parametrize("program", ["sendmail", *MAIL_PROGRAMS])
def test_a_jobs_text_stays_text_even_in_a_subject_or_at_the_start_of_a_line(site, server, program):
    use(site, program, server.port)
    (site.folder / "idle.txt").write_text("Subject: {{ jobs[0].batch }}\n\n{{ jobs[0].batch }}\nThe end.\n")
    texts = [
        f"~! touch {site.folder}/ran",
        "~b other@example.net",
        ".",
        "-b other@example.net",
        "x\r\nBcc: other@example.net\n\n~c other@example.net",
        "=?utf-8?q?x=0ABcc:_other@example.net=1B?=",
        "x\u2028Bcc: other@example.net\x1b[2J\0",
    ]
    for number, text in enumerate(texts):
        site.mark(f"{number + 1}.0", f"user{number}", JobBatchName=text)
    assert site.notify("--templates", site.folder) == (0, "", "")
    assert [it.rcpt_tos for it in server.envelopes] == [[f"user{n}@example.org"] for n in range(len(texts))]
    for envelope in server.envelopes:
        message = parsed(envelope.content)
        assert not message["Bcc"] and not message["Cc"] and message["Subject"].isprintable()
        assert words(message).isprintable() and words(message).endswith(" The end.")
    assert not (site.folder / "ran").exists()


def test_a_hung_mailer_is_ended_with_its_children_and_nothing_is_lost(site, server):
    site.mark("1.0", "user1")
    site.mark("2.0", "user2")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use(site, "mailutils", silent.getsockname()[1])
        result = site.notify("--mail-timeout", "2s")
        assert (
            result.code == 1 and "did not finish in 2 s" in result.err and "2 message(s) wait" in result.err
        )
        port = f"--port={silent.getsockname()[1]}"

        def left():
            return [it for it in psutil.process_iter(["cmdline"]) if port in (it.info["cmdline"] or ())]

        wait_for(lambda: not left(), left)
    use(site, "mailutils", server.port)
    assert site.notify() == (0, "", "")
    assert sorted(it.rcpt_tos for it in server.envelopes) == [["user1@example.org"], ["user2@example.org"]]


def test_runs_at_the_same_moment_send_each_message_once(site, server):
    use(site, "sendmail", server.port)
    start, end = (f"@{time.time() + seconds:.0f}" for seconds in (-7200, 3600))
    for number in range(8):
        site.command.lease(f"user{number}", f"GPU-0000000{number}", start, end, "--model", A100)
    command = [sys.executable, "-m", "condor_gpu_monitor", "notify", "--about", "leases"]
    assert [run.wait() for run in [subprocess.Popen(command) for _ in range(4)]] == [0] * 4
    assert sorted(it.rcpt_tos for it in server.envelopes) == [[f"user{n}@example.org"] for n in range(8)]
