"""Our part of the startd's list of offline GPUs. The startd holds it in memory, with each GPU's cause."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

from condor_gpu_monitor.common.attributes.text import literal
from condor_gpu_monitor.node.snapshot import QuarantineEntry
from condor_gpu_monitor.node.startd.config import NodeConfig, read_config
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

_ATTRIBUTE = "GPUsQuarantine"
_IDS, _CAUSES = "GPU_MONITOR_OFFLINE", "GPU_MONITOR_OFFLINE_CAUSES"
_SITE_LIST = "OFFLINE_MACHINE_RESOURCE_GPUs"
_ENTRY = re.compile(r'\[ Ids = "([^"]*)"; Cause = "([^"]*)"; Detail = "([^"]*)"; Since = (\d{1,10}) \]')
# A daemon expands macros in its knobs as root, and a process's name is a user's text.
_NOT_PLAIN = re.compile(r"[^\w .,:()/%+@'-]", re.ASCII)
_LONGEST_DETAIL = 200
# At a reconfig, a startd that can't parse one of these exits, and so ends its jobs.
_POLICY = (
    "START|RANK|IS_?OWNER|CPU_?BUSY|SLOT_?WEIGHT|CLAIM_WORKLIFE|MAXJOBRETIREMENTTIME|MACHINEMAXVACATETIME|"
    "(SUSPEND|CONTINUE|PREEMPT|KILL|WANT_SUSPEND|WANT_VACATE)(_VANILLA)?|WANT_HOLD(_REASON|_SUBCODE)?|"
    "PERIODIC_CHECKPOINT|RUNBENCHMARKS|(START|EVICT)_BACKFILL|FETCHWORKDELAY|(UN)?HIBERNATE"
)
# Unlike `read_config`, it keeps all of a value that has several lines.
_WHOLE_VALUE = re.compile(r"^[\w.]+ (?:=(.*?)|@=(\w+)(.*?)\n@\2)\n # at: ", re.MULTILINE | re.DOTALL)


def plain_detail(text: str) -> str:
    return _NOT_PLAIN.sub("?", text)[:_LONGEST_DETAIL]


def ids_of(entries: Sequence[QuarantineEntry]) -> list[str]:
    return sorted(name for entry in entries for name in entry["condor_ids"])


def in_words(entry: QuarantineEntry) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["since"]))
    return f"{', '.join(entry['condor_ids'])} since {since}: {entry['detail']} [{entry['cause']}]"


def as_knob(entries: Sequence[QuarantineEntry]) -> str:
    return literal(
        [
            {"Ids": ",".join(ids), "Cause": e["cause"], "Detail": e["detail"], "Since": e["since"]}
            for e in entries
            # `literal` cuts a string at 300 characters.
            for ids in (e["condor_ids"][at : at + 4] for at in range(0, len(e["condor_ids"]), 4))
        ]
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
    """Each method runs HTCondor's tools, so it blocks, and may raise ToolError."""

    def __init__(self, config: NodeConfig, startd_pid: int | None = None, seconds: float = 10.0) -> None:
        self._config, self._startd_pid, self._seconds = config, startd_pid, seconds

    def read(self) -> list[QuarantineEntry]:
        """What is in force."""
        try:
            return from_knob(self._ask(_ATTRIBUTE))
        except ToolError as error:
            if "Not defined" in str(error):
                return []
            raise

    def stage(self, entries: Sequence[QuarantineEntry]) -> None:
        """For the next reconfig. With the entries that are in force, it only tries whether we may."""
        ids, causes = " ".join(ids_of(entries)), as_knob(entries) if entries else "undefined"
        try:
            # Never -runset: for any but the last knob that was set, it corrupts the startd's memory.
            self._ask("-rset", f"{_IDS} = {ids}", f"{_CAUSES} = {causes}")
        except ToolError as error:
            if "Attempt to" not in str(error):
                raise
            raise ToolError(
                "the startd refuses changes to its offline GPUs: restart it once after `configure --with "
                "quarantine`, and see that ALLOW_ADMINISTRATOR admits the monitor's user"
            ) from None

    def write(self, entries: Sequence[QuarantineEntry]) -> None:
        try:
            self._check_policy()
        except ToolError as error:
            raise ToolError(f"no reconfig while the configuration on disk is faulty: {error}") from None
        if entries and (cause := why_overridden(self._config)):
            raise ToolError(cause)
        self.stage(entries)
        run_tool([self._config.tool("condor_reconfig"), "-startd", "-addr", self._address()])

    def _check_policy(self) -> None:
        name = self._config.local_name
        wanted = rf"^((STARTD|{re.escape(name or 'STARTD')})\.)?(SLOT(_TYPE_)?\d+_)?({_POLICY})$"
        as_startd = "-subsystem", "STARTD", *(("-local-name", name) if name else ())
        dump = run_tool(
            [self._config.tool("condor_config_val"), *as_startd, "-verbose", "-dump", "-expand", wanted]
        )
        values = {(line or lines).strip() for line, _, lines in _WHOLE_VALUE.findall(dump)} - {""}
        # This sorts no ads, but it parses each key as the startd would. The space keeps a minus from a flag.
        keys = [word for value in sorted(values) for word in ("-sort", f" {value}")]
        run_tool([self._config.tool("condor_status"), "-ads", "/dev/null", "-json", *keys])

    def _address(self) -> str:
        return self._config.startd_address(self._startd_pid)

    def _ask(self, *words: str) -> str:
        tool = self._config.tool("condor_config_val")
        return run_tool([tool, "-startd", "-address", self._address(), *words], self._seconds)
