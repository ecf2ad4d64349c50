"""`report idle`, leases and the idle policy, on real pools with known loads."""

import json
import re
import time
from types import SimpleNamespace

import pytest
from pytest import approx

from tests.support.nvidia import A100, H100, T4, sliced
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

MARK_AFTER = 10
CONFIG = f"""
GPU_MONITOR_IDLE_MARK_AFTER = {MARK_AFTER}
# The test lowers this once it has seen the idle job run, however long that takes.
GPU_MONITOR_IDLE_HOLD_AFTER = 3600
MAXJOBRETIREMENTTIME = 3600
# A job that the startd holds keeps its starter's last update, which by default comes every 5 minutes.
STARTER_UPDATE_INTERVAL = 3
SLOT_TYPE_1 = cpus=1, memory=1024, disk=10%, gpus=1 : DeviceName == "Tesla T4"
SLOT_TYPE_1_PARTITIONABLE = false
SLOT_TYPE_1_START = WantStatic =?= true
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_2 = auto
SLOT_TYPE_2_PARTITIONABLE = true
NUM_SLOTS_TYPE_2 = 1
"""
CLOSED = """
IsOpen = false
STARTD_ATTRS = $(STARTD_ATTRS) IsOpen
START = IsOpen && TARGET.RequestCpus > 0
"""
SLOW_PLUGIN = """#!/bin/sh
[ "$1" = -classad ] || exec sleep 900
printf 'PluginType = "FileTransfer"\\nSupportedMethods = "slow"\\nMultipleFileSupport = true\\n'
"""


def prepare(pool):
    pool.write("/usr/local/bin/slow_plugin", SLOW_PLUGIN, 0o755)
    pool.write(f"{pool.config_dir}/60-plugin.conf", "FILETRANSFER_PLUGINS = /usr/local/bin/slow_plugin\n")
    pool.write("/etc/rates.csv", "Model,PerHour\n*,3600\n")
    pool.run("condor_gpu_monitor", "configure", "--with", "idle-mark", "--with", "idle-hold")


