"""`report policy`: what the idle policy would have done to past runs."""

from __future__ import annotations

import argparse
import re
import sys
import time

import classad2
import htcondor2

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.report_output import print_report
from condor_gpu_monitor.common import idle_policy
from condor_gpu_monitor.common.attributes.values import number
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.idle_policy import IDLE, RULES, IdleRule
from condor_gpu_monitor.common.tables.writers import as_text
from condor_gpu_monitor.pool.ads.classads import Constraint
from condor_gpu_monitor.pool.reports.policy import report

_TABLES = {
    "jobs": report.jobs_table,
    "owners": report.owners_table,
    "exempt": report.exempt_table,
    "unjudged": report.unjudged_table,
}
_ROWS_BELOW = 10
_DEFAULT_EXEMPT_KNOB = "GPU_IDLE_DEFAULT_EXEMPT"


def _limit(text: str) -> float:
    seconds = options.duration(f"{text}s" if text.isascii() and text.isdigit() else text)
    if seconds < 1:
        raise argparse.ArgumentTypeError("it must be a second or more")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.job_options(parser)
    options.form_options(parser)
    parser.add_argument(
        "--hold-after",
        action="append",
        type=_limit,
        metavar="TIME",
        help="hold a job whose GPUs are idle for so long; repeat it to compare limits "
        f"(default: {IDLE.hold_knob}, or 2h)",
    )
    for rule in RULES[1:]:
        parser.add_argument(
            report.option_of(rule),
            dest=rule.name,
            type=_limit,
            metavar="TIME",
            help=f"hold {rule.name} jobs too, after this time (default: {rule.hold_knob}, or never)",
        )
    parser.add_argument(
        "--exempt",
        metavar="EXPR",
        help=f"leave these jobs alone, beside those of {idle_policy.EXEMPT_KNOB} or its default",
    )
    parser.add_argument("--show", choices=list(_TABLES), help="print all of this table, and no other")


def _configured_limit(rule: IdleRule) -> float | None:
    text = str(htcondor2.param.get(rule.hold_knob) or "undefined")
    try:
        value = classad2.ExprTree(text).eval()
    except Exception:  # The bindings' exceptions differ from version to version.
        value = None
    if value is classad2.Value.Undefined:
        return None
    if (seconds := number(value)) is None:
        raise UserError(f"{rule.hold_knob} = {text!r} must be a number of seconds")
    return max(seconds, 1)


def _exempt(more: str | None) -> Constraint:
    # A site's knob may refer to the default, which is defined only where the drop-in is installed.
    if _DEFAULT_EXEMPT_KNOB not in htcondor2.param:
        htcondor2.param[_DEFAULT_EXEMPT_KNOB] = idle_policy.DEFAULT_EXEMPT
    configured = htcondor2.param.get(idle_policy.EXEMPT_KNOB) or htcondor2.param[_DEFAULT_EXEMPT_KNOB]
    # A node's eval("Name") only hides the name from the negotiator.
    parts = [re.sub(r'(?i)\beval\("([\w.]+)"\)', r"\1", str(part)) for part in (configured, more) if part]
    Constraint(parts)  # names the part that is no expression
    return Constraint([" || ".join(f"({part}) =?= true" for part in parts)])


def run(arguments: argparse.Namespace) -> int:
    given = arguments.hold_after or [_configured_limit(IDLE) or idle_policy.DEFAULT_HOLD_SECONDS]
    others = {rule: getattr(arguments, rule.name) or _configured_limit(rule) for rule in RULES[1:]}
    limit_sets = [{IDLE: limit, **{r: s for r, s in others.items() if s}} for limit in sorted(set(given))]
    if arguments.show and len(limit_sets) > 1:
        raise UserError("--show needs a single --hold-after")
    exempt = _exempt(arguments.exempt)
    history = options.sources_of(arguments).history(options.period_of(arguments, time.time()))
    rehearsals = report.rehearse(history, limit_sets, exempt)

    below, is_text = [], arguments.form == "text"
    if len(rehearsals) > 1:
        table = report.limits_table(rehearsals)
    else:
        table = _TABLES[arguments.show or "jobs"](rehearsals[0])
        if is_text and not arguments.show:
            below = [_excerpt(name, rehearsals[0]) for name in list(_TABLES)[1:]]
    print_report(table, arguments.form, history.coverage.statement(), history.coverage)
    for part in filter(None, [*below, "\n".join(report.notes(rehearsals))]):
        print(f"\n{part}" if is_text else part, file=sys.stdout if is_text else sys.stderr)
    return 0


def _excerpt(name: str, rehearsal: report.Rehearsal) -> str:
    """The table's first rows as text, or nothing if it is empty."""
    table = _TABLES[name](rehearsal)
    if not table.rows:
        return ""
    more = len(table.rows) - _ROWS_BELOW
    text = as_text(table._replace(rows=table.rows[:_ROWS_BELOW], total=None))
    return f"{table.title}\n\n{text}" + f"\nand {more:,} more: see --show {name}" * (more > 0)
