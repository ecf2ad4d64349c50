"""`report capacity`, and its inventory."""

import re

import pytest

from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.archive.demand import Demand
from condor_gpu_monitor.pool.reports.capacity.inventory import inventory_of
from tests.pool.archive import made_up
from tests.pool.reports.ads import A100, DAY, HOUR, HOURS, MARCH, T4, gpu, job, restarted, stock

INVENTORY = "Machine,Model,Count\nnode1,A100,2\nnode2,T4,1\n"
DAY_ONE = "--since", "2026-03-01", "--until", "2026-03-02"
LATER = job(999, at=24 * 70, gpus=[])  # so that the history outlasts each period


def review(command, ads, *options, inventory=INVENTORY, form=("--json",)):
    sheet = command.file(inventory, "inventory.csv")
    return command.report("capacity", [*ads, LATER], *form, "--inventory", sheet, *(options or DAY_ONE))


def waited(wait, cluster, at=0, **options):
    return job(cluster, at=at, QDate=MARCH + round((at - wait) * HOUR), **options)


def test_hours_by_model(command):
    command.lease("user2", "GPU-00000001", "2026-03-01", "2026-03-01T10:00")
    ads = [job(1, hours=5, transfer=1, gpus=[0.75]), job(2, at=2, hours=4, gpus=[gpu(0.0, 1)])]
    assert review(command, ads).by(
        "Model", "GPUHoursInstalled", *HOURS, "GPUHoursReservedIdle", "PeakGPUs"
    ) == {
        A100: (48, 9, 3, 5, 1, 6, 2),
        "T4": (24, 0, 0, 0, 0, 0, 0),
    }


def test_the_peak_counts_each_gpu_once_and_a_slice_as_its_part(command):
    slices = [gpu(0.5, 7 + n, Profile="2g.20gb", Share=0.285714) for n in range(2)]
    ads = [
        job(1, hours=9, detail={"Backfill": True}),
        job(2, at=1, hours=2),
        job(3, at=0, hours=2, gpus=[gpu(0.5, 1)]),
        job(4, at=2, hours=2, gpus=[gpu(0.5, 2)]),
        job(5, at=1, hours=7, gpus=slices),
    ]
    (row,) = review(command, ads, inventory="Machine,Model,Count\nnode1,A100,4\n").json
    assert (row["PeakGPUs"], row["GPUHoursAllocated"]) == (2.57, pytest.approx(19, abs=1e-4))
    listed = review(command, ads, inventory="Machine,Model,Count\nnode1,A100,3\nnode1,A100 2g.20gb,2\n")
    assert listed.by("Model", "GPUHoursInstalled", "GPUHoursAllocated", "PeakGPUs") == {
        A100: (72, 15, 2),
        f"{A100} 2g.20gb": (48, 14, 2),
    }


def test_each_job_waits_once_for_its_first_start_within_the_period(command):
    ads = [waited(n / 60, n, at=n, gpus=[0.5, 0.5]) for n in range(2, 21)]
    history, epochs = restarted(waited(1 / 60, 1, at=1), waited(21, 1, at=22))
    before = waited(50, 30, at=-1, hours=2)
    row = review(command, [*epochs, history, before, *ads]).json[0]
    assert (row["Jobs"], row["WaitMedian"], row["WaitP95"]) == (20, 630, 1140)


def test_machines_come_and_go(command):
    rows = "node1,A100,2,,2026-03-01 06:00\nnode1,A100,4,2026-03-01 18:00,\nnode2,A100,8,2026-04-01,\n"
    result = review(command, [job(1)], inventory="Machine,Model,Count,From,Until\n" + rows)
    assert result.by("Model", "GPUHoursInstalled", "GPUsInstalled") == {A100: (36, 4)}


def test_a_run_finds_its_row_however_the_inventory_names_it(command):
    ads = [stock(1, 0.5, LastRemoteHost="slot1@NODE2.example.org"), job(2, LastRemoteHost="slot1@cloud7")]
    result = review(command, ads)
    assert result.by("Model", "GPUHoursAllocated", "GPUHoursUnlisted") == {"T4": (1, 0), A100: (1, 1)}
    assert (
        "1.00 GPU-hours were on machines or models that are not in inventory.csv, such as cloud7"
        in result.err
    )
    by_machine = review(command, ads, *DAY_ONE, "--by", "machine").by("Machine", "GPUHoursInstalled")
    assert by_machine == {"NODE2.example.org": (24,), "node1": (48,), "cloud7": (0,)}


