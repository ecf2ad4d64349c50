"""Sick GPUs leave matching and return, on real startds, and `report pool` tells of it."""

import json
import time

import pytest

from tests.support.nvidia import A100, GPU_IS_LOST, T4, sliced
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

OURS = "condor_gpu_monitor"
LASTING = "900:0.6:1000"
WAITS = "until test -e /sim/go; do sleep 0.5; done"


def offline(pool, machine="node1"):
    """By the startd's own word."""
    return set(pool.slots(direct=True, machine=machine)[0].get("OfflineGPUs", "").replace(",", " ").split())


def await_offline(pool, ids, seconds=60, machine="node1"):
    def what():
        return f"{ids}, not {offline(pool, machine)}: {pool._logs()}"

    wait_for(lambda: offline(pool, machine) == set(ids), what, seconds, every=1)


def running(pool):
    return sorted(
        ad["AssignedGPUs"] for ad in pool.ads("condor_q", "-allusers", "-run") if "AssignedGPUs" in ad
    )


def faults(pool):
    findings = json.loads(pool.run(OURS, "diagnose", "--json", check=False).stdout)["findings"]
    return {finding["cause"]: finding["message"] for finding in findings if finding["cause"]}


def pool_report(pool):
    done = pool.run(OURS, "report", "pool", "--json", user="user2", check=False)
    return done.returncode, json.loads(done.stdout)


def assert_runtime_configuration_is_closed(pool):
    for knob in "START = false", "GPU_MONITOR_OFFLINE = GPU-0":
        tried = pool.run("condor_config_val", "-startd", "-rset", knob, user="condor", check=False)
        assert tried.returncode and "Attempt to set configuration" in tried.stdout + tried.stderr


def startd_pid(pool):
    return pool.run("pgrep", "-x", "condor_startd").stdout


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_a_lost_gpu_gets_no_job_while_its_neighbours_fill_and_gets_one_when_it_is_back(kind):
    def prepare(pool):
        site = f"OFFLINE_MACHINE_RESOURCE_GPUs = {pool.gpus.short_id(3)}\n"
        pool.write(f"{pool.config_dir}/60-site.conf", site + "GPU_MONITOR_QUARANTINE_STALE_PERCENT = 50\n")
        pool.run(OURS, "configure", "--with", "quarantine")

    with Pool(kind, [T4] * 4, second=[T4] * 2, prepare=prepare) as pool:
        held, squatted, sound, sites = map(pool.gpus.short_id, range(4))
        unheld, its_neighbour = map(pool.second_gpus.short_id, range(2))
        pool.wait_for_monitor()
        squatter = pool.spawn("/sim/bin/gpu_load", "-d", squatted, "900:0:9000", user="user2")
        # The second of these would reuse the first one's claim.
        first = pool.submit(script=WAITS, count=2, **pool.on(0))
        pool.wait_until_running(first)
        for gpus in pool.gpus, pool.second_gpus:
            gpus.set(0, error=GPU_IS_LOST)
        await_offline(pool, [held, squatted, sites])
        assert offline(pool, "node2") == {unheld}

        pool.submit(LASTING, count=5, user="user2")
        wait_for(lambda: running(pool) == sorted([held, sound, its_neighbour]), pool._logs, every=1)
        pool.write("/sim/go", "")
        assert (pool.history(first)["ExitCode"], pool.history(first)["NumJobStarts"]) == (0, 1)
        pool.history(pool.submit(script="true", gpus=0, user="user2"))
        assert running(pool) == sorted([sound, its_neighbour])
        assert len(pool.ads("condor_history")) == 2

        assert "fallen off the bus (NVML error 15) [lost]" in pool.run(OURS, "status", user="user1").stdout
        assert "quarantined" in faults(pool)
        assert f"pid {squatter} (gpu_load) of user2 [stale-context]" in pool.log("GPUMonitorLog")
        assert unheld in pool.run(OURS, "quarantine", "list", "--local-name", "node2").stdout
        code, nodes = pool_report(pool)
        assert code == 3
        assert [(n["GPUs"], n["Sick"], n["Closed"], n["Free"]) for n in nodes] == [(4, 2, 1, 0), (2, 1, 0, 0)]
        causes = {gpu["Id"]: gpu["Cause"] for n in nodes for gpu in n["SickGPUs"] if gpu["QuarantinedSince"]}
        assert causes == {held: "lost", unheld: "lost", squatted: "stale-context"}

        pool.run("kill", squatter)
        for gpus in pool.gpus, pool.second_gpus:
            gpus.set(0, error=0)
        assert_runtime_configuration_is_closed(pool)
        await_offline(pool, [sites], 120)
        everyone = sorted([held, squatted, sound, unheld, its_neighbour])
        wait_for(lambda: running(pool) == everyone, pool._logs, every=1)
        assert [node["Sick"] for node in pool_report(pool)[1]] == [0, 0]
        assert "died" not in pool.log("MasterLog")


