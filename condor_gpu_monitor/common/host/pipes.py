"""Pipes that the loop can wait for. Read and close them through this module."""

from __future__ import annotations

import os
import select
import sys

if sys.platform == "win32":
    from condor_gpu_monitor.common.host.windows.pipes import has_input, inherited, make
    from condor_gpu_monitor.common.host.windows.pumps import READABLE, Poll, close, read

    def never_block(descriptor: int) -> None:
        """Not needed: a pump empties each pipe that the loop watches, and the others have room."""
else:
    READABLE, Poll = select.POLLIN, select.poll
    make, read, close = os.pipe, os.read, os.close

    def never_block(descriptor: int) -> None:
        os.set_blocking(descriptor, False)

    def has_input(descriptor: int) -> bool:
        """For a pipe that the loop doesn't watch. Its end counts as input."""
        mailbox = select.poll()
        mailbox.register(descriptor)
        return bool(mailbox.poll(0))

    inherited = int  # a child's descriptor, from the name that `python.start_with_pipes` gave it


__all__ = ["READABLE", "Poll", "close", "has_input", "inherited", "make", "read"]
