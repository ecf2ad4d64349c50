"""What is mounted where a process lives. Any user may read this of any process."""

from __future__ import annotations


def mounted_folders(pid: int) -> frozenset[tuple[bytes, bytes]]:
    """Each mount's device, and its folder on that device. Empty for a process that is gone."""
    try:
        with open(f"/proc/{pid}/mountinfo", "rb") as file:
            rows = [line.split(b" ", 4) for line in file]
    except OSError:
        return frozenset()
    return frozenset((row[2], row[3]) for row in rows if len(row) > 4)
