"""Checks that an access point has what the reports need: our command, and enough history."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping

from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok

KNOBS = "HISTORY"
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


def check_command(path: str = _EVERYONES_PATH) -> Iterator[Finding]:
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
