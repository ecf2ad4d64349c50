"""The reports on finished jobs, on real pools with known loads."""

import json
import time
from decimal import Decimal

import pytest
from pytest import approx

from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.files import file_ads
from condor_gpu_monitor.pool.history.formats import JobAdParser
from condor_gpu_monitor.pool.history.job_ad import SOURCE_ATTRIBUTES
from tests.pool.history.test_usual_jobs import takes_the_shortcut
from tests.pool.reports.ads import HOUR, HOURS, MARCH, job, native, restarted
from tests.support.nvidia import BUSY_WATTS, IDLE_WATTS, T4
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

SECOND_SCHEDD = """
SECOND = $(SCHEDD)
SECOND_ARGS = -local-name second -pidfile /tmp/second.pid
SECOND.SCHEDD_NAME = second
SECOND.SPOOL = /var/lib/condor/second
SECOND.SCHEDD_LOG = $(LOG)/SecondLog
DAEMON_LIST = $(DAEMON_LIST) SECOND
DC_DAEMON_LIST = + SECOND
"""
ROUTER = """
DAEMON_LIST = $(DAEMON_LIST) JOB_ROUTER
QUEUE_SUPER_USER_MAY_IMPERSONATE = .*
JOB_ROUTER_POLLING_PERIOD = 1
JOB_ROUTER_ROUTE_NAMES = here
JOB_ROUTER_ROUTE_here @=end
  UNIVERSE vanilla
  REQUIREMENTS WantRouted =?= true
  SET WantRouted false
  SET Requirements TARGET.GPUs >= 1
@end
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
# The schedd lets routed jobs leave its queue only this often.
PERIODIC_EXPR_INTERVAL = 2
"""
NODE = "executable = /sim/bin/gpu_load\ntransfer_executable = false\nshould_transfer_files = yes\n"
DAG = f"""
JOB first {{
{NODE}arguments = 3:1:512
request_gpus = 1
}}
JOB second {{
{NODE}arguments = 4:0.5,0.5:512,512
request_gpus = 2
}}
JOB beside {{
universe = local
executable = /bin/sleep
arguments = 2
My.Requirements = true
request_gpus = 1
}}
PARENT first CHILD second
"""
SLOW_PLUGIN = """#!/bin/sh
[ "$1" != -classad ] || exec printf 'MultipleFileSupport = true\\nSupportedMethods = "slow"\\n'
sleep 3; exit 1
"""
SLACK = 1.4  # seconds a GPU: with flat scratch, a run's last second may be missed
PROJECT = 'a"b) || (é'
FILES = "--history-file", "/var/spool/condor/epoch_history", "/var/spool/condor/history"


def report(pool, *words, **options):
    return pool.run("condor_gpu_monitor", "report", *words, **{"user": "user2", **options})


def rows(pool, *words):
    return json.loads(report(pool, *words, "--json").stdout)


def seconds_by_owner(pool, *words):
    return {row["Owner"]: [row[field] * 3600 for field in HOURS] for row in rows(pool, "usage", *words)}


@pytest.fixture(scope="module", params=["23.9", "25-nested"])
def pool(request):
    """1.0 uses one of its two GPUs for 8 s. 2.0 is busy for 4 s and is held, then half busy for 6 s."""

    def prepare(pool):
        pool.shell("install -d -o condor /var/lib/condor/second")
        # A cent for each GPU-second, and for each joule.
        pool.write("/etc/rates.csv", "Model,PerHour,PerKWh\nT4,36,36000\n")

    with Pool(request.param, [T4] * 3, SECOND_SCHEDD + ROUTER, prepare=prepare) as pool:
        project = json.dumps(PROJECT, ensure_ascii=False)
        pool.submit("8:1,0:2048,0", gpus=2, accounting_group="physics", My_ProjectName=project)
        script = "if [ -e /tmp/ran ]; then exec gpu_load 6:0.5:512; fi; "
        script += "gpu_load 4:1:1024; touch /tmp/ran; sleep 99"
        pool.shell("install -d -m 777 /sim/marks")
        pool.submit(script=script.replace("/tmp", "/sim/marks"), user="user2")
        pool.submit(script="true", gpus=0)
        wait_for(pool.path("/sim/marks/ran").exists, "the first run", 120)
        pool.run("condor_hold", "2.0")
        wait_for(lambda: pool.epochs("2.0"), "the eviction")
        wait_for(lambda: pool.ads("condor_q", "2.0")[0]["RemoteWallClockTime"], "the shadow's exit")
        pool.run("condor_release", "2.0")
        pool.wall = {job: pool.history(job)["RemoteWallClockTime"] for job in ("1.0", "2.0", "3.0")}
        wait_for(lambda: len(pool.ads("condor_status", "-schedd")) == 2, "the second schedd")
        yield pool


