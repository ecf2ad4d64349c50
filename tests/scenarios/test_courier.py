"""Flat scratch in a pool run as root, with a courier that is killed, stopped, declined, unsafe or missing."""

import time

import pytest

from tests.support import images
from tests.support.known import assert_figures
from tests.support.nvidia import A100
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

LOAD = "2:0.5:1000"


@pytest.fixture(scope="module")
def pool():
    def prepare(pool):
        pool.run("condor_gpu_monitor", "configure", "--with", "idle-mark")

    with Pool("23.9", [A100] * 3, "GPU_MONITOR_IDLE_MARK_AFTER = 2", prepare=prepare) as started:
        started.wait_for_monitor()
        yield started


def couriers(pool):
    return pool.run("pgrep", "-f", "courier.py", check=False).stdout.split()


def diagnosis(pool):
    return pool.run("condor_gpu_monitor", "diagnose", check=False).stdout


def reconfigure(pool, text):
    pool.write(f"{pool.config_dir}/zz-site.conf", text)
    pool.run("condor_reconfig")


@pytest.fixture(autouse=True)
def restored(pool):
    yield
    pool.run("condor_gpu_monitor", "configure")
    reconfigure(pool, "")
    wait_for(lambda: "the courier, a root process" in diagnosis(pool) and couriers(pool), pool._logs)


def test_its_python_can_find_only_its_own_library(pool):
    variables = pool.path(f"/proc/{couriers(pool)[0]}/environ").read_text().split("\0")
    assert [line for line in variables if line.startswith("PATH=")] == ["PATH=/usr/bin"]


@pytest.mark.parametrize("signal", ["-KILL", "-STOP"])
def test_one_that_is_killed_or_stopped_is_back_in_seconds(pool, signal):
    job = pool.submit("9:0.5:1000")
    pool.wait_until_running(job)
    pool.run("kill", signal, *couriers(pool))
    assert_figures(pool.history(job), "9:0.5:1000")


def test_without_it_figures_stop_early_and_the_idle_policy_works(pool):
    reconfigure(pool, "GPU_MONITOR_COURIER = false")
    wait_for(lambda: not couriers(pool) and pool.snapshot()["delivery"] == "startd", pool._logs)
    assert "declines the courier" in diagnosis(pool)
    short, idle = pool.submit(LOAD), pool.submit("900:0:700")
    # The startd's update at the job's start may come late, and then carries its first figures.
    assert pool.history(short)["GPUsReasonUsage"] in ("not-measured", "stops-early")
    address = pool.log(".startd_address").split("\n")[0]
    marked = "condor_status", "-direct", address, "-constraint", "GPUsIdleMarked", "-af", "JobId"
    wait_for(lambda: pool.run(*marked).stdout == f"{idle}\n", pool._logs, every=1)
    # Removing a job changes its slot's state, but the startd's update for that may be too late.
    pool.run("condor_update_machine_ad", "/dev/stdin", input="Poked = true\n")
    wait_for(lambda: all(slot.get("Poked") for slot in pool.slots()), "the update")
    pool.run("condor_rm", idle)
    ad = pool.history(idle)
    assert (ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"]) == (700, "stops-early")
    assert ad["GPUsDetailUsage"]["Final"] is False


def test_the_idle_policy_splits_no_autoclusters(pool):
    job = pool.submit(LOAD, requirements="false", My_RoutedFromJobId='"1.0"')
    ad = wait_for(lambda: (ad := pool.ads("condor_q", job)[0]).get("AutoClusterAttrs") and ad, "a cycle")
    pool.run("condor_rm", job)
    assert "InteractiveJob" in ad["AutoClusterAttrs"] and "RoutedFromJobId" not in ad["AutoClusterAttrs"]


def test_a_later_daemon_list_is_named(pool):
    reconfigure(pool, "DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD")
    assert "$(GPU_COURIER_IF_NEEDED)" in pool.run("condor_gpu_monitor", "configure").stderr
    wait_for(lambda: "DAEMON_LIST lacks the courier" in diagnosis(pool), pool._logs)


def test_one_that_another_user_could_change_is_left_out(pool):
    pool.run("chown", "user1", images.VENV)
    try:
        assert "[courier-unsafe]" in diagnosis(pool)
        assert "The courier is left out" in pool.run("condor_gpu_monitor", "configure").stdout
        pool.run("condor_reconfig")
        wait_for(lambda: not couriers(pool), pool._logs)
        assert "[no-courier]" in diagnosis(pool)
    finally:
        pool.run("chown", "root", images.VENV)


def test_a_restart_waits_for_no_courier_that_is_stopped_or_missing_and_the_monitor_returns(pool):
    first = pool.monitor_pid()
    pool.run("kill", "-STOP", *couriers(pool))
    pool.run("mv", images.VENV, "/opt/away")
    try:
        began = time.time()
        pool.run("condor_restart")
        wait_for(
            lambda: any(ad["DaemonStartTime"] >= int(began) for ad in pool.ads("condor_status", check=False)),
            pool._logs,
        )
        assert pool.history(pool.submit(LOAD))["ExitCode"] == 0
    finally:
        pool.run("mv", "/opt/away", images.VENV)
    wait_for(lambda: pool.monitor_pid() != first, pool._logs)


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_booleans_may_be_expressions_and_the_master_takes_the_courier_for_ready(kind):
    config = "STARTER_NESTED_SCRATCH = true && false\nGPU_MONITOR_TIMELINE = 2 < 1"
    with Pool(kind, [A100], config) as pool:
        pool.wait_for_monitor()
        ad = pool.history(pool.submit(LOAD))
        assert_figures(ad, LOAD)
        assert (pool.snapshot()["delivery"], ad["GPUsTimelineUsage"]) == ("courier", None)
        assert couriers(pool) and "IsReady = true" in pool.run("condor_who", "-quick").stdout
        assert diagnosis(pool).endswith("No fault found.\n")

        def is_listed(line):
            pool.write(f"{pool.config_dir}/zz-site.conf", line)
            return "GPU_COURIER" in pool.shell("condor_config_val -subsystem MASTER DAEMON_LIST")

        assert is_listed("STARTER_NESTED_SCRATCH = false || 1 < 2") == (kind == "23.9")
        for value in "true", "Yes", "on", "T", "1", "1 < 2", "nonsense", "(":
            assert is_listed(f"GPU_MONITOR_COURIER = {value}"), value
        for value in "False", "no", "OFF", "f", "0", "true && false":
            assert not is_listed(f"GPU_MONITOR_COURIER = {value}"), value
