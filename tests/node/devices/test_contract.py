"""What devices/protocol.py asks of every source. A new one needs a rig here."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from typing import NamedTuple

import pytest
from pytest import approx

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import LOST, OK
from condor_gpu_monitor.node.devices import SOURCES
from condor_gpu_monitor.node.devices.ids import own_ids, resolve
from tests.node.devices.readings import assert_sound, mean, seconds, spans_of
from tests.support import cards, nvidia
from tests.support.cache import CHECKOUT

pytestmark = pytest.mark.node
# A source runs in a process of its own, as in the monitor. Each line that it is sent is one poll.
WORKER = """
import importlib, pickle, sys
from condor_gpu_monitor.node.devices.protocol import DeviceError
from condor_gpu_monitor.common.settings import Settings

from condor_gpu_monitor.node.devices import SOURCES
before = set(sys.modules)
module = importlib.import_module(SOURCES[sys.argv[1]])

def attempt(call, *arguments):
    try:
        return call(*arguments)
    except DeviceError as error:
        return {"kind": type(error).__name__, "health": error.health, "message": str(error)}

def start():
    source = module.open_source(Settings(sysfs=sys.argv[2]))
    boards = list(source.boards())
    return boards, all(one is other for one, other in zip(boards, source.boards()))

def send(answer):
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()

started = attempt(start)
send(started if isinstance(started, dict) else {"names": [b.name for b in started[0]], "same": started[1]})
for line in sys.stdin:
    readings = [attempt(board.read, line.strip() == "True") for board in started[0]]
    send((readings, [tuple(board.devices) for board in started[0]], set(sys.modules) - before))
