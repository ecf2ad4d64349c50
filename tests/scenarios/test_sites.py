"""The ways in which sites differ: slots, ids, users, hooks and file order."""

import time

import pytest

from tests.support import images
from tests.support.known import assert_figures
from tests.support.nvidia import A100, H100, T4, sliced
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

LOADS = ["4:0.2:1000", "4:0.5:2000", "4:0.9:3000"]
STATIC = "SLOT_TYPE_1 = cpus=1, gpus=1\nNUM_SLOTS_TYPE_1 = {}\nSLOT_TYPE_1_PARTITIONABLE = false\n"
CPU_SLOT = "SLOT_TYPE_2 = cpus=1, gpus=0\nNUM_SLOTS_TYPE_2 = 1\nSLOT_TYPE_2_PARTITIONABLE = false\n"
HOOKS = """
STARTER_JOB_HOOK_KEYWORD = SITE
SITE_HOOK_PREPARE_JOB = /usr/bin/site_hook
SITE_HOOK_UPDATE_JOB_INFO = /usr/bin/site_hook
"""


def check_loads(pool, loads=LOADS):
    pool.wait_for_monitor()
    for job, load in [(pool.submit(load), load) for load in loads]:
        assert_figures(pool.history(job), load)


@pytest.mark.parametrize("kind", KINDS)
def test_static_slots_with_ids_by_index_and_inherited_device_filter(kind):
    pool = Pool(kind, [T4, A100, H100, T4], STATIC.format(2) + CPU_SLOT + "GPU_DISCOVERY_EXTRA = -by-index")
    pool.environment["CUDA_VISIBLE_DEVICES"] = "2,3"
    with pool:
        check_loads(pool, LOADS + LOADS[:1])
        assert {slot.get("AssignedGPUs") for slot in pool.slots()} >= {"CUDA2", "CUDA3"}
        ad = pool.history(pool.submit("-d , 2:0:0", gpus=0, requirements="TARGET.GPUs == 0"))
        assert [name for name in ad if "GPUs" in name and name.endswith("Usage")] == []


@pytest.mark.parametrize("kind", KINDS)
def test_pool_not_run_as_root_with_full_uuids(kind):
    with Pool(kind, [T4, A100, H100], "GPU_DISCOVERY_EXTRA = -uuid", as_root=False) as pool:
        check_loads(pool)
        job = pool.submit(script="mkdir htcondor; gpu_load 3:0.5:100; ls -A htcondor")
        # The monitor can write in every scratch folder here, so the hook always gets through.
        assert_figures(pool.history(job), "3:0.5:100")
        assert sorted(file.name for file in pool.job_folder(job).iterdir()) == [
            "err",
            "job.sh",
            "job.sub",
            "log",
            "out",
        ]
        assert (pool.job_folder(job) / "out").read_text() == ""
        assert pool.run("condor_gpu_monitor", "diagnose").stdout.endswith("No fault found.\n")


@pytest.mark.parametrize("kind", KINDS)
def test_one_slot_with_site_hooks_and_the_feature_in_a_later_file(kind):
    def prepare(pool):
        pool.write(
            "/usr/bin/site_hook", "#!/bin/sh\ncat > /dev/null; echo ran >> /sim/hooks; exec sleep 3\n", 0o755
        )
        pool.write("/sim/hooks", "", 0o666)
        pool.write(f"{pool.config_dir}/zz-gpus.conf", "use feature : GPUs\n")

    with Pool(kind, [T4], STATIC.format(1) + HOOKS, feature="", prepare=prepare) as pool:
        check_loads(pool, LOADS[1:])
        assert "ran" in pool.path("/sim/hooks").read_text()
        assert all(ad["GPUsDetailUsage"]["Seconds"] < 4.6 for ad in pool.ads("condor_history"))
        assert pool.run("condor_gpu_monitor", "diagnose").stdout.endswith("No fault found.\n")


@pytest.mark.parametrize(
    ("kind", "boards", "config"),
    [
        ("23.9", [T4, A100, H100], "GPU_DISCOVERY_EXTRA = -by-index -not-nested"),
        ("25-nested", [T4], "MACHINE_RESOURCE_INVENTORY_GPUs =\nMACHINE_RESOURCE_GPUs = CUDA0"),
    ],
)
def test_ids_by_index_with_no_properties_in_the_slot(kind, boards, config):
    with Pool(kind, boards, config) as pool:
        check_loads(pool, LOADS[: len(boards)])
        assert pool.run("condor_gpu_monitor", "diagnose").stdout.endswith("No fault found.\n")


