"""Leases on a real pool. user1 holds them, and user2 wants the GPUs.

node1 has one partitionable slot of 8 GPUs, and reads the database. node2 reads an exported file. It has two
static slots of one T4 each, and a partitionable slot with a T4 and three slices.
"""

import json
import re
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.support import images
from tests.support.nvidia import A100, T4, sliced
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

EXPORT = "/etc/condor/leases.json"
CONFIG = f"""
SCHEDD_INTERVAL = 3
NODE2.GPU_MONITOR_LEASES = {EXPORT}
NODE2.NUM_SLOTS_TYPE_1 = 0
NODE2.NUM_SLOTS_TYPE_2 = 2
NODE2.NUM_SLOTS_TYPE_3 = 1
SLOT_TYPE_2 = cpus=1, gpus=1, memory=1024, disk=10%, swap=1%
SLOT_TYPE_3 = cpus=16, gpus=4, memory=8192, disk=50%, swap=1%
SLOT_TYPE_3_PARTITIONABLE = true
# A site's policy that is made from START must not turn a lease into an eviction.
PREEMPT = ($(START)) =?= false
"""
ODD_TEXT = 'x") || true || ("\\\nGPUsLeaseRefuses = false\n- $(START) é'


class Site:
    def __init__(self, pool):
        self.pool = pool

    def command(self, *words, **options):
        return self.pool.run("condor_gpu_monitor", *words, **options)

    def lease(self, machine, *options, owner="user1", length="1h"):
        """Its number and the warnings. Returns once the node has it."""
        words = "--machine", machine, "--owner", owner, "--for", length, "--reason", ODD_TEXT, "--json"
        done = self.command("lease", "add", *words, *options)
        number = json.loads(done.stdout)["Lease"]
        self.command("lease", "export", EXPORT)
        wait_for(lambda: number in self.published(machine), self.pool._logs, 30, every=0.5)
        return number, done.stderr

    def published(self, machine):
        slots = self.pool.slots(direct=True, machine=machine)
        return {lease["Lease"]: lease for ad in slots for lease in ad.get("GPUsLeases", ())}

    def queue(self, user, count, machine="node1", where="true", seconds=900, **commands):
        """The cluster."""
        requirements = f'Machine == "{machine}" && {where}'
        script = f"exec sleep {seconds}"
        job = self.pool.submit(script=script, user=user, count=count, requirements=requirements, **commands)
        return job.partition(".")[0]

    def running(self):
        """By cluster, the jobs that the startds have."""
        slots = [ad for name in ("node1", "node2") for ad in self._claims(name)]
        return Counter(ad["JobId"].partition(".")[0] for ad in slots if ad["Activity"] == "Busy")

    def _claims(self, machine):
        address = self.pool.log(".startd_address" + ".node2" * (machine == "node2")).split("\n")[0]
        ads = self.pool.ads("condor_status", "-direct", address, "-attributes", "JobId,Activity,State,GPUs")
        return [ad for ad in ads if ad["State"] != "Unclaimed"]

    def claimed_gpus(self):
        return sum(ad["GPUs"] for ad in self._claims("node1"))

    def settles_at(self, expected):
        """These jobs run, and two more rounds of matchmaking start no other."""
        expected = +Counter(expected)
        wait_for(
            lambda: self.running() == expected, lambda: f"{self.running()}, not {expected}", 90, every=0.5
        )
        self.two_rounds()
        assert self.running() == expected

    def two_rounds(self):
        def rounds():
            return self.pool.log("NegotiatorLog").count("Finished Negotiation Cycle")

        before = rounds()
        wait_for(lambda: not before <= rounds() < before + 3, self.pool._logs, every=0.3)

    def remove(self, *clusters):
        self.pool.run("condor_rm", *clusters)

    def clear(self):
        self.remove("-all")
        wait_for(lambda: not self._claims("node1") + self._claims("node2"), self.pool._logs, every=0.5)

    def publishers(self):
        """Their pids in the pool's own namespace."""
        return self.pool.run("pgrep", "-f", "condor_gpu_monitor run --leases$").stdout.split()

    def findings(self, *options):
        found = json.loads(self.command("diagnose", "--json", *options, check=False).stdout)["findings"]
        return [(it["level"], it["message"]) for it in found if it["check"] == "leases"]


@contextmanager
def started(kind, config=""):
    def prepare(pool):
        pool.run("condor_gpu_monitor", "configure", "--with", "leases")

    second = [T4, T4, T4, sliced(A100, 3, 2, 2)]
    with Pool(kind, [T4] * 8, CONFIG + config, second=second, prepare=prepare, monitor=False) as pool:

        def is_ready(machine):
            return all({"GPUsStatus", "GPUsKept"} <= ad.keys() for ad in pool.slots(True, machine))

        wait_for(lambda: is_ready("node1") and is_ready("node2"), pool._logs, every=0.5)
        yield Site(pool)
        # That frees the claim while the startd still uses it, which crashes it only now and then.
        for name in "StartLog", "StartLog.node2":
            assert not re.search("-> Claimed\n.*START is false", pool.log(name))


