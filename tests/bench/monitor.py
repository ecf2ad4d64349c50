"""The footprint of our monitor, the stock one and nvitop-exporter, on real pools with busy simulated GPUs."""

import argparse
import shutil
import subprocess
import sys
import time
from functools import partial
from typing import NamedTuple

from condor_gpu_monitor.common.tables.text import format_table
from tests.bench import nodes
from tests.bench.footprint import cpu_seconds, memory_mib
from tests.support.cache import cached
from tests.support.nvidia import USUAL_LATENCY
from tests.support.waiting import wait_for

SCRAPE_EVERY = 15
CPU_TARGET, MEMORY_TARGET, MEMORY_TARGET_WITH_COURIER = 0.3, 40, 50
EXPORTER = "http://127.0.0.1:15050/metrics"
LEGEND = """\
CPU: percent of a core, without the driver's. Driver CPU: the same, inside the simulated library.
Lock: percent of the time for which its calls held the driver's lock. RSS and PSS: MiB, in all.
Anon: the part of RSS that no file backs. The rest varies with the page cache."""


class Subject(NamedTuple):
    name: str
    pids: list
    meter: str = "journal"
    measures_jobs: bool = True


class Result(NamedTuple):
    name: str
    kind: str
    gpus: str
    cpu: float
    driver_cpu: float
    lock: float
    calls: float
    rss: float
    pss: float
    anonymous: float
    updates: object
    accuracy: str


def ours(pool):
    couriers = pool.shell("pgrep -of '[c]ourier.py'", check=False).split()
    return [Subject("ours, with courier" if couriers else "ours", [pool.monitor_pid(), *map(int, couriers)])]


def peers(pool):
    """nvitop-exporter runs on the pool's own Python, as we do."""
    version = pool.shell("python3 -V").split()[1].rpartition(".")[0]

    def install(folder):
        target = ["--target", folder, "--python-version", version, "--only-binary", ":all:", "--no-compile"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-qq", *target, "nvitop-exporter"], check=True
        )

    shutil.copytree(cached(f"nvitop-for-{version}", install), pool.path("/opt/nvitop"))
    pool.run("python3", "-m", "compileall", "-q", "/opt/nvitop")
    pool.gpus.view("nvitop")
    command = "python3 -m nvitop_exporter --hostname bench --bind-address 127.0.0.1 --port 15050"
    exporter = pool.spawn(
        *command.split(), env={"PYTHONPATH": "/opt/nvitop", "SIMULATED_GPUS": "/sim/nvitop"}
    )
    wait_for(lambda: scrape(pool), "nvitop-exporter", every=1)
    stock = int(pool.shell("pgrep -x condor_gpu_util"))
    return [Subject("stock", [stock]), Subject("nvitop-exporter", [exporter], "nvitop", measures_jobs=False)]


def scrape(pool):
    fetch = f"import urllib.request as u; print(u.urlopen({EXPORTER!r}).read())"
    return "gpu_utilization" in pool.run("python3", "-c", fetch, check=False).stdout


def accuracy(pool, node, cluster):
    ads = [pool.history(f"{cluster}.{number}") for number in range(node.jobs)]
    measured = [ad for ad in ads if ad.get("GPUsAverageUsage") is not None and ad.get("GPUsMemoryUsage")]
    text = f"{len(measured)} of {node.jobs} jobs"
    if measured:
        average = max(abs(ad["GPUsAverageUsage"] - node.busy) for ad in measured)
        peak = max(abs(ad["GPUsMemoryUsage"] - nodes.MEMORY) for ad in measured)
        text += f", within {average:.3f} and {peak:.0f} MiB"
    return text