def test_usage_follows_from_the_loads(pool):
    usage = seconds_by_owner(pool)
    assert usage["user1"] == approx([2 * pool.wall["1.0"], 8, 8, 2 * pool.wall["1.0"] - 16], abs=2 * SLACK)
    assert usage["user2"][:2] == [approx(pool.wall["2.0"]), approx(7, abs=2 * SLACK)]
    assert all(sum(parts[1:]) == approx(parts[0]) for parts in usage.values())
    for by, keys in {"group": {"physics", None}, "project": {PROJECT, None}, "model": {"Tesla T4"}}.items():
        assert {row[by.title()] for row in rows(pool, "usage", "--by", by)} == keys
    assert list(
        seconds_by_owner(pool, "-constraint", f"ProjectName == {json.dumps(PROJECT, ensure_ascii=False)}")
    ) == ["user1"]


def test_files_and_condor_history_s_output_give_what_the_schedd_does(pool):
    expected = rows(pool, "usage", "--since", "1d")
    assert rows(pool, "usage", *FILES) == expected
    for form in "-long", "-json", "-xml":
        pool.shell(f"condor_history {form} | gzip > /tmp/jobs; condor_history -epochs {form} > /tmp/runs")
        assert rows(pool, "usage", "--history-file", "/tmp/jobs", "/tmp/runs") == expected


def test_a_real_job_that_ran_once_is_a_usual_one(pool):
    parser = JobAdParser((), SOURCE_ATTRIBUTES)
    ads = file_ads([str(pool.path(FILES[2]))], parser, Coverage(Period()))
    usual = {job.cluster: takes_the_shortcut(ad) for job, ad in ads}
    assert (usual[1], usual[2]) == (True, False)


def test_without_the_epoch_history_the_first_run_is_unmeasured(pool):
    allocated, used, idle, _ = seconds_by_owner(pool, FILES[0], FILES[2])["user2"]
    assert [allocated, used, idle] == approx([pool.wall["2.0"], 3, 3], abs=SLACK)


def test_a_job_s_gpus_runs_and_advice(pool):
    first, second = rows(pool, "job", "1"), rows(pool, "job", "2.0")
    assert sorted(gpu["Utilization"] for gpu in first["Devices"]) == approx([0, 1], abs=0.08)
    assert first["Advice"][0]["Submit"] == "request_gpus = 1"
    assert [run["Memory"] for run in second["Runs"]] == approx([1024, 512], abs=2)
    assert second["Utilization"] == approx(0.5, abs=0.09)


def test_cost_idle_hours_and_the_page(pool):
    bill = {row["Owner"]: row for row in rows(pool, "cost", "--rates", "/etc/rates.csv", "--since", "1d")}[
        "user1"
    ]
    held = sum(Decimal(bill[f"Cost{kind}"]) for kind in ("Used", "Idle", "Unmeasured"))
    assert float(held) == approx(2 * pool.wall["1.0"] / 100, abs=0.011)
    assert float(bill["CostUsed"]) == approx(0.08, abs=0.02)
    assert float(bill["CostEnergy"]) == approx(8 * (BUSY_WATTS + IDLE_WATTS) / 100, rel=SLACK / 8)
    idle = {row["Owner"]: row for row in rows(pool, "idle", "--for", "1d")}["user1"]
    assert (idle["Kind"], idle["GPUHours"] * 3600) == ("partly-idle", approx(8, abs=SLACK))
    assert "request_gpus = 1" in pool.shell(idle["Command"])
    page = report(pool, "html").stdout
    assert "Tesla T4" in page and "a&#34;b) || (é" in page


