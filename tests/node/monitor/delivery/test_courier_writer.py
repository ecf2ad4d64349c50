"""The monitor's side of the courier's socket, against a socket that the test answers."""

import socket
from types import SimpleNamespace

import pytest

from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.node.monitor.delivery.job_file import JobFile
from condor_gpu_monitor.node.monitor.delivery.update_ad_writers import CourierWriter


@pytest.fixture
def listener(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listening:
        listening.settimeout(5)
        yield listening


def greet(listener):
    connection = listener.accept()[0]
    assert connection.recv(100) == b"0 0\n"
    connection.send(b"0 3")
    return connection


def test_a_missing_courier_is_a_problem_until_it_answers(loop, listener):
    link = CourierWriter(loop, loop.log, "socket")
    loop.advance(1)
    assert not loop.log.problems
    link.append(7, "A = 1\n", create=False)
    loop.advance(3)
    assert "not running" in loop.log.problems["courier"] and not link.reaches(7)
    listener.bind("socket")
    listener.listen()
    loop.advance(1)
    with greet(listener) as courier:
        link.append(7, "A = 1\n", create=True)
        assert courier.recv(100) == f"7 {loop.now + 0.05}\nA = 1\n".encode()
        courier.send(b"7 0")
        loop.advance(60)
        assert link.reaches(7) and not loop.log.problems
    loop.advance()
    assert not link.reaches(7)


def test_figures_that_a_silent_courier_lost_are_sent_again(loop, listener):
    listener.bind("socket")
    listener.listen()
    starter = SimpleNamespace(process=ProcessId(7, 0), run=None, may_be_running=lambda: True)
    file = JobFile(loop, CourierWriter(loop, loop.log, "socket"), starter, nested=False)
    with greet(listener) as courier:
        file.write("A = 1\n")
        courier.send(b"7 0")
        loop.advance(1)
        file.write("A = 2\n")
        loop.advance(2.5)
    with greet(listener) as courier:
        loop.advance(1)
        assert courier.recv(100) == b"7 0\nA = 2\n"


def test_a_hung_courier_never_makes_the_monitor_wait(loop, listener):
    listener.bind("socket")
    listener.listen()
    link = CourierWriter(loop, loop.log, "socket")
    with greet(listener):
        for _ in range(1000):
            link.append(7, "A = 1\n" * 2000, create=False)
        loop.advance(5)
        assert "courier" in loop.log.problems and not link.reaches(7)
