"""What we cost a startd that has 128 jobs without a GPU, on HTCondor 23.9 with flat scratch."""

import sys
import time

from condor_gpu_monitor.common.tables.text import format_table
from tests.support.nvidia import A100
from tests.support.pool import Pool
from tests.support.waiting import wait_for

LASTING, PASSING, WATCHED_SECONDS = 128, 60, 30
ALLOWED_MORE_CPU, ALLOWED_MORE_UPDATES = 1.3, 4
CONFIG = "NUM_CPUS = 133\nCONDOR_FSYNC = false"


def startd_seconds(pool):
    pid = pool.run("pgrep", "-x", "condor_startd").stdout.strip()
    return int(pool.path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def starters(pool):
    return int(pool.run("pgrep", "-cx", "condor_starter", check=False).stdout)


def measure(ours):
    """Milliseconds of the startd's CPU for each job without a GPU, and slot updates as 4 GPU jobs start."""
    with Pool("23.9", [A100] * 4, CONFIG, monitor=ours) as pool:
        pool.submit("-d , 900:0:0", gpus=0, count=LASTING)
        wait_for(lambda: starters(pool) == LASTING, pool._logs, 240, every=2)
        time.sleep(5)
        before = startd_seconds(pool)
        last = pool.submit("-d , 0.5:0:0", gpus=0, count=PASSING, user="user2").replace(
            ".0", f".{PASSING - 1}"
        )
        pool.history(last, 240)
        cost = 1000 * (startd_seconds(pool) - before) / PASSING
        wait_for(lambda: len(pool.slots()) == LASTING + 1, "the claims' end", every=2)
        before = pool.collector_updates()
        pool.submit("900:0.6:1000", count=4)
        time.sleep(WATCHED_SECONDS)
        return cost, pool.collector_updates() - before


def main():
    (our_cost, our_updates), (cost, updates) = measure(True), measure(False)
    header = "MONITOR", "STARTD MS FOR A JOB WITHOUT A GPU", f"SLOT UPDATES IN {WATCHED_SECONDS} S"
    rows = ["ours", f"{our_cost:.0f}", str(our_updates)], ["HTCondor's", f"{cost:.0f}", str(updates)]
    print(format_table(header, rows, right=(1, 2)))
    met = our_cost <= ALLOWED_MORE_CPU * cost and our_updates <= updates + ALLOWED_MORE_UPDATES
    print(f"Target, about the same as with HTCondor's monitor: {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