def test_from_its_installation_to_its_removal_with_slices_and_shares():
    boards = [sliced(A100, 3, 3), T4, T4]
    with Pool("25-flat", boards, "GPU_DISCOVERY_EXTRA = -repeat 2") as pool:
        slices, hung = [pool.gpus.short_id(3), pool.gpus.short_id(4)], pool.gpus.short_id(1)
        extra = f"{pool.config_dir}/zz-site.conf"
        pool.write(extra, "OFFLINE_MACHINE_RESOURCE_GPUs = GPU-0\n")
        added = pool.run(OURS, "configure", "--with", "quarantine")
        assert "restart" not in added.stdout and "zz-site.conf" in added.stderr
        pool.run("condor_reconfig")
        assert "overridden" in faults(pool)

        def restart_startd():
            before = pool.monitor_pid()
            pool.run("condor_restart", "-startd", "-peaceful")
            wait_for(lambda: pool.monitor_pid() != before and pool.snapshot()["sources"], pool._logs)

        pool.write(extra, "START @=end\n true &&\n true\n@end\n")
        pool.run("condor_reconfig")
        pool.wait_for_monitor()
        job = pool.submit(script=WAITS, **pool.on(1))
        pool.wait_until_running(job)

        # A reconfig now would end the startd, and the job with it.
        pool.write(extra, "this is no line of configuration\n")
        pool.gpus.raise_xid(0, 119)
        pool.gpus.set(1, hang=1)
        wait_for(lambda: "zz-site.conf" in pool.snapshot()["problems"].get("quarantine", ""), pool._logs)
        pool.write(extra, "SLOT1_PREEMPT = (false\n")
        wait_for(lambda: "(false" in pool.snapshot()["problems"].get("quarantine", ""), pool._logs)
        pool.write(extra, "UPDATE_INTERVAL = 5 minutes\n")
        wait_for(lambda: "UPDATE_INTERVAL" in pool.snapshot()["problems"].get("quarantine", ""), pool._logs)
        assert offline(pool) == set() and "quarantine-blocked" in faults(pool)
        pool.write(extra, "START @=end\n true &&\n true\n@end\n")
        await_offline(pool, [*slices, hung])
        [whole] = [ad for ad in pool.slots(direct=True) if ad.get("PartitionableSlot")]
        assert whole["GPUs"] == 2  # the shares of the one that is well

        monitor = pool.monitor_pid()
        pool.run("kill", "-STOP", monitor)
        pool.gpus.set(1, hang=0)
        assert pool.run(OURS, "quarantine", "clear", user="user1", check=False).returncode == 1
        assert hung in pool.run(OURS, "quarantine", "clear", hung).stdout
        await_offline(pool, slices)
        pool.write("/sim/go", "")
        assert (pool.history(job)["ExitCode"], pool.history(job)["NumJobStarts"]) == (0, 1)
        wait_for(lambda: time.time() > pool.snapshot()["time"] + 16, "an old snapshot")
        assert "Xid 119" in pool.run(OURS, "status", check=False).stderr
        pool.run("kill", "-KILL", monitor)
        wait_for(lambda: pool.monitor_pid() != monitor, pool._logs)

        restart_startd()
        await_offline(pool, slices)
        assert "Xid 119" in pool.run(OURS, "quarantine", "list", user="user1").stdout
        pool.run(OURS, "configure", "--without", "quarantine")
        pool.run("condor_reconfig")
        await_offline(pool, [])
        wait_for(lambda: not pool.path("/var/spool/condor/gpu_monitor/xid-alarms.json").exists(), pool._logs)
        assert not any(ad.get("GPUsQuarantine") for ad in pool.slots(direct=True))


