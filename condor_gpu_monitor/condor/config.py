"""HTCondor's configuration, as the startd sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from condor_gpu_monitor.condor.tools import ToolError, run_tool
from condor_gpu_monitor.settings import KNOBS, STANDALONE_STATE_DIR, Settings, parse_settings

_WANTED = r"GPU_MONITOR|_HOOK_|EXECUTE$|"
_WANTED += r"(^|\.)(LOG|SPOOL|BIN|SBIN|LIBEXEC|DOCKER|STARTD_ADDRESS_FILE|STARTER_NESTED_SCRATCH)$"
_KNOB_LINE = re.compile(r"^([\w.]+) = ?(.*)$", re.MULTILINE)


def parse_dump(text: str, prefixes: tuple[str, ...]) -> dict[str, str]:
    """Knobs in capitals, from `condor_config_val -dump`. A later prefix beats an earlier one and none."""
    knobs = {name.upper(): value.strip() for name, value in _KNOB_LINE.findall(text)}
    for prefix in prefixes:
        start = f"{prefix.upper()}."
        knobs.update({name[len(start) :]: value for name, value in knobs.items() if name.startswith(start)})
    return knobs


def read_knobs(
    pattern: str,
    subsystem: str = "STARTD",
    local_name: str = "",
    tool: str = "condor_config_val",
    seconds: float = 10.0,
) -> dict[str, str]:
    """The knobs on disk whose names match the regular expression, as `subsystem` would read them."""
    named = ["-local-name", local_name] if local_name else []
    text = run_tool([tool, "-subsystem", subsystem, *named, "-dump", "-expand", pattern], seconds)
    return parse_dump(text, (subsystem, local_name) if local_name else (subsystem,))


def environment_knobs() -> dict[str, str]:
    """Our knobs in HTCondor's environment form, for machines without it."""
    return {knob: os.environ[f"_CONDOR_{knob}"] for knob in KNOBS.values() if f"_CONDOR_{knob}" in os.environ}


class NodeConfig(NamedTuple):
    knobs: Mapping[str, str]
    local_name: str = ""

    def settings(self) -> tuple[Settings, list[str]]:
        spool = self.knobs.get("SPOOL")
        folder = "gpu_monitor" + (f".{self.local_name}" if self.local_name else "")
        return parse_settings(self.knobs, Settings(os.path.join(spool, folder)) if spool else Settings())

    def tool(self, name: str) -> str:
        folders = (self.knobs.get(knob, "") for knob in ("BIN", "SBIN", "LIBEXEC"))
        paths = (os.path.join(folder, name) for folder in folders if folder)
        return next((path for path in paths if os.access(path, os.X_OK)), name)

    @property
    def log_file(self) -> str | None:
        name = "GPUMonitorLog" + (f".{self.local_name}" if self.local_name else "")
        return os.path.join(self.knobs["LOG"], name) if self.knobs.get("LOG") else None

    @property
    def execute_dirs(self) -> list[str]:
        knobs = (name for name in self.knobs if re.fullmatch(r"(SLOT\w+_)?EXECUTE", name))
        return sorted({self.knobs[name] for name in knobs if self.knobs[name]})

    @property
    def nested_scratch(self) -> bool:
        return self.knobs.get("STARTER_NESTED_SCRATCH", "").lower() not in ("", "false", "0")

    @property
    def hook_programs(self) -> set[str]:
        return {value for name, value in self.knobs.items() if "_HOOK_" in name and value.startswith("/")}

    def startd_address(self) -> str:
        path = self.knobs.get("STARTD_ADDRESS_FILE", "")
        try:
            with open(path, errors="replace") as file:
                address = file.readline().strip()
        except OSError as error:
            raise ToolError(f"cannot read the startd's address in {path}: {error.strerror}") from None
        if not address.startswith("<"):
            raise ToolError(f"{path} holds no address")
        return address


def read_node_config(local_name: str = "", seconds: float = 10.0) -> NodeConfig:
    # The startd names the tool for its cron jobs, whose PATH may lack it.
    tool = (
        os.environ.get("STARTD_CONFIG_VAL") or os.environ.get("STARTD_CRON_CONFIG_VAL") or "condor_config_val"
    )
    return NodeConfig(read_knobs(_WANTED, "STARTD", local_name, tool, seconds), local_name)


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
