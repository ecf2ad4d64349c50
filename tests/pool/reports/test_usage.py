"""`report usage`: the arithmetic, on ads with known figures."""

import csv
import io
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from condor_gpu_monitor.pool.ads.classads import AdParser
from condor_gpu_monitor.pool.history.job_ad import ATTRIBUTES
from tests.pool.history.deriving import runs_from_ads
from tests.pool.reports.ads import A100, HOUR, MARCH, T4, gpu, job, long, restarted, stock

CASES = {
    "two GPUs": (job(1, hours=2, gpus=[1.0, 0.5]), (4, 3, 1, 0)),
    "an idle GPU is idle": (job(1, gpus=[0.0]), (1, 0, 1, 0)),
    "transfer is unmeasured": (job(1, hours=3, transfer=1), (3, 1, 1, 1)),
    "coverage": (job(1, hours=4, GPUsCoverageUsage=0.5, GPUsReasonUsage="partial"), (4, 1, 1, 2)),
    "no average": (job(1, gpus=[None], GPUsReasonUsage="no-counters"), (1, 0, 0, 1)),
    "stock": (stock(1, 0.25, hours=4), (4, 1, 3, 0)),
    "stock with nothing": (stock(1, None), (1, 0, 0, 1)),
    "impossible": (stock(1, 12973.47, gpus=[0.0] * 4), (4, 0, 0, 4)),
    "negative": (stock(1, -0.1), (1, 0, 0, 1)),
    "not a number": (stock(1, float("nan")), (1, 0, 0, 1)),
    "text": (stock(1, "0.5"), (1, 0, 0, 1)),
    "rounded above full": (stock(1, 1.004), (1, 1, 0, 0)),
    "impossible coverage": (job(1, GPUsCoverageUsage=7.0), (1, 0, 0, 1)),
    "longer than the wall time": (job(1, detail={"Seconds": 3601.0}), (1, 0.5, 0.5, 0)),
    "provisioned, not requested": (job(1, gpus=[0.0], RequestGPUs=None), (1, 0, 1, 0)),
    "requested, for want of provisioned": (job(1, gpus=[1.0, 1.0], GpusProvisioned=None), (2, 2, 0, 0)),
    "submitted with another job's figures": (job(1, detail={"Start": MARCH - 9 * HOUR}), (1, 0, 0, 1)),
    "a node whose clock is slow": (job(1, detail={"Start": MARCH - 90}), (1, 0.5, 0.5, 0)),
}


@pytest.mark.parametrize("by", ["owner", "owner,group,project,machine,model,day"])
def test_hours(command, by):
    ads = [
        {**ad, "Owner": case, "GlobalJobId": f"ap{number}#1.0#1", "LastRemoteHost": f"slot1@node{number}"}
        for number, (case, (ad, _)) in enumerate(CASES.items(), 1)
    ]
    expected = {case: approx(hours) for case, (_, hours) in CASES.items()}
    assert command.report("usage", ads, "-json", "--by", by).by("Owner") == expected


def test_jobs_that_held_no_gpu_have_no_row(command):
    never_ran = {"ClusterId": 3, "ProcId": 0, "RequestGpus": 1, "JobStatus": 3, "RemoteWallClockTime": 0.0}
    assert command.report("usage", [job(1, gpus=[]), never_ran], "--json").json == []


FIRST = job(7, hours=2, gpus=[1.0], LastRemoteHost="slot1@node2")
SECOND = job(7, at=3, hours=1, gpus=[0.0])
THIRD = job(7, at=5, hours=4, gpus=[0.5])


@pytest.mark.parametrize(
    "kept, expected",
    [
        ("H123", (7, 4, 3, 0)),
        ("321H", (7, 4, 3, 0)),
        ("1H12H23", (7, 4, 3, 0)),
        ("123", (7, 4, 3, 0)),
        ("H", (7, 2, 2, 3)),
        ("H23", (7, 2, 3, 2)),
        ("1H", (7, 4, 2, 1)),
    ],
)
def test_each_run_of_a_restarted_job_counts_once(command, kept, expected):
    history, epochs = restarted(FIRST, SECOND, THIRD)
    ads = [dict(zip("H123", [history, *epochs]))[name] for name in kept]
    result = command.report("usage", ads, "--json")
    assert result.by("Owner") == {"user1": approx(expected)}
    assert result.json[0]["Runs"] == 3
    assert ("no ad in an epoch history" in result.err) == bool(expected[3])


def test_earlier_runs_stay_with_their_machine_or_with_none(command):
    history, epochs = restarted(FIRST, THIRD)
    for ads, earlier in ([history, *epochs], "node2"), ([history], None):
        rows = command.report("usage", ads, "--json", "--by", "machine").by("Machine", "GPUHoursAllocated")
        assert rows == {"node1": (4,), earlier: (2,)}


