"""MIG slices, shared GPUs and processes of no job."""

import time
from types import SimpleNamespace

import pytest

from tests.support.known import assert_figures
from tests.support.nvidia import A100, BUSY_WATTS, H100, IDLE_WATTS, MPS_CLIENT, MPS_SERVER, T4, sliced
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

WHOLE, BESIDE_FOREIGN, ORPHANED, BIG, SMALL, WITHOUT_GPM = 0, 1, 2, 5, 6, 7
LOADS = {WHOLE: "7:0.2:1000", BIG: "7:0.9:20000", SMALL: "7:0.5:3000", BESIDE_FOREIGN: "7:0.5:3000"}


@pytest.fixture(scope="module", params=KINDS)
def mixed(request):
    boards = [T4, A100, A100, sliced(H100, 3, 1), sliced(A100, 3)]
    with Pool(request.param, boards, even=1) as pool:
        pool.spawn("gpu_load", "-d", pool.gpus.uuids[BESIDE_FOREIGN], "600:0.3:40000", user="user2")
        pool.wait_for_monitor()
        jobs = {
            n: pool.submit(load, **pool.on(n)) for n, load in {**LOADS, WITHOUT_GPM: "7:0.7:4000"}.items()
        }
        leaver = pool.submit(script="echo > /sim/ask; sleep 3", **pool.on(ORPHANED), hold="true")
        pool.shell("mkfifo -m 666 /sim/ask")
        orphan = pool.spawn(
            "sh",
            "-c",
            f"read x < /sim/ask; gpu_load -d {pool.gpus.uuids[ORPHANED]} 600:0.4:6000; true",
            user="user1",
        )
        pool.run("condor_release", leaver)
        pool.history(leaver)
        jobs[ORPHANED] = pool.submit("7:0.3:500", **pool.on(ORPHANED))
        ads = {number: pool.history(job) for number, job in jobs.items()}
        orphan = int(pool.shell(f"pgrep -P {orphan}"))
        yield SimpleNamespace(pool=pool, kind=request.param, ads=ads, leaver=leaver, orphan=orphan)


@pytest.mark.parametrize("number", LOADS)
def test_slices_and_whole_gpus_each_get_their_own_load(mixed, number):
    device_busy = 0.8 if number == BESIDE_FOREIGN else 0
    assert_figures(mixed.ads[number], LOADS[number], device_busy=device_busy)


def test_slice_detail(mixed):
    ad = mixed.ads[BIG]
    [device] = ad["GPUsDetailUsage"]["Devices"]
    assert (device["Profile"], device["Source"], device["Reason"]) == ("3g.30gb", "gpm", "energy-estimated")
    assert device["Share"] == pytest.approx(3 / 7, abs=1e-5)
    least, most = (IDLE_WATTS + BUSY_WATTS * sevenths / 7 for sevenths in (3 * 0.9, 3 * 0.9 + 0.5))
    assert 0.85 * least < ad["GPUsEnergyUsage"] / ad["GPUsDetailUsage"]["Seconds"] / (3 / 7) < 1.05 * most


