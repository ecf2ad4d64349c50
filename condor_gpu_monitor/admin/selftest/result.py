"""What a selftest found. As JSON, it is also how a job hands that to `--submit`."""

from __future__ import annotations

from typing import Optional

from msgspec import Struct

PASS, FAIL, UNCHECKED = "ok", "FAIL", "unchecked"

# msgspec evaluates the annotations, and Python 3.9 can't do that for `X | None`.
Number = Optional[float]
Text = Optional[str]


class Check(Struct):
    load: str
    figure: str
    against: str
    verdict: str
    ours: Number = None
    expected: Number = None
    tolerance: Number = None
    note: str = ""


class Timing(Struct):
    call: str
    count: int
    median_ms: float
    longest_ms: float
    answers: list[str]


class Totals(Struct):
    """The whole process's use of its GPU, which a job's own figures must show."""

    seconds: float
    busy_seconds: float
    peak: Number
    board_joules: Number
    watts_swing: float


class Result(Struct):
    passed: bool
    setting: dict[str, str]
    stopped: Text  # why it didn't finish
    checks: list[Check]
    facts: dict[str, str]
    timings: list[Timing]
    totals: Optional[Totals] = None  # noqa: UP045
