"""`report job` on a cluster, a DAG or a batch."""

import csv

import pytest
from pytest import approx

from condor_gpu_monitor.pool.reports.job import selection
from condor_gpu_monitor.pool.reports.job.request import KnownGpus, Request, offers_of
from tests.pool.reports.ads import A100, HOURS, MARCH, T4, gpu, job, restarted
from tests.pool.reports.timelines import timed

WAITING = {"JobStatus": 1, "JobStartDate": None, "JobCurrentStartDate": None, "RemoteWallClockTime": 0.0}
NO_FIGURES = dict.fromkeys(["GPUsAverageUsage", "GPUsMemoryUsage", "GPUsDetailUsage", "GpusProvisioned"])


def cluster(*jobs, number=5, **common):
    return [
        job(number, ProcId=proc, GlobalJobId=f"ap1#{number}.{proc}#{MARCH}", **{**common, **options})
        for proc, options in enumerate(jobs)
    ]


def using(use, memory=4000.0, **more):
    return {"gpus": [gpu(use, Memory=memory)], **more}


def dagman(number, **more):
    return job(number, gpus=[], JobUniverse=7, Cmd="/usr/bin/condor_dagman", **more)


def node(number, dag, name, **more):
    return job(number, DAGManJobId=dag, DAGNodeName=name, **more)


def sweep(command, word, ads, *options):
    return command("report", "job", word, *options, "--json", "--history-file", command.file(ads)).json[
        "Sweep"
    ]


def ids(summary):
    return [row["JobId"] for row in summary["Jobs"]]


def test_the_spread_the_hours_and_who_stands_out(command):
    usual = [using(0.7 + n / 100, 4000.0 + 100 * n) for n in range(8)]
    odd = using(0.0, 0.0), using(0.2), using(0.9, 30000.0), using(None, GPUsReasonUsage="no-counters")
    ads = cluster(*usual, *odd, {**WAITING, **NO_FIGURES})
    summary = sweep(command, 5, [*ads, job(6, gpus=[0.0])])
    assert summary["Statuses"] == {"completed": 12, "idle": 1}
    assert [summary[field] for field in HOURS] == approx([12, 6.98, 4.02, 1])
    assert [summary[field] for field in HOURS] == approx(
        command.report("usage", ads, "--json").by("Owner")["user1"]
    )
    assert summary["UtilizationSpread"] == {
        "Jobs": 11,
        "Min": 0,
        "P10": 0.2,
        "Median": 0.73,
        "P90": 0.77,
        "Max": 0.9,
    }
    assert (summary["MemorySpread"]["Median"], summary["MemorySpread"]["Max"]) == (4250, 30000)
    assert {row["JobId"]: row["StandsOut"] for row in summary["Jobs"] if row["StandsOut"]} == {
        "5.8": ["never-used", "much-idle"],
        "5.9": ["low-use"],
        "5.10": ["high-memory"],
    }
    text = command.report("job 5", ads).out
    assert "4.02 GPU-hours, 37% of those" in text and "gpus_minimum_memory = 36864MB" in text
    rows = list(csv.DictReader(command.report("job 5 --csv", ads).out.splitlines()))
    assert [rows[10][field] for field in ("JobId", "ClusterId", "ProcId")] == ["5.10", "5", "10"]
    assert [row["Utilization"] for row in rows[9:]] == ["0.2", "0.9", "", ""]


def test_a_script_that_gives_a_cluster_still_gets_its_first_job(command):
    ads = cluster(using(0.9), using(0.1))
    whole, first = (command.report(f"job {word} --json", ads[::-1]).json for word in ("5", "5.0"))
    assert whole.pop("Sweep")["Count"] == 2 and whole == first
    assert command.report("job 5 --json", ads[:1]).json == first
    assert "only job 5.0, the first of 2" in command.report("html 5", ads).err


