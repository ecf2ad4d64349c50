"""What each release's commands printed for the files in inputs/, and how to run them again.

To add a case, put its `$` line in a file of outputs/COMMIT/,
and run `python -m tests.released.transcripts COMMIT`. That runs the released code, from git.
Where a released result was wrong, remove its case.
"""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import images

HERE = Path(__file__).parent
NOW = 1_773_187_200  # 2026-03-11 00:00 UTC


class Case(NamedTuple):
    command: str
    out: str = ""
    code: int = 0


def read(file):
    entries = re.findall(r"^\$ (.*)\n((?:(?!\$ |\[exit ).*\n)*)(?:\[exit (\d+)\]\n)?", file.read_text(), re.M)
    return [Case(command, out, int(code or 0)) for command, out, code in entries]


def unpack(folder):
    """Put the inputs in `folder`, with the databases made from their dumps."""
    for file in (HERE / "inputs").iterdir():
        if file.suffix == ".sql":
            with contextlib.closing(sqlite3.connect(folder / file.stem)) as connection:
                connection.executescript(file.read_text())
        else:
            shutil.copy(file, folder)


@contextlib.contextmanager
def setting(folder):
    """In `folder`, at NOW, in UTC, and with no pool."""
    import htcondor2

    unpack(folder)
    knobs = {"COLLECTOR_HOST": "", "SCHEDD_ADDRESS_FILE": "", "GPU_MONITOR_LEASES": str(folder / "leases.db")}
    variables = {"TZ": "UTC", "COLUMNS": "200", "CONDOR_CONFIG": os.devnull}
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {**variables, **{f"_CONDOR_{k}": v for k, v in knobs.items()}}.items():
                patch.setenv(name, value)
            patch.chdir(folder)
            patch.setattr(time, "time", lambda: float(NOW))
            time.tzset()
            htcondor2.reload_config()
            yield
    finally:
        time.tzset()
        htcondor2.reload_config()


def run(command):
    """Words such as `KNOB=value` may come first."""
    import htcondor2

    from condor_gpu_monitor.cli.main import main

    words, out = shlex.split(command), io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out):
        while "=" in words[0]:
            patch.setenv(*f"_CONDOR_{words.pop(0)}".split("="))
            htcondor2.reload_config()
        try:
            code = main(words)
        except SystemExit as stop:
            code = stop.code
    out.flush()
    text = out.buffer.getvalue().decode().replace("\r\n", "<CR>\n")
    return Case(command, _kept(words, text), code)


def _kept(words, text):
    """Of help and of configuration, only the names are a promise."""
    if "--help" in words:
        flags = re.findall(r"(?:^  |, )(--?[a-z][a-z-]*)", text, re.M)
        commands = re.findall(r"^    ([a-z]+)\b", text, re.M)
        choices = ",".join(re.findall(r"\{(\S+?)\}", text)).split(",")
        return " ".join(sorted({*flags, *commands, *choices} - {""})) + "\n"
    if words[0] == "configure":
        names = re.findall(r"\$\((GPU_MONITOR_\w+)|PEAK:(\w+)|^(GPUs\w+) =", text, re.M)
        return " ".join(sorted({"".join(groups) for groups in names})) + "\n"
    if "--json" in words and text:
        value = json.loads(text)
        rows = ",\n".join(map(json.dumps, value)) if isinstance(value, list) else None
        return (json.dumps(value) if rows is None else f"[{rows}]") + "\n"
    return re.sub(r"^# HELP .*\n", "", text, flags=re.M)


def record(commit):
    sys.path.insert(0, str(images.released_tree(commit)))
    import condor_gpu_monitor

    assert condor_gpu_monitor.__file__.startswith(sys.path[0])
    for file in (HERE / "outputs" / commit).iterdir():
        entries = []
        for case in read(file):
            with tempfile.TemporaryDirectory() as folder, setting(Path(folder)):
                command, out, code = run(case.command)
            entries.append(f"$ {command}\n{out}" + f"[exit {code}]\n" * bool(code))
        file.write_text("".join(entries))


if __name__ == "__main__":
    record(sys.argv[1])
