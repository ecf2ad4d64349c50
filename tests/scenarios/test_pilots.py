"""The bundle, in an unprivileged startd that is a job of an outer pool and has none of HTCondor's tools."""

import json
import time

import pytest

from tests.support.known import assert_figures
from tests.support.nvidia import A100, H100, T4
from tests.support.pilot import PoolWithPilot
from tests.support.pool import KINDS
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

# OSPool has a hook that may fetch an image for minutes, and its container tags each line of a log so.
OSPOOL = """
STARTER_JOB_HOOK_KEYWORD = OSPOOL
OSPOOL_HOOK_PREPARE_JOB = /usr/bin/prepare_hook
ALL_DEBUG = D_CAT,D_SUB_SECOND,D_PID
USE_PROCESS_GROUPS = 1
"""
SETTINGS = {
    "23.9": "GPU_DISCOVERY_EXTRA = -by-index -repeat 2\nSTARTER_DEBUG =\nALL_DEBUG =",
    "25-nested": OSPOOL + "GPU_DISCOVERY_EXTRA = -repeat 2",
    "25-flat": 'GPU_MONITOR_TIMELINE = "false"\nGPU_MONITOR_DEVICE_MAP = OCL0=0:1:0.0, OCL1 = 0:2:0.0',
}
HOOK = "#!/bin/sh\ncat > /dev/null; exec sleep 1.5\n"


@pytest.fixture(scope="module", params=KINDS)
def pool(request):
    def prepare(pool):
        pool.write("/usr/bin/prepare_hook", HOOK, 0o755)

    inside = f"{SETTINGS[request.param]}\nMaxJobRetirementTime = 3600"
    with PoolWithPilot(request.param, [T4, A100, H100], inside, gpus=2, prepare=prepare, even=1) as pool:
        yield pool
        assert "internal error" not in pool.pilot_log("GPUMonitorLog")


def status(pool, *flags):
    return pool.run(pool.command, "status", "--state-dir", pool.state_dir, *flags, user="user1").stdout


def test_a_five_second_job_gets_its_figures(pool):
    job = pool.submit_inside("5:0.6:2048")
    look = pool.submit_inside(script="id -un; command -v condor_status condor_config_val; true", gpus=0)
    ad = pool.history(job)
    assert "glidein" in ad["LastRemoteHost"]
    assert_figures(ad, "5:0.6:2048")
    assert ad["GPUsDetailUsage"]["Seconds"] == pytest.approx(5, abs=0.5)
    # 23.9 lists repeats, and then gives each GPU to one job.
    assert ad["GPUsDetailUsage"]["Devices"][0]["Share"] == (0.5 if pool.kind == "25-nested" else 1)
    assert (ad["GPUsTimelineUsage"] is None) == (pool.kind == "25-flat")
    assert [name for name in pool.history(look) if "GPUs" in name and name.endswith("Usage")] == []
    assert (pool.job_folder(look) / "out").read_text() == "user1\n"
    assert sorted(file.name for file in pool.job_folder(job).iterdir()) == ["err", "job.sub", "log", "out"]


def test_two_jobs_at_once_and_one_deletes_its_ads(pool):
    tidy = pool.submit_inside(script="gpu_load 2:0.9:3000; rm .job.ad .machine.ad; gpu_load 3:0.9:3000")
    other = pool.submit_inside("5:0.1:500")
    assert_figures(pool.history(tidy), "5:0.9:3000", device_busy=1)
    assert_figures(pool.history(other), "5:0.1:500", device_busy=1)


def test_a_job_of_the_outer_pool_is_not_stale_and_not_charged(pool):
    """It is the pilot's user's, and strays onto the GPU of a job that began before it."""
    job = pool.submit_inside("12:0.3:1000")
    pool.wait_until_running(job)
    devices = ",".join(pool.gpus.uuids)
    outer = pool.submit(f"-d {devices} 300:0.4:700")

    def seen():
        found = json.loads(status(pool, "--json"))["devices"]
        return all(device["metrics"].get("memory_used", 0) >= 700 for device in found) and found

    for device in wait_for(seen, pool._logs, every=2):
        assert device["stale_contexts"] == device["wrong_gpu_processes"] == []
    assert "Stale" not in status(pool)
    assert_figures(pool.history(job), "12:0.3:1000", device_busy=0.7)
    pool.run("condor_rm", outer)
    pool.history(outer)


def test_suspended_time_is_not_idle_time(pool):
    """The simulated GPU works on for a stopped process, so the job is suspended while it rests."""
    job = pool.submit_inside("1.5:1:100 12:0:100")
    pool.wait_until_running(job)
    wait_for(lambda: pool.run("pgrep", "-f", "1.5:1:100 12", check=False).stdout, pool._logs)
    time.sleep(2.6)  # The startd dates a suspension up to a second early.
    pool.run("condor_suspend", job)
    wait_for(lambda: "was suspended" in pool.events(job), pool._logs)
    time.sleep(4)
    pool.run("condor_continue", job)
    ad = pool.history(job)
    assert ad["GPUsDetailUsage"]["Suspended"] == pytest.approx(ad["CumulativeSuspensionTime"], abs=2)
    # A suspension that comes late may outlast the load, and so lengthen the run.
    awake, suspended = ad["GPUsDetailUsage"]["Seconds"], ad["GPUsDetailUsage"]["Suspended"]
    assert awake + suspended == pytest.approx(ad["ActivationExecutionDuration"], abs=2)
    assert (ad["GPUsAverageUsage"], ad["GPUsReasonUsage"]) == (pytest.approx(1.5 / awake, abs=0.05), None)
    assert ad["GPUsIdleTimeUsage"] == pytest.approx(awake - 1.5, abs=0.7)


def test_the_bundles_other_commands(pool):
    found = pool.run(pool.command, "diagnose", "--state-dir", pool.state_dir, user="user1").stdout
    assert "is running, with" in found and found.endswith("No fault found.\n")
    refused = pool.run(pool.command, "report", "usage", user="user1", check=False)
    assert refused.returncode == 1 and "needs the package condor-gpu-monitor-reports" in refused.stderr


def test_a_job_that_outlasts_the_pilots_retirement_gets_its_whole_run(pool):
    job = pool.submit_inside("3:0.2:100 5:0.8:900")
    pool.wait_until_running(job)
    time.sleep(1)
    pool.run("pkill", "-TERM", "--uid", "user1", "--exact", "condor_master")
    assert_figures(pool.history(job), "3:0.2:100 5:0.8:900")
    assert "shutting down" in pool.pilot_log("GPUMonitorLog")
