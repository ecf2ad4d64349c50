"""One job under a monitor whose life is scripted. The ledger, the ring's reader and the saved state are real.

The driver is NVML in outline: a ring of 72 samples that are stamped by the wall clock, an energy counter,
and memory that can be seen only as it is now.
"""

import math
from typing import NamedTuple

from condor_gpu_monitor.common.model import (
    Device,
    GpuProcess,
    Origin,
    ProcessId,
    Reading,
    RunIdentity,
    SlotJob,
    Span,
)
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.accounting.totals import integral
from condor_gpu_monitor.node.accounting.usage import usage_of
from condor_gpu_monitor.node.devices.nvidia.sample_ring import SampleRing
from condor_gpu_monitor.node.monitor.state import saved as state
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.startd.slots import Slot

START, WALL = 1000.0, 1.7e9
IDLE_WATTS, BUSY_WATTS = 50, 300
PERIOD, RING_SLOTS = 1 / 6, 72
DEVICE = Device("GPU-0", "model", "nvidia")
ORIGINS = {8: Origin("run", START)}


class Step(NamedTuple):
    seconds: float
    busy: float
    memory: float


class Trouble(NamedTuple):
    kind: str  # "stall", "restart", "kill" or "clock"
    time: float
    seconds: float  # its length, or how far the clock is set


class Load:
    def __init__(self, steps):
        self.steps, self.end = steps, START + sum(step.seconds for step in steps)

    def timed(self):
        start = START
        for step in self.steps:
            yield start, start + step.seconds, step
            start += step.seconds

    def busy(self, after, until):
        return sum(s.busy * max(0, min(end, until) - max(start, after)) for start, end, s in self.timed())

    def joules(self, after, until):
        return IDLE_WATTS * (until - after) + BUSY_WATTS * self.busy(after, until)

    def memory(self, time):
        return next((step.memory for start, end, step in self.timed() if start <= time < end), None)


class Play:
    """`at_exit` is what the post-job hook has, and `last` what follows the last readings."""

    def __init__(self, load, troubles=(), latency=0.0):
        self.load, self.latency = load, latency
        self.clock_steps = [trouble for trouble in troubles if trouble.kind == "clock"]
        outages = sorted((t for t in troubles if t.kind != "clock"), key=lambda trouble: trouble.time)
        self.starter = Starter(ProcessId(7, START - 0.1), START)
        self.starter.slot = Slot(
            "slot1", "GPU-0", SlotJob("ap#1.0#1", "1.0", "user1", "slot1"), 1, 7, 8, False
        )
        self.at_exit = self.energy = self.saved = self.saved_marks = None
        self.late_by = 0.0  # of an exit in a stall that was too short to be noticed
        self.now = self.last_wake = self.last_poll = self.round_due = self.poll_due = START - 6
        self._start_monitor()
        while self.now < load.end + 3 or (self.run and self.at_exit is None) or self.last_poll < self.now - 1:
            edge = next((time for time in (START, load.end) if time > self.last_wake), math.inf)
            due = max(self.now, min(self.poll_due, edge))
            if outages and outages[0].time <= due:
                self._suffer(outages.pop(0))
            else:
                self.now = due
            self._wake()
        self._poll(thorough=True)
        self.last = self.run and usage_of(self.run, self.now)

    @property
    def run(self):
        return self.starter.run

    def _wall(self, time):
        return WALL + time + sum(step.seconds for step in self.clock_steps if step.time <= time)

    def _start_monitor(self):
        self.ledger, self.ring = Ledger(), SampleRing()
        self.batch, self.memory, self.steady = [], -1, False

    def _save(self):
        self.saved = state.encode("", self.now, 0, [], [self.starter], {}, {}), self.energy
        self.saved_marks = self.run and self.run.irreplaceable

    def _suffer(self, trouble):
        self.now = max(self.now, trouble.time)
        if trouble.kind == "restart":
            self._save()
        self.now += trouble.seconds
        if trouble.kind == "stall":
            return
        self._start_monitor()
        self.poll_due = self.round_due = self.now
        content, self.energy = self.saved or (None, None)
        found = state.decode(content).starters if content else ()
        self.starter.run = found[0].run if found else None
        if self.run:
            self.run.note_watched(self.last_poll)
            if self.run.timeline.end is None and self.now >= self.load.end:
                self.run.stop_unseen(self.last_poll, self.now)
                self.at_exit = self.at_exit or usage_of(self.run, self.now)
            self.ledger.bind(self.run, self.run.holdings[0], DEVICE)

    def _wake(self):
        now, at_an_edge = self.now, False
        if not self.run and START <= now < self.load.end:
            self.starter.run = RunAccount(RunIdentity("run", START), [Holding("GPU-0", 1.0)])
            self.ledger.bind(self.run, self.run.holdings[0], DEVICE)
            at_an_edge = True
        if self.run and self.run.timeline.end is None and now >= self.load.end:
            if now - self.poll_due > 0.5:
                self.run.stop_unseen(self.last_wake, now)
            else:
                self.run.stop(now)
                self.late_by = now - self.load.end
            self.at_exit, at_an_edge = usage_of(self.run, now), True
        self.last_wake = now
        young, ends_round = START - 1 < now < START + 8, now >= self.round_due
        if at_an_edge or now >= self.poll_due:
            self._poll(thorough=at_an_edge or young or ends_round)
            self.poll_due = now + (0.5 if young else 1.6 if self.steady else 1.0)
        if ends_round:
            self.round_due = now + 9.6
        if ends_round or at_an_edge or (self.run and self.run.irreplaceable != self.saved_marks):
            self._save()

    def _poll(self, thorough):
        """The worker's look is `latency` after the request. The loop doesn't wait for it."""
        time = self.last_poll = max(self.now + self.latency, self.last_poll)
        newest = math.floor(time / PERIOD)
        ends = [slot * PERIOD for slot in range(newest - RING_SLOTS + 1, newest + 1)]
        stamped = [(round(self._wall(end) * 1e6), end) for end in ends]
        since = self.ring.since
        samples = [
            (at, round(100 * self.load.busy(e - PERIOD, e) / PERIOD)) for at, e in stamped if at > since
        ]
        self.batch += self.ring.take(samples, time, [self._wall(time), time])
        memory = self.load.memory(time)
        expected = self.ledger.expectations([DEVICE.id], 0.015 if self.steady else 0.004).get(DEVICE.id)
        busy, seconds = integral(self.batch)
        self.steady = bool(expected and self.batch and not thorough and memory == self.memory)
        self.steady = self.steady and abs(busy - expected[0] * seconds) <= expected[1]
        if self.steady:
            self.ledger.note_as_expected(DEVICE.id, time)
            return
        spans = {"utilization": tuple(self.batch)} if self.batch else {}
        if self.energy is None or time - self.energy > 0.1:
            if self.energy is not None and time - self.energy < 20:
                watts = self.load.joules(self.energy, time) / (time - self.energy)
                spans["power"] = (Span(self.energy, time, watts),)
            self.energy = time
        self.batch, self.memory = [], memory
        gauges = {"memory_used": memory or 0, "memory_reserved": 500}
        processes = () if memory is None else (GpuProcess(8, memory),)
        self.ledger.add(Reading(DEVICE.id, time, spans, gauges, processes, "nvml"), ORIGINS)
