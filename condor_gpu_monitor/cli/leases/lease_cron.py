"""`lease export` and `lease apply`, which an operator runs from cron."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys

from condor_gpu_monitor.cli.leases.lease_gpus import GpuFinder
from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_json, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import users
from condor_gpu_monitor.common.host.files import checked_path, remove_file, replace_file
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.leases import requests
from condor_gpu_monitor.leases.copies import LeaseCopy, as_bytes, read_copy
from condor_gpu_monitor.leases.database import changing, is_database, is_operator, read_header, reading
from condor_gpu_monitor.pool.ads.queries import knob

# An export that would differ only in its date is left alone for this long, so that it isn't copied anew.
_REDATE_AFTER = 6 * 3600


def requests_folder(arguments: argparse.Namespace) -> str:
    return knob("GPU_MONITOR_LEASE_REQUESTS") or requests.folder_beside(options.leases_path(arguments))


def export(arguments: argparse.Namespace) -> int:
    path, target, now = options.leases_path(arguments), arguments.file, arguments.now
    # An empty export would end every lease on the nodes.
    if not read_header(path):
        raise UserError(f"the lease database {path} does not exist; name it with --leases")
    with reading(path) as database:
        revision = database.revision()
        copy = LeaseCopy(database.current(now), revision, now)
    if target == "-":
        sys.stdout.write(as_bytes(copy).decode())
        return 0
    try:
        target = checked_path(target)
    except OSError as error:
        raise UserError(f"cannot write {arguments.file}: {error.strerror}") from None
    if os.path.exists(target) and (not os.path.isfile(target) or is_database(read_header(target))):
        raise UserError(f"{arguments.file} is a database or no plain file, so it is not overwritten")
    with contextlib.suppress(UserError):
        old = read_copy(target, now)
        is_recent = old and 0 <= now - (old.exported or 0) < _REDATE_AFTER
        if old and is_recent and as_bytes(old) == as_bytes(LeaseCopy(copy.leases, revision, old.exported)):
            return 0
    try:
        replace_file(target, as_bytes(copy), durable=True)
    except OSError as error:
        raise UserError(f"cannot write {arguments.file}: {error.strerror}") from None
    return 0


def apply(arguments: argparse.Namespace) -> int:
    path, folder = options.leases_path(arguments), requests_folder(arguments)
    if not is_operator(path):
        raise UserError(f"only those who can write {path} and its folder may apply requests")
    # A new, empty database would end every lease on the nodes.
    outcomes = _apply_requests(arguments, path, folder) if read_header(path) else []
    code = 0
    for outcome in outcomes:
        try:
            remove_file(outcome.path)
        except FileNotFoundError:
            continue
        except OSError as error:
            code = 1
            warn([f"cannot remove {outcome.path}: {error.strerror}; run this as the folder's owner"])
    if arguments.form == "json":
        fields = "File", "By", "Lease", "Action", "Detail"
        print_json([dict(zip(fields, outcome)) for outcome in outcomes])
        return code
    for it in outcomes:
        verb = {"renew": "Renewed", "release": "Released", "refuse": "Refused a request on"}[it.action]
        subject = f"{verb} lease {it.lease}" if it.lease else f"Refused {it.path}"
        print(printable(f"{subject} for {it.user}: {it.detail}"))
    return code


def _apply_requests(arguments: argparse.Namespace, path: str, folder: str) -> list[requests.RequestResult]:
    """Apply the waiting requests, and record which leases their machines now enforce."""
    now = arguments.now
    with reading(path) as database:
        unrecorded = any(lease.enforced is None for lease in database.current(now))
    # The pool is asked before the database is locked.
    machines = GpuFinder(options.pool_of(arguments)).machines if unrecorded else None
    with changing(path, users.person(), now) as database:
        requests.open_folder(folder)
        limits = requests.RenewalLimits(arguments.max_ahead, arguments.max_length)
        outcomes = requests.apply_requests(folder, database, limits, now)
        for lease in database.current(now):
            if machines and lease.enforced is None:
                machine = machines.named(lease.machine)
                if machine.enforces or (lease.is_count and not lease.gpus[0].among):
                    database.write_gpus(lease._replace(gpus=tuple(map(machine.as_now, lease.gpus))))
                if machine.enforces:
                    database.note_enforced(lease)
    return outcomes
