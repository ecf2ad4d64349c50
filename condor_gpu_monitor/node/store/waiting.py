"""Finished runs that the store can't take now, kept beside it so that they outlast the monitor."""

from __future__ import annotations

import contextlib
import json
import os

from condor_gpu_monitor.common.host.files import remove_file, replace_file
from condor_gpu_monitor.node.store.entries import RunRow

FILE_NAME = "waiting-runs.json"
_TYPES = [str, int, int, str, str, bool]


class WaitingRuns:
    """A file of the finished runs that the store can't take now, so that they outlast the monitor.

    It raises nothing: the store's own fault is the one to report.
    """

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, FILE_NAME)
        self._kept: list[RunRow] = []

    def read(self) -> list[RunRow]:
        with contextlib.suppress(OSError, ValueError, TypeError), open(self._path, "rb") as file:
            self._kept = [RunRow(*row) for row in json.load(file) if list(map(type, row)) == _TYPES]
        return list(self._kept)

    def keep(self, runs: list[RunRow]) -> None:
        if runs == self._kept:
            return
        with contextlib.suppress(OSError):
            if runs:
                replace_file(self._path, json.dumps(runs).encode())
            else:
                remove_file(self._path)
            self._kept = runs