@pytest.fixture(scope="module", params=["23.9", "25-nested"])
def seen(request):
    """What the commands showed once the idle job was marked, and the jobs' ads once it was held."""
    with Pool(request.param, [*[T4] * 9, H100, sliced(A100, 3)], CONFIG, prepare=prepare) as pool:

        def ask(*words, **options):
            return json.loads(pool.run("condor_gpu_monitor", *words, "--json", **options).stdout)

        def slots():
            return {ad.get("JobId"): ad for ad in pool.slots(direct=True) if ad["Activity"] != "Idle"}

        began = time.time()
        t4 = {"require_gpus": 'DeviceName == "Tesla T4"'}
        jobs = {
            "idle": pool.submit("4:1:2048 900:0:2048", user="user2", **t4),
            "busy": pool.submit("900:0.8:1024", **t4),
            "pilot": pool.submit("900:0:0", My_IsPilot="true", **t4),
            "suspended": pool.submit("900:0:0", **t4),
            "transferring": pool.submit("900:0:0", transfer_input_files="slow://localhost/input", **t4),
            "slice": pool.submit("900:0:512", require_gpus='regexp("MIG", DeviceName)'),
            "one thread": pool.submit("-s 0.01 900:1:512", require_gpus='regexp("H100", DeviceName)'),
            "no request": pool.submit(
                script="sleep 900", gpus=0, My_WantStatic="true", requirements="SlotID == 1"
            ),
        }
        finished = pool.submit(script="true", gpus=0)
        for name in jobs.keys() - {"transferring"}:
            pool.wait_until_running(jobs[name])
        pool.run("condor_suspend", jobs["suspended"])
        pool.history(finished)
        held = {name: slots()[job]["AssignedGPUs"] for name, job in jobs.items()}
        reserved, haunted, _ = [
            name for name in map(pool.gpus.short_id, range(9)) if name not in held.values()
        ]
        left = pool.spawn("gpu_load", "-d", haunted, "900:0:4096", user="user2")
        leasing = time.time()
        for owner, gpu, length in (
            ("user2", reserved, "1h"),
            ("user2", held["idle"], "1w"),
            ("user1", held["busy"], "2s"),
        ):
            ask(
                "lease",
                "add",
                "--machine=node1",
                f"--gpus={gpu}",
                f"--owner={owner}",
                "--reason=demo",
                f"--for={length}",
            )
        leased = time.time()
        typo = pool.run(
            "condor_gpu_monitor",
            "lease",
            "add",
            "--machine=node1",
            "--gpus=GPU-1",
            "--reason=a",
            "--for=1d",
            check=False,
        )

        def marked():
            return pool.shell(
                "condor_status -direct $(head -1 /var/log/condor/.startd_address) -af JobId GPUsIdleMarked"
            )

        wait_for(lambda: f"{jobs['idle']} true" in marked(), marked, 90, every=1)
        seen = SimpleNamespace(jobs=jobs, gpus=held, left=left, typo=typo.stderr, marks=marked())
        seen.status_when_marked = pool.ads("condor_q", jobs["idle"])[0]["JobStatus"]
        seen.lease_age = time.time() - leased
        seen.idle = ask("report", "idle", "--rates", "/etc/rates.csv", "--starting", "5s", user="user1")
        seen.most_lease_age, seen.most_job_age = time.time() - leasing, time.time() - began
        seen.young = ask("report", "idle", "-constraint", "IsPilot")
        seen.running = {name: ask("report", "job", jobs[name]) for name in ("idle", "busy")}
        seen.leases = ask("report", "leases", user="user1")
        seen.check = ask("lease", "check", "--idle-for", "1s", check=False)
        asked = time.time()
        seen.bill = pool.run(
            "condor_gpu_monitor", "report", "cost", "--rates=/etc/rates.csv", "--since=1d", "--json"
        )
        seen.lease_age_at_bill = asked - leased, time.time() - leasing
        seen.page = pool.run("condor_gpu_monitor", "report", "html").stdout
        seen.capacity = ask("report", "capacity")

        # So young a job's figures may be half as old as it is. Let its starter have fresh ones to end with.
        wait_for(
            lambda: time.time() - slots()[jobs["idle"]]["GPUsDetailUsage"]["Updated"] < 5, marked, every=1
        )
        pool.run("condor_reconfig")
        time.sleep(4)
        pool.write(f"{pool.config_dir}/60-hold.conf", f"GPU_MONITOR_IDLE_HOLD_AFTER = {MARK_AFTER}\n")
        pool.run("condor_reconfig")
        wait_for(lambda: pool.ads("condor_q", jobs["idle"])[0]["JobStatus"] == 5, marked, 120, every=1)
        time.sleep(6)  # The startd's next look at its policy.
        seen.ads = {name: pool.ads("condor_q", job)[0] for name, job in jobs.items()}
        seen.held_run = ask("report", "job", jobs["idle"])
        pool.shell(next(row["Command"] for row in seen.idle if row["JobId"] == jobs["pilot"]))
        seen.pilot_after_command = pool.ads("condor_q", jobs["pilot"])[0]
        # The static slot's START is false without a job too, but not for every job.
        pool.run("condor_rm", jobs["no request"])
        pool.write(
            f"{pool.config_dir}/70-closed.conf",
            CLOSED,
        )
        pool.run("condor_reconfig")

        def unclaimed():
            return {
                row["Kind"]: row["GPUs"] for row in ask("report", "idle") if row["Kind"] in ("closed", "free")
            }

        seen.closed = wait_for(lambda: len(rows := unclaimed()) == 2 and rows, unclaimed, 30, every=1)
        yield seen


def test_idle_tells_the_kinds_apart(seen):
    kinds = {row["JobId"]: row["Kind"] for row in seen.idle}
    assert {name: kinds.get(job) for name, job in seen.jobs.items()} == {
        "idle": "went-idle",
        "busy": None,
        "pilot": "never-used",
        "suspended": "suspended",
        "transferring": "starting",
        "slice": "unmeasured",
        "one thread": "barely-used",
        "no request": "not-requested",
    }
    assert [(row["JobId"], row["Kind"]) for row in seen.young] == [(seen.jobs["pilot"], "starting")]


