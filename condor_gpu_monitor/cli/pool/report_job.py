"""`report job`: the figures of a job or a sweep, with advice."""

from __future__ import annotations

import argparse
import sys
import textwrap
from contextlib import ExitStack
from typing import cast

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_item, print_json, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.columns import Column, Row, Table
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import as_text, json_encoder, write_json, write_table
from condor_gpu_monitor.pool.reports.job import drawing, sweep_views
from condor_gpu_monitor.pool.reports.job import report as job
from condor_gpu_monitor.pool.reports.job.gather import JobSearch
from condor_gpu_monitor.pool.reports.job.selection import Wanted
from condor_gpu_monitor.pool.reports.job.sweep import JOB_FIELDS, Sweep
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
        help="the time between the watch's polls (default: 10)",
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
    with ExitStack() as cleanup:
        search = JobSearch(options.sources_of(arguments, both=True), wanted, cleanup)
        (_print_timeline if arguments.timeline else _print_report)(search, arguments.form)
    return 0


def _print_report(search: JobSearch, form: str) -> None:
    sweep = search.sweep() if search.is_sweep or form == "csv" else None
    first = search.first_job() if form == "json" or not sweep else job.JobReport()
    warn(dict.fromkeys(search.notes))
    if not sweep:
        (print_json if form == "json" else print_job)(first)
    elif form == "json":
        # Scripts that give a cluster have always had its first job. The rows are written as they are read.
        document = json_encoder(indent=2).encode({**first, "Sweep": {**sweep.summary, "Jobs": []}})
        head, _, tail = document.rpartition("[]")
        print(head, end="")
        write_json(sweep.rows())
        print(tail.lstrip("\n"))
    elif form == "csv":
        rows = cast("list[Row]", sweep.rows())
        write_table(Table("", [Column(field) for field in JOB_FIELDS], rows), "csv")
    else:
        print_sweep(sweep)


def _print_timeline(search: JobSearch, form: str) -> None:
    report = search.first_job()
    if search.is_sweep:
        raise UserError(f"--timeline is for one job: name one, such as {report['JobId']}")
    if not (report.timeline or report.warnings):
        why = "its latest run was not measured, or its node keeps none"
        search.notes.append(f"job {report['JobId']} has no timeline: {why}")
    warn(search.notes)
    write_table(drawing.timeline_table(report.timeline), form)


def print_sweep(sweep: Sweep) -> None:
    summary = sweep.summary
    _print_facts(sweep_views.title(summary), sweep_views.facts(sweep))
    _print_tables(sweep_views.spread(summary), sweep_views.standing_out(sweep))
    _print_advice(summary["Advice"])
    if summary["Submit"]:
        print("\nSubmit lines that would fit them all", *summary["Submit"], sep="\n    ")
    _print_tables(sweep_views.matches(summary))
    if summary["Matches"] and not any(kind["Matching"] for kind in summary["Matches"]):
        print("  None matches. Submit the largest jobs apart from the rest.")


def _print_facts(title: str, facts: list[tuple[str, str]]) -> None:
    print(printable(title), *(f"  {label:<13}{printable(value)}" for label, value in facts), sep="\n")


def _print_advice(advice: list[Row]) -> None:
    print("\nAdvice")
    for item in advice:
        print_item(item["Text"])
        if item.get("Submit"):
            print(f"        {item['Submit']}")


def _print_tables(*tables: Table) -> None:
    for table in tables:
        if table.rows:
            print(f"\n{table.title}\n{textwrap.indent(as_text(table), '  ')}")


def print_job(report: job.JobReport) -> None:
    global_id = f" ({report['GlobalJobId']})" if report["GlobalJobId"] else ""
    _print_facts(f"Job {report['JobId']}{global_id}", job.facts(report))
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
    _print_advice(report["Advice"])