def test_a_model_s_number_is_enough_on_its_own_machine_and_another_model_is_named(command):
    result = review(command, [job(1)], inventory="Machine,Model,Count\nnode1,NVIDIA Tesla A100 SXM,2\n")
    assert result.by("Model", "GPUHoursInstalled", "GPUHoursAllocated") == {A100: (48, 1)}
    other = review(command, [job(1)], inventory="Machine,Model,Count\nnode1,H100 SXM4 80GB,2\n")
    assert f"not in inventory.csv, such as {A100}" in other.err


def test_installed_hours_are_unknown_rather_than_0(command):
    assert review(command, [job(1)], "--by", "owner").json[0]["GPUHoursInstalled"] is None
    result = command.report("capacity", [job(1)], "--json")
    assert result.by("Model", "GPUHoursInstalled", "Verdict") == {A100: (None, "unknown")}
    assert "give --inventory" in result.err


def test_a_month_is_compared_with_the_month_before(command):
    ads = [job(1, at=-10, hours=30)]
    result = review(command, ads, "--since", "2026-03", "--until", "2026-04", "--compare")
    fields = [f"GPUHours{kind}{when}" for kind in ("Installed", "Allocated") for when in ("", "Before")]
    assert result.by("Model", *fields)[A100] == (2 * 31 * 24, 2 * 28 * 24, 20, 10)
    assert review(command, ads, *DAY_ONE, "--compare").json[0]["GPUHoursInstalledBefore"] == 48
    assert "--compare needs a --since" in review(command, ads, "--compare").err


def test_hours_that_would_have_fitted_a_slice_or_a_smaller_model(command):
    runs = [(1, 0.2, 9000.0), (2, 0.2, 30000.0), (4, 0.9, 9000.0), (8, 0.2, 60000.0)]
    ads = [job(n, hours=n, gpus=[gpu(use, n, Memory=memory)]) for n, use, memory in runs]
    small = job(9, gpus=[gpu(0.1, 9, T4, Memory=1.0, MemoryTotal=15360.0)], LastRemoteHost="slot1@node2")
    assert review(command, [*ads, small]).by(
        "Model", "GPUHoursFitSlice", "GPUHoursFitSmaller", "SmallerModel"
    ) == {
        A100: (3, 1, T4),
        T4: (None, None, None),
    }


@pytest.mark.parametrize(
    "gpus, hours, use, wait, verdict, words",
    [
        (2, 20, 0.9, 2, "short", "held 83% of the installed hours"),
        (2, 5, 0.9, 2, "short", "short at peaks"),
        (1, 20, 0.9, 2, "blocked", "quotas"),
        (2, 20, 0.1, 2, "wasted", "used only 10%"),
        (1, 5, 0.9, 0.1, "wasted", "Fewer GPUs would do"),
        (2, 20, 0.9, 0.1, "enough", "started within 6m"),
    ],
)
def test_verdicts(command, gpus, hours, use, wait, verdict, words):
    ads = [waited(wait, 1, hours=hours, gpus=[use] * gpus)]
    row = review(command, ads).json[0]
    assert row["Verdict"] == verdict and words in row["Conclusion"]
    text = review(command, ads, form=()).out
    assert f"{A100}: {verdict}." in text and "Installed hours are from inventory.csv" in text


@pytest.mark.parametrize("options", [["--since", "2026-01"], ["-constraint", "ClusterId == 5000"]])
def test_gpus_are_not_called_unwanted_on_part_of_the_jobs(command, options):
    result = review(command, [waited(0, 5000), waited(0, 5001, at=2)], *options)
    assert result.by("Model", "Verdict") == {A100: ("unknown",), "T4": ("unknown",)}


@pytest.mark.parametrize(
    "inventory",
    [
        "GPU nodes;;\r\n\r\nHost;GPU model;GPUs\r\nnode1;A100;2,0\r\nnode2;T4;1\r\nTotal;;3\r\n".encode(
            "cp1252"
        ),
        "\ufeffCount,machine , MODEL,Room\n2.00,NODE1, a100 ,12\n,,,\n# spare\n1,node2.example.org,T4,\n",
        "Machine\tModel\tCount\tFrom\nnode1\tA100\t2\t13.02.2026\nnode2\tT4\t1\t01.03.2026".encode("utf-16"),
    ],
)
def test_an_inventory_as_spreadsheets_save_it(command, inventory):
    assert review(command, [job(1)], inventory=inventory).json == review(command, [job(1)]).json


@pytest.mark.parametrize(
    "row, cause",
    [
        ("node3,T4,", "it has no Count"),
        (",T4,1", "it has no Machine"),
        ("node3,T4,1.5", "Count is '1.5'"),
        ("node3,T4,-1", "Count is '-1'"),
        ("node{3..9},T4,1", "'node{3..9}' is not a machine's name"),
        ("NODE2,t4,1", "it repeats line 3"),
    ],
)
def test_a_bad_row_is_named(command, row, cause):
    result = review(command, [job(1)], inventory=INVENTORY + row)
    assert (result.code, result.out) == (1, "") and f"line 4: {cause}" in result.err


