"""Jobs of every shape, at once, on each kind of pool."""

import json
import time
from types import SimpleNamespace

import pytest

from tests.released import attributes as released
from tests.support.known import assert_figures, average_of, seconds_of, tolerance
from tests.support.nvidia import A100, BUSY_WATTS, COUNTERS, H100, IDLE_WATTS, SM_PER_BUSY, T4
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

PLAIN = {
    "two seconds": "2:0.5:1000",
    "peak in the last two seconds": "5:0.3:100 2:0.9:4000",
    "late peak in a steady job": "24:0.4:500 2:0.4:9000",
    "late change of load": "20:0:700 8:1:700",
    "early peak": "2:0.8:6000 10:0.2:50",
    "steady": "24:0.5:300",
    "idle": "4:0:0",
    "graphics only": "-k 1 4:0.3:2048",
}
PROFILED, TWO_GPUS, STEADY = "7:0.8:3000", "6:1,0:1000,5000", "6:0.7:1500"
THREE_PHASES = "8:0:500 8:0.3:2000 10:1:6000"
BACK_TO_BACK = ["3:0.9:9000", "2:0.1:100", "3:0:0", "2:0.6:3000"]
H100_GPU, BACK_TO_BACK_GPU, BOARDS = 0, 1, [H100, T4] + [A100] * 18
ANY_A100 = {"require_gpus": "GlobalMemoryMb > 20000 && Capability < 9"}

SLOW_PLUGIN = """#!/bin/sh
[ $1 = -classad ] && echo 'PluginVersion = "1"
PluginType = "FileTransfer"
SupportedMethods = "slow"' && exit
sleep 5
case $1 in slow:*) echo data > "$2";; esac
"""
# Runs what a job asks for, as Docker's daemon does: outside the job's process tree.
BROKER = (
    "mkfifo -m 666 /sim/ask /sim/done; read gpus < /sim/ask; gpu_load -d $gpus "
    + STEADY
    + "; echo > /sim/done"
)
CHECKPOINTING = "if [ -e half ]; then exec gpu_load 4:0.9:1000; fi; gpu_load 4:0.3:7000; touch half; exit 85"


def prepare(pool):
    pool.write("/usr/bin/slow_plugin", SLOW_PLUGIN, 0o755)
    pool.path("/sim").chmod(0o777)


@pytest.fixture(scope="module", params=KINDS)
def ran(request):
    with Pool(request.param, BOARDS, "FILETRANSFER_PLUGINS = /usr/bin/slow_plugin", prepare=prepare) as pool:
        pool.wait_for_monitor()
        jobs = {name: pool.submit(load, **ANY_A100) for name, load in PLAIN.items()}
        jobs["three phases"] = pool.submit(THREE_PHASES, **ANY_A100)
        jobs["profiled"] = pool.submit(PROFILED, **pool.on(H100_GPU))
        jobs["two GPUs"] = pool.submit(TWO_GPUS, gpus=2, **ANY_A100)
        jobs["managed"] = pool.submit("-m 5000 4:0.5:1000", **ANY_A100)
        # As another user, or the schedd may run it on the claim of a GPU job that has ended.
        jobs["no GPU"] = pool.submit("-d , 3:0:0", gpus=0, user="user2")
        jobs["slow input"] = pool.submit(STEADY, transfer_input_files="slow://host/data", **ANY_A100)
        slow_output = {"transfer_output_files": "made", "transfer_output_remaps": '"made=slow://host/made"'}
        jobs["slow output"] = pool.submit(
            script=f"touch made; exec gpu_load {STEADY}", **slow_output, **ANY_A100
        )
        jobs["forged"] = pool.submit(
            STEADY, My_GPUsAverageUsage=9, My_GPUsSMAverageUsage=9, My_GPUsMemoryUsage=9, **ANY_A100
        )
        jobs["checkpointing"] = pool.submit(script=CHECKPOINTING, checkpoint_exit_code=85, **ANY_A100)
        jobs["detached"] = pool.submit(script=f"(setsid gpu_load {STEADY} &); sleep 6", **ANY_A100)
        for number, load in enumerate(BACK_TO_BACK):
            jobs[f"turn {number}"] = pool.submit(load, **pool.on(BACK_TO_BACK_GPU))
        pool.spawn("sh", "-c", BROKER, user="user1")
        wait_for(pool.path("/sim/done").exists, "the broker")
        jobs["brokered"] = pool.submit(
            script="echo $CUDA_VISIBLE_DEVICES > /sim/ask; read done < /sim/done", **ANY_A100
        )
        ads = {name: pool.history(job) for name, job in jobs.items()}
        listing = pool.shell(
            "condor_gpu_monitor configure --show gpu_jobs.cpf > /tmp/f; condor_history -wide -pr /tmp/f"
        )
        yield SimpleNamespace(pool=pool, kind=request.param, jobs=jobs, ads=ads, listing=listing)


