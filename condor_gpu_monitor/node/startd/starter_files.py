"""The slots of a pilot's startd, which has no tools to ask it with, from the files that its starters write.

Jobs run as our own user there. Each has its ads in its folder, and its starter's log names its process.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping, Sequence
from typing import Any

from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import Slots, has_gpus, parse_slots, split_ids

_MOST_BYTES = 1024 * 1024
_LOG_TAIL = 256 * 1024
_STRING = r'"((?:[^"\\]|\\.)*)"'
_LINE = re.compile(r"^(\w+) = (.*)$", re.MULTILINE)
_OF_MACHINE = re.compile(r"name|backfillslot|(assigned|detected|offline|total)?gpus|gpus_\w+")
_OF_JOB = re.compile(
    r"globaljobid|clusterid|procid|user|owner|jobuniverse|wantftoncheckpoint|wantcheckpointsignal|interactivejob"
)


def _value(text: str) -> object:
    """None for an expression."""
    if string := re.fullmatch(_STRING, text):
        return string[1].replace('\\"', '"')
    if text.startswith("["):
        return dict(re.findall(rf"(\w+) = {_STRING}", text))
    return int(text) if re.fullmatch(r"\d{1,18}", text) else {"true": True, "false": False}.get(text)


def parse_ad(text: str, wanted: re.Pattern[str]) -> dict[str, Any]:
    pairs = ((name.lower(), value) for name, value in _LINE.findall(text))
    return {name: _value(value) for name, value in pairs if wanted.fullmatch(name)}


def _read(path: str, most: int) -> tuple[str, float]:
    """The file's end, and when it was written. A job may have put anything in its place."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return "", 0.0
            file.seek(max(0, status.st_size - most))
            return file.read(most).decode(errors="replace"), status.st_mtime
    except OSError:
        return "", 0.0


def parse_log(text: str, starter: int, written: float) -> dict[str, Any]:
    """What one starter has logged of its job, as attributes of its slot."""
    said = "".join(re.findall(rf"\(pid:{starter}\) (?:\([^)\n]*\) )*(.*\n)", text))
    _, banner, said = said.rpartition(f"** PID = {starter}")
    # A PreCmd is announced as a script. After the job come its restarts and condor_ssh_to_job's sshd.
    started = re.findall(r"^About to exec (\w+ script): |^Create_Process succeeded, pid=(\d+)", said, re.M)
    pids = [pid for (script, _), (_, pid) in zip([("", ""), *started], started) if pid and not script]
    facts: dict[str, Any] = {"jobpid": int(pids[0])} if pids else {"jobistocome": bool(banner)}
    if re.findall(r"^(Suspending|Continuing) all jobs", said, re.M)[-1:] == ["Suspending"]:
        facts.update(activity="Suspended", enteredcurrentactivity=int(written))
    return facts


def _whole_pilot(machine: Mapping[str, Any]) -> dict[str, Any]:
    """An ad that holds each of the pilot's GPUs, as often as jobs may."""
    ids = split_ids(str(machine.get("detectedgpus") or ""))
    # 23.9 lists repeats, and then gives each GPU to one job only.
    if machine.get("totalgpus") == len(set(ids)):
        ids = list(dict.fromkeys(ids))
    return {"name": "pilot@", "assignedgpus": ",".join(ids), "offlinegpus": machine.get("offlinegpus")}


class StarterFiles:
    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        # By starter. A job may delete its files, so they are read once.
        self._ads: dict[ProcessId, dict[str, Any]] = {}
        self._machine: dict[str, Any] = {}

    def slots(self, starters: Mapping[ProcessId, Sequence[str]], with_properties: Sequence[str]) -> Slots:
        """`starters` has each one's arguments."""
        found = {key: self._ads.get(key) or self._read_ads(key.pid) for key in starters}
        self._ads = {key: ad for key, ad in found.items() if ad}
        ads = [self._with_log(ad, starters[key]) for key, ad in self._ads.items() if has_gpus(ad)]
        nested = {name: value for name, value in self._machine.items() if isinstance(value, dict)}
        slots = parse_slots([{**nested, **_whole_pilot(self._machine)}, *ads], with_properties)
        return slots._replace(unread=[key.pid for key, ad in found.items() if not ad])

    def _read_ads(self, starter: int) -> dict[str, Any]:
        """Empty until the starter has written them. It writes the machine's last, in the order of names."""
        folder = os.path.join(self._config.get("EXECUTE"), f"dir_{starter}")
        folder += "/scratch" * self._config.nested_scratch
        text = _read(f"{folder}/.machine.ad", _MOST_BYTES)[0]
        machine = parse_ad(text[: text.rfind("\n") + 1], _OF_MACHINE)
        if "name" not in machine:
            return {}
        job = parse_ad(_read(f"{folder}/.job.ad", _MOST_BYTES)[0], _OF_JOB)
        if "globaljobid" not in job:
            return {}
        self._machine.update(machine)
        return {
            **machine,
            **job,
            "slottype": "Dynamic",  # so that only the whole pilot's ad counts the copies of a GPU
            "starterpid": starter,
            "jobid": f"{job.get('clusterid')}.{job.get('procid')}",
            "remoteuser": job.get("user") or job.get("owner"),
        }

    def _with_log(self, ad: dict[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
        suffixes = [f".{value}" for flag, value in zip(arguments, arguments[1:]) if flag == "-a"]
        text, written = _read(self._config.get("STARTER_LOG") + "".join(suffixes), _LOG_TAIL)
        facts = parse_log(text, ad["starterpid"], written)
        if "jobpid" in facts:
            ad.setdefault("jobpid", facts["jobpid"])
        return {**facts, **ad}
