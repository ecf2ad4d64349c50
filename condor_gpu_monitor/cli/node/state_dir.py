"""The `--state-dir` option of the commands that read what a node's monitor wrote."""

from __future__ import annotations

import argparse
import os

from condor_gpu_monitor.node.startd.config import find_state_dir


def add_state_dir_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state-dir",
        metavar="DIR",
        help="the monitor's folder (default: GPU_MONITOR_STATE_DIR, or the standalone monitor's)",
    )


def state_dir(arguments: argparse.Namespace) -> str:
    return os.path.abspath(arguments.state_dir) if arguments.state_dir else find_state_dir()
