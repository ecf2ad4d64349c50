"""The `lease` command: its options, and every action but `export` and `apply`."""

from __future__ import annotations

import argparse
import os
import time
from contextlib import AbstractContextManager, suppress
from itertools import groupby
from typing import Any

from condor_gpu_monitor.cli.leases import lease_cron
from condor_gpu_monitor.cli.leases.lease_gpus import GpuFinder
from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_json, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import users
from condor_gpu_monitor.common.inputs.cells import DATE_ORDERS
from condor_gpu_monitor.common.inputs.times import parse_second, show_time
from condor_gpu_monitor.common.names import owner_key, same_machine
from condor_gpu_monitor.common.tables.columns import Column, Table
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import write_table
from condor_gpu_monitor.leases.database import LeaseDatabase, changing, is_operator, reading
from condor_gpu_monitor.leases.importing import import_leases, read_leases, split_ids
from condor_gpu_monitor.leases.lease import Lease, checked
from condor_gpu_monitor.leases.requests import LeaseRequest, check_holder, check_unexpired, file_request
from condor_gpu_monitor.pool.reports.leases.check import GRACE, check_leases
from condor_gpu_monitor.pool.reports.leases.gather import present_lease_use
from condor_gpu_monitor.pool.reports.leases.obstacles import obstacles
from condor_gpu_monitor.pool.reports.leases.use import KIND_COLUMNS, LEASE_COLUMNS, lease_row

