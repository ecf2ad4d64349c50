"""The text of our HTCondor drop-ins, and of the other files that we ship."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import condor_gpu_monitor
from condor_gpu_monitor.admin.configure import privilege
from condor_gpu_monitor.admin.configure.released import RELEASED
from condor_gpu_monitor.admin.configure.sections import fingerprint
from condor_gpu_monitor.common.attributes import adstash, declared
from condor_gpu_monitor.common.errors import UserError

COMMAND = "condor_gpu_monitor"
MONITOR = "monitor"  # the main drop-in's name, beside those of the optional ones
MAIN = "99-gpu-monitor.conf"
COURIER_DAEMON = "GPU_COURIER"
PACKAGE = Path(condor_gpu_monitor.__file__).parent
# Only the bundle for pilots has this file.
_PILOT = PACKAGE / "config.d" / "pilot.conf"
_HEADER = (
    "# Written by condor_gpu_monitor configure, which renews it. Put your own settings in another file.\n"
)


def program() -> str:
    """The absolute path of the command that was run. Links are kept, so that one can switch versions."""
    started_as = sys.argv[0] if os.path.basename(sys.argv[0]) == COMMAND else None
    found = [started_as, os.path.join(sysconfig.get_path("scripts"), COMMAND), shutil.which(COMMAND)]
    path = next((os.path.abspath(path) for path in found if path and os.access(path, os.X_OK)), None)
    if path is None:
        raise UserError(f"the command {COMMAND} is not installed; install the package with pip")
    return _nameable(path)


def _nameable(path: str) -> str:
    if not (path.isprintable() and set("$'\"\\").isdisjoint(path)):
        raise UserError(f"HTCondor's configuration can't name {path!r}; install it under a plainer path")
    return path


def optional_names() -> list[str]:
    return sorted(file.stem.removeprefix("optional-") for file in PACKAGE.glob("config.d/optional-*.conf"))


def shipped_names() -> list[str]:
    return sorted([*adstash.FILES, *(file.name for file in PACKAGE.glob("share/*") if file.is_file())])


def _filled(file: Path) -> str:
    text = file.read_text(encoding="utf-8")
    places: dict[str, Callable[[], str]] = {
        "@SHARE@": lambda: str(PACKAGE / "share"),
        "@PROGRAM@": program,
        "@METRICS@": declared.starter_metrics,
        "@PYTHON@": lambda: _nameable(privilege.PYTHON),
        "@PYTHON_FOLDER@": lambda: _nameable(os.path.dirname(privilege.PYTHON)),
        "@COURIER@": lambda: _nameable(privilege.COURIER),
    }
    return re.sub("|".join(places), lambda found: places[found[0]](), text)


def shipped(name: str) -> str:
    return adstash.FILES[name]() if name in adstash.FILES else _filled(PACKAGE / "share" / name)


def file_name(name: str) -> str:
    """The name under which a drop-in is installed."""
    return MAIN if name == MONITOR else f"99-gpu-monitor-{name}.conf"


def _templates(name: str, with_courier: bool) -> list[Path]:
    if name != MONITOR:
        return [PACKAGE / "config.d" / f"optional-{name}.conf"]
    more = [_PILOT] if _PILOT.exists() else [PACKAGE / "config.d" / "courier.conf"] * with_courier
    return [PACKAGE / "config.d" / MAIN, *more]


def render(name: str) -> str:
    """The text of a drop-in, with this installation's paths."""
    return _HEADER + "".join(map(_filled, _templates(name, name == MONITOR and not privilege.why_unsafe())))


def fingerprints() -> dict[str, set[str]]:
    """By drop-in, the digests of the statements that it has now or had in any release."""
    return {
        name: fingerprint(_HEADER + "".join(file.read_text("utf-8") for file in _templates(name, True)))
        | set(RELEASED.get(name, "").split())
        for name in (MONITOR, *optional_names())
    }


def courier_notice() -> str:
    """What an admin should know of the courier, whether or not it is in the configuration."""
    if _PILOT.exists():
        return (
            "This is the bundle for pilots. It has no courier, and is for a startd that is not run as root."
        )
    unsafe = privilege.why_unsafe()
    if unsafe:
        return (
            f"The courier is left out, since it would run as root and {unsafe}. Without it, a node that has "
            "flat scratch and is run as root gives short jobs no figures. Install under /opt, as root."
        )
    return (
        "Where scratch is flat and HTCondor runs as root, this adds a root process, the courier: "
        f"{privilege.COURIER}. To decline it, set GPU_MONITOR_COURIER = false in a file of your own."
    )
