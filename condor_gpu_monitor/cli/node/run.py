"""`run`: the monitor itself."""

from __future__ import annotations

import argparse

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.settings import STANDALONE_STATE_DIR
from condor_gpu_monitor.node.monitor.start import run_standalone, run_without_arguments
from condor_gpu_monitor.node.monitor.tracking.startd import find_startd, local_name
from condor_gpu_monitor.node.startd.config import read_node_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--leases", action="store_true", help="publish this node's leases; the startd runs this"
    )
    mode.add_argument(
        "--standalone",
        action="store_true",
        help="keep the snapshot and the store on a machine without HTCondor",
    )
    parser.add_argument(
        "--state-dir", metavar="DIR", help=f"with --standalone (default: {STANDALONE_STATE_DIR})"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.standalone:
        return run_standalone(arguments.state_dir)
    if arguments.state_dir:
        raise UserError("--state-dir goes with --standalone; under HTCondor, set GPU_MONITOR_STATE_DIR")
    return _run_leases() if arguments.leases else run_without_arguments()


def _run_leases() -> int:
    from condor_gpu_monitor.leases.enforcement.publisher import publish_leases

    startd = find_startd()
    if not startd:
        raise UserError("only a startd runs this; see `configure --with leases`")
    return publish_leases(read_node_config(local_name(startd)), startd)
