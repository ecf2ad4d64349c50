"""Invoices, and rates with dates, free hours, tiers and CO2."""

import os
import random
from decimal import ROUND_HALF_UP, Decimal

import pytest

from tests.pool.reports.ads import A100, T4, gpu, job
from tests.pool.reports.test_cost import FLAT, bill, totals

LINE = "Kind", "Quantity", "Rate", "Amount"


def lines(*arguments):
    return [tuple(row[field] for field in LINE) for row in bill(*arguments, "--invoice").json]


def test_a_line_for_each_kind_at_each_rate(command):
    rates = "Model,PerHour,IdlePerHour,PerKWh\nA100,2,3.125,0.25\nT4,1\n"
    ads = [job(1, hours=5, transfer=1, gpus=[0.75], GPUsEnergyUsage=7.2e6), job(2, gpus=[gpu(1.0, 1, T4)])]
    assert lines(command, ads, rates) == [
        ("used", "3.0000", "2.00", "6.00"),
        ("idle", "1.0000", "3.125", "3.13"),
        ("unmeasured", "1.0000", "2.00", "2.00"),
        ("energy", "2.0000", "0.25", "0.50"),
        ("used", "1.0000", "1.00", "1.00"),
    ]


def test_each_line_checks_by_hand_and_the_lines_add_up_to_the_bill(command):
    rng = random.Random(1)
    devices = [gpu(rng.random(), n, rng.choice([A100, T4])) for n in range(40)]
    ads = [job(n, f"user{n % 8}", hours=rng.uniform(1, 9), gpus=[it]) for n, it in enumerate(devices, 1)]
    rates = "Model,PerHour,IdlePerHour,FreeHours\nA100,2.345,0.77,3\nT4,0.333,,\n"
    rows, sums = bill(command, ads, rates, "--invoice").json, {}
    for row in rows:
        quantity, rate, amount = (Decimal(row[field]) for field in LINE[1:])
        assert (quantity * rate).quantize(Decimal("0.01"), ROUND_HALF_UP) == amount
        sums[row["Owner"]] = sums.get(row["Owner"], 0) + amount
    assert {owner: str(amount) for owner, amount in sums.items()} == totals(command, ads, rates)
    assert {abs(Decimal(row["Amount"])) for row in rows if row["Kind"] == "rounding"} == {Decimal("0.01")}


@pytest.mark.parametrize("day", ["2026-03-02", "2 March 2026", "46083", "2026-03-02T01:00+01:00"])
def test_a_run_pays_each_rate_for_its_time_under_it(command, day):
    rates = f"Model,PerHour,From\nA100,3,{day}\nA100,1,\n"
    assert lines(command, [job(1, at=20, hours=10, gpus=[1.0])], rates) == [
        ("used", "6.0000", "3.00", "18.00"),
        ("used", "4.0000", "1.00", "4.00"),
    ]


def test_a_time_that_no_rate_holds_for(command):
    ads, rates = [job(1, at=20, hours=10)], "Model,PerHour,From\nA100,3,2026-03-02\n"
    refused = bill(command, ads, rates)
    assert (refused.code, refused.out) == (1, "") and f"{A100} before 2026-03-02" in refused.err
    general = bill(command, ads, rates + "*,1\n")
    assert general.json[0]["CostTotal"] == "22.00" and "at times when no row A100 holds" in general.err


TIERS = "Model,PerHour,FreeHours,AboveHours\n*,2,10,\n*,1,,30\n"


def test_free_hours_and_tiers_are_each_payer_s_in_each_month(command):
    ads = [job(1, hours=50), job(2, "user2", at=60, hours=8), job(3, at=31 * 24, hours=12)]
    assert totals(command, ads, TIERS) == {"user1": "64.00", "user2": "0.00"}  # 20 * 2 + 20 * 1, and 2 * 2
    by_month = bill(command, ads, TIERS, "--by", "month").by("Month", "CostTotal")
    assert by_month == {"2026-03": ("60.00",), "2026-04": ("4.00",)}


def test_a_group_s_members_share_its_free_hours(command):
    ads = [job(1, hours=15, AcctGroup="physics.a"), job(2, "user2", at=20, hours=5, AcctGroup="physics.b")]
    assert totals(command, ads, TIERS, "--by=owner", "--payer=group") == {"user1": "10.00", "user2": "0.00"}
    assert totals(command, ads, TIERS, "--by=group,owner", "--roll-up") == {"user1": "15.00", "user2": "5.00"}


