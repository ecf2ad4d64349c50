"""`samples`: this node's GPU history."""

from __future__ import annotations

import argparse
import sys
import time

from condor_gpu_monitor.cli.node import samples_output as output
from condor_gpu_monitor.cli.node.state_dir import add_state_dir_option, state_dir
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import parse_time
from condor_gpu_monitor.common.model import METRICS
from condor_gpu_monitor.node.store.history import open_history
from condor_gpu_monitor.node.store.queries import SampleSelection
from condor_gpu_monitor.node.store.schema import HOURS, MINUTES, SAMPLES, Tier

_STEPS = {"5s": SAMPLES, "1m": MINUTES, "1h": HOURS}
_TABLE_METRICS = ["utilization", "memory_used", "power", "temperature"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Metrics: {', '.join(METRICS)}."
    parser.add_argument(
        "--since",
        metavar="TIME",
        help="such as 2h, yesterday or 2025-06-02T14:30 (default: an hour before --until, or all of a --job)",
    )
    parser.add_argument("--until", metavar="TIME", help="(default: now)")
    for flag, text in (
        ("--gpu", "an index, a UUID, a PCI address or HTCondor's id"),
        ("--job", "a job's id, cluster or global id: only its GPUs, while it ran"),
        ("--metric", "a name from the list below, or all"),
    ):
        parser.add_argument(flag, action="append", default=[], help=f"{text}; repeat it, or use commas")
    parser.add_argument("--step", choices=_STEPS, help="a row's length (default: by the range's length)")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--summary", action="store_true", help="show each metric's latest, mean and peak")
    view.add_argument("--peaks", action="store_true", help="show each row's peaks in place of its means")
    view.add_argument("--runs", action="store_true", help="list finished runs, with their own figures")
    formats = parser.add_mutually_exclusive_group()
    for name in "csv", "json":
        formats.add_argument(
            f"--{name}",
            f"-{name}",
            dest="format",
            action="store_const",
            const=name,
            help=f"print {name.upper()}",
        )
    parser.set_defaults(format="table")
    add_state_dir_option(parser)


def run(arguments: argparse.Namespace) -> int:
    gpus, jobs = _split(arguments.gpu, "--gpu"), _split(arguments.job, "--job")
    metrics = _metrics(_split(arguments.metric, "--metric"))
    after, until = _range(arguments, whole=bool(jobs))
    if (arguments.step and arguments.summary) or (arguments.runs and (arguments.step or metrics)):
        raise UserError("--summary takes no --step, and --runs takes no --step or --metric")
    with open_history(state_dir(arguments)) as history:
        selection = SampleSelection(history, after, until, gpus, jobs)
        if arguments.runs:
            count = output.print_runs(selection.runs(), arguments.format)
        elif arguments.summary:
            summaries = selection.summaries(metrics or list(METRICS))
            if arguments.format == "table" and not metrics:
                shown = {*_TABLE_METRICS, *(entry.metric for entry in summaries if entry.measured_seconds)}
                summaries = [entry for entry in summaries if entry.metric in shown]
            count = output.print_summaries(summaries, arguments.format)
        else:
            metrics = metrics or (_TABLE_METRICS if arguments.format == "table" else list(METRICS))
            lines = selection.lines(_step(arguments.step, selection), metrics, peaks=arguments.peaks)
            count = output.print_lines(lines, metrics, arguments.format)
        sys.stdout.flush()
        for note in _notes(selection, count, history.latest, runs=arguments.runs):
            print(note, file=sys.stderr)
    return 0


def _split(values: list[str], flag: str) -> list[str]:
    items = [item.strip() for value in values for item in value.split(",")]
    if not all(items):
        raise UserError(f"{flag} has an empty value")
    return list(dict.fromkeys(items))


def _metrics(names: list[str]) -> list[str]:
    for name in names:
        if name not in (*METRICS, "all"):
            raise UserError(f"there is no metric {name!r}; choose from {', '.join(METRICS)}")
    return list(METRICS) if "all" in names else names


def _range(arguments: argparse.Namespace, *, whole: bool) -> tuple[int, int]:
    now = time.time()
    until = round(1000 * (now if arguments.until is None else parse_time(arguments.until, now)))
    if arguments.since is None:
        return 0 if whole else max(0, until - HOURS.period), until
    after = round(1000 * parse_time(arguments.since, now))
    if after >= until:
        raise UserError(f"--since is not before --until: {_words(after, until)}")
    return after, until


def _step(chosen: str | None, selection: SampleSelection) -> Tier:
    if chosen:
        return _STEPS[chosen]
    hours = selection.length / HOURS.period
    return SAMPLES if hours <= 2 else MINUTES if hours <= 48 else HOURS


def _words(after: int, until: int) -> str:
    end = f"to {output.local_time(until / 1000)}"
    return f"from {output.local_time(after / 1000)} {end}" if after else f"up {end}"


def _notes(selection: SampleSelection, count: int, latest: int, *, runs: bool) -> list[str]:
    if not count:
        last = f" The store's latest sample is of {output.local_time(latest / 1000)}." if latest else ""
        hint = " A short run may have none, and still be in --runs." if selection.jobs and not runs else ""
        return [f"No {'finished runs' if runs else 'samples'} match {_words(*selection.asked)}.{last}{hint}"]
    notes = []
    if not runs and (selection.after, selection.until) != selection.asked:
        covered = _words(selection.after, selection.until)
        notes.append(f"Only coarser rows are kept of that time, so this runs {covered}.")
    if not runs and selection.shared:
        notes.append(
            "Other jobs shared a GPU, and these are the whole GPU's figures. --runs has each job's own."
        )
    return notes
