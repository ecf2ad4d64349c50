"""`report job` and its advice."""

import subprocess
import sys

import pytest

from condor_gpu_monitor.pool.ads.queries import Pool
from tests.pool.reports.ads import A100, HOUR, MARCH, T4, gpu, job, restarted, stock


def running(seconds, average, figures=None):
    detail = {"Seconds": figures or float(seconds), "Final": False}
    queued = {"JobStatus": 2, "ServerTime": MARCH + seconds, "RemoteWallClockTime": 0.0, "CompletionDate": 0}
    return job(1, gpus=[average], detail=detail, GPUsReasonUsage="stops-early", **queued)


def evicted(times, **attributes):
    """The ad of a job in the queue, each of whose runs of an hour ended in an eviction."""
    ended = {"JobStatus": 1, "LastJobStatus": 2, "LastVacateTime": MARCH + times * HOUR, "ExitCode": None}
    runs = [job(1, at=n, gpus=[0.9]) for n in range(times)]
    ad = {**restarted(*runs)[0], **ended, "CompletionDate": 0, **attributes}
    return {name: value for name, value in ad.items() if value is not None}


BUSY = {"gpus": [0.9]}
SEGFAULT = {"ExitBySignal": True, "ExitSignal": 11, "ExitCode": None}
ADVICE = {
    "fine": (job(1, **BUSY), {"fine": None}),
    "never used": (job(1, gpus=[gpu(0.0, Memory=0.0)]), {"never-used": "request_gpus = 0"}),
    "one never touched": (job(1, gpus=[0.9, 0.9, 0.0]), {"untouched-gpu": "request_gpus = 2"}),
    "starved": (job(1, gpus=[0.2], CpusUsage=2.0), {"starved": "request_cpus = 4"}),
    "waiting, but not for CPUs": (job(1, gpus=[0.2], CpusUsage=0.3), {"waiting": None}),
    "one thread of two CPUs": (job(1, gpus=[0.2], RemoteUserCpu=3500.0), {"waiting": None}),
    "CPUs that were full, but not in their last sample": (
        job(1, gpus=[0.2], CpusUsage=0.1, RemoteUserCpu=6000.0, RemoteSysCpu=1000.0),
        {"starved": "request_cpus = 4"},
    ),
    "fewer": (
        job(1, gpus=[gpu(0.3, number, T4, Memory=2000.0, MemoryTotal=15360.0) for number in range(4)]),
        {"fewer-gpus": "request_gpus = 2", "starved": "request_cpus = 4"},
    ),
    "not fewer than its memory needs": (
        job(1, gpus=[gpu(0.3, number, Memory=70000.0) for number in range(2)]),
        {"starved": "request_cpus = 4"},
    ),
    "a slice would do": (
        job(1, gpus=[gpu(0.9, Memory=5000.0)], GPUsSMAverageUsage=0.1),
        {"small-kernels": None, "smaller-gpu": "gpus_minimum_memory = 6144MB"},
    ),
    "little memory but much work": (job(1, gpus=[gpu(0.95, Memory=5000.0)]), {"fine": None}),
    "full": (job(1, gpus=[gpu(0.9, Memory=80000.0)]), {"memory-full": None}),
    "ten minutes of work, then hours of none": (
        job(1, hours=20, gpus=[1 / 120], detail={"IdleSince": MARCH + 600}),
        {"went-idle": "allowed_execute_duration = 900"},
    ),
    "transfer": (job(1, hours=2, transfer=1, **BUSY), {"slow-transfer": None}),
    "steady after its last update, which is no transfer": (
        job(1, detail={"Seconds": 8.0, "Final": False}, **BUSY),
        {"fine": None},
    ),
    "nor a short run": (
        job(1, gpus=[0.0], detail={"Seconds": 8.0, "Final": False}),
        {"never-used": "request_gpus = 0"},
    ),
    "errors": (job(1, GPUsErrorsUsage="Xid 48", **BUSY), {"gpu-errors": None, "fine": None}),
    "hot": (job(1, gpus=[gpu(0.9, Throttled={"Heat": 0.3})]), {"gpu-throttled": None, "fine": None}),
    "warm for a moment": (job(1, gpus=[gpu(0.9, Throttled={"Heat": 0.01})]), {"fine": None}),
    "at its power limit": (job(1, gpus=[gpu(0.9, Throttled={"PowerCap": 1.0})]), {"fine": None}),
    "throttled by an edit": (job(1, gpus=[gpu(0.9, Throttled={"Heat": "very"})]), {"fine": None}),
    "unmeasured": (job(1, gpus=[None], GPUsReasonUsage="no-counters"), {"unmeasured": None}),
    "doubtful": (job(1, gpus=[0.0], GPUsReasonUsage="bad-values"), {"unmeasured": None}),
    "hardly measured": (
        job(1, gpus=[0.0], GPUsReasonUsage="partial", GPUsCoverageUsage=0.01),
        {"unmeasured": None},
    ),
    "mostly measured": (job(1, GPUsReasonUsage="partial", GPUsCoverageUsage=0.9, **BUSY), {"fine": None}),
    "impossible": (stock(1, 53.67), {"unmeasured": None}),
    "not asked for": (
        job(1, gpus=[0.0], RequestGPUs=None),
        {"not-requested": "requirements = (TARGET.GPUs ?: 0) == 0"},
    ),
    "short": (job(1, hours=0.01, gpus=[0.0]), {"never-used": "request_gpus = 0", "short-run": None}),
    "only just begun": (running(60, 0.0), {"starting": None}),
    "running, with its figures far behind": (running(HOUR, 0.0, figures=8.0), {"starting": None}),
    "running, with no figures yet": (running(60, None), {"starting": None}),
    "running for long": (running(HOUR, 0.0), {"never-used": "request_gpus = 0"}),
    "figures that stop early": (
        job(1, gpus=[0.0], detail={"Seconds": 8.0, "Final": False}, GPUsReasonUsage="stops-early"),
        {"unmeasured": None},
    ),
    "on another GPU": (job(1, gpus=[0.0], GPUsReasonUsage="wrong-gpu"), {"wrong-gpu": None}),
    "a crash before any work": (job(1, hours=9 / HOUR, gpus=[0.0], **SEGFAULT), {"crashed": None}),
    "a crash after hours of none": (job(1, gpus=[0.0], **SEGFAULT), {"crashed": None, "never-used": None}),
    "an exit code": (job(1, ExitCode=1, **BUSY), {"failed": None}),
    "the exit code that means success": (job(1, ExitCode=1, JobSuccessExitCode=1, **BUSY), {"fine": None}),
    "a failure with full memory": (
        job(1, gpus=[gpu(0.9, Memory=0.96 * 81920)], ExitCode=1),
        {"failed": None, "out-of-memory": None},
    ),
    "evicted": (evicted(1), {"evicted": None}),
    "evicted often": (evicted(3), {"evicted": None, "checkpoint": "checkpoint_exit_code = 85"}),
    "evicted often, with rare checkpoints": (
        evicted(3, SuccessCheckpointExitCode=85, CommittedTime=600),
        {"evicted": None, "checkpoint": None},
    ),
    "removed": (job(1, JobStatus=3, **BUSY), {"removed": None}),
    "held": (
        job(1, gpus=[0.0], JobStatus=5, ExitCode=None),
        {"held": None, "never-used": "request_gpus = 0"},
    ),
    "a fourth GPU at 2%": (job(1, gpus=[0.9, 0.9, 0.9, 0.02]), {"untouched-gpu": "request_gpus = 3"}),
    "given four for one": (job(1, gpus=[0.9, 0, 0, 0], RequestGPUs=1), {"surplus": None, "fine": None}),
    "given four for one, by the stock monitor": (
        stock(1, 0.9, gpus=[0] * 4, RequestGPUs=1),
        {"surplus": None, "fine": None},
    ),
    "given four for two, of which it used one": (
        job(1, gpus=[0.9, 0, 0, 0], RequestGPUs=2),
        {"surplus": None, "untouched-gpu": "request_gpus = 1"},
    ),
    "both shares of one GPU": (job(1, RequestGPUs=2, GpusProvisioned=2, **BUSY), {"fine": None}),
    "routed": (job(1, RoutedToJobId="2.0"), {"set-aside": None}),
    "no GPU": (job(1, gpus=[]), {"no-run": None}),
}