@pytest.mark.parametrize("pause", [1, 1 / HOUR])
def test_figures_left_over_from_an_earlier_run_are_missing(command, pause):
    first = job(7, hours=20 / HOUR, gpus=[1.0])
    figures = {name: value for name, value in first.items() if name.endswith("Usage")}
    history, epochs = restarted(first, job(7, at=20 / HOUR + pause, **figures))
    assert command.report("usage", [history], "--json").by("Owner")["user1"][1:3] == (0, 0)
    both = command.report("usage", [history, *epochs], "--json").by("Owner")["user1"]
    assert both == approx((1 + 20 / HOUR, 20 / HOUR, 0, 1))


def test_a_stock_average_covers_all_runs_unless_the_epochs_show_it_left_over(command):
    history, epochs = restarted(stock(7, 0.43215), stock(7, 0.43215, at=2))
    assert command.report("usage", [history], "--json").by("Owner")["user1"] == approx((2, 0.8643, 1.1357, 0))
    assert command.report("usage", [history, *epochs], "--json").by("Owner")["user1"] == approx(
        (2, 0.43215, 0.56785, 1)
    )


def test_a_running_job_counts_up_to_the_time_of_its_ad(command):
    running = job(1, hours=2, JobStatus=2, RemoteWallClockTime=0.0, ServerTime=MARCH + 3 * HOUR)
    assert command.report("usage", long([running]), "--json").by("Owner") == {"user1": (3, 1, 1, 1)}
    finished = command.report("usage", [running, job(1, hours=4)], "--json")
    assert finished.by("Owner") == {"user1": (4, 2, 2, 0)}


def reconnected(ad, after, down=0):
    """The history, queue and epoch ads of `ad`'s run, had its schedd restarted `after` hours into it."""
    start, end = ad["JobCurrentStartDate"], ad["CompletionDate"]
    birth = start + round((after + down) * HOUR)
    booked = ad["RemoteWallClockTime"] - (end - start) + after * HOUR
    ad = {**ad, "NumShadowStarts": ad["NumShadowStarts"] + 1, "NumJobReconnects": 1}
    live = {**ad, "JobStatus": 2, "ShadowBday": birth, "RemoteWallClockTime": booked, "CompletionDate": 0}
    return (
        {**ad, "RemoteWallClockTime": booked + end - birth, "LastRemoteWallClockTime": end - birth},
        {**live, "ServerTime": end},
        {**live, "EpochWriteDate": end},
    )


@pytest.mark.parametrize("kept, earlier", [("H", 0), ("H", 2), ("Q", 0), ("E", 2), ("BQ", 2), ("EHB", 0)])
def test_a_run_that_outlives_its_schedd_is_one_run(command, kept, earlier):
    run = job(7, at=5, hours=10, gpus=[0.8])
    run = restarted(job(7, hours=earlier), run)[0] if earlier else run
    before = {**run, "JobStatus": 2, "RemoteWallClockTime": earlier * HOUR, "ServerTime": MARCH + 6 * HOUR}
    ads = dict(zip("HQEB", [*reconnected(run, after=9), before]))
    result = command.report("usage", [ads[name] for name in kept], "--json")
    assert result.by("Owner") == {"user1": approx((10 + earlier, 8, 2, earlier))}
    assert result.json[0]["Runs"] == 1 + bool(earlier)
    assert command("report", "job", "7", "--json", "--history-file", "history").json["Memory"] == 40000


def test_the_gpu_is_held_while_the_schedd_is_down(command):
    history = reconnected(job(7, hours=10, gpus=[0.8]), after=6, down=3)[0]
    assert command.report("usage", [history], "--json").by("Owner") == {"user1": approx((10, 8, 2, 0))}


def test_a_first_run_with_no_ad_keeps_its_date_and_later_ones_are_a_guess(command):
    first, second, last = job(7, hours=10), job(7, at=20), job(7, at=24 * 40)
    april = "--json", "--since", "2026-04"
    exact = command.report("usage", [restarted(first, last)[0]], *april)
    assert exact.by("Owner", "GPUHoursAllocated") == {"user1": (1,)} and "guess" not in exact.err
    assert (
        "11h of GPU time in earlier runs has no dates"
        in command.report("usage", [restarted(first, second, last)[0]], *april).err
    )


def test_name_selects_a_schedd_in_files(command):
    ads = [job(1), job(1, hours=3, GlobalJobId="ap2.example.org#1.0#5")]
    assert command.report("usage", ads, "--json", "--name", "AP2").by("Owner")["user1"][0] == 3
    assert "they have jobs of ap1, ap2.example.org" in command.report("usage", ads, "--name", "ap").err


def test_groups_have_no_case(command):
    ads = [job(1, AcctGroup="group_CMS"), job(2, AcctGroup="group_cms")]
    for order in ads, ads[::-1]:
        result = command.report("usage", order, "--json", "--by", "group")
        assert result.by("Group", "Runs") == {"group_cms": (2,)}


def test_the_same_id_on_two_schedds_is_two_jobs(command):
    assert command.report("usage", [job(1), job(1, GlobalJobId="ap2#1.0#5")], "--json").json[0]["Runs"] == 2


