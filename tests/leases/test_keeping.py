"""What a node publishes, judged by HTCondor's own evaluator. tests/scenarios has a real startd."""

import itertools
import time

import classad2
import htcondor2  # noqa: F401  It registers HTCondor's own ClassAd functions.
import pytest

from condor_gpu_monitor.common.attributes.text import lines
from condor_gpu_monitor.leases.copies import LeaseCopy, as_bytes
from condor_gpu_monitor.leases.enforcement.expressions import slot_expressions
from condor_gpu_monitor.leases.enforcement.placing import place_leases
from condor_gpu_monitor.leases.enforcement.publisher import LeasePublisher
from condor_gpu_monitor.leases.enforcement.slots import SlotGpu, StartdGpus
from condor_gpu_monitor.leases.enforcement.source import LeaseSource
from condor_gpu_monitor.leases.holder import holder
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, any_gpus
from condor_gpu_monitor.pool.ads.groups import group_of

NOW = int(time.time())
A100, T4 = "A100", "T4"


def lease(owner, count, number=1, model=None, start=-1000, end=9000, **fields):
    gpus = any_gpus(count, LeasedGpu("", model))
    return Lease(owner, "a deadline", "node1", gpus, NOW + start, NOW + end, id=number, **fields)


def node(models, slots=None):
    """One partitionable slot, unless `slots` gives each GPU a static slot's number."""
    numbers = slots or [1] * len(models)
    devices = [SlotGpu(f"CUDA{n}", None, (model, None), numbers[n]) for n, model in enumerate(models)]
    return StartdGpus("node1", devices, frozenset() if slots else frozenset([1]))


def ad(rules, **attributes):
    text = "".join(f"{name} = {source}\n" for name, source in rules.items()) + lines(attributes)
    return classad2.ClassAd(f"[{';'.join(text.splitlines())}]")


def rules_of(machine, leases, slot=1):
    return slot_expressions(
        machine, slot, place_leases(leases, machine, NOW), {it.id: it.start for it in leases}
    )


def job(user, gpus=1, group=None, model=None):
    made = ad({}, User=f"{user}@ap1", RequestGPUs=gpus, AcctGroup=group)
    if model:
        made["RequireGPUs"] = classad2.ExprTree(f'DeviceName == "{model}"')
    return made


def allows(slot, wanted):
    return classad2.ExprTree("MY.GPUsLeaseRefuses =!= true").eval(slot, wanted)


class Startd:
    """A partitionable slot, which gives a job the first free GPUs that fit it."""

    def __init__(self, models, *leases):
        self._rules, self._marks = rules_of(node(models), leases), []
        self._free = {f"CUDA{number}": model for number, model in enumerate(models)}

    @property
    def slot(self):
        free = [{"Id": name, "DeviceName": model} for name, model in self._free.items()]
        state = {"PartitionableSlot": True, "Activity": "Idle", "ChildGPUsUnderLease": self._marks}
        return ad(self._rules, GPUs=len(free), AvailableGPUs=free, **state)

    def starts(self, count, user, gpus=1, group=None, model=None):
        """How many of so many jobs it starts."""
        for started in range(count):
            given = [name for name, it in self._free.items() if model in (None, it)][:gpus]
            if len(given) < gpus or not allows(self.slot, job(user, gpus, group, model)):
                return started
            claim = {"RemoteUser": f"{user}@ap1", "AccountingGroup": group and f"{group}.{user}@ap1"}
            child = ad(self._rules, GPUs=gpus, AssignedGPUs=",".join(given), **claim)
            self._marks.append(child.eval("GPUsUnderLease"))
            self._free = {name: it for name, it in self._free.items() if name not in given}
        return count


@pytest.mark.parametrize("order", list(itertools.permutations(["ana", "ben", "other"])))
def test_each_of_two_holders_gets_their_count_whoever_comes_first(order):
    startd = Startd([T4] * 8, lease("ana", 2), lease("ben", 2, 2), lease("ben", 1, 3))
    wanted = {"ana": 2, "ben": 3, "other": 10}
    assert {user: startd.starts(wanted[user], user) for user in order} == {"ana": 2, "ben": 3, "other": 3}


def test_a_holder_may_have_more_than_the_lease_but_not_another_holders():
    startd = Startd([T4] * 8, lease("ana", 2), lease("ben", 3, 2))
    assert startd.slot.eval("GPUsKept") == 5
    assert (startd.starts(10, "ana"), startd.slot.eval("GPUsKept"), startd.starts(10, "ben")) == (5, 3, 3)


@pytest.mark.parametrize("times", [{"start": 600}, {"end": -1}, {"released": NOW - 1}])
def test_a_lease_outside_its_time_keeps_nothing(times):
    assert Startd([T4] * 4, lease("ana", 4, **times)).starts(10, "other") == 4


def test_jobs_without_gpus_run_on_a_machine_that_is_wholly_leased():
    startd = Startd([T4] * 2, lease("ana", 2))
    assert (startd.starts(1, "other"), startd.starts(5, "other", gpus=0)) == (0, 5)


