import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import MIB, Device
from condor_gpu_monitor.node.devices.nvidia import dcgm as product
from condor_gpu_monitor.node.devices.nvidia import dcgm_process, profilers
from tests.node.devices.readings import mean, seconds
from tests.support import dcgm, nvidia
from tests.support.cache import CHECKOUT
from tests.support.nvidia import A100, T4, sliced
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node
BUSY = "graphics_activity"


class Rig:
    """Polls Dcgm for `keys`, each a board's number and a GPU instance, and keeps all that it gives."""

    def __init__(self, folder, boards, keys, **driver):
        self.gpus = nvidia.Gpus(folder, boards, **driver)
        self.parents = [
            Device(uuid, board["model"], "nvidia") for uuid, board in zip(self.gpus.uuids, boards)
        ]
        self.dcgm = product.Dcgm(dcgm.install(self.gpus))
        self.keys, self.reasons, self._spans = keys, {}, {}

    def poll(self):
        for key in self.keys:
            spans, self.reasons[key] = self.dcgm.take(self.parents[key[0]], key[1])
            for metric, found in spans.items():
                self.spans(key, metric).extend(found)
        return True

    def spans(self, key, metric=BUSY):
        return self._spans.setdefault((key, metric), [])

    def until(self, condition):
        wait_for(lambda: self.poll() and condition(), lambda: f"{self.dcgm.error} {self.reasons}", 30, 0.1)

    def measure(self, duration, keys=None):
        """Returns a time since which each key has been measured for `duration`."""
        start = clock.now()
        self.until(lambda: all(seconds(self.spans(key), start) >= duration for key in keys or self.keys))
        return start

    def commands(self, word):
        return [text for _, text in dcgm.events(self.gpus) if text.startswith(word)]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    made = []
    yield lambda *arguments, **driver: made.append(Rig(tmp_path, *arguments, **driver)) or made[-1]
    monkeypatch.setattr(product, "UNWANTED_AFTER_SECONDS", 0)
    for each in made:
        each.gpus.set_driver(dcgm="up")
        wait_for(lambda each=each: not running(each.gpus), "dcgmi to end once nothing is asked for")


def running(gpus):
    def is_alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    return [pid for pid, text in dcgm.events(gpus) if text.startswith("dmon") and is_alive(pid)]


def test_instances_and_whole_gpus_of_mixed_models_each_have_their_own_counters(rig):
    boards = [{"model": "GeForce RTX 3090", "dcgm": 0}, sliced(A100, 3, 2), T4, sliced(A100, 7)]
    loads = {(1, 3): (4, 0.9), (1, 4): (5, 0.3), (2, None): (2, 0.6), (3, 3): (6, 0.0)}
    rig = rig(boards, [(0, None), *loads])
    for number, busy in loads.values():
        rig.gpus.load(number, busy, 100, since=clock.now() - 5)
    rig.measure(1, loads)
    for key, (_, busy) in loads.items():
        assert mean(rig.spans(key)) == approx(busy, abs=0.001)
        for metric in "sm_activity", "sm_occupancy", "tensor_activity", "bandwidth", "fp32_activity":
            expected = busy * nvidia.SM_PER_BUSY * nvidia.COUNTERS[metric]
            assert mean(rig.spans(key, metric)) == approx(expected, abs=0.001), metric
    for metric, full in nvidia.LINKS.items():
        assert mean(rig.spans((2, None), metric)) == approx(0.6 * full * MIB)
        assert rig.reasons[1, 3][metric] == "no-counters"
    # These share hardware with SM activity on this model.
    assert rig.reasons[2, None] == {"fp64_activity": "no-counters", "fp16_activity": "no-counters"}
    assert rig.reasons[0, None][BUSY] == "no-counters"
    assert "RTX 3090" in rig.dcgm.error


def test_a_two_second_load_is_within_the_stated_error(rig):
    rig = rig([sliced(A100, 3)], [(0, 3)])
    rig.measure(0.2)
    start = clock.now()
    rig.gpus.load(1, 1.0, 100, since=start)
    rig.gpus.load(1, 0.0, 100, since=start + 2)
    rig.measure(2.5)
    spans = rig.spans((0, 3))
    assert mean(spans, start, start + 2) == approx(1.0, abs=0.02 + 0.4 / 2)
    assert all(before.end <= span.start < span.end for before, span in zip(spans, spans[1:]))
    assert spans[-1].end <= clock.now() and rig.dcgm.error is None


def test_an_engine_that_is_down_is_named_and_its_return_is_followed(rig):
    rig = rig([sliced(A100, 3)], [(0, 3)], dcgm="down")
    rig.gpus.load(1, 0.5, 100)
    for complaint in "unable to establish a connection", "connection invalid":
        rig.until(lambda complaint=complaint: complaint in (rig.dcgm.error or ""))
        rig.until(lambda: rig.reasons[0, 3].get(BUSY) == "no-counters")
        down_until = clock.now()
        rig.gpus.set_driver(dcgm="up")
        rig.measure(0.2)
        rig.until(lambda: rig.dcgm.error is None)
        assert seconds(rig.spans((0, 3)), down_until - 0.05, down_until) == 0
        rig.gpus.set_driver(dcgm="down")
    assert mean(rig.spans((0, 3))) == approx(0.5, abs=0.001)


