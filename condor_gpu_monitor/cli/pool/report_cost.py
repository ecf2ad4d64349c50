"""`report cost`."""

from __future__ import annotations

import argparse
import os
import time

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import make_folders
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.billing.cost import Bill, payer_among, refuse_gaps
from condor_gpu_monitor.pool.billing.invoice import invoice_table, invoices
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.reports.grouping import Grouping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.leases_option(parser)
    options.bill_options(parser)
    options.form_options(parser)
    parser.add_argument("--invoice", action="store_true", help="show each line's quantity, rate and amount")
    parser.add_argument("--invoice-dir", metavar="FOLDER", help="write an HTML invoice for each payer there")


def run(arguments: argparse.Namespace) -> int:
    rates = options.rates_of(arguments)
    if not rates:
        raise UserError("a bill needs prices: give --rates FILE, a CSV with the columns Model and PerHour")
    period, grouping = options.period_of(arguments, time.time()), options.grouping_of(arguments)
    payer = arguments.payer or payer_among(grouping)
    if arguments.invoice_dir:
        grouping = Grouping([payer, *grouping.names], grouping.depth)
    sources = options.sources_of(arguments)
    history = sources.history(period)
    leases = sources.leases_to_count(options.leases_of(arguments), history.coverage.notes)
    bill, coverage = Bill(grouping, period, rates, payer), history.coverage
    with allocation_table(history, leases, **bill.table_options) as allocations:
        if not arguments.allow_partial:
            refuse_gaps(coverage)
        bill.settle(allocations)
    table, statement = invoice_table(bill) if arguments.invoice else bill.table(), coverage.statement()
    if arguments.invoice_dir:
        statement += (
            f" Wrote {_save_invoices(bill, coverage, arguments.invoice_dir)} to {arguments.invoice_dir}."
        )
    print_report(table, arguments.form, statement, coverage)
    return 0


def _save_invoices(bill: Bill, coverage: Coverage, folder: str) -> str:
    from condor_gpu_monitor.pool.reports.page.render import invoice_page
    from condor_gpu_monitor.pool.reports.page.saving import save_page

    try:
        make_folders(folder)
        others = {name for name in os.listdir(folder) if name.endswith(".html")}
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    written = list(invoices(bill))
    for invoice in written:
        save_page(os.path.join(folder, invoice.file_name), invoice_page(invoice, bill, coverage, time.time()))
        others.discard(invoice.file_name)
    if others:
        coverage.notes.append(
            f"{folder} has {len(others)} page(s) that are not of this bill, such as {min(others)}"
        )
    return f"{len(written)} invoice(s)"
