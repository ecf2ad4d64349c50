"""A sampler with its real worker, on simulated GPUs, and all that it hands on."""

from collections import defaultdict

import pytest

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.sampler import Sampler
from tests.support import dcgm
from tests.support.nvidia import Gpus


class Listener:
    def __init__(self, inventory):
        self.starts, self.expected = {}, {}
        self.readings = defaultdict(list)
        self.looks = defaultdict(list)  # the times at which each device's memory was seen
        self.rounds = []  # the time of each, and the devices' metrics
        self.source_healths = set()
        self._inventory = inventory

    def before_poll(self, now):
        self.source_healths |= {fault.health for fault in self._inventory.sources.values()}

    def job_starts(self):
        return self.starts

    def job_count(self):
        return len(self.starts)

    def expectations(self, tolerance):
        return self.expected

    def take_readings(self, readings):
        for reading in readings:
            self.readings[reading.device_id].append(reading)
            if "memory_used" in reading.gauges:
                self.looks[reading.device_id].append(reading.time)

    def take_as_expected(self, looks):
        for device_id, time in looks.items():
            self.looks[device_id].append(time)

    def round_ended(self):
        for state in self._inventory.states.values():
            state.close_window(0.0)
        self.rounds.append((clock.now(), {name: s.metrics for name, s in self._inventory.states.items()}))

    def forget_device(self, device_id):
        del self.readings[device_id]

    def poll_ended(self):
        pass

    def before_worker_starts(self):
        pass

    def healths(self, device_id):
        return {reading.health for reading in self.readings[device_id]}


class _Done(BaseException):
    """It passes through the loop, and leaves it fit to run again."""


class Rig:
    def __init__(self, monkeypatch, gpus, **settings):
        for name, value in gpus.environment().items():
            monkeypatch.setenv(name, value)
        self.gpus, self.log_file = gpus, gpus.journal.parent / "log"
        self.log = Log(str(self.log_file))
        self.loop = Loop(self.log)
        self.inventory = Inventory(self.log, {}, clock.now())
        self.heard = Listener(self.inventory)
        settings = Settings(sysfs=str(gpus.journal.parent), **settings)
        self.sampler = Sampler(self.loop, self.log, settings, self.inventory, self.heard)

    def until(self, condition, seconds=40):
        deadline = clock.now() + seconds

        def check():
            if condition() or clock.now() > deadline:
                raise _Done
            self.loop.at("check", clock.now() + 0.02, check)

        self.loop.at("check", 0, check)
        try:
            self.loop.run()
        except _Done:
            assert condition(), f"not within {seconds} s: {self.log.problems}"

    def run(self, seconds):
        end = clock.now() + seconds
        self.until(lambda: clock.now() >= end, seconds + 1)


@pytest.fixture
def sampling(monkeypatch, tmp_path):
    """Starts a Rig on these boards, with these keys for their driver."""
    started = []

    def start(boards, with_dcgm=False, **driver):
        gpus = Gpus(tmp_path, boards, **driver)
        settings = {"dcgm": True, "dcgmi": dcgm.install(gpus)} if with_dcgm else {}
        started.append(Rig(monkeypatch, gpus, **settings))
        started[-1].sampler.start()
        return started[-1]

    yield start
    for each in started:
        each.sampler.close()