def test_idle_gives_the_owner_the_time_and_the_cost(seen):
    row = next(row for row in seen.idle if row["JobId"] == seen.jobs["idle"])
    assert (row["Owner"], row["GPUs"], row["Lease"]) == ("user2", [seen.gpus["idle"]], 2)
    assert MARK_AFTER <= row["Seconds"] < seen.most_job_age
    assert float(row["Cost"]) == approx(row["Seconds"], abs=0.5)
    assert seen.pilot_after_command["HoldReason"].startswith("its GPUs were idle")


def test_the_page_has_the_present_state_and_names_the_schedd(seen):
    assert f"-name node1 {seen.jobs['no request']}<" in seen.page and "still-held" in seen.page


def test_gpus_without_a_job(seen):
    rows = {row["Kind"]: row for row in seen.idle}
    assert rows["reserved"]["Lease"] == 1
    assert seen.lease_age - 1 <= rows["reserved"]["Seconds"] <= seen.most_lease_age + 2
    assert (rows["stale-context"]["Owner"], rows["stale-context"]["Command"]) == (
        "user2",
        f"ssh node1 sudo kill {seen.left}",
    )
    assert len(rows["free"]["GPUs"]) == 1  # The other unclaimed GPU has the stale context.


def test_gpus_are_closed_only_where_start_is_false_for_every_job(seen):
    assert seen.closed["free"] == [seen.gpus["no request"]] and len(seen.closed["closed"]) >= 2


def test_a_running_job_s_report_is_fresher_than_its_schedd(seen):
    assert (seen.running["busy"]["Status"], seen.running["busy"]["Utilization"]) == (
        "running",
        approx(0.8, abs=0.1),
    )
    assert [advice["Code"] for advice in seen.running["busy"]["Advice"]] == ["starting"]
    assert "will hold it at" in seen.running["idle"]["Policy"]


def test_a_new_pool_s_bill_has_its_running_jobs_and_its_lease(seen):
    rows = {row["Owner"]: row for row in json.loads(seen.bill.stdout)}
    earliest, latest = seen.lease_age_at_bill
    assert earliest - 4 <= float(rows["user2"]["CostReservedIdle"]) <= latest + 4
    assert float(rows["user1"]["CostTotal"]) > 6 * seen.lease_age and "PARTIAL" not in seen.bill.stderr


def test_capacity_counts_the_collector_s_gpus_beside_the_running_jobs(seen):
    rows = {re.search("T4|H100|A100", row["Model"])[0]: row for row in seen.capacity if row["Model"]}
    assert (rows["T4"]["GPUsInstalled"], rows["H100"]["GPUsInstalled"], rows["H100"]["PeakGPUs"]) == (9, 1, 1)
    assert rows["A100"]["PeakGPUs"] == rows["A100"]["GPUsInstalled"] == approx(3 / 7, abs=0.01)
    assert rows["T4"]["GPUHoursInstalled"] == approx(9 * rows["H100"]["GPUHoursInstalled"])


def test_leases(seen):
    assert [row["Use"] for row in seen.leases] == ["never-started", "idle", "still-held"]
    problems = {(row["Lease"], row["Problem"]) for row in seen.check}
    assert problems == {(1, "expiring"), (1, "never-started"), (2, "idle"), (3, "overdue")}
    assert "node1 has no GPU 'GPU-1'" in seen.typo


def test_the_policy_first_marks_the_idle_job(seen):
    marks = dict(line.split() for line in seen.marks.splitlines())
    expected = {name: "false" for name in seen.jobs if name != "no request"} | {"idle": "true"}
    assert {name: marks[seen.jobs[name]] for name in expected} == expected
    assert seen.status_when_marked == 2


def test_then_it_holds_that_job_and_leaves_the_others(seen):
    states = {name: (ad["JobStatus"], ad["NumShadowStarts"]) for name, ad in seen.ads.items()}
    assert states == {**dict.fromkeys(seen.jobs, (2, 1)), "idle": (5, 1), "suspended": (7, 1)}
    held = seen.ads["idle"]
    assert (held["HoldReasonCode"], held["HoldReasonSubCode"]) == (21, 7301)
    assert f"report job {seen.jobs['idle']}" in held["HoldReason"]
    assert seen.held_run["GPUHoursUsed"] * 3600 == approx(4, abs=1)
    assert [advice["Code"] for advice in seen.held_run["Advice"][:2]] == ["held", "went-idle"]
