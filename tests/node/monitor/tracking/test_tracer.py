"""Tracing real processes. This test's process stands for the startd."""

import os
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.common.host.proc import mounted_folders
from condor_gpu_monitor.common.model import Origin, ProcessId, RunIdentity
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.monitor.tracking import tracer as tracing
from condor_gpu_monitor.node.monitor.tracking.process_scanner import ProcessScanner
from condor_gpu_monitor.node.monitor.tracking.tracer import Tracer, run_key


@pytest.fixture
def family():
    """A starter, its job, the job's child, an orphan in the job's session, and one that left it."""
    job = "echo $$; sleep 60 & echo $!; (sleep 60 & echo $!); (setsid sleep 60 & echo $!); wait"
    starter = subprocess.Popen(["sh", "-c", f"setsid sh -c '{job}' & wait"], stdout=subprocess.PIPE)
    pids = [int(starter.stdout.readline()) for _ in range(4)]
    members = [psutil.Process(pid) for pid in pids]
    while os.getsid(pids[3]) == pids[0] or members[3].ppid() != members[2].ppid():
        pass
    yield starter.pid, *pids
    for member in members:
        member.kill()
    starter.communicate()


def test_parentage_and_session_tie_a_process_to_its_run(family):
    starter, job, child, orphan, stranger = family
    tracer, run = Tracer(os.getpid()), run_key(proc.stat(starter).id)
    tracer.note_job(run, starter, proc.stat(job).id)
    origins = tracer.trace([child, orphan, stranger, 2**22], clock.now())
    assert [origin.run for origin in origins.values()] == [run, run, None, None]
    assert (origins[child].uid, origins[child].started) == (os.getuid(), pytest.approx(clock.now(), abs=30))
    assert origins[2**22] == Origin()


def test_a_cgroup_ties_a_process_that_left_its_session(family, monkeypatch):
    starter, job, _, orphan, stranger = family
    places = {
        job: "0::/htcondor/slot1_1",
        stranger: "0::/htcondor/slot1_1/inner",
        os.getpid(): "0::/htcondor/slot1_10",
    }
    monkeypatch.setattr(proc, "cgroups", lambda pid: frozenset([places.get(pid, "0::/system")]))
    tracer = Tracer(None)
    tracer.note_job("run", starter, proc.stat(job).id)
    assert [origin.run for origin in tracer.trace([stranger, os.getpid()], 0).values()] == ["run", None]


def test_a_private_tmp_ties_a_process_that_left_its_session(family, monkeypatch):
    starter, job, _, _, stranger = family
    shared, own = (b"8:1", b"/"), (b"8:1", b"/execute/dir_%d/tmp" % starter)
    mounts = {job: {shared, own}, stranger: {shared, own}}
    monkeypatch.setattr(tracing, "mounted_folders", lambda pid: frozenset(mounts.get(pid, [shared])))
    tracer = Tracer(None)
    tracer.note_job("run", starter, proc.stat(job).id)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as outsider:
        assert [origin.run for origin in tracer.trace([stranger, outsider.pid], 0).values()] == ["run", None]
    assert mounted_folders(os.getpid()) and not mounted_folders(2**22)


@pytest.mark.parametrize(("sharers", "age", "run"), [(2, 0, "run"), (1, 0, None), (2, 30, None)])
def test_a_sharers_process_is_known_after_its_end(loop, sharers, age, run):
    leave, let_leave = os.pipe()
    script = f"read go; cat <&{leave} & echo $!; wait"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [leave]}
    with subprocess.Popen(["bash", "-c", script], start_new_session=True, **pipes) as job:
        tracer, process = Tracer(None), proc.stat(job.pid).id
        loop.clock.now = process.started
        tracer.note_job("run", os.getpid(), process)
        ProcessScanner(loop, tracer).follow([RunAccount(RunIdentity("run", loop.now - age), [])] * sharers)
        loop.advance(0.2)
        job.stdin.close()
        brief = int(job.stdout.readline())
        loop.advance(0.1)
        os.close(let_leave)
    os.close(leave)
    assert tracer.trace([brief], loop.now)[brief].run == run
    assert tracer.met_brief_process == loop.now


def test_a_reused_pid_is_another_process():
    tracer, me = Tracer(None), proc.stat(os.getpid()).id
    tracer.origins[me.pid] = Origin("an old run", me.started - 100)
    assert tracer.trace([me.pid], clock.now())[me.pid][:2] == (None, me.started)
    assert proc.is_alive(me) and not proc.is_alive(ProcessId(me.pid, me.started - 100))


@given(st.binary(max_size=15))
def test_no_process_name_confuses_the_parser(name):
    line = b"7 (" + name + b") S 3 7 5 " + b"0 " * 13 + b"1 0 1234 0 0\n"
    found = proc.parse_stat(7, line)
    assert (found.parent, found.session, found.id) == (3, 5, (7, 1234 / os.sysconf("SC_CLK_TCK")))


@given(st.binary())
def test_garbage_is_no_process(line):
    assert proc.parse_stat(7, line) is None
