"""What starters' files say of their slots and jobs, for what the startd can't be asked or doesn't know.

Each job has its ads in its folder, and its starter's log names its processes.
"""

from __future__ import annotations

import _socket as socket  # The module around it would take 200 KiB.
import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from condor_gpu_monitor import courier
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import Slots, has_gpus, parse_slots, split_ids

_MOST_BYTES = 1024 * 1024
_LOG_TAIL = 256 * 1024
_STRING = r'"((?:[^"\\]|\\.)*)"'
_LINE = re.compile(r"^(\w+) = (.*)$", re.MULTILINE)
_OF_MACHINE = re.compile(r"name|backfillslot|(assigned|detected|offline|total)?gpus|gpus_\w+")
_OF_JOB = re.compile(
    r"globaljobid|clusterid|procid|user|owner|jobuniverse|wantftoncheckpoint|wantcheckpointsignal|"
    r"interactivejob|successcheckpointexitcode"
)
_OF_SLOT = re.compile(f"{_OF_MACHINE.pattern}|{_OF_JOB.pattern}|jobid|jobpid|jobstart|remoteuser")
_COURIER_SECONDS = 2.0


def _value(text: str) -> object:
    """The value of a ClassAd literal, or None for an expression."""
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


def _read_log(config: NodeConfig, arguments: Sequence[str]) -> tuple[str, float]:
    """The end of the log of the starter with these arguments, and when it was written."""
    suffixes = [f".{value}" for flag, value in zip(arguments, arguments[1:]) if flag == "-a"]
    return _read(config.get("STARTER_LOG") + "".join(suffixes), _LOG_TAIL)


def _lines_of(starter: int, log: str) -> tuple[str, str]:
    """The starter's first line, if the log still has that, and those after it."""
    said = "".join(re.findall(rf"\(pid:{starter}\) (?:\([^)\n]*\) )*(.*\n)", log))
    return said.rpartition(f"** PID = {starter}")[1:]


def logged_exits(config: NodeConfig, starter: int, arguments: Sequence[str]) -> dict[int, int | None]:
    """By pid and in order, the exit code of each process of the job. None if it was killed or told to end."""
    said = _lines_of(starter, _read_log(config, arguments)[0])[1]
    is_ending = re.search(r"^Shutdown\w+ all jobs", said, re.M)
    exits = re.findall(r"^Process exited, pid=(\d+), (?:status=(\d+)|signal)", said, re.M)
    return {int(pid): int(code) if code and not is_ending else None for pid, code in exits}


def parse_log(text: str, starter: int, written: float) -> dict[str, Any]:
    """What one starter has logged of its job, as attributes of its slot."""
    banner, said = _lines_of(starter, text)
    # A PreCmd is announced as a script. After the job come its restarts and condor_ssh_to_job's sshd.
    started = re.findall(r"^About to exec (\w+ script): |^Create_Process succeeded, pid=(\d+)", said, re.M)
    pids = [pid for (script, _), (_, pid) in zip([("", ""), *started], started) if pid and not script]
    facts: dict[str, Any] = {"jobpid": int(pids[0])} if pids else {"jobistocome": bool(banner)}
    if re.findall(r"^(Suspending|Continuing) all jobs", said, re.M)[-1:] == ["Suspending"]:
        facts.update(activity="Suspended", enteredcurrentactivity=int(written))
    return facts


def _ask_courier(path: str, starter: int) -> list[str]:
    """The texts of a job's `.machine.ad` and `.job.ad`. They are empty where the courier can't tell."""
    try:
        with closing(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) as connection:
            connection.settimeout(_COURIER_SECONDS)
            connection.connect(path)
            connection.send(b"%d ads\n" % starter)
            return [*connection.recv(courier.LARGEST_REQUEST).decode(errors="replace").split("\0"), "", ""][
                1:3
            ]
    except OSError:
        return ["", ""]


def _whole_machine(machine: Mapping[str, Any]) -> dict[str, Any]:
    """An ad that holds each of the startd's GPUs, as often as jobs may."""
    ids = split_ids(str(machine.get("detectedgpus") or ""))
    # 23.9 lists repeats, and then gives each GPU to one job only.
    if machine.get("totalgpus") == len(set(ids)):
        ids = list(dict.fromkeys(ids))
    return {"name": "machine@", "assignedgpus": ",".join(ids), "offlinegpus": machine.get("offlinegpus")}


class StarterFiles:
    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        # By starter. A job may delete its files, so they are read once.
        self._ads: dict[ProcessId, dict[str, Any]] = {}
        self._machine: dict[str, Any] = {}

    def slots(self, starters: Mapping[ProcessId, Sequence[str]], with_properties: Sequence[str]) -> Slots:
        """The slots that the starters' files describe. `starters` has each one's arguments."""
        found = {key: self._ads.get(key) or self._read_ads(key.pid) for key in starters}
        self._ads = {key: ad for key, ad in found.items() if ad}
        ads = [self._with_log(ad, starters[key]) for key, ad in self._ads.items() if has_gpus(ad)]
        nested = {name: value for name, value in self._machine.items() if isinstance(value, dict)}
        slots = parse_slots([{**nested, **_whole_machine(self._machine)}, *ads], with_properties)
        return slots._replace(unread=[key.pid for key, ad in found.items() if not ad])

    def _read_ads(self, starter: int) -> dict[str, Any]:
        """The attributes in a starter's ad files, which are empty until they are written.

        A starter writes the machine's ad last, in the order of names.
        """
        machine_text, job_text = self._texts(starter)
        machine = parse_ad(machine_text[: machine_text.rfind("\n") + 1], _OF_MACHINE)
        job = parse_ad(job_text, _OF_SLOT if job_text is machine_text else _OF_JOB)
        if "name" not in machine or "globaljobid" not in job:
            return {}
        self._machine.update(machine)
        return {
            "jobid": f"{job.get('clusterid')}.{job.get('procid')}",
            "remoteuser": job.get("user") or job.get("owner"),
            **machine,
            **job,
            "slottype": "Dynamic",  # so that only the whole machine's ad counts the copies of a GPU
            "starterpid": starter,
        }

    def _texts(self, starter: int) -> Sequence[str]:
        """The slot's ad and the job's. Where the job's folder is closed to us, one text may hold both."""
        config = self._config
        folders = [os.path.join(execute, f"dir_{starter}") for execute in config.execute_dirs]
        folder = next(filter(os.path.lexists, folders), None)
        if folder is None:
            return "", ""
        scratch = folder + "/scratch" * config.nested_scratch
        if os.access(scratch, os.X_OK):
            return [_read(f"{scratch}/.{name}.ad", _MOST_BYTES)[0] for name in ("machine", "job")]
        if config.nested_scratch:
            return [_read(f"{folder}/htcondor/{courier.FILE_NAME}", _MOST_BYTES)[0]] * 2
        return _ask_courier(config.courier_socket, starter)

    def _with_log(self, ad: dict[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
        text, written = _read_log(self._config, arguments)
        facts = parse_log(text, ad["starterpid"], written)
        if "jobpid" in facts:
            ad.setdefault("jobpid", facts["jobpid"])
        return {**facts, **ad}
