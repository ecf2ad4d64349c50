"""Runs that are not one process on one slot of a startd that keeps going."""

import json
import re
import time

import pytest

from tests.support import images
from tests.support.known import assert_figures
from tests.support.nvidia import T4
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

DEDICATED = """
SLOT_TYPE_1 = cpus=1, gpus=1
NUM_SLOTS_TYPE_1 = 2
SLOT_TYPE_1_PARTITIONABLE = false
DedicatedScheduler = "DedicatedScheduler@node1"
STARTD_ATTRS = $(STARTD_ATTRS) DedicatedScheduler
RANK = Scheduler =?= $(DedicatedScheduler)
"""


@pytest.mark.parametrize("kind", ["25-nested", "25-flat"])
def test_an_interactive_jobs_shell_is_its_run(kind):
    with Pool(kind, [T4], layers=images.with_ssh("forky")) as pool:
        pool.wait_for_monitor()
        pool.write("/home/user1/shell.sub", "request_gpus = 1\nqueue\n")
        simulator = " ".join(
            f"{name}={pool.environment[name]}" for name in ("SIMULATED_GPUS", "LD_LIBRARY_PATH")
        )
        typed = f"sleep 2; {simulator} /sim/bin/gpu_load 12:0.8:3000; exit\n"
        pool.run("condor_submit", "-i", "shell.sub", user="user1", input=typed, timeout=120)
        ad = pool.history("1.0")
        detail = ad["GPUsDetailUsage"]
        assert (ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"]) == (3000, None)
        busy_seconds = ad["GPUsAverageUsage"] * detail["Seconds"]
        assert busy_seconds == pytest.approx(12 * 0.8, abs=0.8)


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_nodes_of_a_parallel_job_on_one_machine_keep_their_own_figures(kind):
    with Pool(kind, [T4, T4], DEDICATED) as pool:
        pool.wait_for_monitor()
        job = pool.submit(
            script="[ $_CONDOR_PROCNO = 0 ] && exec gpu_load 14:0.9:9000; exec gpu_load 14:0.1:100",
            universe="parallel",
            machine_count=2,
            My_ParallelShutdownPolicy='"WAIT_FOR_ALL"',
        )
        wait_for(lambda: all(slot.get("GPUsMemoryUsage") for slot in pool.slots(direct=True)), pool._logs, 90)
        slots = pool.slots(direct=True)
        assert sorted(slot["GPUsMemoryUsage"] for slot in slots) == [100, 9000]
        assert all(slot["GPUsDetailUsage"]["Devices"][0]["Id"] == slot["AssignedGPUs"] for slot in slots)
        ad = pool.history(job)
        assert ad["GPUsReasonUsage"] == "one-node"
        load = "14:0.9:9000" if ad["GPUsMemoryUsage"] > 100 else "14:0.1:100"
        assert_figures({**ad, "GPUsReasonUsage": None}, load)


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_that_retires_while_its_startd_shuts_down(kind):
    load = "6:0.2:500 2:0.9:8000 10:0.9:500"
    with Pool(kind, [T4]) as pool:
        pool.wait_for_monitor()
        job = pool.submit(load)
        pool.wait_until_running(job)
        time.sleep(3)
        first = pool.monitor_pid()
        pool.run("condor_off", "-peaceful", "-startd")
        wait_for(lambda: pool.monitor_pid() != first, pool._logs, 15)
        assert re.search(r"^note .*shutting down", pool.run("condor_gpu_monitor", "diagnose").stdout, re.M)
        # A collector update puts the startd's last ads back in the job's file.
        pool.run("condor_update_machine_ad", "/dev/stdin", input='TargetType = "Job"\n')
        assert_figures(pool.history(job), load)
        wait_for(
            lambda: not pool.path(f"/proc/{pool.monitor_pid()}").exists(), "the detached monitor's end", 30
        )
        [run] = json.loads(pool.run("condor_gpu_monitor", "samples", "--runs", "--json").stdout)
        assert_figures(run["attributes"], load)


def test_an_admins_kill_is_no_shutdown():
    with Pool("25-flat", [T4]) as pool:
        pool.wait_for_monitor()
        job = pool.submit("6:0.2:500 6:0.9:8000")
        pool.wait_until_running(job)
        time.sleep(2)
        pool.run("kill", pool.monitor_pid())
        assert_figures(pool.history(job), "6:0.2:500 6:0.9:8000")
        assert "shutting down" not in pool.log("GPUMonitorLog")
