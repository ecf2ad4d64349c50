"""`report job --watch`, and `report job` with no id."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator

from rich import table as rich_table
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.users import person
from condor_gpu_monitor.common.tables.columns import Column, Table
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import as_text, json_encoder, write_table
from condor_gpu_monitor.pool.reports.job import watch_views as views
from condor_gpu_monitor.pool.reports.job.current import FIELDS
from condor_gpu_monitor.pool.reports.job.selection import Wanted
from condor_gpu_monitor.pool.reports.job.watch import Watch, WatchPoll

# A poll that took long was much work for the daemons, so the pause after it is this many times as long.
REST, LONGEST_REST = 3, 60
GAP = 2


def watch(arguments: argparse.Namespace, wanted: Wanted | None) -> int:
    if arguments.history_file:
        raise UserError(
            "--watch reads the queue, not files" if arguments.watch else "give a job's id or a batch name"
        )
    if arguments.watch and arguments.form == "csv":
        raise UserError("--watch prints text, or with --json a line for each poll")
    jobs = Watch(options.pool_of(arguments), wanted, arguments.owner or person())
    polls = _polls(jobs, arguments.interval) if arguments.watch else iter([jobs.poll(time.time())])
    console = Console(markup=False, highlight=False, emoji=False)
    if arguments.form != "text":
        for poll in polls:
            _print_data(poll, arguments.form, arguments.watch)
    elif not sys.stdout.isatty() or console.is_dumb_terminal:
        for poll in polls:
            _print_plain(poll, arguments.watch)
    elif not arguments.watch:
        console.print(Frame(next(polls), is_whole=True))
    else:
        # No thread may draw while a query forks.
        with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
            console.show_cursor()  # A signal that ends or stops us would leave it hidden.
            for poll in polls:
                live.update(Frame(poll), refresh=True)
    return 0


def _polls(jobs: Watch, interval: float) -> Iterator[WatchPoll]:
    while True:
        began = time.monotonic()
        poll = jobs.poll(time.time())
        yield poll
        if poll.is_last:
            return
        time.sleep(max(interval, min(REST * (time.monotonic() - began), LONGEST_REST)))


def _print_data(poll: WatchPoll, form: str, is_one_of_many: bool) -> None:
    warn(poll.notes)
    if not is_one_of_many:
        write_table(Table("", [Column(field) for field in FIELDS], poll.running), form)
        return
    running = [{field: row[field] for field in FIELDS} for row in poll.running]
    counts = {"Waiting": poll.waiting, "Held": poll.held, "Ended": poll.ended}
    line = json_encoder(indent=None).encode({"Time": int(poll.time), **counts, "Running": running})
    print(line, flush=True)


def _print_plain(poll: WatchPoll, is_one_of_many: bool) -> None:
    table = views.table(poll, "ascii")
    rows = [as_text(table)] if table.rows else []
    below = map(printable, [*views.alerts(poll), *views.remarks(poll)])
    print(views.heading(poll), *rows, *below, sep="\n", end="\n\n" if is_one_of_many else "\n", flush=True)


class Frame:
    """Renders one poll to fit the terminal. A job's own text is passed as `Text`, so it is never markup."""

    def __init__(self, poll: WatchPoll, is_whole: bool = False) -> None:
        self._poll, self._is_whole = poll, is_whole

    def __rich_console__(self, console: Console, space: ConsoleOptions) -> RenderResult:
        poll = self._poll
        above = [Text(views.heading(poll), "bold")]
        below = [Text(printable(line), "bold red") for line in views.alerts(poll)]
        below += [Text(printable(line), "dim") for line in views.remarks(poll)]
        table = views.table(poll, console.encoding)
        rows = table.rows
        # The table's header, and the line on which the cursor ends.
        room = console.height - 2 - sum(len(text.wrap(console, space.max_width)) for text in above + below)
        if len(rows) > room and not self._is_whole:
            rows = rows[: max(room - 1, 1)]
            below.insert(0, Text(f"and {len(table.rows) - len(rows):,} more", "dim"))
        yield from above
        if rows:
            yield _drawn(table._replace(rows=rows), space.max_width)
        yield from below


def _drawn(table: Table, width: int) -> rich_table.Table:
    columns = {column.field: column for column in table.shown}
    cells = {field: [printable(column.text(row)) for row in table.rows] for field, column in columns.items()}
    widths = {field: max(map(cell_len, [str(columns[field].title), *cells[field]])) for field in columns}
    for field in views.FIRST_TO_GO:
        if sum(widths.values()) + GAP * (len(widths) - 1) > width:
            widths.pop(field, None)
    drawn = rich_table.Table(box=None, padding=(0, GAP // 2), pad_edge=False, header_style="dim")
    for field in widths:
        column = columns[field]
        drawn.add_column(Text(str(column.title)), justify="right" if column.numeric else "left", no_wrap=True)
    for number, row in enumerate(table.rows):
        style = "red" if row["Marked"] or row["Errors"] else "yellow" if row["IdleSeconds"] else None
        drawn.add_row(*(Text(cells[field][number]) for field in widths), style=style)
    return drawn
