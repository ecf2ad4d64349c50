"""`report pool` and `archive update` on 10,000 GPUs, each under a job of its own, from a real collector."""

import json
import statistics
import sys
import time

from condor_gpu_monitor.common.attributes.text import lines
from tests.pool.reports.slot_ads import busy, idle, node
from tests.support.nvidia import T4
from tests.support.pool import Pool
from tests.support.waiting import wait_for

NODES, GPUS_EACH, TARGET_SECONDS = 1250, 8, 3.0
SAMPLE_CPU_SECONDS = 2.0
# So that the collector takes ads from root.
CONFIG = "ALLOW_ADVERTISE_STARTD = $(ALLOW_DAEMON) root@*"


def ads_text(nodes):
    now, jobs = int(time.time()), [busy] * (GPUS_EACH - 2) + [idle] * 2
    return "\n".join(lines(ad) for n in range(nodes) for ad in node(f"gpu{n:04}", jobs, now=now))


def update_cpu_seconds(pool):
    """The CPU time of a routine `archive update`, with that of the processes that it starts."""
    script = "TIMEFORMAT='%U %S'; time condor_gpu_monitor archive update --archive /tmp/archive"
    runs = [pool.run("bash", "-c", script, timeout=600).stderr.split()[-2:] for _ in range(4)]
    return statistics.median(sum(map(float, times)) for times in runs[1:])


def main(nodes=NODES):
    with Pool("25-nested", [T4], CONFIG) as pool:
        pool.run("condor_off", "-daemon", "negotiator")
        pool.run("condor_off", "-daemon", "startd")
        wait_for(lambda: not pool.slots(), "the real startd to leave")
        without_gpus = update_cpu_seconds(pool)
        pool.write("/tmp/ads", ads_text(nodes))
        pool.run("condor_advertise", "-multiple", "UPDATE_STARTD_AD", "/tmp/ads", timeout=600)

        def report(*options):
            began = time.perf_counter()
            done = pool.run("condor_gpu_monitor", "report", "pool", *options, check=False)
            return done.stdout, time.perf_counter() - began

        wait_for(lambda: f"{nodes * GPUS_EACH:,} GPU(s)" in report()[0], "all the ads", 300, every=2)
        rows = json.loads(report("--json")[0])
        assert [sum(row[use] for row in rows) for use in ("Busy", "Idle")] == [nodes * 6, nodes * 2]
        seconds = statistics.median(report()[1] for _ in range(5))
        sample = update_cpu_seconds(pool) - without_gpus
    print(f"archive update: {without_gpus:.2f} s of CPU, and {sample:.2f} s more to sample these GPUs")
    is_light = sample < SAMPLE_CPU_SECONDS
    print(f"Target, a sample in {SAMPLE_CPU_SECONDS:g} s of CPU: {'met' if is_light else 'MISSED'}")
    met = seconds < TARGET_SECONDS
    print(f"report pool, {nodes * GPUS_EACH:,} GPUs in {nodes * (GPUS_EACH + 1):,} slots: {seconds:.2f} s")
    print(f"Target, under {TARGET_SECONDS:g} s: {'met' if met else 'MISSED'}")
    return int(not (met and is_light))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
