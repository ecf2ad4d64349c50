"""The archive gives the figures of the files that it was loaded from, however they were loaded."""

import gzip
import random

import duckdb
import htcondor2
import pytest

from condor_gpu_monitor.pool.archive import jobs, store
from condor_gpu_monitor.pool.archive.store import read_manifest
from condor_gpu_monitor.pool.history import records
from condor_gpu_monitor.pool.reports.job.job import EXTRA_ATTRIBUTES
from condor_gpu_monitor.pool.reports.job.selection import SELECTION_ATTRIBUTES
from tests.pool.reports.ads import HOUR, MARCH, job, native, restarted, stock
from tests.pool.reports.timelines import timed

APRIL = 31 * 24  # hours into March


def odd_history():
    """Its ads, and the GPU-hours of user1's jobs."""
    thrice, epochs = restarted(job(2, at=3), job(2, at=APRIL - 1, hours=2), job(2, at=APRIL + 5, hours=3))
    once, its_epoch = restarted(job(3, at=5, hours=4, gpus=(0.1, 0.9), RequestMemory=4096))
    no_epochs, _ = restarted(job(4, at=9), job(4, at=12))
    running = {"JobStatus": 2, "RemoteHost": "slot1@node1", "CompletionDate": None, "RemoteWallClockTime": 0}
    ads = [
        timed(1, (20, 0.9, 1000), (40, 0.0, 1000), at=APRIL - 0.5),
        *(thrice, *epochs, once, *its_epoch, no_epochs),
        stock(5, 0.25, owner="user2", at=20),
        job(6, "user2", at=21, JobUniverse=9),
        job(7, "user2", at=21, GlobalJobId=f"ap1#7.0#{MARCH + 9}", SubmitterGlobalJobId=f"ap1#6.0#{MARCH}"),
        job(8, "user2", at=22, RoutedToJobId="9.0"),
        job(9, "user2", at=APRIL + 7, **running, ServerTime=MARCH + (APRIL + 8) * HOUR),
        job(10, "user2", at=23, gpus=()),
    ]
    return ads, 2 + 6 + 8 + 2


def test_any_order_of_loading_gives_the_files_figures_and_warnings(command, load, report, monkeypatch):
    monkeypatch.setattr(jobs, "PAGE_ADS", 4)
    monkeypatch.setattr(store, "SMALL_PARTS", 1)
    ads, hours = odd_history()
    by = "--by", "owner,month,outcome,RequestMemory", "-constraint", "ClusterId % 5 != 0"
    of_files = command.report("usage", ads, "--json", *by)
    shuffled = random.Random(1).sample(ads, len(ads))
    for number, some in enumerate((shuffled[:6], shuffled[4:])):
        assert load(some, f"history{number}").code == 0
    of_archive = report("usage", *by)
    assert of_archive.json == of_files.json
    assert sum(row["GPUHoursAllocated"] for row in of_archive.json if row["Owner"] == "user1") == hours
    warnings = [line for line in of_files.err.splitlines() if "warning" in line]
    assert len(warnings) >= 3 and set(warnings) <= set(of_archive.err.splitlines())

    parts = read_manifest("archive").parts
    assert "date 0 job(s)" in load(ads).out and read_manifest("archive").parts == parts
    # Any Parquet reader sees each run once.
    stored = "SELECT sum(run_seconds * gpus) / 3600 FROM 'archive/runs/*.parquet' WHERE owner = 'user1'"
    assert duckdb.sql(stored).fetchall() == [(hours,)]


def test_a_sound_timeline_divides_its_run_as_in_a_file_and_is_stored_once(command, load, report):
    def hanging(cluster, owner, **more):
        """Fully busy in March's last hour, and idle in April's first."""
        return {**timed(cluster, (30, 1.0, 1000), (30, 0.0, 1000), at=APRIL - 1, **more), "Owner": owner}

    damaged, borrowed = hanging(3, "damaged"), hanging(4, "borrowed")
    damaged["GPUsTimelineUsage"] = damaged["GPUsTimelineUsage"].replace("AAAA", "AAAB", 1)
    borrowed["GPUsTimelineUsage"] = timed(4, (30, 1.0, 1000), (30, 0.0, 1000))["GPUsTimelineUsage"]
    twice, epochs = restarted(hanging(5, "twice"), job(5, "twice", at=APRIL + 2, gpus=[0.0]))
    ads = [hanging(1, "sound"), hanging(2, "pair", gpus=2), damaged, borrowed, twice, *epochs]
    load(ads)
    in_march = "--until", "2026-04"
    for usage in report("usage", *in_march), command.report("usage", ads, "--json", *in_march):
        used = {row["Owner"]: row["GPUHoursUsed"] for row in usage.json}
        assert used == {"sound": 1, "pair": 2, "twice": 1, "damaged": 0.5, "borrowed": 0.5}
    period = "--since", "2026-03", "--until", "2026-05", "--by", "owner"
    for idle in report("idle", *period), command.report("idle", ads, "--json", *period):
        went_idle = {row["Owner"]: row["GPUHours"] for row in idle.json if row["Kind"] == "went-idle"}
        assert (went_idle["sound"], went_idle["pair"], went_idle["twice"]) == (1, 2, 1)
        assert "2 run(s) have a timeline that is damaged" in idle.err
    copies = "SELECT DISTINCT owner FROM 'archive/runs/*.parquet' WHERE timeline != ''"
    assert duckdb.sql(copies).fetchall() == [("twice",)]


