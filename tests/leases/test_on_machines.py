"""Leases on machines that the collector knows: what `lease add` says, and what reports then count."""

import time

import pytest

from condor_gpu_monitor.pool.ads.queries import Pool
from tests.pool.reports import ads
from tests.pool.reports.ads import HOUR, MARCH, gpu, job
from tests.pool.reports.slot_ads import busy, free, gpu_id, node

ENFORCES = {"GPUsLeasesEnforced": True, "GPUsLeasesRevision": 99}
T4 = {"Model": ads.T4}, False
FIELDS = "GPUHoursUsed", "GPUHoursOthers", "GPUHoursReservedIdle"


@pytest.fixture
def collector(command, monkeypatch):
    """Gives the collector a machine."""
    known = []
    monkeypatch.setattr(Pool, "label", "cm")
    monkeypatch.setattr(Pool, "collector_slots", lambda *_: known)
    monkeypatch.setattr(Pool, "ask_startds", lambda *_: [])

    def add(gpus, machine="node1", **attributes):
        gpus = [({**status, "Index": index}, taken) for index, (status, taken) in enumerate(gpus)]
        for ad in node(machine, gpus, now=int(time.time()), JobId="7.0", **attributes):
            known.append({name.lower(): value for name, value in ad.items()})

    return add


def add(command, *options, owner="user2", machine="node1"):
    times = () if "--start" in options else ("--for", "1d")
    return command("lease", "add", "--machine", machine, "--owner", owner, "--reason", "r", *times, *options)


def test_gpus_are_named_by_their_index(command, collector):
    collector([free] * 3)
    assert add(command, "--gpus", "2", "--json").json["GPUs"] == [gpu_id("node1", 2)]
    assert "no GPU whose monitor gives it the index 3" in add(command, "--gpus", "3").err


def test_no_more_are_leased_than_the_machine_has(command, collector):
    collector([free, free, free, T4])
    assert "name one with --model" in add(command, "--count", 1).err
    assert "has only 3" in add(command, "--count", 4, "--model", "A100").err
    assert add(command, "--count", 2, "--model", "a100", "--json").json["Count"] == 2
    assert "only 1 of the 3" in add(command, "--gpus", "0,1").err
    assert add(command, "--count", 1, "--model", "T4").code == add(command, "--gpus", "0").code == 0
    assert "only 0 of the 3" in add(command, "--count", 1, "--model", "A100").err
    assert len(command("lease", "list", "--json").json) == 3


@pytest.mark.parametrize(
    ("gpus", "options", "warnings"),
    [
        ([free, free], [], []),
        ([free, free], ["--count", 1], []),
        ([busy, free], ["--count", 1], []),
        ([free, free], ["--gpus", 0], ["only as a count"]),
        ([free, T4], ["--gpus", 0], ["could strand"]),
        ([busy, free], ["--count", 2], ["wait for job 7.0 of user1"]),
        ([free], ["--group", "physics"], ["any accounting group"]),
    ],
)
def test_what_an_operator_is_warned_of(command, collector, gpus, options, warnings):
    collector(gpus, **ENFORCES)
    said = add(command, *options, owner="root").err.splitlines()
    assert len(said) == len(warnings) and all(words in line for words, line in zip(warnings, said))


def test_mistyped_names_get_their_near_matches(command, collector):
    collector([busy], "gpu-node17.example.org")
    result = add(command, "--count", 1, owner="usre1", machine="gpu-nod17")
    assert result.code == 0
    assert "did you mean gpu-node17.example.org?" in result.err and "did you mean user1" in result.err


def in_march(command, monkeypatch, *options):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: MARCH - HOUR)
        assert add(command, "--start", MARCH, "--expires", MARCH + 10 * HOUR, *options).code == 0


def bill(command, history):
    rates = command.file("Model,PerHour\n*,1\n", "rates.csv")
    rows = command.report("cost", history, "--json", "--rates", rates).by("Owner", "CostTotal")
    return {owner: float(total) for owner, (total,) in rows.items()}


