"""The idle policy's rules, their replay, and the fitting of jobs to claims, on real pools."""

import json
from types import SimpleNamespace

import pytest

from tests.support.nvidia import T4
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

# user2's jobs are twins of user1's that run to their ends.
CONFIG = """
GPU_MONITOR_IDLE_MARK_AFTER = 10
GPU_MONITOR_IDLE_HOLD_AFTER = 30
GPU_MONITOR_IDLE_MOSTLY_HOLD_AFTER = 40
GPU_MONITOR_IDLE_PARTLY_HOLD_AFTER = 40
GPU_MONITOR_IDLE_INTERACTIVE_HOLD_AFTER = 40
GPU_MONITOR_IDLE_EXEMPT = $(GPU_IDLE_DEFAULT_EXEMPT) || Owner =?= "user2"
STARTD_JOB_ATTRS = $(STARTD_JOB_ATTRS) Owner
SCHEDD_INTERVAL = 3
"""
# The upload of its checkpoint lies between two idle times of 8 s.
CHECKPOINTING = """
[ -e saved ] && exec gpu_load 8:0:100 20:0.9:100
gpu_load 5:0.9:100 8:0:100; touch saved
echo > /sim/ready; until [ -e /sim/go ]; do sleep 0.1; done
exit 85
"""
JOBS = {
    "idle": {"load": "4:1:100 90:0:100"},
    "mostly-idle": {"load": "22:0:100 0.7:1:100 " * 4},
    "partly-idle": {"load": "90:0.9,0:100", "gpus": 2},
    "interactive": {"load": "90:0:100", "My_InteractiveJob": "true"},
    "pausing": {"load": "5:0.9:100 20:0:100 " * 3},
}
HELD = "idle", "mostly-idle", "partly-idle", "interactive"


@pytest.fixture(scope="module", params=KINDS)
def ran(request):
    def prepare(pool):
        pool.run("condor_gpu_monitor", "configure", "--with", "idle-hold")

    with Pool(request.param, [T4] * 14, CONFIG, prepare=prepare) as pool:
        pool.wait_for_monitor()
        jobs, twins = (
            {name: pool.submit(**job, user=user) for name, job in JOBS.items()} for user in ("user1", "user2")
        )
        pool.write("/sim/ready", "", 0o666)
        jobs["checkpointing"] = pool.submit(script=CHECKPOINTING, checkpoint_exit_code=85)
        wait_for(pool.path("/sim/ready").read_text, pool._logs, 120, 0.1)
        shadow = pool.run("pgrep", "-f", f"^condor_shadow.* {jobs['checkpointing']} ").stdout.strip()
        pool.shell(f"kill -STOP {shadow}; touch /sim/go; sleep 40; kill -CONT {shadow}")
        wait_for(
            lambda: all(ad["JobStatus"] == 5 for ad in pool.ads("condor_q", "-allusers")), pool._logs, 240, 3
        )
        ads = {name: (pool.ads("condor_q", job) or [pool.history(job)])[0] for name, job in jobs.items()}
        without_user2 = {"_CONDOR_GPU_MONITOR_IDLE_EXEMPT": "$(GPU_IDLE_DEFAULT_EXEMPT)"}
        rows = json.loads(
            pool.run("condor_gpu_monitor", "report", "policy", "--json", env=without_user2).stdout
        )
        advice = json.loads(pool.run("condor_gpu_monitor", "report", "job", jobs["idle"], "--json").stdout)[
            "Advice"
        ]
        yield SimpleNamespace(
            jobs=jobs, twins=twins, ads=ads, rows={row["JobId"]: row for row in rows}, advice=advice
        )


def test_each_rule_holds_its_job_and_no_busy_one(ran):
    codes = {name: ad.get("HoldReasonSubCode") for name, ad in ran.ads.items()}
    assert codes == {name: 7301 if name in HELD else None for name in ran.jobs}
    assert "At least one of the job's GPUs" in ran.ads["partly-idle"]["HoldReason"]
    assert "The job's GPUs were idle (under 5% busy on average)" in ran.ads["mostly-idle"]["HoldReason"]
    assert "GPUsDetailUsage" not in ran.ads["idle"]["AutoClusterAttrs"]


def test_a_checkpoint_s_upload_is_no_part_of_the_run(ran):
    ad = ran.ads["checkpointing"]
    assert ad["RemoteWallClockTime"] > 75 and ad["GPUsDetailUsage"]["Seconds"] == pytest.approx(41, abs=3)


def test_a_held_job_has_figures_that_explain_the_hold(ran):
    assert all(ran.ads[name]["GPUsAverageUsage"] is not None for name in HELD)
    assert "went-idle" in [advice["Code"] for advice in ran.advice]


def test_the_replay_picks_the_same_jobs(ran):
    expected = {jobs[name]: name for name in HELD for jobs in (ran.jobs, ran.twins)}
    assert {job: row["Rule"] for job, row in ran.rows.items()} == expected
    twin = ran.rows[ran.twins["idle"]]
    assert (twin["GPUHoursSaved"] * 3600, twin["GPUHoursLost"]) == (
        pytest.approx(60, abs=3),
        pytest.approx(0, abs=1e-4),
    )


# The slot that a job gets has more GPUs than it asked for, and must still run it.
ROUNDED_UP = "CONSUMPTION_POLICY = true\nCONSUMPTION_GPUs = quantize(TARGET.RequestGPUs ?: 0, {2})\n"


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
@pytest.mark.parametrize(("config", "given"), [("", 1), (ROUNDED_UP, 2)], ids=["plain", "rounded up"])
def test_a_smaller_job_is_kept_off_a_larger_claim_and_never_refused(kind, config, given):
    def prepare(pool):
        pool.run("condor_gpu_monitor", "configure", "--with", "claim-fit")

    with Pool(kind, [T4] * 4, config, prepare=prepare) as pool:
        first = pool.submit("5:0.9:100", gpus=4)
        pool.wait_until_running(first)
        jobs = [first, pool.submit("1:0.9:100", gpus=4), pool.submit("1:0.9:100"), pool.submit("1:0.9:100")]
        ads = list(map(pool.history, jobs))
        assert [len(ad["AssignedGPUs"].split(",")) for ad in ads] == [4, 4, given, given]
        assert [(ad["JobRunCount"], ad["NumShadowStarts"]) for ad in ads] == [(1, 1)] * 4
        assert ads[0]["LastPublicClaimId"] == ads[1]["LastPublicClaimId"]
        assert "Requirements check failed" not in pool.log("StartLog")
