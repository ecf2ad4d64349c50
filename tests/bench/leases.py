"""How much 10,000 leases on record slow each command that reads them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from condor_gpu_monitor.leases.database import changing
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, any_gpus
from tests.bench.history import write_history
from tests.pool.reports.ads import A100, DAY, MARCH

LEASES, MACHINES, TARGET_SECONDS = 10_000, 200, 1.0
HISTORY = "--history-file history"
COMMANDS = [
    "lease add --machine new --gpus CUDA{turn} --owner user1 --reason test --for 1d",
    "lease renew 1 --for 1d",
    "lease list",
    "lease list --all",
    "lease log",
    f"lease check {HISTORY}",
    "lease export copy.json",
    "lease apply",
    f"report leases {HISTORY}",
    f"report idle {HISTORY}",
    f"report cost --rates rates.csv {HISTORY}",
    f"report capacity --inventory inventory.csv {HISTORY}",
]


def write_database(path, count):
    """Each machine has a lease of two GPUs a week, named and counted by turns, from before the history."""
    now = int(time.time())
    with changing(str(path), "operator", now) as database:
        database.add(Lease("user1", "test", "first", (LeasedGpu("CUDA0"),), now, now + DAY))
        for number in range(count):
            week, node = divmod(number, MACHINES)
            named = tuple(LeasedGpu(f"GPU-{node:04x}000{index}", A100, among=4) for index in range(2))
            gpus, start = any_gpus(2, named[0]) if week % 2 else named, MARCH + (week - 4) * 7 * DAY
            database.add(Lease(f"user{number % 300}", "test", f"node{node}", gpus, start, start + 6 * DAY))


def best_seconds(folder, database, command):
    environment = {**os.environ, "CONDOR_CONFIG": "/dev/null", "_CONDOR_COLLECTOR_HOST": ""}
    times = []
    for turn in range(3):
        words = [sys.executable, "-m", "condor_gpu_monitor", *command.format(turn=turn).split()]
        began = time.perf_counter()
        done = subprocess.run(
            [*words, "--leases", database], cwd=folder, env=environment, capture_output=True
        )
        times.append(time.perf_counter() - began)
        assert not done.returncode or (done.stdout and "check" in command), done.stderr
    return min(times)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_history(folder / "history", 10_000, every=260)
        (folder / "rates.csv").write_text("Model,PerHour\n*,1\n")
        rows = "".join(f"node{number},A100,4\n" for number in range(1000))
        (folder / "inventory.csv").write_text(f"Machine,Model,Count\n{rows}")
        write_database(folder / "one.db", 0)
        write_database(folder / "many.db", LEASES)
        worst = 0.0
        for command in COMMANDS:
            one, many = (best_seconds(folder, database, command) for database in ("one.db", "many.db"))
            print(f"{command[:40]:<42}{one:6.2f} s with one lease,{many:6.2f} s with {LEASES:,}", flush=True)
            worst = max(worst, many - one)
    met = worst < TARGET_SECONDS
    print(f"Target, no command slowed by {TARGET_SECONDS:g} s: {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
