"""A real DAG with a sub-DAG, summed up and watched, with and without leave to read the startd."""

import json
from types import SimpleNamespace

import pytest
from pytest import approx

from tests.pool.reports.test_job import ADVICE
from tests.support.nvidia import A100, T4
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

CONFIG = """
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
SUBMIT_REQUEST_MISSING_UNITS = error
JOB_DEFAULT_REQUESTMEMORY = 64MB
JOB_DEFAULT_REQUESTDISK = 100MB
GPU_MONITOR_IDLE_MARK_AFTER = 5
STARTER_UPDATE_INTERVAL = 5
UPDATE_INTERVAL = 10
"""
FILES = {
    "node.sub": "executable = /sim/bin/gpu_load\ntransfer_executable = false\nshould_transfer_files = yes\n"
    "arguments = $(load)\nrequest_gpus = 1\ngpus_minimum_memory = 40GB\nqueue\n",
    "outer.dag": 'JOB busy node.sub\nVARS busy load="10:0.9:3000"\nSUBDAG EXTERNAL sub inner.dag\n',
    # Its own batch id leaves only DAGManJobId to find it by.
    "inner.dag": 'JOB large node.sub\nVARS large load="10:0.6:20000" batch_id="mine"\n'
    'JOB broken node.sub\nVARS broken load="-d 99 1:0:0"\nRETRY broken 1\n',
}
NAME = 'a\\b" || é'


# The unit tests show that these are the lines that a job is advised.
ADVISED_LINES = {line for _, advice in ADVICE.values() for line in advice.values() if line}
ATTRIBUTES = {
    "request_gpus": "RequestGPUs",
    "request_cpus": "RequestCpus",
    "gpus_minimum_memory": "GPUsMinMemory",
    "allowed_execute_duration": "AllowedExecuteDuration",
    "checkpoint_exit_code": "SuccessCheckpointExitCode",
    "requirements": "Requirements",
}


def dry_run(pool, line):
    """What condor_submit prints for a GPU job whose submit file ends with the line."""
    pool.write("/home/user1/advised.sub", f"executable = /bin/true\nrequest_gpus = 1\n{line}\nqueue\n")
    return pool.run("condor_submit", "-dry-run", "-", "advised.sub", user="user1", check=False)


def prepare(pool):
    for name, text in FILES.items():
        pool.write(f"/home/user1/{name}", text)
    pool.run("condor_gpu_monitor", "configure", "--with", "idle-hold")


@pytest.fixture(scope="module", params=["23.9", "25-nested"])
def seen(request):
    with Pool(request.param, [T4, T4, *[A100] * 3], CONFIG, prepare=prepare) as pool:

        def report(*words, user="user1"):
            return pool.run("condor_gpu_monitor", "report", "job", *words, user=user, timeout=180).stdout

        def user2_s_jobs(*sources):
            rows = json.loads(report("--json", user="user2"))
            return all(row["Source"] in sources for row in rows) and rows[0]["IdleSeconds"] and rows

        seen = SimpleNamespace()
        pool.run("condor_submit_dag", "outer.dag", user="user1")
        t4 = {"require_gpus": 'DeviceName == "Tesla T4"', "user": "user2", "batch_name": NAME}
        seen.jobs = pool.submit("900:0:2048", **t4), pool.submit("900:0.8:1024", **t4)
        seen.watched = report("1", "--watch", "--interval", "2")
        pool.history("1.0")
        seen.dag, seen.by_name = (json.loads(report(word, "--json"))["Sweep"] for word in ("1", "outer.dag"))
        seen.from_file = json.loads(report("1", "--json", "--history-file", "/var/spool/condor/history"))[
            "Sweep"
        ]
        seen.batch = json.loads(report(NAME, "--json"))["Sweep"]
        seen.direct = wait_for(
            lambda: (rows := user2_s_jobs("startd")) and rows[0]["Marked"] and rows, report, 60, every=1
        )

        crashed, unmatched = (
            pool.submit(script="kill -SEGV $$"),
            pool.submit("1:0:0", gpus_minimum_memory="200GB"),
        )
        pool.history(crashed)
        seen.crashed, seen.unmatched = (json.loads(report(job, "--json")) for job in (crashed, unmatched))
        misnamed = pool.submit("1:0:0", require_gpus='DeviceName == "A100"')
        queued = pool.submit("1:0:0", require_gpus='DeviceName == "Tesla T4"', gpus_minimum_memory="1GB")
        seen.misnamed, seen.queued = (json.loads(report(it, "--json"))["Advice"] for it in (misnamed, queued))
        seen.submitted = {line: dry_run(pool, line) for line in {*ADVISED_LINES, *seen.dag["Submit"]}}

        lines = dict(line.split(" = ") for line in seen.dag["Submit"])
        fitted = pool.submit("1:0:0", gpus=0, **lines)
        pool.write(f"{pool.config_dir}/60-closed.conf", "STARTD.DENY_READ = *\n")
        seen.fitted = pool.history(fitted)
        pool.run("condor_reconfig")
        seen.indirect = wait_for(lambda: user2_s_jobs("collector", "queue"), report, 60, every=1)
        seen.indirect_text = report("--owner", "user2")
        yield seen


