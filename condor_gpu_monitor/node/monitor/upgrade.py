"""Notices that our package was replaced under the running monitor."""

from __future__ import annotations

import os
import sys

import condor_gpu_monitor
from condor_gpu_monitor.common.host import clock

# pip needs a moment to put all the files in place.
_SETTLE_SECONDS = 2.0


def _signature() -> tuple[int, int] | None:
    try:
        status = os.stat(condor_gpu_monitor.__file__)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class UpgradeWatch:
    def __init__(self) -> None:
        self._loaded = self._latest = _signature()
        self._since = 0.0
        self._command = os.path.realpath(sys.argv[0])

    def has_begun(self) -> bool:
        """Whether our package has changed, or the command is a link that now leads to another version."""
        return _signature() not in (None, self._loaded) or os.path.realpath(sys.argv[0]) != self._command

    def is_complete(self) -> bool:
        """Whether a new package is wholly in place.

        If ours was only deleted, the monitor works on with the code that it has.
        """
        signature = _signature()
        if signature != self._latest:
            self._latest, self._since = signature, clock.now()
        # pip writes the command last, after it has compiled every module.
        is_whole = signature is not None and os.path.exists(sys.argv[0])
        return is_whole and signature != self._loaded and clock.now() - self._since > _SETTLE_SECONDS
