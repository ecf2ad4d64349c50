"""`report idle`: on slot ads as the monitor publishes them, and over a history."""

import pytest

from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules
from condor_gpu_monitor.pool.reports.idle.now import IdleNow, idle_table
from condor_gpu_monitor.pool.reports.idle.slot import Viewpoint
from condor_gpu_monitor.pool.reports.leases.use import LeaseUse
from tests.pool.reports.ads import HOUR, MARCH, gpu, job, stock

NOW = MARCH + 10 * HOUR


def slot(statuses=({"Utilization": 0.0},), average=0.5, age=10 * HOUR, idle=None, **attributes):
    ids = [f"GPU-{number:08x}" for number in range(len(statuses))]
    devices = [gpu(status.get("Average", average), number) for number, status in enumerate(statuses)]
    times = {"Start": NOW - age, "Updated": NOW, "IdleSince": idle and NOW - idle}
    ad = {
        "Name": "slot1_1@node1",
        "Machine": "node1",
        "MyCurrentTime": NOW,
        "State": "Claimed",
        "Activity": "Busy",
        "JobStart": NOW - age,
        "GlobalJobId": "ap1#1.0#1",
        "JobId": "1.0",
        "RemoteUser": "user1@ap1",
        "AssignedGPUs": ",".join(ids),
        "GPUsMonitorUpdated": NOW,
        "GPUsStatus": [{"Id": name, "Health": "ok", **status} for name, status in zip(ids, statuses)],
        "GPUsAverageUsage": average,
        "GPUsDetailUsage": {**times, "Devices": devices},
        **attributes,
    }
    return LiveSlot({name.lower(): value for name, value in ad.items() if value is not None})


def rows(slots, jobs=None, **rules):
    findings = IdleNow(
        LeaseUse([], Period(), NOW, slots), Coverage(Period()), jobs or {}, IdleRules(**rules), Viewpoint()
    )
    return idle_table(findings.findings(), IdleRules(**rules), None).rows


LOW_SM = {"Utilization": 1.0, "SMActivity": 0.01, "SMIdleSince": NOW - 20 * HOUR}
NOW_CASES = {
    "busy": (slot([{"Utilization": 0.9}]), None),
    "went idle": (slot(idle=5 * HOUR), ("went-idle", 5)),
    "went idle so early that its average is low": (slot(average=0.03, idle=9.5 * HOUR), ("went-idle", 9.5)),
    "never used": (slot(average=0.0, idle=10 * HOUR), ("never-used", 10)),
    "busy with one thread": (slot([LOW_SM], average=1.0), ("barely-used", 10)),
    "one of two": (slot([{"Utilization": 1.0}, {"Utilization": 0.0, "Average": 0.0}]), ("partly-idle", 10)),
    "loading its data": (slot(average=0.0, age=60, idle=60), ("starting", None)),
    "transferring input": (slot(GPUsDetailUsage=None, GPUsReasonUsage="not-measured"), ("starting", None)),
    "a slice without counters": (slot([{}], GPUsReasonUsage="no-counters"), ("unmeasured", None)),
    "doubtful": (slot(idle=HOUR, GPUsReasonUsage="bad-values"), ("unmeasured", None)),
    "a dead monitor": (slot(idle=HOUR, GPUsMonitorUpdated=NOW - 600), ("unmeasured", None)),
    "no monitor": (slot(GPUsDetailUsage=None, GPUsMonitorUpdated=None), ("unmeasured", None)),
    "lost": (slot([{"Health": "lost"}], idle=HOUR), ("unmeasured", None)),
    "claimed": (slot(Activity="Idle", EnteredCurrentActivity=NOW - HOUR), ("claimed", 1)),
    "running, which is all that stops-early says": (
        slot(idle=HOUR, GPUsReasonUsage="stops-early"),
        ("went-idle", 1),
    ),
    "on another GPU": (slot(idle=HOUR, GPUsReasonUsage="wrong-gpu"), ("unmeasured", None)),
    "suspended": (slot(idle=HOUR, Activity="Suspended"), ("suspended", None)),
    "a slot too new for the monitor's report": (slot(idle=HOUR, GPUsMonitorUpdated=None), ("went-idle", 1)),
    "closed": (slot(State="Unclaimed", Activity="Idle", Start=False), ("closed", None)),
    "drained": (slot(State="Drained", Activity="Idle"), ("closed", None)),
    "offline": (slot(State="Unclaimed", Activity="Idle", OfflineGPUs="GPU-00000000"), ("closed", None)),
    "free": (slot(State="Unclaimed", Activity="Idle"), ("free", None)),
}


