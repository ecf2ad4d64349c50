"""`export`: each destination's options. Its client library is imported only when it runs."""

from __future__ import annotations

import argparse
from importlib import import_module

from condor_gpu_monitor.cli.node.state_dir import add_state_dir_option
from condor_gpu_monitor.node.exporters.destinations import DESTINATIONS
from condor_gpu_monitor.node.exporters.prometheus import NAME_SETS

# Cloud Monitoring takes no closer points, and the monitor measures no oftener.
_INTERVALS = 5, 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    destinations = parser.add_subparsers(dest="destination", metavar="DESTINATION", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = destinations.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_state_dir_option(subparser)
        return subparser

    prometheus = add("prometheus", "serve /metrics, write a text file for node_exporter, or print once")
    prometheus.add_argument(
        "--names",
        action="append",
        metavar="SET",
        help=f"{', '.join(NAME_SETS)} (default: condor); repeat it, or use commas",
    )
    target = prometheus.add_mutually_exclusive_group()
    target.add_argument(
        "--listen", metavar="[HOST:]PORT", help="(default: 127.0.0.1:9400; :9400 is every IPv4 interface)"
    )
    target.add_argument(
        "--textfile", metavar="FILE.prom", help="rewrite this file every 5 s, and don't serve"
    )
    prometheus.add_argument("--once", action="store_true", help="print, or write --textfile, and exit")

    for name, registration in DESTINATIONS.items():
        relay = add(name, registration.summary)
        for option in registration.options:
            flag = f"--{option.name.replace('_', '-')}"
            relay.add_argument(flag, metavar=option.metavar, help=f"(default: {option.default})")
        _add_relay_options(relay)


def _add_relay_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interval", type=_interval, default=10, metavar="SECONDS", help="between points (default: 10)"
    )
    parser.add_argument("--since", metavar="TIME", help="where the first export ever begins (default: now)")
    parser.add_argument(
        "--position-file",
        metavar="FILE",
        help="where to note what was sent (default: under ~/.local/state, or in a systemd unit's folder)",
    )
    parser.add_argument("--once", action="store_true", help="send what is due, and exit")


def _interval(text: str) -> float:
    least, most = _INTERVALS
    try:
        if least <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be from {least} to {most} seconds")


def run(arguments: argparse.Namespace) -> int:
    module = "export_prometheus" if arguments.destination == "prometheus" else "export_cloud"
    code: int = import_module(f"{__package__}.{module}").run(arguments)
    return code
