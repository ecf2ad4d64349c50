"""`report hours`: every installed hour has one cause."""

import random
from collections import Counter

import pytest
from pytest import approx

from condor_gpu_monitor.leases.database import changing
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, any_gpus
from condor_gpu_monitor.pool.archive.demand import Demand
from condor_gpu_monitor.pool.archive.sampling import SlotClaim
from condor_gpu_monitor.pool.reports.hours.causes import CAUSES
from tests.pool.archive.made_up import build, state, write
from tests.pool.reports.ads import A100, DAY, HOUR, MARCH, gpu, job, restarted

ARCHIVE = "--archive", "archive"


def sums(rows, *fields):
    found = Counter()
    for row in rows:
        found[tuple(map(row.get, fields)) if len(fields) > 1 else row[fields[0]]] += row["GPUHours"]
    return dict(found)


def rows_of(*turns, machine="node1", number=0, **facts):
    """One GPU's rows. Each turn is its end, in hours into March, and a condition or some claims."""
    ends = [MARCH + round(turn[0] * HOUR) for turn in ((0,), *turns)]
    for (_, *what), since, until in zip(turns, ends, ends[1:]):
        condition, claims = (what[0], ()) if type(what[0]) is str else ("free", what)
        yield state(machine, f"GPU-{number:08x}", condition, claims, **facts), since, until


def claim(cluster, owner="user1", part=1.0):
    return SlotClaim(part, f"ap1#{cluster}.0#{MARCH}", owner, schedd="ap1")


def test_each_cause_has_its_known_hours_and_owner(command):
    known = build("archive", gpus=80, days=2)
    said = command("report", "hours", *ARCHIVE, "--leases", known.leases, "--json")
    assert sums(said.json, "Cause") == approx(known.hours) and set(known.hours) == set(CAUSES)
    owners = {row["Cause"]: (row["Owner"], row["Detail"]) for row in said.json}
    assert owners["stranded"] == ("(site)", "no CPU left by user5")
    assert [owners[it][0] for it in ("blocked", "leased", "surplus", "claimed", "down", "free")] == [
        *("user2", "user4", "user2", "user1", "(site)", None)
    ]
    assert sums(said.json, "Owner", "LeaseExpired")["user4", True] == approx(known.after_expiry)
    assert "from the schedd ap2, whose runs the archive lacks, held GPUs for 32.00 GPU-hours" in said.err
    assert "from the pool cm.far.example, which flocked in, held GPUs for 16.00 GPU-hours" in said.err
    assert "not sampled from 2026-03-02 20:00" in said.err and "beyond" not in said.err


def test_a_gpu_shows_its_holders_in_turn_and_a_lease_stops_paying_while_it_is_down(command):
    # The second job ends between two samples, and the later one shows what followed it.
    turns = (
        (1, "free"),
        (2, claim(1)),
        (3, "free"),
        (5, "down"),
        (8.1, claim(2)),
        (9, "stranded"),
        (10, claim(3, "user2")),
    )
    ads = [job(1, at=1, gpus=[1.0]), job(2, at=5, hours=3, gpus=[1.0]), job(3, "user2", at=9, gpus=[0.0])]
    write("archive", ads, list(rows_of(*turns)))
    command.lease("user1", "GPU-00000000", "2026-03-01 01:00", "2026-03-01 06:00")
    rows = command("report", "hours", *ARCHIVE, "--by", "gpu", "--until", "2026-03-01 12:00", "--json").json
    fields = "Cause", "Owner", "GPUHours", "LeaseReason", "LeaseExpired"
    assert [((row["Since"] - MARCH) / HOUR, *map(row.get, fields)) for row in rows] == [
        (0, "free", None, 1, None, False),
        (1, "used", "user1", 1, "a deadline", False),
        (2, "leased", "user1", 1, "a deadline", False),
        (3, "down", "(site)", 2, None, False),
        (5, "used", "user1", 1, "a deadline", False),
        (6, "used", "user1", 2, "a deadline", True),
        (8, "stranded", "(site)", 1, None, False),
        (9, "idle", "user2", 1, None, False),
        (10, "unknown", None, 2, None, False),
    ]
    rates = "--rates", command.file("Model,PerHour\n*,2\n", "rates.csv")
    bill = command("report", "cost", *ARCHIVE, *rates, "--json")
    assert bill.by("Owner", "GPUHoursReservedIdle", "CostTotal")["user1"] == (1, "10.00")
    assert "2.00 GPU-hours of leases were down" in bill.err


def test_a_group_that_only_the_samples_know_is_rolled_up(command):
    unrecorded = SlotClaim(1.0, "ap2#1.0#1", "user2", "biology.cells", schedd="ap2")
    write("archive", [job(1, AcctGroup="physics.cms")], list(rows_of((1, claim(1)), (3, unrecorded))))
    rows = command("report", "hours", *ARCHIVE, "--by", "group", "--roll-up", "--json").json
    assert sums(rows, "Group") == {"physics": 1, "biology": 2}


