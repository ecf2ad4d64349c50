"""`report runs`."""

import csv
import io
from decimal import Decimal

import duckdb

from tests.pool.reports.ads import A100, HOUR, MARCH, T4, gpu, job, restarted

HISTORY, EPOCHS = restarted(job(1, hours=2, gpus=[1.0], QDate=MARCH - 60), job(1, at=3, QDate=MARCH - 60))
PAIR = job(2, "=user2", at=23, hours=2, gpus=[gpu(0.5, 1), gpu(0.0, 2, T4)], GPUsEnergyUsage=7.2e6, Tag="a")
ADS = [PAIR, HISTORY, *EPOCHS]


def test_a_row_for_each_run_with_its_lease_and_its_part_of_the_bill(command):
    command.lease("user1", "GPU-00000000", "2026-03-01", "2026-03-01T02:00")
    rates = command.file(
        "Model,PerHour,FreeHours,PerKWh,Currency\nA100,3,1,0.5,EUR\nT4,1,,0.5,EUR\n", "rates.csv"
    )
    result = command.report("runs", ADS, "--json", "--rates", rates, "--attribute", "Tag")
    fields = (
        "JobId",
        "Run",
        "Outcome",
        "WaitSeconds",
        "GPUHoursAllocated",
        "GPUHoursUsed",
        "Lease",
        "EnergyKWh",
    )
    assert [tuple(row[field] for field in (*fields, "Cost", "Tag")) for row in result.json] == [
        ("1.0", 1, "evicted", 60, 2, 2, 1, None, "4.000000", None),
        ("1.0", 2, "completed", None, 1, 0.5, None, None, "2.000000", None),
        ("2.0", 1, "completed", None, 4, 1, None, 2, "6.000000", "a"),
    ]
    pair = {
        field: result.json[2][field] for field in ("Model", "GPUIds", "GPUs", "End", "Memory", "Currency")
    }
    assert list(pair.values()) == [
        f"{A100},{T4}",
        "GPU-00000001,GPU-00000002",
        2,
        MARCH + 25 * HOUR,
        40000,
        "EUR",
    ]


def test_csv_has_the_hours_within_the_period(command):
    [row] = csv.DictReader(io.StringIO(command.report("runs", ADS, "--csv", "--since", "2026-03-02").out))
    fields = "Owner", "Start", "GPUHoursAllocated", "Cost"
    assert [row[field] for field in fields] == ["'=user2", "2026-03-01T23:00:00+00:00", "2", ""]


def test_parquet_has_timestamps_and_decimals_and_a_gpu_with_no_rate_has_no_cost(command):
    rates = command.file("Model,PerHour\nA100,3\n", "rates.csv")
    result = command.report("runs", ADS, "--parquet", "it's.parquet", "--rates", rates)
    assert result.code == 0 and f"no rate for {T4}" in result.err
    rows = duckdb.execute("SELECT epoch(Start), Cost FROM read_parquet(?)", ["it's.parquet"]).fetchall()
    assert rows == [(MARCH, Decimal(6)), (MARCH + 3 * HOUR, Decimal(3)), (MARCH + 23 * HOUR, None)]