def test_a_running_job_gives_way_to_its_history_ad_and_never_returns(load, report):
    running = {"JobStatus": 2, "RemoteHost": "slot1@node1", "CompletionDate": None, "RemoteWallClockTime": 0}
    early, late = (job(1, hours=hours, **running, ServerTime=MARCH + hours * HOUR) for hours in (1, 2))
    load([late, early])
    assert report("usage").by("Owner") == {"user1": (2, 1, 1, 0)}
    load([job(1, hours=4)])
    load([late, job(1, hours=9, StarterExitStatus=0)])
    assert report("usage").by("Owner") == {"user1": (4, 2, 2, 0)}


def test_a_later_releases_rule_corrects_old_months(load, report, monkeypatch):
    load([job(1, gpus=(0.5, 0.5)), job(2, at=1)])
    monkeypatch.setattr(records, "group_of", lambda *_: "corrected")
    for module in "pool.archive.jobs", "pool.archive.history", "cli.pool.archive":
        monkeypatch.setattr(f"condor_gpu_monitor.{module}.RULES", "later")
    assert report("usage", "--by", "group").by("Group") == {"corrected": (3, 1.5, 1.5, 0)}
    load([job(3, at=2)])
    assert {part.rules for part in read_manifest("archive").parts} == {"later"}
    assert duckdb.sql("SELECT DISTINCT acct_group FROM 'archive/runs/*.parquet'").fetchall() == [
        ("corrected",)
    ]


def test_an_attribute_that_is_not_kept_is_refused_until_the_knob_adds_it(command, load, report, monkeypatch):
    ads = [job(1, Lab="a'b", Environment="TOKEN=hush", Args="hush"), job(2, at=1, hours=2)]
    load(ads)
    for options in ("--by", "Lab"), ("-constraint", "Lab =?= undefined"):
        refused = report("usage", *options)
        assert refused.code == 1 and "does not keep the attribute Lab" in refused.err
    monkeypatch.setenv("_CONDOR_GPU_MONITOR_ARCHIVE_ATTRIBUTES", "Lab, Environment")
    htcondor2.reload_config()
    assert "Environment, which may hold secrets" in load(ads).err
    monkeypatch.setenv("_CONDOR_GPU_MONITOR_ARCHIVE_ATTRIBUTES", "Lab")
    htcondor2.reload_config()
    load(ads)
    assert report("usage", "--by", "Lab").by("Lab", "GPUHoursAllocated") == {"a'b": (1,), None: (2,)}
    assert "hush" not in str(
        duckdb.sql("FROM read_parquet('archive/ads/*', union_by_name = true)").fetchall()
    )


def test_report_job_finds_a_job_a_dag_and_a_batch(command, load, report):
    in_dag = {"DAGManJobId": 1, "JobBatchName": "sweep"}
    ads = [job(2, **in_dag, DAGNodeName="a"), job(3, hours=3, **in_dag, DAGNodeName="b"), job(4, hours=5)]
    load(ads)
    assert report("job", "4.0").json == command.report("job 4.0", ads, "--json").json
    assert [report("job", name).json["Sweep"]["GPUHoursAllocated"] for name in ("1", "sweep")] == [4, 4]
    assert "job 5.0 is not in the archive" in report("job", "5.0").err


def test_a_missing_file_is_a_gap_until_it_is_loaded(command, load, report):
    days = [[job(24 * day + hour + 1, at=24 * day + hour) for hour in range(24)] for day in range(3)]
    load(days[0], "first"), load(days[2], "third")
    gap = "nothing of ap1 from 2026-03-02 00:00 UTC to 2026-03-03 01:00"
    assert gap in command("archive", "status", "--archive", "archive").out
    assert gap in report("usage").err and "PARTIAL" not in report("usage", "--until", "2026-03-02").err
    load(days[1], "second")
    assert "Nothing is missing" in command("archive", "status", "--archive", "archive").out


def test_a_truncated_history_is_named_when_it_is_loaded_and_in_reports(command, load, report):
    ads = [job(number, at=number) for number in range(1, 40)]
    loaded = load(gzip.compress(native(ads).encode())[:-200], "history.gz")
    assert loaded.code == 1 and "history.gz is damaged or truncated" in loaded.err
    assert "history.gz is damaged or truncated" in report("usage").err
    load(gzip.compress(native(ads).encode()), "history.gz")
    assert "PARTIAL" not in report("usage").err


@pytest.mark.parametrize("mode, folder_mode", [(0o644, 0o755), (0o640, 0o750), (0o600, 0o700)])
def test_the_folder_is_no_more_readable_than_its_history(command, mode, folder_mode):
    command.folder.chmod(0o755)
    (command.folder / command.file([job(1)])).chmod(mode)
    command("archive", "update", "--archive", "archive", "--history-file", "history")
    assert (command.folder / "archive").stat().st_mode & 0o777 == folder_mode


def test_it_keeps_what_the_report_on_a_job_reads():
    assert {name.lower() for name in (*EXTRA_ATTRIBUTES, *SELECTION_ATTRIBUTES)} <= {
        *jobs.kept_attributes(None)
    }
