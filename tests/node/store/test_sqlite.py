import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import pytest

from condor_gpu_monitor.common import sqlite
from condor_gpu_monitor.common.errors import UserError

ONE = [["CREATE TABLE notes (text)", "INSERT INTO notes VALUES ('first')"]]
TWO = [*ONE, ["ALTER TABLE notes ADD COLUMN size DEFAULT 7"]]


def notes(path, migrations, **options):
    with closing(sqlite.open_database(str(path), migrations, **options)) as connection:
        return connection.execute("SELECT * FROM notes").fetchall()


def test_each_migration_runs_once(tmp_path):
    path = tmp_path / "a ?#%20 name.db"
    assert notes(path, ONE) == [("first",)]
    assert notes(path, TWO) == notes(path, TWO) == [("first", 7)]
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("pragmas", [(), ("journal_mode = WAL",)])
def test_openers_at_the_same_moment_all_succeed(tmp_path, pragmas):
    barrier = Barrier(6)

    def open_together(number):
        barrier.wait()
        return notes(tmp_path / f"{number // 6}.db", TWO, pragmas=pragmas, timeout=30)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(open_together, range(60))) == [[("first", 7)]] * 60


def test_a_failed_migration_changes_nothing(tmp_path):
    notes(tmp_path / "a.db", ONE)
    with pytest.raises(sqlite3.OperationalError):
        notes(tmp_path / "a.db", [*ONE, ["DELETE FROM notes", "NONSENSE"]])
    assert notes(tmp_path / "a.db", ONE) == [("first",)]


@pytest.mark.parametrize("opener", [sqlite.open_database, sqlite.open_read_only])
def test_a_newer_format_is_refused_untouched(tmp_path, opener):
    path = tmp_path / "a.db"
    notes(path, TWO)
    before = path.read_bytes()
    with pytest.raises(UserError, match="has format 2, and this release knows formats up to 1"):
        opener(str(path), ONE)
    assert path.read_bytes() == before
