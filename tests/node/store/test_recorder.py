"""The recorder against real faults of a real SQLite file."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager

import pytest

from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.store.recorder import Recorder
from tests.node.store.commands import python, samples_json, sql, stored_times
from tests.node.store.snapshots import T0, device, fill, run, snapshot
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes user or mounts")


class Monitor:
    """Feeds a recorder, with no wait between snapshots."""

    def __init__(self, folder, gpus=1, **settings):
        self.folder, self.problems, self.times = folder, [], []
        self.recorder = Recorder(Settings(state_dir=str(folder), **settings), self.problems.append)
        self._devices = [device(index, {"utilization": 0.5}) for index in range(gpus)]

    def add(self, count=3):
        for _ in range(count):
            self.times.append(T0 + 5 * (len(self.times) + 1))
            self.recorder.add_snapshot(snapshot(self.times[-1], self._devices))

    def add_until(self, condition):
        wait_for(lambda: self.add() or condition(), lambda: f"the store: {self.problems}", 30, every=0.02)

    def until_problem(self, words):
        self.add_until(lambda: any(words in problem for problem in self.problems if problem))

    def until_well(self):
        self.add_until(lambda: self.problems[-1] is None)

    def stop(self):
        self.recorder.close()
        wait_for(lambda: stored_times(self.folder)[-1:] == self.times[-1:], "the last sample", 30, every=0.02)
        return stored_times(self.folder)


def test_closing_writes_all_and_the_later_run_wins(capsys, tmp_path):
    monitor = Monitor(tmp_path)
    monitor.add(5)
    for start, average in (T0, None), (T0, 0.5), (T0 + 12, 0.7):
        monitor.recorder.add_run(run(start, start + 10, attributes={"GPUsAverageUsage": average}))
    other_node = {**run(T0, T0 + 11, attributes={"GPUsAverageUsage": 0.6}), "slot": "slot2"}
    monitor.recorder.add_run(other_node)
    monitor.add(1)
    assert monitor.stop() == monitor.times
    runs = samples_json(capsys, tmp_path, "--runs", "--job", "7.0")
    assert [entry["attributes"]["GPUsAverageUsage"] for entry in runs] == [0.5, 0.6, 0.7]
    assert monitor.problems == []


def test_with_the_store_off_nothing_is_written(tmp_path):
    monitor = Monitor(tmp_path, store=False)
    monitor.add()
    monitor.recorder.close()
    assert os.listdir(tmp_path) == []


@contextmanager
def another_writer(folder):
    script = "import sqlite3, sys; (c := sqlite3.connect(sys.argv[1])).execute('BEGIN IMMEDIATE')"
    with python(
        f"{script}; print(flush=True); sys.stdin.read()", folder / "history.db", stdin=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        yield


def test_a_locked_store_is_reported_and_catches_up(tmp_path):
    fill(tmp_path, [])
    with another_writer(tmp_path):
        monitor = Monitor(tmp_path)
        monitor.until_problem("is locked by another process")
    monitor.until_well()
    assert monitor.stop() == monitor.times


def test_a_run_that_waits_for_the_store_outlasts_the_monitor(capsys, tmp_path):
    fill(tmp_path, [])
    with another_writer(tmp_path):
        first = Monitor(tmp_path)
        first.recorder.add_run(run(T0, T0 + 10))
        first.until_problem("is locked by another process")
        first.recorder.close()
    second = Monitor(tmp_path)
    second.add()
    second.stop()
    assert [entry["end"] for entry in samples_json(capsys, tmp_path, "--runs", "--job", "7.0")] == [T0 + 10]
    assert not (tmp_path / "waiting-runs.json").exists()


def test_a_long_failure_keeps_only_the_newest(tmp_path):
    monitor = Monitor(tmp_path / "later", gpus=8)
    monitor.add(1000)
    monitor.until_problem("No such file or directory")
    (tmp_path / "later").mkdir()
    monitor.until_well()
    kept = monitor.stop()
    assert 20 * 12 <= len(kept) < 400
    assert kept == monitor.times[-len(kept) :]


def test_a_thread_that_hangs_holds_up_no_caller(tmp_path):
    script = """
import sys, threading
from tests.node.store.test_recorder import *
stuck = threading.Event()
recorder = Recorder(Settings(state_dir=sys.argv[1]), lambda _: stuck.set() or threading.Event().wait())
recorder.add_run(run(T0, T0 + 1))
stuck.wait()
for second in range(5000):
    recorder.add_snapshot(snapshot(T0 + second, [device()]))
