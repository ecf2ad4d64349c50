"""Our knobs, read once and passed in."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from condor_gpu_monitor.common.host import system

STANDALONE_STATE_DIR = system.STATE_FOLDER


class Settings(NamedTuple):
    """The monitor's settings. Each field is the knob of its name in capitals, after `GPU_MONITOR_`."""

    state_dir: str = STANDALONE_STATE_DIR
    courier: bool = True
    timeline: bool = True
    profiling: bool = True
    dcgm: bool = False
    dcgmi: str = "dcgmi"
    device_map: Mapping[str, str] = {}  # from an HTCondor id to a UUID or a PCI address
    sysfs: str = "/sys"
    store: bool = True
    store_days: float = 35.0
    store_megabytes: float = 200.0


KNOBS = {field: f"GPU_MONITOR_{field.upper()}" for field in Settings._fields}
BOOLEAN_KNOBS = [KNOBS[field] for field, value in Settings._field_defaults.items() if isinstance(value, bool)]
BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "off", "0"), False),
}


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEAN_WORDS:
        raise ValueError("must be true or false")
    return BOOLEAN_WORDS[text.lower()]


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ValueError("must be a number above 0")


def _folder(text: str) -> str:
    if not os.path.isabs(text):
        raise ValueError("must be an absolute path")
    return text


def _pairs(text: str) -> dict[str, str]:
    joined = "=".join(part.strip() for part in text.split("="))
    pairs = [pair.split("=") for pair in joined.replace(",", " ").split()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError("must be pairs such as OCL0=0000:3b:00.0, separated by commas")
    return {pair[0]: pair[1] for pair in pairs}


_PARSERS: dict[str, Callable[[str], Any]] = {
    "state_dir": _folder,
    "courier": _boolean,
    "timeline": _boolean,
    "profiling": _boolean,
    "dcgm": _boolean,
    "dcgmi": str,
    "device_map": _pairs,
    "sysfs": _folder,
    "store": _boolean,
    "store_days": _positive,
    "store_megabytes": _positive,
}


def parse_settings(knobs: Mapping[str, str], defaults: Settings) -> tuple[Settings, list[str]]:
    """The settings, and a complaint for each bad knob. A bad knob keeps its default."""
    values, complaints = {}, []
    for field, knob in KNOBS.items():
        text = knobs.get(knob, "").strip()
        if len(text) > 1 and text[0] == text[-1] == '"':
            text = text[1:-1]
        if text:
            try:
                values[field] = _PARSERS[field](text)
            except ValueError as error:
                complaints.append(f"{knob} = {text!r} {error}; using the default")
    return defaults._replace(**values), complaints
