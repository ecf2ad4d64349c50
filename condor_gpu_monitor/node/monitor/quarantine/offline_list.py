"""Reads and writes the quarantine's part of a startd's list of offline GPUs, with each GPU's cause."""

from __future__ import annotations

import _socket as socket  # The module around it would take 200 KiB.
import os
import re
import time
from collections.abc import Sequence
from contextlib import closing

from condor_gpu_monitor import courier
from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.node.monitor.quarantine.reconfig_check import check_reconfig
from condor_gpu_monitor.node.snapshot import QuarantineEntry
from condor_gpu_monitor.node.startd.config import NodeConfig, read_config
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

_ATTRIBUTE = "GPUsQuarantine"
_IDS = "GPU_MONITOR_OFFLINE"
_FILE_KNOB = "GPU_MONITOR_QUARANTINE_FILE"
_SITE_LIST = "OFFLINE_MACHINE_RESOURCE_GPUs"
_ENTRY = re.compile(r'\[ Ids = "([^"]*)"; Cause = "([^"]*)"; Detail = "([^"]*)"; Since = (\d{1,10}) \]')
_LONGEST_DETAIL = 200
_RECONFIG_POLLS, _POLL_SECONDS = 10, 0.5


def plain_detail(text: str) -> str:
    """Make text fit for the startd's configuration. It may hold a process's name, which a user chose."""
    return "".join(char if char in courier.DETAIL_CHARACTERS else "?" for char in text[:_LONGEST_DETAIL])


def ids_of(entries: Sequence[QuarantineEntry]) -> list[str]:
    return sorted(name for entry in entries for name in entry["condor_ids"])


def in_words(entry: QuarantineEntry) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["since"]))
    return f"{', '.join(entry['condor_ids'])} since {since}: {entry['detail']} [{entry['cause']}]"


def as_request(entries: Sequence[QuarantineEntry]) -> str:
    """The entries as `courier.set_offline` takes them."""
    return "".join(
        f"{','.join(e['condor_ids'])}\t{e['cause']}\t{e['since']}\t{e['detail']}\n" for e in entries
    )


def from_knob(text: str) -> list[QuarantineEntry]:
    ids: dict[tuple[str, str, int], list[str]] = {}
    for names, cause, detail, since in _ENTRY.findall(text):
        ids.setdefault((cause, detail, int(since)), []).extend(names.split(","))
    return [{"condor_ids": ids[key], "cause": key[0], "detail": key[1], "since": key[2]} for key in ids]


def why_overridden(config: NodeConfig) -> str | None:
    """In words, what in the configuration on disk keeps our list from counting."""
    knobs = read_config(_SITE_LIST, "STARTD", config.local_name, config.tool("condor_config_val"))
    if f"$({_IDS})" in knobs.sources.get(_SITE_LIST.upper(), ""):
        return None
    return f"{_SITE_LIST} in {knobs.place(_SITE_LIST)} lacks $({_IDS}), so no GPU can be taken out"


class OfflineList:
    """One startd's GPUs in quarantine. Each method blocks, and may raise ToolError."""

    def __init__(self, config: NodeConfig, startd_pid: int | None = None, seconds: float = 10.0) -> None:
        self._config, self._startd_pid, self._seconds = config, startd_pid, seconds

    def startd_pid(self) -> int:
        return self._startd_pid or int(self._ask("PID"))

    def read(self) -> list[QuarantineEntry]:
        """The entries that the startd has loaded."""
        try:
            return from_knob(self._ask(_ATTRIBUTE))
        except ToolError as error:
            if "Not defined" in str(error):
                return []
            raise

    def has_runtime_config(self) -> bool:
        """Whether the startd holds values that were set through its runtime configuration."""
        return "\n# from <runtime>" in self._ask("-summary")

    def stage(self, entries: Sequence[QuarantineEntry]) -> None:
        """Write the file that the startd loads at its next reconfig."""
        self._set(entries, reconfig=False)

    def write(self, entries: Sequence[QuarantineEntry]) -> None:
        """Write the file, and have the startd load it."""
        check_reconfig(self._config, self._address())
        if entries and (cause := why_overridden(self._config)):
            raise ToolError(cause)
        self._set(entries, reconfig=True)
        for _ in range(_RECONFIG_POLLS):
            if ids_of(self.read()) == ids_of(entries):
                return
            time.sleep(_POLL_SECONDS)

    def _set(self, entries: Sequence[QuarantineEntry], reconfig: bool) -> None:
        if not self._config.get(_FILE_KNOB):
            raise ToolError(
                "the quarantine's drop-in is missing or from an earlier release: run "
                "`condor_gpu_monitor configure --with quarantine`, then condor_reconfig"
            )
        pid = self.startd_pid()
        owner = proc.real_uid(pid)
        if owner == 0 and os.geteuid() != 0:
            self._ask_courier(f"{pid} offline{'+reconfig' * reconfig}\n{as_request(entries)}")
            return
        path = courier.OFFLINE_FILE if os.geteuid() == 0 else self._config.get(_FILE_KNOB)
        try:
            courier.set_offline(path, pid, as_request(entries), reconfig)
        except OSError as error:
            advice = f"; set {_FILE_KNOB} to a file that the pool's user may write" * (owner != 0)
            raise ToolError(f"cannot write {path}: {error.strerror}{advice}") from None

    def _ask_courier(self, request: str) -> None:
        if not self._config.settings()[0].courier:
            raise ToolError(
                f"the quarantine needs the courier, which {self._config.place('GPU_MONITOR_COURIER')} "
                "declines: remove GPU_MONITOR_COURIER there, then run condor_reconfig"
            )
        with closing(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) as connection:
            connection.settimeout(self._seconds)
            try:
                connection.connect(self._config.courier_socket)
                connection.send(request.encode())
                outcome = int(connection.recv(64).split()[1])
            except (OSError, IndexError):
                raise ToolError(
                    "the quarantine needs the courier, which does not answer: run "
                    "`condor_gpu_monitor configure`, then condor_reconfig"
                ) from None
        if outcome:
            raise ToolError(f"the courier cannot write {courier.OFFLINE_FILE}: {os.strerror(outcome)}")

    def _address(self) -> str:
        return self._config.startd_address(self._startd_pid)

    def _ask(self, *words: str) -> str:
        tool = self._config.tool("condor_config_val")
        return run_tool([tool, "-startd", "-address", self._address(), *words], self._seconds)