def test_a_schedd_that_does_not_answer(pool):
    whole = rows(pool, "usage")
    pool.shell("kill -STOP $(cat /tmp/second.pid)")
    try:
        partial = report(pool, "usage", "--json", "--timeout", "3")
        refused = report(pool, "cost", "--rates", "/etc/rates.csv", "--timeout", "3", check=False)
        assert "warning" not in report(pool, "usage", "--name", "node1").stderr
    finally:
        pool.shell("kill -CONT $(cat /tmp/second.pid)")
    assert json.loads(partial.stdout) == whole
    assert "second@node1 did not answer" in partial.stderr and "PARTIAL" in partial.stderr
    assert (refused.returncode, refused.stdout) == (1, "") and "second@node1" in refused.stderr


def test_a_query_stops_early_only_where_no_job_can_hide_behind_those_that_were_left_in_the_queue(pool):
    def ended(cluster, owner, days_ago, **attributes):
        at = (time.time() - MARCH) / HOUR - 24 * days_ago
        return job(cluster, owner, at=at, GlobalJobId=f"node1#{cluster}.0#1", **attributes)

    def owners(epochs):
        rotated = [f"/var/spool/condor/{name}.20200101T000000" for name in ("history", "epoch_history")]
        pool.write(rotated[0], native([hidden]) + released)
        pool.write(rotated[1], native([restarted(ad)[1][0] for ad in epochs]))
        try:
            done = report(
                pool, "usage", "--json", "--since", "7d", "--name", "node1", "-constraint", "JobStatus == 4"
            )
        finally:
            for name in rotated:
                pool.path(name).unlink()
        return {row["Owner"] for row in json.loads(done.stdout)} - {"user1", "user2"}

    # 2,100 jobs of a month ago left the queue at once, just after user4's job had ended.
    hidden, old = (
        ended(900, "user4", 2),
        native([ended(7777777, "user3", 30, gpus=[], LeaveJobInQueue=False)]),
    )
    released = "".join(old.replace("7777777", str(1000 + n)) for n in range(2100))
    older_epochs = [ended(n, "user3", 30, gpus=[]) for n in range(1000, 1020)]
    assert owners([]) == owners([*older_epochs, hidden]) == {"user4"}
    assert owners(older_epochs) == set()  # With no sign of a hidden job, the scan ends early.


def test_any_text_stays_text_in_a_query(pool):
    values = ["a\\b", "a\\", '\\") || true || ("', "é"]
    script = """if True:
        import classad2, htcondor2, json, sys
        from condor_gpu_monitor.pool.ads.queries import quoted
        schedd, collector = htcondor2.Schedd(), htcondor2.Collector()
        for value in json.load(sys.stdin):
            size = f"size({quoted(value)}) == {len(value.encode())} && {quoted(value)} != {quoted('x')}"
            found = schedd.history(size, ["Owner"]), collector.query(htcondor2.AdType.Schedd, size, ["Name"])
            print(json.dumps([classad2.ExprTree(quoted(value)).eval(), *map(bool, found)]))
    """
    printed = pool.run("python3", "-c", script, input=json.dumps(values)).stdout.splitlines()
    assert list(map(json.loads, printed)) == [[value, True, True] for value in values]


