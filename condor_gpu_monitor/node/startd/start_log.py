"""Which slots have no GPU, from the startd's log.

To answer any query, a startd builds the ad of every slot. Its log says for nothing what each new slot was
given, so a job without a GPU need cost it no query. This is only a hint: where the log is silent, we ask.
The startd logs each job that it starts, so a file that is older than a starter is no longer its log.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from condor_gpu_monitor.common.host import clock

# After the time and any tags, `slot1_2: New dSlot allocated`, and then `slot1_2: <tab>Cpus: 1, ..., GPUs: 0`.
_NEW_SLOT = re.compile(rb"^[^a-z(\n]*(?:\([^)\n]*\) )*([a-zA-Z]\w*): (?:New |\tCpus: )(.*)\n", re.MULTILINE)
_GPUS = re.compile(rb", GPUs: (\d+)(?:,|$)", re.IGNORECASE)
_MOST_BYTES = 256 * 1024
_SLACK_SECONDS = 1.0


class StartLog:
    def __init__(self, path: str) -> None:
        self._path = path
        self._inode = self._position = 0
        self._has_gpus: dict[str, bool | None] = {}
        self._static_without_gpus: frozenset[str] = frozenset()
        self._is_understood = False
        self._written = 0.0  # in Unix seconds

    def has_gpus(self, slot: str, started: float) -> bool | None:
        """Whether the slot had GPUs when its starter began, at the Unix time `started`.

        None if the log doesn't say.
        """
        if slot in self._static_without_gpus:
            return False
        self._read_on()
        is_current = (
            started - _SLACK_SECONDS <= self._written <= clock.now() + clock.wall_offset() + _SLACK_SECONDS
        )
        return self._has_gpus.get(slot) if is_current else None

    def note_without_gpus(self, static: Iterable[str], dynamic: Iterable[str]) -> None:
        """Record the slots in which a query found no GPU.

        A dynamic slot's name is reused, which only the log can tell us of.
        """
        self._read_on()
        self._static_without_gpus = frozenset(static)
        for slot in dynamic if self._is_understood else ():
            self._has_gpus.setdefault(slot, False)

    def _read_on(self) -> None:
        try:
            with open(self._path, "rb") as file:
                status = os.fstat(file.fileno())
                self._written = status.st_mtime
                if status.st_ino != self._inode or not 0 <= status.st_size - self._position <= _MOST_BYTES:
                    # In the lines that we miss, any name may have gone to a new slot.
                    self._has_gpus.clear()
                    self._inode, self._position = status.st_ino, max(0, status.st_size - _MOST_BYTES)
                file.seek(self._position)
                news = file.read(_MOST_BYTES)
        except OSError:
            self._has_gpus.clear()
            self._inode, self._is_understood = 0, False
            return
        self._position += news.rfind(b"\n") + 1
        for name, rest in _NEW_SLOT.findall(news):
            count = _GPUS.search(rest)
            self._has_gpus[name.decode()] = int(count[1]) > 0 if count else None
            self._is_understood |= bool(count)