@pytest.mark.parametrize(("kind", "as_root"), [("23.9", True), ("25-nested", True), ("23.9", False)])
def test_it_needs_no_restart_and_a_dead_monitor_returns_with_every_gpu_out(kind, as_root):
    with Pool(kind, [T4], as_root=as_root) as pool:
        startd, gpu = startd_pid(pool), pool.gpus.short_id(0)
        pool.run(OURS, "configure", "--with", "quarantine")
        pool.run("kill", "-HUP", pool.run("pgrep", "-x", "condor_master").stdout.strip())
        pool.wait_for_monitor()
        pool.gpus.set(0, error=GPU_IS_LOST)
        await_offline(pool, [gpu])
        wait_for(lambda: "IsReady = true" in pool.run("condor_who", "-quick").stdout, pool._logs, every=1)

        monitor = pool.monitor_pid()
        pool.run("kill", "-KILL", monitor)
        pool.gpus.set(0, error=0)
        wait_for(lambda: pool.monitor_pid() != monitor, pool._logs)
        await_offline(pool, [])

        pool.gpus.raise_xid(0, 119)
        await_offline(pool, [gpu])
        # The monitor's user owns this folder, and root clears.
        note = f"{pool.log_dir.replace('log', 'spool')}/gpu_monitor/quarantine-cleared"
        pool.write("/root/private", "root's", 0o600)
        pool.run("ln", "-s", "/root/private", note, user="condor" if as_root else "user1")
        assert gpu in pool.run(OURS, "quarantine", "clear", user="root").stdout
        assert pool.path("/root/private").read_text() == "root's"
        assert pool.history(pool.submit("1:0.5:100"))["ExitCode"] == 0
        assert (offline(pool), startd_pid(pool)) == (set(), startd)


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_an_upgrade_closes_runtime_configuration_and_keeps_the_gpus_out(kind):
    def prepare(pool):
        pool.run(OURS, "configure", "--with", "quarantine")

    with Pool(kind, [T4] * 3, prepare=prepare, released=True) as pool:
        startd, (before, after) = startd_pid(pool), map(pool.gpus.short_id, range(2))
        pool.wait_for_monitor()
        pool.gpus.raise_xid(0, 119)
        await_offline(pool, [before])
        entries = pool.run(OURS, "quarantine", "list").stdout
        waiting = pool.submit(script="true", **pool.on(0))

        pool.upgrade()
        pool.run(OURS, "configure")
        pool.run("condor_reconfig")
        wait_for(lambda: faults(pool).keys() == {"quarantined", "gpu-unfit"}, lambda: faults(pool), every=2)
        assert_runtime_configuration_is_closed(pool)
        assert pool.run(OURS, "quarantine", "list").stdout == entries

        pool.gpus.raise_xid(1, 119)
        await_offline(pool, [before, after])
        assert pool.ads("condor_q", "-allusers", waiting)[0]["NumJobStarts"] == 0
        pool.run(OURS, "quarantine", "clear", before)
        assert pool.history(waiting)["ExitCode"] == 0
        assert (offline(pool), startd_pid(pool)) == ({after}, startd)

        # Until a restart, the startd would obey a list that the site adds.
        pool.write(f"{pool.config_dir}/60-site.conf", "SETTABLE_ATTRS_WRITE = START\n")
        assert "obeys SETTABLE_ATTRS_WRITE" in pool.run(OURS, "diagnose", check=False).stdout
