"""`report capacity`: whether the pool has too few GPUs or too many."""

from __future__ import annotations

import argparse
import math
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_item, print_report, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import write_table
from condor_gpu_monitor.pool.allocation.database import no_room
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.figures import PeriodFigures
from condor_gpu_monitor.pool.reports.capacity.inventory import GpuInventory, inventory_of
from condor_gpu_monitor.pool.reports.capacity.matching import Spellings
from condor_gpu_monitor.pool.reports.capacity.report import CapacityReport, period_before
from condor_gpu_monitor.pool.reports.capacity.verdict import RULES
from condor_gpu_monitor.pool.reports.hours.table import hours_table
from condor_gpu_monitor.pool.reports.sources import Sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.inventory_option(parser)
    options.form_options(parser)
    options.grouping_options(parser, "model")
    parser.add_argument("--compare", action="store_true", help="show the period before beside this one")


def run(arguments: argparse.Namespace) -> int:
    now = time.time()
    period, grouping, earlier = options.period_of(arguments, now), options.grouping_of(arguments), None
    if arguments.compare:
        if not -math.inf < period.since < now or {"day", "month"} & set(grouping.names):
            raise UserError("--compare needs a --since in the past, and no --by day or month")
        earlier = period_before(
            period if math.isfinite(period.until) else Period(period.since, math.ceil(now))
        )
    # Beside files, --pool names the collector that knows the installed GPUs.
    sources = options.sources_of(arguments, both=True)
    sheet, notes = options.inventory_of(arguments), list[str]()
    leases, spellings = sources.leases_to_count(options.leases_of(arguments), notes), Spellings()

    @cache
    def inventory() -> GpuInventory | None:
        if sheet or not (sources.pool.label and sources.has_pool):
            return sheet
        slots = Sources(sources.pool, ask_startds=False).slots_if_any(notes)
        return inventory_of(slots) if slots else None

    def read(sources: Sources, period: Period) -> PeriodFigures:
        if not sources.archive:
            with allocation_table(
                sources.history(period), leases, now=now, **grouping.table_options
            ) as table:
                return PeriodFigures(table, grouping, inventory(), spellings)
        with hours_table(sources, period, leases, sheet, now=now, **grouping.table_options) as found:
            return PeriodFigures(found, grouping, sheet if found.is_sampled else inventory(), spellings)

    with _rereadable(sources) if earlier else nullcontext(sources) as sources:
        figures, before = read(sources, period), read(sources, earlier) if earlier else None
    report, coverage = CapacityReport(figures, before), figures.coverage
    coverage.notes += notes
    statement = f"{coverage.statement()} {report.statement()}".strip()
    if arguments.form != "text" or not report.table.rows:
        print_report(report.table, arguments.form, statement, coverage)
        return 0
    warn([*coverage.gaps, *coverage.notes])
    for part in report.narrow_tables():
        print(f"{printable(part.title)}\n")
        write_table(part, "text")
        print()
    print("Conclusions\n")
    for name, verdict, reasons in report.conclusions():
        print_item(f"{name}: {verdict}. {reasons}")
    print_item(f"The rules. {RULES}")
    print(f"\n{printable(statement)}")
    return 0


@contextmanager
def _rereadable(sources: Sources) -> Iterator[Sources]:
    """The sources with a temporary copy in place of each pipe, since each period reads the files itself."""
    with ExitStack() as cleanup:
        files = list(dict.fromkeys(sources.files))
        for number, path in enumerate(files):
            if path == "-" or Path(path).is_fifo():
                try:
                    copy = cleanup.enter_context(NamedTemporaryFile(prefix="piped-history-"))
                    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as pipe:
                        shutil.copyfileobj(pipe, copy)
                    copy.flush()
                except OSError as error:
                    raise no_room(error.strerror) from None
                files[number] = copy.name
        yield sources._replace(files=files)