def test_take_goes_on_while_the_engine_hangs(rig, monkeypatch):
    rig = rig([T4], [(0, None)])
    rig.measure(0.2)
    monkeypatch.setattr(dcgm_process, "ANSWER_SECONDS", 1.0)
    rig.gpus.set_driver(dcgm="hung")
    rig.until(lambda: "no values" in (rig.dcgm.error or ""))
    rig.until(lambda: "no answer" in rig.dcgm.error)
    monkeypatch.setattr(dcgm_process, "ANSWER_SECONDS", 15.0)
    rig.gpus.set_driver(dcgm="up")
    rig.measure(0.2)
    assert len(rig.commands("SIGTERM")) == 2


def test_a_missing_dcgmi_is_named(tmp_path):
    absent = product.Dcgm(str(tmp_path / "dcgmi"))
    device = Device("GPU-0", "T4", "nvidia")
    wait_for(lambda: absent.take(device, None)[1][BUSY] == "no-counters", "a reason")
    assert "GPU_MONITOR_DCGMI" in absent.error


def test_a_profiler_that_has_the_counters_is_left_alone(rig):
    rig = rig([T4], [(0, None)], dcgm="profiler")
    rig.until(lambda: "A profiler" in (rig.dcgm.error or ""))
    rig.gpus.set_driver(dcgm="up")  # between two of its runs
    for _ in range(25):
        rig.poll()
        time.sleep(0.1)
    assert len(rig.commands("dmon")) == 1
    assert rig.spans((0, None)) == [] and rig.reasons[0, None][BUSY] == "no-counters"


@pytest.mark.parametrize(
    "script, needs_counters",
    [
        ("{} -c 'read end' --counters; :", True),
        ("exec {} -c 'cat; :' --counters", True),
        ("{} -c 'cat'", False),
    ],
    ids=["as a child", "in its script's place", "only tracing"],
)
def test_a_profiler_that_starts_is_given_the_counters(rig, tmp_path, monkeypatch, script, needs_counters):
    # Not a real profiler's name, which the tests beside this one would see too.
    name = f"ncu{os.getpid()}"
    monkeypatch.setitem(profilers.PROFILERS, name, "--counters")
    monkeypatch.setattr(product, "PROFILER_RETRY_SECONDS", 0.5)
    profiler = shutil.copy("/bin/sh", tmp_path / name)
    with subprocess.Popen(["sh", "-c", f"read go; {script.format(profiler)}"], stdin=subprocess.PIPE) as job:
        rig = rig([T4], [(0, None)])
        rig.measure(0.2)
        job.stdin.write(b"go\n")
        job.stdin.flush()
        if needs_counters:
            rig.until(lambda: not running(rig.gpus) and rig.reasons[0, None].get(BUSY) == "no-counters")
            time.sleep(1)
            assert "a user's profiler" in rig.dcgm.error and not running(rig.gpus)
        else:
            rig.measure(1)
    rig.measure(0.2)
    assert len(rig.commands("dmon")) == 1 + needs_counters


def test_a_pause_for_a_profiler_is_a_gap_and_is_never_undone(rig):
    rig = rig([sliced(A100, 3)], [(0, 3)])
    rig.gpus.load(1, 0.5, 100, since=clock.now() - 5)
    rig.measure(0.2)
    rig.gpus.set_driver(dcgm="paused")
    rig.until(lambda: rig.reasons[0, 3].get(BUSY) == "no-counters")
    assert "--resume" in rig.dcgm.error
    rig.gpus.set_driver(dcgm="up")
    rig.measure(0.2)
    assert {span.value for span in rig.spans((0, 3))} == {0.5}
    assert len(rig.commands("dmon")) == 1 and rig.commands("profile") == ["profile -l -i 0"]


def test_slicing_anew_never_gives_an_instance_its_neighbours_load(rig):
    rig = rig([sliced(A100, 1, 1, 1)], [(0, 3), (0, 4), (0, 5)])
    for number, busy in (1, 0.1), (2, 0.5), (3, 0.9):
        rig.gpus.load(number, busy, 100, since=clock.now() - 5)
    rig.measure(0.2)
    rig.gpus.set(1, present=0)  # DCGM renumbers the other two
    rig.keys = [(0, 4), (0, 5)]
    rig.measure(0.6)
    rig.gpus.load(rig.gpus.add_slice(0, size=2, index=0, gi=1), 0.3, 100, since=clock.now() - 5)
    rig.keys = [(0, 1), (0, 4), (0, 5)]
    rig.measure(0.4)
    assert [{span.value for span in rig.spans(key)} for key in rig.keys] == [{0.3}, {0.5}, {0.9}]


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV], ids=lambda s: s.name)
def test_dcgmi_is_asked_to_end_however_the_worker_dies(tmp_path, death):
    gpus = nvidia.Gpus(tmp_path, [T4])
    script = f"""
import resource, signal, threading, time
from condor_gpu_monitor.node.devices.nvidia.dcgm import Dcgm
from condor_gpu_monitor.common.model import Device
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dcgm, taken = Dcgm({dcgm.install(gpus)!r}), []
def poll():
    taken.extend(dcgm.take(Device({gpus.uuids[0]!r}, "T4", "nvidia"), None)[0])
while not taken:  # each poll from a thread that then ends
    threading.Thread(target=poll).start()
    time.sleep(0.1)
print("measuring", flush=True)
time.sleep(60)
"""
    options = {"cwd": CHECKOUT, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], **options) as worker:
        assert worker.stdout.readline() == b"measuring\n"
        (child,) = running(gpus)
        os.killpg(worker.pid, death)
    wait_for(lambda: not running(gpus), "dcgmi to end", 10)
    assert (child, "SIGTERM") in dcgm.events(gpus)