def test_slice_without_counters_has_memory_and_is_never_idle(mixed):
    ad = mixed.ads[WITHOUT_GPM]
    assert (ad["GPUsAverageUsage"], ad["GPUsIdleTimeUsage"], ad["GPUsCoverageUsage"]) == (None, None, 0)
    assert (ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"]) == (4000, "no-counters")
    assert "IdleSince" not in ad["GPUsDetailUsage"]


def test_orphan_is_not_charged_to_the_next_job(mixed):
    assert_figures(mixed.ads[ORPHANED], "7:0.3:500", device_busy=0.7)


def test_stale_contexts_are_published(mixed):
    def contexts():
        [slot] = [ad for ad in mixed.pool.slots(direct=True) if ad["SlotType"] == "Partitionable"]
        found = {c["Owner"]: c for device in slot["GPUsStatus"] for c in device.get("StaleContexts", ())}
        return len(found) == 2 and "JobId" in found["user1"] and found

    found = wait_for(contexts, "both stale contexts")
    assert (found["user1"]["Pid"], found["user1"]["Memory"], found["user1"]["JobId"]) == (
        mixed.orphan,
        6000,
        mixed.leaver,
    )
    assert found["user1"]["Age"] > 0
    assert found["user2"]["Memory"] == 40000 and "JobId" not in found["user2"]
    table = mixed.pool.run("condor_gpu_monitor", "status", user="user2").stdout
    assert (
        f"pid {mixed.orphan} (gpu_load) of user1, 6000 MiB" in table
        and f"left by job {mixed.leaver}" in table
    )


# Pairs of sharers. The first of each does its work in children that come and go, or in a daemon.
RELAYS = {
    "relay": "for i in 1 2 3 4; do gpu_load 4:0.6:1000; done",
    "relay's neighbour": "gpu_load 16:0.2:500",
    # A process that ends before the monitor has found its job can't be traced.
    "brief relay": "gpu_load 2:0.6:1000; for i in $(seq 35); do gpu_load 0.4:0.6:1000; done",
    "brief relay's neighbour": "gpu_load 16:0.2:500",
    "daemon": "(setsid gpu_load 16:0.6:1000 &); sleep 16",
    "daemon's neighbour": "gpu_load 16:0.2:500",
}


@pytest.fixture(
    scope="module",
    params=[("25-nested", "-divide 3"), ("25-flat", "-repeat 3 -packed")],
)
def shared(request):
    kind, option = request.param
    config = f"GPU_DISCOVERY_EXTRA = {option}\nUSE_PID_NAMESPACES = {kind != '25-flat'}"
    with Pool(kind, [H100, *[A100] * 6], config, even=1) as pool:
        pool.run("cp", "/sim/bin/gpu_load", "/tmp/nvidia-cuda-mps-server")
        pool.spawn("/tmp/nvidia-cuda-mps-server", "-k", MPS_SERVER, "-d", pool.gpus.uuids[2], "600:0:30")
        pool.wait_for_monitor()
        loads = {
            "60": (0, "16:0.6:8192"),
            "20": (0, "10:0.2:2048"),
            **{f"third {n}": (1, "14:0.24:1000") for n in range(3)},
            "mps 1": (2, f"-k {MPS_CLIENT} 12:0.3:1000"),
            "mps 2": (2, f"-k {MPS_CLIENT} 12:0.5:2000"),
            "alone": (3, "5:0.7:700"),
        }
        jobs = {name: pool.submit(load, hold="true", **pool.on(n)) for name, (n, load) in loads.items()}
        for number, (name, script) in enumerate(RELAYS.items()):
            jobs[name] = pool.submit(script=script, hold="true", **pool.on(4 + number // 2))
        pool.run("condor_release", "-all")
        yield SimpleNamespace(
            kind=kind, loads=loads, ads={name: pool.history(job) for name, job in jobs.items()}
        )


@pytest.mark.parametrize("name", ["60", "20", "third 0", "third 1", "third 2"])
def test_sharers_get_their_own_part(shared, name):
    assert_figures(shared.ads[name], shared.loads[name][1], device_busy=0.8)
    [device] = shared.ads[name]["GPUsDetailUsage"]["Devices"]
    assert device["Source"] == "nvml-process"
    assert device["Share"] == pytest.approx(1 / 3, abs=1e-5)


@pytest.mark.parametrize("name", RELAYS)
def test_brief_and_daemonized_processes_are_charged_to_their_own_job(shared, name):
    load = "16:0.2:500" if "neighbour" in name else "16:0.6:1000"
    assert_figures(shared.ads[name], load, device_busy=0.8)


def test_a_sharer_is_not_given_the_whole_devices_counters(shared):
    assert shared.ads["20"]["GPUsSMAverageUsage"] is None


@pytest.mark.parametrize(("name", "memory"), [("mps 1", 1000), ("mps 2", 2000)])
def test_mps_clients_get_memory_and_a_reason(shared, name, memory):
    ad = shared.ads[name]
    assert (ad["GPUsAverageUsage"], ad["GPUsMemoryUsage"], ad["GPUsReasonUsage"]) == (None, memory, "mps")


def test_a_job_alone_on_a_shareable_gpu_gets_the_device_figures(shared):
    assert_figures(shared.ads["alone"], "5:0.7:700")
    assert shared.ads["alone"]["GPUsDetailUsage"]["Devices"][0]["Source"] == "nvml"


BACKFILL = """
SLOT_TYPE_1 = 100%
SLOT_TYPE_1_PARTITIONABLE = true
SLOT_TYPE_1_START = TARGET.BackfillJob =!= true
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_2 = 100%
SLOT_TYPE_2_PARTITIONABLE = true
SLOT_TYPE_2_BACKFILL = true
SLOT_TYPE_2_START = TARGET.BackfillJob =?= true
NUM_SLOTS_TYPE_2 = 1
"""


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_backfill_and_primary_job_on_one_gpu(kind):
    """This is the one way to share on 23.9, whose startd ignores -repeat and -divide."""
    with Pool(kind, [A100], BACKFILL, even=1) as pool:
        pool.wait_for_monitor()
        backfill = pool.submit("20:0.2:2048", My_BackfillJob="true", user="user2")
        pool.wait_until_running(backfill)
        time.sleep(2)
        primary = pool.submit("10:0.6:8192")
        for job, load, is_backfill in (primary, "10:0.6:8192", False), (backfill, "20:0.2:2048", True):
            assert_figures(pool.history(job), load, device_busy=0.8)
            detail = pool.history(job)["GPUsDetailUsage"]
            assert detail["Backfill"] is is_backfill
            assert (detail["Devices"][0]["Share"], detail["Devices"][0]["Source"]) == (1, "nvml-process")
