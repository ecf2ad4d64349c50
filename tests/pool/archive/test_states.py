"""From slot ads to each GPU's state, and from samples to the rows of `gpu_states` and `demand`."""

import os

import classad2
import htcondor2
import pytest

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.archive import states, store, update
from condor_gpu_monitor.pool.archive.demand import Demand
from condor_gpu_monitor.pool.archive.manifest import Schedd
from condor_gpu_monitor.pool.archive.sampling import PoolSample, gpu_states, home_pools, transient_constraint
from condor_gpu_monitor.pool.history.coverage import Period
from tests.pool.archive.made_up import state
from tests.pool.reports.ads import A100, MARCH


def slot(name, ids, **attributes):
    kind = {"dynamicslot": True} if "_" in name.split("@")[0] else {"partitionableslot": True}
    ad = {"name": name if "@" in name else f"{name}@node1", "assignedgpus": ids, "state": "Unclaimed"}
    return {**ad, **kind, "gpus_devicename": A100, "cpus": 4, "memory": 4096, **attributes}


def claimed(name, ids, job="ap1#1.0#1", **attributes):
    activity = {"activity": "Busy" if job else "Idle", "globaljobid": job or "ap1#9.0#1"}
    return slot(name, ids, state="Claimed", remoteuser="user1@ap1", **activity, **attributes)


def seen(*slots, fields=("state",), **options):
    return {it.gpu_id: tuple(getattr(it, name) for name in fields) for it in gpu_states(slots, **options)}


def test_each_gpu_of_a_partitionable_slot_has_its_own_state():
    statuses = [
        {"Id": "GPU-3", "StaleContexts": [{"Owner": "user2", "Name": "python", "Memory": 900}]},
        {"Id": "GPU-4", "Health": "lost"},
        {"Id": "GPU-7", "StaleContexts": [{"Owner": "root", "Name": "Xorg", "Memory": 4}]},
    ]
    whole = slot(
        "slot1",
        "GPU-1,GPU-2,GPU-3,GPU-4,GPU-5,GPU-7",
        gpusstatus=statuses,
        offlinegpus="GPU-5, GPU-6, GPU-of-another-node",
        detectedgpus="GPU-1, GPU-5, GPU-6",
        gpusquarantine=[{"Ids": "GPU-5", "Cause": "xid-79"}],
        cpus=0,
        childremoteuser=["user1@ap1", "user1@ap1", "user3@ap1"],
        childcpus=[1, 1, 30],
    )
    slots = whole, claimed("slot1_1", "GPU-1"), claimed("slot1_2", "GPU-2", None)
    assert seen(*slots, fields=("state", "condition", "detail", "owners")) == {
        "GPU-1": ("held", "free", None, ()),
        "GPU-2": ("claimed", "free", None, ()),
        "GPU-3": ("blocked", "blocked", "python", ("user2",)),
        "GPU-4": ("offline", "offline", "lost", ()),
        "GPU-5": ("quarantine", "quarantine", "xid-79", ()),
        "GPU-6": ("offline", "offline", None, ()),
        "GPU-7": ("stranded", "stranded", "no CPU left", ("user1", "user3")),
    }


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"draining": True, "start": False}, "draining"),
        ({"start": False}, "closed"),
        ({"state": "Owner"}, "closed"),
        ({"offline": True}, "down"),
        ({"memory": 100, "childmemory": [3996]}, "stranded"),
        ({"memory": 100, "childmemory": []}, "free"),
        ({"cpus": 0, "partitionableslot": False}, "free"),
    ],
)
def test_a_machine_that_takes_no_job(attributes, expected):
    assert seen(slot("slot1", "GPU-1", **attributes)) == {"GPU-1": (expected,)}


def test_shares_backfill_slots_and_static_slots_list_a_gpu_once():
    def parts(*slots):
        return [(it.state, [claim.part for claim in it.claims]) for it in gpu_states(slots)]

    shared = (
        slot("slot1", "GPU-1,GPU-1,GPU-1,GPU-1"),
        claimed("slot1_1", "GPU-1,GPU-1"),
        claimed("slot1_2", "GPU-1"),
    )
    assert parts(*shared) == [("held", [0.5, 0.25])]
    static = (
        claimed("slot1", "GPU-1", partitionableslot=False),
        slot("slot2", "GPU-1", partitionableslot=False),
    )
    assert parts(*static) == [("held", [0.5])]
    backfill = slot("slot2", "GPU-1,GPU-2", backfillslot=True), claimed("slot2_1", "GPU-2", backfillslot=True)
    assert parts(slot("slot1", "GPU-1,GPU-2"), *backfill) == [("free", []), ("backfill", [1])]
    bare_count = slot("slot1", "", totalslotgpus=3), claimed("slot1_1", "", gpus=2)
    assert parts(*bare_count) == [("held", [1]), ("held", [1]), ("free", [])]


