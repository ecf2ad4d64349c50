"""`quarantine`: the GPUs that this node's startd keeps out of matching at our request."""

from __future__ import annotations

import argparse
import json

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.node.monitor.quarantine import SWITCH
from condor_gpu_monitor.node.monitor.quarantine.clearing import clear
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, in_words
from condor_gpu_monitor.node.startd.config import NodeConfig, read_node_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", dest="action")
    parser.set_defaults(json=False, local_name="")
    listing = actions.add_parser("list", help="show the GPUs that are out, and why (the default)")
    listing.add_argument("--json", "-json", action="store_true", help="print JSON")
    clearing = actions.add_parser("clear", help="return GPUs to matching, and forget their Xids")
    clearing.add_argument("gpus", metavar="GPU", nargs="*", help="an id as `list` shows it (default: all)")
    for action in listing, clearing:
        action.add_argument(
            "--local-name", "-local-name", metavar="NAME", default="", help="a second startd's local name"
        )


def run(arguments: argparse.Namespace) -> int:
    config = read_node_config(arguments.local_name)
    # The startd keeps a drop-in that was removed, until its next reconfig.
    if not config.is_true(SWITCH) and not _is_any_out(config):
        raise UserError(
            "this node has no quarantine; `condor_gpu_monitor configure --with quarantine` adds it"
        )
    if arguments.action == "clear":
        cleared = clear(config, arguments.gpus)
        again = "One that is still sick will be taken out again."
        print(f"Back in matching: {', '.join(cleared)}. {again}" if cleared else "No GPU is in quarantine.")
    elif arguments.json:
        print(json.dumps(OfflineList(config).read(), indent=2))
    else:
        lines = [printable(in_words(entry)) for entry in OfflineList(config).read()]
        print("\n".join(lines) or "No GPU is in quarantine.")
    return 0


def _is_any_out(config: NodeConfig) -> bool:
    try:
        return bool(OfflineList(config).read())
    except UserError:
        return False
