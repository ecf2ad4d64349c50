"""The core's side of the worker, with the test in the worker's place."""

import os

import pytest

from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.sampling.messages import Receiver, Report, send
from condor_gpu_monitor.node.sampling.states import WorkerState
from condor_gpu_monitor.node.sampling.worker_link import EVERYTHING, WorkerLink


class StandIn:
    def __init__(self, loop, stuck):
        self.born, self.received, self.killed = loop.now, [], False
        self._loop, self._stuck = loop, stuck
        (reports, self._reports), (self.stderr, self._stderr) = os.pipe(), os.pipe2(os.O_NONBLOCK)
        self.reports = Receiver(reports)
        self._open = [reports, self._reports, self.stderr, self._stderr]

    def send(self, message):
        self.received.append(message)

    def hurry(self):
        pass

    def kill(self):
        self.killed = True
        while self._open:
            os.close(self._open.pop())

    def has_ended(self, wait=0.0):
        return not self._stuck

    def answer(self, **fields):
        report = Report()
        vars(report).update({"taken": len(self.received) - 1, "complete": True, **fields})
        send(self._reports, report)
        self._loop.advance()

    def say(self, text):
        os.write(self._stderr, text.encode())

    def die(self):
        self._open.remove(self._reports)
        os.close(self._reports)
        self._loop.advance()


@pytest.fixture
def rig(loop):
    class Rig:
        workers, reports, losses, stuck = [], [], [], False

    def spawn():
        Rig.workers.append(StandIn(loop, Rig.stuck))
        return Rig.workers[-1]

    Rig.link = WorkerLink(loop, loop.log, Settings(), Rig.reports.append, Rig.losses.append, spawn=spawn)
    Rig.link.poll(EVERYTHING)
    yield Rig
    Rig.link.close()


def test_a_runs_end_does_not_wait_for_a_slow_answer(rig):
    [worker] = rig.workers
    rig.link.poll(urgent=["GPU-1"])
    assert worker.received[-1].urgent == {"GPU-1"}
    worker.answer(taken=1)
    assert rig.link.state is WorkerState.ASKED and not rig.reports[-1].complete
    worker.answer(taken=2)
    assert rig.link.state is WorkerState.IDLE and rig.reports[-1].complete


def test_requests_that_a_worker_has_no_time_for_are_merged_and_none_is_lost(rig):
    [worker] = rig.workers
    for name in "abcd":
        rig.link.poll(thorough=[name])
    assert len(worker.received) == 3
    worker.answer(complete=False)
    assert worker.received[-1].thorough == set("bcd")


def test_a_worker_is_given_up_only_when_it_says_nothing(rig, loop):
    for _ in range(10):
        loop.advance(9)
        rig.workers[0].answer(complete=False)
    assert rig.losses == []
    loop.advance(11)
    assert rig.losses == ["the worker stopped answering"] and rig.workers[0].killed


def test_a_machine_that_stood_still_keeps_its_worker(rig, loop):
    loop.stall(60)
    loop.advance(0.5)
    assert rig.losses == []


def test_a_worker_that_keeps_dying_is_replaced_ever_more_slowly(rig, loop):
    while len(rig.workers) < 7:
        if not rig.workers[-1].killed:
            rig.workers[-1].die()
        loop.advance(0.25)
        rig.link.poll(EVERYTHING)
    assert [b.born - a.born for a, b in zip(rig.workers, rig.workers[1:])] == [0.5, 1, 2, 4, 8, 8]
    rig.workers[-1].answer()
    loop.advance(60)
    rig.workers[-1].die()
    rig.link.poll(EVERYTHING)
    assert len(rig.workers) == 8


def test_a_reloaded_driver_gets_a_new_worker_and_that_is_no_loss(rig, loop):
    rig.workers[0].answer(needs_new_process=True)
    loop.advance(1)
    rig.link.poll(EVERYTHING)
    assert [worker.killed for worker in rig.workers] == [True, False] and rig.losses == []


def test_workers_that_cannot_be_killed_do_not_pile_up(rig, loop):
    rig.stuck = True
    for _ in range(10):
        loop.advance(20)
        rig.link.poll(EVERYTHING)
    assert len(rig.workers) == 4 and rig.link.holds_driver
    assert rig.losses[-1] == "earlier workers are stuck in the kernel"


def test_the_last_words_of_a_worker_are_logged_and_counted(rig, loop):
    loop.log.expects_errors = True
    rig.workers[0].say(
        'Traceback (most recent call last):\n  File "scheduler.py", line 1, in take\nKeyError: 7\n'
    )
    rig.workers[0].die()
    assert loop.log.internal_errors == 1 and "internal error: worker: KeyError: 7" in loop.log.lines
