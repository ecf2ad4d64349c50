"""`report`: the list of reports."""

from __future__ import annotations

import argparse
from importlib import import_module

from condor_gpu_monitor.cli.pool.report_options import add_action

# Each names a module `cli.report_NAME` that has `add_arguments(parser)` and `run(arguments) -> int`.
REPORTS = {
    "job": "a job's or a sweep's use of its GPUs, with advice, or a live watch",
    "usage": "GPU-hours allocated, used, idle and unmeasured",
    "runs": "one row for each run, as a table, CSV, JSON or Parquet",
    "hours": "a cause and an owner for every installed GPU-hour",
    "idle": "GPUs that are held and idle, now or over a period",
    "pool": "every GPU node now: its GPUs that are busy, idle, free or sick, and its monitor",
    "leases": "each lease beside the use of its GPUs",
    "cost": "a bill for used, idle and reserved time, and invoices",
    "capacity": "installed GPUs beside the demand for them: which are short, and which wasted",
    "policy": "the jobs that the idle policy would have held, replayed over past runs",
    "html": "one page on the pool or on a job",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reports = parser.add_subparsers(metavar="REPORT", dest="report", required=True)
    for name, summary in REPORTS.items():
        module = import_module(f"{__package__}.report_{name}")
        add_action(reports, name, summary, module.run, module.add_arguments)


def run(arguments: argparse.Namespace) -> int:
    code: int = arguments.run(arguments)
    return code