@pytest.mark.parametrize("case", ADVICE)
def test_advice(command, case):
    ad, expected = ADVICE[case]
    assert {
        item["Code"]: item["Submit"] for item in command.report("job 1", [ad], "-json").json["Advice"]
    } == expected
    text = command.report("job 1.0", [ad]).out
    assert all(setting in text for setting in expected.values() if setting)


def words(command, *ads):
    return " ".join(command.report("job 1.0", list(ads)).out.split())


def test_a_job_is_told_how_it_ended_and_what_that_lost(command):
    crashed = words(command, job(1, hours=10, **SEGFAULT))
    assert "crashed with signal 11 (SIGSEGV) after 10h" in crashed and "completed" not in crashed
    assert "exit code 1 after 1h. The 2.00 GPU-hours" in words(command, job(1, gpus=[0.9] * 2, ExitCode=1))
    saved = words(command, evicted(4, CommittedTime=HOUR))
    assert "evicted 4 times" in saved and "3.00 GPU-hours is lost, and checkpoints kept 1.00" in saved


def test_a_job_that_ran_out_of_memory_is_told_the_larger_gpus(command):
    full = job(1, gpus=[gpu(0.9, 1, T4, Memory=15000.0, MemoryTotal=15360.0)], ExitCode=1)
    assert "No GPU in these files is larger" in words(command, full)
    text = words(command, full, job(2))
    assert f"{A100} (81,920 MiB)" in text and "gpus_minimum_memory = 18432MB" in text


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"GPUsMinMemory": 100000}, "too little memory"),
        ({"GPUsMinMemory": 30000, "RequestGPUs": 2}, "too few in one slot"),
        ({"GPUsMinCapability": 9.0}, "its capability is 8"),
        ({"RequestCpus": 64}, "too few CPUs"),
        ({"GPUsMinMemory": 30000}, None),
    ],
)
def test_a_waiting_job_is_told_why_it_matches_no_gpu(command, monkeypatch, request_, cause):
    kinds = {"G1": (A100, 81051, 8.0), "G2": (T4, 14912, 7.5)}
    gpus = [dict(zip(("Id", "DeviceName", "GlobalMemoryMb", "Capability"), (it, *kinds[it]))) for it in kinds]
    slot = {"name": "slot1@a", "assignedgpus": "G1,G2", "availablegpus": gpus, "totalslotcpus": 32}
    monkeypatch.setattr(Pool, "collector_slots", lambda *_: [slot])
    waiting = {"ClusterId": 1, "ProcId": 0, "JobStatus": 1, "RequestGPUs": 1, **request_}
    [advice] = command.report("job 1.0 --json --pool cm", [waiting]).json["Advice"]
    assert advice["Code"] == ("no-match" if cause else "no-run") and (cause or "yet to run") in advice["Text"]


