import time

import htcondor2
import pytest

from tests.pool.reports.ads import Command
from tests.support.cache import CHECKOUT


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """The command, in UTC, with a lease database of its own and no pool, whatever this machine is in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setenv("TZ", "UTC")
    monkeypatch.setenv("CONDOR_CONFIG", "/dev/null")
    monkeypatch.setenv("_CONDOR_COLLECTOR_HOST", "")
    monkeypatch.setenv("_CONDOR_SCHEDD_ADDRESS_FILE", "")
    monkeypatch.setenv("_CONDOR_GPU_MONITOR_LEASES", str(tmp_path / "leases.db"))
    time.tzset()
    htcondor2.reload_config()
    yield Command(tmp_path, capsys)
    monkeypatch.undo()
    time.tzset()