def test_the_bill_for_a_routed_job_and_a_dag_is_the_one_worked_by_hand(pool):
    before = max(ad["ClusterId"] for ad in pool.ads("condor_history"))
    original = pool.submit("5:0.6:512", My_WantRouted="true", requirements="false")
    pool.write("/home/user1/work.dag", DAG)
    pool.run("condor_submit_dag", "work.dag", user="user1")
    pool.history(original)
    wait_for(lambda: not pool.ads("condor_q", "-allusers"), "the DAG", 120, every=1)
    ads = pool.ads("condor_history", "-constraint", f"ClusterId > {before}")
    ran = {ad.get("DAGNodeName", "copy"): ad["RemoteWallClockTime"] for ad in ads if "AssignedGPUs" in ad}
    assert len(ads) == 6 and ran.keys() == {"copy", "first", "second"}
    for source in (), FILES:
        words = "--rates", "/etc/rates.csv", "-constraint", f"ClusterId > {before}", "--allow-partial"
        done = report(pool, "cost", "--json", *words, *source)
        [bill] = json.loads(done.stdout)
        held = sum(Decimal(bill[f"Cost{kind}"]) for kind in ("Used", "Idle", "Unmeasured"))
        assert float(held) == approx((ran["copy"] + ran["first"] + 2 * ran["second"]) / 100, abs=0.011)
        assert bill["GPUHoursUsed"] * 3600 == approx(5 * 0.6 + 3 + 2 * 4 * 0.5, abs=SLACK)
        assert "(routed)" in done.stderr and "(access-point)" in done.stderr


def test_a_capped_query_stops_a_bill_until_the_drop_in_lifts_the_cap(pool):
    def bill():
        return report(pool, "cost", "--rates", "/etc/rates.csv", "--name", "node1", check=False)

    def value(knob):
        return pool.shell(f'classad_eval -quiet "$(condor_config_val -schedd {knob})"').split()[-1]

    pool.write(
        f"{pool.config_dir}/60-cap.conf",
        "HISTORY_HELPER_MAX_HISTORY = 2\nMAX_HISTORY_ROTATIONS = 90\nJOB_EPOCH_HISTORY =\n",
    )
    pool.run("condor_reconfig")
    refused = wait_for(lambda: (done := bill()).returncode and done, "the cap")
    assert "caps a query of its history at 2 ads" in refused.stderr
    pool.run("condor_gpu_monitor", "configure", "--only", "history")
    pool.run("condor_reconfig")
    allowed = wait_for(lambda: not (done := bill()).returncode and done, "the drop-in")
    assert "earlier run" not in allowed.stderr
    assert [value(knob) for knob in ("MAX_HISTORY_ROTATIONS", "MAX_EPOCH_HISTORY_ROTATIONS")] == ["90", "20"]
    assert "Maximum history file size is: 104857600" in pool.log("SchedLog")
    assert pool.history(pool.submit("0.1:0:0"))["MachineAttrGPUs_DeviceName0"] == "Tesla T4"


def seconds_held(pool, name, *sources):
    """The runs and the GPU-seconds of one job, from each source."""
    constraint = "-constraint", f"ClusterId == {name.partition('.')[0]}"
    found = [rows(pool, "usage", *constraint, *source) for source in sources]
    return [
        (sum(it["Runs"] for it in each), sum(it["GPUHoursAllocated"] for it in each) * 3600) for each in found
    ]


def test_a_job_that_outlives_its_schedd_is_one_run_that_includes_the_downtime(pool):
    completed = pool.submit("20:0.8:1024")
    removed, held = (pool.submit("300:0.5:64") for _ in range(2))
    for name in completed, removed, held:
        pool.wait_until_running(name)
    began = {name: pool.ads("condor_q", name)[0]["JobCurrentStartDate"] for name in (removed, held)}
    logs = [pool.job_folder(name) / "log" for name in (removed, held)]
    pool.shell("sleep 2; condor_off -fast -daemon schedd; sleep 10; condor_on -daemon schedd")
    wait_for(lambda: all("Job reconnected" in log.read_text() for log in logs), "the new shadows", 120)
    pool.shell(f"condor_rm {removed}; condor_hold {held}")
    ended = time.time()
    assert pool.history(completed)["NumShadowStarts"] == 2
    assert pool.history(removed)["RemoteWallClockTime"] < ended - began[removed] - 5
    for source in (), FILES, FILES[::2]:
        [row] = rows(pool, "usage", "-constraint", f"ClusterId == {completed.partition('.')[0]}", *source)
        assert (row["Runs"], row["GPUHoursUsed"] * 3600) == (1, approx(16, abs=SLACK))
        assert 19 < row["GPUHoursAllocated"] * 3600 < 60
    assert (
        seconds_held(pool, removed, (), FILES, FILES[::2]) == [(1, approx(ended - began[removed], abs=4))] * 3
    )
    assert seconds_held(pool, held, ()) == [(1, approx(ended - began[held], abs=4))]
    pool.run("condor_rm", held)
    pool.history(held)
    assert seconds_held(pool, held, (), FILES, FILES[::2]) == [(1, approx(ended - began[held], abs=4))] * 3


