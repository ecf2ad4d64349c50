"""Pausing the running monitor from another process."""

from __future__ import annotations

import contextlib
import os
import time

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import users
from condor_gpu_monitor.node.monitor.state.folder import is_claimed, set_paused
from condor_gpu_monitor.node.snapshot import is_current, read_snapshot

_WAIT_SECONDS = 10.0


def request_pause(folder: str, paused: bool) -> bool:
    """Pause or resume the monitor, and wait until it has done so.

    Returns False if none is running; the next one obeys.
    """
    try:
        owner = os.stat(folder).st_uid
    except FileNotFoundError:
        raise UserError(f"{folder} does not exist: the monitor has not run here") from None
    if not users.may_act_for(owner):
        raise UserError("permission denied: only root and the monitor's user (condor) may pause or resume it")
    set_paused(folder, paused)
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        # The lock is free for a moment while a monitor restarts, but a new one starts as the marker says.
        if not is_claimed(folder):
            return False
        with contextlib.suppress(UserError):
            snapshot = read_snapshot(folder)
            if snapshot["paused"] == paused and is_current(snapshot["time"], time.time()):
                return True
        time.sleep(0.1)
    cause = "it is stopped or can't write" + ", or its worker is stuck in the driver" * paused
    raise UserError(f"the monitor has not answered in {_WAIT_SECONDS:.0f} s: {cause}")
