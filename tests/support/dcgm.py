"""Puts the simulated `dcgmi` of other_sim/ beside a journal of simulated NVIDIA GPUs."""

import shutil
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "other_sim"


def install(gpus, seen_at=None, python=sys.executable):
    """Returns the program's path. `seen_at` is where its user finds the journal's folder: /sim in a pool."""
    folder = gpus.journal.parent
    seen_at = seen_at or folder
    for name in "dcgmi.py", "journal.py":
        shutil.copy(SOURCES / name, folder)
    (folder / "dcgmi").write_text(
        f'#!/bin/sh\nSIMULATED_GPUS={seen_at}/journal exec {python} -BS {seen_at}/dcgmi.py "$@"\n'
    )
    (folder / "dcgmi").chmod(0o755)
    (folder / "journal.dcgmi").touch()
    (folder / "journal.dcgmi").chmod(0o666)
    return f"{seen_at}/dcgmi"


def events(gpus):
    """Each command that it was given and each signal that it caught, as (pid, text)."""
    lines = Path(f"{gpus.journal}.dcgmi").read_text().splitlines()
    return [(int(line.split()[0]), line.partition(" ")[2]) for line in lines]