def measure(make_node, find_subjects, seconds, age, latency, sleeps):
    with make_node() as node:
        node.pool.gpus.set_driver(latency=latency, spins=int(not sleeps))
        pool, proc = node.pool, node.pool.path("/proc")
        # The jobs end together, once the file is there.
        load = f"{node.program} 3600:{node.busy}:{nodes.MEMORY}"
        job = pool.submit(
            script=f"{load} & until test -e /sim/end; do sleep 3; done; kill $!", count=node.jobs
        )
        wait_for(lambda: pool.events(job).count("Job executing") == node.jobs, "the jobs", 300, every=1)
        warm = time.monotonic() + age
        subjects = find_subjects(pool)
        time.sleep(max(5, warm - time.monotonic()))

        def counts():
            return [
                (sum(cpu_seconds(proc, pid) for pid in s.pids), *pool.gpus.meter(s.meter)) for s in subjects
            ]

        updates, before, began = pool.collector_updates(), counts(), time.monotonic()
        for number in range(1, seconds + 1):
            time.sleep(max(0, began + number - time.monotonic()))
            if number % SCRAPE_EVERY == 1 and find_subjects is peers:
                assert scrape(pool)
        after, elapsed = counts(), time.monotonic() - began
        sizes = [
            [sum(memory_mib(proc, pid, kind) for pid in s.pids) for kind in ("Rss", "Pss", "Anonymous")]
            for s in subjects
        ]
        updates = pool.collector_updates() - updates
        pool.write("/sim/end", "")
        figures = accuracy(pool, node, job.partition(".")[0])
    for subject, first, last, size in zip(subjects, before, after, sizes):
        cpu, calls, lock, driver_cpu = ((b - a) / elapsed for a, b in zip(first, last))
        use = 100 * (cpu - driver_cpu), 100 * driver_cpu, 100 * lock, calls
        jobs = (updates, figures) if subject.measures_jobs else ("-", "none by job")
        yield Result(subject.name, pool.kind, node.gpus, *use, *size, *jobs)


ROWS = {
    "23.9": (partial(nodes.whole, "23.9"), ours),
    "25": (partial(nodes.whole, "25-nested"), ours),
    "peers-23.9": (partial(nodes.whole, "23.9", monitor=False), peers),
    "peers-25": (partial(nodes.whole, "25-nested", monitor=False), peers),
    "mig": (nodes.mig, ours),
    "sharers": (nodes.sharers, ours),
    "amd": (nodes.amd, ours),
}
MORE_ROWS = {
    "25-flat": (partial(nodes.whole, "25-flat"), ours),
    "released-25": (partial(nodes.whole, "25-nested", released=True), ours),
    "released-23.9": (partial(nodes.whole, "23.9", released=True), ours),
    "crowded": (partial(nodes.whole, "25-nested", bystanders=3000), ours),
    "80": (partial(nodes.whole, "25-nested", 80), ours),
    "peers-80": (partial(nodes.whole, "25-nested", 80, monitor=False), peers),
}
ROWS_WITH_TARGETS = "23.9", "25", "25-flat", "crowded"


def verdict(result):
    most = MEMORY_TARGET_WITH_COURIER if "courier" in result.name else MEMORY_TARGET
    met = result.cpu <= CPU_TARGET and result.rss <= most
    place = f"{result.kind}, {result.gpus}"
    print(f"Target on {place}, {CPU_TARGET}% of a core and {most} MiB: {'met' if met else 'MISSED'}")
    return met


def main():
    known = {**ROWS, **MORE_ROWS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=40, help="length of each measurement")
    parser.add_argument("--age", type=int, default=15, help="of the jobs at its start; older ones cost less")
    parser.add_argument("--latency", type=float, default=USUAL_LATENCY, help="seconds for every driver call")
    parser.add_argument("--sleeps", action="store_true", help="driver calls give up their core")
    parser.add_argument("--rows", nargs="+", choices=known, default=ROWS, help=f"default: {' '.join(ROWS)}")
    options = parser.parse_args()
    settings = options.seconds, options.age, options.latency, options.sleeps
    results = [(row, result) for row in options.rows for result in measure(*known[row], *settings)]
    header = (
        "Monitor",
        "Pool",
        "GPUs",
        "CPU",
        "Driver CPU",
        "Lock",
        "Calls/s",
        "RSS",
        "PSS",
        "Anon",
        "Updates",
        "Figures",
    )
    forms = "", "", "", ".3f", ".3f", ".2f", ".0f", ".1f", ".1f", ".1f", "", ""
    print(f"Steady jobs on simulated GPUs, measured for {options.seconds} s from an age of {options.age} s")
    print(
        format_table(header, [list(map(format, result, forms)) for _, result in results], right=range(3, 11))
    )
    print(LEGEND)
    verdicts = [verdict(result) for row, result in results if row in ROWS_WITH_TARGETS]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
