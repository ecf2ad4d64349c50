"""With and without us, and whatever happens to the monitor, a job ends the same way with the same files."""

import functools

import pytest

from tests.support import images
from tests.support.nvidia import A100
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

WORK = "gpu_load 4:0.5:1000; echo printed; echo made > made; "
SCRIPTS = {
    "plain": WORK,
    "fails": WORK + "exit 3",
    "killed": WORK + "kill -9 $$",
    "closes its folder": WORK + "chmod 000 .",
    "empties its folder": WORK + "rm -rf ./* ./.update.ad; echo again > other",
    "has an htcondor folder": "mkdir htcondor; chmod 777 . htcondor; " + WORK + "ls -A htcondor > listing",
}
IDLE, HELD = 1, 5
OUTCOME = "JobStatus", "ExitCode", "ExitBySignal", "ExitSignal", "NumJobStarts", "HoldReasonCode"


def outcome(pool, job):
    def settled():
        queued = pool.ads("condor_q", job)
        return pool.history(job) if not queued else queued[0]["JobStatus"] == HELD and queued[0]

    ad = wait_for(settled, f"job {job}", 120, every=1)
    files = {
        f.name: f.read_text() for f in pool.job_folder(job).iterdir() if f.name not in ("log", "job.sub")
    }
    return {name: ad.get(name) for name in OUTCOME}, files


def run_all(pool, meanwhile=lambda: None):
    jobs = {name: pool.submit(script=script) for name, script in SCRIPTS.items()}
    for job in jobs.values():
        pool.wait_until_running(job)
    meanwhile()
    return {name: outcome(pool, job) for name, job in jobs.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_jobs_end_as_they_do_without_us(kind):
    with Pool(kind, [A100] * 7, monitor=False) as pool:
        expected = run_all(pool)
        assert expected["plain"][1]["made"] == "made\n" and expected["fails"][0]["ExitCode"] == 3
        running = functools.partial(pool.run, "pgrep", "-u", "condor", "-f", check=False)

        def reconfigure(*options):
            pool.run("condor_gpu_monitor", "configure", *options)
            pool.run("condor_reconfig")

        # It runs through the install, the upgrade and two monitors.
        older = pool.submit("24:0.7:2500")
        pool.wait_until_running(older)
        assert run_all(pool, reconfigure) == expected
        assert running("^GPUs_MONITOR").returncode == 1
        assert run_all(pool, pool.upgrade) == expected
        # Its starter would forward no reason for figures that cover only a part of the run.
        ad = pool.history(older)
        assert (ad["ExitCode"], ad.get("GPUsAverageUsage"), ad.get("GPUsMemoryUsage")) == (0, None, None)
        wait_for(lambda: "its package was replaced" in pool.log("GPUMonitorLog"), "the restart")

        assert run_all(pool, lambda: reconfigure("--remove")) == expected
        assert running("^GPUs_MONITOR").returncode == 0
        assert pool.run("pgrep", "-f", "/opt/condor_gpu_monitor", check=False).returncode == 1

        reconfigure()
        pool.wait_for_monitor()
        monitor = pool.monitor_pid()
        assert run_all(pool, lambda: pool.run("kill", "-STOP", monitor)) == expected
        assert run_all(pool, lambda: pool.shell(f"rm -r {images.VENV}; kill -9 {monitor}")) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_jobs_that_end_as_the_node_is_vacated_keep_their_output(kind):
    with Pool(kind, [A100] * 12) as pool:
        pool.wait_for_monitor()
        # They end 15 ms apart, around the moment of the vacate. One that is evicted must run again.
        script = (
            "until [ -e /sim/go ]; do gpu_load 0.02:0.5:100; done; sleep $1; echo made > made; echo printed"
        )
        jobs = [pool.submit(script=script, arguments=number * 0.015) for number in range(12)]
        for job in jobs:
            pool.wait_until_running(job)
        pool.shell("touch /sim/go; sleep 0.03; condor_vacate")

        def queued():
            pool.run("condor_reschedule")
            return {f"{ad['ClusterId']}.0": ad["JobStatus"] for ad in pool.ads("condor_q", "-allusers")}

        def rerun():
            """HTCondor can take minutes to match an evicted job again, but takes a released one at once."""
            waiting = [job for job, status in queued().items() if status == IDLE]
            if waiting:
                pool.run("condor_hold", *waiting, check=False)
                pool.run("condor_release", *waiting, check=False)
            return not queued()

        assert HELD not in queued().values(), pool.log("ShadowLog")
        wait_for(rerun, "the reruns", 120, every=6)
        for job in jobs:
            ended, files = outcome(pool, job)
            assert (ended["JobStatus"], ended["ExitCode"]) == (4, 0)
            assert (files["made"], files["out"]) == ("made\n", "printed\n")