UNMEASURED = using(None, GPUsReasonUsage="no-counters")
REQUESTS = {
    "a second GPU that none touched": ([{"gpus": [0.9, 0.0]}] * 2, (1, 48128, 2)),
    "one job that used both": ([{"gpus": [0.9, 0.0]}, {"gpus": [0.9, 0.8]}], (2, 48128, 2)),
    "none used a GPU": ([using(0.0)] * 2, (0, None, 2)),
    "none used a GPU, as far as is known": ([using(0.0), UNMEASURED], (1, 5120, 2)),
    "a little work in a long run": (
        [using(1 / 120, hours=20, detail={"IdleSince": MARCH + 600})] * 2,
        (1, 5120, 2),
    ),
    "starved": ([using(0.2, CpusUsage=1.9), using(0.9, CpusUsage=1.0)], (1, 5120, 4)),
    "waiting with idle CPUs": ([using(0.2, CpusUsage=0.1)] * 2, (1, 5120, 2)),
    "waiting with CPUs unknown": ([using(0.2)] * 2, (1, 5120, 2)),
    "busy with full CPUs": ([using(0.9, CpusUsage=2.0)] * 2, (1, 5120, 2)),
    "too many CPUs": ([using(0.9, RequestCpus=16, RemoteUserCpu=3600.0 * n) for n in (1, 3)], (1, 5120, 4)),
    "a margin that its own GPU lacks": ([using(0.9, 70000.0)] * 2, (1, 77824, 2)),
    "a full GPU": ([using(0.9, 80000.0)] * 2, (1, 80000, 2)),
    "a peak beyond its GPU": ([using(0.9), using(0.9, GPUsMemoryUsage=1e6)], (1, 5120, 2)),
    "a larger job that has yet to run": (
        [using(0.9), {**WAITING, **NO_FIGURES, "RequestGPUs": 4, "RequestCpus": 8, "GPUsMinMemory": 30000}],
        (4, 30000, 8),
    ),
    "a job that was given four GPUs, and used them": (
        [{"gpus": [0.9] * 4, "RequestGPUs": 1}, using(0.9)],
        (1, 48128, 2),
    ),
    "three GPUs at work and a fourth at 2%": ([{"gpus": [0.9, 0.9, 0.9, 0.02]}] * 2, (3, 48128, 2)),
    "both shares of a GPU": ([using(0.9, RequestGPUs=2, GpusProvisioned=2)] * 2, (2, 5120, 2)),
    "crashes before any work": (
        [using(0.0, hours=0.01, ExitBySignal=True, ExitSignal=11)] * 2,
        (None, None, None),
    ),
    "nothing measured": ([UNMEASURED] * 2, (None, None, None)),
}


@pytest.mark.parametrize("case", REQUESTS)
def test_the_request_fits_them_all(command, case):
    jobs, expected = REQUESTS[case]
    summary = sweep(command, 5, cluster(*jobs))
    assert (summary["RequestGpus"], summary["GPUsMinMemory"], summary["RequestCpus"]) == expected
    assert ("starved" in [advice["Code"] for advice in summary["Advice"]]) == (case == "starved")


def test_a_slow_start_is_not_starvation_and_a_short_spell_is_work(command):
    late = timed(1, (20, 0.0, 500), (10, 0.9, 4000), JobBatchName="a", CpusUsage=2.0)
    brief = timed(1, (30, 0.0, 500), (1, 0.6, 4000), (30, 0.0, 500), JobBatchName="a")
    for ad in late, brief:
        summary = sweep(command, "a", [ad])
        assert (summary["RequestGpus"], summary["RequestCpus"]) == (1, 2)
        assert summary["Advice"][0]["Code"] == "idle-spells"


@pytest.mark.parametrize(("phases", "cpus"), [([(20, 0.0, 500), (10, 0.9, 500)], 2), ([(30, 0.3, 500)], 4)])
def test_only_starvation_raises_the_cpus(command, phases, cpus):
    ads = [timed(n, *phases, JobBatchName="a", CpusUsage=2.0) for n in range(1, 5)]
    assert sweep(command, "a", ads)["RequestCpus"] == cpus


def test_gpus_beyond_the_request_are_not_held_against_a_job(command):
    summary = sweep(
        command, 5, cluster({"gpus": [0.9, 0, 0, 0], "RequestGPUs": 1}, *[using(0.9, 40000.0)] * 3)
    )
    assert (summary["RequestGpus"], summary["GPUHoursSurplus"]) == (1, 3)
    assert [it["Code"] for it in summary["Advice"]] == ["surplus", "memory"]
    assert not any(row["StandsOut"] for row in summary["Jobs"])


