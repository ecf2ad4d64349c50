"""What the monitor saves so that a restart loses nothing."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Origin
from condor_gpu_monitor.node.monitor.state.format_1 import to_format_2
from condor_gpu_monitor.node.monitor.state.schema import DEVICE_STATE, ORIGIN, STARTER
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.sampling.device_state import DeviceState

FILE_NAME = "state.json"
_VERSION = 2


class Saved(NamedTuple):
    """The saved state.

    Its times are on the monitor's clock, and its runs go on only while its startd lives.
    """

    lifetime: str  # names the boot and the startd
    time: float
    wall_offset: float | None  # format 1 has none
    not_before: float
    devices: list[DeviceState]
    starters: list[Starter]
    origins: dict[int, Origin]
    job_ids: dict[str, str]


def encode(
    lifetime: str,
    time: float,
    not_before: float,
    devices: Iterable[DeviceState],
    starters: Iterable[Starter],
    origins: Mapping[int, Origin],
    job_ids: Mapping[str, str],
) -> bytes:
    """The content of `state.json`. Starters without a run are left out."""
    leavers = {origin.run for origin in origins.values()}
    state = {
        "version": _VERSION,
        "lifetime": lifetime,
        "time": time,
        "wall_offset": clock.wall_offset(),
        "not_before": not_before,
        "devices": list(map(DEVICE_STATE.dump, devices)),
        "starters": [STARTER.dump(starter) for starter in starters if starter.run],
        "origins": [(pid, ORIGIN.dump(origin)) for pid, origin in origins.items()],
        "job_ids": {run: job_id for run, job_id in job_ids.items() if run in leavers},
    }
    body = json.dumps(state, check_circular=False).encode()
    return b'{"crc32": "%08x", "state": %s}' % (zlib.crc32(body), body)


def decode(content: bytes) -> Saved:
    """Read the content of `state.json`. Raises ValueError if it is damaged, or of a later release."""
    head, _, body = content.partition(b'", "state": ')
    if head != b'{"crc32": "%08x' % zlib.crc32(body[:-1]):
        raise ValueError("its checksum is wrong")
    try:
        state = json.loads(body[:-1])
        if state["version"] == 1:
            state = to_format_2(state)
        elif state["version"] != _VERSION:
            raise ValueError(f"it has version {state['version']}, not {_VERSION}")
        return Saved(
            state["lifetime"],
            state["time"],
            state["wall_offset"],
            state["not_before"],
            list(map(DEVICE_STATE.load, state["devices"])),
            list(map(STARTER.load, state["starters"])),
            {pid: ORIGIN.load(origin) for pid, origin in state["origins"]},
            state["job_ids"],
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from None
