"""`report runs`: one row for each run."""

from __future__ import annotations

import argparse
import re
import sys
import time
from typing import cast

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report, save, warn
from condor_gpu_monitor.common.tables.columns import Row, Table
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.reports.grouping import Grouping
from condor_gpu_monitor.pool.reports.runs import RunRows


def _attribute(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII):
        raise argparse.ArgumentTypeError(f"{name!r} is not an attribute's name")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.rates_option(parser)
    options.payer_option(parser)
    options.roll_up_option(parser)
    options.form_options(parser, parquet=True)
    parser.add_argument(
        "--attribute",
        action="append",
        default=[],
        type=_attribute,
        metavar="NAME",
        help="add this job attribute, as text; repeatable",
    )


def run(arguments: argparse.Namespace) -> int:
    now, rates, sources = time.time(), options.rates_of(arguments), options.sources_of(arguments)
    history = sources.history(options.period_of(arguments, now))
    coverage, attributes = history.coverage, list({it.lower(): it for it in arguments.attribute}.values())
    leases, cuts = options.leases_of(arguments), rates.changes if rates else ()
    with allocation_table(history, leases, attributes=attributes, cuts=cuts, charges=bool(rates)) as table:
        rows = RunRows(table, rates, *Grouping([arguments.payer or "owner"], arguments.roll_up).sql(table))
        if arguments.parquet:
            save(arguments.parquet, rows.as_parquet())
            warn([*coverage.gaps, *coverage.notes])
            print(printable(f"{coverage.statement()} Wrote {arguments.parquet}."), file=sys.stderr)
        else:
            # CSV and JSON are written as the rows come.
            listed = list(rows) if arguments.form == "text" else cast(list[Row], rows)
            runs = Table("Runs", rows.columns, listed, when_empty="No job held a GPU.")
            print_report(runs, arguments.form, coverage.statement(), coverage)
    return 0
