"""Writes the files in the monitor's folder: the snapshot, the saved state and the store."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator

from condor_gpu_monitor.common.host import clock, system
from condor_gpu_monitor.common.host.files import make_folders, replace_file
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node import snapshot
from condor_gpu_monitor.node.monitor.state import folder as state_dir
from condor_gpu_monitor.node.monitor.state import saved as state
from condor_gpu_monitor.node.monitor.tracking.entries import run_entry
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, WorkerThread, describe
from condor_gpu_monitor.node.store.recorder import Recorder

# As the time of the last poll, which even a full disk can keep: the last save failed.
_OUTDATED = 0.0
# The state is saved each round, so a time of the last poll this long after it is not from our clock.
_MOST_UNSAVED = 60.0


def runs_left_behind(saved: state.Saved, last_poll: float) -> Iterator[tuple[str, snapshot.RunEntry]]:
    """Yield the saved runs of a startd that has gone, by starter.

    Those that were running are marked as stopping early.
    """
    offset = saved.wall_offset
    if offset is None and saved.lifetime.startswith(f"{system.boot_id()} "):
        offset = clock.wall_offset()
    for starter in saved.starters:
        if starter.run and offset is not None:
            if starter.run.timeline.end is None:
                starter.run.note_watched(last_poll)
                starter.run.stop(last_poll)
                starter.run.mark(Reason.STOPS_EARLY)
            starter.run.is_checkpointing = False
            yield starter.key, run_entry(starter, last_poll, starter.recorded_offset or offset)


class StateStore:
    """Owns the monitor's folder, and writes to it on a worker thread.

    If it can't take the folder, and that is not `required`, it saves nothing and tries again at each
    snapshot.
    """

    def __init__(self, loop: Loop, log: Log, settings: Settings, required: bool) -> None:
        self._loop, self._log, self._settings = loop, log, settings
        self._folder = settings.state_dir
        self._disk = WorkerThread(loop, log)
        self._lock: int | None = None
        self._unsaved = False
        self.last_saved: float | None = None  # by the monitor before this one, in Unix seconds
        self._recorder: Recorder | None = None
        try:
            self._take(state_dir.acquire(self._folder))
        except (OSError, state_dir.FolderTaken) as error:
            if required:
                raise
            log.problem("state folder", describe(error))

    def _take(self, lock: int | None) -> None:
        if lock is not None:
            self._lock, self._recorder = lock, Recorder(self._settings, self._store_problem)

    def _store_problem(self, cause: str | None) -> None:
        self._loop.post(lambda: self._log.problem("store", cause))

    def add_snapshot(self, picture: snapshot.Snapshot) -> None:
        if self._recorder:
            self._recorder.add_snapshot(picture)
            content = json.dumps(picture, check_circular=False).encode()
            self._disk.submit(snapshot.FILE_NAME, lambda: self._replace(snapshot.FILE_NAME, content))
        else:
            self._disk.submit("state folder", lambda: state_dir.acquire(self._folder), self._take)

    def add_run(self, run: snapshot.RunEntry, starter: str | None = None, replace: bool = True) -> None:
        if self._recorder:
            self._recorder.add_run(run, replace, starter)

    def note_poll(self) -> None:
        if self._lock is not None:
            state_dir.note_poll(self._lock, _OUTDATED if self._unsaved else clock.now())

    def save(self, content: bytes) -> None:
        def write() -> None:
            # The state has no finished run, and we may be killed before a slow store has it.
            if self._recorder:
                self._recorder.keep_unwritten()
            try:
                self._replace(state.FILE_NAME, content)
                self._unsaved = False
            except OSError:
                self._unsaved = True
                self.note_poll()
                raise

        if self._lock is not None:
            self._disk.submit(state.FILE_NAME, write)

    def load(self, lifetime: str) -> tuple[state.Saved, float] | None:
        """What the last monitor saved, and when it last polled. Another startd's runs go to the store."""
        if self._lock is None:
            return None
        path = os.path.join(self._folder, state.FILE_NAME)
        try:
            with open(path, "rb") as file:
                saved = state.decode(file.read())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            cause = describe(error) if isinstance(error, OSError) else error
            self._log.note("state", f"{path} is corrupt ({cause}); running jobs are measured from now on")
            return None
        self.last_saved = saved.wall_offset and saved.time + saved.wall_offset
        last_poll = state_dir.last_poll(self._lock)
        if last_poll == _OUTDATED:
            self._unsaved = True
            self._log.note("state", f"{path} is outdated, so running jobs' peaks may be too low")
            for run in filter(None, (starter.run for starter in saved.starters)):
                run.flag_peak()
        if not saved.time < last_poll <= saved.time + _MOST_UNSAVED:
            last_poll = saved.time
        if saved.lifetime == lifetime:
            return saved, min(last_poll, clock.now())
        for key, entry in runs_left_behind(saved, last_poll):
            self.add_run(entry, key, replace=False)
        return None

    def close(self) -> None:
        self._disk.drain(1.0)
        if self._recorder:
            self._recorder.close()

    def _replace(self, name: str, content: bytes) -> None:
        make_folders(self._folder, 0o755)
        replace_file(os.path.join(self._folder, name), content)
