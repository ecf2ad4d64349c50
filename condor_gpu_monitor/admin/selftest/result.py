"""What a selftest found. As JSON, it is also how a job hands that to `--submit`."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

PASS, FAIL, UNCHECKED = "ok", "FAIL", "unchecked"


class Check(NamedTuple):
    """One of our figures for one load, compared with what it should be."""

    load: str
    figure: str
    against: str
    verdict: str
    ours: float | None = None
    expected: float | None = None
    tolerance: float | None = None
    note: str = ""


class CallTiming(NamedTuple):
    """How often one NVML function was called, how long it took, and the codes that it returned."""

    call: str
    count: int  # type: ignore[assignment]
    median_ms: float
    longest_ms: float
    answers: list[str]


class Totals(NamedTuple):
    """The whole process's use of its GPU, which a job's own figures must show."""

    seconds: float
    busy_seconds: float
    peak: float | None
    board_joules: float | None
    watts_swing: float


class Result(NamedTuple):
    passed: bool
    setting: dict[str, str]
    stopped: str | None  # why it didn't finish
    checks: list[Check]
    facts: dict[str, str]
    timings: list[CallTiming]
    totals: Totals | None = None


def to_json(result: Result) -> str:
    fields = {
        **result._asdict(),
        "checks": [check._asdict() for check in result.checks],
        "timings": [timing._asdict() for timing in result.timings],
        "totals": result.totals and result.totals._asdict(),
    }
    return json.dumps(fields, indent=2)


def from_json(text: bytes) -> Result:
    """Read what `to_json` wrote, also in another release. Raises ValueError for anything else."""

    def build(kind: Any, fields: Any) -> Any:
        return kind(**{name: value for name, value in fields.items() if name in kind._fields})

    try:
        result: Result = build(Result, json.loads(text))
        return result._replace(
            checks=[build(Check, check) for check in result.checks],
            timings=[build(CallTiming, timing) for timing in result.timings],
            totals=result.totals and build(Totals, result.totals),
        )
    except (TypeError, AttributeError) as error:
        raise ValueError(f"it is not a selftest's result: {error}") from None