def test_a_bare_count_of_gpus_gives_each_job_a_reason():
    with Pool("23.9", [T4, T4], "MACHINE_RESOURCE_INVENTORY_GPUs =\nMACHINE_RESOURCE_GPUs = 2") as pool:
        pool.wait_for_monitor()
        ad = pool.history(pool.submit("-d 0 3:0.5:1000"))
        assert (ad["GPUsAverageUsage"], ad["GPUsReasonUsage"]) == (None, "unknown-device")
        assert "[bare-count]" in pool.run("condor_gpu_monitor", "diagnose", check=False).stdout


def test_a_second_startd_with_no_address_file_measures_its_own_jobs():
    config = """
    DAEMON_LIST = $(DAEMON_LIST) SECOND
    DC_DAEMON_LIST = + SECOND
    SECOND = $(STARTD)
    SECOND_ARGS = -local-name second
    SECOND.STARTD_NAME = second
    SECOND.STARTD_LOG = $(LOG)/SecondLog
    """
    with Pool("25-nested", [T4], config) as pool:
        second = pool.path("/var/spool/condor/gpu_monitor.second/snapshot.json")
        wait_for(second.exists, pool._logs)
        job = pool.submit(LOADS[1], requirements='regexp("second@", TARGET.Name)')
        assert_figures(pool.history(job), LOADS[1])


def test_old_driver_with_old_slice_ids_and_a_site_list_of_job_attributes():
    def prepare(pool):
        pool.write(f"{pool.config_dir}/zz-site.conf", "STARTD_JOB_ATTRS = ImageSize\n")

    with Pool("23.9", [T4, sliced(A100, 3)], old_driver=True, clock="opaque", prepare=prepare) as pool:
        pool.wait_for_monitor()
        whole = pool.submit("6:0.6:1000", require_gpus="GlobalMemoryMb < 20000")
        piece = pool.submit("6:0.6:2000", require_gpus="GlobalMemoryMb > 20000")
        assert_figures(pool.history(whole), "6:0.6:1000")
        assert pool.history(piece)["AssignedGPUs"].startswith("MIG-GPU-")
        assert (pool.history(piece)["GPUsMemoryUsage"], pool.history(piece)["GPUsReasonUsage"]) == (
            2000,
            "no-counters",
        )


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_plain_replacement_feeds_the_startds_own_arithmetic(kind):
    # The stock route needs a collector update to reach a job, and we won't wait five minutes for one.
    config = f"GPU_MONITOR = {images.VENV}/bin/condor_gpu_monitor\n"
    config += "GPU_DISCOVERY_EXTRA = -by-index\nUPDATE_INTERVAL = 5"
    with Pool(kind, [T4, A100], config, monitor=False) as pool:
        wait_for(lambda: "DeviceGPUsAverageUsage" in pool.slots()[0], "the first report")
        jobs = {busy: pool.submit(f"35:{busy}:3000") for busy in (0.2, 0.8)}
        for busy, job in jobs.items():
            ad = pool.history(job)
            # The startd counts the whole 10 s report in which the job starts.
            assert 0.6 * busy < ad["GPUsAverageUsage"] < 1.1 * busy and ad["GPUsMemoryUsage"] == 3000
            assert "GPUsDetailUsage" not in ad


def test_without_the_feature_nothing_runs():
    with Pool("25-nested", [T4], feature="") as pool:
        time.sleep(2)
        assert pool.run("pgrep", "-u", "condor", "-f", "condor_gpu_monitor", check=False).returncode == 1
        assert "use feature : GPUs" in pool.run("condor_gpu_monitor", "configure").stderr
        assert "[no-feature]" in pool.run("condor_gpu_monitor", "diagnose", check=False).stdout
        assert pool.history(pool.submit("-d , 0:0:0", gpus=0))["ExitCode"] == 0


def test_the_monitor_ends_with_its_startd_and_preen_spares_its_folder():
    with Pool("25-nested", [T4]) as pool:
        pool.wait_for_monitor()
        pool.write("/var/spool/condor/litter", "")
        pool.shell(
            "touch -d '3 days ago' /var/spool/condor/*; condor_preen -remove",
            check=False,
        )
        assert not pool.path("/var/spool/condor/litter").exists()
        assert pool.path("/var/spool/condor/gpu_monitor/history.db").exists()
        # A stopped master can't clean up after the startd.
        pool.shell("kill -STOP $(pgrep -x condor_master); kill -9 $(pgrep -x condor_startd)")
        alive = ["pgrep", "-u", "condor", "-f", "condor_gpu_monitor"]
        wait_for(
            lambda: pool.run(*alive, check=False).returncode == 1, "the monitor and its worker to end", 10
        )
