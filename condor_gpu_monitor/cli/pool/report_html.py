"""`report html`: writes a report as a web page."""

from __future__ import annotations

import argparse
import sys
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_cost import asks_for
from condor_gpu_monitor.cli.pool.report_output import save, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.billing.closed import ClosedBills
from condor_gpu_monitor.pool.billing.cost import Bill
from condor_gpu_monitor.pool.reports.job.gather import job_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="a job, instead of the pool")
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="where to write the page (default: standard output)"
    )
    options.job_options(parser)
    options.leases_option(parser)
    options.inventory_option(parser)
    options.bill_options(parser)


def run(arguments: argparse.Namespace) -> int:
    # Other reports need not wait for Jinja to load.
    from condor_gpu_monitor.pool.reports.page.pool import pool_page
    from condor_gpu_monitor.pool.reports.page.render import job_page

    if not arguments.output and sys.stdout.isatty():
        raise UserError("give --output FILE, or redirect the page to a file")
    sources, now = options.sources_of(arguments), time.time()
    if arguments.id:
        report, warnings = job_report(sources, arguments.id)
        page = job_page(report, now)
    else:
        period, rates = options.period_of(arguments, now), options.rates_of(arguments)
        closed = ClosedBills(sources.archive).of(period) if rates and sources.archive else None
        closed = closed if closed and asks_for(closed.bill, arguments) else None
        leases, sheet = options.leases_of(arguments), options.inventory_of(arguments)
        grouping = options.grouping_of(arguments)
        bill = Bill(grouping, period, rates, arguments.payer) if rates and not closed else None
        page, warnings = pool_page(
            sources, period, leases, sheet, rates, bill, closed, arguments.allow_partial, now
        )
    warn(warnings)
    content = page.encode(errors="backslashreplace")
    if arguments.output in (None, "-"):
        sys.stdout.buffer.write(content)
    else:
        save(arguments.output, content)
    return 0
