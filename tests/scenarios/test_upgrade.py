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
def test_jobs_keep_their_figures_and_the_idle_policy_goes_on(kind):
    def prepare(pool):
        pool.run("condor_gpu_monitor", "configure", "--with", "idle-mark")

    with Pool(kind, [A100] * 3, "GPU_MONITOR_IDLE_MARK_AFTER = 2", prepare=prepare, released=True) as pool:
        pool.wait_for_monitor()
        early, late = (pool.submit(script=UNTIL_TOLD, arguments=name) for name in ("early", "late"))
        idle = pool.submit("900:0:100")
        for job in early, late, idle:
            pool.wait_until_running(job)
        time.sleep(4)

        def await_marked_by(version):
            query = f'GPUsIdleMarked && GPUsMonitorVersion == "{version}"'
            query += f" && GPUsDetailUsage.Updated > {time.time()}"
            address = pool.log(".startd_address").split("\n")[0]
            command = "condor_status", "-direct", address, "-constraint", query, "-af", "JobId"
            wait_for(lambda: pool.run(*command).stdout == f"{idle}\n", pool._logs, every=1)

        pool.upgrade()
        version = pool.run("condor_gpu_monitor", "--version").stdout.split()[1]
        wait_for(lambda: pool.snapshot()["program_version"] == version, pool._logs)
        await_marked_by(version)
        said = pool.run("condor_gpu_monitor", "diagnose", check=False).stdout
        assert ("[no-courier]" in said, "earlier release" in said) == (kind == "23.9", True), said
        pool.write("/sim/early", "")
        if kind == "23.9":
            # What the old monitor sent last is in the job's file, until the startd's next update.
            assert pool.history(early)["GPUsDetailUsage"]["Final"] is False
        else:
            assert_whole(pool.history(early))

        pool.run("condor_gpu_monitor", "configure")
        pool.run("condor_reconfig")
        wait_for(lambda: not pool.run("condor_gpu_monitor", "diagnose", check=False).returncode, pool._logs)
        await_marked_by(version)
        pool.write("/sim/late", "")
        assert_whole(pool.history(late))
        assert "internal error" not in pool.log("GPUMonitorLog")


def test_the_reconfig_revives_a_monitor_that_restarted_while_pip_was_at_work():
    with Pool("25-nested", [A100], released=True) as pool:
        pool.wait_for_monitor()
        pool.shell(f"rm {images.VENV}/bin/condor_gpu_monitor; kill {pool.monitor_pid()}")
        wait_for(lambda: "Error running job 'GPU_ACCOUNTING'" in pool.log("StartLog"), pool._logs)
        pool.upgrade()
        pool.run("condor_gpu_monitor", "configure")
        pool.run("condor_reconfig")
        pool.wait_for_monitor()
        assert_figures(pool.history(pool.submit("3:0.5:100")), "3:0.5:100")
