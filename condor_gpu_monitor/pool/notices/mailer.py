"""Handing a message to the site's mail program, which is found and called as HTCondor does it."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import tempfile
from email.message import EmailMessage
from email.policy import default
from email.utils import formatdate, parseaddr
from typing import NamedTuple

import htcondor2

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.queries import knob
from condor_gpu_monitor.pool.notices.message import Message

_SYSTEM_PATH = "/bin:/usr/bin:/sbin:/usr/sbin"
_SYSTEM_FOLDERS = "/usr/", "/bin/", "/sbin/"


class Refused(Exception):
    """The mail program did not take this message."""


class Mailer(NamedTuple):
    program: str
    is_sendmail: bool  # or else it is a `mail`
    sender: str | None
    timeout: float  # seconds for each message

    def send(self, message: Message) -> None:
        """Hand a message to the mail program.

        Raises `Refused`, or `UserError` where the next message would fare no better.
        """
        if self.is_sendmail:
            self._run(["-t", "-i"], self._with_headers(message))
        else:
            # `mail` runs a line that starts with ~ as a command, and may stop at a lone dot.
            body = re.sub(r"(?m)^(?=[~.])", " ", message.body)
            # GNU mail takes no name beside the sender's address.
            sender = ["-r", parseaddr(self.sender)[1] or self.sender] if self.sender else []
            self._run(["-s", message.subject.lstrip("-"), *sender, message.to], body.encode())

    def _with_headers(self, message: Message) -> bytes:
        mail = EmailMessage(default.clone(cte_type="7bit"))
        if self.sender:
            mail["From"] = self.sender
        mail["To"], mail["Subject"] = message.to, message.subject
        mail["Date"], mail["Message-ID"] = formatdate(message.written, localtime=True), message.id
        mail["Auto-Submitted"] = "auto-generated"  # so that no holiday reply comes back
        mail.set_content(message.body)
        return mail.as_bytes()

    def _run(self, arguments: list[str], content: bytes) -> None:
        # Files, not pipes: a mailer's child may outlive it, and must not be waited for or get half a message.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
            given.write(content)
            given.seek(0)
            try:
                process = subprocess.Popen(
                    [self.program, *(argument.encode() for argument in arguments)],
                    stdin=given,
                    stdout=said,
                    stderr=said,
                    env={**os.environ, "LC_ALL": "C.UTF-8"},  # `mail` takes the text's encoding from it
                    start_new_session=True,
                )
            except OSError as error:
                raise UserError(f"cannot run the mail program {self.program}: {error.strerror}") from None
            try:
                status = process.wait(self.timeout)
            except subprocess.TimeoutExpired:
                raise UserError(f"{self.program} did not finish in {self.timeout:g} s") from None
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            said.seek(0)
            words = " ".join(said.read(500).decode(errors="replace").split())
        if status:
            raise Refused(f"{self.program} ended with status {status}" + (f": {words}" if words else ""))


def find_mailer(timeout: float) -> Mailer:
    """Find the mail program that the knob `SENDMAIL` names, or else `MAIL`."""
    # `knob` would take the first quote off "A Name" <address>.
    sender = str(htcondor2.param.get("MAIL_FROM") or "").strip() or None
    sendmail = _full_path(knob("SENDMAIL"))
    program = sendmail or knob("MAIL")
    if not program:
        raise UserError("there is no mail program: set SENDMAIL or MAIL in HTCondor's configuration")
    return Mailer(program, bool(sendmail), sender, timeout)


def _full_path(program: str | None) -> str | None:
    """The program's full path, or None.

    A bare name counts only if it leads to a system folder, since root may run it.
    """
    if not program or os.path.isabs(program):
        return program
    found = shutil.which(program, path=f"{os.environ.get('PATH', '')}:{_SYSTEM_PATH}")
    return found if found and os.path.realpath(found).startswith(_SYSTEM_FOLDERS) else None
