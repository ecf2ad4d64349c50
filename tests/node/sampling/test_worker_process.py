"""What the worker's process does with signals, and with its own faults."""

import signal
import sys

import psutil
import pynvml
import pytest

from condor_gpu_monitor.common.model import FAILING, OK
from tests.support.nvidia import T4

pytestmark = pytest.mark.node


def worker():
    return next(child for child in psutil.Process().children() if "sampling.worker" in str(child.cmdline()))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_to_the_whole_group_is_left_to_the_core(sampling, name):
    rig = sampling([T4])
    rig.until(lambda: rig.sampler.warmed_up)
    before = worker()
    before.send_signal(signal.Signals[name])
    rig.run(0.3)
    assert rig.heard.healths(rig.gpus.uuids[0]) == {OK} and worker() == before


def test_a_crash_inside_the_driver_is_logged_with_its_place(sampling):
    rig = sampling([T4])
    rig.until(lambda: rig.sampler.warmed_up)
    worker().rlimit(psutil.RLIMIT_CORE, (0, 0))
    worker().send_signal(signal.SIGSEGV)
    rig.until(lambda: rig.log.internal_errors == 1, 5)
    assert "Segmentation fault" in rig.log_file.read_text() and "worker.py" in rig.log_file.read_text()


@pytest.mark.parametrize(
    ("planted", "errors", "words"),
    [
        ("def nvmlDeviceGetUUID(handle): return 1 / 0", True, ["ZeroDivisionError", "board.py"]),
        (
            "os.write(2, b'NVML: a word from the library\\n')",
            False,
            ["worker: NVML: a word from the library"],
        ),
    ],
    ids=["an exception", "stderr"],
)
def test_the_workers_faults_reach_the_cores_log(sampling, monkeypatch, tmp_path, planted, errors, words):
    with open(pynvml.__file__) as original:
        (tmp_path / "pynvml.py").write_text(f"{original.read()}\nimport os\n{planted}\n")
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    rig = sampling([T4])
    rig.until(lambda: rig.log_file.exists() and all(w in rig.log_file.read_text() for w in words), 10)
    assert bool(rig.log.internal_errors) == errors
    assert not errors or [state.health for state in rig.inventory.states.values()] == [FAILING]
