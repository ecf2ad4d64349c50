"""`report cost`, its rates file, and the gaps that stop a bill."""

from decimal import Decimal

import pytest

from tests.pool.reports.ads import A100, T4, gpu, job, native, restarted, stock

COSTS = "CostUsed", "CostIdle", "CostUnmeasured", "CostReservedIdle", "CostEnergy", "CostTotal"
FLAT = "Model,PerHour\n*,1\n"


def bill(command, ads, rates=FLAT, *options):
    return command.report("cost", ads, "--json", "--rates", command.file(rates, "rates.csv"), *options)


def totals(*arguments):
    return {payer: total for payer, (total,) in bill(*arguments).by("Owner", "CostTotal").items()}


def test_each_kind_of_time_has_its_price(command):
    rates = "Model,PerHour,IdlePerHour,UnmeasuredPerHour,PerKWh,Currency\nA100,2.00,3,0.5,0.25,EUR\n"
    result = bill(command, [job(1, hours=5, transfer=1, gpus=[0.75], GPUsEnergyUsage=7.2e6)], rates)
    assert result.by("Owner", *COSTS, "Currency") == {
        "user1": ("6.00", "3.00", "0.50", "0.00", "0.50", "10.00", "EUR")
    }


def test_time_after_the_last_update_is_named(command):
    early = job(1, gpus=[1.0, 1.0], detail={"Seconds": 900.0, "Final": False}, GPUsEnergyUsage=3.6e6)
    last_second = job(2, at=1, detail={"Seconds": 3599.0, "Final": False}, GPUsEnergyUsage=0)
    result = bill(command, [early, last_second], "Model,PerHour,PerKWh\n*,0,1\n")
    assert result.by("Owner", "CostEnergy") == {"user1": ("1.00",)}
    assert "1h 30m of GPU time came after the last update of steady jobs" in result.err
    assert "1.50 GPU-hours have no energy figure" in result.err


def test_the_most_exact_rate_applies_and_shares_weigh(command):
    rates = "Model,Profile,PerHour\ndefault,,100\nA10,,50\nA100,,7\nA100*80GB*,,9\nT4,,1\nA100,1g.10gb,0.40\n"
    devices = {
        "whole": gpu(1.0),
        "t4": gpu(1.0, 1, T4),
        "half": gpu(1.0, 2, T4, Share=0.5),
        "slice by model": gpu(1.0, 3, f"{A100} MIG 3g.40gb", Profile="3g.40gb", Share=0.428571),
        "slice by profile": gpu(1.0, 4, Profile="1g.10gb", Share=0.142857),
        "half a slice": gpu(1.0, 5, Profile="1g.10gb", Share=0.071429),
        "other": gpu(1.0, 6, "MI300"),
    }
    ads = [job(cluster, name, gpus=[device]) for cluster, (name, device) in enumerate(devices.items(), 1)]
    expected = "9.00", "1.00", "0.50", "3.86", "0.40", "0.20", "100.00"
    assert totals(command, ads, rates.replace("A100*", "*A100*")) == dict(zip(devices, expected))


def test_a_run_whose_ad_names_no_model_gets_it_from_another_run_on_its_device(command):
    ads = [stock(1, None, owner="user2", hours=2), job(2, at=5, gpus=[gpu(1.0, Share=0.5)])]
    assert totals(command, ads, "Model,PerHour\nA100,3\n") == {"user2": "3.00", "user1": "1.50"}
    assert "no rate for GPUs of unknown model" in bill(command, ads[:1], "Model,PerHour\nA100,3\n").err


def test_decimals_are_exact_and_add_up(command):
    ads = [job(n, f"user{n}", at=n, gpus=[1 / 3]) for n in (1, 2, 3)] + [job(4, "user4", at=4, gpus=[1.0])]
    rates = command.file("Model,PerHour\n*,1.005\n", "rates.csv")
    rows = command.report("cost", ads, "--json", "--rates", rates).by("Owner", *COSTS)
    assert rows["user4"][-1] == "1.01"  # As a float, 1.005 rounds down.
    assert all(sum(map(Decimal, row[:-1])) == Decimal(row[-1]) for row in rows.values())
    total = command.report("cost", ads, "--rates", rates).out.splitlines()[-3].split()
    assert total[0] == "TOTAL" and Decimal(total[-1]) == sum(Decimal(row[-1]) for row in rows.values())


