"""One result of a check."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from condor_gpu_monitor.node.runtime.loop import describe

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


def attempt(*checks: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """The findings of all `checks`. One that breaks is a fault, and the others still run."""
    findings: list[Finding] = []
    for check in checks:
        try:
            findings.extend(check())
        except Exception as error:
            message = f"a check failed: {describe(error)}"
            findings.append(fail("diagnose", "check-failed", message, "report this as a bug"))
    return findings
