"""`report pool`: the present state of the pool's GPUs and monitors."""

from __future__ import annotations

import argparse
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.leases.copies import read_copy
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.ads.survey import survey
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.pool.failures import FailureSpot, failure_spots
from condor_gpu_monitor.pool.reports.pool.nodes import nodes_of
from condor_gpu_monitor.pool.reports.pool.views import needs_attention, pool_table, summary

NEEDS_ATTENTION = 3
FAILURE_DAYS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The exit status is {NEEDS_ATTENTION} if a node needs attention, and 1 after an error."
    options.pool_options(parser)
    options.leases_option(parser)
    options.archive_option(parser)
    parser.add_argument("--no-archive", action="store_true", help="don't look for nodes on which jobs fail")
    parser.add_argument(
        "--since", "-since", metavar="TIME", help=f"count failed jobs from then on (default: {FAILURE_DAYS}d)"
    )
    options.form_options(parser)
    parser.add_argument(
        "--problems",
        action="store_true",
        help="list only the nodes that need attention, and print no table if there are none, as for cron",
    )


def _current_leases(arguments: argparse.Namespace) -> list[Lease]:
    """The current leases, if they can be read.

    A node may have only an export, and a damaged file must not hide the sick GPUs.
    """
    try:
        copy = read_copy(options.leases_path(arguments), time.time())
        return copy.leases if copy else options.leases_of(arguments)
    except UserError as error:
        warn([f"only nodes that enforce leases show any, since {error}"])
        return []


def _failure_spots(arguments: argparse.Namespace) -> list[FailureSpot]:
    """Find where jobs keep failing. Only the archive is read, if there is one, so that no schedd is asked."""
    now = time.time()
    period = options.period_of(arguments, now) if arguments.since else Period(now - FAILURE_DAYS * 86400)
    try:
        sources = options.sources_of(arguments)._replace(has_pool=False)
        if not sources.archive:
            return []
        with allocation_table(sources.history(period), charges=False) as table:
            return failure_spots(table)
    except UserError as error:
        if arguments.archive:
            raise
        warn([f"nodes on which jobs fail are not named, since {error}"])
        return []


def run(arguments: argparse.Namespace) -> int:
    leases = _current_leases(arguments)
    nodes = nodes_of(survey(options.pool_of(arguments)), leases, time.time(), _failure_spots(arguments))
    troubled = list(filter(needs_attention, nodes))
    is_well = bool(nodes) and not troubled
    if not (is_well and arguments.problems and arguments.form == "text"):
        table = pool_table(troubled if arguments.problems else nodes, arguments.form)
        print_report(table, arguments.form, summary(nodes))
    return 0 if is_well else NEEDS_ATTENTION
