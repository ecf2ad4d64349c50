"""The time and memory of `report job` on a large cluster, DAG and batch, from a history file.

    python -m tests.bench.sweep [--jobs N]

The memory must stay under its target at any number of jobs. Time is in CPU seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest import approx

from tests.pool.reports import ads
from tests.pool.reports.timelines import timed

MOST_MIB, MOST_MS_PER_JOB = 150, 1.0
# Of every ten jobs, one is idle for the first third of its two hours.
STEADY, LATE = [(60, 0.9, 4000)], [(20, 0.0, 500), (40, 0.9, 4000)]
SWEEPS = {
    "cluster": ("1", {"ClusterId": 1, "ProcId": 777777, "GlobalJobId": "ap1#1.777777#1"}),
    "DAG": ("1", {"DAGManJobId": 1, "DAGNodeName": "node777777"}),
    "batch": ("scan", {"JobBatchName": "scan"}),
}


def write_sweep(path, jobs, attributes):
    steady, late = (ads.native([{**timed(777777, *it), **attributes}]) for it in (STEADY, LATE))
    with open(path, "w") as file:
        for number in range(2, jobs + 2):
            file.write((steady if number % 10 else late).replace("777777", str(number)))


def measure(command, output):
    """CPU seconds and peak MiB."""
    with open(output, "w") as file:
        process = subprocess.Popen(command, stdout=file, env={**os.environ, "CONDOR_CONFIG": "/dev/null"})
        _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--jobs", type=int, default=200_000, help="a multiple of 10")
    parser.add_argument("--kind", choices=SWEEPS, action="append")
    arguments, met = parser.parse_args(), True
    jobs = arguments.jobs
    with tempfile.TemporaryDirectory() as folder:
        history, output = Path(folder, "history"), Path(folder, "output")
        for kind in arguments.kind or SWEEPS:
            word, attributes = SWEEPS[kind]
            write_sweep(history, jobs, attributes)
            command = [sys.executable, "-m", "condor_gpu_monitor", "report", "job", word, "--json"]
            seconds, mib = measure([*command, "--history-file", history], output)
            # A child's peak includes ours at its start, so we don't load the rows.
            with open(output) as file:
                sweep = json.loads(file.read(100_000).partition('"Jobs": [')[0] + '"Jobs": []}}')["Sweep"]
            found = sweep["Count"], sweep["GPUHoursAllocated"], sweep["GPUHoursUsed"]
            assert found == approx((jobs, 2 * jobs, 1.74 * jobs)), kind
            assert sweep["Advice"][0]["Text"].startswith(f"{jobs // 10:,} job(s) left their GPUs idle"), kind
            print(f"A {kind} of {jobs:,} jobs: {seconds:.1f} s, {mib:.0f} MiB")
            met &= mib < MOST_MIB and seconds < 1 + jobs * MOST_MS_PER_JOB / 1000
    print(f"Target, {MOST_MIB} MiB and {MOST_MS_PER_JOB} ms for each job: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
