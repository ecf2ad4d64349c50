"""Every report gives the same hours for the same jobs."""

import random
import re
from collections import Counter, defaultdict
from itertools import product

import pytest
from pytest import approx

from condor_gpu_monitor.pool.allocation import runs as run_rows
from tests.pool.reports.ads import HOUR, HOURS, MARCH, gpu, job, restarted, stock
from tests.pool.reports.timelines import timed

SPLIT = HOURS[1:]


def some_run(rng, cluster, at):
    """On GPUs of its own, so that no bill divides one. Also its seconds of suspension."""
    if rng.random() < 0.3:
        phases = [(rng.randint(1, 19), rng.choice([0.0, 0.0, 0.03, 0.9]), 1000) for _ in range(5)]
        return timed(cluster, *phases, at=at, gpus=rng.choice([1, 2]), unused=rng.choice([0, 0, 1]))
    hours, ours = rng.choice([0.1, 1, 30]), rng.random() < 0.8
    uses = [rng.choice([0.0, 0.02, 0.5, 1.0]) for _ in range(rng.choice([1, 1, 3]))]
    options = {"owner": f"user{cluster % 3}", "at": at, "hours": hours}
    options["gpus"] = [gpu(use, 8 * cluster + n) for n, use in enumerate(uses)]
    if not ours:
        return stock(cluster, rng.choice([None, sum(uses), 99.0]), **options)
    part = {"Seconds": hours * HOUR * rng.random(), "Final": False}
    oddities = [
        {},
        {"transfer": hours / 4},
        {"detail": part},
        {"detail": part, "GPUsReasonUsage": rng.choice(["stops-early", "shutdown", "throttled"])},
        {"detail": {"IdleSince": MARCH + (at + hours * rng.random()) * HOUR}},
        {"GPUsReasonUsage": "partial", "GPUsCoverageUsage": rng.random()},
        {"GPUsReasonUsage": rng.choice(["wrong-gpu", "idle-power", "mps"])},
        {"RequestGPUs": None},
    ]
    return job(cluster, **options, **rng.choice(oddities))


def some_history(rng, suspensions):
    """Its ads, and the GPU-hours that its jobs held."""
    ads, held = [], 0
    for cluster in range(1, 13):
        runs = [some_run(rng, cluster, 40 * n + 9 * rng.random()) for n in range(rng.choice([1, 1, 3]))]
        history, epochs = restarted(*runs)
        if len(runs) > 1:
            ads += [history, *epochs]
        else:
            odd = [{}, {"RemoteWallClockTime": 9e10}, {"JobUniverse": 11, "MaxHosts": 2}]
            odd += [{"CumulativeSuspensionTime": 200}] * 2 * suspensions
            ads += [
                {**history, **rng.choice(odd)},
                {**history, "RoutedToJobId": "1.0", "GlobalJobId": "ce#1#1"},
            ]
        nodes = ads[-2].get("MaxHosts", 1)
        held += sum(run["GpusProvisioned"] * run["RemoteWallClockTime"] for run in runs) * nodes / HOUR
    rng.shuffle(ads)
    return ads, held


def sums(rows, fields=SPLIT):
    return [sum(row[field] for row in rows) for field in fields]


@pytest.mark.parametrize("seed", [0, 3])
def test_sums_match(command, seed):
    rng, suspensions = random.Random(seed), seed % 2
    ads, held = some_history(rng, suspensions)
    command.file(ads)
    period = ["--since", "2026-03-01T13:00", "--until", "2026-03-03T06:00"] if seed >= 2 else []

    def report(*words):
        return command("report", *words, "--history-file", "history")

    usage = report("usage", "--json", *period).json
    same = approx(sums(usage), abs=1e-5)
    assert sums(report("usage", "--json", "--by", "gpu", "--by", "day", *period).json) == same
    idle = report("idle", "--json", "--every-hour", *period).json
    assert sums(idle) == same and min(row[field] for row in idle for field in SPLIT) >= 0
    assert [row["GPUHours"] for row in idle] == approx([sum(sums([row])) for row in idle], abs=1e-6)
    inventory = command.file("Machine,Model,Count\nnode1,A100,999\n", "inventory.csv")
    assert sums(report("capacity", "--json", "--inventory", inventory, *period).json) == same
    rates = command.file("Model,PerHour\n*,1\n", "rates.csv")
    bill = sums(report("cost", "--json", "--allow-partial", "--rates", rates, *period).json)
    # Suspended time is unmeasured, and is not charged.
    bill[2] += sum(row["GPUHours"] for row in idle if row["Kind"] == "suspended")
    assert bill == same
    total = re.search(
        r">Total<(.*?)</tr>", report("html", *period).out.split("<h2>GPU-hours by owner<")[-1], re.DOTALL
    )
    shown = [float(cell.replace(",", "")) for cell in re.findall(r">([\d,.]+)<", total[1])[1:4]]
    assert shown == approx(sums(usage), abs=0.006)
    if not period:
        assert sums(usage, HOURS[:1]) == approx([held])
        jobs = [report("job", f"ap1#{cluster}.0", "--json").json for cluster in range(1, 13)]
        assert sums(jobs) == same and sums([run for it in jobs for run in it["Runs"]]) == same


