"""Keeps the Xids that await a GPU reset across restarts of the startd: the driver reports each only once."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from condor_gpu_monitor.common.host.files import replace_file
from condor_gpu_monitor.common.host.system import boot_id
from condor_gpu_monitor.common.model import OK, Reading
from condor_gpu_monitor.node.fitness import was_reset
from condor_gpu_monitor.node.monitor.state.folder import XID_ALARMS
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import WorkerThread
from condor_gpu_monitor.node.sampling.device_state import DeviceState


class _Alarm(NamedTuple):
    xids: list[int]
    signs: dict[str, float]  # the board's counters, in which a later reset shows


class XidAlarms:
    """Each board's Xids that await a reset, saved in the monitor's folder."""

    def __init__(self, thread: WorkerThread, log: Log, folder: str) -> None:
        self._thread, self._path = thread, os.path.join(folder, XID_ALARMS)
        self._inherited: dict[str, _Alarm] = {}  # by board, until that has been read
        try:
            self._inherited = _load(self._path)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            log.note(XID_ALARMS, "it can't be read, so the Xids from before this startd are forgotten")
        self._saved = {name: alarm.xids for name, alarm in self._inherited.items()}

    def update(self, states: Mapping[str, DeviceState]) -> None:
        """Restore each board's saved Xids unless it was reset, and save those that it has now."""
        for name in self._inherited.keys() & states.keys():
            board = states[name]
            if board.health == OK and board.updated is not None:
                alarm = self._inherited.pop(name)
                if not was_reset(alarm.signs, board.hardware.signs):
                    board.hardware.add(Reading(name, board.updated, xids=tuple(alarm.xids)))
        present = {name: s.hardware for name, s in states.items() if s.hardware.xids}
        alarms = {**self._inherited, **{n: _Alarm(list(h.xids), h.signs) for n, h in present.items()}}
        xids = {name: alarm.xids for name, alarm in alarms.items()}
        if xids != self._saved:
            self._saved, content = xids, json.dumps({"boot": boot_id(), "boards": alarms}).encode()
            self._thread.submit(XID_ALARMS, partial(replace_file, self._path, content))

    def clear(self, state: DeviceState) -> None:
        self._inherited.pop(state.device.id, None)
        state.hardware.forgive()

    def clear_all(self, states: Mapping[str, DeviceState]) -> None:
        self._inherited.clear()
        for state in states.values():
            state.hardware.forgive()


def _load(path: str) -> dict[str, _Alarm]:
    with open(path, "rb") as file:
        saved = json.load(file)
    boards = saved["boards"] if saved["boot"] == boot_id() else {}  # A reboot resets them all.
    return {
        name: _Alarm(list(map(int, xids)), {sign: float(value) for sign, value in signs.items()})
        for name, (xids, signs) in boards.items()
    }
