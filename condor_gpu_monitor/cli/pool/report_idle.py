"""`report idle`."""

from __future__ import annotations

import argparse
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.idle.claim import IdleRules
from condor_gpu_monitor.pool.reports.idle.gather import idle_now, idle_over


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.rates_option(parser)
    options.form_options(parser)
    parser.add_argument(
        "--for",
        dest="last",
        type=options.duration,
        metavar="DURATION",
        help="over this much history, such as 30d",
    )
    parser.add_argument(
        "--below",
        type=_percentage,
        default=IdleRules().below,
        metavar="PERCENT",
        help="idle is under this (default: 5)",
    )
    parser.add_argument(
        "--starting",
        type=options.duration,
        default=IdleRules().starting,
        metavar="DURATION",
        help="how long a job may take to begin using its GPUs (default: 15m)",
    )
    parser.add_argument(
        "--longer-than",
        type=options.duration,
        default=0,
        metavar="DURATION",
        help="only what was idle this long",
    )
    parser.add_argument(
        "--every-hour",
        action="store_true",
        help="over a period, list all other hours too, so that the sums are those of `report usage`",
    )
    parser.add_argument("--collector-only", action="store_true", help="don't ask the startds for fresher ads")


def _percentage(text: str) -> float:
    try:
        if 0 < float(text.rstrip("%")) <= 100:
            return float(text.rstrip("%")) / 100
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage above 0, such as 5")


def run(arguments: argparse.Namespace) -> int:
    now = time.time()
    rules = IdleRules(arguments.below, arguments.starting, arguments.longer_than, arguments.every_hour)
    rates, leases, period = (
        options.rates_of(arguments),
        options.leases_of(arguments),
        options.period_of(arguments, now),
    )
    if arguments.last is not None:
        if arguments.since:
            raise UserError("give either --for or --since")
        period = Period(max(min(period.until, now) - arguments.last, 0), period.until)
    sources = options.sources_of(arguments, ask_startds=not arguments.collector_only)
    if period != Period() or arguments.history_file:
        table, statement, coverage = idle_over(sources, period, leases, rules, rates, now)
    else:
        table, statement, coverage = idle_now(sources, leases, rules, rates, now)
    print_report(table, arguments.form, statement, coverage)
    return 0
