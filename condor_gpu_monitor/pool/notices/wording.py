"""Turning a notice into a message, by our templates or a site's."""

from __future__ import annotations

import os
import shlex
from email.utils import make_msgid
from typing import Any

import htcondor2
from jinja2 import BaseLoader, ChoiceLoader, Environment, FileSystemLoader, StrictUndefined
from jinja2.exceptions import TemplateSyntaxError

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.tables.columns import hours, money, percent
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.pool.ads.queries import knob
from condor_gpu_monitor.pool.notices.message import Message, Notice

TEMPLATES = "idle.txt", "leases.txt", "digest.txt", "operators.txt", "footer.txt"
LONGEST_TEXT = 300  # characters, of a subject or of one piece of a user's text
_OURS = FileSystemLoader(os.path.join(os.path.dirname(__file__), "templates"))


def built_in(name: str) -> str:
    """The source of one of `TEMPLATES`."""
    return _OURS.get_source(Environment(), name)[0]


class Wording:
    """Renders notices from templates.

    A file in `folder` replaces our template of that name, and where it fails, ours is used.
    """

    def __init__(self, folder: str | None, problems: list[str]) -> None:
        if folder and not os.path.isdir(folder):
            problems.append(f"the templates' folder {folder} does not exist, so the built-in ones are used")
        self._folder, self._problems = folder, problems
        self._ours = _environment(_OURS)
        theirs = folder and FileSystemLoader(folder, encoding="utf-8-sig")
        self._theirs = _environment(ChoiceLoader([theirs, _OURS])) if theirs else None
        self._host = knob("FULL_HOSTNAME") or "localhost"
        self._site = {
            "host": self._host,
            "support": knob("CONDOR_SUPPORT_EMAIL") or knob("CONDOR_ADMIN"),
            "signature": htcondor2.param.get("EMAIL_SIGNATURE"),
        }

    def message(self, notice: Notice, to: str, now: float) -> Message | None:
        """Render a notice.

        Returns None if the template prints nothing, which is how a site leaves someone out.
        """
        facts = {**self._site, "owner": _tamed(notice.whose), "now": now, **_tamed(notice.facts)}
        subject, body = self._by_the_site(notice.template, facts) or _fill(self._ours, notice.template, facts)
        return Message(to, subject, body, now, make_msgid(domain=self._host)) if subject else None

    def _by_the_site(self, name: str, facts: dict[str, Any]) -> tuple[str, str] | None:
        try:
            return _fill(self._theirs, name, facts) if self._theirs else None
        except TemplateSyntaxError as error:
            fault = f"{error.filename}, line {error.lineno}: {error.message}"
        except Exception as error:  # A template is a program, and can raise anything.
            fault = f"{name} in {self._folder}: {error}"
        self._problems.append(f"the built-in template was used in place of {fault}")
        return None


def _environment(loader: BaseLoader) -> Environment:
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.keep_trailing_newline = True
    environment.filters.update(
        time=lambda moment: show_time(moment - moment % 60),
        duration=lambda seconds: show_duration(seconds if seconds < 60 else seconds - seconds % 60),
        hours=hours,
        money=money,
        percent=percent,
        shell=shlex.quote,
    )
    return environment


def _fill(environment: Environment, name: str, facts: dict[str, Any]) -> tuple[str, str]:
    """The subject and the body, which are empty if the template printed nothing."""
    first, _, rest = environment.get_template(name).render(facts).strip().partition("\n")
    if not first:
        return "", ""
    label, _, subject = first.partition(":")
    if label.lower() != "subject" or not subject.strip():
        raise UserError("its first line must be 'Subject: ...'")
    # Mail programs decode `=?...?=` in a header, and it can stand for a line break.
    subject = _tamed(subject.strip()).replace("=?", "= ?")
    return subject, "".join(f"{printable(line.expandtabs())}\n" for line in rest.strip("\n").split("\n"))


def _tamed(value: Any) -> Any:
    """Each text in `value` as one short line without control characters."""
    if isinstance(value, str):
        shown = printable(value[: LONGEST_TEXT + 1])
        return shown if len(shown) <= LONGEST_TEXT else f"{shown[: LONGEST_TEXT - 3]}..."
    if isinstance(value, dict):
        return {name: _tamed(item) for name, item in value.items()}
    return [_tamed(item) for item in value] if isinstance(value, list) else value
