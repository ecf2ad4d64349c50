"""`report pool`, on ads as a collector gives them. tests/scenarios/test_quarantine.py asks a real one."""

import json
import time

import classad2
import htcondor2
import pytest

from condor_gpu_monitor.common.attributes.text import Expression, literal
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, any_gpus
from condor_gpu_monitor.pool.ads.survey import plain_slot
from condor_gpu_monitor.pool.reports.pool.nodes import nodes_of
from condor_gpu_monitor.pool.reports.pool.views import pool_table
from tests.pool.reports.slot_ads import NOW, busy, free, gpu_id, idle, lost, node

USES = "Busy", "Idle", "Unmeasured", "Leased", "Free", "Closed", "Sick", "Blocked"
A, B = gpu_id("n1", 0), gpu_id("n1", 1)
NO_MONITOR = dict.fromkeys(("GPUsStatus", "GPUsMonitorUpdated", "GPUsMonitorVersion", "GPUsDetailUsage"))
XID = [{"Ids": f"{A},{B}", "Cause": "xid", "Detail": "it had Xid 119", "Since": NOW - 60}]


def as_read(ads):
    return [plain_slot(classad2.ClassAd(literal(ad)), set(map(str.lower, ad))) for ad in ads]


def row(ads, leases=()):
    [found] = pool_table(nodes_of(as_read(ads), leases, NOW), "json").rows
    assert sum(found[use] for use in USES) == found["GPUs"]
    return found


def counts(ads, leases=()):
    return {use: count for use in USES if (count := row(ads, leases)[use])}


def shared(*jobs):
    """One GPU under -repeat 4."""
    whole = {**node("n1", [free])[0], "AssignedGPUs": ",".join([A] * 4)}
    return [whole, *(node("n1", [job])[1] for job in jobs)]


def pilot(address):
    return node("n1", [free], AssignedGPUs="CUDA0", MyAddress=address, **NO_MONITOR)


def bare(**attributes):
    return node("n1", [busy, busy, free], AssignedGPUs=None, GPUs=1, **NO_MONITOR, **attributes)


