"""Keeps one job's `.update.ad` current, and touches it as little as that allows."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from itertools import islice

from condor_gpu_monitor.common.attributes.job import NOT_MEASURED
from condor_gpu_monitor.common.attributes.text import lines
from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.node.monitor.delivery.update_ad_writers import UpdateAdWriter
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.runtime.loop import Loop

# If the last figures don't arrive, those in the file lack at most this part of the run.
_LAG_FRACTION, _SHORTEST_GAP, _LONGEST_GAP = 0.5, 1.0, 300.0
# Until the file takes our lines, the wait between tries is this part of the time spent trying.
_RETRY_FRACTION, _SHORTEST_WAIT, _LONGEST_WAIT = 0.2, 0.004, 30.0
# These may fail if a file changes while they read it.
_ARCHIVERS = b"tar\n", b"gtar\n", b"bsdtar\n", b"cpio\n", b"pax\n", b"zip\n"
# Of one job's processes and threads. Reading more would delay another job's last figures.
_MOST_LOOKS = 100
# Many jobs begin by unpacking their input, which reads no file of ours.
_UNPACKS = re.compile(rb"[^\0]*tar\0(-?[a-zA-Z]*x[a-zA-Z]*|--extract)\0")


class JobFile:
    """One job's `.update.ad`. Unless scratch is `nested`, it lies among the files that the job works on.

    There it is never created while the job runs, nor appended to once the job was seen to run an archiver.
    Such a job's file gets the startd's own updates, and our final figures once the job has exited.
    """

    def __init__(self, loop: Loop, writer: UpdateAdWriter, starter: Starter, nested: bool) -> None:
        self._loop, self._writer, self._starter, self._nested = loop, writer, starter, nested
        self._pid = starter.process.pid
        self._timer = f"file of {self._pid}"
        self._archives = False
        self._text = ""
        self._written_at = float("-inf")
        self._failing_since: float | None = None

    @property
    def is_reached(self) -> bool:
        return self._writer.reaches(self._pid)

    def clear(self) -> None:
        """Overrule what an earlier run or the job's owner left in its ad."""
        self._text = lines(NOT_MEASURED)
        self._append()

    def is_due(self, run_seconds: float, now: float) -> bool:
        """Whether it is time to append again. Appends grow rarer as the run grows older."""
        return now - self._written_at >= min(max(_LAG_FRACTION * run_seconds, _SHORTEST_GAP), _LONGEST_GAP)

    def write(self, text: str) -> None:
        self._text, self._written_at, self._failing_since = text, clock.now(), None
        self._append()

    def close(self) -> None:
        self._loop.cancel(self._timer)
        self._writer.forget(self._pid)

    def _append(self) -> None:
        is_in_use = not self._nested and self._starter.may_be_running()
        if is_in_use:
            self._archives = self._archives or _runs_archiver(self._starter)
            if self._archives:
                return
        self._writer.append(self._pid, self._text, not is_in_use)
        # The courier answers later, and may lose the request.
        if not self._is_done():
            self._check_later()

    def _is_done(self) -> bool:
        return self._writer.is_ready and self.is_reached

    def _check_later(self) -> None:
        now = clock.now()
        self._failing_since = self._failing_since or now
        wait = min(max(_RETRY_FRACTION * (now - self._failing_since), _SHORTEST_WAIT), _LONGEST_WAIT)
        self._loop.at(self._timer, now + wait, self._check)

    def _check(self) -> None:
        if self._is_done():
            self._failing_since = None
        elif self._writer.is_ready:
            self._append()
        else:
            self._check_later()


def _runs_archiver(starter: Starter) -> bool:
    """Whether one of the youngest processes of the starter's job is an archiver at this moment."""
    if container := starter.run and starter.run.identity.container:
        # Docker's processes are not below the starter.
        archivers = filter(_is_archiver, proc.pids()[-_MOST_LOOKS:])
        return any(proc.container_id(proc.cgroups(pid)) == container for pid in archivers)
    return any(pid and _is_archiver(pid) for pid in islice(_youngest_first(starter.process.pid), _MOST_LOOKS))


def _is_archiver(pid: int) -> bool:
    if proc.read(f"/proc/{pid}/comm") not in _ARCHIVERS:
        return False
    return not _UNPACKS.match(proc.read(f"/proc/{pid}/cmdline") or b"")


def _youngest_first(root: int) -> Iterator[int]:
    """The process and its descendants, with a 0 for each further thread whose children are read."""
    pids, threads = [root], list[str]()
    while pids or threads:
        if pids:
            yield (pid := pids.pop())
            pids += proc.children(pid)[-_MOST_LOOKS:]
            with contextlib.suppress(OSError):
                tasks = set(os.listdir(f"/proc/{pid}/task")) - {str(pid)}
                threads += (f"/proc/{pid}/task/{task}/children" for task in sorted(tasks, key=int))
        else:
            yield 0
            pids += map(int, (proc.read(threads.pop()) or b"").split())