@pytest.mark.parametrize("case", NOW_CASES)
def test_kinds_now(case):
    ad, expected = NOW_CASES[case]
    assert [(row["Kind"], row["GPUHoursIdle"]) for row in rows([ad])] == ([expected] if expected else [])


def test_a_gpu_that_its_job_did_not_ask_for():
    (row,) = rows([slot(GPUsDetailUsage=None)], {"ap1#1.0#1": {}})
    assert (row["Kind"], row["Owner"], row["GPUHoursIdle"]) == ("not-requested", "user1", 10)


def test_gpus_beyond_the_request_are_surplus():
    busy, unused = {"Utilization": 0.9, "Average": 0.9}, {"Utilization": 0.0, "Average": 0.0}
    found = rows([slot([busy, unused, unused, unused])], {"ap1#1.0#1": {"requestgpus": 2}})
    assert [(row["Kind"], row["GPUHoursIdle"]) for row in found] == [("partly-idle", 10), ("surplus", 20)]
    assert (found[0]["ClusterId"], found[0]["ProcId"]) == (1, 0)


def test_a_new_job_is_not_judged_by_the_reading_of_the_job_before_it():
    assert rows([slot([{"Utilization": 1.0, "SMActivity": 0.01}], age=3)]) == []


def test_a_gpu_with_a_stale_context_is_not_free():
    status = {"StaleContexts": [{"Pid": 77, "Memory": 40000}]}
    assert [row["Kind"] for row in rows([slot([status], State="Unclaimed", Activity="Idle")])] == [
        "stale-context"
    ]


def test_a_stale_context_is_listed_once_and_a_parent_slot_frees_nothing():
    status = {
        "Utilization": 0.9,
        "StaleContexts": [{"Pid": 77, "Owner": "user2", "Age": 600, "JobId": "3.0"}],
    }
    (row,) = rows([slot([status], PartitionableSlot=True), slot([status])])
    assert (row["Kind"], row["Owner"], row["JobId"], row["Seconds"]) == ("stale-context", "user2", "3.0", 600)
    assert row["Command"] == "ssh node1 sudo kill 77"


def test_thresholds():
    light = slot([{"Utilization": 0.9, "SMActivity": 0.15}])
    assert rows([light]) == []
    assert [(row["Kind"], row["Seconds"]) for row in rows([light], below=0.2)] == [("barely-used", None)]
    assert rows([slot([LOW_SM])], below=0.005) == []
    assert rows([slot(idle=HOUR)], longer_than=2 * HOUR) == []


def test_a_schedd_s_name_stays_one_word_of_the_command():
    (row,) = rows([slot(idle=HOUR, GlobalJobId="a; b#1.0#1")])
    assert row["Command"] == "condor_hold -reason 'its GPUs were idle' -name 'a; b' 1.0"