def test_both_shares_of_a_gpu_are_that_gpu(command):
    report = command.report("job 1 --json", [job(1, RequestGPUs=2, GpusProvisioned=2, **BUSY)]).json
    assert (report["Utilization"], report["GPUHoursAllocated"], report["GPUHoursIdle"]) == (0.9, 1, 0.1)


@pytest.mark.parametrize("word", ["1.", "1.0.", "(001.000.000)", "1.0 --owner User1@example.org"])
def test_an_id_as_it_is_pasted(command, word):
    report = command.report(f"job {word} --json", [job(1), job(2)]).json
    assert (report["JobId"], report["ClusterId"], report["ProcId"]) == ("1.0", 1, 0)


@pytest.mark.node
def test_one_job_s_report_and_the_pool_s_do_not_load_duckdb(command):
    run = "main(['report', 'job', '1.0', '--history-file', 'history']); main(['report', 'pool'])"
    code = f"import sys; from condor_gpu_monitor.cli.main import main; {run}; print('duckdb' in sys.modules)"
    command.file([job(1)])
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Advice" in out and out.endswith("False\n")


def test_facts_bars_gpus_and_runs(command):
    first = job(7, hours=2, gpus=[1.0, 1.0], LastRemoteHost="slot1@node2")
    history, epochs = restarted(
        first, job(7, at=3, gpus=[0.8, gpu(0.2, 1, Memory=40960.0)], JobBatchName="sweep")
    )
    ads = [job(6), history, *epochs]
    report = command.report("job 7.0", ads, "--json").json
    assert (report["Name"], report["Status"], report["Utilization"], report["Memory"]) == (
        "sweep",
        "completed",
        0.5,
        40960,
    )
    assert (report["GPUHoursAllocated"], report["GPUHoursUsed"]) == (6, 5)
    assert [device["Utilization"] for device in report["Devices"]] == [0.8, 0.2]
    runs = [(run["Machine"], run["Seconds"], run["Utilization"], run["Memory"]) for run in report["Runs"]]
    assert runs == [("node2", 2 * HOUR, 1, 40000), ("node1", HOUR, 0.5, 40960)]
    assert f"GPU use      [{'#' * 15}{'.' * 15}] 50%" in command.report("job 7.0", ads).out


