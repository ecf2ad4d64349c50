"""One result of a check."""

from __future__ import annotations

from typing import NamedTuple

OK, NOTE, FAIL = "ok", "note", "FAIL"


class Finding(NamedTuple):
    level: str
    check: str
    message: str
    cause: str | None = None  # a code from docs/troubleshooting.md
    fix: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding(OK, check, message)


def note(check: str, message: str, fix: str | None = None) -> Finding:
    return Finding(NOTE, check, message, None, fix)


def fail(check: str, cause: str, message: str, fix: str) -> Finding:
    return Finding(FAIL, check, message, cause, fix)