def test_keys(command):
    mixed = job(1, gpus=[gpu(1.0), gpu(0.0, 1, T4)], AcctGroup="physics", ProjectName="dark")
    ads = [mixed, job(2, gpus=[gpu(0.5, Profile="3g.40gb")], AccountingGroup="bio.lab.user1")]

    def used(by):
        return command.report("usage", ads, "--json", "--by", by).by(by.title(), "GPUHoursUsed")

    assert used("model") == {A100: (1,), T4: (0,), f"{A100} 3g.40gb": (0.5,)}
    assert used("group") == {"physics": (1,), "bio.lab": (0.5,)}
    assert used("project") == {"dark": (1,), None: (0.5,)}


def test_a_run_is_split_at_midnight_and_at_the_period_s_ends(command):
    ads = [job(1, at=20, hours=40)]
    days = command.report("usage", ads, "--json", "--by", "day").by(
        "Day", "GPUHoursAllocated", "GPUHoursUsed"
    )
    assert days == {"2026-03-01": (4, 2), "2026-03-02": (24, 12), "2026-03-03": (12, 6)}
    cut = command.report("usage", ads, "--json", "--since", "2026-03-02", "--until", "2026-03-02T06:00")
    assert cut.by("Owner") == {"user1": (6, 3, 3, 0)}


def test_days_are_local_and_one_may_have_23_hours(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CST6CDT,M3.2.0,M11.1.0")
        time.tzset()
        days = command.report("usage", [job(1, at=7 * 24 + 6, hours=24)], "--json", "--by", "day")
    assert days.by("Day", "GPUHoursAllocated") == {"2026-03-08": (23,), "2026-03-09": (1,)}


@pytest.mark.parametrize(
    "constraint, owners",
    [
        ('owner == "USER2"', {"user2"}),
        ("RequestCpus > 4", {"user2"}),
        ("GPUsDetailUsage.Devices[0].Average < 0.2", {"user2"}),
        ("Absent > 1", set()),
        ("Absent is undefined", {"user1", "user2"}),
    ],
)
def test_constraint(command, constraint, owners):
    ads = [job(1), job(2, "user2", gpus=[0.1], RequestCpus=8)]
    assert set(command.report("usage", ads, "--json", "-constraint", constraint).by("Owner")) == owners


def test_a_constraint_takes_all_runs_of_the_jobs_that_it_selects(command):
    history, epochs = restarted(FIRST, THIRD)
    result = command.report("usage", [*epochs, history], "--json", "-constraint", "ExitCode == 0")
    assert result.by("Owner") == {"user1": (6, 4, 2, 0)}


@pytest.mark.parametrize(
    "options, cause",
    [
        (["-constraint", "Owner =="], "not a ClassAd expression"),
        (["-constraint", "false) || (true"], "not a ClassAd expression"),
        (["--since", "last-ish"], "is not a time"),
        (["--since", "2026-03-02", "--until", "2026-03-01"], "is not before"),
        (["--pool", "cm"], "either"),
    ],
)
def test_bad_options_are_named(command, options, cause):
    result = command.report("usage", [job(1)], *options)
    assert (result.code, result.out) == (1, "")
    assert cause in result.err


def test_without_a_pool_it_says_so(command):
    result = command("report", "usage")
    assert result.code == 1 and "--pool" in result.err


def test_the_table_has_a_total_and_the_period(command):
    lines = command.report("usage", [job(1, hours=3), job(2, "user2", gpus=[1.0])]).out.splitlines()
    assert lines[-3].split() == ["TOTAL", "4.00", "2.50", "1.50", "0.00", "62%", "2"]
    assert lines[-1] == "Covers 2026-03-01 00:00 UTC to 2026-03-01 03:00 UTC, from history."


def test_names_stay_text(command):
    names = ["=1+1", "@SUM(A1)", 'a,"b"', "\x1b[2Jx", "é\\", "x'); --"]
    ads = [job(number, name) for number, name in enumerate(names, 1)]
    assert set(command.report("usage", ads, "--json").by("Owner")) == set(names)
    assert "\x1b" not in command.report("usage", ads).out
    rows = csv.DictReader(io.StringIO(command.report("usage", ads, "--csv").out))
    spelled = ["'" * (name[0] in "=@") + name.replace("\x1b", "\\x1b") for name in names]
    assert {row["Owner"]: row["GPUHoursUsed"] for row in rows} == dict.fromkeys(spelled, "0.5")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(10, 9999), min_size=1, max_size=5), st.data())
def test_runs_add_up_to_the_wall_time_whichever_epoch_ads_survive(lengths, data):
    runs = [job(1, at=3 * number, hours=seconds / HOUR) for number, seconds in enumerate(lengths)]
    history, epochs = restarted(*runs)
    ads = data.draw(st.permutations([history, *data.draw(st.lists(st.sampled_from(epochs)))]))
    counted = list(runs_from_ads(map(AdParser(ATTRIBUTES).from_json, ads)))
    assert sum(run.seconds for run in counted) == sum(lengths)
    assert sum(run.stands_for for run in counted) == len(lengths)
