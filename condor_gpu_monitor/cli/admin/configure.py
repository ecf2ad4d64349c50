"""`configure`: installs and removes our HTCondor drop-ins."""

from __future__ import annotations

import argparse
import sys

from condor_gpu_monitor.admin.configure import checks, drop_ins
from condor_gpu_monitor.admin.configure.drop_ins import MONITOR
from condor_gpu_monitor.admin.configure.installing import INDEPENDENT, Installation, default_folder
from condor_gpu_monitor.common.archive_folder import ARCHIVE_KNOB, configured_archive
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import files
from condor_gpu_monitor.node.monitor.quarantine.offline_list import why_overridden
from condor_gpu_monitor.node.monitor.quarantine.verdicts import stale_limit
from condor_gpu_monitor.node.startd.config import read_config, read_node_config
from condor_gpu_monitor.node.startd.tools import ToolError

_QUARANTINE = "quarantine"
_QUARANTINE_NOTICE = (
    "Each GPU that goes out or comes back is a reconfig of the startd. "
    "In a pool run as root this needs the courier, a root process, on nested scratch too."
)


_HISTORY_NOTICE = "The longer history takes up to 4.4 GB of SPOOL. GPU_MONITOR_HISTORY_FILES lowers that."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    optional = drop_ins.optional_names()
    parser.add_argument(
        "--config-dir", metavar="DIR", help="where to put the files (default: a LOCAL_CONFIG_DIR)"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--print", action="store_true", help="print the configuration and change nothing")
    action.add_argument(
        "--remove", action="store_true", help="remove the monitor and what needs it; history and leases stay"
    )
    action.add_argument(
        "--renew", action="store_true", help="bring the installed drop-ins up to this release, and add none"
    )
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
    if (arguments.renew or arguments.show) and (added or dropped):
        raise UserError("--renew and --show go without --with, --only and --without")
    if arguments.remove and added:
        raise UserError("--remove must go without --with and --only")
    if set(added) & set(dropped):
        raise UserError(f"{min(set(added) & set(dropped))} can't be both installed and removed")
    if _QUARANTINE in arguments.only_names:
        raise UserError("the quarantine needs the monitor: use --with quarantine")
    if arguments.show:
        print(drop_ins.shipped(arguments.show), end="")
        return 0

    with_monitor = not (
        arguments.remove or arguments.renew or arguments.only_names or (dropped and not added)
    )
    wanted = [MONITOR] * with_monitor + list(dict.fromkeys(added))
    notices = [drop_ins.courier_notice()] * with_monitor + [_QUARANTINE_NOTICE] * (_QUARANTINE in added)
    if arguments.print:
        print("\n".join(map(drop_ins.render, wanted)), end="")
        print(*(f"{notice}\n" for notice in notices), sep="", end="", file=sys.stderr)
        return 0

    folder = arguments.config_dir or default_folder()
    installation = Installation(folder)
    try:
        notices += _remove(installation, dropped, arguments.remove)
        for name in wanted:
            installation.install(name)
        notices += [_HISTORY_NOTICE] * ("history" in added)
        notices += [_prepare_archive()] if "archive" in added else []
        # After an upgrade, every drop-in that is there must match the new monitor.
        if with_monitor or (arguments.renew and not installation.is_of_another_program()):
            installation.renew()
        else:
            installation.renew(wanted)
    finally:
        print(*(f"{line}\n" for line in installation.report), sep="", end="")
    if not installation.report:
        print(f"Nothing to change in {folder}")
    print(*(f"{notice}\n" for notice in notices), sep="", end="")
    warnings = checks.warnings(arguments.config_dir is None) if with_monitor else []
    if (
        with_monitor
        and arguments.config_dir is None
        and (_QUARANTINE in added or installation.places(_QUARANTINE))
    ):
        warnings += _quarantine_warnings()
    for warning in *warnings, *installation.failures:
        print(f"Warning: {warning}", file=sys.stderr)
    if installation.report:
        print(
            "Next: run condor_reconfig if HTCondor is running"
            + ", then condor_gpu_monitor diagnose" * with_monitor
        )
    return int(bool(installation.failures))


def _prepare_archive() -> str:
    """Makes the archive's folder, which HTCondor's user may be unable to do. Returns a notice."""
    size = "takes about 250 MB for a million runs"
    try:
        config = read_config(f"^({ARCHIVE_KNOB}|LOCAL_DIR|SPOOL)$")
    except ToolError:
        return f"The archive {size}. Once HTCondor is installed, run this again to make its folder."
    folder = configured_archive(config.get) or ""
    try:
        files.make_folder_like(folder, config.get("SPOOL"))
    except OSError as error:
        return f"The archive {size}. Make {folder} for HTCondor's user, which failed here: {error.strerror}"
    return (
        f"The archive is in {folder}, and {size}. "
        f"To keep it to one of several access points, set {ARCHIVE_KNOB}_HOST to that one's name on them all."
    )


def _remove(installation: Installation, named: list[str], with_monitor: bool) -> list[str]:
    """Remove the named drop-ins, and with the monitor all that need it. Returns what to tell the admin."""
    removed = installation.remove(named)
    notices = [f"After the reconfig, {INDEPENDENT[name]}." for name in removed if name in INDEPENDENT]
    if with_monitor:
        policies = [name for name in drop_ins.optional_names() if name not in INDEPENDENT]
        gone = installation.remove([MONITOR, *policies])
        removed += gone
        if gone:
            installation.keep_store()
        if ended := [name for name in policies if name in gone]:
            notices.append(
                f"These can't work without the monitor, and end at the reconfig: {', '.join(ended)}"
            )
        notices += [
            f"Kept {path}, without which {loss}. `configure --without {name}` removes it."
            for name, loss in INDEPENDENT.items()
            for path in installation.places(name)
        ]
    if _QUARANTINE in removed:
        notices.append("Any GPU that is in quarantine returns to matching at the next reconfig.")
    return notices


def _quarantine_warnings() -> list[str]:
    try:
        config = read_node_config()
        return list(filter(None, (why_overridden(config), stale_limit(config.knobs)[1])))
    except ToolError:
        return []  # The other warnings name it.