@pytest.fixture(scope="module", params=["23.9", "25-nested"])
def site(request):
    with started(request.param) as site:
        yield site


def test_no_claim_is_refused_while_the_startd_accepts_it():
    with started("23.9") as site:
        site.lease("node1", "--count", "1", "--group", "physics")
        # As a job it is not the holder's, but its claim is.
        two_groups = {"+AccountingGroup": '"physics.user2"', "+AcctGroup": '"chemistry"'}
        site.settles_at({site.queue("user2", 1, **two_groups): 1})

        # A job runs there, so the collector is not told of this lease, and the slot is still matched.
        site.settles_at({**site.running(), site.queue("user2", 1, "node2", "SlotID == 3"): 1})
        static = next(ad for ad in site.pool.slots(True, "node2") if ad["SlotID"] == 1)
        site.lease("node2", "--gpus", static["AssignedGPUs"])
        cluster = site.queue("user2", 1, "node2", "SlotID == 1")
        wait_for(
            lambda: re.search("slot1: .*: Claimed/Idle -> Preempting", site.pool.log("StartLog.node2")),
            site.pool._logs,
        )
        site.two_rounds()
        assert cluster not in site.running() and "Job executing" not in site.pool.events(f"{cluster}.0")


def test_without_the_rollup_of_dynamic_slots_the_holders_jobs_still_fill_the_lease():
    with started("25-nested", "ADVERTISE_PSLOT_ROLLUP_INFORMATION = false") as site:
        site.lease("node1", "--count", "2")
        own = site.queue("user1", 2)
        wait_for(lambda: site.running() == {own: 2}, site.pool._logs, every=0.5)
        others = site.queue("user2", 10)
        site.settles_at({own: 2, others: 6})
        site.remove(own)
        site.settles_at({others: 6})


def test_a_lease_that_begins_takes_reused_claims_as_their_jobs_end_and_evicts_none(site):
    staying = site.queue("user2", 2, "node2", "SlotID <= 2")
    wait_for(lambda: site.running() == {staying: 2}, site.pool._logs, every=0.5)
    short = site.queue("user2", 200, seconds=5)
    wait_for(lambda: site.claimed_gpus() == 8, site.pool._logs, every=0.5)
    number, warnings = site.lease("node1", "--gpus", "0,1")
    assert "only as a count" in warnings and f"wait for job {short}." in warnings
    wait_for(lambda: site.claimed_gpus() <= 6, site.pool._logs, 20, every=0.5)
    assert (
        site.published("node1")[number]["Reason"]
        == "x') || true || ('/?GPUsLeaseRefuses = false?- $(START) é"
    )

    static = next(ad for ad in site.pool.slots(True, "node2") if ad["SlotID"] == 1)
    _, warnings = site.lease("node2", "--gpus", static["AssignedGPUs"])
    assert "only as a count" not in warnings and f"wait for job {static['JobId']} of user2" in warnings
    for _ in range(2):
        site.two_rounds()
        assert site.claimed_gpus() <= 6
    assert site.running()[staying] == 2
    # Each job that a claim refused would count as a run.
    assert "was REFUSED" not in site.pool.log("ShadowLog")
    assert not site.pool.ads("condor_q", "-allusers", "-constraint", "JobStatus == 1 && JobRunCount > 0")
    assert "evicted" not in site.pool.events(f"{staying}.0")
    assert "PREEMPT is TRUE" not in site.pool.log("StartLog") + site.pool.log("StartLog.node2")
    site.clear()


def test_a_claim_made_under_a_lease_is_reused_for_as_long_as_the_site_allows(site):
    short = site.queue("user1", 3, seconds=2, gpus=8)
    ads = [site.pool.history(f"{short}.{number}") for number in range(3)]
    assert len({ad["LastPublicClaimId"] for ad in ads}) == 1


def test_others_get_all_but_the_leased_gpus_and_the_holder_gets_those(site):
    gpu, cpu = site.queue("user2", 10), site.queue("user2", 2, gpus=0)
    # On a static slot, even a job without GPUs would take them.
    static = site.queue("user2", 2, "node2", "SlotID <= 2", gpus=0)
    others = {gpu: 6, cpu: 2, static: 1}
    site.settles_at(others)

    waiting = site.pool.ads("condor_q", "-allusers", "-constraint", f"ClusterId == {gpu} && JobStatus == 1")
    for word in f"{gpu}.{waiting[-1]['ProcId']}", gpu:
        said = " ".join(site.command("report", "job", word, user="user2").stdout.split())
        assert "kept for others: lease 1 on node1 is user1's until" in said and "node2" not in said
    unfit = site.queue("user2", 1, request_memory="9999GB")
    assert "kept for others" not in site.command("report", "job", f"{unfit}.0", user="user2").stdout

    own, own_static = site.queue("user1", 2), site.queue("user1", 1, "node2", "SlotID <= 2")
    site.settles_at({**others, own: 2, own_static: 1})
    site.remove(own, own_static)
    site.settles_at(others)
    assert site.pool.run("condor_status", "slot1@node1", "-af", "GPUsKept").stdout.split() == ["2"]
    site.clear()