def test_slices_have_their_share_with_either_monitor():
    ours = [{"Id": "MIG-1", "Model": A100, "Profile": "3g.40gb", "Share": 3 / 14}]
    discovered = {"Id": "MIG-2", "DeviceName": f"{A100} MIG 1g.10gb", "GlobalMemoryMb": 9728}
    slots = slot("slot1", "MIG-1,MIG-1", gpusstatus=ours), slot("slot1@node2", "MIG-2", gpus_mig_2=discovered)
    assert seen(*slots, fields=("model", "profile", "share")) == {
        "MIG-1": (A100, "3g.40gb", pytest.approx(3 / 7)),
        "MIG-2": (A100, "1g.10gb", 1 / 7),
    }


def test_pilots_and_other_pools_are_told_apart():
    schedds = [
        {"name": "ap1", "collectorhost": "cm2, CM.example.org:9618"},
        {"name": "far", "collectorhost": "cm.far"},
    ]
    pools = home_pools(schedds, ["cm.example.org"])
    slots = (
        slot("slot1@p1@host", "CUDA0"),
        slot("slot1@p2@host", "CUDA0"),
        claimed("slot1_1@p2@host", "CUDA0", "far#1.0#1"),
    )
    free, held = gpu_states(slots, ["slot1@p1@host"], pools)[::-1]
    assert (free.gpu, free.is_transient, held.gpu, held.is_transient) == (
        "CUDA0@p1@host",
        True,
        "CUDA0@p2@host",
        False,
    )
    assert pools == {"far": "cm.far"} and held.claims[0].pool == "cm.far"


@pytest.mark.usefixtures("command")
def test_a_site_names_its_own_machines_that_come_and_go():
    def transient(**attributes):
        return classad2.ExprTree(transient_constraint()).eval(classad2.ClassAd(attributes))

    htcondor2.param["GPU_MONITOR_ARCHIVE_TRANSIENT"] = "IsCloud"
    assert transient(IsCloud=True) is transient(IsCloud=1) is transient(Name="slot1@glidein_1@far") is True
    assert transient(IsCloud=False) is transient(Name="slot1@node1") is False
    htcondor2.param["GPU_MONITOR_ARCHIVE_TRANSIENT"] = "IsCloud &&"
    with pytest.raises(UserError, match="TRANSIENT is not a ClassAd expression"):
        transient()
    htcondor2.reload_config()


class Sampled:
    """An archive that takes samples. Times are minutes into March."""

    def __init__(self, archive):
        self.archive = archive

    def at(self, minute, *gpus, demand=(), collector=1.0):
        states.record_sample(self.archive, PoolSample(MARCH + 60 * minute, list(gpus), collector), demand)

    def rows(self, table="gpu_states", key="gpu_id", value="state"):
        query = f"""SELECT {key},
            list(({value}, (since - {MARCH}) // 60, (until - {MARCH}) // 60) ORDER BY since)
            FROM ({states.stored_rows(self.archive, table, Period())}) GROUP BY ALL"""
        return dict(self.archive.database.rows(query))


@pytest.fixture
def sampled(tmp_path):
    with store.writing(str(tmp_path)) as archive:
        yield Sampled(archive)


ONE, TWO, OTHER = state("node1", "GPU-1"), state("node1", "GPU-2"), state("node2", "GPU-3")
PILOT = state("far", "GPU-4", is_transient=True)


def test_what_leaves_the_collector_is_down_unless_it_is_a_pilot_or_was_replaced(sampled):
    sampled.at(0, ONE, TWO, OTHER, PILOT, demand=[Demand("ap1", jobs=2)])
    sampled.at(5, ONE, demand=[Demand("ap1", jobs=2)])
    sampled.at(10, ONE, state("node1", "GPU-5"), demand=[Demand("ap1", jobs=1)])
    sampled.at(15, ONE, state("node1", "GPU-5"), OTHER)
    assert sampled.rows() == {
        "GPU-1": [("free", 0, 15)],
        "GPU-2": [("free", 0, 5), ("offline", 5, 10)],
        "GPU-3": [("free", 0, 5), ("down", 5, 15), ("free", 15, 15)],
        "GPU-4": [("free", 0, 5)],
        "GPU-5": [("free", 10, 15)],
    }
    assert sampled.rows("demand", "schedd", "jobs") == {"ap1": [(2, 0, 10), (1, 10, 15)]}


