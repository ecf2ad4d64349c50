"""Faults stay where they are, and restarts lose nothing."""

import json
import time

import pytest

from tests.support.known import assert_figures, tolerance
from tests.support.nvidia import (
    A100,
    BUSY_WATTS,
    DRIVER_NOT_LOADED,
    GPU_IS_LOST,
    H100,
    IDLE_WATTS,
    T4,
    sliced,
)
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool


def published_health(pool):
    """With flat scratch, the collector hears of it only at the next periodic update."""
    [slot] = [ad for ad in pool.slots(direct=pool.kind != "25-nested") if ad["SlotType"] == "Partitionable"]
    return {device.get("Uuid"): device for device in slot.get("GPUsStatus", ())}


def start(pool, loads):
    pool.wait_for_monitor()
    jobs = [pool.submit(load, **pool.on(number)) for number, load in enumerate(loads)]
    for job in jobs:
        pool.wait_until_running(job)
    return jobs


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_is_right_while_other_gpus_fail_and_the_pool_is_reconfigured(kind):
    fine, steady = "10:0.2:1000 2:0.9:7000 22:0.6:1000", "34:0.5:2000"
    with Pool(kind, [T4, H100, A100, A100, A100]) as pool:
        lost, hung, healthy, junk, erring = start(pool, [steady, steady, fine, steady, steady])
        uuids = pool.gpus.uuids
        time.sleep(4)
        pool.gpus.raise_xid(0, 79)
        pool.gpus.set(0, error=GPU_IS_LOST)
        pool.gpus.set(1, hang=1)
        pool.gpus.set(3, junk=1)
        pool.gpus.set(4, ecc=2)
        pool.gpus.raise_xid(4, 48)
        wait_for(lambda: published_health(pool)[uuids[1]]["Health"] == "hung", "the hung GPU's ad", 20)
        devices = published_health(pool)
        assert (devices[uuids[0]]["Health"], devices[uuids[0]]["Xids"]) == ("lost", [79])
        assert "fallen off the bus" in devices[uuids[0]]["Cause"] and "Utilization" not in devices[uuids[0]]
        assert (devices[uuids[4]]["Health"], devices[uuids[4]]["Xids"], devices[uuids[4]]["EccErrors"]) == (
            "ok",
            [48],
            2,
        )
        pool.restart_monitor()
        time.sleep(8)
        pool.gpus.set(0, error=0)

        assert_figures(pool.history(healthy), fine)
        assert pool.history(healthy)["GPUsErrorsUsage"] is None
        assert_figures(pool.history(erring), steady)
        assert pool.history(erring)["GPUsErrorsUsage"] == "Xid 48, ECC 2"
        for job, reason in (lost, "lost"), (hung, "hung"), (junk, "bad-values"):
            ad = pool.history(job)
            assert ad["GPUsAverageUsage"] == pytest.approx(0.5, abs=tolerance(4))
            assert (ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"]) == (2000, reason)
            assert ad["GPUsCoverageUsage"] < 0.75
        assert pool.history(lost)["GPUsErrorsUsage"] == "Xid 79"

        pool.gpus.set(1, hang=0)
        for job in [pool.submit("4:0.8:500", **pool.on(number)) for number in (0, 1)]:
            assert_figures(pool.history(job), "4:0.8:500")
        assert len(pool.log("GPUMonitorLog").splitlines()) < 20


@pytest.mark.parametrize("kind", KINDS)
def test_kill_after_the_peak_loses_nothing(kind):
    load = "3:0.9:9000 21:0.3:500"
    with Pool(kind, [H100, T4, T4]) as pool:
        [job] = start(pool, [load])
        time.sleep(9)
        first = pool.monitor_pid()
        pool.run("kill", "-9", first)
        newcomer = pool.submit("8:0.6:700", **pool.on(1))
        wait_for(lambda: pool.monitor_pid() != first, "the new monitor", 10)
        pool.run("kill", "-9", pool.shell(f"pgrep -P {pool.monitor_pid()} -f sampling.worker").strip())
        ad = pool.history(job)
        assert_figures(ad, load)
        assert ad["GPUsCoverageUsage"] > 0.98
        seconds = ad["GPUsDetailUsage"]["Seconds"]
        assert ad["GPUsEnergyUsage"] == pytest.approx(
            seconds * IDLE_WATTS + (2.7 + 0.3 * (seconds - 3)) * BUSY_WATTS, rel=0.1
        )
        assert_figures(pool.history(newcomer), "8:0.6:700")


def test_corrupt_state_and_a_full_disk_give_a_cause_and_no_wrong_figure():
    def small_disk(pool):
        options = "size=1m,uid=$(id -u condor),mode=755"
        pool.shell(f"mount --mkdir -t tmpfs -o {options} none /var/spool/condor/gpu_monitor")

    with Pool("25-nested", [T4, T4], prepare=small_disk) as pool:
        [job] = start(pool, ["3:0.5:9000 27:0.5:500"])
        time.sleep(17)
        monitor = pool.monitor_pid()
        pool.run("kill", "-STOP", monitor)
        state = pool.path("/var/spool/condor/gpu_monitor/state.json")
        state.write_text(state.read_text().replace("9000", "1234"))
        pool.shell(f"cat /dev/zero > /var/spool/condor/gpu_monitor/filler || true; kill -9 {monitor}")
        newcomer = pool.submit("8:0.7:300", **pool.on(1))
        ad = pool.history(job)
        assert ad["GPUsAverageUsage"] == pytest.approx(0.5, abs=0.03)
        assert (ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"], ad["GPUsEnergyUsage"]) == (500, "partial", None)
        assert_figures(pool.history(newcomer), "8:0.7:300")
        assert "is corrupt" in pool.log("GPUMonitorLog") and "No space left" in pool.log("GPUMonitorLog")


def test_driver_that_is_absent_at_start_and_later_reloaded():
    with Pool("25-nested", [T4], monitor=False) as pool:
        pool.gpus.set_driver(error=DRIVER_NOT_LOADED)
        pool.shell("condor_gpu_monitor configure; condor_reconfig")
        ad = pool.history(pool.submit("4:0.5:100"))
        assert (ad["GPUsAverageUsage"], ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"]) == (
            None,
            None,
            "no-driver",
        )
        assert pool.slots()[0]["GPUsHealth"] == "no-driver"
        for _ in "loaded", "reloaded":
            pool.gpus.reload_driver()
            time.sleep(2)
            wait_for(
                lambda: (
                    [d["health"] for d in pool.snapshot()["devices"] if d["updated"] > time.time() - 2]
                    == ["ok"]
                ),
                "the driver",
            )
            assert_figures(pool.history(pool.submit("4:0.5:100")), "4:0.5:100")


def test_pause_lets_go_of_the_driver_for_reslicing_and_shows_in_the_coverage():
    with Pool("25-nested", [T4, sliced(H100, 3)]) as pool:
        [job] = start(pool, ["20:0.5:1000"])
        refused = pool.run("condor_gpu_monitor", "pause", user="user1", check=False)
        assert refused.returncode == 1 and "only root and" in refused.stderr
        time.sleep(3)
        asked = time.monotonic()
        pool.run("condor_gpu_monitor", "pause", user="condor")
        began, calls, first = time.monotonic(), pool.gpus.calls(), pool.monitor_pid()
        pool.run("kill", "-9", first)
        wait_for(lambda: pool.monitor_pid() != first, "the new monitor")
        time.sleep(4)
        assert pool.gpus.calls() == calls
        assert pool.shell("grep -l libnvidia-ml /proc/[0-9]*/maps", check=False) == ""
        assert "PAUSED" in pool.run("condor_gpu_monitor", "status").stdout
        pool.gpus.set(2, present=0)
        fresh = pool.gpus.add_slice(1, size=2, index=0, gi=3)
        shortest = time.monotonic() - began
        pool.run("condor_gpu_monitor", "resume")
        # The gap ends within `resume`. It begins at the last reading, at most 5 s before the pause.
        longest = time.monotonic() - asked + 5

        ad = pool.history(job)
        assert (ad["GPUsAverageUsage"], ad["GPUsReasonUsage"]) == (pytest.approx(0.5, abs=0.03), "paused")
        assert shortest <= 20 * (1 - ad["GPUsCoverageUsage"]) <= longest
        assert [d["id"] for d in pool.snapshot()["devices"] if d["parent_id"]] == [pool.gpus.uuids[fresh]]


ODD = r"""
cp /sim/bin/gpu_load "/tmp/$(printf 'a") 1 \\\n-\377')"
chmod 777 .; mkdir -m 777 htcondor; rm -f .update.ad
ln -s /var/log/condor/victim htcondor/.update.ad; ln -s /var/log/condor/victim .update.ad
for i in $(seq 2000); do sleep 9 & done
for i in $(seq 20); do export V$i=$BIG; done
/tmp/a\"* 9:0.9:4000
"""


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_odd_jobs_change_no_other_jobs_figures(kind):
    with Pool(kind, [T4, T4, T4], "STARTD_JOB_ATTRS = $(STARTD_JOB_ATTRS) Remark") as pool:
        pool.write("/var/log/condor/victim", "", 0o600)
        pool.run("chown", "condor", "/var/log/condor/victim")
        name = "$(printf 'x\"; Evil = 1\\\\\\n\\377')"
        pool.spawn(
            "sh",
            "-c",
            f'cp /sim/bin/gpu_load "/tmp/{name}"; exec "/tmp/{name}" -d {pool.gpus.uuids[2]} 600:0:77',
            user="user2",
        )
        [normal] = start(pool, ["14:0.4:1200"])
        odd = pool.submit(
            script=ODD,
            user="user2",
            environment="BIG=" + "x" * 50000,
            request_memory=8000,
            **pool.on(1),
            My_Remark=r'strcat("\"\n- Run_slot1_1\nGPUsAverageUsage = 7", unparse(1))',
            My_JobPid=1,
        )
        assert_figures(pool.history(normal), "14:0.4:1200")
        # With flat scratch its link costs it its figures, unless the startd happens to replace the link.
        assert pool.history(odd).get("GPUsMemoryUsage") in ((4000,) if kind == "25-nested" else (4000, None))
        query = "condor_gpu_monitor", "samples", "--runs", "--json", "--job", odd
        [run] = wait_for(
            lambda: json.loads(pool.run(*query, check=False).stdout or "[]"), "its record", every=1
        )
        assert run["attributes"]["GPUsMemoryUsage"] == 4000
        assert pool.log("victim") == ""
        slot = pool.slots(direct=True)[0]
        assert [c["Name"] for d in slot["GPUsStatus"] for c in d["StaleContexts"]] == ["x'; Evil = 1/?\ufffd"]
        assert "Evil" not in slot and "Can't insert" not in pool.log("StartLog")


def test_a_job_that_ends_while_the_monitor_is_down_keeps_its_figures():
    with Pool("25-nested", [T4]) as pool:
        [job] = start(pool, ["10:0.5:1000"])
        time.sleep(7)
        monitor = pool.monitor_pid()
        pool.shell(f"kill -STOP {monitor} $(pgrep -x condor_starter); sleep 4; kill -9 {monitor}")
        wait_for(lambda: pool.monitor_pid() != monitor, "the new monitor")
        pool.shell("kill -CONT $(pgrep -x condor_starter)")
        ad = pool.history(job)
        assert (ad["GPUsAverageUsage"], ad["GPUsMemoryUsage"]) == (pytest.approx(0.5, abs=0.1), 1000)
        assert ad["GPUsDetailUsage"]["Final"] is True


def test_a_monitor_that_stands_still_does_not_stretch_the_run():
    with Pool("25-nested", [T4]) as pool:
        [job] = start(pool, ["8:0.9:1000"])
        time.sleep(6)
        stopped = f"{pool.monitor_pid()} $(pgrep -x condor_starter)"
        pool.shell(
            f"kill -STOP {stopped}; sleep 9; kill -CONT {pool.monitor_pid()}; sleep 1; kill -CONT {stopped}"
        )
        ad = pool.history(job)
        assert (ad["GPUsAverageUsage"], ad["GPUsReasonUsage"]) == (pytest.approx(0.9, abs=0.1), "partial")
        assert ad["GPUsDetailUsage"]["Seconds"] < 8.5


def test_a_peak_that_could_not_be_saved_is_not_lost_in_silence():
    with Pool("25-nested", [T4]) as pool:
        [job] = start(pool, ["4:0.5:100 2:0.5:9000 8:0.5:100"])
        time.sleep(2)
        # Nothing can replace a mount point.
        pool.shell("cd /var/spool/condor/gpu_monitor; mount --bind state.json state.json; sleep 6")
        pool.restart_monitor()
        ad = pool.history(job)
        assert (ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"]) == (100, "partial")


def test_errors_during_a_pause_reach_the_job_that_ran_through_it():
    with Pool("25-nested", [T4, T4]) as pool:
        [job] = start(pool, ["22:0.5:100"])
        time.sleep(2)
        pool.run("condor_gpu_monitor", "pause")
        pool.gpus.set(0, ecc=2)
        pool.gpus.set(1, ecc=3)
        later = pool.submit("8:0.5:100", **pool.on(1))
        pool.wait_until_running(later)
        pool.restart_monitor()
        pool.shell("sleep 1; condor_gpu_monitor resume")
        assert [pool.history(each)["GPUsErrorsUsage"] for each in (job, later)] == ["ECC 2", None]
