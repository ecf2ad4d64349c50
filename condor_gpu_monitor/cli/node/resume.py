"""`resume`: ends a pause."""

from __future__ import annotations

import argparse

from condor_gpu_monitor.cli.node.state_dir import add_state_dir_option, state_dir
from condor_gpu_monitor.node.monitor.state.control import request_pause

add_arguments = add_state_dir_option


def run(arguments: argparse.Namespace) -> int:
    running = request_pause(state_dir(arguments), False)
    print("Resumed." if running else "The pause is lifted, but the monitor is not running.")
    return 0