def test_backfill_pays_only_for_what_the_primary_job_leaves(command):
    backfill = job(1, "user2", hours=10, detail={"Backfill": True}, GPUsEnergyUsage=36e6)
    ads = [backfill, job(2, at=2, hours=3, GPUsEnergyUsage=10.8e6)]
    result = bill(command, ads, "Model,PerHour,PerKWh\n*,1,1\n")
    assert result.by("Owner", "GPUHoursCharged", "CostEnergy") == {"user2": (7, "7.00"), "user1": (3, "3.00")}
    assert totals(command, ads, FLAT, "-constraint", 'Owner == "user2"') == {"user2": "7.00"}


def test_sharers_that_only_the_stock_monitor_saw_split_their_gpu(command):
    assert totals(command, [stock(1, 0.5, hours=4), stock(2, 0.5, owner="user2", hours=2)]) == {
        "user1": "3.00",
        "user2": "1.00",
    }


def test_a_lease_pays_for_the_hours_that_no_job_does(command):
    command.lease(
        "user1", "GPU-00000000,GPU-00000001", "2026-03-01", "2026-03-01T10:00", "--group", "physics"
    )
    backfill = job(2, "user2", at=3, hours=3, detail={"Backfill": True})
    ads = [job(1, at=1, hours=3, AcctGroup="physics"), backfill, job(3, "user3", at=11, gpus=[])]
    rates = "Model,PerHour,ReservedPerHour\n*,1,0.10\n"
    rows = bill(command, ads, rates).by("Owner", "GPUHoursReservedIdle", "CostReservedIdle", "CostTotal")
    assert rows == {"user1": (15, "1.50", "4.50"), "user2": (0, "0.00", "2.00")}
    assert bill(command, ads, rates, "--by", "group").by("Group", "CostTotal") == {
        "physics": ("4.50",),
        None: ("2.00",),
    }


def test_the_bill_and_the_idle_report_agree_on_a_lease(command):
    command.lease("user3", "GPU-00000000", "2026-03-01", "2026-03-01T10:00")
    ads = [job(1, hours=3), job(2, "user2", at=1, hours=3, detail={"Backfill": True}), job(3, at=11, gpus=[])]
    assert totals(command, ads, "Model,PerHour\nA100,2\n*,1\n")["user3"] == "12.00"
    idle = command.report("idle", ads, "--json", "--rates", "rates.csv")
    assert idle.by("Owner", "GPUHours", "Cost") == {"user3": (6, "12.00")}


def test_a_run_on_an_unknown_gpu_is_not_charged_again_as_reserved(command):
    command.lease("user1", "GPU-00000000", "2026-03-01", "2026-03-01T10:00")
    history, _ = restarted(job(1, hours=3), job(1, at=6, hours=4))
    assert totals(command, [history]) == {"user1": "10.00"}


def test_bills_of_adjoining_periods_add_up(command):
    ads = [job(1, at=20, hours=8), job(2, gpus=[], at=60)]
    assert totals(command, ads, FLAT, "--until", "2026-03-02") == {"user1": "4.00"}
    assert totals(command, ads, FLAT, "--since", "2026-03-02", "--until", "2026-03-03") == {"user1": "4.00"}


HOURLY = [job(5000 + hour, at=hour) for hour in range(60)]


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--since", "2026-02-01"], "reaches back only to 2026-03-01 01:00"),
        (["--until", "2026-04-01"], "ends at"),
    ],
)
def test_a_bill_beyond_the_history_fails_unless_told_to_go_on(command, options, cause):
    refused = bill(command, HOURLY, FLAT, *options)
    assert (refused.code, refused.out) == (1, "") and cause in refused.err
    allowed = bill(command, HOURLY, FLAT, *options, "--allow-partial")
    assert allowed.json[0]["CostTotal"] == "60.00" and cause in allowed.err and "PARTIAL" in allowed.err


def test_a_history_from_the_schedd_s_first_job_has_no_gap_before_it(command):
    assert totals(command, [job(1), job(2, at=1)], FLAT, "--since", "2026-02-01") == {"user1": "2.00"}