def test_a_stopped_archive_and_a_silent_or_restarted_collector_are_unknown(sampled):
    sampled.at(0, ONE, OTHER, PILOT)
    sampled.at(60, ONE, OTHER, demand=[Demand("ap1", jobs=1)])
    sampled.at(65, ONE, OTHER, demand=[Demand("ap1", jobs=1)])
    states.record_failure(sampled.archive.manifest, "the collector did not answer")
    sampled.at(75, collector=2.0)
    sampled.at(80, ONE, collector=2.0)
    sampled.at(90, ONE, collector=2.0)
    start = [("unknown", 0, 60), ("free", 60, 65), ("unknown", 65, 75)]
    assert sampled.rows() == {
        "GPU-1": [*start, ("unknown", 75, 80), ("free", 80, 90)],
        "GPU-3": [*start, ("unknown", 75, 90), ("down", 90, 90)],
    }
    assert sampled.rows("demand", "schedd", "jobs") == {"ap1": [(1, 60, 65)]}


def test_another_pool_is_refused_and_a_renamed_collector_is_not(sampled, monkeypatch):
    def sample(schedd):
        found = PoolSample(MARCH + 300, [ONE], 1.0, [{"name": schedd}])
        monkeypatch.setattr(update, "sample_pool", lambda _: found)
        update.add_sample(sampled.archive, Pool("cm2", (), 1))

    monkeypatch.setattr(update, "waiting_jobs", lambda *_: [])
    sampled.archive.manifest.pool, sampled.archive.manifest.schedds = "cm1", {"ap1": Schedd()}
    sampled.at(0, ONE)
    with pytest.raises(UserError, match="the pool cm1, and cm2 lists none of its schedds"):
        sample("ap2")
    sample("ap1")
    assert sampled.rows() == {"GPU-1": [("free", 0, 5)]}


def test_clock_steps_count_nothing_twice(sampled):
    for minute in 0, 10, 4, 12, 1_000_000, 1_000_005, 20, -1_000_000, 25:
        sampled.at(minute, ONE)
    gaps = [("unknown", 10, 12), ("unknown", 12, 20), ("unknown", 20, 25)]
    assert sampled.rows() == {"GPU-1": [("free", 0, 10), *gaps, ("free", 25, 25)]}


@pytest.mark.parametrize(("options", "down"), [([], [("down", 5, 10)]), (["--backdate"], [])])
def test_status_names_a_machine_that_is_down_until_it_is_retired(command, options, down):
    os.mkdir("archive")
    with store.writing("archive") as archive:
        for minute, gpus in (0, [ONE, OTHER]), (5, [ONE]), (10, [ONE]):
            Sampled(archive).at(minute, *gpus)
        archive.commit()
    assert (
        "node2 has been down since 2026-03-01 00:05"
        in command("archive", "status", "--archive", "archive").out
    )
    assert "is not down" in command("archive", "retire", "node1", "--archive", "archive").err
    assert command("archive", "retire", "NODE2", "--archive", "archive", *options).code == 0
    assert "node2" not in command("archive", "status", "--archive", "archive").out
    with store.writing("archive") as archive:
        Sampled(archive).at(15, ONE)
        assert Sampled(archive).rows()["GPU-3"] == [("free", 0, 5), *down]


@pytest.mark.parametrize(
    ("is_open", "expected"),
    [(False, {"unknown": 10, "down": 15, "free": 15}), (True, {"unknown": 30, "free": 5, "draining": 5})],
)
def test_a_damaged_file_stops_no_update_and_leaves_unknown_hours(command, monkeypatch, is_open, expected):
    os.mkdir("archive")
    draining = state("node1", "GPU-1", "draining")
    with store.writing("archive") as archive:
        for minute, gpus in (0, [draining, OTHER]), (5, [ONE]), (15, [ONE]):
            Sampled(archive).at(minute, *gpus)
        archive.commit()
        (part,) = (it for it in archive.parts("gpu_states") if it.is_open == is_open)
    name = part.file("gpu_states")
    os.truncate(f"archive/{name}", 10)
    monkeypatch.setattr(store, "SMALL_PARTS", 1)
    if is_open:
        assert command("archive", "discard", name, "--archive", "archive").code == 0
    with store.writing("archive") as archive:
        Sampled(archive).at(20, draining, OTHER)
        archive.commit()
    if not is_open:
        assert command("archive", "discard", name, "--archive", "archive").code == 0
    said = command("report", "hours", "--archive", "archive", "--json")
    assert {row["Cause"]: round(row["GPUHours"] * 60) for row in said.json} == expected
    assert (
        "was discarded" in said.err
        and "was discarded" in command("archive", "status", "--archive", "archive").out
    )
