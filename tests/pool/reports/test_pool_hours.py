"""`report hours` on a real pool, whose GPUs are each in a known state between two updates of the archive."""

import json
import time
from collections import Counter

import pytest

from tests.support.nvidia import A100, T4
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

# Two CPUs, so that a job can strand GPUs. Slots' ads reach the collector at once.
CONFIG = "NUM_CPUS = 2\nUPDATE_INTERVAL = 2\nGPU_MONITOR_ARCHIVE = /home/user1/archive\n"
UNTIL_TOLD = "until [ -e /sim/{} ]; do sleep 0.2; done".format


def ours(pool, *words):
    return pool.run("condor_gpu_monitor", *words, user="user1", timeout=120)


def gpus_by_cause(pool, *options):
    """The number of GPUs with each cause and owner, in the seconds after an update."""
    ours(pool, "archive", "update")
    since = int(time.time()) + 1
    time.sleep(since + 2.1 - time.time())
    ends = (time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(it)) for it in (since, since + 2))
    said = ours(pool, "report", "hours", "--json", "--since", next(ends), "--until", next(ends), *options)
    found = Counter()
    for row in json.loads(said.stdout):
        cause = "held" if row["Cause"] in ("used", "idle", "unmeasured") else row["Cause"]
        found[cause, row["Owner"]] += row["GPUHours"] * 1800
    return {key: round(gpus, 2) for key, gpus in found.items()}


def slots_are(pool, test):
    wait_for(lambda: test(pool.slots()), pool._logs)


@pytest.mark.parametrize(("kind", "monitor"), [("23.9", False), ("25-nested", True)])
def test_each_gpu_has_its_known_cause(kind, monitor):
    with Pool(kind, [A100] * 3, CONFIG, second=[T4] * 2, monitor=monitor) as pool:
        on_node1 = {"requirements": 'Machine == "node1"'}
        wait_for(lambda: pool.ads("condor_status", "-collector"), pool._logs)
        assert gpus_by_cause(pool) == gpus_by_cause(pool, "--by", "model") == {("free", None): 5}

        job = pool.submit(script=UNTIL_TOLD("first"), keep_claim_idle=600, **on_node1)
        pool.submit("1:0:0", gpus=9, count=3, user="user2")
        slots_are(pool, lambda slots: any(it.get("JobId") == job for it in slots))
        assert gpus_by_cause(pool) == {("held", "user1"): 1, ("free-with-demand", None): 4}

        pool.submit(script=UNTIL_TOLD("second"), gpus=0, user="user2", **on_node1)
        pool.run(
            "condor_drain", "-quick", next(it["MyAddress"] for it in pool.slots() if it["Machine"] == "node2")
        )
        slots_are(pool, lambda slots: sum(it["State"] == "Drained" or it["Cpus"] == 0 for it in slots) == 2)
        assert gpus_by_cause(pool) == {
            ("held", "user1"): 1,
            ("stranded", "(site)"): 2,
            ("draining", "(site)"): 2,
        }

        pool.write("/sim/first", "")
        pool.history(job)
        pool.run("condor_off", "-fast", "-daemon", "NODE2")
        slots_are(
            pool, lambda slots: all(it["Machine"] == "node1" and it.get("JobId") != job for it in slots)
        )
        assert gpus_by_cause(pool) == {
            ("claimed", "user1"): 1,
            ("stranded", "(site)"): 2,
            ("down", "(site)"): 2,
        }
        whole = ours(pool, "report", "hours")
        assert "no CPU left by user1, user2" in whole.stdout and not whole.stderr
        assert "node2 has been down since" in ours(pool, "archive", "status").stdout

        ours(pool, "archive", "retire", "node2")
        assert gpus_by_cause(pool) == {("claimed", "user1"): 1, ("stranded", "(site)"): 2}
        assert gpus_by_cause(pool, "--no-archive") == {("unknown", None): 3}