def on(number, average=1.0, model=ads.A100):
    name = gpu_id("node1", number)
    return [gpu(average, model=model, Id=name, Uuid=f"{name}-0000-4000-8000-000000000000")]


LATER = job(99, "user3", at=11, gpus=[])


@pytest.mark.parametrize(
    ("attributes", "which", "total"),
    [(ENFORCES, ["--gpus", 0], 10), ({}, ["--count", 1], 10), ({}, ["--gpus", 0], 14)],
)
def test_a_holder_on_another_gpu_pays_once_where_any_will_do(
    command, collector, monkeypatch, attributes, which, total
):
    collector([free] * 4, **attributes)
    in_march(command, monkeypatch, *which)
    history = [job(1, "user2", hours=4, gpus=on(3)), LATER]
    assert bill(command, history) == {"user2": total}
    used = 14 - total
    assert command.report("leases", history, "--json").by("Lease", *FIELDS) == {1: (used, 0, 10 - used)}


def test_a_count_is_filled_only_by_its_holder_on_its_model_and_machine(command, collector, monkeypatch):
    collector([free, free, free, T4], **ENFORCES)
    in_march(command, monkeypatch, "--count", 2, "--model", "A100")
    history = [
        # Two hours of user1's leave one GPU for the lease, and then the holder has all three for an hour.
        job(1, hours=2, gpus=on(0) + on(1)),
        job(2, "user2", at=2, gpus=on(0) + on(1) + on(2)),
        job(3, "user2", at=4, gpus=on(3, model=ads.T4)),
        job(4, "user2", at=5, LastRemoteHost="slot1_1@node2"),
        LATER,
    ]
    assert command.report("leases", history, "--json").by("Lease", *FIELDS) == {1: (2, 2, 16)}
    assert bill(command, history) == {"user1": 4, "user2": 3 + 1 + 1 + 16}


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        ({"GPUsLeasesEnforced": False}, "not-enforced"),
        ({"GPUsLeases": []}, "not-enforced"),
        ({"GPUsLeasesRevision": 0}, "old-copy"),
        ({"GPUsLeasesProblem": "it is damaged"}, "old-copy"),
        ({"GPUsLeasesUpdated": 1}, "old-copy"),
        ({}, None),
    ],
)
def test_check_tells_of_a_node_that_does_not_keep_a_lease(
    command, collector, monkeypatch, attributes, problem
):
    now = time.time()
    sound = {"GPUsLeasesUpdated": now, "GPUsLeases": [{"Lease": 1, "GPUs": [gpu_id("node1", 0)]}]}
    collector([free], **{**ENFORCES, **sound, **attributes})
    collector([free], "node2", **ENFORCES)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 600)
        add(command, "--count", 1)
    found = command("lease", "check", "--within", 0, "--csv").out.splitlines()[1:]
    assert [line.split(",")[11] for line in found] == [problem] * bool(problem)


def test_a_model_is_not_its_variant(command, collector, monkeypatch):
    plain, variant = "NVIDIA H200", "NVIDIA H200 NVL"
    collector([({"Model": plain}, False), ({"Model": variant}, False)])
    in_march(command, monkeypatch, "--count", 1, "--model", "H200")
    history = [job(1, "user2", hours=4, gpus=on(1, model=variant)), LATER]
    assert bill(command, history) == {"user2": 4 + 10}
    in_march(command, monkeypatch, "--gpus", 1)


def test_a_count_on_an_unknown_machine_is_in_doubt_until_apply_has_seen_it(command, collector, monkeypatch):
    in_march(command, monkeypatch, "--count", 2)
    history = [job(1, hours=10, gpus=on(0) + on(1)), LATER]
    rates = command.file("Model,PerHour\n*,1\n", "rates.csv")
    assert "lease 1 is charged as if" in command.report("cost", history, "--rates", rates).err
    collector([free] * 2)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: MARCH)
        command("lease", "apply")
    assert bill(command, history) == {"user1": 20}