CASES = {
    "a mix": (node("n1", [busy, busy, idle, free, lost]), {"Busy": 2, "Idle": 1, "Free": 1, "Sick": 1}),
    "a claim with no job": (node("n1", [busy], Activity="Idle"), {"Idle": 1}),
    "no monitor": (node("n1", [busy, free], **NO_MONITOR), {"Unmeasured": 1, "Free": 1}),
    "a stale monitor": (node("n1", [idle], GPUsMonitorUpdated=NOW - 200), {"Unmeasured": 1}),
    "a silent startd": (node("n1", [busy, free], LastHeardFrom=NOW - 800), {"Unmeasured": 2}),
    "START is false": (node("n1", [busy, free], Start=False), {"Busy": 1, "Closed": 1}),
    "START asks of the job": (node("n1", [free], Start=Expression("TARGET.Ok =?= true")), {"Free": 1}),
    "offline, and one so from the start": (
        node("n1", [free, free], OfflineGPUs=f"{A},GPU-9"),
        {"Free": 1, "Closed": 2},
    ),
    "quarantined under a job": (node("n1", [busy, free, free], GPUsQuarantine=XID), {"Sick": 2, "Free": 1}),
    "quarantined with no monitor": (node("n1", [free, free], GPUsQuarantine=XID, **NO_MONITOR), {"Sick": 2}),
    "a stale context, and a display server": (
        node("n1", [({"StaleContexts": [{"Pid": 7, "Memory": mib}]}, False) for mib in (40000, 4)]),
        {"Blocked": 1, "Free": 1},
    ),
    "unfit": (node("n1", [({"Unfit": "remap-failed"}, False)]), {"Sick": 1}),
    "shared": (shared(idle, busy, idle), {"Busy": 1}),
    "two startds on one GPU": (node("n1", [busy]) + node("n1", [free], MyAddress="<2>"), {"Busy": 1}),
    "two pilots": (pilot("<1>") + pilot("<2>"), {"Free": 2}),
    "a bare count": (bare(), {"Unmeasured": 2, "Free": 1}),
    "kept for a lease": (
        node("n1", [busy, free, free], GPUsKept=Expression("2 - 1")),
        {"Busy": 1, "Leased": 1, "Free": 1},
    ),
    "shares kept for a lease": ([{**shared()[0], "GPUsKept": 4}], {"Leased": 1}),
    "junk": (
        node("n1", [free], GPUsStatus=[7, {"Id": A, "Health": [1]}], GPUsQuarantine="x", GPUsKept="y"),
        {"Free": 1},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_gpu_counts_once(case):
    assert counts(CASES[case][0]) == CASES[case][1]


def test_the_database_says_what_is_leased_unless_the_node_enforces_it():
    gpus = LeasedGpu(A), LeasedGpu(f"{B}-0000-4000-8000-000000000000")
    lease = Lease("user1", "a deadline", "n1.example.org", gpus, NOW - 60, NOW + 60)
    assert counts(node("n1", [busy, free, free]), [lease]) == {"Busy": 1, "Leased": 1, "Free": 1}
    assert counts(node("n1", [busy, free, free]), [lease._replace(expires=NOW)]) == {"Busy": 1, "Free": 2}
    assert counts(node("n1", [busy, free, free], GPUsKept=0), [lease]) == {"Busy": 1, "Free": 2}
    # The holder's job is one of the three.
    any_three = lease._replace(gpus=any_gpus(3, LeasedGpu("")))
    assert counts(node("n1", [free, free, free, busy]), [any_three]) == {"Busy": 1, "Leased": 2, "Free": 1}


@pytest.mark.parametrize(
    ("attributes", "monitor", "needs_attention"),
    [
        ({}, "ok", False),
        ({"GPUsMonitorVersion": "0.10.0"}, "ok", False),
        ({"GPUsMonitorVersion": "0.1.0"}, "old", True),
        ({"GPUsMonitorUpdated": NOW - 121}, "stale", True),
        # The collector's copy is old by design.
        (
            {"GPUsMonitorUpdated": NOW - 310, "MyCurrentTime": NOW - 300, "LastHeardFrom": NOW - 300},
            "ok",
            False,
        ),
        ({"LastHeardFrom": NOW - 800}, "silent", True),
        ({"GPUsStatus": [{"Id": A, "Health": "paused"}]}, "paused", True),
        (NO_MONITOR, "missing", True),
        ({**NO_MONITOR, "DaemonStartTime": NOW - 5}, "starting", False),
        ({"GPUsLeasesProblem": "the file is damaged"}, "ok", True),
    ],
)
def test_the_monitors_state(attributes, monitor, needs_attention):
    found = row(node("n1", [free], **attributes))
    assert (found["Monitor"], found["NeedsAttention"]) == (monitor, needs_attention)
    assert bool(found["Detail"]) == needs_attention


def test_one_startds_monitor_does_not_hide_anothers_absence():
    assert row(node("n1", [free]) + pilot("<2>"))["Monitor"] == "missing"


@pytest.fixture
def report(command, monkeypatch):
    def run(ads, *options):
        monkeypatch.setattr("condor_gpu_monitor.cli.pool.report_pool.survey", lambda pool: as_read(ads))
        return command("report", "pool", *options)

    return run


def test_cron_hears_only_of_trouble(report):
    well = node("n2", [busy, free], now=int(time.time()))
    sick = node("n1", [free, free, lost], now=int(time.time()), GPUsQuarantine=XID)
    assert tuple(report(well, "--problems")) == (0, "", "")
    code, text, _ = report(well + sick, "--problems")
    assert code == 3 and "n2" not in text and "1 node(s) need attention" in text
    assert f"{A}, {B}, in quarantine since 2027-01-15 07:59" in text and "it had Xid 119 [xid]" in text
    assert f"{gpu_id('n1', 2)}, not in quarantine: the GPU is lost" in text

    code, text, _ = report(sick + well, "--json")
    assert code == 3 and [node["Machine"] for node in json.loads(text)] == ["n2", "n1"]
    assert [gpu["QuarantinedSince"] for gpu in json.loads(text)[1]["SickGPUs"]] == [NOW - 60, NOW - 60, None]
    assert "5 GPU(s) on 2 node(s): 1 busy, 1 free, 3 sick" in report(sick + well)[1]
    assert report(well, "--csv")[1].splitlines()[1].startswith("n2,NVIDIA A100-SXM4-80GB,2,1,0,0,0,1,0,0,ok")
    assert report([], "--problems")[0] == 3


def test_an_export_serves_for_the_leases_and_a_damaged_file_hides_no_gpu(report, command):
    ads = node("node1", [free, free, lost], now=int(time.time()))
    command.lease("user1", gpu_id("node1", 0), "now", "1d")
    command("lease", "export", "copy.json")
    assert "1 leased, 1 free, 1 sick" in report(ads, "--leases", "copy.json").out
    code, text, error = report(ads, "--leases", command.file("{", "copy.json"))
    assert code == 3 and "2 free, 1 sick" in text and "copy.json is damaged" in error


def test_a_machine_in_no_pool_is_told_so(command):
    assert not htcondor2.param.get("COLLECTOR_HOST")
    code, _, error = command("report", "pool")
    assert code == 1 and "give --pool" in error


def test_a_stale_context_needs_attention_even_under_a_job():
    stale = {**busy[0], "StaleContexts": [{"Pid": 7, "Owner": "user2", "Memory": 40000}]}
    found = row(node("n1", [(stale, True)]))
    assert (found["Busy"], found["NeedsAttention"]) == (1, True)
    assert found["Detail"] == f"{A} has 1 stale context(s) with 40,000 MiB, such as process 7 of user2"
