"""Running our command, and waiting on a store."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

from condor_gpu_monitor.cli.main import main
from tests.support.cache import CHECKOUT

COMMAND = [sys.executable, "-m", "condor_gpu_monitor"]


def python(script, *arguments, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, cwd=CHECKOUT, text=True, stdout=subprocess.PIPE, **options)


def samples(capsys, folder, *arguments):
    """The exit code, stdout and stderr."""
    code = main(["samples", "--state-dir", str(folder), *map(str, arguments)])
    return (code, *capsys.readouterr())


def samples_json(capsys, folder, *arguments):
    code, out, err = samples(capsys, folder, "--json", *arguments)
    assert code == 0, err
    return json.loads(out)


def sql(folder, query, name="history.db"):
    with closing(sqlite3.connect(f"file:{os.path.join(folder, name)}?mode=ro", uri=True)) as connection:
        return connection.execute(query).fetchall()


_TIMES = """
import sqlite3, sys
for (time,) in sqlite3.connect(sys.argv[1], uri=True).execute("SELECT DISTINCT time FROM samples ORDER BY 1"):
    print(time)
"""


def stored_times(folder):
    """The times of the stored samples, in seconds, and none while the store can't be read.

    Another process reads them, as at a site. Within one, SQLite would share this reader's index of the log
    with the writer, even after the writer has replaced that file.
    """
    store = f"file:{os.path.join(folder, 'history.db')}?mode=ro"
    reader = subprocess.run([sys.executable, "-IS", "-c", _TIMES, store], capture_output=True)
    return [] if reader.returncode else [int(time) / 1000 for time in reader.stdout.split()]


def store_bytes(folder):
    return sum(entry.stat().st_size for entry in os.scandir(folder) if entry.name.startswith("history.db"))
