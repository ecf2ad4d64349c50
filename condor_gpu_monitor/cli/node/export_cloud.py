"""`export` to a cloud service, which exporters/destinations.py lists."""

from __future__ import annotations

import argparse
import random
import time

from condor_gpu_monitor.cli.node.export_service import Service, log
from condor_gpu_monitor.cli.node.state_dir import state_dir
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import parse_time
from condor_gpu_monitor.node.exporters.destinations import connect
from condor_gpu_monitor.node.exporters.position import Position, default_path
from condor_gpu_monitor.node.exporters.relay import Postponed, Relay
from condor_gpu_monitor.node.runtime.backoff import Backoff

_POLL = 5
_LONGEST_WAIT = 120


def run(arguments: argparse.Namespace) -> int:
    since = None if arguments.since is None else parse_time(arguments.since, time.time())
    folder = state_dir(arguments)
    destination = connect(arguments.destination, vars(arguments))
    position = Position(arguments.position_file or default_path(arguments.destination))
    service = Service()
    relay = Relay(folder, destination, position, arguments.interval, since, log.warning)
    if arguments.once:
        while not service.stopping and relay.send_next():
            pass
        print(f"Sent {relay.windows_sent} x {arguments.interval:g} s to {destination.name}.")
        return 1 if relay.refusals or service.stopping else 0
    log.info("sending %s to %s", folder, destination.name)
    backoff = Backoff(1.0, _LONGEST_WAIT)
    while not service.stopping:
        try:
            more = relay.send_next()
        except UserError as error:
            service.report(f"{error} (trying again)")
            # Spread out, so that a pool's nodes don't all come back at once.
            asked = error.seconds if isinstance(error, Postponed) else 0.0
            service.sleep(asked + backoff.failed() * random.uniform(0.5, 1))
            continue
        service.report(None)
        backoff.reset()
        if not more:
            service.sleep(_POLL)
    return 0
