"""Checks that an access point has what the reports need: our command, enough history and the archive."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec

from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.common.archive_folder import ARCHIVE_KNOB, MANIFEST, configured_archive
from condor_gpu_monitor.common.names import same_machine

KNOBS = f"HISTORY|{ARCHIVE_KNOB}|GPU_ARCHIVE|^(LOCAL_DIR|FULL_HOSTNAME)$"
_COMMAND = "condor_gpu_monitor"
_EVERYONES_PATH = "/usr/local/bin:/usr/bin:/bin"
_KEEP_MORE = f"run `{_COMMAND} configure --only history`, then condor_reconfig"
# A month is billed some days after its end.
_ENOUGH_DAYS = 45
# Where it is too early to tell how fast the history grows.
_ENOUGH_BYTES = 1000 * 2**20
# They are in the schedd's code, so condor_config_val doesn't know them.
_DEFAULTS = {"MAX_HISTORY_LOG": "20 * 1024 * 1024", "MAX_HISTORY_ROTATIONS": "2"}
_DAY = 86400
# Four updates in a row have failed by then.
_ARCHIVE_STOPPED_AFTER = 1500


def check_command(path: str = _EVERYONES_PATH) -> Iterator[Finding]:
    if not find_spec("condor_gpu_monitor.pool"):
        yield note("command", "the reports are not installed", "install condor-gpu-monitor-reports")
    if found := shutil.which(_COMMAND, path=path):
        yield ok("command", f"users can run {found}")
        return
    ours = shutil.which(_COMMAND) or os.path.join(os.path.dirname(sys.executable), _COMMAND)
    yield note(
        "command",
        f"{_COMMAND} is not in {path}, so users may not find the reports",
        f"ln -s {shlex.quote(ours)} /usr/local/bin/",
    )


def check_history(knobs: Mapping[str, str], now: float) -> Iterator[Finding]:
    """Findings on how much job history the schedd with these knobs keeps."""
    if not knobs.get("HISTORY"):
        message = "HISTORY is not set, so a job's figures are gone when it leaves the queue"
        yield fail(
            "history", "no-history", message, "set HISTORY = $(SPOOL)/history, then run condor_reconfig"
        )
    else:
        yield _check_reach(knobs, now)
    if knobs.get("JOB_EPOCH_HISTORY"):
        yield ok("history", "each run of a restarted job is kept, in the epoch history")
    else:
        yield note("history", "there is no epoch history, so a job's earlier runs are unmeasured", _KEEP_MORE)


def check_archive(knobs: Mapping[str, str], now: float) -> Iterator[Finding]:
    """Findings on whether the machine with these knobs keeps the archive up to date."""
    folder, host = configured_archive(knobs.get) or "", knobs.get(f"{ARCHIVE_KNOB}_HOST")
    if host and not same_machine(host, knobs.get("FULL_HOSTNAME", "")):
        yield ok("archive", f"{host} keeps the archive")
        return
    try:
        with open(os.path.join(folder, MANIFEST), "rb") as file:
            manifest = json.load(file)
    except FileNotFoundError:
        manifest = {}
    except PermissionError:
        yield note("archive", f"you may not read {folder}, so it is not checked")
        return
    except (OSError, ValueError) as error:
        yield fail("archive", "archive-stopped", f"{folder}/{MANIFEST} is unreadable: {error}", "restore it")
        return
    log, updated = knobs.get("GPU_ARCHIVE_LOG"), manifest.get("updated")
    start = f"run `{_COMMAND} configure --only archive`, then condor_reconfig"
    if not updated and not log:
        yield note("archive", "there is no archive, so reports reach back only as far as the history", start)
    elif not updated and not (os.path.isfile(log or "") and os.path.getsize(log or "")):
        yield note(
            "archive",
            "the archive has yet to be updated",
            "run condor_reconfig, and check that DAEMON_LIST has GPU_ARCHIVE",
        )
    elif not updated or abs(now - updated) > _ARCHIVE_STOPPED_AFTER:
        when = f"for {abs(now - updated) / 3600:,.1f} hours" if updated else "yet"
        fix = f"read {log}, and check that DAEMON_LIST has GPU_ARCHIVE" if log else start
        yield fail("archive", "archive-stopped", f"no update of {folder} has succeeded {when}", fix)
    else:
        yield ok("archive", f"the archive was updated {max(now - updated, 0) / 60:.0f} minute(s) ago")
        for name, schedd in manifest["schedds"].items():
            if schedd.get("failure") and not schedd.get("is_retired"):
                fix = f"start it, or if it is gone for good, run `{_COMMAND} archive retire {name}`"
                yield fail(
                    "archive", "silent-schedd", f"the schedd {name} is silent: {schedd['failure']}", fix
                )


def _check_reach(knobs: Mapping[str, str], now: float) -> Finding:
    size, rotations = (_number(knobs.get(name) or default) for name, default in _DEFAULTS.items())
    if size is None or rotations is None:
        return note("history", "MAX_HISTORY_LOG or MAX_HISTORY_ROTATIONS is no number", _KEEP_MORE)
    if size <= 0 or knobs.get("ENABLE_HISTORY_ROTATION", "").lower() == "false":
        return ok("history", "the job history is never cut")
    # Just after a rotation, the newest file is empty.
    room = size * rotations
    message, is_enough = f"the job history keeps {room / 2**20:,.0f} MiB", room >= _ENOUGH_BYTES
    files = [*sorted(glob.glob(f"{glob.escape(knobs['HISTORY'])}.[0-9]*T[0-9]*")), knobs["HISTORY"]]
    with contextlib.suppress(OSError):
        days = (now - (_first_date(files[0]) or now)) / _DAY
        if len(files) > rotations:
            message += f"; it is full, and reaches back {days:.0f} days"
            is_enough = days >= _ENOUGH_DAYS
        elif days >= 1:
            days *= room / sum(map(os.path.getsize, files))
            message += f", about {days:,.0f} days at the present rate"
            is_enough = days >= _ENOUGH_DAYS
    if is_enough:
        return ok("history", message)
    return note("history", f"{message}, which may be too little to bill a month", _KEEP_MORE)


def _number(text: str) -> int | None:
    """The value of an integer knob, which HTCondor reads as an expression."""
    import classad2

    try:
        value = classad2.ExprTree(text).eval()
    except Exception:  # The bindings' exceptions differ from version to version.
        return None
    return value if type(value) is int else None


def _first_date(path: str) -> int | None:
    with open(path, "rb") as file:
        found = re.search(rb"^EnteredCurrentStatus = (\d{1,12})$", file.read(2**18), re.MULTILINE)
    return int(found[1]) if found else None
