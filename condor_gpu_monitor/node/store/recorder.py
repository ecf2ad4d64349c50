"""The monitor's side of the store: it takes what it is given at once, and a thread writes it later."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable

from condor_gpu_monitor.common import sqlite
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import locks
from condor_gpu_monitor.common.host.files import remove_file, replace_file
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.snapshot import RunEntry, Snapshot
from condor_gpu_monitor.node.store.bounds import Bounds
from condor_gpu_monitor.node.store.entries import FinishedRun, Moment, MomentBuilder, finished_run
from condor_gpu_monitor.node.store.schema import FILE_NAME
from condor_gpu_monitor.node.store.writer import Writer, set_aside

SNAPSHOTS_PER_WRITE = 3
# What waits while the store fails: 20 minutes of 8 GPUs. Past it, the oldest go.
MAX_WAITING_SAMPLES = 1920
MAX_WAITING_RUNS = 500
_CLOSE_WAIT = 1.0
# The store is copied to get away from a reader's lock, at most once in this many seconds.
_COPY_INTERVAL = 60.0


_WAITING_FILE = "waiting-runs.json"
_WAITING_TYPES = [str, int, int, str, str, bool]


class WaitingRuns:
    """A file of the finished runs that the store can't take now, so that they outlast the monitor.

    It raises nothing: the store's own fault is the one to report.
    """

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, _WAITING_FILE)
        self._kept: list[FinishedRun] = []

    def read(self) -> list[FinishedRun]:
        with contextlib.suppress(OSError, ValueError, TypeError), open(self._path, "rb") as file:
            self._kept = [
                FinishedRun(*row) for row in json.load(file) if list(map(type, row)) == _WAITING_TYPES
            ]
        return list(self._kept)

    def keep(self, runs: list[FinishedRun]) -> None:
        if runs == self._kept:
            return
        with contextlib.suppress(OSError):
            if runs:
                replace_file(self._path, json.dumps(runs).encode())
            else:
                remove_file(self._path)
            self._kept = runs


class Recorder:
    """Queues snapshots and runs for the store.

    No method raises, and adding never blocks. `report_problem` is called on the writer's thread, at each
    change.
    """

    def __init__(self, settings: Settings, report_problem: Callable[[str | None], None]) -> None:
        self._path = os.path.join(settings.state_dir, FILE_NAME)
        self._waiting_file = WaitingRuns(settings.state_dir)
        self._bounds = Bounds.of(settings)
        self._report_problem = report_problem
        self._sampler = MomentBuilder()
        self._snapshots_seen = 0
        self._writer: Writer | None = None
        self._next_copy = 0.0
        self._problem: str | None = None
        self._lock = threading.Lock()  # held only to move items, never during I/O
        self._moments: list[Moment] = []
        self._runs = self._waiting_file.read() if settings.store else []
        self._runs_in_hand: list[FinishedRun] = []  # while the thread writes them
        self._file_lock = threading.Lock()
        self._refusal: str | None = None
        self._wake = threading.Event()
        self._open = settings.store
        self._thread = threading.Thread(target=self._work, name="store", daemon=True)
        if self._open:
            try:
                self._thread.start()
            except RuntimeError as error:
                self._open = False
                self._report(f"cannot keep history: {error}")

    def add_snapshot(self, snapshot: Snapshot) -> None:
        if not self._open:
            return
        try:
            self._queue([self._sampler.moment(snapshot)], [])
        except Exception as error:
            self._refusal = f"cannot store a snapshot: {error!r}"
        # The first few go at once, so that a new node has something to show.
        if self._snapshots_seen < SNAPSHOTS_PER_WRITE or self._snapshots_seen % SNAPSHOTS_PER_WRITE == 0:
            self._wake.set()
        self._snapshots_seen += 1

    def add_run(self, run: RunEntry, replace: bool = True, starter: str | None = None) -> None:
        """Queue a finished run. Without `replace`, a record of the same run that is there already stays."""
        if not self._open:
            return
        try:
            self._queue([], [finished_run(run, replace, starter)])
        except Exception as error:
            self._refusal = f"cannot store a run: {error!r}"
        self._wake.set()

    def keep_unwritten(self) -> None:
        """Puts the runs that the store doesn't have yet in a file, which the next monitor reads."""
        with self._file_lock:
            with self._lock:
                unwritten = self._runs_in_hand + self._runs
            self._waiting_file.keep(unwritten)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._wake.set()
            self._thread.join(_CLOSE_WAIT)

    def _queue(self, moments: list[Moment], runs: list[FinishedRun], *, first: bool = False) -> None:
        with self._lock:
            self._moments = moments + self._moments if first else self._moments + moments
            self._runs = (runs + self._runs if first else self._runs + runs)[-MAX_WAITING_RUNS:]
            excess = sum(len(moment.samples) or 1 for moment in self._moments) - MAX_WAITING_SAMPLES
            while excess > 0:
                excess -= len(self._moments.pop(0).samples) or 1

    def _work(self) -> None:
        last = False
        while not last:
            self._wake.wait()
            self._wake.clear()
            last = not self._open
            problem = self._flush()
            self.keep_unwritten()
            refusal, self._refusal = self._refusal, None
            self._report(problem or refusal)
        self._drop_writer()

    def _flush(self) -> str | None:
        """Write what waits, and return the problem, if any."""
        notice = None
        try:
            try:
                self._write()
            except sqlite3.DatabaseError as error:
                if sqlite.is_corrupt(error):
                    # Renamed first, since closing would fold the log into the damaged file.
                    notice = f"{sqlite.describe(error, self._path)}; set aside as {set_aside(self._path)}"
                    self._drop_writer()
                elif "lock" not in str(error) or not self._escape_readers():
                    raise
                self._write()
        except Exception as error:
            self._drop_writer()
            return "; ".join(filter(None, (notice, self._describe(error))))
        finally:
            with contextlib.suppress(OSError):
                sqlite.admit_readers(self._path)
        return notice

    def _escape_readers(self) -> bool:
        """Move to a copy of the store if only readers have locks on it. Returns whether it did."""
        self._drop_writer()
        path = os.path.realpath(self._path)
        if time.monotonic() < self._next_copy or not all(map(locks.has_only_readers, (path, f"{path}-shm"))):
            return False
        self._next_copy = time.monotonic() + _COPY_INTERVAL
        sqlite.leave_readers_behind(path)
        return True

    def _write(self) -> None:
        if self._writer and self._writer.moved():
            self._drop_writer()
        self._writer = self._writer or Writer(self._path, self._bounds)
        with self._lock:
            moments, runs, self._moments, self._runs = self._moments, self._runs, [], []
            self._runs_in_hand = runs
        try:
            self._writer.write(moments, runs)
        except Exception:
            self._queue(moments, runs, first=True)
            raise
        finally:
            self._runs_in_hand = []
        self._writer.prune()

    def _drop_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, sqlite3.Error):
            return sqlite.describe(error, self._path)
        if isinstance(error, OSError):
            return f"cannot write {self._path}: {error.strerror}"
        return str(error) if isinstance(error, UserError) else f"cannot write {self._path}: {error!r}"

    def _report(self, problem: str | None) -> None:
        if problem != self._problem:
            try:
                self._report_problem(problem)
            except Exception:
                return  # it is told again after the next write
            self._problem = problem
