"""Bills on ads as sites have them: slices, pilots, shares, suspended jobs and odd values."""

import pytest

from tests.pool.reports.ads import A100, gpu, job, stock
from tests.pool.reports.test_cost import FLAT, bill, totals

H100 = "NVIDIA H100 80GB HBM3"
RATES = "Model,PerHour\nH100,4.00\nA100,2.10\nA30,1\n*,0.50\n"


@pytest.mark.parametrize(
    "name, row, total",
    [
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", "", "9.00"),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", "A100 3g.20gb,1", "10.00"),
        ("NVIDIA A30 MIG 1g.6gb", "", "2.50"),
    ],
)
def test_a_slice_that_only_the_stock_monitor_saw(command, name, row, total):
    ad = stock(1, None, hours=10, AssignedGPUs="MIG-0a1b2c3d", MachineAttrGPUs_DeviceName0=name)
    assert totals(command, [ad], RATES + row) == {"user1": total}


def test_hours_at_the_general_rate_for_want_of_a_model_are_named(command):
    assert (
        "10.00 GPU-hours were on GPUs whose model no ad names"
        in bill(command, [stock(1, 0.5, hours=10)], RATES).err
    )
    assert "no ad names" not in bill(command, [stock(1, 0.5)], FLAT).err


def test_pilots_on_one_host_each_pay_for_their_own_gpu(command):
    named = {"AssignedGPUs": "CUDA0", "MachineAttrGPUs_DeviceName0": H100}
    ads = [stock(n, 0.5, hours=10, LastRemoteHost=f"slot1@glidein_{n}_1@node1", **named) for n in range(1, 5)]
    assert totals(command, ads, RATES) == {"user1": "160.00"}
    assert len(bill(command, ads, RATES, "--by", "gpu").json) == 4


@pytest.mark.parametrize("shares, total", [([1.0], "40.00"), ([0.5], "20.00"), ([1.0, 0.5], "60.00")])
def test_several_shares_of_one_gpu_pay_for_it_once(command, shares, total):
    devices = [gpu(0.25, number, H100, Share=share) for number, share in enumerate(shares)]
    count = len(shares) + 1
    ids = ",".join(device["Id"] for device in [devices[0], *devices])
    ad = job(1, hours=10, gpus=devices, RequestGPUs=count, GpusProvisioned=count, AssignedGPUs=ids)
    assert totals(command, [ad], RATES) == {"user1": total}


def test_two_shares_under_the_stock_monitor(command):
    ad = stock(1, 0.5, hours=10, gpus=[0, 0], AssignedGPUs="GPU-1a2b3c4d,GPU-1a2b3c4d")
    assert totals(command, [ad]) == {"user1": "10.00"}


def test_suspended_time_is_not_charged_and_the_job_that_ran_meanwhile_pays_in_full(command):
    paused = job(1, hours=10, gpus=[0.7], CumulativeSuspensionTime=3 * 3600, TotalSuspensions=1)
    result = bill(command, [paused, job(2, "user2", at=2, hours=3, gpus=[1.0])])
    assert result.by("Owner", "CostIdle", "CostTotal") == {
        "user1": ("0.00", "7.00"),
        "user2": ("0.00", "3.00"),
    }
    assert "3.00 GPU-hours were spent suspended, and are not charged" in result.err


def test_a_suspended_job_pays_for_its_energy_and_none_is_lost_between_days(command):
    paused = {"hours": 10, "CumulativeSuspensionTime": 3 * 3600, "GPUsEnergyUsage": 7 * 3.6e6}
    ads = [job(1, **paused), job(2, at=43, **paused)]
    days = bill(command, ads, "Model,PerHour,PerKWh\n*,0,1\n", "--by", "day").by("Day", "CostTotal")
    assert list(days.values()) == [("7.00",), ("3.50",), ("3.50",)]


def test_another_schedd_s_job_keeps_a_lease_from_being_idle(command):
    command.lease("user2", "GPU-00000001", "2026-03-01", "2026-03-01T10:00")
    ads = [job(1, hours=10), job(1, "user2", hours=10, gpus=[gpu(0.5, 1)], GlobalJobId="ap2#1.0#1")]
    assert totals(command, ads, FLAT, "--name", "ap1").get("user2", "0.00") == "0.00"


@pytest.mark.parametrize("report", ["cost", "capacity"])
@pytest.mark.parametrize(
    "odd",
    [
        {"RemoteWallClockTime": 1e-320},
        {"gpus": [gpu(0.5, 1, Share=1e-320, Profile="1g.10gb")], "GPUsEnergyUsage": 9e14},
        {"gpus": [gpu(0.5, 1, Memory=1e300, MemoryTotal=1e-300)], "QDate": -1e14},
        {"LastRemoteHost": "slot1@" + "é" * 9999},
    ],
)
def test_an_odd_ad_leaves_the_others_hours_alone(command, report, odd):
    rates = ["--rates", command.file(FLAT, "rates.csv")] * (report == "cost")
    ads = [job(1, hours=10), job(2, "user2", at=20, **odd)]
    assert command.report(report, ads, "--json", "--by=owner", *rates).by("Owner", "GPUHoursUsed")[
        "user1"
    ] == (5,)


@pytest.mark.parametrize("row", ["A100 8OGB", "A1OO 80GB"])
def test_a_row_that_nearly_fits_is_named(command, row):
    result = bill(command, [job(1)], f"Model,PerHour\nA100,1.20\n{row},2.40\nNVIDIA H100,4\n")
    assert f"{A100} is priced by the row A100, while {row} fits no GPU" in result.err


@pytest.mark.parametrize(
    "first, second, currency",
    [
        ("4,USD", "1,usd", "USD"),
        ("4 eur,", "1 EUR,", "EUR"),
        ("€4,", "1,EUR", "EUR"),
        ("$4,usd", "1,", "USD"),
    ],
)
def test_one_currency_however_it_is_spelled(command, first, second, currency):
    result = bill(command, [job(1)], f"Model,PerHour,Currency\nA100,{first}\n*,{second}\n")
    assert result.by("Owner", "CostTotal", "Currency") == {"user1": ("4.00", currency)}


def test_a_sign_that_contradicts_the_currency_is_refused(command):
    assert "several currencies" in bill(command, [job(1)], "Model,PerHour,Currency\n*,$4,EUR\n").err
