"""Nodes on which the monitor can't learn of its jobs in the usual way."""

import json
import time

import pytest

from tests.support.known import assert_figures
from tests.support.nvidia import T4
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

LOAD = "10:0.6:2000"
NEEDS_A_TOKEN = """
STARTD.SEC_READ_AUTHENTICATION = REQUIRED
STARTD.SEC_READ_AUTHENTICATION_METHODS = IDTOKENS
STARTD.DENY_READ = condor@*/* unauthenticated@*/*
"""


def stored_runs(pool):
    runs = json.loads(pool.run("condor_gpu_monitor", "samples", "--runs", "--json").stdout)
    return sorted(runs, key=lambda run: run["job_id"])


@pytest.mark.parametrize("kind", KINDS)
def test_jobs_are_measured_where_the_startd_refuses_the_monitor(kind):
    with Pool(kind, [T4] * 3, NEEDS_A_TOKEN) as pool:
        pool.wait_for_monitor()
        loads = {pool.submit(LOAD): 1, pool.submit("10:0.2,0.9:500", gpus=2): 2}
        cpu_job = pool.submit(script="sleep 3", gpus=0)
        for (job, gpus), load in zip(loads.items(), (LOAD, "10:0.2,0.9:500")):
            assert_figures(pool.history(job), load, gpus=gpus)
        assert pool.history(cpu_job).get("GPUsAverageUsage") is None
        assert "refuses us" in pool.run("condor_gpu_monitor", "diagnose", check=False).stdout
        assert "internal error" not in pool.log("GPUMonitorLog")


@pytest.mark.parametrize("kind", KINDS)
def test_an_old_log_a_deep_attribute_and_a_stopped_monitor(kind):
    with Pool(kind, [T4] * 2) as pool:
        pool.wait_for_monitor()
        # The log's last word on slot1_1 is that it has no GPU.
        pool.history(pool.submit(script="true", gpus=0))
        wait_for(lambda: len(pool.slots(direct=True)) == 1, pool._logs)
        pool.write(f"{pool.config_dir}/60-syslog.conf", "LOG_TO_SYSLOG = true\n")
        pool.run("condor_reconfig")
        time.sleep(2)
        # Later releases refuse so deep an attribute themselves.
        depth = 995 if kind == "23.9" else 50
        deep = pool.submit(LOAD, My_InteractiveJob="{" * depth + "}" * depth, **pool.on(0))
        jobs = [deep, pool.submit(LOAD, **pool.on(1))]
        assert_figures(pool.history(jobs[1]), LOAD)
        wait_for(lambda: not pool.run("condor_q", "-allusers", "-af", "ProcId").stdout, pool._logs)

        program = pool.shell("readlink -f $(which condor_gpu_monitor)").strip()
        pool.shell(f"chmod -x {program}; kill -9 {pool.monitor_pid()}")
        jobs.append(pool.submit("3:0.6:100"))
        pool.history(jobs[-1])
        pool.shell(f"chmod +x {program}")
        wait_for(lambda: len(stored_runs(pool)) >= 3, pool._logs, every=1)
        runs = stored_runs(pool)
        assert [run["job_id"] for run in runs] == jobs
        assert [run["attributes"]["GPUsReasonUsage"] for run in runs] == [None, None, "not-measured"]
        assert_figures(runs[0]["attributes"], LOAD)
        assert runs[2]["end"] - runs[2]["start"] == pytest.approx(3, abs=2)
        assert runs[2]["device_ids"][0] in pool.gpus.uuids