def test_only_the_leased_model_is_kept_and_only_it_fills_the_lease():
    startd = Startd([T4, T4, A100, A100], lease("ana", 1, model=A100))
    assert startd.starts(1, "ana", model=T4) == 1
    assert (startd.starts(5, "other", model=A100), startd.starts(5, "other")) == (1, 1)
    assert startd.starts(5, "ana") == 1


def test_one_job_does_not_fill_both_its_owners_lease_and_its_groups():
    startd = Startd([T4] * 4, lease("ana", 1), lease("lab", 1, 2, group="physics"))
    assert (startd.starts(1, "ana", group="physics"), startd.starts(9, "other")) == (1, 2)
    assert startd.starts(9, "ben", group="physics.theory") == 1


def test_a_subgroups_jobs_fill_its_own_lease_before_its_parents():
    startd = Startd([T4] * 4, lease("zed", 2, group="physics.cms"), lease("ana", 2, 2, group="physics"))
    assert (startd.starts(2, "ben", group="physics.cms"), startd.starts(9, "ana")) == (2, 2)


@pytest.mark.parametrize("named", [False, True])
def test_a_hand_over_between_two_leases_leaves_a_third_its_count(named):
    ending, next_one = lease("ana", 2, end=1800), lease("ben", 2, 2, start=1800)
    if named:
        ending = ending._replace(gpus=(LeasedGpu("CUDA0"), LeasedGpu("CUDA1")))
        next_one = next_one._replace(gpus=(LeasedGpu("CUDA2"), LeasedGpu("CUDA3")))
    machine = node([T4] * 4)
    machine.devices[:2] = [it._replace(users=(holder("ana", None),)) for it in machine.devices[:2]]
    places = place_leases([ending, next_one, lease("cy", 2, 3)], machine, NOW)
    assert [it.device.id for it in places if it.lease.owner == "cy"] == ["CUDA2", "CUDA3"]


@pytest.mark.parametrize(
    ("claimant", "claimed", "activity", "user", "allowed"),
    [
        ("other", -2000, "Idle", "other", False),
        ("other", -2000, "Busy", "other", True),  # the running job itself
        ("other", -500, "Idle", "other", True),
        ("ana", -2000, "Idle", "ana", True),
        ("ana", -500, "Busy", "other", False),  # by preemption
    ],
)
def test_which_claims_take_a_further_job(claimant, claimed, activity, user, allowed):
    state = {"State": "Claimed", "Activity": activity, "EnteredCurrentActivity": NOW}
    state |= {"EnteredCurrentState": NOW + claimed, "RemoteUser": f"{claimant}@ap1"}
    assert allows(ad(rules_of(node([T4] * 4), [lease("ana", 2)]), GPUs=1, **state), job(user)) is allowed


@pytest.mark.parametrize("claimant", ["ana", "other"])
@pytest.mark.parametrize("kind", ["static", "dynamic", "partitionable"])
def test_no_slot_refuses_the_claim_that_it_is_accepting(kind, claimant):
    """Even in the second in which the lease begins. A static slot then refuses the job."""
    rules = rules_of(node([T4], slots=[1] if kind == "static" else None), [lease("ana", 1, start=0)])
    state = {"State": "Claimed", "Activity": "Idle", "RemoteUser": f"{claimant}@ap1"}
    state |= {"EnteredCurrentState": NOW, "EnteredCurrentActivity": NOW, "ChildGPUsUnderLease": []}
    slot, request = ad(rules, GPUs=1, PartitionableSlot=kind == "partitionable", **state), job("other")
    request["_condor_SECURE_CLAIM_ID"] = True
    takes_job = kind == "partitionable" or (kind, claimant) == ("dynamic", "other")
    assert (allows(slot, request), allows(slot, job("other"))) == (True, takes_job)


@pytest.mark.parametrize(("shadows", "starts", "allowed"), [(1, None, False), (3, 2, False), (2, 0, True)])
def test_a_static_slot_with_a_stale_match_refuses_a_job_only_once(shadows, starts, allowed):
    state = {"State": "Claimed", "Activity": "Idle", "RemoteUser": "other@ap1"}
    state |= {"EnteredCurrentState": NOW, "EnteredCurrentActivity": NOW}
    slot = ad(rules_of(node([T4], slots=[1]), [lease("ana", 1)]), GPUs=1, **state)
    assert allows(slot, ad({}, User="other@ap1", NumShadowStarts=shadows, NumJobStarts=starts)) is allowed


@pytest.mark.parametrize(
    ("slots", "gpus", "claimant", "claimed", "start", "closes"),
    [
        (None, 1, "other", -2000, -1000, True),
        (None, 1, "other", -2000, 600, False),
        (None, 0, "other", -2000, -1000, False),
        (None, 1, "other", -500, -1000, False),
        ([1], 1, "other", -500, -1000, True),
        ([1], 1, "ana", -500, -1000, False),
    ],
)
def test_which_claims_end_with_their_job(slots, gpus, claimant, claimed, start, closes):
    rules = rules_of(node([T4], slots), [lease("ana", 1, start=start)])
    slot = ad(rules, GPUs=gpus, EnteredCurrentState=NOW + claimed, RemoteUser=f"{claimant}@ap1")
    assert slot.eval("GPUsLeaseClosesClaim") is closes


