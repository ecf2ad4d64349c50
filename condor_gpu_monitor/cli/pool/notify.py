"""`notify`: mails owners and operators about idle jobs, leases and the week's use."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.queries import Pool, knob
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.notices import digest, mail_queue
from condor_gpu_monitor.pool.notices.database import (
    DEFAULT_PATH,
    NoticeDatabase,
    copy_in_memory,
    open_notices,
)
from condor_gpu_monitor.pool.notices.idle import idle_news
from condor_gpu_monitor.pool.notices.leases import LeaseRules, find_unused, lease_news
from condor_gpu_monitor.pool.notices.marks import find_marked, own_schedd
from condor_gpu_monitor.pool.notices.wording import TEMPLATES, Wording, built_in
from condor_gpu_monitor.pool.reports.sources import Sources

KINDS = "idle", "leases", digest.OWNERS, digest.OPERATORS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(name=[], since=None, until=None)
    add = parser.add_argument
    add(
        "--about",
        action="extend",
        type=_kinds,
        metavar="KINDS",
        help=f"what to mail, of {', '.join(KINDS)}; the last two are weekly (default: idle,leases)",
    )
    once = parser.add_mutually_exclusive_group().add_argument
    once("--dry-run", action="store_true", help="print the messages, and send and record nothing")
    once("--drop-waiting", action="store_true", help="throw away the messages that could not be sent")
    once("--print-template", choices=TEMPLATES, help="print a built-in template, to start your own from")
    add("--verbose", action="store_true", help="print a line for each message that is sent")
    for flag, default, summary in (
        ("--quiet-for", "12h", "after word of idle jobs, tell that owner of no others for this long"),
        ("--within", "2d", "tell of a lease this long before it ends"),
        ("--idle-for", "1d", "tell of a lease that has done no work for this long"),
        ("--mail-timeout", "60s", "give up on the mail program"),
    ):
        add(
            flag,
            type=options.duration,
            default=default,
            metavar="DURATION",
            help=f"{summary} (default: {default})",
        )
    add("--operators", metavar="ADDRESSES", help="who gets the operators' digest (default: CONDOR_ADMIN)")
    add("--templates", metavar="FOLDER", help="your own templates (default: GPU_MONITOR_NOTIFY_TEMPLATES)")
    add("--state", metavar="FILE", help=f"the record (default: GPU_MONITOR_NOTIFY_STATE, or {DEFAULT_PATH})")
    add("--collector-only", action="store_true", help="don't ask the startds for fresher ads")
    options.pool_options(parser)
    options.leases_option(parser)
    options.rates_option(parser)


def _kinds(text: str) -> list[str]:
    kinds = text.replace(",", " ").split()
    if not kinds or not set(kinds) <= set(KINDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not some of {', '.join(KINDS)}")
    return kinds


def run(arguments: argparse.Namespace) -> int:
    if arguments.print_template:
        print(built_in(arguments.print_template), end="")
        return 0
    path = arguments.state or knob("GPU_MONITOR_NOTIFY_STATE") or DEFAULT_PATH
    with (copy_in_memory if arguments.dry_run else open_notices)(path, time.time()) as database:
        if arguments.drop_waiting:
            for message in database.waiting():
                database.remove(message)
                print(f"Dropped for {message.to}: {message.subject}")
            return 0
        search = _Search(arguments, database)
        search.queue_news()
        problems = search.problems
        if arguments.dry_run:
            for message in database.waiting():
                print(f"To: {message.to}\nSubject: {message.subject}\n\n{message.body}")
        else:
            for message in mail_queue.deliver(database, f"{path}.lock", arguments.mail_timeout, problems):
                if arguments.verbose:
                    print(f"Sent to {message.to}: {message.subject}")
            if problems and (left := len(database.waiting())):
                problems.append(f"{left} message(s) wait in {path} for the next run")
    # Cron mails whatever is printed, so what needs no action is said only when asked for.
    warn(dict.fromkeys([*(search.notes if arguments.verbose or arguments.dry_run else ()), *problems]))
    return 1 if problems else 0


class _Search:
    """Queues each kind of notice. A failure in one kind holds back neither the others nor the queued mail."""

    def __init__(self, arguments: argparse.Namespace, database: NoticeDatabase) -> None:
        self._arguments, self._database = arguments, database
        self._kinds = arguments.about or KINDS[:2]
        self._pool = options.pool_of(arguments)
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._rates: Rates | None = None
        try:
            self._rates = options.rates_of(arguments)
        except UserError as error:
            self.problems.append(f"the messages name no money: {error}")

    def queue_news(self) -> None:
        wording = Wording(self._arguments.templates or knob("GPU_MONITOR_NOTIFY_TEMPLATES"), self.problems)
        finders: list[tuple[tuple[str, ...], Callable[[], mail_queue.News]]] = [
            (("idle",), self._idle),
            (("leases",), self._leases),
            ((digest.OWNERS, digest.OPERATORS), self._digests),
        ]
        for kinds, find in finders:
            try:
                if set(kinds) & set(self._kinds):
                    mail_queue.queue(find(), self._database, wording, self.problems)
            except UserError as error:
                self.problems.append(str(error))
        self._database.forget_old_notes()

    def _idle(self) -> mail_queue.News:
        jobs = find_marked(self._pool, not self._arguments.collector_only, self.notes)
        return partial(idle_news, jobs, self._rates, self._arguments.quiet_for)

    def _leases(self) -> mail_queue.News:
        arguments = self._arguments
        leases = options.leases_of(arguments)
        rules = LeaseRules(
            arguments.within, arguments.idle_for, arguments.leases and os.path.abspath(arguments.leases)
        )
        sources = Sources(self._pool, ask_startds=not arguments.collector_only)
        unused = find_unused(sources, leases, rules, self._database, self.notes)
        return partial(lease_news, leases, unused, rules, self._rates)

    def _digests(self) -> mail_queue.News:
        schedd = own_schedd(self._pool.timeout)["name"]
        asked = [kind for kind in (digest.OWNERS, digest.OPERATORS) if kind in self._kinds]
        due = [kind for kind in asked if digest.is_due(kind, schedd, self._database)]
        operators = (self._arguments.operators or knob("CONDOR_ADMIN") or "").replace(",", " ").split()
        if digest.OPERATORS in due and not operators:
            self.problems.append("the operators have no address: give --operators, or set CONDOR_ADMIN")
            due.remove(digest.OPERATORS)
        if not due:
            return lambda database: ()
        sources = Sources(Pool(None, [schedd], self._pool.timeout))
        week = digest.Week(sources, digest.last_week(self._database.now), self._rates, self.problems)
        return partial(digest.digest_news, week, due, schedd, list(dict.fromkeys(operators)))
