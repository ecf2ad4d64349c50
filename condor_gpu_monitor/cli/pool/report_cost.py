"""`report cost`: a bill, its invoices, closing it, and what changed afterwards."""

from __future__ import annotations

import argparse
import math
import os
import time
from contextlib import nullcontext

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report, save, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import make_folders
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import money
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.billing.changes import Changes, outstanding
from condor_gpu_monitor.pool.billing.closed import ClosedBill, ClosedBills
from condor_gpu_monitor.pool.billing.cost import Bill, payer_among, refuse_gaps
from condor_gpu_monitor.pool.billing.invoice import ZERO, IssuedBill, add_appendices, issue
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.grouping import Grouping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.bill_options(parser)
    options.form_options(parser)
    parser.add_argument("--invoice", action="store_true", help="show each line's quantity, rate and amount")
    parser.add_argument("--invoice-dir", metavar="FOLDER", help="write an HTML invoice for each payer there")
    closing = parser.add_argument_group("closed bills, which are kept in the archive")
    modes = closing.add_mutually_exclusive_group()
    modes.add_argument("--close", action="store_true", help="fix this period's bill for good")
    modes.add_argument("--changes", action="store_true", help="list what changed since the period was closed")
    modes.add_argument("--recompute", action="store_true", help="bill the period as if it were not closed")
    closing.add_argument(
        "--carry-over",
        action="store_true",
        help="add the changes to earlier closed bills, as lines of their own",
    )


def run(arguments: argparse.Namespace) -> int:
    period = options.period_of(arguments, time.time())
    archive = arguments.archive or options.sources_of(arguments).archive
    bills = ClosedBills(archive) if archive else None
    if arguments.close or arguments.changes or arguments.carry_over:
        _check_closing(arguments, period, bills)
    with bills.locked() if bills and arguments.close else nullcontext():
        closed = bills.of(period) if bills and not arguments.recompute else None
        if bills and closed and asks_for(closed.bill, arguments):
            _print_closed(arguments, bills, closed)
        elif closed and (arguments.close or arguments.changes):
            raise UserError(f"{closed.bill.name} is already closed, by {closed.bill.grouping.title}")
        elif arguments.changes:
            raise UserError("no closed bill has this period")
        else:
            _bill(arguments, period, bills, closed.read_rates() if closed else None)
    return 0


def _check_closing(arguments: argparse.Namespace, period: Period, bills: ClosedBills | None) -> None:
    if not bills:
        raise UserError("closed bills are kept in the archive: give --archive FOLDER")
    if arguments.constraint or arguments.name:
        raise UserError("a closed bill has all of a period's jobs, so give no -constraint or --name")
    if not all(map(math.isfinite, period)):
        raise UserError("give the bill's period with --since and --until")
    if arguments.close and period.until > time.time():
        raise UserError(f"the period can't be closed before it ends, at {show_time(period.until)}")


def _grouping_of(arguments: argparse.Namespace, with_payer: bool) -> tuple[Grouping, str]:
    grouping = options.grouping_of(arguments)
    payer = arguments.payer or payer_among(grouping)
    return Grouping([payer] * with_payer + grouping.names, grouping.depth), payer


def asks_for(closed: IssuedBill, arguments: argparse.Namespace) -> bool:
    """Whether the options name no other jobs or rows than the closed bill has."""
    grouping, payer = _grouping_of(arguments, with_payer=True)
    return (
        not (arguments.constraint or arguments.name)
        and (not arguments.by or (grouping.names, payer) == (closed.by, closed.payer))
        and arguments.payer in (None, closed.payer)
        and arguments.roll_up in (None, closed.roll_up)
    )


def _all_leases(arguments: argparse.Namespace) -> list[Lease]:
    return options.leases_of(arguments, withdrawn=True)


