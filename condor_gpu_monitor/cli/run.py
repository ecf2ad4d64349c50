"""`run`: the monitor itself."""

from __future__ import annotations

import argparse

from condor_gpu_monitor.errors import UserError
from condor_gpu_monitor.monitor.start import run_standalone, run_without_arguments
from condor_gpu_monitor.settings import STANDALONE_STATE_DIR


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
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
    return run_without_arguments()
