"""The startd's own history file, which has an ad for each run that has ended on the node."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from condor_gpu_monitor.common.model import SlotJob
from condor_gpu_monitor.node.startd.slots import split_ids
from condor_gpu_monitor.node.startd.starter_files import parse_ad

_WANTED = re.compile(
    "globaljobid|clusterid|procid|owner|remotehost|assignedgpus|gpusprovisioned|jobpid|jobstartdate|"
    "completiondate|remotewallclocktime"
)
_FIRST_TAIL = _LONGEST_LINE = 64 * 1024


class EndedRun(NamedTuple):
    """A run on a GPU. Its times are whole Unix seconds."""

    job: SlotJob
    gpu_ids: list[str]
    start: int
    end: int


def read_ended_runs(path: str, since: float) -> list[EndedRun]:
    """The GPU runs whose starters exited from the Unix time `since` on, in the file and its rotated ones."""
    folder, name = os.path.split(path)
    runs: list[EndedRun] = []
    for entry in os.scandir(folder):
        if (entry.name + ".").startswith(name + ".") and entry.stat().st_mtime >= since - 1:
            with open(entry.path, "rb") as file:
                runs += filter(None, (_ended_run(ad, since) for ad in _ads_since(file, since)))
    return runs


def _ads_since(file: BinaryIO, since: float) -> Iterator[dict[str, Any]]:
    """Yield the ads at the file's end, from one that is older than `since` on."""
    size, length = file.seek(0, os.SEEK_END), _FIRST_TAIL
    while length < size:
        file.seek(size - length)
        ads = _ads(file)
        next(ads, None)  # It lacks its first lines.
        exited = next(ads, {}).get("completiondate")
        if isinstance(exited, int) and exited < since - 1:
            return ads
        length *= 4
    file.seek(0)
    return _ads(file)


def _ads(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """Yield the file's ads. A job may have made a line very long, so only a part of each line is held."""
    kept, is_line_start = "", True
    while line := file.readline(_LONGEST_LINE).decode(errors="replace"):
        if is_line_start and line.startswith("*** "):
            yield parse_ad(kept, _WANTED)
            kept = ""
        elif is_line_start and line.endswith("\n") and _WANTED.fullmatch(line.partition(" ")[0].lower()):
            kept += line
        is_line_start = line.endswith("\n")


def _ended_run(ad: dict[str, Any], since: float) -> EndedRun | None:
    """The run in a history ad, if it ended from `since` on.

    None too for a job that had no GPU, or whose program never started.
    """
    name, ids = ad.get("globaljobid"), ad.get("assignedgpus")
    exited, seconds, start = ad.get("completiondate"), ad.get("remotewallclocktime"), ad.get("jobstartdate")
    if not (isinstance(name, str) and isinstance(ids, str) and ids and ad.get("gpusprovisioned") != 0):
        return None
    if not (isinstance(exited, int) and isinstance(seconds, int) and isinstance(start, int)):
        return None
    # A job that didn't start here still has the start of its first run, or none.
    if exited < since - 1 or not (ad.get("jobpid") and exited - seconds <= start <= exited):
        return None
    slot, at, _ = str(ad.get("remotehost")).partition("@")
    job = SlotJob(
        name, f"{ad.get('clusterid')}.{ad.get('procid')}", str(ad.get("owner")), slot if at else "slot1"
    )
    return EndedRun(job, split_ids(ids), start, exited)