recorder.close()
print("done")
"""
    assert python(script, tmp_path / "absent").communicate(timeout=60)[0] == "done\n"


@pytest.mark.parametrize("intact", [0, 4096], ids=["header", "pages"])
def test_a_corrupt_store_is_set_aside(tmp_path, intact):
    fill(tmp_path, [snapshot(T0, [device()])])
    path = tmp_path / "history.db"
    damaged = path.read_bytes()[:intact].ljust(path.stat().st_size, b"\xff")
    path.write_bytes(damaged)
    monitor = Monitor(tmp_path)
    monitor.until_problem("set aside as")
    monitor.until_well()
    assert monitor.stop() == monitor.times
    (aside,) = tmp_path.glob("history.db.corrupt-*Z")
    assert aside.read_bytes() == damaged
    assert str(aside) in monitor.problems[0]


def test_a_newer_store_is_left_alone_until_it_is_moved(tmp_path):
    with closing(sqlite3.connect(tmp_path / "history.db")) as newer:
        newer.execute("PRAGMA user_version = 99")
    before = (tmp_path / "history.db").read_bytes()
    monitor = Monitor(tmp_path)
    monitor.until_problem("has format 99")
    assert (tmp_path / "history.db").rename(tmp_path / "newer.db").read_bytes() == before
    monitor.until_well()
    assert monitor.stop() == monitor.times


def test_a_removed_store_is_begun_again(tmp_path):
    monitor = Monitor(tmp_path)
    monitor.add(1)
    wait_for(lambda: stored_times(tmp_path), "the first sample", every=0.02)
    (tmp_path / "history.db").unlink()
    monitor.add(6)
    assert monitor.stop() == monitor.times[1:]


def test_a_bad_snapshot_is_reported_and_not_raised(tmp_path):
    monitor = Monitor(tmp_path)
    monitor.recorder.add_snapshot({"time": None})
    monitor.recorder.add_run({})
    monitor.until_problem("cannot store a")
    monitor.until_well()
    assert monitor.stop() == monitor.times


@needs_root
def test_a_full_disk_is_reported_and_survived(tmp_path):
    script = """
import sys
from tests.node.store.test_recorder import *
folder = sys.argv[1]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)
monitor = Monitor(folder)
monitor.add_until(lambda: stored_times(folder))
subprocess.run(["dd", "if=/dev/zero", f"of={folder}/filler", "bs=4k"], capture_output=True)
monitor.until_problem("disk is full")
os.remove(f"{folder}/filler")
monitor.until_well()
print(monitor.stop() == monitor.times, sql(folder, "PRAGMA integrity_check"))
"""
    assert python(script, tmp_path, prefix=["unshare", "-m"]).communicate(timeout=90)[0] == "True [('ok',)]\n"


WRITE_FOR_EVER = """
import itertools, os, sys
from tests.node.store.snapshots import *
from tests.node.store.commands import stored_times
latest = int(max(stored_times(sys.argv[1]), default=T0))
if sys.argv[2:]:
    os.setgid(2001), os.setuid(2001), os.umask(0o077)
def snapshots():
    for count, time in enumerate(itertools.count(latest + 30, 30)):
        if count == 4:
            print("writing", flush=True)
        yield snapshot(time, [device(n, {"utilization": 0.5}) for n in range(4)], interval=30)
fill(sys.argv[1], snapshots(), batch=3)
"""


def test_kill_9_during_writes_leaves_the_store_whole(capsys, tmp_path):
    chance, count = random.Random(5), 0
    for _ in range(12):
        with python(WRITE_FOR_EVER, tmp_path) as writer:
            assert writer.stdout.readline() == "writing\n"
            time.sleep(chance.uniform(0, 0.08))
            writer.kill()
        assert sql(tmp_path, "PRAGMA integrity_check") == [("ok",)]
        before, count = count, len(stored_times(tmp_path))
        assert count > before
        # The sums of minutes and hours must still agree with the samples.
        rows = samples_json(capsys, tmp_path, "--summary", "--metric", "utilization", "--since", T0)
        assert [(row["mean"], row["measured_seconds"]) for row in rows] == [(0.5, 30 * count)] * 4


@pytest.fixture
def monitors_folder():
    folder = tempfile.mkdtemp()  # pytest's own folders are closed to others
    os.chmod(folder, 0o755)
    os.chown(folder, 2001, 2001)
    yield folder
    shutil.rmtree(folder)


def start_reading(folder, user):
    script = """
import os, sys
from condor_gpu_monitor.cli import main
from condor_gpu_monitor.cli.node import samples
import locale, shutil  # argparse needs them later, when Python's own folder may be closed to us
os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1]))
print("reading", flush=True)
sys.exit(main.main(sys.argv[2:]))
"""
    reader = python(script, user, "samples", "--state-dir", folder, "--since", T0, "--summary", "--json")
    assert reader.stdout.readline() == "reading\n"
    return reader


def mean_found(reader):
    with reader:
        return json.load(reader.stdout)[0]["mean"]


@needs_root
def test_any_user_can_read_and_root_leaves_nothing_behind(monitors_folder):
    def check():
        assert [mean_found(start_reading(monitors_folder, user)) for user in (2002, 0)] == [0.5, 0.5]
        assert {entry.stat().st_uid for entry in os.scandir(monitors_folder)} == {2001}

    with python(WRITE_FOR_EVER, monitors_folder, "as another user") as writer:
        try:
            assert writer.stdout.readline() == "writing\n"
            check()
        finally:
            writer.kill()
    check()
    fill(monitors_folder, [])  # a clean close
    check()


@needs_root
def test_a_reader_waits_for_a_monitor_that_is_starting(monitors_folder):
    fill(monitors_folder, [snapshot(T0 + 5, [device(0, {"utilization": 0.5})])])
    with closing(sqlite3.connect(f"{monitors_folder}/history.db")) as writer:
        writer.execute("SELECT * FROM progress").fetchall()
        # As between a writer's opening of the log's index and its rebuilding of it.
        blank = [
            "dd",
            "if=/dev/zero",
            f"of={monitors_folder}/history.db-shm",
            "bs=96",
            "count=1",
            "conv=notrunc",
        ]
        subprocess.run(blank, check=True, capture_output=True)
        reader = start_reading(monitors_folder, 2002)
        time.sleep(0.3)
        writer.execute("SELECT * FROM progress").fetchall()
        assert mean_found(reader) == 0.5
