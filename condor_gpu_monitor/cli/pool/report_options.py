"""The options that `report` and `lease` share, and what they open."""

from __future__ import annotations

import argparse
import math
import os
import time
from collections.abc import Callable

from condor_gpu_monitor.cli.pool.report_output import warn
from condor_gpu_monitor.common.archive_folder import ARCHIVE_KNOB, configured_archive
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.cells import read_number
from condor_gpu_monitor.common.inputs.times import parse_duration, parse_second, show_time
from condor_gpu_monitor.leases.database import DEFAULT_LEASES, reading
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.ads.classads import Constraint
from condor_gpu_monitor.pool.ads.queries import Pool, knob
from condor_gpu_monitor.pool.archive import store
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.billing.rates_file import GRAMS, read_rates
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.inventory import GpuInventory, read_inventory
from condor_gpu_monitor.pool.reports.grouping import KEYS, Grouping
from condor_gpu_monitor.pool.reports.sources import Sources


def add_action(
    actions: argparse._SubParsersAction[argparse.ArgumentParser],
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int],
    *option_groups: Callable[[argparse.ArgumentParser], None],
) -> argparse.ArgumentParser:
    parser = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(run=run, name=[], history_file=[], constraint=[], since=None, until=None, form="text")
    parser.set_defaults(archive=None, no_archive=False)
    for add_options in option_groups:
        add_options(parser)
    return parser


def duration(text: str) -> float:
    try:
        return parse_duration("0s" if text == "0" else text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _timeout(text: str) -> float:
    seconds = duration(f"{text}s" if text[-1:].isdigit() else text)
    if seconds <= 0:
        raise argparse.ArgumentTypeError("it must be above 0")
    return seconds


def pool_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pool", "-pool", metavar="HOST", help="the collector (default: this machine's)")
    parser.add_argument(
        "--timeout",
        type=_timeout,
        default=300,
        metavar="SECONDS",
        help="give up on a silent daemon (default: 300)",
    )


def source_options(parser: argparse.ArgumentParser) -> None:
    pool_options(parser)
    parser.add_argument(
        "--name", "-name", action="append", metavar="SCHEDD", help="only this schedd; repeatable"
    )
    parser.add_argument(
        "--history-file",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="read these history and epoch files instead of a pool; - is standard input",
    )
    archive_option(parser)
    parser.add_argument("--no-archive", action="store_true", help="read only the pool's own history")


def archive_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--archive", metavar="DIR", help=f"the archive (default: {ARCHIVE_KNOB}, if it has one)"
    )


def period_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", "-since", metavar="TIME", help="a date, a time, or a time ago such as 30d")
    parser.add_argument("--until", "-until", metavar="TIME", help="the period's end; a date means its 00:00")


def job_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that select the jobs of a report."""
    source_options(parser)
    period_options(parser)
    parser.add_argument(
        "--constraint",
        "-constraint",
        action="append",
        metavar="EXPR",
        help="only the jobs for which this is true",
    )


def json_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", "-json", dest="form", action="store_const", const="json", help="print JSON")


def form_options(parser: argparse.ArgumentParser, parquet: bool = False) -> None:
    forms = parser.add_mutually_exclusive_group()
    json_option(forms)
    forms.add_argument("--csv", "-csv", dest="form", action="store_const", const="csv", help="print CSV")
    if parquet:
        forms.add_argument("--parquet", metavar="FILE", help="write a Parquet file")


def leases_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--leases",
        metavar="FILE",
        help=f"the lease database (default: GPU_MONITOR_LEASES, or {DEFAULT_LEASES})",
    )


def rates_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rates", metavar="FILE", help="the prices, as CSV (default: GPU_MONITOR_RATES)")


def _depth(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text[:9])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text[:9])


def _keys(text: str) -> str:
    try:
        Grouping([text])
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def grouping_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.set_defaults(default_key=default)
    parser.add_argument(
        "--by",
        action="append",
        type=_keys,
        metavar="KEY",
        help=f"a row for each of {{{','.join(KEYS)}}} or of a job attribute; repeat it, or use commas "
        f"(default: {default})",
    )
    roll_up_option(parser)


def roll_up_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--roll-up",
        nargs="?",
        type=_depth,
        const=1,
        metavar="DEPTH",
        help="count subgroups as their parent groups, keeping DEPTH parts of each name (default: 1)",
    )


def payer_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--payer",
        choices=["owner", "group", "project"],
        help="whose free hours, tiers and invoices they are (default: the first such key of --by, or owner)",
    )


def bill_options(parser: argparse.ArgumentParser) -> None:
    rates_option(parser)
    grouping_options(parser, "owner")
    payer_option(parser)
    parser.add_argument("--grams-per-kwh", metavar="GRAMS", help="show the energy's CO2 at this figure")
    parser.add_argument("--allow-partial", action="store_true", help="bill even where the history has a gap")


def inventory_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inventory",
        metavar="FILE",
        help="the installed GPUs, as CSV (default: GPU_MONITOR_INVENTORY, or else the collector's)",
    )


def pool_of(arguments: argparse.Namespace) -> Pool:
    return Pool(arguments.pool, arguments.name, arguments.timeout)


def period_of(arguments: argparse.Namespace, now: float) -> Period:
    since = -math.inf if arguments.since is None else parse_second(arguments.since, now)
    until = math.inf if arguments.until is None else parse_second(arguments.until, now)
    if since >= until:
        raise UserError(f"--since, {show_time(since)}, is not before --until, {show_time(until)}")
    return Period(since, until)


def sources_of(arguments: argparse.Namespace, both: bool = False, ask_startds: bool = True) -> Sources:
    """The sources of ads that the options name. `both` allows --pool beside --history-file."""
    if arguments.history_file and arguments.pool and not both:
        raise UserError("give either --history-file or --pool")
    constraint = Constraint(arguments.constraint) if arguments.constraint else None
    pool = pool_of(arguments)
    return Sources(pool, arguments.history_file, constraint, ask_startds, *_archive_to_read(arguments, pool))


def archive_folder(arguments: argparse.Namespace) -> str:
    """The archive's folder, whether or not there is one yet."""
    folder = arguments.archive or configured_archive(knob)
    if not folder:
        raise UserError("this machine has no HTCondor, so give the archive's folder with --archive DIR")
    return os.path.abspath(folder)


def _archive_to_read(arguments: argparse.Namespace, pool: Pool) -> tuple[str | None, bool]:
    """The folder of the archive that a report reads, if any, and whether it asks the pool too."""
    folder = arguments.archive or configured_archive(knob)
    if not folder or arguments.history_file or arguments.no_archive:
        return None, True
    if arguments.archive:
        # It may be a copy of another pool's.
        its_pool = store.read_manifest(folder).pool
        return folder, bool(arguments.pool or (its_pool and its_pool == pool.label))
    if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):
        warn([f"you may not read the archive {folder}, so only the pool's own history is read"])
    is_ours = not arguments.pool or arguments.pool == knob("COLLECTOR_HOST")
    if store.exists(folder) and (is_ours or arguments.pool == store.read_manifest(folder).pool):
        return folder, bool(pool.label)
    return None, True