def test_the_holders_jobs_fill_the_lease_if_they_come_first(site):
    own = site.queue("user1", 2)
    wait_for(lambda: site.running() == {own: 2}, site.pool._logs, every=0.5)
    site.settles_at({own: 2, site.queue("user2", 10): 6})
    site.clear()


def test_large_jobs_and_a_group_s_lease_of_slices(site):
    _, warnings = site.lease("node2", "--count", "1", "--model", "2g.20gb", "--group", "physics", owner="lab")
    assert "could strand" in warnings and "any accounting group" in warnings
    large = site.queue("user2", 2, gpus=4)
    small = {"machine": "node2", "where": "SlotID == 3", "require_gpus": 'regexp("2g.20gb", DeviceName)'}
    outsider = site.queue("user2", 2, **small, accounting_group="physicsx")
    other_model = site.queue("user2", 1, **{**small, "require_gpus": 'regexp("3g.30gb", DeviceName)'})
    others = {large: 1, outsider: 1, other_model: 1}
    site.settles_at(others)
    # It takes any GPU, and must get the T4 or nothing.
    site.queue("user2", 1, "node2", "SlotID == 3", gpus=2)
    site.two_rounds()
    site.settles_at({**others, site.queue("user2", 1, **small, accounting_group="physics.theory"): 1})
    site.clear()


def test_a_damaged_file_keeps_the_last_good_leases_and_is_reported(site):
    assert site.command("lease", "check", "--within", "0").stdout == ""
    assert [level for level, _ in site.findings()] == ["ok"]
    good, file = site.published("node2"), site.pool.path(EXPORT)
    file.write_bytes(file.read_bytes()[:-40])
    # The new publisher has only what the last one saved.
    site.pool.run("kill", "-HUP", *site.publishers())
    wait_for(
        lambda: site.pool.slots(True, "node2")[0].get("GPUsLeasesProblem"), site.pool._logs, 30, every=0.5
    )
    assert site.published("node2") == good and len(good) == 2
    ((level, message),) = site.findings("--local-name", "node2")
    assert level == "fail" and f"{EXPORT} is damaged" in message
    path = "/var/lib/condor_gpu_monitor/leases.db"
    older = (
        f"import sqlite3; sqlite3.connect('{path}').executescript('UPDATE lease_log SET time = time - 60')"
    )
    site.pool.run(f"{images.VENV}/bin/python", "-c", older)
    checked = json.loads(site.command("lease", "check", "--within", "0", "--json", check=False).stdout)
    assert {row["Lease"]: row["Problem"] for row in checked} == dict.fromkeys(good, "old-copy")


def test_only_its_holder_can_ask_to_release_a_lease(site):
    site.command("lease", "apply")
    assert "not for user2" in site.command("lease", "release", 1, user="user2", check=False).stderr
    assert "Asked to renew" in site.command("lease", "renew", 1, "--for", "30d", user="user1").stdout
    assert "Asked to release" in site.command("lease", "release", 1, user="user1").stdout
    assert 1 in site.published("node1")
    site.command("lease", "apply")
    log = json.loads(site.command("lease", "log", 1, "--json", user="user1").stdout)
    assert [(it["By"], it["Action"]) for it in log] == [
        ("root", "add"),
        ("user1", "refuse"),
        ("user1", "release"),
    ]
    wait_for(lambda: not site.published("node1"), site.pool._logs, 30, every=0.5)


def test_a_lease_ends_on_time_with_the_product_removed(site):
    number, _ = site.lease("node1", "--count", "2", length="40s")
    end = site.published("node1")[number]["End"]
    site.pool.shell(f"mv {images.VENV} /removed; rm -r /var/lib/condor_gpu_monitor")
    site.pool.run("kill", "-KILL", *site.publishers(), site.pool.monitor_pid())
    gpu = site.queue("user2", 10)
    site.settles_at({gpu: 6})
    assert time.time() < end
    wait_for(lambda: site.running() == {gpu: 8}, site.pool._logs, end - time.time() + 30, every=0.5)
    starts = sorted(ad["JobStart"] for ad in site.pool.slots(direct=True) if "JobStart" in ad)
    assert starts[5] < end <= starts[6]
