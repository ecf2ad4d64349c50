"""The documented upgrade from the released commit, under running jobs."""

import time

import pytest

from tests.support import images
from tests.support.known import assert_figures
from tests.support.nvidia import A100
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

UNTIL_TOLD = "gpu_load 3:0.6:9000; gpu_load 900:0.6:1000 & until [ -e /sim/$1 ]; do sleep 0.2; done; kill $!"


def assert_whole(ad):
    assert_figures(ad, f"3:0.6:9000 {ad['GPUsDetailUsage']['Seconds'] - 3}:0.6:1000")
    assert ad["GPUsDetailUsage"]["Final"] is True
    assert ad["GPUsDetailUsage"]["Seconds"] == pytest.approx(ad["ActivationExecutionDuration"], abs=2)


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_jobs_keep_their_figures_and_the_site_its_policies(kind):
    def prepare(pool):
        options = "--with history --with idle-mark --with leases --with quarantine"
        pool.shell(f"condor_gpu_monitor configure --print {options} > {pool.config_dir}/99-gpu-monitor.conf")

    config = "GPU_MONITOR_IDLE_MARK_AFTER = 2"
    with Pool(kind, [A100] * 3, config, prepare=prepare, monitor=False, released=True) as pool:
        pool.wait_for_monitor()
        early, late = (pool.submit(script=UNTIL_TOLD, arguments=name) for name in ("early", "late"))
        idle = pool.submit("900:0:100")
        for job in early, late, idle:
            pool.wait_until_running(job)
        time.sleep(4)
        address = pool.log(".startd_address").split("\n")[0]

        def await_marked():
            query = f"GPUsIdleMarked && GPUsLeasesEnforced && GPUsDetailUsage.Updated > {time.time()}"
            command = "condor_status", "-direct", address, "-constraint", query, "-af", "JobId"
            wait_for(lambda: pool.run(*command).stdout == f"{idle}\n", pool._logs, every=1)

        def starts():
            return pool.log("GPUMonitorLog").count(", pid ")

        # The new code runs under the released drop-ins.
        before = starts()
        pool.upgrade()
        wait_for(lambda: starts() > before, pool._logs)
        await_marked()
        pool.write("/sim/early", "")
        assert_whole(pool.history(early))

        pool.run("condor_gpu_monitor", "configure")
        pool.run("condor_reconfig")
        wait_for(lambda: not pool.run("condor_gpu_monitor", "diagnose", check=False).returncode, pool._logs)
        await_marked()
        assert pool.shell("condor_config_val -schedd HISTORY_HELPER_MAX_HISTORY") == "2000000000\n"
        pool.write("/sim/late", "")
        assert_whole(pool.history(late))
        assert "internal error" not in pool.log("GPUMonitorLog")


def test_a_monitor_that_dies_while_pip_is_at_work_comes_back():
    with Pool("25-nested", [A100], released=True) as pool:
        pool.wait_for_monitor()
        dead = pool.monitor_pid()
        pool.shell(f"rm {images.VENV}/bin/condor_gpu_monitor; kill {dead}")
        pool.upgrade()
        wait_for(lambda: pool.snapshot()["pid"] != dead, pool._logs)
        assert_figures(pool.history(pool.submit("3:0.5:100")), "3:0.5:100")
