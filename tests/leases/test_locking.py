"""No reader of the lease database can stop a change."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from condor_gpu_monitor.leases import locking
from tests.leases.test_leases import ADD
from tests.released import transcripts


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(locking, "READER_TIMEOUT", 0)


def owners(command):
    return [row["Owner"] for row in command("lease", "list", "--all", "--json").json]


@pytest.mark.parametrize("dump", ["leases.db.sql", "leases-2.db.sql"])
def test_a_released_database_is_changed_under_an_open_read(command, dump):
    with closing(sqlite3.connect("leases.db")) as connection:
        connection.executescript((transcripts.HERE / "inputs" / dump).read_text())
    os.chmod("leases.db", 0o664)
    before, log = owners(command), command("lease", "log", "--json").json
    with closing(sqlite3.connect("file:leases.db?mode=ro", uri=True)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM leases").fetchall()
        assert "is not after" in command.lease("bad", "CUDA7", "2026-03-02", "2026-03-01").err
        assert "no lease 99" in command("lease", "release", 99).err
        assert command.lease("new", "CUDA7").code == 0
    assert before and owners(command) == [*before, "new"]
    assert command("lease", "log", "--json").json[:-1] == log
    assert (os.listdir(), os.stat("leases.db").st_mode & 0o777) == (["leases.db"], 0o664)


LOCK_EACH_NEW_FILE = """
import fcntl, os, time
held = {}
while True:
    if (inode := os.stat("leases.db").st_ino) not in held:
        held[inode] = open("leases.db", "rb")
        fcntl.flock(held[inode], fcntl.LOCK_EX)
        fcntl.lockf(held[inode], fcntl.LOCK_SH)
        print(flush=True)
    time.sleep(0.001)
"""


@pytest.mark.node
def test_writers_lose_nothing_beside_a_reader_that_locks_every_byte_again_and_again(command):
    command.lease("first", "CUDA9")
    with subprocess.Popen([sys.executable, "-c", LOCK_EACH_NEW_FILE], stdout=subprocess.PIPE) as reader:
        try:
            reader.stdout.readline()
            writers = [subprocess.Popen([*ADD, f"--owner=user{n}", f"--gpus=CUDA{n}"]) for n in range(3)]
            assert [writer.wait() for writer in writers] == [0] * 3 and reader.poll() is None
        finally:
            reader.kill()
    assert sorted(owners(command)) == ["first", "user0", "user1", "user2"]