def test_the_collector_s_gpus_count_once_each():
    def slot(name, ids):
        return LiveSlot({"name": name, "machine": "node1", "assignedgpus": ids, "gpus_devicename": A100})

    parent, child = slot("slot1@node1", "GPU-1,GPU-1,GPU-2"), slot("slot1_1@node1", "GPU-2")
    pilots = [slot(f"slot1@glidein_{n}@node1", "CUDA0") for n in range(2)]
    assert [(row.model, row.gpus) for row in inventory_of([parent, child, *pilots]).rows] == [(A100, 1)] * 4


def test_each_compared_period_stands_alone(command):
    command.lease("user2", "GPU-00000001", "2026-02-28T20:00", "2026-03-01T10:00")
    first = job(1, at=-30, gpus=[])
    (row, _) = review(command, [first, waited(0, 2, hours=20, gpus=[0.9])], *DAY_ONE, "--compare").json
    assert (row["GPUHoursReservedIdle"], row["GPUHoursReservedIdleBefore"]) == (10, 4)
    rotated = [job(5000, at=-3, gpus=[]), waited(0, 5001, hours=20, gpus=[0.9])]
    result = review(command, rotated, *DAY_ONE, "--compare")
    assert result.json[0]["Verdict"] == "enough" and "PARTIAL" not in result.err
    assert "in the period before, the history of ap1 reaches back only" in result.err


def test_a_group_has_a_subtotal_for_a_subgroup_of_the_period_before(command):
    jobs = [(-9, "user1", "physics.cms"), (3, "user1", "physics"), (5, "user2", "physics"), (7, "user3", "x")]
    ads = [waited(n, n, at, owner=owner, AcctGroup=group) for n, (at, owner, group) in enumerate(jobs, 1)]
    text = review(command, ads, *DAY_ONE, "--compare", "--by", "group,owner", form=()).out
    assert re.search(r"all of physics .* 2 +2h 30m +3h", text)


def test_a_piped_history_is_compared_too(command, monkeypatch):
    saved = command.folder / command.file([job(1, at=-10, hours=30), LATER])
    with saved.open() as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        (row,) = command("report", "capacity", "--history-file", "-", "--json", *DAY_ONE, "--compare").json
    assert (row["GPUHoursAllocated"], row["GPUHoursAllocatedBefore"]) == (20, 10)


def test_by_gpu_lists_every_installed_one(command):
    result = review(command, [job(1, hours=6)], *DAY_ONE, "--by", "gpu")
    assert result.by("GPU", "GPUHoursInstalled", "Occupancy") == {
        "GPU-00000000": (24, 0.25),
        "#2@node1": (24, 0),
        "#1@node2": (24, 0),
    }
    replaced = [job(n, at=n, gpus=[gpu(0.5, n)]) for n in range(1, 4)]
    assert review(command, replaced, *DAY_ONE, "--by", "gpu").by("GPU", "GPUHoursInstalled")["any@node1"] == (
        48,
    )


def test_hours_before_a_machine_s_date_are_unlisted(command):
    inventory = "Machine,Model,Count,From\nnode1,A100,4,2026-03-01 06:00\n"
    result = review(command, [job(1, hours=15)], inventory=inventory)
    assert result.by("Model", "GPUHoursUnlisted", "Occupancy", "Verdict") == {A100: (6, 9 / 72, "unknown")}
    assert "such as node1, or not for that time" in result.err


def test_fewer_gpus_are_advised_only_where_the_data_can_bear_it(command):
    ads = [waited(0, 1)]
    misspelt = review(command, ads, inventory="Machine,Model,Count\ngpu01-04,A100,4\ngpu05-08,T4,4\n")
    assert misspelt.by("Model", "Verdict") == {A100: ("unknown",), "T4": ("unknown",)}
    hours = "--since", "2026-03-01", "--until", "2026-03-01T05:00"
    assert "Less than a day" in review(command, ads, *hours).json[0]["Conclusion"]
    command.lease("user2", "GPU-00000001", "2026-03-01", "2026-03-02")
    assert "Leases kept other jobs off" in review(command, ads).json[0]["Conclusion"]


