"""`pause`: makes the monitor let go of the driver."""

from __future__ import annotations

import argparse

from condor_gpu_monitor.cli.node.state_dir import add_state_dir_option, state_dir
from condor_gpu_monitor.node.monitor.state.control import request_pause

add_arguments = add_state_dir_option


def run(arguments: argparse.Namespace) -> int:
    if request_pause(state_dir(arguments), True):
        print(
            "Paused: the monitor has let go of the driver. Run `condor_gpu_monitor resume` when you are done."
        )
    else:
        print(
            "No monitor is running here, unless as a plain replacement, which can't be paused. "
            "The next will start paused, until `condor_gpu_monitor resume` or a reboot."
        )
    return 0
