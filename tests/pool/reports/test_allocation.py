"""The rules of the allocation table: leases, outages, timelines and names."""

from types import SimpleNamespace

import pytest
from pytest import approx

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.leases.database import changing
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, any_gpus
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.allocation import database
from condor_gpu_monitor.pool.allocation.leases import Outage
from condor_gpu_monitor.pool.allocation.runs import json_rows, load_runs
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.reader import JobHistory
from tests.pool.reports.ads import A100, HOUR, MARCH, gpu, job, restarted
from tests.pool.reports.test_cost import FLAT, bill, totals
from tests.pool.reports.timelines import timed


def test_a_run_that_hangs_into_the_next_month_is_idle_there(command):
    ads = [timed(1, (30, 0.9, 1000), (60, 0.0, 1000), at=31 * 24 - 1), job(2, gpus=[], at=32 * 24)]
    months = bill(command, ads, FLAT, "--by", "month").by("Month", "GPUHoursUsed", "GPUHoursIdle")
    assert months == {"2026-03": approx((0.9, 0.1)), "2026-04": (0, 2)}
    assert command.report("usage", ads, "--json", "--since", "2026-04").by("Owner") == {"user1": (2, 0, 2, 0)}


def test_both_shares_of_a_gpu_are_one_gpu_and_half_a_slice_is_half(command):
    twice = {"RequestGPUs": 2, "GpusProvisioned": 2, "AssignedGPUs": "GPU-00000000,GPU-00000000"}
    half = gpu(1.0, 1, "NVIDIA A30", Profile="1g.6gb", Share=1 / 8)
    ads = [job(1, hours=10, gpus=[0.9], **twice), job(2, "user2", hours=10, gpus=[half])]
    assert command.report("usage", ads, "--json").by("Owner")["user1"] == approx((10, 9, 1, 0))
    assert totals(command, ads, "Model,PerHour\n*,1\nA30 1g.6gb,0.40\n") == {
        "user1": "10.00",
        "user2": "2.00",
    }


def test_a_run_with_no_ad_fills_only_one_lease_and_only_while_it_ran(command):
    for number in 0, 1:
        command.lease("user1", f"GPU-0000000{number}", "2026-03-01", "2026-03-03")
    history, _ = restarted(job(1, at=30, hours=10), job(1, at=44, hours=4))
    rates = "Model,PerHour,From\n*,10,\n*,1,2026-03-02\n"
    assert totals(command, [history], rates) == {"user1": f"{2 * (24 * 10 + 24 * 1)}.00"}


def test_a_job_restarted_elsewhere_leaves_a_lease_s_hours_known(command):
    command.lease("user2", "GPU-00000001", "2026-03-01", "2026-03-01T10:00")
    elsewhere = {"LastRemoteHost": "slot1@node2"}
    ads = [restarted(job(1, hours=3, **elsewhere), job(1, at=6, hours=5, **elsewhere))[0]]
    billed = bill(command, ads, FLAT, "--by", "lease").by("Lease", "GPUHoursReservedIdle")
    assert billed == {1: (10,), None: (0,)}
    assert command.report("leases", ads, "--json").by("Lease", "GPUHoursReservedIdle") == {1: (10,)}
    assert command.report("idle", ads, "--json").by("Kind", "GPUHours")["reserved"] == (10,)


def test_of_too_many_jobs_the_earliest_fills_a_lease_in_any_order_of_the_input(command):
    with changing("leases.db", "operator", MARCH) as leases:
        one = any_gpus(1, LeasedGpu("", A100, among=4))
        leases.add(Lease("user1", "a deadline", "node1", one, MARCH, MARCH + 4 * HOUR))
    ads = [job(1, at=1, hours=3, gpus=[gpu(0.0, 0)]), job(2, hours=4, gpus=[gpu(1.0, 1)])]
    for given in ads, ads[::-1]:
        assert command.report("leases", given, "--json").by("Lease", "GPUHoursUsed") == {1: (4,)}


def test_a_lease_after_the_history_s_end_has_no_known_use(command):
    command.lease("user1", "GPU-00000000", "2026-03-01", "2026-03-01T04:00")
    command.lease("user1", "GPU-00000000", "2026-03-05", "2026-03-06")
    found = command.report("leases", [job(1, at=1, hours=3, gpus=[1.0])], "--json")
    assert found.by("Lease", "Use", "GPUHoursReserved", "GPUHoursOthers", "GPUHoursReservedIdle") == {
        1: ("used", 4, 0, 1),
        2: ("unknown", 24, 0, None),
    }


