"""`report hours`: every GPU-hour of a period, by cause."""

from __future__ import annotations

import argparse
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.pool.reports.hours.report import cause_table
from condor_gpu_monitor.pool.reports.hours.table import hours_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.inventory_option(parser)
    options.form_options(parser)
    options.grouping_options(parser, "owner")


def run(arguments: argparse.Namespace) -> int:
    now = time.time()
    period, grouping = options.period_of(arguments, now), options.grouping_of(arguments)
    # Beside files, --pool names the collector that knows the installed GPUs.
    sources, inventory = options.sources_of(arguments, both=True), options.inventory_of(arguments)
    leases = options.leases_of(arguments)
    with hours_table(sources, period, leases, inventory, now=now, **grouping.table_options) as found:
        table, coverage = cause_table(found, grouping, leases), found.table.coverage
    coverage.notes += inventory.warnings if inventory else []
    print_report(table, arguments.form, f"{coverage.statement()} {found.statement}", coverage)
    return 0
