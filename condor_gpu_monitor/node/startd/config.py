"""HTCondor's configuration, as the startd sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from condor_gpu_monitor.common.settings import (
    BOOLEAN_KNOBS,
    BOOLEAN_WORDS,
    KNOBS,
    STANDALONE_STATE_DIR,
    Settings,
    parse_settings,
)
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

CRON_JOB = "GPU_ACCOUNTING"
LOG_NAME = "GPUMonitorLog"
# A change to any of these restarts the monitor, so the quarantine's list of offline GPUs is left out.
_WANTED = (
    rf"GPU_MONITOR(?!_OFFLINE)|_HOOK_|EXECUTE$|{CRON_JOB}_METRICS|"
    r"(^|\.)(LOG|LOCK|SPOOL|BIN|SBIN|LIBEXEC|DOCKER|CONDOR_VERSION|STARTD_LOG|STARTD_ADDRESS_FILE|"
    r"STARTER_LOG|STARTD_HISTORY|IS_GLIDEIN|USE_PROCESS_GROUPS|STARTER_NESTED_SCRATCH)$"
)
# A pilot has no condor_config_val, so its startd hands us each knob in a variable that begins so.
HANDED_KNOB = "PILOT_KNOB_"
# Earlier releases ignore the knob.
_FIRST_WITH_NESTED_SCRATCH = 24, 7, 3
_PLACE = re.compile(r"^([\w.]+) =.*\n # at: (.*)", re.MULTILINE)
_SOURCE = re.compile(r"^([\w.]+) =.*\n # at: .*\n # raw: (.*)", re.MULTILINE)
_KNOB_LINE = re.compile(r"^([\w.]+) = ?(.*)$", re.MULTILINE)


def parse_dump(text: str, prefixes: tuple[str, ...]) -> dict[str, str]:
    """Knobs in capitals, from `condor_config_val -dump`. A later prefix beats an earlier one and none."""
    return _by_name(_KNOB_LINE.findall(text), prefixes)


def _by_name(pairs: list[tuple[str, str]], prefixes: tuple[str, ...]) -> dict[str, str]:
    knobs = {name.upper(): value.strip() for name, value in pairs}
    for prefix in prefixes:
        start = f"{prefix.upper()}."
        knobs.update({name[len(start) :]: value for name, value in knobs.items() if name.startswith(start)})
    return knobs


def read_config(
    pattern: str,
    subsystem: str = "STARTD",
    local_name: str = "",
    tool: str = "condor_config_val",
    seconds: float = 10.0,
) -> NodeConfig:
    """The knobs on disk whose names match the regular expression, as `subsystem` would read them."""
    named = ["-local-name", local_name] if local_name else []
    text = run_tool([tool, "-subsystem", subsystem, *named, "-verbose", "-dump", "-expand", pattern], seconds)
    prefixes = (subsystem, local_name) if local_name else (subsystem,)
    places, sources = (_by_name(part.findall(text), prefixes) for part in (_PLACE, _SOURCE))
    return NodeConfig(parse_dump(text, prefixes), local_name, places, sources)


def environment_knobs() -> dict[str, str]:
    """Our knobs in HTCondor's environment form, for machines without it."""
    return {knob: os.environ[f"_CONDOR_{knob}"] for knob in KNOBS.values() if f"_CONDOR_{knob}" in os.environ}


@cache
def _evaluate_boolean(tool: str, expression: str) -> bool | None:
    """Evaluate a ClassAd expression with HTCondor's tool, since its library would double our memory."""
    return BOOLEAN_WORDS.get(run_tool([tool, "-quiet", f"ifThenElse(({expression}), true, false)"]).strip())


