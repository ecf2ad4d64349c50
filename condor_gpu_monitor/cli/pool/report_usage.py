"""`report usage`."""

from __future__ import annotations

import argparse
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.pool.reports.sources import read_through
from condor_gpu_monitor.pool.reports.usage.report import UsageReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.form_options(parser)
    options.grouping_options(parser, "owner")


def run(arguments: argparse.Namespace) -> int:
    period, grouping = options.period_of(arguments, time.time()), options.grouping_of(arguments)
    usage, history = UsageReport(grouping, period), options.sources_of(arguments).history(period)
    coverage = read_through(history, usage, extra=grouping.attributes)
    table = usage.table()
    coverage.notes += grouping.warnings(table.rows)
    print_report(table, arguments.form, coverage.statement(), coverage)
    return 0
