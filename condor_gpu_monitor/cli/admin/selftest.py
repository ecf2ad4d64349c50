"""`selftest`: proves the figures on a real GPU, and prints a report that can be pasted."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Callable, Iterator

from condor_gpu_monitor.admin.selftest.result import FAIL, UNCHECKED, Check, Result, to_json
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.text import format_table, printable

_USUAL_WAIT = 90.0


def _seconds(least: int, most: int) -> Callable[[str], float]:
    def seconds(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return float(text)

    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu", metavar="ID", help="an index, UUID or HTCondor id (default: the first idle one)"
    )
    parser.add_argument(
        "--seconds",
        type=_seconds(6, 40),
        default=16.0,
        help="the length of each of the two longer loads, from 6 to 40 (default: %(default)g)",
    )
    parser.add_argument("--record", metavar="FILE", help="write each call into NVIDIA's driver to this file")
    parser.add_argument("--json", "-json", action="store_true", help="print the report as JSON")
    job = parser.add_argument_group("as a job")
    job.add_argument("--submit", action="store_true", help="run it as a job, and check its history too")
    job.add_argument("--machine", metavar="NAME", help="the node to test (default: any with a free GPU)")
    job.add_argument(
        "--append", metavar="COMMAND", action="append", default=[], help="one more line for the submit file"
    )
    job.add_argument(
        "--wait",
        metavar="SECONDS",
        type=_seconds(1, 86400),
        help=f"how long the job may wait for a GPU (default: {_USUAL_WAIT:g})",
    )


def run(arguments: argparse.Namespace) -> int:
    # So that the job is removed, and the recording saved.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.submit:
        from condor_gpu_monitor.admin.selftest.submit import Order, selftest_as_job

        if arguments.gpu is not None:
            raise UserError("HTCondor picks a job's GPU; narrow that with --append 'require_gpus = ...'")
        wait = arguments.wait or _USUAL_WAIT
        order = Order(arguments.seconds, arguments.record, arguments.machine, arguments.append, wait)
        result = selftest_as_job(order, _tell)
    elif arguments.machine or arguments.append or arguments.wait:
        raise UserError("--machine, --append and --wait need --submit")
    else:
        from condor_gpu_monitor.admin.selftest.local import selftest

        result = selftest(arguments.gpu, arguments.seconds, arguments.record, _tell)
    if arguments.json:
        print(to_json(result))
    else:
        print("\n\n".join(report(result)))
    return int(not result.passed)


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def report(result: Result) -> Iterator[str]:
    yield "\n".join(printable(f"{name + ':':<9}{value}") for name, value in result.setting.items())
    if result.checks:
        header = "LOAD", "FIGURE", "OURS", "EXPECTED", "WITHIN", "AGAINST", "VERDICT"
        yield format_table(header, map(_check_row, result.checks), right=(2, 3, 4))
    if result.facts:
        yield format_table(("ABOUT THE DRIVER", "FINDING"), result.facts.items())
    rows = (
        (t.call, str(t.count), _number(t.median_ms, 3), _number(t.longest_ms, 3), ", ".join(t.answers))
        for t in result.timings
    )
    yield format_table(("CALL", "COUNT", "MEDIAN MS", "LONGEST MS", "ANSWERS"), rows, right=(1, 2, 3))
    yield printable(_summary(result))


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{round(value, digits) + 0.0:.{digits}f}"


def _check_row(check: Check) -> list[str]:
    digits = 0 if check.figure.endswith((" MiB", " J")) else 2
    numbers = [_number(value, digits) for value in (check.ours, check.expected, check.tolerance)]
    verdict = f"{check.verdict}: {check.note}" if check.note else check.verdict
    return [check.load, check.figure, *numbers, check.against, verdict]


def _summary(result: Result) -> str:
    if result.stopped:
        return f"STOPPED: {result.stopped}."
    verdicts = [check.verdict for check in result.checks]
    unchecked, failed = verdicts.count(UNCHECKED), verdicts.count(FAIL)
    made = len(verdicts) - unchecked
    outcome = f"FAILED: {failed} of {made} checks." if failed else f"PASSED: {made} checks."
    return outcome + (f" {unchecked} more could not be made." if unchecked else "")
