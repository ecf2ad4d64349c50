"""Closing a bill, asking for it again, and billing what changed afterwards."""

import re
import time
from decimal import Decimal

import pytest

from condor_gpu_monitor.pool.billing import invoice
from condor_gpu_monitor.pool.billing.closed import ClosedBills
from tests.pool.reports.ads import gpu, job
from tests.pool.reports.test_cost import FLAT, bill

MARCH, APRIL = ("--since", "2026-03", "--until", "2026-04"), ("--since", "2026-04", "--until", "2026-05")
ADS = [
    job(1, hours=10, AcctGroup="physics"),
    job(2, "user2", at=31 * 24 - 2, hours=5, AcctGroup="biology"),
    job(3, at=70 * 24, gpus=[], JobStatus=1),
]
LATE = job(4, at=40, hours=3, AcctGroup="Physics")


@pytest.fixture
def cost(command):
    (command.folder / "archive").mkdir()
    return lambda ads, *options: command.report("cost", ads, "--archive", "archive", *options)


def pages(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_closed_bill_stays_and_its_changes_go_on_the_next_one_once(command, cost, monkeypatch):
    command.lease("user1", "GPU-00000001", "2026-03-01", "2026-03-02", "--group", "physics")
    rates = "--rates", command.file("Model,PerHour,ReservedPerHour\n*,2,1\n", "rates.csv")
    closed = cost(ADS, *MARCH, *rates, "--by", "group", "--close", "--json", "--invoice-dir", "first")
    assert closed.by("Group", "CostTotal", "Invoice") == {
        "physics": ("44.00", "2026-03-0002"),
        "biology": ("4.00", "2026-03-0001"),
    }

    assert command("lease", "correct", "1", "--expires", "2026-03-01T20:00").code == 0
    command.file("Model,PerHour\n*,9\n", "rates.csv")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TZ", "JST-9")
        time.tzset()
        again = cost([*ADS, LATE], *MARCH, *rates, "--json", "--invoice-dir", "again")
    time.tzset()
    assert again.out == closed.out and pages(command.folder / "again") == pages(command.folder / "first")
    assert "1 invoice(s) would now differ, by 2.00 in all" in again.err
    changes = cost([*ADS, LATE], *MARCH, "--changes", "--json")
    assert changes.by("Item", "Group", "GPUHoursClosed", "GPUHoursNow", "Amount") == {
        "lease 1": ("physics", 24, 20, "-4.00"),
        "job 4.0 on ap1": ("physics", 0, 3, "6.00"),
    }

    april = cost(
        [*ADS, LATE], *APRIL, *rates, "--by", "group", "--close", "--carry-over", "--invoice", "--json"
    )
    assert [(row["Group"], row["Item"], row["Amount"]) for row in april.json] == [
        ("biology", "any GPU", "13.50"),
        ("biology", "any GPU", "13.50"),
        ("physics", "changes to 2026-03", "2.00"),
    ]
    left = cost([*ADS, LATE], *MARCH, "--changes", "--json").by("Item", "Amount")
    assert left["already on 2026-04"] == ("-2.00",) and sum(Decimal(it) for (it,) in left.values()) == 0


def test_lost_records_are_no_change_and_a_period_is_closed_only_once(command, cost):
    rates = "--rates", command.file(FLAT, "rates.csv")
    (command.folder / "rates.csv").chmod(0o600)
    closed = cost(ADS, *MARCH, *rates, "--close", "--csv")
    assert {it.stat().st_mode & 0o777 for it in (command.folder / "archive/bills").iterdir()} == {0o600}
    again = cost([ADS[0], ADS[2]], *MARCH, "--close", "--csv")
    assert (again.code, again.out) == (0, closed.out) and "1 of its jobs are no longer on record" in again.err
    other = cost(ADS, *MARCH, "--by", "machine", "--json")
    assert other.by("Machine", "CostTotal") == {"node1": ("12.00",)} and "is not the closed bill" in other.err
    refusals = {
        "overlaps the closed bill 2026-03": ["--since", "2026-03-31", "--until", "2026-05"],
        "already closed, by owner": [*MARCH, "--by", "group"],
        "before it ends": ["--since", "2026-04", "--until", "2099-01"],
        "--since and --until": ["--since", "2026-04"],
        "no -constraint": [*APRIL, "-constraint", "true"],
    }
    for cause, options in refusals.items():
        assert cause in cost(ADS, *rates, "--close", *options).err
    with ClosedBills("archive").locked():
        assert "another command is closing" in cost(ADS, *rates, "--close", *APRIL).err
    stored = command.folder / "archive/bills/2026-03.json"
    stored.with_suffix(".parquet").write_text("cut")
    assert "2026-03.parquet is damaged" in cost(ADS, *MARCH, "--changes").err
    text = stored.read_text()
    for cause, content in ("damaged", text[:-9]), ("later release", text.replace('"format":1', '"format":2')):
        stored.write_text(content)
        refused = cost(ADS, *MARCH, *rates)
        assert (refused.code, refused.out) == (1, "") and cause in refused.err


def test_an_invoice_has_its_payer_s_cautions_and_an_appendix_that_adds_up(command, monkeypatch):
    monkeypatch.setattr(invoice, "MOST_ITEMS", 6)
    times = "--start", "2026-03-01", "--expires", "2026-03-01T03:00"
    command("lease", "add", "--owner=user1", "--reason=test", "--machine=node2", "--count=1", *times)
    ads = [job(n, hours=1 + n / 7, gpus=[gpu(1 / 3, n)]) for n in range(1, 9)]
    ads.append(job(9, "user2", hours=10, CumulativeSuspensionTime=3600, LastRemoteHost="slot1@node2"))
    result = bill(command, ads, "Model,PerHour,FreeHours\n*,0.333,2\n", "--invoice-dir", "out")
    own, other = (pages(command.folder / "out")[f"user{n}.html"] for n in (1, 2))
    appendix = own.partition("Appendix")[2]
    *amounts, total = map(Decimal, re.findall(r'data-label="Amount"[^>]*>([-\d.]+)<', appendix))
    assert sum(amounts) == total == Decimal(result.by("Owner", "CostTotal")["user1"][0]) == Decimal("4.72")
    assert amounts[-1] == Decimal("0.01")  # 1.278, 2.556 and 0.875 are each rounded up.
    assert all(it in appendix for it in ("job 8.0 on ap1", "lease 1", "4 more")) and "job 9.0" not in own
    assert "1.00 GPU-hours were spent suspended" in other and "suspended" not in own
    assert "Lease 1 is charged as if" in own and "ease 1" not in other
    assert "draft-2026-03-01-0001" in own


FORMAT_1 = """{"format":1,"since":1772323200.0,"until":1775001600.0,
"local_period":["2026-03-01T00:00:00","2026-04-01T00:00:00"],"closed":1775088000.0,"time_zone":"UTC",
"rates":[{"name":"*","line":2,"model":"*","profile":null,"since":null,"until":null,"prices":["2","2","2","1"],
"tiers":[["0",["2","2","2","1"]]],"per_kwh":"0","grams_per_kwh":null}],
"leases":[],"statement":"Covers March.","gaps":[],"notes":["a note"],
"bill":{"name":"2026-03","period":"March","by":["owner"],"roll_up":null,"payer":"owner","currency":"EUR",
"has_co2":false,"adjustments":[],"rows":[{"key":["user1"],"costs":{"CostUsed":"6.00","CostIdle":"0.00",
"CostUnmeasured":"0.00","CostReservedIdle":"0.00","CostEnergy":"0.00","CostTotal":"6.00"},
"quantities":{"GPUHoursUsed":3.0,"GPUHoursIdle":0.0,"GPUHoursUnmeasured":0.0,"GPUHoursReservedIdle":0.0,
"GPUHoursCharged":3.0,"EnergyKWh":0.0,"CO2Kg":0.0},"lines":[{"Kind":"used","Quantity":"3.0000","Rate":"2.00",
"Amount":"6.00","Item":"any GPU","Terms":null,"Unit":"GPU-hour"}]}],
"invoices":[{"payer":"user1","number":"2026-03-0001","cautions":["a caution"],
"appendix":[["job 1.0 on ap1","6.00",3.0,"user1","morning","noon"]]}]}}"""


def test_a_bill_of_the_first_format_opens_with_no_history(command):
    (command.folder / "archive/bills").mkdir(parents=True)
    command.file(FORMAT_1, "archive/bills/2026-03.json")
    result = command("report", "cost", *MARCH, "--archive", "archive", "--json", "--invoice-dir", "out")
    assert result.by("Owner", "CostTotal", "Currency", "Invoice") == {
        "user1": ("6.00", "EUR", "2026-03-0001")
    }
    page = pages(command.folder / "out")["user1.html"]
    assert all(text in page for text in ("A caution", "job 1.0 on ap1", "noon", "3.0000", "6.00 EUR"))


def test_the_page_shows_the_closed_bill(command):
    command("archive", "update", "--archive", "archive", "--history-file", command.file(ADS))
    options = "--archive", "archive", *MARCH, "--rates", command.file("Model,PerHour\n*,12.34\n", "rates.csv")
    assert command("report", "cost", *options, "--close").code == 0
    command.file("Model,PerHour\n*,9\n", "rates.csv")
    page = command("report", "html", *options).out
    assert "as closed in 2026-03" in page and "123.40" in page and "2026-03-0001" in page
