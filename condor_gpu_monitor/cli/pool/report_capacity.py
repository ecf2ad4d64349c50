"""`report capacity`."""

from __future__ import annotations

import argparse
import math
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_item, print_report, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import write_table
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.inventory import inventory_of
from condor_gpu_monitor.pool.reports.capacity.review import CapacityReview, period_before
from condor_gpu_monitor.pool.reports.capacity.verdict import RULES
from condor_gpu_monitor.pool.reports.capacity.views import conclusions, narrow_tables
from condor_gpu_monitor.pool.reports.sources import Sources, read_through


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.inventory_option(parser)
    options.form_options(parser)
    options.grouping_options(parser, "model")
    parser.add_argument("--compare", action="store_true", help="show the period before beside this one")


def run(arguments: argparse.Namespace) -> int:
    now = time.time()
    period, grouping, before = options.period_of(arguments, now), options.grouping_of(arguments), None
    if arguments.compare:
        if not -math.inf < period.since < now or grouping.unit:
            raise UserError("--compare needs a --since in the past, and no --by day or month")
        before = period_before(
            period if math.isfinite(period.until) else Period(period.since, math.ceil(now))
        )
    # Beside files, --pool names the collector that knows the installed GPUs.
    sources = options.sources_of(arguments, both=True)
    history = sources.history(period._replace(since=(before or period).since))
    inventory, notes = options.inventory_of(arguments), history.coverage.notes
    if not inventory and sources.pool.label:
        slots = Sources(sources.pool, ask_startds=False).slots_if_any(notes)
        inventory = inventory_of(slots) if slots else None
    leases = sources.leases_to_count(options.leases_of(arguments), notes)
    review = CapacityReview(grouping, period, inventory, leases, before)
    coverage = read_through(history, review, extra=grouping.attributes)
    table = review.table(coverage)
    statement = f"{coverage.statement()} {review.statement()}".strip()
    if arguments.form != "text" or not table.rows:
        print_report(table, arguments.form, statement, coverage)
        return 0
    warn([*coverage.gaps, *notes])
    for part in narrow_tables(review, table):
        print(f"{printable(part.title)}\n")
        write_table(part, "text")
        print()
    print("Conclusions\n")
    for name, verdict, reasons in conclusions(review, table):
        print_item(f"{name}: {verdict}. {reasons}")
    print_item(f"The rules. {RULES}")
    print(f"\n{printable(statement)}")
    return 0