def test_failures_and_evictions_are_counted(command):
    crashed, evicted = (
        {"ExitBySignal": True, "ExitSignal": 11},
        {"JobStatus": 1, "LastVacateTime": MARCH + 3600},
    )
    ads = cluster(using(0.9), using(0.9, 80000.0, ExitCode=1), using(0.0, **crashed), using(0.9, **evicted))
    summary = sweep(command, 5, ads)
    assert (summary["Failed"], summary["GPUHoursLost"]) == (2, 1)
    assert [row["Outcome"] for row in summary["Jobs"]] == ["completed", "failed", "failed", "evicted"]
    assert [it["Code"] for it in summary["Advice"]] == ["failed", "out-of-memory", "memory-full"]
    assert "4 (1 completed, 1 idle, 2 failed)" in command.report("job 5", ads).out


def test_an_earlier_run_s_hours_and_peak_count_once(command):
    history, epochs = restarted(job(5, **using(1.0, 20000.0)), job(5, at=2, **using(0.5)))
    other = cluster({}, using(0.5))[1]
    summary = sweep(command, 5, [history, *epochs, history, other])
    assert (summary["Count"], summary["Runs"], summary["GPUHoursUsed"]) == (2, 3, 2)
    assert summary["GPUsMinMemory"] == 24576


TREE = [
    node(14, 13, "deep"),
    node(15, 13, "tidy", gpus=[]),
    dagman(13, DAGManJobId=12, DAGNodeName="inner"),
    node(16, 12, "flaky", ExitCode=1, hours=2),
    node(17, 12, "flaky"),
    dagman(12, DAGManJobId=10, DAGNodeName="middle"),
    node(11, 10, "flaky"),
    node(18, 10, "forged", owner="user2"),
    node(21, 20, "another DAG's"),
    node(14, 13, "another schedd's", GlobalJobId="ap2#14.0#1"),
    dagman(10),
]


@pytest.mark.parametrize("order", [1, -1])
def test_a_dag_has_its_sub_dags_and_retries(command, order):
    summary = sweep(command, 10, TREE[::order])
    assert ids(summary) == ["11.0", "14.0", "15.0", "16.0", "17.0"]
    assert [summary[field] for field in ("Kind", "DAGs", "WithoutGPUs", "GPUHoursAllocated")] == [
        "dag",
        3,
        1,
        5,
    ]
    assert (summary["Retried"], summary["GPUHoursRetried"], summary["Failed"]) == (1, 2, 1)
    assert ids(sweep(command, 12, TREE[::order])) == ["14.0", "15.0", "16.0", "17.0"]
    assert "give 10 for the DAG's jobs" in command.report("job 10.0", TREE).err


def test_a_dag_that_still_runs_is_not_in_the_history(command):
    ads = [node(11, 10, "a", JobBatchId="10.0"), node(13, 12, "b", JobBatchId="10.0")]
    assert ids(sweep(command, 10, ads)) == ["11.0", "13.0"]


def test_dags_that_name_each_other_end(command):
    ads = [dagman(10, DAGManJobId=11), dagman(11, DAGManJobId=10), node(12, 11, "a")]
    assert ids(sweep(command, 10, ads)) == ["12.0"]


def test_a_dag_s_file_names_its_rescue_runs_too(command):
    first, rescue = {"JobBatchName": "my.dag+10"}, {"JobBatchName": "my.dag+20"}
    ads = [
        *(dagman(10, ExitCode=1, DAG_NodesDone=1, **first), node(11, 10, "a", **first)),
        *(node(12, 10, "b", ExitCode=1, **first), dagman(20, DAG_NodesDone=2, **rescue)),
        *(node(21, 20, "b", **rescue), job(30, JobBatchName="my.dag+30")),
    ]
    assert ids(sweep(command, "my.dag", ads)) == ["11.0", "12.0", "21.0"]
    assert ids(sweep(command, "my.dag+20", ads)) == ["21.0"]
    assert all("give the name 'my.dag'" in command.report(f"job {dag}", ads).err for dag in (10, 20))


@pytest.mark.parametrize("name", ['a" || true || "', "Größe 1", "x\x1b[2J", ".*", "=1+1"])
def test_a_batch_name_is_only_text(command, name):
    ads = [job(1, JobBatchName=name), job(2, JobBatchName=name), job(3, JobBatchName="other+1")]
    assert ids(sweep(command, name, ads)) == ["1.0", "2.0"]
    assert "\x1b" not in command("report", "job", name, "--history-file", "history").out