def test_a_missing_rotated_file_is_a_gap_and_no_lease_is_charged_over_it(command):
    command.lease("user2", "GPU-00000000", "2026-03-01", "2026-03-03")
    first, second, third = (
        command.file(HOURLY[start : start + 20], f"history.{start}") for start in (0, 20, 40)
    )
    words = "report", "cost", "--json", "--rates", command.file(FLAT, "rates.csv"), "--history-file"
    assert command(*words, third, first, second).by("Owner", "CostTotal")["user1"] == ("60.00",)
    refused = command(*words, first, third)
    assert refused.code == 1 and "between history.0 and history.40 seems to be missing" in refused.err
    assert command(*words, first, third, "--allow-partial").by("Owner", "CostTotal") == {"user1": ("40.00",)}
    assert command(*words, first, third, "--since", "2026-03-03").code == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_job_that_was_left_in_the_queue_hides_no_gap(command, order):
    late = job(4000, at=-24 * 30, gpus=[])
    refused = bill(command, [*HOURLY[:30], late, *HOURLY[30:]][::order], FLAT, "--since", "2026-02-01")
    assert refused.code == 1 and "reaches back only to 2026-03-01 01:00" in refused.err
    files = command.file([*HOURLY[:9], late, *HOURLY[9:20]][::order], "one"), command.file(HOURLY[40:], "two")
    assert "seems to be missing" in command("report", "usage", "--history-file", *files).err


def test_files_that_were_joined_newest_first_reach_back_to_the_oldest(command):
    joined = [*HOURLY[40:], *HOURLY[:40]]
    assert totals(command, joined, FLAT, "--since", "2026-03-01T01:00") == {"user1": "59.00"}


def test_a_bill_from_files_says_that_it_lacks_the_queue(command):
    assert "condor_q" in bill(command, [job(1)]).err
    assert "condor_q" not in bill(command, [job(1), job(2, JobStatus=1)]).err


SLICE = job(1, gpus=[gpu(1.0, model=f"{A100} MIG 3g.40gb", Profile="3g.40gb", Share=3 / 7)])


@pytest.mark.parametrize(
    "row", [f"{A100} MIG 3g.40gb,", "A100 3g.40gb,", "3g.40gb,", "A100 80GB,MIG 3g.40gb", "A100*,3G.40GB"]
)
def test_a_slice_as_people_name_it(command, row):
    assert totals(command, [SLICE], f"Model,MIG slice,PerHour\n{row},2\n*,,70\n") == {"user1": "2.00"}


def test_rows_and_columns_that_had_no_effect_are_named(command):
    result = bill(command, [SLICE], "Model,Profile,PerHour,Power,Notes\nA100,3g,2,1,x\nA100,,7\n")
    assert f"{A100} 3g.40gb is priced by the row A100, while A100 3g fits no GPU" in result.err
    assert "'Power' is ignored" in result.err and "'Notes' is ignored" in result.err
    assert "priced by" not in bill(command, [job(1)], "Model,PerHour\nA100,2\nT4,1\n*,1\n").err


def test_a_truncated_record_is_a_gap(command):
    assert bill(command, native(HOURLY)[:-200]).code == 1


@pytest.mark.parametrize(
    "rates",
    [
        "model;per hour;Remarks\r\nA100;1,25;new\r\n",
        "\ufeffGPU rates 2026,\n\nModel,Rate (USD)\n# the big ones\n a100 ,$1.25\n,\n",
        "Model\tPerHour\nA100\t1.25E+00".encode("utf-16"),
        "sep=;\nModel;Price\nA100;1,25 €\n".encode("cp1252"),
    ],
)
def test_rates_as_spreadsheets_save_them(command, rates):
    assert totals(command, [job(1, hours=4)], rates) == {"user1": "5.00"}


@pytest.mark.parametrize(
    "rates, cause",
    [
        ("Model,PerHour\nT4,1\n", f"no rate for {A100}"),
        ("Model,PerHour\n*,-1\n", "line 2: PerHour is '-1'"),
        ("Model,PerHour\n*,NaN\n", "not a price"),
        ('Model,PerHour\n*,"1,250"\n', "thousands or decimals"),
        ("Model,PerHour\n*,1,25\n", "more cells than the header"),
        ("Model,PerHour\n*,1\ndefault,2\n", "already has a rate"),
        ("Model,PerHour,IdelPerHour\n*,1,2\n", "'IdelPerHour'"),
        ("Model,PerHour\nT4,$1\n*,€1\n", "several currencies"),
        ("Model,PerHour,Energy (per MWh)\n*,1,150\n", "is in 'per MWh'"),
        ("Model,Price [cents]\n*,150\n", "is in 'cents'"),
        ("Model\n*\n", "lacks PerHour"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_bad_rates_are_named(command, rates, cause):
    result = bill(command, [job(1)], rates)
    assert (result.code, result.out) == (1, "") and cause in result.err