@pytest.mark.parametrize("name", PLAIN)
def test_plain_job(ran, name):
    assert_figures(ran.ads[name], PLAIN[name])
    detail = ran.ads[name]["GPUsDetailUsage"]
    assert ran.ads[name]["GPUsCoverageUsage"] > 0.9
    assert (detail["Final"], detail["Seconds"]) == (True, pytest.approx(seconds_of(PLAIN[name]), abs=0.5))


@pytest.mark.parametrize("name", ["slow input", "slow output", "brokered", "detached", "forged"])
def test_only_the_run_itself_counts(ran, name):
    assert_figures(ran.ads[name], STEADY)
    assert 5.5 < ran.ads[name]["GPUsDetailUsage"]["Seconds"] < 6.7
    assert ran.ads[name]["GPUsSMAverageUsage"] is None


def test_the_hook_gets_through_on_every_pool_when_output_is_slow(ran):
    detail = ran.ads["slow output"]["GPUsDetailUsage"]
    assert detail["Final"] is True
    assert detail["Seconds"] == pytest.approx(6, abs=0.5)


def test_idle_gpu_is_zero_and_idle_since_the_start(ran):
    ad = ran.ads["idle"]
    assert (ad["GPUsAverageUsage"], ad["GPUsMemoryUsage"]) == (0, 0)
    assert ad["GPUsDetailUsage"]["IdleSince"] == pytest.approx(ad["GPUsDetailUsage"]["Start"], abs=0.3)
    assert "IdleSince" not in ran.ads["profiled"]["GPUsDetailUsage"]


def test_two_gpus_sum_their_averages_and_not_their_memory(ran):
    assert_figures(ran.ads["two GPUs"], TWO_GPUS, gpus=2)
    devices = ran.ads["two GPUs"]["GPUsDetailUsage"]["Devices"]
    assert [device["Id"] for device in devices] == ran.ads["two GPUs"]["AssignedGPUs"].split(",")
    assert [device["Memory"] for device in devices] == [1000, 5000]
    assert [device["Average"] for device in devices] == pytest.approx([1, 0], abs=tolerance(6))


def test_managed_memory_counts(ran):
    assert_figures(ran.ads["managed"], "4:0.5:1000", extra_memory=5000)


def test_counters_energy_and_idle_time(ran):
    ad, busy = ran.ads["profiled"], average_of(PROFILED)
    assert_figures(ad, PROFILED)
    for word, metric in {
        "SM": "sm_activity",
        "Occupancy": "sm_occupancy",
        "Tensor": "tensor_activity",
        "Bandwidth": "bandwidth",
    }.items():
        assert ad[f"GPUs{word}AverageUsage"] == pytest.approx(busy * SM_PER_BUSY * COUNTERS[metric], rel=0.1)
    detail = ad["GPUsDetailUsage"]
    assert detail["Seconds"] == pytest.approx(seconds_of(PROFILED), abs=0.5)
    assert ad["GPUsEnergyUsage"] == pytest.approx(
        (IDLE_WATTS + BUSY_WATTS * busy) * detail["Seconds"], rel=0.1
    )
    assert ad["GPUsIdleTimeUsage"] == pytest.approx((1 - busy) * detail["Seconds"], abs=0.5)
    assert ad["RecentGPUsUsage"] == ad["GPUsAverageUsage"]
    assert detail["Start"] == pytest.approx(ad["JobCurrentStartExecutingDate"], abs=2)
    expected = {"Model": H100["model"], "MemoryTotal": H100["memory"], "Share": 1, "Source": "nvml"}
    assert expected.items() <= detail["Devices"][0].items()


def test_self_checkpointing_job_is_one_run(ran):
    assert_figures(ran.ads["checkpointing"], "4:0.3:7000 4:0.9:1000")


@pytest.mark.parametrize("number", range(len(BACK_TO_BACK)))
def test_back_to_back_on_one_gpu(ran, number):
    assert_figures(ran.ads[f"turn {number}"], BACK_TO_BACK[number])


def test_those_jobs_shared_a_claim(ran):
    claims = {ran.ads[f"turn {number}"]["LastPublicClaimId"] for number in range(len(BACK_TO_BACK))}
    assert len(claims) < len(BACK_TO_BACK)


def test_job_without_a_gpu_gets_no_gpu_attribute(ran):
    assert ran.ads["no GPU"]["ExitCode"] == 0
    assert [name for name in ran.ads["no GPU"] if "GPUs" in name and name.endswith("Usage")] == []


