"""`report usage`: GPU-hours and their use over a period, by group of runs."""

from __future__ import annotations

import argparse
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.reports.usage.report import usage_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.form_options(parser)
    options.grouping_options(parser, "owner")


def run(arguments: argparse.Namespace) -> int:
    period, grouping = options.period_of(arguments, time.time()), options.grouping_of(arguments)
    history = options.sources_of(arguments).history(period)
    leases = options.leases_of(arguments) if "lease" in grouping.names else []
    with allocation_table(history, leases, charges=False, **grouping.table_options) as table:
        usage = usage_table(table, grouping)
    print_report(usage, arguments.form, history.coverage.statement(), history.coverage)
    return 0
