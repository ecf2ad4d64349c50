"""A user who can only read the store, and holds every kind of lock on it, does not stop the monitor."""

import os
import time
from contextlib import contextmanager

import pytest

from condor_gpu_monitor.common import sqlite
from condor_gpu_monitor.node.monitor.state import folder as state_folder
from condor_gpu_monitor.node.store import recorder
from tests.node.store.commands import python, sql, store_bytes, stored_times
from tests.node.store.test_recorder import Monitor
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.node, pytest.mark.skipif(os.geteuid() != 0, reason="changes user")]

# It takes whatever it can get, on every file that it can open. With "again", it does so all the time.
READER = """
import fcntl, os, select, sys
os.chdir(sys.argv[1]), os.chmod(".", 0o755), os.setgid(2002), os.setuid(2002)
def take_all():
    for name in ".", *os.listdir():
        try:
            file = os.open(name, os.O_RDONLY)
            LOCK
        except OSError:
            pass
take_all()
print("locked", flush=True)
while not select.select([0], [], [], 0.05)[0]:
    if "again" in sys.argv:
        take_all()
"""
LOCKS = {
    "flock": "fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)",
    "whole file": "fcntl.lockf(file, fcntl.LOCK_SH)",
    "the log's write lock": "fcntl.lockf(file, fcntl.LOCK_SH, 1, 120)",
    "the log's read marks": "fcntl.lockf(file, fcntl.LOCK_SH, 5, 123)",
}


@contextmanager
def reader(folder, lock, *options):
    with python(READER.replace("LOCK\n", f"{LOCKS[lock]}\n"), folder, *options, stdin=-1) as process:
        assert process.stdout.readline() == "locked\n"
        yield


def goes_on(monitor):
    """150 samples of 8 GPUs fill the log of a store of 1 MB several times."""
    for _ in range(50):
        monitor.add()
        wanted = monitor.times[-3]
        monitor.add_until(lambda wanted=wanted: max(stored_times(monitor.folder), default=0) >= wanted)
    assert monitor.stop()[-100:] == monitor.times[-100:]
    assert sql(monitor.folder, "PRAGMA integrity_check") == [("ok",)]
    assert {file.stat().st_mode & 0o777 for file in monitor.folder.glob("history.db*")} == {0o644}


@pytest.mark.parametrize("lock", LOCKS)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_readers_lock_stops_no_write(tmp_path, lock, restarts):
    monitor = Monitor(tmp_path, gpus=8, store_megabytes=1)
    monitor.add_until(lambda: stored_times(tmp_path))
    if restarts:
        monitor.stop()
    with reader(tmp_path, lock):
        if restarts:
            times, monitor = monitor.times, Monitor(tmp_path, gpus=8, store_megabytes=1)
            monitor.times = times
        goes_on(monitor)
    assert not any(monitor.problems)


def test_a_reader_that_locks_each_new_copy_only_delays_the_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_COPY_INTERVAL", 0.0)
    monitor = Monitor(tmp_path)
    monitor.add_until(lambda: stored_times(tmp_path))
    copies, leave = [], sqlite.leave_readers_behind
    monkeypatch.setattr(sqlite, "leave_readers_behind", lambda path: copies.append(leave(path)))
    with reader(tmp_path, "the log's write lock", "again"):
        for _ in range(3):
            monitor.add()
            time.sleep(0.3)  # in which the reader locks the newest copy
        monitor.recorder.close()
        wait_for(lambda: not monitor.recorder._thread.is_alive(), "the last write")
    # Only now, since such a lock may keep other readers out.
    assert stored_times(tmp_path) == monitor.times and copies


def test_an_open_transaction_keeps_its_view_and_does_not_fill_the_disk(tmp_path):
    script = """
import sqlite3, sys
reader = sqlite3.connect(f"file:{sys.argv[1]}/history.db?mode=ro", uri=True)
reader.execute("BEGIN")
first = reader.execute("SELECT * FROM samples").fetchall()
print("reading", flush=True), input()
reader.execute("PRAGMA shrink_memory")
print(first == reader.execute("SELECT * FROM samples").fetchall())
"""
    monitor = Monitor(tmp_path, gpus=8, store_megabytes=1)
    monitor.add_until(lambda: stored_times(tmp_path))
    with python(script, tmp_path, stdin=-1) as process:
        assert process.stdout.readline() == "reading\n"
        goes_on(monitor)
        assert store_bytes(tmp_path) < 1e6
        assert process.communicate("\n")[0] == "True\n"
    assert not any(monitor.problems)


def test_a_reader_cannot_take_the_monitors_lock_even_after_a_chmod(tmp_path):
    os.close(state_folder.acquire(str(tmp_path)))
    (tmp_path / "lock").chmod(0o644)
    os.close(state_folder.acquire(str(tmp_path)))
    with reader(tmp_path, "flock"):
        assert not state_folder.is_claimed(str(tmp_path))
        os.close(state_folder.acquire(str(tmp_path)))
        state_folder.set_paused(str(tmp_path), True)
    assert state_folder.is_paused(str(tmp_path))
