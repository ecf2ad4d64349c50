"""selftest keeps off a GPU that someone else uses."""

import pytest

from tests.support import nvidia, selftest_sim
from tests.support.replay import Replay

pytestmark = pytest.mark.node
# Alive in any namespace, and not one of selftest's loads.
STRANGER = 1


def loads_on(gpus, number):
    return gpus.journal.read_text().count(f"load\t{number}\t")


def test_it_refuses_a_busy_gpu_and_leaves_it_alone(tmp_path):
    gpus = nvidia.Gpus(tmp_path, [nvidia.T4, nvidia.T4])
    gpus.load(0, 0.0, 300, pid=STRANGER)
    process = selftest_sim.start(gpus, "--gpu", gpus.short_id(0))
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (1, "") and "it is busy: process 1 is on it" in errors
    assert (loads_on(gpus, 0), loads_on(gpus, 1)) == (1, 0)


def test_it_takes_the_idle_gpu_and_stops_when_another_process_comes(tmp_path):
    gpus = nvidia.Gpus(tmp_path, [nvidia.T4, nvidia.T4])
    gpus.load(0, 0.5, 300, pid=STRANGER)
    process = selftest_sim.start(gpus, "--record", tmp_path / "calls")
    assert gpus.uuids[1] in process.stderr.readline()
    gpus.load(1, 0.0, 300, pid=STRANGER)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "STOPPED: another process" in output
    assert "steady" not in errors and loads_on(gpus, 0) == 1
    assert STRANGER in [
        process.pid for process in Replay(tmp_path / "calls").readings[gpus.uuids[1]][-1].processes
    ]
