"""Our configuration files, and the other files that we ship."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

import condor_gpu_monitor
from condor_gpu_monitor.admin.configure import privilege
from condor_gpu_monitor.admin.configure.policy_knobs import policy_complaints
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import make_folders, remove_file, replace_file
from condor_gpu_monitor.node.startd.config import CRON_JOB, read_config
from condor_gpu_monitor.node.startd.tools import ToolError, ToolMissing, run_tool

COMMAND = "condor_gpu_monitor"
MAIN = "99-gpu-monitor.conf"
COURIER_DAEMON = "GPU_COURIER"
_PACKAGE = Path(condor_gpu_monitor.__file__).parent
_CHECKED = "GPU_MONITOR|STARTD_CRON_|GPU_COURIER|DAEMON_LIST$|GPU_LEASES_ALLOW|START$"
# Only the bundle for pilots has this file.
_PILOT = _PACKAGE / "config.d" / "pilot.conf"
_HEADER = (
    "# Written by condor_gpu_monitor configure, which overwrites it. Put your own settings in another file.\n"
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
    return sorted(file.stem.removeprefix("optional-") for file in _PACKAGE.glob("config.d/optional-*.conf"))


def shipped_names() -> list[str]:
    return sorted(file.name for file in _PACKAGE.glob("share/*") if file.is_file())


def _filled(file: Path) -> str:
    text = file.read_text(encoding="utf-8")
    places: dict[str, Callable[[], str]] = {
        "@SHARE@": lambda: str(_PACKAGE / "share"),
        "@PROGRAM@": program,
        "@PYTHON@": lambda: _nameable(privilege.PYTHON),
        "@PYTHON_FOLDER@": lambda: _nameable(os.path.dirname(privilege.PYTHON)),
        "@COURIER@": lambda: _nameable(privilege.COURIER),
    }
    return re.sub("|".join(places), lambda found: places[found[0]](), text)


def shipped(name: str) -> str:
    return _filled(_PACKAGE / "share" / name)


def installed_name(optional: str) -> str:
    return f"99-gpu-monitor-{optional}.conf"


def render(optional: Iterable[str], with_monitor: bool) -> dict[str, str]:
    """The text of each file to install, by its name."""
    sources = {MAIN: MAIN} if with_monitor else {}
    sources.update({installed_name(name): f"optional-{name}.conf" for name in optional})
    files = {name: _HEADER + _filled(_PACKAGE / "config.d" / source) for name, source in sources.items()}
    if with_monitor and _PILOT.exists():
        files[MAIN] += _filled(_PILOT)
    elif with_monitor and not privilege.why_unsafe():
        files[MAIN] += _filled(_PACKAGE / "config.d" / "courier.conf")
    return files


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


def default_folder() -> str:
    """Of HTCondor's folders, the last that has the monitor's drop-in, or else the last of all."""
    try:
        listed = read_config("^LOCAL_CONFIG_DIR$").get("LOCAL_CONFIG_DIR")
        folders = re.split(r"[,\s]+", listed.strip(", "))
    except ToolMissing:
        raise UserError(
            "HTCondor is not installed, or not on PATH; name the folder with --config-dir"
        ) from None
    if not folders[-1]:
        raise UserError(
            "HTCondor has no LOCAL_CONFIG_DIR; use --config-dir, or add the text of --print by hand"
        )
    return next((it for it in reversed(folders) if MAIN in installed(it)), folders[-1])


def installed(folder: str) -> list[str]:
    return [
        name
        for name in (MAIN, *map(installed_name, optional_names()))
        if os.path.lexists(os.path.join(folder, name))
    ]


def install(folder: str, name: str, text: str) -> str:
    """Returns what was done, in words."""
    path = Path(folder, name)
    try:
        if path.is_file() and path.read_bytes() == text.encode():
            return f"{path} is up to date"
        make_folders(folder, 0o755, ignore_umask=True)
        replace_file(str(path), text.encode(), durable=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}{_root_hint(error)}") from None
    return f"Wrote {path}"


def remove(folder: str, name: str) -> str:
    path = Path(folder, name)
    try:
        remove_file(str(path))
    except FileNotFoundError:
        return f"{path} is not installed"
    except OSError as error:
        raise UserError(f"cannot remove {path}: {error.strerror}{_root_hint(error)}") from None
    return f"Removed {path}"


def _root_hint(error: OSError) -> str:
    return "; run this as root" if isinstance(error, PermissionError) and os.geteuid() else ""


def closed_to_others(path: str) -> str | None:
    """The first part of `path` that user condor can't pass, where it isn't the owner."""
    parts = [*reversed(Path(path).resolve().parents), Path(path).resolve()]
    closed = (
        part
        for part in parts
        if part.exists() and part.stat().st_uid == 0 and not part.stat().st_mode & 0o001
    )
    return next(map(str, closed), None)


def warnings(check_effect: bool) -> list[str]:
    """What will keep the installed configuration from working."""
    found = []
    closed = (
        closed_to_others(program()) or closed_to_others(sys.executable) or closed_to_others(str(_PACKAGE))
    )
    if closed and os.geteuid() == 0:
        found.append(
            f"user condor can't enter {closed}, so the startd can't run the monitor. Install it under /opt"
        )
    try:
        config = read_config(_CHECKED) if check_effect else None
    except ToolError as error:
        return [*found, str(error)]
    if config is None:
        return found
    if not config.get("STARTD_CRON_GPUs_MONITOR_EXECUTABLE"):
        found.append(
            "the node's configuration lacks the line `use feature : GPUs`, which switches the monitor on"
        )
    elif config.get("GPU_MONITOR") != program() or CRON_JOB not in config.words("STARTD_CRON_JOBLIST"):
        found.append("a later file overrides our settings; condor_gpu_monitor diagnose names it")
    daemons = config.words("DAEMON_LIST")
    if config.get("GPU_COURIER_IF_NEEDED") and "STARTD" in daemons and COURIER_DAEMON not in daemons:
        found.append(f"add $(GPU_COURIER_IF_NEEDED) to DAEMON_LIST in {config.place('DAEMON_LIST')}")
    starts = [name for name in config.knobs if re.fullmatch(r"(SLOT(_TYPE_)?\d+_)?START", name)]
    for name in starts if config.get("GPU_LEASES_ALLOW") else ():
        # A dump has only the first line of a value that has several.
        if config.get(name) and "GPUsLeaseRefuses" not in run_tool(
            ["condor_config_val", "-subsystem", "STARTD", name]
        ):
            found.append(
                f"{name} in {config.place(name)} leaves out the leases: add `&& $(GPU_LEASES_ALLOW)` to it"
            )
    return [*found, *config.settings()[1], *policy_complaints(config.knobs)]
