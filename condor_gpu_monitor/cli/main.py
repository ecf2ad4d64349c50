"""The command's entry point. It imports only the subcommand that was asked for."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Container, Iterable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import imports
from condor_gpu_monitor.common.host.system import IS_WINDOWS

if TYPE_CHECKING:
    import argparse
    from types import ModuleType

# Each command's folder and summary. Its module there has `add_arguments(parser)` and `run(arguments) -> int`.
COMMANDS = {
    "configure": ("admin", "install or remove the HTCondor configuration"),
    "diagnose": ("admin", "find out why figures are missing, on this node or for a job"),
    "selftest": ("admin", "check the figures against known loads on an idle GPU"),
    "status": ("node", "show each GPU of this node, with its job and health"),
    "pause": ("node", "let go of the GPU driver"),
    "resume": ("node", "measure again after a pause"),
    "quarantine": ("node", "list the GPUs that are out of matching, or return them"),
    "run": ("node", "run the monitor"),
    "autostart": ("node", "start the monitor and an exporter at boot, on Windows"),
    "samples": ("node", "query this node's GPU history"),
    "export": ("node", "send readings to Prometheus, Cloud Monitoring or OpenTelemetry"),
    "report": ("pool", "report on jobs, usage, idle GPUs and cost"),
    "archive": ("pool", "keep GPU jobs and GPU states beyond HTCondor's own history"),
    "lease": ("leases", "reserve GPUs"),
    "notify": ("pool", "mail owners about idle jobs and leases, from cron"),
}
WINDOWS_COMMANDS = "diagnose", "status", "pause", "resume", "run", "autostart", "samples", "export"


def main(argv: Sequence[str] | None = None) -> int:
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        if sys.stdout:
            sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader left, as `head` does. Python's last flush must not complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except (UserError, OSError) as error:
        from condor_gpu_monitor.common.tables.text import printable

        # A message may quote a user's text.
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"condor_gpu_monitor: {message}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"condor_gpu_monitor: {_what_to_install(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _what_to_install(error: ModuleNotFoundError) -> str:
    missing = error.name or ""
    if missing in ("htcondor2", "classad2"):
        return "this needs HTCondor 23.9 or later, with its Python bindings"
    if missing.startswith("condor_gpu_monitor.") and missing.endswith((".pool", ".leases")):
        return "this needs the package condor-gpu-monitor-reports, which is not installed here"
    return f"this needs the library {missing}, which {sys.executable} doesn't have"


def _module_of(command: str) -> ModuleType:
    return import_module(f"{__package__}.{COMMANDS[command][0]}.{command}")


def make_parser(offered: Iterable[str], loaded: Container[str]) -> argparse.ArgumentParser:
    """Build the argument parser. Only the commands in `loaded` are imported and given their options."""
    import argparse

    parser = argparse.ArgumentParser(
        prog="condor_gpu_monitor",
        description="Per-job GPU accounting for HTCondor. With no command, it prints each GPU's ad "
        "and any polling error until interrupted.",
    )
    parser.add_argument("--version", "-version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in offered:
        summary = COMMANDS[name][1]
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in loaded:
            _module_of(name).add_arguments(subparser)
    return parser


def _dispatch(argv: list[str]) -> int:
    if not argv:
        # `subprocess` imports it for text mode, which the resident monitor doesn't use.
        imports.defer("locale")
        from condor_gpu_monitor.node.monitor.start import run_without_arguments

        return run_without_arguments()

    offered = WINDOWS_COMMANDS if IS_WINDOWS else tuple(COMMANDS)
    if argv[0] in COMMANDS.keys() - offered:
        raise UserError(
            f"`{argv[0]}` works only on Linux. On Windows we measure GPUs without HTCondor, "
            f"with these commands: {', '.join(offered)}"
        )

    arguments = make_parser(offered, loaded=argv[:1]).parse_args(argv)
    # Users' names may hold bytes that the terminal's encoding lacks.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv[0] in ("report", "archive", "lease"):
        # Their ads and leases are many, hold no cycles and last, so looking among them for garbage is waste.
        gc.set_threshold(100_000)
    code: int = _module_of(argv[0]).run(arguments)
    return code