def test_a_throttled_run_is_told_the_cause_and_the_clock(command):
    hot = {"Looks": 140, "Heat": 0.4, "PowerBrake": 0.0, "PowerCap": 0.25, "Clock": 705, "MaxClock": 1410}
    ad = job(1, gpus=[gpu(0.9, Throttled={"PowerCap": 1.0}), gpu(0.9, 1, Throttled=hot), gpu(0.9, 2)])
    text = " ".join(command.report("job 1", [ad]).out.split())
    assert "GPU-00000001, by heat for 40% and by its power limit for 25% of the run" in text
    assert "Heat slowed GPU-00000001 for 40% of the run, to 705 of its 1410 MHz" in text
    assert [gpu["Throttled"] for gpu in command.report("job 1", [ad], "--json").json["Devices"]][1:] == [
        hot,
        None,
    ]


def test_energy_says_when_it_is_of_a_part_of_the_run(command):
    ad = job(1, hours=2, transfer=1, detail={"Seconds": 600.0, "Final": False}, GPUsEnergyUsage=3.6e5)
    assert command.report("job 1", [ad], "--json").json["SecondsAfterUpdate"] == 3000
    assert "0.1 kWh in the first 10m of the latest run" in command.report("job 1", [ad]).out


def test_an_earlier_run_s_figures_are_not_shown(command):
    first = job(7, gpus=[0.9])
    history, _ = restarted(
        first, job(7, at=2, **{name: first[name] for name in first if name.endswith("Usage")})
    )
    report = command.report("job 7", [history], "--json").json
    assert (report["Utilization"], report["Memory"], report["Reason"]) == (None, None, "left-over")


def test_ids(command):
    ads = [job(1), job(1, "user2", GlobalJobId="ap2#1.0#5")]
    assert "give one of ap1#1.0#" in command.report("job 1.0", ads).err
    assert command.report("job ap2#1.0#5", ads, "--json").json["Owner"] == "user2"
    assert command.report("job 1.0", ads, "--json", "-name", "ap2").json["Owner"] == "user2"
    assert "job 2.0 is not in history" in command.report("job 2", ads).err
    assert "is not a job id" in command.report("job 1||true", ads).err


def test_figures_with_no_detail_yet_are_not_the_stock_monitor_s(command):
    ad = job(1, GPUsDetailUsage=None, GPUsReasonUsage="not-measured")
    assert command.report("job 1", [ad], "--json").json["Monitor"] == "ours"


ODD = [None, "text", -1, 1e300, True, [1], {"A": 1}]


@pytest.mark.parametrize("value", ODD)
def test_no_value_that_an_owner_can_edit_in_breaks_a_report(command, value):
    whole = job(
        1,
        gpus=[gpu(0.5, Profile="1g.10gb", SMAverage=0.1)],
        CpusUsage=1.0,
        GPUsEnergyUsage=5.0,
        EpochAdType="EPOCH",
    )
    detail = whole["GPUsDetailUsage"]
    variants = [
        {**whole, name: value} for name in whole if name not in ("ClusterId", "ProcId", "GlobalJobId")
    ]
    variants += [{**whole, "GPUsDetailUsage": {**detail, name: value}} for name in detail]
    for name in detail["Devices"][0]:
        variants.append(
            {**whole, "GPUsDetailUsage": {**detail, "Devices": [{**detail["Devices"][0], name: value}]}}
        )
    ads = [{**ad, "ClusterId": n, "GlobalJobId": f"ap1#{n}.0#1"} for n, ad in enumerate(variants, 1)]
    rates = command.file("Model,PerHour,PerKWh\n*,1,1\n", "rates.csv")
    assert command.report("html", ads, "--rates", rates, "--allow-partial").code == 0
    for ad in ads:
        result = command.report(f"job {ad['ClusterId']}", [ad])
        assert "Advice" in result.out or "is not in history" in result.err
