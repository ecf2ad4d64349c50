"""The real monitor under a known load, from the simulated driver to `samples` and the exporters."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

from condor_gpu_monitor.node.snapshot import read_snapshot
from tests.node.exporters.harness import Exporter, parse, running, values_with
from tests.node.store.commands import COMMAND, samples_json, stored_times
from tests.support.cache import CHECKOUT
from tests.support.nvidia import BUSY_WATTS, COUNTERS, H100, IDLE_WATTS, SM_PER_BUSY, T4, Gpus
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node
BUSY, MEMORY = 0.8, 2048
SM = BUSY * SM_PER_BUSY
DCGM_COUNTERS = {
    "SM_ACTIVE": "sm_activity",
    "SM_OCCUPANCY": "sm_occupancy",
    "PIPE_TENSOR_ACTIVE": "tensor_activity",
    "DRAM_ACTIVE": "bandwidth",
    "PIPE_FP64_ACTIVE": "fp64_activity",
    "PIPE_FP32_ACTIVE": "fp32_activity",
    "PIPE_FP16_ACTIVE": "fp16_activity",
}
GPUD_COUNTERS = {
    "sm_occupancy": "sm_occupancy",
    "int_util": "integer_activity",
    "any_tensor_util": "tensor_activity",
    "dfma_tensor_util": "dfma_activity",
    "hmma_tensor_util": "hmma_activity",
    "imma_tensor_util": "imma_activity",
    "fp64_util": "fp64_activity",
    "fp32_util": "fp32_activity",
    "fp16_util": "fp16_activity",
}


@pytest.fixture(scope="module")
def seen():
    """What user2 finds while user1's job loads an H100 and a T4. The store is locked at the job's end."""
    with Pool("25-nested", [H100, T4]) as pool:

        def command(*arguments):
            return pool.run("condor_gpu_monitor", *arguments, user="user2").stdout

        def samples(*arguments):
            return json.loads(command("samples", "-json", "--job", job, *arguments))

        pool.gpus.set(1, clock_events=0x20)
        job = pool.submit(f"45:{BUSY}:{MEMORY}", gpus=2)
        pool.wait_until_running(job)
        steady = time.time() + 12
        wait_for(lambda: pool.snapshot()["time"] > steady, "a snapshot of the steady load")
        found = {"job": job, "uuids": pool.gpus.uuids}
        for names in "condor", "dcgm", "gpud":
            found[names] = parse(command("export", "prometheus", "--once", "--names", names))
        lock = (
            "import sqlite3, time; store = sqlite3.connect('/var/spool/condor/gpu_monitor/history.db'); "
            "store.execute('BEGIN IMMEDIATE'); time.sleep(600)"
        )
        locker = pool.spawn("python3", "-c", lock, user="condor")
        found["ad"] = pool.history(job)
        found["problem"] = wait_for(lambda: pool.snapshot()["problems"].get("store"), "the lock to be seen")
        pool.shell(f"kill {locker}")
        found["runs"] = wait_for(lambda: samples("--runs"), "the run to be stored")
        found["report"] = " ".join(command("report", "job", job).split())
        found["summary"] = {(row["uuid"], row["metric"]): row for row in samples("--summary")}
        return found


@pytest.mark.pool
def test_dcgm_names_give_each_counter_in_its_unit(seen):
    h100, t4 = (values_with(seen["dcgm"], "UUID", uuid) for uuid in seen["uuids"])
    for field, metric in DCGM_COUNTERS.items():
        assert h100[f"DCGM_FI_PROF_{field}"] == pytest.approx(SM * COUNTERS[metric], rel=0.02)
    assert h100["DCGM_FI_PROF_GR_ENGINE_ACTIVE"] == pytest.approx(BUSY, abs=0.02)
    for values, board in (h100, H100), (t4, T4):
        assert values["DCGM_FI_DEV_GPU_UTIL"] == pytest.approx(100 * BUSY, abs=2)
        assert values["DCGM_FI_DEV_FB_USED"] == MEMORY
        assert values["DCGM_FI_DEV_FB_RESERVED"] == board["reserve"]
        assert values["DCGM_FI_DEV_FB_FREE"] == board["memory"] - board["reserve"] - MEMORY
        assert values["DCGM_FI_DEV_POWER_USAGE"] == pytest.approx(IDLE_WATTS + BUSY * BUSY_WATTS, rel=0.03)
    assert [name for name in t4 if "PROF" in name] == []
    assert [labels["hpc_job"] for labels, _ in seen["dcgm"]["DCGM_FI_DEV_GPU_TEMP"]] == [seen["job"]] * 2


@pytest.mark.pool
def test_gpud_names_give_all_nine_and_none_for_the_t4(seen):
    h100, t4 = (values_with(seen["gpud"], "gpu_id", uuid) for uuid in seen["uuids"])
    assert h100 == {
        f"accelerator_nvidia_gpm_gpu_{stem}_percent": pytest.approx(100 * SM * COUNTERS[metric], rel=0.02)
        for stem, metric in GPUD_COUNTERS.items()
    }
    assert t4 == {}


@pytest.mark.pool
def test_our_names_carry_the_job(seen):
    ((labels, busy),) = seen["condor"]["condor_gpu_job_average_busy_devices"]
    assert labels == {"job_id": seen["job"], "owner": "user1", "slot": "slot1_1"}
    assert busy == pytest.approx(2 * BUSY, abs=0.1)


@pytest.mark.pool
def test_the_job_is_told_that_one_of_its_gpus_was_hot(seen):
    throttled = {gpu["Uuid"]: gpu.get("Throttled") for gpu in seen["ad"]["GPUsDetailUsage"]["Devices"]}
    h100, t4 = map(throttled.get, seen["uuids"])
    assert (h100, t4["Heat"], t4["Clock"], t4["MaxClock"]) == (None, 1, 705, 1410)
    assert "for 100% of the run, to 705 of its 1410 MHz" in seen["report"]
    assert [value for _, value in seen["dcgm"]["DCGM_FI_DEV_CLOCKS_EVENT_REASONS"]] == [0, 0x20]


@pytest.mark.pool
def test_a_locked_store_costs_the_job_nothing_and_catches_up(seen):
    assert "locked" in seen["problem"]
    (run,) = seen["runs"]
    for figures in seen["ad"], run["attributes"]:
        assert figures["GPUsAverageUsage"] == pytest.approx(2 * BUSY, abs=0.06)
        assert figures["GPUsMemoryUsage"] == MEMORY
    for uuid in seen["uuids"]:
        utilization = seen["summary"][uuid, "utilization"]
        assert utilization["mean"] == pytest.approx(BUSY, abs=0.02)
        assert 33 < utilization["measured_seconds"] < 46
        assert seen["summary"][uuid, "memory_used"]["peak"] == MEMORY


def test_standalone_keeps_history_through_a_lock_and_a_kill(capsys, tmp_path):
    gpus, folder = Gpus(tmp_path, [H100, T4]), tmp_path / "state"
    gpus.load(0, BUSY, MEMORY)
    command = [*COMMAND, "run", "--standalone", "--state-dir", folder]
    options = {"env": gpus.environment(), "cwd": CHECKOUT}
    with running(command, **options):
        wait_for(lambda: len(stored_times(folder)) >= 2, "the first samples")
    before = stored_times(folder)
    with closing(sqlite3.connect(folder / "history.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with running(command, **options) as monitor:
            wait_for(
                lambda: "locked" in read_snapshot(folder)["problems"].get("store", ""), "the lock to be seen"
            )
            done = Exporter(folder, "prometheus").once()
            other.execute("ROLLBACK")
            monitor.terminate()
            assert monitor.wait(20) == 0
    found = parse(done.stdout)
    assert found["condor_gpu_monitor_problem"] == [({"subject": "store"}, 1)]
    assert values_with(found, "uuid", gpus.uuids[0])["condor_gpu_memory_used_bytes"] == MEMORY * 2**20
    assert "condor_gpu_stale_contexts" not in found  # only a startd's monitor looks for them
    assert set(before) < set(stored_times(folder))
    rows = samples_json(capsys, folder, "--summary", "--metric", "utilization,sm_activity")
    assert [row["mean"] for row in rows] == [
        pytest.approx(BUSY, abs=0.03),
        pytest.approx(SM, abs=0.02),
        0,
        None,
    ]
