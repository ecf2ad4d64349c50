"""Checks that only root can change the courier's code, since the courier runs as root."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from condor_gpu_monitor import courier

COURIER = os.path.realpath(courier.__file__)
# Not the virtual environment's link: the courier needs only the standard library.
PYTHON = os.path.realpath(sys.executable)
_MOST_LINKS = 40


def writable_by_others(paths: Iterable[str]) -> str | None:
    """In words, the first file, link or folder on the way to `paths` that is not root's alone."""
    for part in (part for path in paths for part in _way_to(Path(path))):
        try:
            status = part.lstat()
        except OSError as error:
            return f"{part} can't be checked: {error.strerror}"
        if status.st_uid != 0:
            return f"{part} belongs to user {status.st_uid}, not to root"
        # An ACL that lets others write shows in the group's bits.
        if status.st_mode & 0o022 and not part.is_symlink():
            return f"{part} is writable by {'everyone' if status.st_mode & 0o002 else 'its group'}"
    return None


def why_unsafe() -> str | None:
    """Why this installation's courier must not run as root, or None."""
    return writable_by_others([COURIER, PYTHON, os.path.realpath(sysconfig.get_path("stdlib"))])


def _way_to(path: Path, links: int = 0) -> Iterator[Path]:
    for part in (*reversed(path.parents), path):
        yield part
        if part.is_symlink() and links < _MOST_LINKS:
            yield from _way_to(part.parent / os.readlink(part), links + 1)