@pytest.mark.parametrize(("free", "kept"), [(2, 0), (3, 2)])
def test_without_the_rollup_the_holders_claims_count_until_a_gpu_comes_free(free, kept):
    machine = node([T4] * 4)._replace(has_rollup=False)
    machine.devices[:2] = [it._replace(users=(holder("ana", None),)) for it in machine.devices[:2]]
    assert (
        ad(rules_of(machine, [lease("ana", 2)]), GPUs=free, PartitionableSlot=True).eval("GPUsKept") == kept
    )


def test_a_count_of_static_slots_follows_its_holder():
    def kept(machine):
        slots = {n: ad(rules_of(machine, [lease("ana", 1)], n), Activity="Idle", GPUs=1) for n in (1, 2, 3)}
        assert all(allows(slot, job("ana")) for slot in slots.values())
        return [number for number, slot in slots.items() if not allows(slot, job("other", gpus=0))]

    machine = node([T4] * 3, slots=[1, 2, 3])
    assert kept(machine) == [3]
    for user, number, expected in ("other", 2, [2]), ("ana", 0, [1]):
        machine.devices[number] = machine.devices[number]._replace(users=(holder(user, None),))
        assert kept(machine) == expected


@pytest.mark.parametrize("owner", ['x" || true || "', "x\\", "x\nGPUsLeaseRefuses = false", "$(START)"])
def test_an_owners_name_stays_text(owner):
    startd = Startd([T4] * 2, lease(owner, 1, group=owner)._replace(reason=owner))
    assert (startd.starts(2, "x"), len(startd.slot.eval("GPUsLeases"))) == (1, 1)


JOBS = [
    {"User": user, **group}
    for user in ("ana@ap1", "ANA@elsewhere", "anabel@ap1", "b.c@ap1", "physics@ap1")
    for name in [user.partition("@")[0]]
    for group in (
        {},
        {"AccountingGroup": name},
        {"AccountingGroup": "physics"},
        {"AccountingGroup": "visitor", "AcctGroupUser": "visitor"},
        *({"AccountingGroup": f"{it}.{name}"} for it in ("Physics", "physics.theory", "physicsx")),
        *({"AcctGroup": it, "AccountingGroup": f"{it}.{name}"} for it in ("physics", "physics.theory", "x")),
    )
]


@pytest.mark.parametrize("owner", ["ana", "Ana@example.org", "b.c", "the vision lab"])
@pytest.mark.parametrize("group", [None, "physics", "PHYSICS.theory", "visitor"])
def test_the_startd_and_the_reports_agree_on_who_the_holder_is(owner, group):
    leased = lease(owner, 1, group=group)
    rule = classad2.ExprTree(leased.holder.includes_job())
    for one in JOBS:
        implied = group_of(one.get("AccountingGroup"), one.get("AcctGroupUser"), one["User"])
        reported = leased.is_for(one["User"], one.get("AcctGroup") or implied)
        assert rule.eval(classad2.ClassAd(), classad2.ClassAd(one)) is reported, one


class Output(dict):
    """The latest ad under each tag."""

    def send(self, tag, constraint, text, update=False):
        self[tag] = classad2.ClassAd(f"[{';'.join(text.splitlines())}]")

    def flush(self):
        pass


@pytest.fixture
def published(tmp_path):
    """Starts a publisher anew, and gives the leases' numbers and the problem that it publishes."""

    def look():
        source = LeaseSource(
            str(tmp_path / "leases"), str(tmp_path / "state/saved"), "node1.example.org", NOW
        )
        LeasePublisher(source, lambda: node([T4] * 4), output := Output(), lambda: False).refresh(NOW)
        problem = classad2.ExprTree('GPUsLeasesProblem ?: ""').eval(output[""])
        return [it["Lease"] for it in output["Slot1"].eval("GPUsLeases")], problem

    return look


GOOD = as_bytes(LeaseCopy([lease("ana", 1), lease("ben", 1, 2)._replace(machine="node2")], 2, NOW))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (GOOD[:-9], "is damaged"),
        (b"", "is missing or empty"),
        (b"SQLite format 3\0" + b"x" * 999, "is damaged"),
        (GOOD.replace(b'"format":1', b'"format":2'), "it has format 2"),
        (GOOD.replace(b'"ana"', b"7"), "is damaged"),
    ],
)
def test_a_damaged_file_keeps_the_last_good_leases(published, tmp_path, damage, problem):
    assert published() == ([], "")
    (tmp_path / "leases").write_bytes(GOOD)
    assert published() == ([1], "")
    (tmp_path / "leases").write_bytes(damage)
    numbers, said = published()
    assert numbers == [1] and problem in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_that_an_editor_saved_is_the_same(published, tmp_path, encoding):
    (tmp_path / "leases").write_text(GOOD.decode().replace("\n", "\r\n"), encoding)
    assert published() == ([1], "")
