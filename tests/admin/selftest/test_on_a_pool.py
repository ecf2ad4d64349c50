"""selftest under a real startd: refused, on an offline GPU, and as a job through to the history."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import images, nvidia, selftest_sim
from tests.support.pool import Pool
from tests.support.replay import assert_replays_right
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool
SIMULATED = {
    "SIMULATED_GPUS": "/sim/journal",
    "LD_LIBRARY_PATH": "/sim/selftest:/sim/bin/new",
    "PATH": f"/sim/selftest:{images.PATH}",
}
AS_A_JOB = "--submit", "--append", f"getenv = {' '.join(SIMULATED)}"


@pytest.fixture(scope="module", params=["23.9", pytest.param("25-nested", marks=pytest.mark.platform)])
def pool(request):
    def prepare(pool):
        shutil.copytree(selftest_sim.binaries(), pool.folder / "sim/selftest")

    with Pool(request.param, [nvidia.H100, nvidia.T4], prepare=prepare) as pool:
        pool.wait_for_monitor()
        yield pool


def selftest(pool, *arguments, user="user1"):
    words = "condor_gpu_monitor", "selftest", "--seconds", "6", *arguments
    return pool.run(*words, user=user, env=SIMULATED, check=False, timeout=180)


def test_it_refuses_gpus_that_the_startd_could_give_to_a_job(pool):
    for user in "root", "user1":
        done = selftest(pool, user=user)
        assert done.returncode == 1 and "could give it to a job" in done.stderr
    assert "load\t" not in pool.gpus.journal.read_text()


def test_it_refuses_an_offline_gpu_that_a_job_still_holds(pool):
    job = pool.submit(script="sleep 600", **pool.on(1))
    pool.wait_until_running(job)
    pool.write(
        f"{pool.config_dir}/70-offline.conf", f"OFFLINE_MACHINE_RESOURCE_GPUs = {pool.gpus.short_id(1)}\n"
    )
    pool.run("condor_reconfig")
    wait_for(lambda: any(slot.get("OfflineGPUs") for slot in pool.slots(direct=True)), "an offline GPU")
    assert "a job still holds it" in selftest(pool, "--gpu", "1").stderr
    pool.run("condor_rm", job)
    wait_for(lambda: len(pool.slots(direct=True)) == 1, "the slot's end")


def test_it_passes_on_an_offline_gpu_and_as_a_job(pool):
    with ThreadPoolExecutor() as threads:
        local = threads.submit(selftest, pool, user="root")
        submitted = selftest(pool, *AS_A_JOB, "--machine", "node1", "--record", "calls.jsonl")
    for done, words in (local.result(), "Tesla T4.*on an offline GPU"), (submitted, "H100.*as a job"):
        assert done.returncode == 0, done.stdout + done.stderr
        assert re.search(rf"{words}.*PASSED: \d+ checks\.\n$", done.stdout, re.DOTALL), done.stdout
        assert "node1" not in done.stdout and "user1" not in done.stdout
    assert len(re.findall(r"^history .* ok$", submitted.stdout, re.MULTILINE)) == 5
    recording = pool.path("/home/user1/calls.jsonl")
    assert len(assert_replays_right(recording).header["loads"]) == 4
    assert not re.search("node1|user1|condor", recording.read_text())
    assert not list(pool.path("/home/user1").glob("gpu-selftest-*"))


def test_it_fails_when_the_nodes_monitor_does_not_measure_the_job(pool):
    pool.run("condor_gpu_monitor", "pause")
    done = selftest(pool, *AS_A_JOB, "--json")
    pool.run("condor_gpu_monitor", "resume")
    failed = [check for check in json.loads(done.stdout)["checks"] if check["verdict"] == "FAIL"]
    assert done.returncode == 1 and {check["load"] for check in failed} == {"history"}
    assert failed[-1]["note"] == "paused"


@pytest.mark.parametrize(
    "arguments, user, words",
    [
        (["--machine", "nowhere", "--wait", "1"], "user1", "got no GPU in 1 s"),
        (["--append", "hold = true"], "user1", "was held"),
        (["--append", "no such syntax"], "user1", "condor_submit failed"),
        ([], "user1", "selftest needs an NVIDIA GPU"),
        ([], "root", "no jobs from root"),
    ],
)
def test_a_job_that_cannot_run_gives_the_cause_and_leaves_the_queue(pool, arguments, user, words):
    done = selftest(pool, "--submit", *arguments, user=user)
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr, done.stderr
    wait_for(lambda: not pool.ads("condor_q", "-allusers"), "an empty queue")
