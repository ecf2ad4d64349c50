"""`--by`: several keys, job attributes, and subgroups."""

import csv
import io
import json
import time

import pytest

from tests.pool.reports.ads import A100, T4, gpu, job

ADS = [
    job(1, hours=4, AcctGroup="physics.cms", ProjectName="p1", Queue="long"),
    job(2, at=30 * 24 + 22, hours=6, AcctGroup="Physics.theory.lattice", ProjectName="p2", Queue="long"),
    job(3, "user2", at=5, hours=2, gpus=[0.5, gpu(0.5, 1, T4)], AcctGroup="physics", GlobalJobId="ap2#3.0#1"),
    job(4, "user2", at=8, AcctGroup="physics2", Queue="short"),
]


def hours_by(command, report, *options):
    rates = ["--rates", command.file("Model,PerHour\n*,1\n", "rates.csv")] * (report == "cost")
    field = "GPUHoursCharged" if report == "cost" else "GPUHoursAllocated"
    rows = command.report(report, ADS, "--json", *rates, *options).json
    count = next(n for n, name in enumerate(rows[0]) if name.startswith("GPUHours"))
    return {tuple(row.values())[:count]: row[field] for row in rows}


@pytest.mark.parametrize(
    "options, expected",
    [
        ("--by owner --by project", {("user1", "p1"): 4, ("user1", "p2"): 6, ("user2", None): 5}),
        ("--by Month,schedd", {("2026-03", "ap1"): 7, ("2026-03", "ap2"): 4, ("2026-04", "ap1"): 4}),
        ("--by gpu,model", {("GPU-00000000", A100): 13, ("GPU-00000001", T4): 2}),
        ("--by queue", {("long",): 10, ("short",): 1, (None,): 4}),
        ("--by RequestGPUs,owner,owner", {(1, "user1"): 10, (2, "user2"): 4, (1, "user2"): 1}),
        ("--by group --roll-up", {("physics",): 14, ("physics2",): 1}),
    ],
)
def test_any_keys(command, options, expected):
    assert hours_by(command, "usage", *options.split()) == expected


@pytest.mark.parametrize("report", ["cost", "capacity"])
@pytest.mark.parametrize("keys", ["owner,project,month,schedd,outcome,queue", "group,gpu,model,RequestGPUs"])
def test_each_report_takes_the_keys_of_usage(command, report, keys):
    options = "--by", keys, "--roll-up"
    assert hours_by(command, report, *options) == hours_by(command, "usage", *options)


def test_subgroups_add_up_to_their_parents_and_count_once_in_the_total(command):
    lines = command.report("usage", ADS, "--by", "group,day").out.lower().splitlines()
    cells = [line.split() for line in lines[-5:-2]]
    assert [(*row[:-6], row[-6], row[-1]) for row in cells] == [
        ("all", "of", "physics", "14.00", "3"),
        ("all", "of", "physics.theory", "6.00", "1"),
        ("total", "15.00", "4"),
    ]
    assert sorted(hours_by(command, "usage", "--by", "group").values()) == [1, 4, 4, 6]
    assert hours_by(command, "usage", "--by", "group", "--roll-up", "2")["Physics.theory",] == 6


def test_rows_follow_the_first_key_and_dates_are_in_order(command):
    assert list(hours_by(command, "usage", "--by", "owner,day")) == [
        ("user1", "2026-03-01"),
        ("user1", "2026-03-31"),
        ("user1", "2026-04-01"),
        ("user2", "2026-03-01"),
    ]


def test_an_attribute_of_any_type_is_a_key(command):
    ads = [job(n, at=n, Odd=value) for n, value in enumerate([True, 1, "1", [1, "a"], "=\x1b[2J\n\x9b"], 1)]
    result = command.report("usage", json.dumps(ads), "--csv", "--by", "Odd")
    keys = [row["Odd"] for row in csv.DictReader(io.StringIO(result.out))]
    assert sorted(keys) == ["'=\\x1b[2J\\n\\x9b", "1", "1", '[1, "a"]', "true"]


def test_a_key_that_is_none_is_named(command):
    assert (
        "no job has the attribute onwer; did you mean --by owner?"
        in command.report("usage", ADS, "--by=onwer").err
    )
    assert command.report("usage", ADS, "--by", "owner,").code == 2
    assert "the report has such a field" in command.report("usage", ADS, "--by", "Runs").err


def test_a_day_on_which_the_clocks_change_has_its_own_length(command, monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    rows = command.report("usage", [job(1, at=27 * 24 - 1, hours=71)], "--json", "--by", "day")
    assert rows.by("Day", "GPUHoursAllocated") == {
        "2026-03-28": (24,),
        "2026-03-29": (23,),
        "2026-03-30": (24,),
    }