def test_a_bill_for_part_of_a_month_has_that_part_of_its_free_hours(command):
    ads, rates = [job(1, hours=30)], "Model,PerHour,FreeHours\n*,1,310\n"
    result = bill(command, ads, rates, "--since", "2026-03-01", "--until", "2026-03-02")
    assert result.json[0]["CostTotal"] == "14.00" and "cut in proportion" in result.err


@pytest.mark.parametrize("row", ['*,1,"1,200"', "*;1;1.200", "*;1;1 200,0", "*,１,１２００"])
def test_free_hours_as_spreadsheets_save_them(command, row):
    rates = row[1].join(["Model", "PerHour", "FreeHours"]) + f"\n{row}\n"
    assert totals(command, [job(1, hours=625, gpus=[1.0, 1.0])], rates) == {"user1": "50.00"}


def test_co2_stands_beside_the_energy(command):
    ads = [job(1, GPUsEnergyUsage=36e6), job(2, at=1)]
    assert "CO2Kg" not in bill(command, ads).json[0]
    for result in (
        bill(command, ads, FLAT, "--grams-per-kwh=350"),
        bill(command, ads, "Model,PerHour,CO2\n*,1,350"),
    ):
        assert result.by("Owner", "EnergyKWh", "CO2Kg") == {"user1": (10, 3.5)}
        assert "1.00 GPU-hours have no energy figure" in result.err


def test_each_payer_gets_a_page_of_its_own_within_the_folder(command):
    names = ["physics", "Astro", "../up", "a/b", "a b", ".", "é" * 200, "_none", None]
    ads = [job(n, at=10 * n, hours=n, ProjectName=name) for n, name in enumerate(names, 1)]
    assert bill(command, ads, FLAT, "--by", "project", "--invoice-dir", "out/march").code == 0
    pages = {path.name.lower(): path.read_text() for path in (command.folder / "out/march").iterdir()}
    assert os.listdir("out") == ["march"] and not any(name.startswith((".", "-")) for name in pages)
    amounts = [page.partition('id="total"><b>')[2].partition("<")[0] for page in pages.values()]
    assert sorted(amounts) == [f"{n}.00" for n in range(1, 10)]
    assert "<b>1.00<" in pages["physics.html"] and "../up" not in pages["physics.html"]
    again = bill(command, ads[:1], FLAT, "--by", "project", "--invoice-dir", "out/march")
    assert "8 page(s) that are not of this bill" in again.err


def test_a_refused_bill_writes_no_invoice(command):
    assert bill(command, [job(1)], "Model,PerHour\nT4,1\n", "--invoice-dir", "out").code == 1
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    "rates, cause",
    [
        ("Model,PerHour,From\n*,1,soon\n", "line 2: From is 'soon', not a date"),
        ("Model,PerHour,From\n*,1,01/02/2026\n", "could be 2026-01-02 or 2026-02-01"),
        ("Model,PerHour,From\n*,1,2026-01\n*,2,2026-01-01\n", "line 3: * already has a rate"),
        ("Model,PerHour,From,Until\n*,1,2026-02,2026-01\n", "line 2: its Until is not after its From"),
        ("Model,PerHour,From,Until\n*,1,,2026-05\n*,2,2026-02,\n", "line 2: its Until is after the From"),
        ("Model,PerHour,AboveHours\n*,1,10\n", "line 2: * needs a row with the same From and no AboveHours"),
        ("Model,PerHour,FreeHours,AboveHours\n*,2,10,\n*,1,,5\n", "line 3: its AboveHours is not above"),
        ("Model,PerHour,FreeHours\n*,1,lots\n", "line 2: FreeHours is 'lots'"),
        ("Model,PerHour,Free (per year)\n*,1,10\n", "is in 'per year'"),
        ("Model,PerHour\n\x1b[2J,1\n\x1b[2J,2\n", "line 3: \\x1b[2J already has a rate"),
        ("Model,PerHour\nT\x004,1\n*,1\n", "is not plain text"),
        ("Model,PerHour,Discount\n*,1,10%\n", "has the column 'Discount'"),
    ],
)
def test_bad_terms_are_named(command, rates, cause):
    result = bill(command, [job(1)], rates)
    assert (result.code, result.out) == (1, "") and cause in result.err
