"""`report job`."""

from __future__ import annotations

import argparse
import sys
import textwrap

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_item, print_json, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.columns import Row, Table
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import as_text, write_table
from condor_gpu_monitor.pool.reports.job import drawing, sweep_views
from condor_gpu_monitor.pool.reports.job import report as job
from condor_gpu_monitor.pool.reports.job.gather import Search
from condor_gpu_monitor.pool.reports.job.selection import Wanted
from condor_gpu_monitor.pool.reports.job.watch import NotQueued

BAR_WIDTH = 30
SHORTEST_INTERVAL = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.source_options(parser)
    options.form_options(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "id",
        nargs="?",
        metavar="ID",
        help="CLUSTER.PROC, a GlobalJobId, a cluster, a DAG's cluster or a batch name "
        "(default: your jobs in the queue, as they are now)",
    )
    which.add_argument("--batch", metavar="NAME", help="a batch name, even one that looks like an id")
    parser.add_argument("--owner", metavar="USER", help="only this owner's jobs")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--timeline", action="store_true", help="print the steps of one job's latest run")
    view.add_argument("--watch", action="store_true", help="follow the jobs until they end")
    parser.add_argument(
        "--interval",
        type=_interval,
        default=10,
        metavar="SECONDS",
        help="the time between the watch's looks (default: 10)",
    )


def _interval(text: str) -> float:
    seconds = options.duration(f"{text}s" if text[-1:].isdigit() else text)
    if not SHORTEST_INTERVAL <= seconds <= 86400:
        raise argparse.ArgumentTypeError(f"it must be from {SHORTEST_INTERVAL} s to a day")
    return seconds


def run(arguments: argparse.Namespace) -> int:
    word = arguments.id if arguments.batch is None else arguments.batch
    if word == "":
        raise UserError("'' is not a job id such as 1234.0, nor the name of a batch")
    wanted = Wanted.named(word, arguments.id is None, arguments.owner) if word else None
    if arguments.timeline and not wanted:
        raise UserError("--timeline needs a job's id, such as 1234.0")
    if arguments.watch or not wanted:
        # Other reports need not wait for rich to load.
        from condor_gpu_monitor.cli.pool.report_job_watch import watch

        try:
            return watch(arguments, wanted)
        except NotQueued as error:
            if arguments.form != "text" or not wanted:
                raise
            warn([f"{error}, so the history is read"])
    search = Search(options.sources_of(arguments, both=True), wanted)
    if arguments.timeline:
        return _print_timeline(search, arguments.form)
    sweep = search.sweep() if search.is_sweep or arguments.form == "csv" else None
    first = search.first_job() if arguments.form == "json" or not sweep else job.JobReport()
    warn(search.notes)
    if arguments.form == "json":
        # Scripts that give a cluster have always had its first job.
        print_json({**first, **({"Sweep": sweep} if sweep else {})})
    elif not sweep:
        print_job(first)
    elif arguments.form == "csv":
        write_table(sweep_views.each_job(sweep), "csv")
    else:
        print_sweep(sweep)
    return 0


def _print_timeline(search: Search, form: str) -> int:
    report = search.first_job()
    if search.is_sweep:
        raise UserError(f"--timeline is for one job: name one, such as {report['JobId']}")
    if not (report.timeline or report.warnings):
        why = "its latest run was not measured, or its node keeps none"
        search.notes.append(f"job {report['JobId']} has no timeline: {why}")
    warn(search.notes)
    write_table(drawing.timeline_table(report.timeline), form)
    return 0


def print_sweep(sweep: Row) -> None:
    print(printable(sweep_views.title(sweep)))
    for label, value in sweep_views.facts(sweep):
        print(f"  {label:<13}{printable(value)}")
    _print_tables(sweep_views.spread(sweep), sweep_views.standing_out(sweep))
    print("\nAdvice")
    for advice in sweep["Advice"]:
        print_item(advice["Text"])
    if sweep["Submit"]:
        print("\nSubmit lines that would fit them all", *sweep["Submit"], sep="\n    ")
    _print_tables(sweep_views.matches(sweep))
    if sweep["Matches"] and not any(kind["Matching"] for kind in sweep["Matches"]):
        print("  None matches. Submit the largest jobs apart from the rest.")


def _print_tables(*tables: Table) -> None:
    for table in tables:
        if table.rows:
            print(f"\n{table.title}\n{textwrap.indent(as_text(table), '  ')}")


def print_job(report: job.JobReport) -> None:
    print(
        printable(f"Job {report['JobId']}" + (f" ({report['GlobalJobId']})" if report["GlobalJobId"] else ""))
    )
    for label, value in job.facts(report):
        print(f"  {label:<13}{printable(value)}")
    bars = job.bars(report)
    if bars:
        print("\nLatest run")
    for bar in bars:
        filled = "" if bar.part is None else "#" * round(bar.part * BAR_WIDTH)
        drawn = "" if bar.part is None else f"[{filled:.<{BAR_WIDTH}}] "
        print(f"  {bar.label:<13}{drawn}{bar.text}")
    if report.timeline and (chart := drawing.draw(report.timeline, sys.stdout.encoding)):
        print("\nIts timeline", *chart, sep="\n  ")
    _print_tables(*job.tables(report))
    print("\nAdvice")
    for advice in report["Advice"]:
        print_item(advice["Text"])
        if advice["Submit"]:
            print(f"        {advice['Submit']}")