def test_totals_have_the_waits_of_all_their_jobs(command):
    groups = "physics.a", "physics.a", "physics.b", "biology"
    ads = [waited(n, n, at=n, AcctGroup=group) for n, group in enumerate(groups, 1)]
    lines = review(command, ads, *DAY_ONE, "--by", "group", form=()).out.split("Demand")[1].splitlines()[:10]
    waits = {line[:14].strip(): line.split()[-4:-1] for line in lines if line.startswith(("all of", "TOTAL"))}
    assert waits == {"all of physics": ["3", "2h", "3h"], "TOTAL": ["2h", "30m", "4h"]}


def test_an_owner_s_peak_includes_a_gpu_that_another_pays_for(command):
    ads = [job(1, hours=9), job(2, "user2", at=1, detail={"Backfill": True})]
    assert review(command, ads, "--by", "owner").by("Owner", "PeakGPUs") == {"user1": (1,), "user2": (1,)}


def test_an_archive_gives_the_installed_hours_and_what_became_of_them(command):
    known = made_up.build(command.folder / "archive", days=2)

    def rows(*options):
        return command(
            "report", "capacity", "--archive", "archive", "--leases", known.leases, "--json", *options
        )

    causes = {
        "Installed": list(known.hours),
        "Allocated": ["used", "idle", "unmeasured", "surplus", "backfill"],
        "Unrecorded": ["unrecorded", "flocked-in"],
        "Claimed": ["claimed", "blocked"],
        "Stranded": ["stranded"],
        "OutOfService": ["quarantine", "offline", "draining", "closed", "down"],
    }
    by_model, by_gpu = rows(), rows("--by", "gpu,day").json
    for found in by_model.json, by_gpu:
        sums = {name: sum(row[f"GPUHours{name}"] for row in found) for name in causes}
        assert sums == pytest.approx({name: sum(map(known.hours.get, its)) for name, its in causes.items()})
    assert [row["GPUHoursInstalled"] for row in by_gpu if row["GPU"] != "any@b0000-5"] == [24] * 80
    # Three jobs of four GPUs wait for eight hours a day, and need more memory than a T4 has.
    assert by_model.by("Model", "GPUHoursWaiting") == {A100: (192,), made_up.H100: (192,), T4: (0,)}
    compared = rows("--since", "2026-03-02", "--until", "2026-03-03", "--compare")
    assert compared.by("Model", "GPUHoursInstalled", "GPUHoursInstalledBefore")[T4] == (192, 192)


def sampled(command, ads, waiting, *options, since=0):
    """The report on a day of two A100s, which are sampled from `since` hours on."""
    gpus = [made_up.state("node1", f"GPU-{n:08}", memory=81920) for n in range(2)]
    demand = [(kind, MARCH + hour * HOUR, MARCH + DAY) for kind, hour in waiting]
    made_up.write(
        command.folder / "archive", ads, [(it, MARCH + since * HOUR, MARCH + DAY) for it in gpus], demand
    )
    return command("report", "capacity", "--archive", "archive", "--json", *DAY_ONE, *options)


@pytest.mark.parametrize(
    "use, advice",
    [
        (
            0.5,
            "(24.00 idle) would free up to 1.0 GPUs on average. "
            "Waiting jobs asked for 0.5 GPUs on average, so reclaim",
        ),
        (
            0.95,
            "0.1 GPUs on average. Waiting jobs asked for 0.5 GPUs on average, which is more. More GPUs would",
        ),
    ],
)
def test_jobs_that_still_wait_count_and_reclaiming_comes_before_buying(command, use, advice):
    ads = [waited(0, 1, hours=24, gpus=[use, use])]
    (row,) = sampled(command, ads, [(Demand("ap1", "user2", gpus=1, jobs=3), 20)]).json
    assert (row["Verdict"], row["JobsWaiting"], row["GPUHoursWaiting"]) == ("short", 3, 12)
    assert advice in row["Conclusion"]


def test_jobs_that_no_gpu_suits_are_no_demand_for_those_installed(command):
    huge = Demand("ap1", gpus=1, min_memory=2e5, require_gpus="GlobalMemoryMb >= GPUsMinMemory", jobs=2)
    result = sampled(command, [waited(0, 1, hours=24, gpus=[0.9, 0.9])], [(huge, 0)])
    assert result.by("Model", "Verdict", "JobsWaiting") == {A100: ("enough", 0)}
    assert "waited for 48.00 GPU-hours, most of all with gpus_minimum_memory = 200000MB" in result.err


def test_an_inventory_stands_only_for_the_time_before_the_first_sample(command):
    sheet = command.file("Machine,Model,Count\nnode1,A100,8\n", "inventory.csv")
    result = sampled(command, [job(1, hours=24)], [], "--inventory", sheet, since=6)
    assert result.by("Model", "GPUHoursInstalled", "GPUHoursUnlisted") == {A100: (8 * 6 + 2 * 18, 0)}