def _bill(
    arguments: argparse.Namespace, period: Period, bills: ClosedBills | None, closed_rates: Rates | None
) -> None:
    """Works out a bill, and prints or closes it."""
    rates = closed_rates if closed_rates and not arguments.rates else options.rates_of(arguments)
    if not rates:
        raise UserError("a bill needs prices: give --rates FILE, a CSV with the columns Model and PerHour")
    has_appendices = arguments.invoice_dir or arguments.close
    grouping, payer = _grouping_of(arguments, bool(has_appendices or arguments.carry_over))
    bill, sources = Bill(grouping, period, rates, payer), options.sources_of(arguments)
    history = sources.history(period)
    coverage, adjustments = history.coverage, []
    if bills and (names := ", ".join(bills.overlapping(period))):
        if arguments.close:
            raise UserError(f"the period overlaps the closed bill {names}")
        coverage.notes.append(f"this is worked out from today's records, and is not the closed bill {names}")
    if bills and arguments.carry_over:
        adjustments = list(outstanding(bills, bill, sources, _all_leases(arguments), coverage.notes))
    leases = sources.leases_to_count(options.leases_of(arguments), coverage.notes)
    with allocation_table(history, leases, **bill.table_options) as table:
        if not arguments.allow_partial:
            refuse_gaps(coverage)
        bill.settle(table)
        if not (has_appendices or arguments.invoice or adjustments):
            print_report(bill.table(), arguments.form, coverage.statement(), coverage)
            return
        issued = issue(bill, table, adjustments, is_draft=not arguments.close)
        if has_appendices:
            add_appendices(issued, bill, table)
        if bills and arguments.close:
            read_files = rates.path, options.leases_path(arguments), *sources.files
            closed = bills.close(issued, rates, leases, coverage, table.database, read_files)
            _print_closed(arguments, bills, closed, is_new=True)
            return
    wrote = _save_invoices(issued, arguments.invoice_dir, time.time(), coverage.notes)
    rows = issued.lines_table() if arguments.invoice else issued.table()
    print_report(rows, arguments.form, coverage.statement() + wrote, coverage)


def _print_closed(
    arguments: argparse.Namespace, bills: ClosedBills, closed: ClosedBill, is_new: bool = False
) -> None:
    bill, warnings = closed.bill, [*closed.gaps, *closed.notes]
    with bills.time_zone_of(closed):
        statement = f"Closed as {bill.name} on {show_time(closed.closed)}."
        wrote = _save_invoices(bill, arguments.invoice_dir, closed.closed, warnings)
    if arguments.changes:
        print_report(_changes(arguments, bills, closed).table(), arguments.form, statement + wrote)
        return
    if not is_new:
        if arguments.rates:
            warnings.append(f"{bill.name} keeps the rates with which it was closed; --recompute uses --rates")
        try:
            if amounts := [it.amount for it in _changes(arguments, bills, closed).adjustments]:
                warnings.append(
                    f"{len(amounts)} invoice(s) would now differ, by {money(sum(amounts, ZERO))} in all: "
                    "--changes says why, and --carry-over puts that on a later bill"
                )
        except UserError as error:
            warnings.append(str(error))
    warn(warnings)
    table = bill.lines_table() if arguments.invoice else bill.table(numbered=True)
    print_report(table, arguments.form, f"{closed.statement} {statement}{wrote}")


def _changes(arguments: argparse.Namespace, bills: ClosedBills, closed: ClosedBill) -> Changes:
    try:
        return Changes(bills, closed, options.sources_of(arguments), _all_leases(arguments))
    except UserError as error:
        raise UserError(f"what changed since {closed.bill.name} was closed is not known: {error}") from None


def _save_invoices(bill: IssuedBill, folder: str | None, written: float, notes: list[str]) -> str:
    """Writes the pages, if there is a folder, and returns a sentence on that."""
    if not folder:
        return ""
    from condor_gpu_monitor.pool.reports.page.render import render

    try:
        make_folders(folder)
        others = {name for name in os.listdir(folder) if name.endswith(".html")}
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    for name, values in bill.pages():
        page = render("invoice.html", written, statement="", **values)
        save(os.path.join(folder, name), page.encode(errors="backslashreplace"))
        others.discard(name)
    if others:
        notes.append(f"{folder} has {len(others)} page(s) that are not of this bill, such as {min(others)}")
    return f" Wrote {len(bill.invoices)} invoice(s) to {folder}."