def grouping_of(arguments: argparse.Namespace) -> Grouping:
    return Grouping(arguments.by or [arguments.default_key], arguments.roll_up)


def inventory_of(arguments: argparse.Namespace) -> GpuInventory | None:
    path = arguments.inventory or knob("GPU_MONITOR_INVENTORY")
    return read_inventory(path, time.time()) if path else None


def leases_path(arguments: argparse.Namespace) -> str:
    return arguments.leases or knob("GPU_MONITOR_LEASES") or DEFAULT_LEASES


def leases_of(arguments: argparse.Namespace, withdrawn: bool = False) -> list[Lease]:
    """Read the leases that the options name.

    A mistyped path is an error, so that a bill never takes it for "no leases".
    """
    if arguments.leases and not os.path.exists(arguments.leases):
        raise UserError(f"the lease database {arguments.leases} does not exist")
    path = leases_path(arguments)
    if path != DEFAULT_LEASES and not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        warn([f"there are no leases, since the folder of GPU_MONITOR_LEASES = {path} does not exist"])
    with reading(path) as database:
        return database.leases(withdrawn=withdrawn)


def rates_of(arguments: argparse.Namespace) -> Rates | None:
    path = arguments.rates or knob("GPU_MONITOR_RATES")
    if not path:
        return None
    now, grams = time.time(), getattr(arguments, "grams_per_kwh", None)
    figure = None if grams is None else read_number("--grams-per-kwh", grams, GRAMS)
    return read_rates(path, min(now, period_of(arguments, now).until - 1), figure)