"""


class Rig(NamedTuple):
    """A machine with two whole boards and, if the vendor has them, a third in slices."""

    sysfs: object
    environment: dict
    addresses: list  # of the two whole boards
    load: object  # (busy, MiB), on the first
    set_lost: object  # (bool), the first
    watts: object  # (busy)
    has_slices: bool = True
    has_memory: bool = True


@contextlib.contextmanager
def nvml_rig(folder):
    gpus = nvidia.Gpus(folder, [nvidia.T4, nvidia.H100, nvidia.sliced(nvidia.H100, 3, 2)])
    yield Rig(
        folder,
        gpus.environment(),
        ["0000:1a:00.0", "0000:1b:00.0"],
        lambda busy, memory: gpus.load(0, busy, memory),
        lambda lost: gpus.set(0, error=nvidia.GPU_IS_LOST * lost),
        lambda busy: nvidia.IDLE_WATTS + busy * nvidia.BUSY_WATTS,
    )


@contextlib.contextmanager
def kernel_rig(folder, kinds, **abilities):
    with cards.Cards(folder, kinds) as simulated:

        def set_lost(lost):
            simulated.cards[0]["gone"] = lost
            simulated.write(clock.now())

        addresses = [simulated.address(0), simulated.address(1)]
        yield Rig(
            simulated.sysfs,
            {},
            addresses,
            lambda *load: simulated.load(0, *load),
            set_lost,
            cards.watts,
            **abilities,
        )


RIGS = {
    "nvml": nvml_rig,
    "amdgpu": lambda folder: kernel_rig(
        folder, [cards.MI300, cards.RADEON, {**cards.MI300, "partitions": 2}]
    ),
    "intel": lambda folder: kernel_rig(
        folder, [cards.ARC_XE, cards.ARC_I915], has_slices=False, has_memory=False
    ),
}


class Worker:
    def __init__(self, name, sysfs, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", WORKER, name, str(sysfs)]
        self.process = subprocess.Popen(command, cwd=CHECKOUT, env=environment, **pipes)
        self.started = pickle.load(self.process.stdout)
        self.readings = []

    def poll(self, duration):
        """The readings by device id, and the errors. The first and the last poll are thorough."""
        found, errors, count = {}, [], max(1, round(duration / 0.25))
        for index in range(count):
            time.sleep(0.25)
            self.process.stdin.write(f"{index in (0, count - 1)}\n".encode())
            self.process.stdin.flush()
            results, boards, self.imported = pickle.load(self.process.stdout)
            self.devices = [device for devices in boards for device in devices]
            for result, devices in zip(results, boards):
                if isinstance(result, dict):
                    errors.append(result)
                    continue
                assert [reading.device_id for reading in result] == [device.id for device in devices]
                self.readings += result
                for reading in result:
                    found.setdefault(reading.device_id, []).append(reading)
        return found, errors

    def id_at(self, address):
        return resolve("OCL0", {"DevicePciBusId": address}, self.devices, {}).id


@pytest.fixture(scope="module", params=SOURCES)
def story(request, tmp_path_factory):
    """One run of each source: a load, the loss of its board, its return, and a restart."""
    assert request.param in RIGS, f"{request.param} has no rig"

    class Story:
        name = request.param

    with RIGS[request.param](tmp_path_factory.mktemp(request.param)) as rig:
        worker = Worker(request.param, rig.sysfs, rig.environment)
        with worker.process:
            worker.poll(0.5)
            rig.load(0.6, 2048)
            worker.poll(0.5)
            Story.start = clock.now()
            Story.loaded, Story.errors = worker.poll(3)
            Story.end = clock.now()
            Story.busy, Story.idle = map(worker.id_at, rig.addresses)
            rig.set_lost(True)
            Story.while_lost, Story.losses = worker.poll(1)
            rig.set_lost(False)
            Story.back, Story.later_errors = worker.poll(2)
        Story.second = Worker(request.param, rig.sysfs, rig.environment)
        with Story.second.process:
            Story.second.poll(0)
    Story.rig, Story.worker = rig, worker
    return Story


def test_every_rig_has_its_source():
    assert RIGS.keys() == SOURCES.keys()


@pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="this machine has a GPU driver")
@pytest.mark.parametrize("name", SOURCES)
def test_a_machine_without_the_driver_is_no_fault(name, tmp_path):
    worker = Worker(name, tmp_path, {})
    worker.process.communicate()
    assert worker.started["kind"] == "SourceAbsent" and worker.started["message"]


def test_boards_keep_their_objects_and_devices_their_names(story):
    names = story.worker.started["names"]
    assert len(set(names)) == 2 + story.rig.has_slices and story.worker.started["same"]
    assert all(name.startswith(f"{story.worker.devices[0].vendor}:") for name in names)
    assert story.second.devices == story.worker.devices
    for device in story.worker.devices:
        if not device.partitioned:
            assert {resolve(name, {}, story.worker.devices, {}) for name in own_ids(device)} == {device}


def test_readings_are_sound(story):
    assert story.errors == story.later_errors == []
    assert {reading.health for reading in story.worker.readings} == {OK}
    assert_sound(story.worker.readings)


def test_the_load_is_on_its_own_board(story):
    for device_id, busy in (story.busy, 0.6), (story.idle, 0.0):
        readings = story.loaded[device_id]
        assert seconds(spans_of(readings), story.start) > 0.85 * (story.end - story.start)
        assert mean(spans_of(readings), story.start) == approx(busy, abs=0.02 + 0.4 / 3)
        assert mean(spans_of(readings, "power")) == approx(story.rig.watts(busy), rel=0.1)
        assert all(reading.source for reading in readings)


def test_memory_is_without_the_reserve_or_has_a_reason(story):
    busy, idle = story.loaded[story.busy][-1], story.loaded[story.idle][-1]
    if story.rig.has_memory:
        assert [busy.gauges["memory_used"], idle.gauges["memory_used"]] == approx([2048, 0], abs=2)
        assert [process[:2] for process in busy.processes] == [(os.getpid(), 2048)]
        assert idle.processes == ()
    else:
        assert "memory_used" not in busy.gauges and busy.reasons["memory_used"]


def test_a_slice_has_its_boards_power_spans_and_none_of_its_gauges(story):
    devices = {device.id: device for device in story.worker.devices}
    slices = [device for device in devices.values() if device.parent_id]
    assert len(slices) == 2 * story.rig.has_slices
    for piece in slices:
        parent, readings = devices[piece.parent_id], story.loaded[piece.id]
        assert parent.partitioned and piece.pci_address == parent.pci_address
        assert 0 < piece.share < 1 and piece.profile
        assert spans_of(readings, "power") == spans_of(story.loaded[parent.id], "power") != []
        assert mean(spans_of(readings)) == 0
        assert not any({"power", "energy", "temperature"} & set(reading.gauges) for reading in readings)


def test_a_lost_board_costs_only_its_own_figures_and_returns(story):
    assert [loss["health"] for loss in story.losses] == [LOST] * 4
    assert story.busy not in story.while_lost and seconds(spans_of(story.while_lost[story.idle])) > 0.5
    after = spans_of(story.back[story.busy])
    assert mean(after) == approx(0.6, abs=0.02 + 0.4 / 2)
    assert seconds(after, story.end + 0.3, story.end + 0.9) == 0


def test_imports_are_light(story):
    assert not story.worker.imported & {"dataclasses", "logging", "pathlib", "psutil", "htcondor2"}