def test_flocked_jobs_are_not_charged_and_joined_names_are_told(command):
    ads = [
        job(1, hours=10, User="user1@a.example.org", ProjectName="Astro"),
        job(2, at=10, hours=10, User="user1@b.example.org", ProjectName="astro"),
        job(3, "user2", hours=7, LastRemotePool="cm.example.net", LastRemoteHost="slot1@far"),
    ]
    result = bill(command, ads, "Model,PerHour,FreeHours\n*,4,10\n", "--by", "project")
    assert result.by("Project", "CostTotal") == {"astro": ("40.00",)}
    assert "7.00 GPU-hours were on another pool's GPUs" in result.err
    assert "user1@a.example.org and user1@b.example.org" in result.err


def test_a_lease_does_not_pay_for_gpus_that_are_down(command):
    def outage(machine, number, since, until):
        device = None if number is None else Gpu(id=f"GPU-{number:08x}", model=A100)
        return Outage(f"{machine}.example.org", device, MARCH + since * HOUR, MARCH + until * HOUR)

    kinds = {
        "named": (LeasedGpu("GPU-00000000"), LeasedGpu("GPU-00000001")),
        "counted": any_gpus(2, LeasedGpu("", A100, among=4)),
        "unsized": any_gpus(2, LeasedGpu("", "A100")),
    }
    leases = [
        Lease("user1", "test", machine, gpus, MARCH, MARCH + 10 * HOUR, id=number)
        for number, (machine, gpus) in enumerate(kinds.items(), 1)
    ]
    outages = [outage(machine, None, 8, 12) for machine in kinds]
    outages += [outage("named", 0, 0, 4), outage("named", 2, 0, 10), outage("unsized", 0, 0, 4)]
    # Two GPUs still work and are free until a third fails. The job is on one that is in quarantine.
    outages += [outage("counted", 0, 0, 6), outage("counted", 1, 0, 6), outage("counted", 2, 3, 6)]
    ads = [
        job(1, hours=1, LastRemoteHost="slot1@named.example.org"),
        job(2, "user2", hours=6, LastRemoteHost="slot1@counted.example.org"),
        job(3, at=11, gpus=[]),
    ]
    history = JobHistory([command.file(ads)], Pool(None, [], 1), Period())
    stored = SimpleNamespace(period=Period(), coverage=history.coverage, outages=lambda: outages)
    stored.create_runs = lambda target, attributes: load_runs(target, history.converted_jobs(json_rows))
    with allocation_table(stored, leases) as table:
        found = table.database.rows(
            "SELECT lease, sum(held) / 3600, sum(reserved) / 3600, sum(down) / 3600 FROM allocations "
            "WHERE lease NOTNULL GROUP BY ALL ORDER BY ALL"
        )
    assert found == [(1, 1, 12, 3 + 4), (2, 0, 13, 3 + 4), (3, 0, 16, 4)]


def ended(status, **more):
    return {"JobStatus": status, "LastJobStatus": 2, "ExitCode": None, "CompletionDate": 0, **more}


def test_lost_work_keeps_evictions_apart_from_failures(command):
    evicted = ended(1, LastVacateTime=MARCH + 30 * HOUR, CommittedTime=6 * HOUR)
    ads = [
        job(1, at=20, hours=10, **evicted),
        job(2, at=40, hours=2, ExitCode=1),
        job(3, at=42, hours=3, **ended(3)),
        job(4, at=45),
    ]
    fields = "GPUHoursAllocated", "GPUHoursLost", "GPUHoursLostToEviction", "GPUHoursFailed"
    assert command.report("usage", ads, "--json", "--by", "outcome").by("Outcome", *fields) == {
        "evicted": (10, 4, 4, 0),
        "failed": (2, 0, 0, 2),
        "removed": (3, 3, 0, 0),
        "completed": (1, 0, 0, 0),
    }
    days = command.report("usage", ads[:1], "--json", "--by", "day").by("Day", "GPUHoursLost")
    assert days == {"2026-03-01": (0,), "2026-03-02": (4,)}


@pytest.mark.parametrize("report", ["usage", "cost"])
def test_by_job_has_ids_that_a_spreadsheet_keeps_apart(command, report):
    ads = [job(7, at=proc, ProcId=proc, GlobalJobId=f"ap1#7.{proc}#1") for proc in (1, 10)]
    rates = ["--rates", command.file(FLAT, "rates.csv")] * (report == "cost")
    rows = command.report(report, ads, "--json", "--by", "job", *rates).by("JobId", "ClusterId", "ProcId")
    assert rows == {"7.1": (7, 1), "7.10": (7, 10)}


def test_a_statement_that_cannot_spill_gets_more_memory_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(database, "MEBIBYTES", 4)
    monkeypatch.setattr(database, "MOST_MEBIBYTES", 64)
    listing = "SELECT len(list(range)) FROM range(?)"
    with database.temporary_database() as temporary:
        assert temporary.rows(listing, 500_000) == [(500_000,)]
        with pytest.raises(UserError, match="out of memory"):
            temporary.rows(listing, 50_000_000)