def test_runs_that_lack_a_device_a_model_or_an_end_count_once(command):
    evicted, _ = restarted(job(1, at=0, hours=2), job(1, at=3, gpus=[1.0]))
    on_a_slice = job(2, "user2", hours=4, gpus=[gpu(None, 1)], GPUsDetailUsage=None, GPUsCoverageUsage=None)
    last_seen = {
        "JobStatus": 2,
        "RemoteHost": "slot1_1@node1",
        "ServerTime": MARCH + HOUR,
        "CompletionDate": None,
    }
    running = job(3, "user3", gpus=[gpu(1.0, 2)], RemoteWallClockTime=0, **last_seen)
    rows = [
        *rows_of((2, claim(1)), (3, "free"), (4, claim(1))),
        *rows_of((4, claim(2, "user2")), number=1, profile="3g.40gb", share=3 / 7),
        *rows_of((4, claim(3, "user3")), number=2),
    ]
    write("archive", [evicted, on_a_slice, running], rows)
    assert sums(command("report", "hours", *ARCHIVE, "--json").json, "Cause", "Owner") == approx(
        {
            ("unmeasured", "user1"): 2,
            ("free", None): 1,
            ("used", "user1"): 1,
            ("unmeasured", "user2"): 4 * 3 / 7,
            ("used", "user3"): 1,
            ("unrecorded", "user3"): 3,
        }
    )


def test_without_samples_an_inventory_gives_the_rest_as_unknown(command):
    inventory = command.file(
        "Machine,Model,Count,From\nnode1,A100,4,\nnode2,T4,2,2026-03-01 12:00\n", "gpus.csv"
    )
    command.lease("user2", "GPU-00000001", "2026-03-01 02:00", "2026-03-01 05:00")
    ads = [job(1, hours=2), job(2, at=23, gpus=[1.0], ExitCode=1)]
    said = command.report("hours", ads, "--inventory", inventory, "--by", "machine,model,outcome", "--json")
    assert sums(said.json, "Machine", "Model", "Outcome", "Cause") == approx(
        {
            ("node1", A100, "completed", "used"): 1,
            ("node1", A100, "completed", "idle"): 1,
            ("node1", A100, "failed", "used"): 1,
            ("node1", A100, None, "leased"): 3,
            ("node1", A100, None, "unknown"): 4 * 24 - 6,
            ("node2", "T4", None, "unknown"): 2 * 12,
        }
    )
    said = command.report("hours", ads)
    assert (
        "the installed GPUs are not known" in said.err and "TOTAL" in said.out and "unknown" not in said.out
    )


def random_pool(rng, leases):
    """Runs, samples and leases that need not agree. Returns the ads, rows and installed hours."""
    ads, rows, installed = [], [], Counter()
    for node in range(12):
        machine, share, shares = f"node{node}", rng.choice([1.0, 1.0, 3 / 7]), rng.choice([1, 1, 2, 3])
        kind = {"profile": "3g.40gb" if share < 1 else None, "share": share}
        for number in range(node * 3, node * 3 + 3):
            own = []
            for _ in range(rng.randrange(8)):
                device = gpu(
                    rng.choice([None, 0.0, 0.7]), number, Profile=kind["profile"], Share=share / shares
                )
                times = {"at": rng.uniform(0, 42), "hours": rng.uniform(0.01, 6)}
                more = {"detail": {"Backfill": rng.random() < 0.2}, "LastRemoteHost": f"slot1@{machine}"}
                if rng.random() < 0.05:
                    more.update(AssignedGPUs=None, GPUsDetailUsage=None)
                own.append(len(ads) + 1)
                ads.append(job(own[-1], f"user{rng.randrange(3)}", gpus=[device], **times, **more))
            claims = [claim(it, part=1 / shares) for it in (*own, 9999)] + [
                SlotClaim(1 / shares, None, "user1")
            ]
            conditions = "free", "free", "stranded", "blocked", "quarantine", "closed", "down", "unknown"
            turns = [
                (
                    end / 12,
                    *([rng.choice(conditions)] if rng.random() < 0.6 else rng.choices(claims, k=shares)),
                )
                for end in [*sorted(rng.sample(range(1, 576), 15)), 576]
            ]
            rows += rows_of(*turns, machine=machine, number=number, **kind)
            installed[machine] += 48 * share
        leased = LeasedGpu(f"GPU-{node * 3:08x}", A100, among=3, **kind)
        for gpus in rng.sample([(leased,), any_gpus(1, leased), any_gpus(1, leased)], rng.randrange(4)):
            start, end = sorted(rng.sample(range(MARCH, MARCH + 2 * DAY), 2))
            leases.add(Lease(f"user{rng.randrange(3)}", "a test", machine, gpus, start, end))
    return ads, rows, installed


@pytest.mark.parametrize("seed", range(2))
def test_the_causes_add_up_to_the_installed_hours_of_each_machine_and_period(command, seed):
    rng = random.Random(seed)
    with changing("leases.db", "admin", MARCH) as leases:
        ads, rows, installed = random_pool(rng, leases)
    write("archive", ads, rows, [(Demand("ap1", jobs=1), MARCH + 5 * HOUR, MARCH + 30 * HOUR)])
    found = command("report", "hours", *ARCHIVE, "--by", "machine,day", "--json").json
    days = {(machine, f"2026-03-0{day}"): hours / 2 for machine, hours in installed.items() for day in (1, 2)}
    assert sums(found, "Machine", "Day") == approx(days, rel=1e-3)
    later = command("report", "hours", *ARCHIVE, "--since", "2026-03-02", "--json").json
    of_that_day = [row for row in found if row["Day"] == "2026-03-02"]
    assert sums(later, "Cause") == approx(sums(of_that_day, "Cause"), abs=0.2)
