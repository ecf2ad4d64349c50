"""A job on the wrong GPU, a GPU that is offline, and the store's runs through restarts."""

import json
from types import SimpleNamespace

import pytest

from tests.support.known import assert_figures
from tests.support.nvidia import A100
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

GIVEN, USED, OFFLINE = range(3)
HOLDERS_LOAD = "16:0.2:800"


@pytest.fixture(scope="module", params=["23.9", "25-nested"])
def node(request):
    def take_offline(pool):
        knob = f"OFFLINE_MACHINE_RESOURCE_GPUs = {pool.gpus.uuids[OFFLINE][:12]}\n"
        pool.write(f"{pool.config_dir}/60-offline.conf", knob)

    def status_naming_a_job():
        text = pool.run("condor_gpu_monitor", "status").stdout
        return "Wrong GPU" in text and text

    with Pool(request.param, [A100] * 3, prepare=take_offline, even=1) as pool:
        pool.spawn("gpu_load", "-d", pool.gpus.uuids[OFFLINE], "600:0.9:7000", user="user2")
        pool.wait_for_monitor()
        holder = pool.submit(HOLDERS_LOAD, **pool.on(USED))
        misplaced = pool.submit(f"-d {pool.gpus.uuids[USED]} 16:0.7:5000", **pool.on(GIVEN))
        status = wait_for(status_naming_a_job, "the job on the wrong GPU", 60, every=1)
        devices = {device["id"]: device for device in pool.snapshot()["devices"]}
        yield SimpleNamespace(
            pool=pool,
            holder=holder,
            misplaced=misplaced,
            status=status,
            devices=[*map(devices.get, pool.gpus.uuids)],
        )


def test_a_job_on_the_wrong_gpu_is_named_and_not_called_idle(node):
    ad = node.pool.history(node.misplaced)
    assert (ad["GPUsReasonUsage"], ad["GPUsAverageUsage"], ad["GPUsIdleTimeUsage"]) == (
        "wrong-gpu",
        None,
        None,
    )
    assert "IdleSince" not in ad["GPUsDetailUsage"]
    [process] = node.devices[USED]["wrong_gpu_processes"]
    assert (process["job_id"], process["memory"], node.devices[USED]["stale_contexts"]) == (
        node.misplaced,
        5000,
        [],
    )
    assert f"job {node.misplaced} was not given" in node.status
    report = node.pool.run("condor_gpu_monitor", "report", "idle", "--json").stdout
    assert "never-used" not in report


def test_the_holder_does_not_get_its_load(node):
    assert_figures(node.pool.history(node.holder), HOLDERS_LOAD, device_busy=0.9)


def test_an_offline_gpu_is_shown_so_and_has_no_stale_context(node):
    assert [device["offline"] for device in node.devices] == [False, False, True]
    assert (node.devices[OFFLINE]["stale_contexts"], node.devices[OFFLINE]["metrics"]["memory_used"]) == (
        [],
        7000,
    )
    [row] = [line for line in node.status.splitlines() if node.pool.gpus.uuids[OFFLINE][:12] in line]
    assert row.endswith("offline")


def test_a_peak_in_a_stall_is_not_lost_in_silence(node):
    pool = node.pool
    pool.shell("mkfifo -m 666 /sim/go")
    job = pool.submit(script="gpu_load 3:0.5:1000; read go < /sim/go; gpu_load 2.5:0.5:9000 4:0.5:1000")
    pool.wait_until_running(job)
    monitor = pool.monitor_pid()
    pool.shell(f"sleep 3; kill -STOP {monitor}; sleep 0.3; echo > /sim/go; sleep 3.1; kill -CONT {monitor}")
    ad = pool.history(job)
    assert ad["GPUsReasonUsage"] == "partial"
    assert ad["GPUsDetailUsage"]["Devices"][0]["MemoryGap"] > 3


@pytest.mark.parametrize(
    "blow", ["kill -9 {monitor}; condor_rm -all", "condor_restart -fast", "condor_restart"]
)
def test_the_store_has_the_runs_that_a_restart_ends(node, blow):
    pool = node.pool
    jobs = [
        pool.submit("600:0.5:1234", periodic_remove="NumJobStarts > 0 && JobStatus == 1") for _ in range(2)
    ]

    def measured():
        runs = {run["job_id"]: run["attributes"] for run in pool.snapshot()["runs"]}
        return all(job in runs and runs[job]["GPUsDetailUsage"]["Seconds"] > 3 for job in jobs)

    def stored():
        runs = json.loads(pool.run("condor_gpu_monitor", "samples", "--runs", "--json").stdout)
        firsts = {run["job_id"]: run["attributes"] for run in reversed(runs) if run["job_id"] in jobs}
        return len(firsts) == len(jobs) and firsts

    wait_for(measured, "both runs", 90)
    pool.shell(blow.format(monitor=pool.monitor_pid()))
    for figures in wait_for(stored, "both runs in the store", 90, every=1).values():
        assert (figures["GPUsAverageUsage"], figures["GPUsMemoryUsage"]) == (
            pytest.approx(0.5, abs=0.15),
            1234,
        )
    wait_for(lambda: pool.run("condor_q", check=False).returncode == 0, "the schedd", 60, every=1)
    pool.run("condor_rm", "-all", check=False)
