"""Jobs get whole figures, and neither they nor the startd notice us. One pool of each kind runs them all."""

import time
from types import SimpleNamespace

import pytest

from tests.support.known import assert_figures
from tests.support.nvidia import A100, BUSY_WATTS, IDLE_WATTS
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

SLOW_PLUGIN = """#!/bin/sh
[ $1 = -classad ] && echo 'PluginVersion = "1"
PluginType = "FileTransfer"
SupportedMethods = "slow"' && exit
sleep 10; echo data > "$2"
"""
# Only here are the starter and shadow hurried: condor_q would otherwise lag by 20 minutes.
CONFIG = """
FILETRANSFER_PLUGINS = /usr/bin/slow_plugin
STARTER_UPDATE_INTERVAL = 5
SHADOW_QUEUE_UPDATE_INTERVAL = 5
STARTD_DEBUG = D_COMMAND
"""
SHORT, STEADY = "2:0.5:1000", "30:0.8:3000"
GROWING = " ".join(f"1:0.5:{1000 + 10 * second}" for second in range(30))
# The startd's own update, with or without us, comes in a job's first second or two.
ARCHIVES = """
mkdir out; head -c 20000000 /dev/urandom > data; gpu_load 12:0.5:100 & sleep 3
before=$(stat -c %y .); tar czf out/x --exclude=./out --exclude=./.update.ad . || exit 1
wait; test "$before" = "$(stat -c %y .)" || exit 2
"""
WAITS = 'sleep 3; before=$(stat -c %y .); sleep 20; test "$before" = "$(stat -c %y .)"'
# What a job may make of its file. Each victim is its user's, so only the courier's checks protect it.
PLANTS = {"link": "ln -sf /sim/victim .update.ad", "hard link": "ln .update.ad twin", "gone": "rm .update.ad"}


def dynamic_slots(pool):
    return {ad["JobId"]: ad for ad in pool.slots() if "JobId" in ad}


def suspend(pool, job, after, seconds):
    pool.wait_until_running(job)
    time.sleep(after)
    pool.run("condor_suspend", job)
    wait_for(lambda: "suspended" in pool.events(job), "the suspension", every=0.05)
    time.sleep(seconds)
    pool.run("condor_continue", job)


@pytest.fixture(scope="module", params=KINDS)
def ran(request):
    def prepare(pool):
        pool.write("/usr/bin/slow_plugin", SLOW_PLUGIN, 0o755)
        pool.write("/sim/victim", "", 0o666)

    with Pool(request.param, [A100] * 14, CONFIG, prepare=prepare) as pool:
        pool.wait_for_monitor()
        jobs = {"steady": pool.submit(STEADY)}
        jobs["lasting"] = pool.submit("600:0.6:2048")
        jobs["growing"] = pool.submit(GROWING)
        jobs["short"] = pool.submit(SHORT)
        jobs["short after a slow input"] = pool.submit(SHORT, transfer_input_files="slow://host/data")
        jobs["short without transfer"] = pool.submit(SHORT, should_transfer_files="no")
        jobs["stops itself"] = pool.submit(script="(sleep 8; kill -CONT $$) & kill -STOP $$; gpu_load 8:1:10")
        jobs.update({f"archives {number}": pool.submit(script=ARCHIVES) for number in range(2)})
        jobs["no GPU"] = pool.submit(script=WAITS, gpus=0, user="user2")
        for name, plant in PLANTS.items():
            jobs[name] = pool.submit(script=f"sleep 3; {plant}; gpu_load 3:1:100")
        # It comes last, or a busy machine would end it while the others are being submitted.
        jobs["suspended"] = pool.submit("24:1:2000")
        suspend(pool, jobs["suspended"], 6, 10)
        early = dynamic_slots(pool)[jobs["lasting"]]
        ads = {name: pool.history(job) for name, job in jobs.items() if name != "lasting"}
        yield SimpleNamespace(pool=pool, kind=request.param, jobs=jobs, ads=ads, early=early)


@pytest.mark.parametrize("name", ["archives 0", "archives 1", "no GPU"])
def test_nothing_is_added_removed_or_renamed_in_a_running_jobs_folder(ran, name):
    assert ran.ads[name]["ExitCode"] == 0


@pytest.mark.parametrize("name", ["short", "short after a slow input", "short without transfer"])
def test_a_job_of_two_seconds_has_its_figures(ran, name):
    assert_figures(ran.ads[name], SHORT)


