"""`report leases`: how much each lease is used."""

from __future__ import annotations

import argparse
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.pool.reports.leases.gather import lease_use_over


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.source_options(parser)
    options.period_options(parser)
    options.leases_option(parser)
    options.form_options(parser)


def run(arguments: argparse.Namespace) -> int:
    now = time.time()
    period, leases = options.period_of(arguments, now), options.leases_of(arguments)
    joined, coverage = lease_use_over(options.sources_of(arguments), leases, period, now)
    print_report(joined.table(coverage), arguments.form, coverage.statement(), coverage)
    return 0
