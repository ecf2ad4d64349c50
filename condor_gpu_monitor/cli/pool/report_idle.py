"""`report idle`: idle GPUs, now or over a period."""

from __future__ import annotations

import argparse
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules
from condor_gpu_monitor.pool.reports.idle.gather import idle_now
from condor_gpu_monitor.pool.reports.idle.period import idle_over_period


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.rates_option(parser)
    options.grouping_options(parser, "owner")
    options.payer_option(parser)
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
    rules = IdleRules(arguments.below, arguments.starting, arguments.longer_than)
    rates, leases = options.rates_of(arguments), options.leases_of(arguments)
    period = options.period_of(arguments, now)
    if arguments.last is not None:
        if arguments.since:
            raise UserError("give either --for or --since")
        period = Period(max(min(period.until, now) - arguments.last, 0), period.until)
    sources = options.sources_of(arguments, ask_startds=not arguments.collector_only)
    if period == Period() and not arguments.history_file:
        if arguments.by or arguments.roll_up or arguments.every_hour:
            raise UserError("--by, --roll-up and --every-hour are for a period: add one, such as --for 30d")
        table, statement, coverage = idle_now(sources, leases, rules, rates, now)
        print_report(table, arguments.form, statement, coverage)
        return 0
    history, grouping = sources.history(period), options.grouping_of(arguments)
    with allocation_table(
        history,
        sources.leases_to_count(leases, history.coverage.notes),
        attributes=grouping.attributes,
        daily="day" in grouping.names,
        cuts=rates.changes if rates else (),
        now=now,
    ) as allocations:
        table = idle_over_period(
            allocations, grouping, rates, sources.options, rules, arguments.every_hour, arguments.payer
        )
    print_report(table, arguments.form, history.coverage.statement(), history.coverage)
    return 0