# Each device's id, share of its board, and sharers.
DEVICES = [(0, 1.0, 1), (1, 1.0, 1), (2, 1.0, 2), (3, 3 / 7, 1)]
RATES = "Model,PerHour,ReservedPerHour,From\n*,2,1,\n*,5,3,2026-03-02\n"


def some_pool(rng, command):
    """The ads of two days of jobs in whole hours, with leases, and each owner's bill, counted by the hour."""
    ads, claims, leased = [], defaultdict(list), {}
    for cluster in range(1, 25):
        owner, runs, at, is_backfill = f"user{cluster % 4}", [], 0, rng.random() < 0.3
        for _ in range(rng.choice([1, 1, 2])):
            number, board, sharers = rng.choice(DEVICES)
            at, hours = at + rng.randint(0, 15), rng.randint(1, 9)
            kind = {"Profile": "3g.40gb"} if board < 1 else {}
            device = gpu(rng.choice([0.0, 0.5, 1.0]), number, Share=board / sharers, **kind)
            runs.append(
                job(cluster, owner, at=at, hours=hours, gpus=[device], detail={"Backfill": is_backfill})
            )
            for hour in range(at, at + hours):
                claims[number, hour].append((owner, is_backfill, 1 / sharers))
            at += hours
        history, epochs = restarted(*runs)
        ads += [history, *epochs]
    for number in 0, 2:
        since, until, owner = rng.randint(0, 20), rng.randint(25, 47), f"user{number}"
        command.lease(owner, f"GPU-{number:08x}", MARCH + since * HOUR, MARCH + until * HOUR)
        leased.update({(number, hour): owner for hour in range(since, until)})
    owed, vacant = Counter(), 0
    for (number, board, _), hour in product(DEVICES, range(48)):
        left, (price, reserved_price) = 1, (2, 1) if hour < 24 else (5, 3)
        for backfill in False, True:
            jobs = [(owner, part) for owner, kind, part in claims[number, hour] if kind == backfill]
            claimed = sum(part for _, part in jobs)
            for owner, part in jobs:
                owed[owner] += part * min(1, left / claimed) * board * price
            left = max(left - claimed, 0)
        if (number, hour) in leased:
            owed[leased[number, hour]] += left * reserved_price
            vacant += left
    return [*ads, job(99, at=49, gpus=[])], owed, vacant


@pytest.mark.parametrize("seed", range(2))
def test_each_hour_of_a_shared_and_leased_pool_is_billed_once(command, monkeypatch, seed):
    rng = random.Random(seed)
    ads, owed, vacant = some_pool(rng, command)
    if seed:  # as for a large history
        monkeypatch.setattr(run_rows, "FEW_JOBS", 5)
        monkeypatch.setattr(run_rows, "JOBS_PER_FILE", 12)
    rates = "--rates", command.file(RATES, "rates.csv")

    def report(kind, *options, since="2026-03-01", until="2026-03-03"):
        rng.shuffle(ads)
        return command.report(kind, ads, "--json", "--since", since, "--until", until, *options).json

    def by_owner(rows, field):
        totals = Counter()
        for row in rows:
            totals[row["Owner"]] += float(row[field])
        return totals

    bill = report("cost", *rates)
    assert by_owner(bill, "CostTotal") == approx(owed, abs=0.02)
    parts = report("cost", *rates, until="2026-03-01T17:20") + report(
        "cost", *rates, since="2026-03-01T17:20"
    )
    assert by_owner(parts, "CostTotal") == approx(owed, abs=0.04)
    assert sums(parts) == approx(sums(bill))
    assert sums(report("leases"), ["GPUHoursReservedIdle"]) == approx([vacant])
    each_run = report("runs", *rates)
    assert by_owner(each_run, "Cost") + by_owner(bill, "CostReservedIdle") == approx(owed, abs=0.02)
    assert sums(report("usage", "--by", "lease,day,outcome"), HOURS) == approx(sums(each_run, HOURS))