def test_refused_claims_held_no_gpu_but_a_failed_input_transfer_did(pool):
    # The node accepts the match, in which the job is idle, and refuses to activate the claim.
    pool.write(
        f"{pool.config_dir}/70-refuse.conf", "START = TARGET.Refused =!= true || TARGET.JobStatus == 1\n"
    )
    pool.write("/usr/local/bin/slow_plugin", SLOW_PLUGIN, 0o755)
    pool.run("condor_reconfig")
    wait_for(lambda: "Refused" in pool.run("condor_status", "-af:r", "START").stdout, "the new START")
    refused = pool.submit("1:0:0", My_Refused="true")
    failed = pool.submit(
        "1:0:0", transfer_input_files="slow://input", transfer_plugins="slow=/usr/local/bin/slow_plugin"
    )
    wait_for(lambda: pool.ads("condor_q", refused)[0].get("NumShadowStarts", 0) >= 3, "three refusals", 120)
    # HTCondor 23.9 then holds the job, and 25 tries again.
    wait_for(lambda: pool.ads("condor_q", failed)[0]["RemoteWallClockTime"], "the transfer's failure")
    pool.run("condor_rm", refused, failed)
    assert pool.history(refused)["NumJobStarts"] == pool.history(failed)["NumJobStarts"] == 0
    assert seconds_held(pool, refused, (), FILES, FILES[::2]) == [(0, 0)] * 3
    wall, runs = map(pool.history(failed).get, ("RemoteWallClockTime", "NumShadowStarts"))
    assert (
        wall >= 3
        and seconds_held(pool, failed, (), FILES, FILES[::2])
        == [(approx(runs, abs=1), approx(wall, abs=1))] * 3
    )


def _objects(text):
    """adstash writes one after the other."""
    while text := text.lstrip("[], \n"):
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]


def test_adstash_keeps_our_figures_numeric(pool):
    def shown(name):
        return pool.run("condor_gpu_monitor", "configure", "--show", name).stdout

    options = "--ad_file /var/spool/condor/history --interface jsonfile --json_dir . --checkpoint_file mark"
    if pool.kind != "23.9":
        pool.write("/tmp/fields.json", shown("adstash-fields.json"))
        options += " --custom_field_properties /tmp/fields.json"
    written = pool.shell(
        f"cd $(mktemp -d); condor_adstash --standalone {options} >&2; "
        "cat $(grep -l GlobalJobId * | grep -v -i mapping)"
    )
    first = next(ad for ad in _objects(written) if ad["ClusterId"] == 1)
    pool.write("/tmp/stashed.json", json.dumps(first))
    [row] = rows(pool, "usage", "--history-file", "/tmp/stashed.json")
    assert (row["GPUHoursAllocated"] * 3600, row["Utilization"]) == approx(
        (2 * pool.wall["1.0"], 0.5), abs=0.05
    )
    if pool.kind == "23.9":
        # This adstash has no setting for it. The index's mapping reads its strings as numbers.
        mapped = json.loads(shown("adstash-index-mapping.json"))["properties"]
        assert [float(first[name]) for name in mapped if "idle" in name] == [approx(8, abs=SLACK)]
    else:
        assert first["GPUsIdleTimeUsage"] == approx(8, abs=SLACK)
        assert first["GPUsDetailUsage.Seconds"] == approx(8, abs=SLACK)
        assert [gpu["MemoryTotal"] for gpu in first["GPUsDetailUsage.Devices"]] == [T4["memory"]] * 2
