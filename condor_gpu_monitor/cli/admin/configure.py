"""`configure`: installs and removes our HTCondor drop-ins."""

from __future__ import annotations

import argparse
import sys

from condor_gpu_monitor.admin.configure import drop_ins, runtime_config
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.monitor.quarantine.offline_list import why_overridden
from condor_gpu_monitor.node.monitor.quarantine.signs import stale_limit
from condor_gpu_monitor.node.startd.config import read_node_config
from condor_gpu_monitor.node.startd.tools import ToolError

_QUARANTINE = "quarantine"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    optional = drop_ins.optional_names()
    parser.add_argument(
        "--config-dir", metavar="DIR", help="where to put the files (default: a LOCAL_CONFIG_DIR)"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--print", action="store_true", help="print the configuration and change nothing")
    action.add_argument("--remove", action="store_true", help="remove all our files")
    action.add_argument(
        "--show", metavar="FILE", choices=drop_ins.shipped_names(), help="print a shipped file: %(choices)s"
    )
    for flag, text in {
        "--with": "also install an optional drop-in",
        "--only": "install an optional drop-in without the monitor, as on an access point",
        "--without": "remove an optional drop-in",
    }.items():
        parser.add_argument(
            flag,
            dest=f"{flag[2:]}_names",
            metavar="NAME",
            action="append",
            default=[],
            choices=optional,
            help=f"{text}: %(choices)s",
        )


def run(arguments: argparse.Namespace) -> int:
    added, dropped = arguments.with_names + arguments.only_names, arguments.without_names
    if (arguments.remove or arguments.show) and (added or dropped):
        raise UserError("--remove and --show go without --with, --only and --without")
    if set(added) & set(dropped):
        raise UserError(f"{min(set(added) & set(dropped))} can't be both installed and removed")
    if arguments.show:
        print(drop_ins.shipped(arguments.show), end="")
        return 0

    with_monitor = not (arguments.remove or arguments.only_names or (dropped and not added))
    if _QUARANTINE in arguments.only_names:
        raise UserError("the quarantine needs the monitor: use --with quarantine")
    if arguments.print:
        print("\n".join(drop_ins.render(added, with_monitor).values()), end="")
        if with_monitor:
            print(drop_ins.courier_notice(), file=sys.stderr)
        if _QUARANTINE in added:
            print(runtime_config.NOTICE, runtime_config.UNCHECKED, sep="\n", file=sys.stderr)
        return 0

    folder = arguments.config_dir or drop_ins.default_folder()
    present = drop_ins.installed(folder)
    had_quarantine = drop_ins.installed_name(_QUARANTINE) in present
    is_new_quarantine = _QUARANTINE in added and not had_quarantine
    warnings = runtime_config.refuse_to_wake_lists() if is_new_quarantine else []
    if with_monitor:
        # After an upgrade, those that are there must match the new monitor.
        added += [
            n for n in drop_ins.optional_names() if drop_ins.installed_name(n) in present and n not in dropped
        ]
    files = drop_ins.render(added, with_monitor)
    unwanted = present if arguments.remove else map(drop_ins.installed_name, dropped)
    changes = [drop_ins.install(folder, name, text) for name, text in files.items()]
    changes += [drop_ins.remove(folder, name) for name in unwanted]
    print("\n".join(changes) or f"Nothing of ours is in {folder}")
    if with_monitor:
        print(drop_ins.courier_notice())
        warnings += drop_ins.warnings(arguments.config_dir is None)
    if _QUARANTINE in arguments.with_names:
        print(runtime_config.NOTICE)
    elif had_quarantine and _QUARANTINE not in added:
        print("Any GPU that is in quarantine returns to matching at the next reconfig.")
    if _QUARANTINE in added and arguments.config_dir is None:
        warnings += _quarantine_warnings()
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    step = "condor_reconfig" + " and condor_restart -startd -peaceful" * is_new_quarantine
    print(f"Next: run {step} if HTCondor is running" + ", then condor_gpu_monitor diagnose" * with_monitor)
    return 0


def _quarantine_warnings() -> list[str]:
    try:
        config = read_node_config()
        return list(filter(None, (why_overridden(config), stale_limit(config.knobs)[1])))
    except ToolError:
        return []  # The other warnings name it.