def test_epoch_history_has_the_figures(ran):
    [epoch] = ran.pool.epochs(ran.jobs["profiled"])
    assert_figures(epoch, PROFILED)


def test_the_history_file_alone_shows_a_jobs_three_phases(ran):
    job, ad = ran.jobs["three phases"], ran.ads["three phases"]
    report = f"condor_gpu_monitor report job {job} --history-file $(condor_config_val HISTORY)"
    rows = json.loads(ran.pool.shell(f"{report} --timeline --json"))
    assert rows[0]["Start"] == ad["GPUsDetailUsage"]["Start"]
    # The last samples may still be in the driver when the starter reads.
    assert 23 < sum(row["Seconds"] for row in rows) < 27
    # A change of memory is seen up to 2 s late.
    for first, last, use, mib in (3, 7, 0, 500), (11, 15, 0.3, 2000), (19, 23, 1, 6000):
        assert [row["Average"] for row in rows[first:last]] == pytest.approx([use] * (last - first), abs=0.1)
        assert {row["Memory"] for row in rows[first:last]} == {mib}
    measured = [row for row in rows if row["Average"] is not None]
    busy, seconds = (
        sum(row["Average"] * row["Seconds"] for row in measured),
        sum(row["Seconds"] for row in measured),
    )
    assert busy / seconds == pytest.approx(ad["GPUsAverageUsage"], abs=0.002)
    assert "did nothing for the first" in ran.pool.shell(report)


def test_print_format(ran):
    rows = {line.split()[0]: line.split() for line in ran.listing.splitlines()}
    _, owner, gpus, _, average, _, peak, *_ = rows[ran.jobs["two GPUs"]]
    assert (owner, gpus, peak) == ("user1", "2", "5000")
    assert float(average) == pytest.approx(1, abs=0.2)
    assert rows[ran.jobs["no GPU"]][3:] == ["-"] * 6
    assert rows[ran.jobs["steady"]][9:] == []


def test_every_released_attribute_is_there(ran):
    job, slot = ran.ads["profiled"], ran.pool.slots(direct=True)[0]
    [h100] = [device for device in slot["GPUsStatus"] if device["Model"] == H100["model"]]
    for names, ad in (
        (released.JOB, job),
        (released.DETAIL, job["GPUsDetailUsage"]),
        (released.DEVICE, job["GPUsDetailUsage"]["Devices"][0]),
        (released.SLOT, slot),
        (released.STATUS, h100),
    ):
        assert names - ad.keys() == set()


def test_jobs_that_are_stopped_or_run_again(ran):
    pool, long = ran.pool, "600:0.8:5000"
    again = "[ -e /sim/ran$1 ] && exec gpu_load $2; touch /sim/ran$1; exec gpu_load " + long
    jobs = {name: pool.submit(long) for name in ("removed", "held")}
    jobs["evicted"] = pool.submit(script=again, arguments="1 4:0.2:300")
    jobs["brief rerun"] = pool.submit(script=again, arguments="2 0:0:0")
    for job in jobs.values():
        pool.wait_until_running(job)
    time.sleep(5)
    pool.run("condor_rm", jobs["removed"])
    pool.run("condor_hold", jobs["held"])
    pool.run("condor_vacate_job", jobs["evicted"], jobs["brief rerun"])
    held = wait_for(lambda: pool.epochs(jobs["held"]) and pool.ads("condor_q", jobs["held"])[0], "the hold")
    wait_for(
        lambda: pool.run("condor_reschedule") and not pool.ads("condor_q", jobs["evicted"]),
        "the rerun",
        120,
        every=2,
    )

    first, second = pool.history(jobs["evicted"]) and pool.epochs(jobs["evicted"])
    for ad in pool.history(jobs["removed"]), held, first:
        assert_figures(ad, "5:0.8:5000")
    for ad in second, pool.history(jobs["evicted"]):
        assert_figures(ad, "4:0.2:300")
    # A run too short for anyone to write to can only be told by its start.
    brief = pool.history(jobs["brief rerun"])
    if brief["GPUsMemoryUsage"] == 5000:
        assert brief["GPUsDetailUsage"]["Start"] < brief["JobCurrentStartDate"] - 4
        assert (
            "earlier run"
            in pool.run("condor_gpu_monitor", "diagnose", jobs["brief rerun"], check=False).stdout
        )
    else:
        assert not brief["GPUsAverageUsage"] and not brief["GPUsMemoryUsage"]


def test_the_monitor_met_no_fault(ran):
    assert [line for line in ran.pool.log("GPUMonitorLog").splitlines() if " start: " not in line] == []
    assert "Can't insert" not in ran.pool.log("StartLog")
