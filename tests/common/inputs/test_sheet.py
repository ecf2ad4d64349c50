"""The sheet reader, through the rates and the inventory. tests/leases has the lease sheets."""

import time
import zipfile
from datetime import date
from decimal import Decimal

import openpyxl
import pytest

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.billing.rates_file import read_rates
from condor_gpu_monitor.pool.reports.capacity.inventory import read_inventory

H100 = "NVIDIA H100 80GB HBM3"
NOVEMBER = time.mktime((2026, 11, 20, 0, 0, 0, 0, 0, -1))


@pytest.fixture
def saved(tmp_path):
    """Saves text with | for line ends, or a workbook, and returns its path."""

    def save(content):
        path = tmp_path / "sheet"
        path.write_text(content.replace("|", "\n")) if isinstance(content, str) else content.save(path)
        return str(path)

    return save


def price(path, model=H100, profile=None):
    return read_rates(path, NOVEMBER).find(model, profile).prices.used


@pytest.mark.parametrize(
    "text",
    [
        "Model,PerHour|H100,$2.40/hr",
        "Model,Price per GPU-hour (USD)|H100 SXM,2.40 per hour",
        "# The cost was 1,752 per month|Model,PerHour,Notes|H100,2.40,billed per month in arrears",
        "GPU type;€/h|H100;2,40 €",
        "Model,Hourly rate|H100,2.4E+00|Total,2.4",
        "Model,PerHour,From,Until|H100,2.40,2026-01,2026-11|H100,4,2026-12,|*,0.5,,",
        "Model,PerHour,From,Last day|H100,2.40,,2026-11-20|H100,4,2026-11-21,",
    ],
)
def test_a_price(saved, text):
    assert price(saved(text)) == Decimal("2.40")


@pytest.mark.parametrize(
    "rows, model, profile",
    [
        ("NVIDIA A100,2|A100 80GB,3", "NVIDIA A100-SXM4-80GB", None),
        ("A100,2|80G A100,3", "NVIDIA A100-SXM4-80GB", None),
        ("RTX4090,3", "NVIDIA GeForce RTX 4090", None),
        ("A10,2|*,3", "NVIDIA A100-SXM4-80GB", None),
        ("nvidia_h200_nvl,7|nvidia_h200_nvl_4g.71gb,3", "NVIDIA H200 NVL", "4g.71gb"),
    ],
)
def test_the_most_exact_row_prices_a_gpu(saved, rows, model, profile):
    assert price(saved(f"Model,PerHour|{rows}"), model, profile) == 3


@pytest.mark.parametrize(
    "heading",
    [
        *(
            "Price (monthly)",
            "Price (per node)",
            "Price per day",
            "Monthly price",
            "Cost/min",
            "Rate (cents)",
        ),
        *("PerHour,Idle %", "PerHour,Free hours (annual)", "PerHour,Allowance ($)", "PerHour,Above ($)"),
        *("PerHour,Unit", "PerHour,GPUs per node", "PerHour,Status", "PerHour,Energy (MWh)"),
    ],
)
def test_a_heading_with_another_unit_or_meaning_is_refused_by_name(saved, heading):
    with pytest.raises(UserError) as refusal:
        read_rates(saved(f"Model,{heading}|H100,4" + ",5" * heading.count(",")), NOVEMBER)
    assert repr(heading.split(",")[-1]) in str(refusal.value)


@pytest.mark.parametrize("cell", ["2€50", "2 50", "2-3", "2.4k", "50%", "$70/day", "40¢", "(2.40)", "2.4.0"])
def test_a_cell_is_read_whole_or_refused_with_an_example(saved, cell):
    with pytest.raises(UserError) as refusal:
        read_rates(saved(f"Model;PerHour|H100;{cell}"), NOVEMBER)
    assert f"line 2: PerHour is {cell!r}, not a price for a GPU-hour, such as 1.25" in str(refusal.value)


@pytest.mark.parametrize(
    "read, text, cause",
    [
        (read_rates, "Model,PerHour,From|H100,6,26-12-01", "could be 2001-12-26 or 2026-12-01"),
        (read_rates, "Model,PerHour,From,Until|H100,6,,2026-11-30|H100,4,2026-12-01,", "no price in the gap"),
        (read_rates, "Prices per month|Model,Price|H100,2920", "says 'Prices per month'"),
        (read_rates, "# Monthly rates|Model,Price|H100,2920", "says '# Monthly rates'"),
        (read_rates, "Model,PerHour,Notes|H100,16,per node", "says 'per node'"),
        (read_inventory, "Machine,Model,Count|node1,4x H100,4", "not one GPU's model"),
        (read_inventory, "Machine,Model,Count|node1,H100,4|Total,H100,4", "a row of totals"),
        (read_rates, "Model,PerHour|4x H100,16", "not one GPU's model"),
        (
            read_inventory,
            "Machine,Model,Count|node1,H100,4|NODE1.example.org,NVIDIA H100,4",
            "repeats line 2",
        ),
        (read_inventory, "Machine,Model,Count|gpu[01-04],H100,4|gpu03,H100,4", "repeats line 2"),
        (read_inventory, "Machine,Model,Count|gpu[1-999999999],H100,4", "over 100,000 machines"),
        (read_inventory, "Machine,Model,Count,Status|node1,H100,4,Retired", "needs an Until"),
        (read_inventory, "Machine,Model,Count,Nodes|rack1,H100,4,8", "the column 'Nodes'"),
    ],
)
def test_a_sheet_that_could_mislead_is_refused(saved, read, text, cause):
    with pytest.raises(UserError, match=cause):
        read(saved(text), NOVEMBER)


def test_an_inventory_with_a_range_and_a_column_that_is_ignored(saved):
    inventory = read_inventory(saved('Node,GPU type,# GPUs,Rack|"gpu[08-10,12]",H100,1E+00,B2'), NOVEMBER)
    assert [(it.machine, it.gpus) for it in inventory.rows] == [(f"gpu{n:02}", 1) for n in (8, 9, 10, 12)]
    assert inventory.warnings == [f"{inventory.source}: the column 'Rack' is ignored"]


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_workbook_with_a_title_dates_a_merged_cell_and_another_worksheet(saved):
    book = workbook(["Rates"], [], ["Model", "PerHour", "From"], ["H100", 9], [None, 2.4, date(2026, 11, 1)])
    book.active.merge_cells("A4:A5")
    book.active["B5"].number_format = '"$"0'
    book.active["A100100"].number_format = "0"
    book.create_sheet("Notes", 0).append(["Ask the operators"])
    rates = read_rates(saved(book), NOVEMBER)
    assert (rates.find(H100, None).prices.used, rates.currency) == (Decimal("2.4"), "$")
    assert "the worksheet 'Notes' is ignored" in rates.warnings()[0]


@pytest.mark.parametrize(
    "value, style, cause",
    [("=1+1", "0", "formula with no saved result"), (0.5, "0%", "'50 %'"), ("#REF!", "0", "error #REF!")],
)
def test_a_workbooks_cell_that_is_no_price(saved, value, style, cause):
    book = workbook(["Model", "PerHour"], ["H100", value])
    book.active["B2"].number_format = style
    with pytest.raises(UserError, match=f"line 2: PerHour .*{cause}"):
        read_rates(saved(book), NOVEMBER)


def test_the_size_limit_holds_for_an_unpacked_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 9_000_000)
    with pytest.raises(UserError, match="larger than 8 MiB when unpacked"):
        read_rates(str(tmp_path / "big.xlsx"), NOVEMBER)