class NodeConfig(NamedTuple):
    knobs: Mapping[str, str]
    local_name: str = ""
    places: Mapping[str, str] = {}  # by knob, the file and line that set it
    sources: Mapping[str, str] = {}  # by knob, its value before macros were expanded
    has_tools: bool = True  # false under the pilots' bundle, which never runs them

    def get(self, name: str) -> str:
        """The knob's value, which is empty if it isn't set."""
        return self.knobs.get(name.upper(), "")

    def words(self, name: str) -> list[str]:
        return self.get(name).upper().replace(",", " ").split()

    def is_true(self, name: str, default: bool = False) -> bool:
        """The knob as a boolean, which may be a ClassAd expression. `default` is for one that is neither."""
        value = self._boolean(name)
        return default if value is None else value

    def _boolean(self, name: str) -> bool | None:
        text = self.get(name)
        if text.lower() in BOOLEAN_WORDS:
            return BOOLEAN_WORDS[text.lower()]
        try:
            return _evaluate_boolean(self.tool("classad_eval"), text) if text and self.has_tools else None
        except ToolError:
            return None

    def place(self, name: str) -> str:
        return self.places.get(name.upper(), "HTCondor's defaults")

    def settings(self) -> tuple[Settings, list[str]]:
        spool = self.knobs.get("SPOOL")
        folder = "gpu_monitor" + (f".{self.local_name}" if self.local_name else "")
        booleans = {name: str(value) for name in BOOLEAN_KNOBS if (value := self._boolean(name)) is not None}
        knobs = {**self.knobs, **booleans}
        return parse_settings(knobs, Settings(os.path.join(spool, folder)) if spool else Settings())

    def tool(self, name: str) -> str:
        folders = (self.knobs.get(knob, "") for knob in ("BIN", "SBIN", "LIBEXEC"))
        paths = (os.path.join(folder, name) for folder in folders if folder)
        return next((path for path in paths if os.access(path, os.X_OK)), name)

    @property
    def log_file(self) -> str | None:
        name = LOG_NAME + (f".{self.local_name}" if self.local_name else "")
        return os.path.join(self.knobs["LOG"], name) if self.knobs.get("LOG") else None

    @property
    def execute_dirs(self) -> list[str]:
        knobs = (name for name in self.knobs if re.fullmatch(r"(SLOT\w+_)?EXECUTE", name))
        return sorted({self.knobs[name] for name in knobs if self.knobs[name]})

    @property
    def version(self) -> tuple[int, ...]:
        """HTCondor's version, which is empty if unknown."""
        return tuple(map(int, re.findall(r"\d+", self.get("CONDOR_VERSION"))[:3]))

    @property
    def nested_scratch(self) -> bool:
        return self.is_true("STARTER_NESTED_SCRATCH") and self.version >= _FIRST_WITH_NESTED_SCRATCH

    @property
    def is_pilot(self) -> bool:
        """Whether the startd is itself a job, on a machine that another batch system shares out."""
        return not self.has_tools or self.is_true("IS_GLIDEIN") or "_CONDOR_JOB_AD" in os.environ

    @property
    def jobs_lead_sessions(self) -> bool:
        return self.is_true("USE_PROCESS_GROUPS", default=True)

    @property
    def courier_socket(self) -> str:
        return self.get("GPU_MONITOR_COURIER_SOCKET") or os.path.join(self.get("LOCK"), "gpu_courier")

    def installed_at(self) -> float | None:
        """When our drop-in was written, in Unix seconds. Older starters may not forward our attributes."""
        path = self.place(f"STARTER.STARTD_CRON_{CRON_JOB}_METRICS").partition(", line")[0]
        try:
            return os.stat(path).st_ctime
        except OSError:
            return None

    @property
    def hook_programs(self) -> set[str]:
        return {value for name, value in self.knobs.items() if "_HOOK_" in name and value.startswith("/")}

    def startd_address(self, startd_pid: int | None = None) -> str:
        """The startd's address. A cron job, which inherits that address, passes its startd's pid."""
        parent, _, rest = os.environ.get("CONDOR_INHERIT", "").partition(" ")
        # A second startd writes no address file unless it has its own, and the usual one is the first's.
        if self.local_name and not self.get(f"{self.local_name}.STARTD_ADDRESS_FILE"):
            if parent == str(startd_pid) and rest.startswith("<"):
                return rest.split()[0]
            raise ToolError(f"it has no address file; set {self.local_name}.STARTD_ADDRESS_FILE")
        path = self.get("STARTD_ADDRESS_FILE")
        try:
            with open(path, errors="replace") as file:
                address = file.readline().strip()
        except OSError as error:
            raise ToolError(f"cannot read the startd's address in {path}: {error.strerror}") from None
        if not address.startswith("<"):
            raise ToolError(f"{path} holds no address")
        return address


def read_node_config(local_name: str = "", seconds: float = 10.0) -> NodeConfig:
    handed = {k.removeprefix(HANDED_KNOB): v for k, v in os.environ.items() if k.startswith(HANDED_KNOB)}
    if handed:
        return NodeConfig(handed, local_name, has_tools=False)
    # The startd names the tool for its cron jobs, whose PATH may lack it.
    tool = (
        os.environ.get("STARTD_CONFIG_VAL") or os.environ.get("STARTD_CRON_CONFIG_VAL") or "condor_config_val"
    )
    return read_config(_WANTED, "STARTD", local_name, tool, seconds)


def node_config_or_environment() -> NodeConfig:
    try:
        return read_node_config()
    except ToolError:
        return NodeConfig(environment_knobs())


def find_state_dir() -> str:
    """The folder of the startd's monitor, or the standalone one's where only that has run."""
    config = node_config_or_environment()
    folder = config.settings()[0].state_dir
    if (
        KNOBS["state_dir"] in config.knobs
        or os.path.exists(folder)
        or not os.path.exists(STANDALONE_STATE_DIR)
    ):
        return folder
    return STANDALONE_STATE_DIR