def test_a_steady_jobs_totals_are_whole(ran):
    ad = ran.ads["steady"]
    assert_figures(ad, STEADY)
    assert ad["GPUsDetailUsage"]["Final"] is True
    assert ad["GPUsEnergyUsage"] == pytest.approx(30 * (IDLE_WATTS + 0.8 * BUSY_WATTS), rel=0.03)
    assert ad["GPUsIdleTimeUsage"] == pytest.approx(30 * 0.2, abs=0.6)


def test_memory_that_keeps_growing_is_followed_to_the_end(ran):
    assert_figures(ran.ads["growing"], GROWING)


def test_suspended_time_is_not_idle_time(ran):
    ad, detail = ran.ads["suspended"], ran.ads["suspended"]["GPUsDetailUsage"]
    assert (ad["GPUsAverageUsage"], ad["GPUsReasonUsage"]) == (pytest.approx(1, abs=0.05), None)
    # HTCondor counts in whole seconds.
    assert detail["Suspended"] == pytest.approx(ad["CumulativeSuspensionTime"], abs=2)
    assert ad["GPUsIdleTimeUsage"] < 0.7


def test_a_job_that_stops_itself_is_idle(ran):
    assert_figures(ran.ads["stops itself"], "8:0:0 8:1:10")


@pytest.mark.parametrize("name", PLANTS)
def test_a_job_that_spoils_its_file_loses_only_its_figures(ran, name):
    ad = ran.ads[name]
    assert ad["ExitCode"] == 0 and ran.pool.path("/sim/victim").read_text() == ""
    if ran.kind == "25-nested" or name == "gone":
        assert_figures(ad, "3:0:0 3:1:100")
    else:
        assert ad["GPUsReasonUsage"] is not None


def test_we_cause_no_collector_update(ran):
    slot = dynamic_slots(ran.pool)[ran.jobs["lasting"]]
    assert slot["UpdateSequenceNumber"] == ran.early["UpdateSequenceNumber"]


def test_a_running_job_shows_in_the_queue_and_after_an_update_in_its_slot(ran):
    pool, job = ran.pool, ran.jobs["lasting"]
    [queued] = pool.ads("condor_q", job)
    assert queued["GPUsAverageUsage"] == pytest.approx(0.6, abs=0.05)
    assert (queued["GPUsMemoryUsage"], queued["GPUsReasonUsage"]) == (2048, "stops-early")

    pool.run("condor_update_machine_ad", "/dev/stdin", input="Poked = true\n")
    slot = wait_for(lambda: (ad := dynamic_slots(pool)[job]).get("Poked") and ad, "the update")
    [device] = slot["GPUsStatus"]
    assert (device["Model"], device["Memory"], device["Health"]) == (A100["model"], 2048, "ok")
    assert device["Utilization"] == pytest.approx(0.6, abs=0.06)
    assert pool.run("condor_status", slot["Name"], "-af", "GPUsReasonUsage").stdout == "undefined\n"
    # As with the stock monitor, these cover the startd's whole life.
    assert slot["DeviceGPUsMemoryPeakUsage"] == 2048
    busy_seconds = slot["DeviceGPUsAverageUsage"] * (slot["MyCurrentTime"] - slot["DaemonStartTime"])
    assert busy_seconds == pytest.approx(0.6 * (slot["GPUsMonitorUpdated"] - slot["JobStart"]), rel=0.25)


def test_a_job_without_a_gpu_costs_the_startd_no_query(ran):
    def queries():
        return ran.pool.log("StartLog").count("Return from HandleReq <command_query_ads>")

    before = queries()
    first = ran.pool.submit("-d , 1:0:0", gpus=0, user="user2", count=4)
    ads = [ran.pool.history(first.replace(".0", f".{number}")) for number in range(4)]
    assert 0 < before == queries()
    assert not [name for ad in ads for name in ad if "GPUs" in name and name.endswith("Usage")]


def test_the_courier_runs_only_where_scratch_is_flat(ran):
    found = ran.pool.run("pgrep", "-U", "root", "-f", "courier.py", check=False).stdout.split()
    assert len(found) == (0 if ran.kind == "25-nested" else 1)
    assert ran.pool.run("condor_gpu_monitor", "diagnose").stdout.endswith("No fault found.\n")