def test_a_batch_name_that_looks_like_an_id(command):
    assert ids(sweep(command, "--batch=2", [job(1, JobBatchName="2"), job(2)])) == ["1.0"]


def test_two_owners_batches_of_one_name_stay_apart(command, monkeypatch):
    ads = [job(1, JobBatchName="test"), job(2, "user2", JobBatchName="test")]
    monkeypatch.setattr(selection, "person", lambda: "root")
    assert "--owner with one of user1, user2" in command.report("job test", ads).err
    assert ids(sweep(command, "test", ads, "--owner=user2")) == ["2.0"]
    monkeypatch.setattr(selection, "person", lambda: "user1")
    assert ids(sweep(command, "test", ads)) == ["1.0"]


def test_two_schedds_clusters_of_one_number_stay_apart(command):
    ads = [*cluster({}, {}), job(5, GlobalJobId="ap2#5.0#1")]
    assert "give one of ap1#5, ap2#5" in command.report("job 5", ads).err
    assert ids(sweep(command, "ap1#5", ads)) == ["5.0", "5.1"]


def test_missing_and_mirrored_jobs_are_told(command):
    result = command.report("job 5 --json", cluster({}, {}, {"RoutedToJobId": "6.0"}, TotalSubmitProcs=9))
    assert result.json["Sweep"]["GPUHoursAllocated"] == 2
    assert "only 3 of the 9 jobs" in result.err and "(routed)" in result.err


def test_files_say_which_gpus_have_the_memory(command):
    small = job(6, gpus=[gpu(0.5, 1, T4, Memory=100.0, MemoryTotal=15360.0)])
    summary = sweep(command, 5, [*cluster(using(0.9, 14000.0), using(0.9)), small])
    assert [(kind["Model"], kind["Matching"]) for kind in summary["Matches"]] == [(T4, 0), (A100, 1)]


def test_a_request_matches_by_memory_count_and_cpus():
    def described(model, memory, *names):
        return [{"Id": name, "DeviceName": model, "GlobalMemoryMb": memory} for name in names]

    def slot(name, assigned, available, cpus=32, **more):
        return {
            "name": name,
            "assignedgpus": assigned,
            "availablegpus": available,
            "totalslotcpus": cpus,
            **more,
        }

    slots = [
        slot(
            "slot1@a",
            "G1,G2,G3,G4",
            described(A100, 81051, "G1") + described(T4, 14912, "G3"),
            offlinegpus="G4",
        ),
        slot("slot1_1@a", "G2", described(A100, 81051, "G2"), 1, dynamicslot=True),
        slot("slot2@a", "G1,G2", described(A100, 81051, "G1", "G2"), backfillslot=True),
        slot("slot1@b", "G1", described(A100, 81051, "G1")),
        slot("slot1@c", "G1,G2", None, 2, gpus_devicename="L40", gpus_globalmemorymb=45000),
    ]
    assert [
        tuple(row.values()) for row in KnownGpus(offers_of(slots), "pool").matches(Request(2, 20000, 4))
    ] == [
        (T4, 14912, 1, 0, "too little memory"),
        ("L40", 45000, 2, 0, "too few CPUs in the slot"),
        (A100, 81051, 3, 2, "too few in one slot"),
    ]


@pytest.mark.parametrize("value", ["text", -1, 1e300, True, [1], {"A": 1}])
def test_no_value_that_an_owner_can_edit_in_breaks_a_sweep(command, value):
    more = [*selection.SELECTION_ATTRIBUTES, "CpusUsage", "RemoteUserCpu", "GPUsMinMemory", "GPUsErrorsUsage"]
    names = sorted({*job(1), *more} - {"ClusterId", "ProcId", "GlobalJobId", "Owner", "DAGManJobId"})
    ads = [{**node(n, 1, "a"), name: value} for n, name in enumerate(names, 2)]
    manager = dagman(1, **dict.fromkeys(["DAG_NodesDone", "TotalSubmitProcs", "JobBatchName"], value))
    assert "Submit lines" in command.report("job 1", [manager, *ads]).out