def test_kinds_over_a_history(command):
    command.lease("user8", "GPU-00000009", "2026-03-01", "2026-03-01T06:00")
    ads = [
        job(1, "busy", hours=10, gpus=[0.9], detail={"IdleSince": MARCH + 10 * HOUR - 30}),
        job(2, "user2", hours=10, gpus=[0.0], detail={"IdleSince": MARCH}),
        job(3, "user2", hours=2, gpus=[0.01]),
        job(4, "user3", hours=10, gpus=[0.02], detail={"IdleSince": MARCH + HOUR // 4}),
        job(5, "user4", hours=3, gpus=[1.0, 0.0, 0.0]),
        job(6, "user5", hours=4, gpus=[gpu(1.0, SMAverage=0.01)]),
        job(7, "user6", hours=5, gpus=[None]),
        job(8, "user7", hours=7, gpus=[0.0], RequestGPUs=None),
        job(9, "user9", hours=0.1, gpus=[0.0]),
    ]
    for number, ad in enumerate(ads, 1):  # Jobs on one GPU at one time would share its cost.
        ad["LastRemoteHost"] = f"slot1@node{number}"
    rates = command.file("Model,PerHour\n*,2\n", "rates.csv")
    result = command.report("idle", ads, "--json", "--rates", rates)
    assert result.by("Owner", "Kind", "GPUHours", "Cost", "Worst") == {
        "user2": ("never-used", 12, "24.00", "2.0"),
        "user3": ("went-idle", 9.75, "19.50", "4.0"),
        "user4": ("partly-idle", 6, "12.00", "5.0"),
        "user5": ("barely-used", 4, "8.00", "6.0"),
        "user6": ("unmeasured", 5, "10.00", "7.0"),
        "user7": ("not-requested", 7, "14.00", "8.0"),
        "user8": ("reserved", 6, "12.00", "1"),
        "user9": ("starting", 0.1, "0.20", "9.0"),
    }
    assert command(*result.json[0]["Command"].split()[1:], "--json").json["Owner"] == "user2"
    last = command.report("idle", ads, "--json", "--for", "2h", "--until", "2026-03-01T10:00")
    assert last.by("Owner", "GPUHours") == {"user2": (2,), "user3": (2,)}


def test_surplus_gpus_over_a_history(command):
    ads = [
        job(1, "user1", gpus=[0.9, 0, 0, 0], RequestGPUs=1),
        job(2, "user2", gpus=[0.9] * 4, RequestGPUs=1),
        stock(3, 0.9, owner="user3", gpus=[0] * 4, RequestGPUs=1),
    ]
    found = command.report("idle", ads, "--json").by("Owner", "Kind", "GPUHours", "GPUHoursIdle")
    assert found == {"user1": ("surplus", 3, 3), "user3": ("surplus", 3, 3)}


def test_idle_hours_have_the_bill_s_prices(command):
    rates = "Model,From,PerHour,AboveHours\n*,,4,\n*,,2,6\n*,2026-04-01,6,\n"
    options = "--json", "--rates", command.file(rates, "rates.csv")
    [row] = command.report("idle", [job(1, hours=10, gpus=[0.0])], *options).json
    assert row["Cost"] == "32.00"  # 6 hours at 4.00 and 4 at 2.00


def test_every_hour_has_a_kind_and_takes_any_key(command):
    ads = [
        job(1, at=22, hours=4, gpus=[0.75], ProjectName="a"),
        job(2, hours=3, transfer=1, gpus=[0.25], ProjectName="b"),
        job(3, hours=10, gpus=[0.5], GPUsReasonUsage="partial", GPUsCoverageUsage=0.9, ProjectName="c"),
    ]
    found = command.report("idle", ads, "--json", "--every-hour", "--by", "project,day").json
    assert [
        (it["Day"][-1], it["Project"], it["Kind"], it["GPUHours"], it["GPUHoursIdle"]) for it in found
    ] == [
        ("1", "c", "busy", 9, 4.5),
        ("1", "b", "underused", 2, 1.5),
        ("1", "a", "busy", 2, 0.5),
        ("1", "b", "transfer", 1, 0),
        ("1", "c", "no-readings", 1, 0),
        ("2", "a", "busy", 2, 0.5),
    ]
    assert "are for a period" in command("report", "idle", "--every-hour").err


@pytest.mark.parametrize(
    "reason, coverage, expected",
    [
        ("throttled", 1.0, {"doubtful": (10,)}),
        ("partial", 0.01, {"doubtful": (0.1,), "unmeasured": (9.9,)}),
        ("wrong-gpu", 1.0, {"unmeasured": (10,)}),
        ("one-node", 1.0, {"never-used": (10,)}),
    ],
)
def test_a_past_run_is_called_idle_only_on_sure_figures(command, reason, coverage, expected):
    ad = job(1, hours=10, gpus=[0.0], GPUsReasonUsage=reason, GPUsCoverageUsage=coverage)
    assert command.report("idle", [ad], "--json").by("Kind", "GPUHours") == expected