def test_a_dag_is_summed_up_with_its_sub_dag(seen):
    jobs = {row["Node"]: (row["Utilization"], row["Memory"]) for row in seen.dag["Jobs"]}
    assert (jobs["busy"], jobs["large"]) == ((approx(0.9, abs=0.1), 3000), (approx(0.6, abs=0.1), 20000))
    assert [seen.dag[field] for field in ("DAGs", "Count", "Failed", "Retried")] == [2, 4, 2, 1]
    assert seen.dag["Jobs"] == seen.by_name["Jobs"] == seen.from_file["Jobs"]


def test_its_lines_are_accepted_and_match_the_gpus_that_it_names(seen):
    assert {kind["Model"]: (kind["GPUs"], kind["Matching"]) for kind in seen.dag["Matches"]} == {
        T4["model"]: (2, 0),
        A100["model"]: (3, 3),
    }
    assert seen.fitted["GPUsMinMemory"] == 24576
    assert seen.fitted["GPUsDetailUsage"]["Devices"][0]["Model"] == A100["model"]


def test_condor_submit_takes_every_line_that_is_advised(seen):
    assert {line.split()[0] for line in seen.submitted} == set(ATTRIBUTES)
    for line, done in seen.submitted.items():
        command, value = line.split(" = ")
        assert (done.returncode, done.stderr) == (0, ""), line
        ad = {name.lower(): it for name, _, it in (row.partition("=") for row in done.stdout.splitlines())}
        found = ad[ATTRIBUTES[command].lower()]
        assert "TARGET.GPUs" in found if command == "requirements" else found == value.removesuffix("MB"), (
            line
        )


def test_a_crash_and_a_request_that_matches_nothing_are_told(seen):
    assert (seen.crashed["ExitSignal"], [it["Code"] for it in seen.crashed["Advice"]]) == (11, ["crashed"])
    assert [it["Code"] for it in seen.misnamed] == ["no-match"] and "require_gpus" in seen.misnamed[0]["Text"]
    assert [it["Code"] for it in seen.queued] == ["no-run"]  # The GPUs that it wants are only busy.
    [advice] = seen.unmatched["Advice"]
    assert (
        advice["Code"] == "no-match" and "204,800 MiB" in advice["Text"] and A100["model"] in advice["Text"]
    )


def test_a_batch_s_name_reaches_the_schedd_as_text(seen):
    assert tuple(row["JobId"] for row in seen.batch["Jobs"]) == seen.jobs


def test_the_watch_follows_the_dag_to_its_end(seen):
    assert "busy" in seen.watched and "large" in seen.watched and "\x1b" not in seen.watched
    assert " 0 GPU job(s) running" in seen.watched.strip().splitlines()[-1]


def test_the_startd_gives_the_present_and_the_coming_hold(seen):
    idle, busy = seen.direct
    assert (idle["JobId"], idle["UtilizationNow"], idle["MemoryNow"]) == (seen.jobs[0], 0, 2048)
    assert busy["RecentUtilization"] == approx(0.8, abs=0.1)
    # A steady job's figures are renewed at the first round after 30 s.
    assert idle["HoldTime"] and not busy["Marked"] and busy["Age"] < 30 + 10 + 5
    assert (busy["UtilizationNow"], busy["MemoryNow"]) == (approx(0.8, abs=0.1), 1024)


def test_without_the_startd_it_says_how_old_the_figures_are(seen):
    busy = seen.indirect[1]
    assert busy["Utilization"] == approx(0.8, abs=0.1) and busy["Age"] >= 0
    assert "1 startd(s) may not be read" in seen.indirect_text and " AGE" in seen.indirect_text
