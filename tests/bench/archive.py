"""Reports from an archive of a million runs, beside `condor_history` on the same ads, and a routine update.

    python -m tests.bench.archive [--runs N] [--times N] [--cpu] [--alone]

With --times 10, it also reports on one month out of ten times as many runs, which takes half an hour more.
The history file takes 4.6 GB under TMPDIR. The times are for two otherwise idle cores.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from pytest import approx

from tests.bench.history import TARGET_ADS, Bench, condor_history, write_history
from tests.pool.reports.ads import MARCH

OF_BASELINE = {"usage": 1 / 30, "cost": 1 / 7, "capacity": 1 / 7, "hours": 1 / 7}
MOST_MB, MOST_MIB = 200, 1024


def load(bench, history, first, count):
    """Returns the GPU-hours allocated and used."""
    hours = write_history(history, count, first)
    command = sys.executable, "-m", "condor_gpu_monitor", "archive", "update", "--history-file", history
    bench.timed(f"loading {count:,} ads", [*command, "--archive", bench.folder / "archive"])
    return hours


def reports(bench, *period):
    """Yields the name, seconds and MiB of each."""
    rates, inventory = bench.folder / "rates.csv", bench.folder / "inventory.csv"
    rates.write_text("Model,PerHour\n*,1\n")
    inventory.write_text("Machine,Model,Count\n" + "".join(f"node{n},A100,4\n" for n in range(1000)))
    options = {"usage": [], "cost": ["--rates", rates]}
    for kind in OF_BASELINE:
        words = kind, *options.get(kind, ["--inventory", inventory]), *period
        yield kind, *bench.report(f"report {kind}", *words, "--archive", bench.folder / "archive")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=TARGET_ADS)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="don't run condor_history")
    parser.add_argument("--cpu", action="store_true", help="judge by CPU time, halved for two cores")
    arguments = parser.parse_args()
    targets = {}
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        bench, count = Bench(Path(folder), arguments.cpu), arguments.runs
        history = bench.folder / "history"
        known = load(bench, history, 1, count)
        megabytes = sum(file.stat().st_size for file in bench.folder.glob("archive/*/*")) / 1e6
        targets[f"a million runs in {MOST_MB} MB ({megabytes:.0f})"] = megabytes < MOST_MB * count / 1e6
        command = not arguments.alone and condor_history(history)
        baseline = bench.timed("condor_history", command)[0] if command else float("inf")
        for kind, seconds, _ in reports(bench):
            if kind == "usage":
                found = bench.total("GPUHoursAllocated"), bench.total("GPUHoursUsed")
                assert found == approx(known, rel=1e-6)
            part = OF_BASELINE[kind]
            targets[f"{kind} in 1/{1 / part:.0f} of condor_history's time"] = seconds < part * baseline
        if arguments.times > 1:
            for number in range(1, arguments.times):
                load(bench, history, number * count + 1, count)
            middle = time.gmtime(MARCH + 5 * count * arguments.times)
            month = time.strftime("%Y-%m", middle), f"{middle[0] + middle[1] // 12}-{middle[1] % 12 + 1:02}"
            for kind, seconds, mebibytes in reports(bench, "--since", month[0], "--until", month[1]):
                is_met = seconds < OF_BASELINE[kind] * baseline and mebibytes < MOST_MIB
                targets[f"{kind} for one month of them all, as fast and in {MOST_MIB} MiB"] = is_met
    for target, met in targets.items():
        print(f"Target, {target}: {'met' if met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
