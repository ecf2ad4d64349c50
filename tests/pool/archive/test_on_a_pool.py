"""The archive of a real pool, through rotations, a schedd's restart and its silence."""

import json

import pytest

from tests.support.nvidia import A100
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

FOLDER = "/var/lib/condor/gpu_archive"
# A file holds two or three ads.
SMALL_HISTORY = "MAX_HISTORY_LOG = 12000\nMAX_HISTORY_ROTATIONS = 2\nJOB_EPOCH_HISTORY =\n"


def ours(pool, *words, user="user1", check=True):
    return pool.run("condor_gpu_monitor", *words, user=user, check=check, timeout=120)


def update(pool):
    """Beside the master's own updates, which may hold the lock."""
    said = []

    def has_run():
        said[:] = [ours(pool, "archive", "update", user="condor", check=False)]
        return "another update" not in said[0].stderr

    wait_for(has_run, "the lock", 120)
    return said[0]


def seconds_by_job(pool, *options):
    said = ours(pool, "report", "usage", "--by", "job", "--json", *options)
    return {
        row["JobId"]: round(row["GPUHoursAllocated"] * 3600) for row in json.loads(said.stdout)
    }, said.stderr


def rotate(pool, count):
    """Jobs without GPUs that are removed at once fill the history."""
    job = pool.submit("1:0:0", gpus=0, count=count, hold="true")
    pool.run("condor_rm", job.split(".")[0])
    wait_for(lambda: not pool.ads("condor_q", job.split(".")[0]), pool._logs)


@pytest.fixture(scope="module", params=["23.9", "25-nested"])
def pool(request):
    """Each test goes on from the one before."""
    with Pool(request.param, [A100] * 2, SMALL_HISTORY) as pool:
        pool.wait_for_monitor()
        pool.known = {}
        yield pool


def finish(pool, job):
    pool.known[job] = pool.history(job)["RemoteWallClockTime"]


def test_the_master_keeps_it_up_to_date_as_condor(pool):
    finish(pool, pool.submit("3:0.5:3000"))
    assert FOLDER in pool.shell("condor_gpu_monitor configure --only archive; condor_reconfig")
    wait_for(lambda: "1 job(s)" in pool.log("GPUArchiveLog"), lambda: pool.log("GPUArchiveLog"), 120)
    assert pool.shell(f"stat -c %U {FOLDER} {FOLDER}/manifest.json").split() == ["condor"] * 2
    assert "IsReady = true" in pool.shell("condor_who -quick")
    pool.run("condor_preen", "-remove")
    assert "Nothing is missing" in ours(pool, "archive", "status").stdout
    assert "the archive was updated" in ours(pool, "diagnose", user="root", check=False).stdout


def test_reports_add_what_is_newer_and_keep_what_has_rotated_away(pool):
    finish(pool, pool.submit("2:0.5:1000"))
    assert seconds_by_job(pool)[0] == seconds_by_job(pool, "--no-archive")[0] == pool.known
    for _ in range(4):
        assert update(pool).returncode == 0
        rotate(pool, 3)
    assert not pool.ads("condor_history", "1.0")
    seconds, said = seconds_by_job(pool)
    assert seconds == pool.known and "PARTIAL" not in said
    assert "3,000 MiB" in ours(pool, "report", "job", "1.0").stdout


def test_a_job_that_outlives_a_silent_schedd_counts_once(pool):
    job = pool.submit(script="gpu_load 900:0.6:1000 & until [ -e /sim/end ]; do sleep 0.2; done; kill $!")
    pool.wait_until_running(job)
    assert update(pool).returncode == 0
    pool.run("condor_off", "-fast", "-daemon", "schedd")
    wait_for(lambda: pool.run("pgrep", "-x", "condor_schedd", check=False).returncode, pool._logs)
    assert update(pool).returncode == 1
    seconds, said = seconds_by_job(pool)
    assert job in seconds and "PARTIAL" in said and "the schedd node1 has been silent" in said
    assert "3,000 MiB" in ours(pool, "report", "job", "1.0").stdout
    ours(pool, "archive", "retire", "node1", user="root")
    assert "PARTIAL" not in seconds_by_job(pool)[1]

    pool.run("condor_on", "-daemon", "schedd")
    wait_for(lambda: update(pool).returncode == 0 and pool.ads("condor_status", "-schedd"), pool._logs, 120)
    pool.write("/sim/end", "")
    finish(pool, job)
    assert update(pool).returncode == 0
    seconds, said = seconds_by_job(pool)
    assert seconds == pytest.approx({**pool.known, job: seconds_by_job(pool, "--no-archive")[0][job]})
    ad = pool.history(job)
    assert (
        seconds[job] == pytest.approx(ad["CompletionDate"] - ad["JobStartDate"], abs=3)
        and "PARTIAL" not in said
    )


def test_a_history_that_rotated_unread_is_a_gap(pool):
    pool.write("/etc/condor/config.d/60-elsewhere.conf", "GPU_MONITOR_ARCHIVE_HOST = another\n")
    finish(pool, pool.submit("2:0.5:1000"))
    rotate(pool, 15)
    update(pool)
    (schedd,) = json.loads(ours(pool, "archive", "status", "--json").stdout)["Schedds"]
    assert len(schedd["Gaps"]) == 1 and "the archive has nothing of node1" in seconds_by_job(pool)[1]
