"""Looking for an archiver among a job's processes, of which there may be thousands."""

import os
import signal
import subprocess
from types import SimpleNamespace

import pytest

from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.node.monitor.delivery import job_file
from tests.support.waiting import wait_for


@pytest.mark.node
@pytest.mark.parametrize("last, is_found", [("tar -cf - /usr | sleep 60", True), ("sleep 60", False)])
def test_the_youngest_of_many_processes_is_seen_in_a_bounded_number_of_reads(monkeypatch, last, is_found):
    script = f"for i in $(seq 400); do sleep 60 & done; {last} & echo; wait"
    job = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True)
    try:
        job.stdout.readline()
        starter = SimpleNamespace(run=None, process=SimpleNamespace(pid=job.pid))
        wait_for(lambda: job_file._runs_archiver(starter) == is_found, "the archiver")
        paths, read = [], proc.read
        monkeypatch.setattr(proc, "read", lambda path: paths.append(path) or read(path))
        assert job_file._runs_archiver(starter) == is_found and len(paths) < 400
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.communicate()
