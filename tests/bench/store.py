"""The store's size after 35 days of 8 GPUs, the time of queries on it, and what recording costs."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

from condor_gpu_monitor.common.model import METRICS
from tests.node.store.commands import COMMAND, python, sql, store_bytes
from tests.node.store.snapshots import device, fill, job, run, snapshot

GPUS, DAY, JOB_SECONDS = 8, 86400, 1800
# The largest value of each unit on an H100. Noise up to it is the costliest load to store.
LARGEST = {"ratio": 1, "bytes/s": 4e11, "MiB": 81559, "W": 700, "J": 2e9, "C": 90, "MHz": 1980, "count": 0}
LARGEST.update(rows=0, flag=0, code=0)
ATTRIBUTES = {"Padding": "x" * 700}  # as long as a real run's


def job_id(second, gpu):
    return f"{int(second) // JOB_SECONDS}.{gpu}"


def snapshots(start, end, every):
    chance = random.Random(1)
    noise = [{name: chance.random() * LARGEST[m.unit] for name, m in METRICS.items()} for _ in range(997)]
    for second in range(start + every, end + 1, every):
        jobs = [job(job_id(second, gpu), slot=f"slot1_{gpu}") for gpu in range(GPUS)]
        devices = [
            device(gpu, chance.choice(noise), jobs=[jobs[gpu]], memory_peak=81559) for gpu in range(GPUS)
        ]
        yield snapshot(second, devices, interval=every)


def fill_35_days(folder, now):
    """Days that only coarser rows will hold get two samples a minute, which gives the same rows sooner."""
    start, recent = now - 35 * DAY, now - 2 * DAY - 3600
    runs = [
        run(second, second + JOB_SECONDS, [gpu], ATTRIBUTES, job_id=job_id(second, gpu))
        for second in range(start, now - JOB_SECONDS, JOB_SECONDS)
        for gpu in range(GPUS)
    ]
    fill(folder, snapshots(start, recent, 30), runs)
    fill(folder, snapshots(recent, now, 5))


def query_seconds(folder, *arguments):
    def once():
        began = time.perf_counter()
        command = [*COMMAND, "samples", "--state-dir", folder, *arguments]
        done = subprocess.run(command, capture_output=True, check=True)
        assert done.stdout.count(b"\n") > 8, done.stderr
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(5))


RECORDING = """
import sys, time, psutil
from tests.bench.store import *
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.store.recorder import Recorder
start, spent = int(sys.argv[2]), 0
source = snapshots(start, start + 3600, 5)
content = next(source)
before = psutil.Process().memory_info().rss
recorder = Recorder(Settings(state_dir=sys.argv[1]), lambda problem: print("problem:", problem))
for content in source:
    began = time.process_time()
    recorder.add_snapshot(content)
    time.sleep(0.02)
    spent += time.process_time() - began
print(100 * spent / 3600, (psutil.Process().memory_info().rss - before) / 2**20)
recorder.close()
"""


def main():
    now, missed = int(time.time()), False

    def show(what, value, unit, target=None):
        nonlocal missed
        verdict = "" if target is None else f"  (under {target}: {'yes' if value < target else 'NO'})"
        missed |= verdict.endswith("NO)")
        print(f"{what:58} {value:8.3f} {unit}{verdict}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        fill_35_days(folder, now)
        print(f"{GPUS} GPUs, {len(METRICS)} metrics, a new job every 30 minutes; {os.cpu_count()} cores")
        show("Size", store_bytes(folder) / 1e6, "MB", 200)
        for table in "samples", "minutes", "hours", "runs":
            ((oldest,),) = sql(folder, f"SELECT min(time) FROM {table}")
            days = (now - oldest / 1000) / DAY
            show(f"Kept in {table}", days, "days")
            missed |= days < (1.99 if table == "samples" else 34.9)
        for arguments, target in (
            ("--since 1d", 1),
            ("--since 1d --csv", 1),
            ("--since 1d --json", 1),
            ("--since 1d --summary", 1),
            ("--since 21d --until 20d --json", 1),
            ("--since 1d --step 5s --gpu 0 --metric power --csv", 1),
            ("--since 1d --step 5s --csv", None),
            ("--since 35d --summary", None),
            (f"--job {job_id(now - 20 * DAY, 3)}", None),
        ):
            show(f"samples {arguments}", query_seconds(folder, *arguments.split()), "s", target)
        cpu, memory = map(float, python(RECORDING, folder, now).communicate()[0].split())
        show("Recording an hour into it, replayed quickly", cpu, "% of a core", 0.03)
        show("Memory that recording adds to its imports", memory, "MiB")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