DAY = 86400
LOG_COLUMNS = [
    Column("Lease", "LEASE", str),
    Column("Time", "TIME", show_time),
    Column("By", "BY"),
    Column("Action", "ACTION"),
    Column("OldEnd", "OLD END", show_time),
    Column("NewEnd", "NEW END", show_time),
    Column("Reason", "REASON"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", dest="action", required=True)
    writes, lists = (
        (options.leases_option, options.json_option),
        (options.leases_option, options.form_options),
    )

    add = options.add_action(actions, "add", "reserve GPUs of one machine", _add, _end_options, *writes)
    add.add_argument("--machine", required=True, help="the machine's name, as in condor_status")
    which = add.add_mutually_exclusive_group()
    which.add_argument(
        "--gpus",
        nargs="+",
        action="extend",
        default=[],
        metavar="ID",
        help="ids as in AssignedGPUs, or indexes as in nvidia-smi (default: all the machine's)",
    )
    which.add_argument("--count", type=int, metavar="N", help="any N of the machine's GPUs")
    add.add_argument("--owner", help="the account whose jobs are to use them (default: yours)")
    add.add_argument("--reason", required=True)
    add.add_argument("--start", default="now", metavar="TIME", help="the expected start (default: now)")
    add.add_argument("--group", help="an accounting group, whose jobs count as the owner's")
    add.add_argument("--project", help="for bills by project")
    add.add_argument(
        "--model", help="the model or MIG profile for --count, or for bills if the collector doesn't know it"
    )
    options.pool_options(add)

    renew = options.add_action(actions, "renew", "put off a lease's expiry", _renew, _end_options, *writes)
    release = options.add_action(actions, "release", "end a lease now", _release, *writes)
    summary = "void a lease that was entered in error, so that it is never billed or enforced"
    withdraw = options.add_action(actions, "withdraw", summary, _withdraw, *writes)
    summary = "change what a lease says, for its whole time"
    correct = options.add_action(actions, "correct", summary, _correct, options.pool_options, *writes)
    which = correct.add_mutually_exclusive_group()
    which.add_argument("--gpus", nargs="+", action="extend", metavar="ID", help="ids, indexes or `all`")
    which.add_argument("--count", type=int, metavar="N", help="any N of the machine's GPUs")
    for name in "machine", "model", "owner", "group", "project":
        correct.add_argument(f"--{name}", help=f"the right {name}")
    correct.add_argument("--start", metavar="TIME", help="the right start")
    correct.add_argument("--expires", metavar="TIME", help="the right expiry")
    correct.add_argument("--new-reason", metavar="TEXT", help="the right reason for the lease")
    for change in renew, release, withdraw, correct:
        change.add_argument("id", type=int, metavar="LEASE")
        change.add_argument("--reason", help="for the log")

    listing = options.add_action(actions, "list", "list the leases that haven't ended", _list, *lists)
    listing.add_argument(
        "--all", "-all", action="store_true", help="the expired, released and withdrawn ones too"
    )

    log = options.add_action(actions, "log", "list every change, of all leases or of one", _log, *lists)
    log.add_argument("id", type=int, nargs="?", metavar="LEASE")

    summary = "add the leases of a CSV file or a workbook, all or none"
    importing = options.add_action(actions, "import", summary, _import, options.pool_options, *writes)
    importing.add_argument("file", metavar="FILE")
    importing.add_argument("--date-order", choices=DATE_ORDERS, help="how to read a date such as 01/02/2027")
    changed = importing.add_mutually_exclusive_group()
    for name, meaning in (
        ("update", "correct or withdraw the leases whose rows have changed"),
        ("add", "take rows that resemble leases on record for other leases"),
    ):
        changed.add_argument(f"--{name}", dest="changed_rows", action="store_const", const=name, help=meaning)
    importing.add_argument("--dry-run", action="store_true", help="check the file, and change nothing")

    summary = "list by owner what is about to expire, overdue, idle or not enforced; exit 1 if anything is"
    check = options.add_action(actions, "check", summary, _check, options.source_options, *lists)
    for flag, default, meaning in ("--within", 2, "of expiry"), ("--idle-for", 1, "without use"):
        explanation = f"the time {meaning} from which a lease is listed (default: {default}d)"
        check.add_argument(
            flag, type=options.duration, default=default * DAY, metavar="DURATION", help=explanation
        )
    for filtered in listing, check:
        filtered.add_argument("--owner", help="only this owner's")

    summary = "write the current leases to a file for nodes that can't read the database"
    export = options.add_action(actions, "export", summary, lease_cron.export, options.leases_option)
    export.add_argument("file", nargs="?", default="-", metavar="FILE", help="default: standard output")

    summary = "apply holders' requests to renew or release, and record which leases are enforced"
    apply = options.add_action(actions, "apply", summary, lease_cron.apply, options.pool_options, *writes)
    for flag, default, since in ("--max-ahead", 14, "now"), ("--max-length", 60, "the lease's start"):
        explanation = f"the latest end of a renewal, counted from {since} (default: {default}d)"
        apply.add_argument(
            flag, type=options.duration, default=default * DAY, metavar="DURATION", help=explanation
        )


def _end_options(parser: argparse.ArgumentParser) -> None:
    end = parser.add_mutually_exclusive_group(required=True)
    end.add_argument("--expires", metavar="TIME", help="a date means its 00:00")
    end.add_argument(
        "--for", dest="length", type=options.duration, metavar="DURATION", help="such as 12h or 7d"
    )


def run(arguments: argparse.Namespace) -> int:
    arguments.now = int(time.time())
    code: int = arguments.run(arguments)
    return code


def _changing(arguments: argparse.Namespace) -> AbstractContextManager[LeaseDatabase]:
    return changing(options.leases_path(arguments), users.person(), arguments.now)


def _end(arguments: argparse.Namespace, counted_from: int) -> int:
    if arguments.expires is None:
        return parse_second(f"{arguments.length:.0f}s", counted_from, ahead=True)
    return parse_second(arguments.expires, arguments.now, ahead=True)


def _print_change(arguments: argparse.Namespace, verb: str, lease: Lease) -> int:
    if arguments.form == "json":
        print_json(lease_row(lease, arguments.now))
    else:
        gpus = lease.gpus_in_words
        times = (
            f"from {show_time(lease.start)} to {show_time(lease.expires if lease.withdrawn else lease.end)}"
        )
        print(printable(f"{verb} lease {lease.id}: {gpus} of {lease.machine} for {lease.owner}, {times}"))
    return 0


def _add(arguments: argparse.Namespace) -> int:
    start = parse_second(arguments.start, arguments.now, ahead=True)
    expires = _end(arguments, start)
    finder = GpuFinder(options.pool_of(arguments), arguments.machine)
    ids = split_ids(" ".join(arguments.gpus))
    gpus = finder.find(arguments.machine, ids, arguments.model, arguments.count)
    names = (
        users.person() if arguments.owner is None else arguments.owner.strip(),
        arguments.reason,
        arguments.machine,
    )
    lease = checked(Lease(*names, gpus, start, expires, arguments.group, arguments.project))
    with _changing(arguments) as database:
        owners = database.owners()
        lease = database.add(finder.as_entered(lease, arguments.now))
    warn(finder.warnings([lease], owners))
    if expires <= arguments.now:
        warn(["the lease has already expired"])
    else:
        warn(obstacles(lease, finder.machines.named(lease.machine), arguments.now))
    return _print_change(arguments, "Added", lease)


def _renew(arguments: argparse.Namespace) -> int:
    if not is_operator(options.leases_path(arguments)):
        return _request_change(arguments)
    with _changing(arguments) as database:
        expires = _end(arguments, max(database.lease(arguments.id).expires, arguments.now))
        lease = database.renew(arguments.id, expires, arguments.reason)
    return _print_change(arguments, "Renewed", lease)


def _release(arguments: argparse.Namespace) -> int:
    if not is_operator(options.leases_path(arguments)):
        return _request_change(arguments)
    with _changing(arguments) as database:
        lease = database.release(arguments.id, arguments.reason)
    return _print_change(arguments, "Released", lease)


def _withdraw(arguments: argparse.Namespace) -> int:
    with _changing(arguments) as database:
        lease = database.withdraw(arguments.id, arguments.reason)
    return _print_change(arguments, "Withdrew", lease)


def _correct(arguments: argparse.Namespace) -> int:
    with reading(options.leases_path(arguments)) as database:
        old = database.lease(arguments.id)
    given = {name: getattr(arguments, name) for name in ("machine", "owner", "group", "project")}
    given["reason"] = arguments.new_reason
    values: dict[str, Any] = {name: text.strip() for name, text in given.items() if text is not None}
    values.update({name: None for name in ("group", "project") if values.get(name) == ""})
    for name in "start", "expires":
        if (text := getattr(arguments, name)) is not None:
            values[name] = parse_second(text, arguments.now, ahead=True)
    new = old._replace(**values)
    finder = GpuFinder(options.pool_of(arguments), new.machine)
    is_moved = not same_machine(old.machine, new.machine)
    # The pool is asked before the database is locked.
    if is_moved or arguments.gpus or arguments.model or arguments.count is not None:
        ids, count = split_ids(" ".join(arguments.gpus or [])), arguments.count
        if not arguments.gpus and count is None:
            ids, count = ([], len(old.gpus)) if old.is_count else ([gpu.id for gpu in old.gpus], None)
        gpus = finder.find(new.machine, ids, arguments.model or old.model, count)
        new = finder.as_entered(new._replace(gpus=gpus), arguments.now)
    with _changing(arguments) as database:
        if database.lease(old.id) != old:
            raise UserError(f"lease {old.id} has just been changed by another command; try again")
        owners = database.owners()
        new = database.correct(new, arguments.reason)
    warn(finder.warnings([new], owners))
    return _print_change(arguments, "Corrected", new)


def _is_wanted(owner: str, arguments: argparse.Namespace) -> bool:
    return arguments.owner is None or owner_key(owner) == owner_key(arguments.owner)


def _request_change(arguments: argparse.Namespace) -> int:
    """Leave a holder's request for `lease apply`. A request that is sure to fail is refused at once."""
    with reading(options.leases_path(arguments)) as database:
        lease = database.unreleased(arguments.id)
        check_holder(lease, users.user_name(os.getuid()))
        expires = None
        if arguments.action == "renew":
            check_unexpired(lease, arguments.now)
            expires = database.renewed(lease.id, _end(arguments, lease.expires), arguments.now).expires
    file_request(lease_cron.requests_folder(arguments), LeaseRequest(lease.id, expires, arguments.reason))
    if arguments.form == "json":
        asked = {"Action": arguments.action, "Expires": expires}
        print_json({**lease_row(lease, arguments.now), "Requested": asked})
    else:
        until = f" until {show_time(expires)}" if expires else ""
        print(f"Asked to {arguments.action} lease {lease.id}{until}. Nothing has changed yet:")
        print(f"`condor_gpu_monitor lease log {lease.id}` will show the answer.")
    return 0


def _write_leases(leases: list[Lease], arguments: argparse.Namespace, empty: str = "") -> None:
    rows = [lease_row(lease, arguments.now) for lease in leases]
    for lease, row in zip(leases, rows):
        if lease.is_count and arguments.form == "text":
            row["GPUs"] = lease.gpus_in_words
    write_table(Table("Leases", [*LEASE_COLUMNS, *KIND_COLUMNS], rows, None, empty), arguments.form)


def _list(arguments: argparse.Namespace) -> int:
    with reading(options.leases_path(arguments)) as database:
        leases = database.leases(withdrawn=True) if arguments.all else database.current(arguments.now)
        owners = [owner for owner in database.owners() if _is_wanted(owner, arguments)]
    empty = "There are no current leases; --all lists the past ones." if owners else "There are no leases."
    _write_leases([lease for lease in leases if _is_wanted(lease.owner, arguments)], arguments, empty)
    return 0


def _log(arguments: argparse.Namespace) -> int:
    with reading(options.leases_path(arguments)) as database:
        entries = database.log(arguments.id)
    rows = [{column.field: value for column, value in zip(LOG_COLUMNS, entry)} for entry in entries]
    write_table(Table("Log", LOG_COLUMNS, rows, None, "There are no leases."), arguments.form)
    return 0


class _DryRun(Exception):
    """Raised to roll back the transaction of a dry run."""


def _import(arguments: argparse.Namespace) -> int:
    finder = GpuFinder(options.pool_of(arguments))
    sheet = read_leases(arguments.file, arguments.date_order, arguments.now, finder.find)
    sheet.held.update({line: finder.as_entered(lease, arguments.now) for line, lease in sheet.held.items()})
    warn(sheet.warnings)
    with suppress(_DryRun), _changing(arguments) as database:
        owners = database.owners()
        imported = import_leases(sheet, database, arguments.changed_rows)
        if arguments.dry_run:
            raise _DryRun
    warn(finder.warnings([lease for lease in imported.added if lease.end > arguments.now], owners))
    warn([*imported.warnings, *(imported.changes if arguments.form == "json" else ())])
    if imported.added or arguments.form == "json":
        _write_leases(imported.added, arguments)
    if arguments.form == "text":
        verb = "Would import" if arguments.dry_run else "Imported"
        for change in imported.changes:
            print(printable(change))
        changed = f" and {'change' if arguments.dry_run else 'changed'} {len(imported.changes)}"
        counts = f"{len(imported.added)} lease(s){changed if imported.changes else ''}"
        print(f"{verb} {counts}; {len(imported.present)} were there already.")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    leases = [lease for lease in options.leases_of(arguments) if _is_wanted(lease.owner, arguments)]
    notes: list[str] = []
    sources = options.sources_of(arguments)
    may_hold = any(lease.released is None or lease.expires > arguments.now for lease in leases)
    slots = sources.slots_if_any(notes) if may_hold else None
    with reading(options.leases_path(arguments)) as database:
        changes = database.last_changes(arguments.now - GRACE)
    joined, coverage = present_lease_use(sources, leases, slots, arguments.now)
    table = check_leases(joined, coverage, arguments.within, arguments.idle_for, changes)
    warn([*notes, *coverage.gaps])
    if arguments.form != "text":
        write_table(table, arguments.form)
    else:
        for owner, rows in groupby(table.rows, key=lambda row: row["Owner"]):
            print(printable(f"{owner}:"))
            for row in rows:
                gpus = ", ".join(row["GPUs"]) or f"any {row['Count']}"
                what = f"lease {row['Lease']} ({gpus} of {row['Machine']}, {row['Reason']!r})"
                print(
                    printable(f"  {row['Problem']}: {what} {row['Detail']}"),
                    f"\n    $ {row['Command']}",
                    sep="",
                )
    return 1 if table.rows else 0
