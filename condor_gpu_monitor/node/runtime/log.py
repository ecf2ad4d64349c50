"""The monitor's log, its list of present problems, and its count of internal errors. None repeats itself."""

from __future__ import annotations

import contextlib
import os
import time

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.host.files import open_file, rename_file
from condor_gpu_monitor.node.runtime.backoff import TokenBucket
from condor_gpu_monitor.node.snapshot import InternalErrors

_LARGEST = 1024 * 1024
# A subject may log this many lines, then one for each quiet period.
_BURST, _QUIET_SECONDS = 6, 600.0
_MOST_SUBJECTS = 1000
_MOST_TRACEBACKS = 20  # at once, and then one a minute, however many different faults there are
_TRACEBACK_LINES, _LINE_LENGTH, _MOST_CAUSES = 40, 500, 3


def traceback_text(error: BaseException) -> str:
    """Format a traceback without source lines. The module `traceback` would stay in memory for good."""
    parts: list[str] = []
    cause: BaseException | None = error
    while cause is not None and len(parts) < _MOST_CAUSES:
        lines, step = ["Traceback (most recent call last):"], cause.__traceback__
        while step:
            code = step.tb_frame.f_code
            lines.append(f'  File "{code.co_filename}", line {step.tb_lineno}, in {code.co_name}')
            step = step.tb_next
        parts.insert(0, "\n".join([*lines, f"{type(cause).__name__}: {_one_line(str(cause))}"]))
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return "\nThat led to:\n".join(parts)


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


class Log:
    """Writes to `path`, or to stderr. The startd keeps a cron job's stderr in memory until it exits."""

    def __init__(self, path: str | None = None) -> None:
        self.problems: dict[str, str] = {}
        self.internal_errors = 0  # since this process started, logged or not
        self.last_internal_error: tuple[float, str] | None = None  # its `clock.now()`, and one line
        self._path = path
        self._budgets: dict[str, TokenBucket] = {}
        self._left_out: dict[str, int] = {}
        self._tracebacks = TokenBucket(_MOST_TRACEBACKS, 60.0)

    def problem(self, subject: str, cause: str | None) -> None:
        """Record what is wrong with `subject` now, or None when all is well."""
        if cause == self.problems.get(subject):
            return
        if cause is None:
            del self.problems[subject]
        else:
            self.problems[subject] = cause
        self.note(subject, cause or "working again")

    def note(self, subject: str, text: str) -> None:
        if self._allows(subject, _BURST):
            self._write(f"{subject}: {text}{self._omissions(subject, 'lines')}")

    def internal_error(self, error: BaseException | str, place: str = "") -> None:
        """Count a fault in our own code, and log its traceback. Call it on the loop's thread.

        `error` is the exception, or the text of a traceback from another process. `place` says where it
        happened, such as "worker". A fault that repeats is logged once in ten minutes.
        """
        text = error if isinstance(error, str) else traceback_text(error)
        lines = [line[:_LINE_LENGTH] for line in text.strip().splitlines()[-_TRACEBACK_LINES:]] or ["unknown"]
        summary = _one_line(f"{place}: {lines[-1]}" if place else lines[-1])
        self.internal_errors += 1
        self.last_internal_error = clock.now(), summary
        # Its frames tell one fault from another; its message may differ each time.
        fault = "".join(line for line in lines if line.startswith("  File ")) or f"fault in {place}"
        if self._allows(fault, 1) and self._tracebacks.take(clock.now()):
            self._write(f"internal error: {summary}{self._omissions(fault, 'times')}", *lines)

    def internal_errors_entry(self) -> InternalErrors:
        """The count and the latest, as the snapshot has them."""
        when, last = self.last_internal_error or (None, None)
        unix_time = None if when is None else round(when + clock.wall_offset(), 3)
        return {"count": self.internal_errors, "last": last, "time": unix_time}

    def _allows(self, subject: str, burst: int) -> bool:
        if len(self._budgets) > _MOST_SUBJECTS:
            self._budgets.clear()
            self._left_out.clear()
        allowed = self._budgets.setdefault(subject, TokenBucket(burst, _QUIET_SECONDS)).take(clock.now())
        if not allowed:
            self._left_out[subject] = self._left_out.get(subject, 0) + 1
        return allowed

    def _omissions(self, subject: str, what: str) -> str:
        count = self._left_out.pop(subject, 0)
        return f" ({count} earlier {what} left out)" if count else ""

    def _write(self, text: str, *details: str) -> None:
        lines = [f"{time.strftime('%m/%d/%y %H:%M:%S')} {text}", *(f"    {line}" for line in details)]
        entry = "".join(f"{_one_line(line)}\n" for line in lines).encode(errors="replace")
        with contextlib.suppress(OSError):
            if self._path is None:
                os.write(2, entry)
                return
            with open(self._path, "ab", opener=open_file) as file:
                file.write(entry)
                full = file.tell() > _LARGEST
            if full:
                rename_file(self._path, f"{self._path}.old")
