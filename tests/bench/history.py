"""A million history ads through `report usage`, `cost` and `capacity`, beside `condor_history` on that file.

    python -m tests.bench.history [--ads N] [--cpu] [--alone]

The file takes 4.6 GB under TMPDIR. `condor_history` is the one on PATH, or else the test pool's.
The times are for two otherwise idle cores. On a busy machine, give --cpu. A virtual machine's speed varies
from minute to minute, so all commands run in turn twice, and the faster time of each counts.
"""

import argparse
import json
import math
import os
import random
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import classad2
import psutil
from pytest import approx

from condor_gpu_monitor.common.attributes.job import NOT_MEASURED
from condor_gpu_monitor.common.attributes.timeline import DIGITS, FULL, checksum
from condor_gpu_monitor.common.model import MOST_STEPS
from tests.pool.reports import ads
from tests.support import images

TARGET_ADS, MOST_MIB, MOST_OF_BASELINE = 1_000_000, 500, 1 / 2
ROUNDS = 2
SWEEP_JOBS, SWEEP_SECONDS = 10_000, 5
AD_BYTES = 4600  # HTCondor's 60 MB of history hold about 13,000 ads
TIMELINE_BYTES = 330  # on average
# What a real ad has beside the attributes that the reports read.
OTHER_NAMES = """
    ActivationDuration ActivationSetupDuration AutoClusterId BlockReads BlockWrites BytesRecvd BytesSent
    CommittedSlotTime CommittedTime CpusProvisioned CumulativeSlotTime DiskProvisioned DiskUsage ImageSize
    JobCurrentStartExecutingDate JobCurrentFinishTransferInputDate JobLeaseDuration JobPrio JobRunCount
    LastJobStatus LastMatchTime MemoryProvisioned NumCkpts NumRestarts RecentBlockReads RemoteSysCpu
    RemoteUserCpu ResidentSetSize StartdSendsAlives TotalSubmitProcs TransferInQueued TransferInputSizeMB
""".split()  # noqa: SIM905


def template(gpus):
    """An ad's text, with a field for each value that differs from job to job."""
    measured = {"Memory": "{memory}", "MemoryTotal": 81920}
    devices = [ads.gpu("{average}", Id=f"GPU-{{node:04x}}000{number}", **measured) for number in range(gpus)]
    devices = [{**device, "Uuid": device["Id"] + device["Uuid"][12:]} for device in devices]
    detail = {
        "Start": "{began}",
        "Seconds": "{seconds}",
        "Suspended": 0.0,
        "Updated": "{updated}",
        "Final": True,
        "Backfill": False,
    }
    fields = {
        **dict.fromkeys(NOT_MEASURED, classad2.Value.Undefined),
        "GlobalJobId": "ap1#{cluster}.0#1772323200",
        "AssignedGPUs": ",".join(device["Id"] for device in devices),
        "LastRemoteHost": "slot1_1@node{node}",
        "AcctGroup": "group{group}",
        "JobUniverse": 5,
        "CumulativeSuspensionTime": 0,
        "GPUsDetailUsage": {**detail, "Devices": devices},
        "GPUsAverageUsage": "{summed}",
        "GPUsMemoryUsage": "{memory}",
        "GPUsEnergyUsage": "{energy}",
        "GPUsCoverageUsage": 1.0,
        "GPUsTimelineUsage": "{timeline}",
        **dict.fromkeys(["QDate", "JobStartDate", "JobCurrentStartDate"], "{start}"),
        **dict.fromkeys(["CompletionDate", "EnteredCurrentStatus"], "{end}"),
        **dict.fromkeys(["RemoteWallClockTime", "LastRemoteWallClockTime"], "{seconds}"),
        **{name + suffix: 1234 for name in OTHER_NAMES for suffix in ("", "_RAW", "Peak")},
    }
    ad = {**ads.job("{cluster}", "user{owner}", gpus=[0.0] * gpus), **fields, "Environment": ""}
    ad["Environment"] = "x" * max(AD_BYTES - TIMELINE_BYTES - len(ads.native([ad])), 0)
    text = ads.native([ad]).replace("{ ", "{{ ").replace(" }", " }}")
    for name in (
        "cluster",
        "start",
        "began",
        "seconds",
        "end",
        "updated",
        "average",
        "summed",
        "memory",
        "energy",
    ):
        text = text.replace(f'"{{{name}}}"', f"{{{name}}}")
    return text


def steady_timeline(start, seconds, gpus, average, memory):
    """As `encode` writes it, which would take most of the benchmark's time."""
    width, use = 60 if seconds < 60 * MOST_STEPS else 120, round(average * FULL)
    steps = math.ceil(seconds / width)
    averages = (DIGITS[use >> 6] + DIGITS[use & 63]) * steps
    peaks = (DIGITS[memory >> 12] + DIGITS[memory >> 6 & 63] + DIGITS[memory & 63]) * steps
    body = f"1,{start:.2f},{seconds:.2f},{width},{gpus},{memory},{averages},{peaks},"
    return f"{body},{checksum(body)}"


def write_history(path, count, first=1, every=10):
    """Every ad is a GPU job's, which is the worst case. Returns the GPU-hours allocated and used."""
    rng, templates = random.Random(1), {gpus: template(gpus) for gpus in (1, 2, 4)}
    allocated = used = 0.0
    with open(path, "w") as file:
        for cluster in range(first, first + count):
            gpus, seconds, average = (
                rng.choices((1, 2, 4), (85, 10, 5))[0],
                rng.randrange(60, 9000),
                round(rng.random(), 4),
            )
            end, owner = ads.MARCH + every * cluster, rng.randrange(300)
            times = {"start": end - seconds, "end": end, "seconds": float(seconds)}
            times.update(began=end - seconds + 0.25, updated=end + 0.25)
            figures = {"average": average, "summed": average * gpus, "energy": seconds * gpus * 200.5}
            figures["memory"] = rng.randrange(500, 80000)
            figures["timeline"] = steady_timeline(times["began"], seconds, gpus, average, figures["memory"])
            names = {"cluster": cluster, "owner": owner, "group": owner % 20, "node": cluster % 1000}
            file.write(templates[gpus].format(**times, **figures, **names))
            allocated += gpus * seconds / 3600
            used += gpus * seconds * average / 3600
        file.flush()
        os.fsync(file.fileno())  # Writing it back would compete with the reader.
    return allocated, used


def measure(command, output):
    """Wall seconds, the peak MiB of all its processes together, and CPU seconds."""
    began = time.monotonic()
    with open(output, "w") as file:
        process = subprocess.Popen(command, stdout=file, env={**os.environ, "CONDOR_CONFIG": "/dev/null"})
        parent, peak = psutil.Process(process.pid), 0
        exited = os.pidfd_open(process.pid)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                own, *children = (it.memory_full_info() for it in (parent, *parent.children(recursive=True)))
                # Only PSS has the pages that the children share with each other alone.
                by_pss = sum(it.pss for it in (own, *children))
                peak = max(peak, own.rss + sum(it.uss for it in children), by_pss)
            select.select([exited], [], [], 1)  # Looking more often would slow it.
    os.close(exited)
    _, status, usage = ended
    assert status == 0, command
    return (
        time.monotonic() - began,
        max(peak / 2**20, usage.ru_maxrss / 1024),
        usage.ru_utime + usage.ru_stime,
    )


def condor_history(file):
    query = [
        "-af",
        "Owner",
        "RemoteWallClockTime",
        "GpusProvisioned",
        "GPUsAverageUsage",
        "GPUsDetailUsage.Seconds",
    ]
    if shutil.which("condor_history"):
        return ["condor_history", "-file", str(file), *query]
    if os.geteuid():
        return None
    inside = 'mount --bind "$1" "$0/mnt" && shift && exec chroot "$0" "$@"'
    tool = ["condor_history", "-file", f"/mnt/{file.name}", *query]
    return ["unshare", "-m", "sh", "-c", inside, str(images.debian("forky")), str(file.parent), *tool]


class Bench:
    def __init__(self, folder, by_cpu):
        self.folder, self.output, self._by_cpu = folder, folder / "output", by_cpu

    def timed(self, label, command, cores=1):
        """Its seconds and its MiB. With --cpu, the seconds are those that `cores` would need."""
        seconds, mebibytes, cpu = measure(command, self.output)
        print(f"{label:<32}{seconds:7.1f} s{cpu:7.1f} s of CPU{mebibytes:6.0f} MiB", flush=True)
        return cpu / cores if self._by_cpu else seconds, mebibytes

    def report(self, label, *words):
        return self.timed(label, [sys.executable, "-m", "condor_gpu_monitor", "report", *words, "--json"], 2)

    def total(self, field):
        return sum(row[field] for row in json.loads(self.output.read_text()))


def whole_history(bench, count, alone):
    """Whether each report meets its targets."""
    history, rates, inventory = (bench.folder / name for name in ("history", "rates.csv", "inventory.csv"))
    rates.write_text("Model,PerHour\n*,1\n")
    inventory.write_text("Machine,Model,Count\n" + "".join(f"node{n},A100,4\n" for n in range(1000)))
    allocated, used = write_history(history, count)
    print(f"{count:,} ads, {history.stat().st_size / 1e9:.1f} GB")
    reports = ("usage",), ("cost", "--rates", rates), ("capacity", "--inventory", inventory)
    times, met, command = defaultdict(list), True, not alone and condor_history(history)
    for _ in range(ROUNDS):
        for kind, *options in reports:
            seconds, mebibytes = bench.report(f"report {kind}", kind, *options, "--history-file", history)
            held = bench.total("GPUHoursCharged" if kind == "cost" else "GPUHoursAllocated")
            assert (held, bench.total("GPUHoursUsed")) == approx((allocated, used), rel=1e-6), kind
            times[kind].append(seconds)
            met &= mebibytes < MOST_MIB
        if command:
            times["baseline"].append(bench.timed("condor_history", command)[0])
            with open(bench.output) as lines:
                assert sum(1 for _ in lines) == count
    if command:
        parts = {kind: min(times[kind]) / min(times["baseline"]) for kind, *_ in reports}
        print(", ".join(f"{kind} {part:.0%}" for kind, part in parts.items()), "of its time")
        met &= max(parts.values()) <= MOST_OF_BASELINE
    elif not alone:
        print("condor_history was not run: it is not on PATH, and the test pool's needs root")
    history.unlink()
    return met


def one_sweep(bench):
    """Whether a cluster, a DAG and a batch of 10,000 jobs are each summed up in time."""
    history, met = bench.folder / "sweep", True
    allocated, used = write_history(history, SWEEP_JOBS, first=2)
    text = history.read_text()
    in_dag = r'\g<0>DAGManJobId = 1\nDAGNodeName = "n\1"\nJobBatchName = "sweep"\n'
    as_dag = re.sub(r"(?m)^ClusterId = (\d+)\n", in_dag, text)
    as_cluster = re.sub(
        r"(?m)^ClusterId = (\d+)\n", r"ClusterId = 1\nProcId = \1\n", text.replace("\nProcId = 0\n", "\n")
    )
    for kind, word, content in ("cluster", "1", as_cluster), ("DAG", "1", as_dag), ("batch", "sweep", as_dag):
        history.write_text(re.sub(r'"user\d+"', '"user1"', content))
        command = [sys.executable, "-m", "condor_gpu_monitor", "report", "job", word, "--json"]
        label, command = f"a {kind} of {SWEEP_JOBS:,} jobs", [*command, "--history-file", history]
        seconds = min(bench.timed(label, command)[0] for _ in range(ROUNDS))
        sweep = json.loads(bench.output.read_text())["Sweep"]
        found = sweep["Count"], sweep["GPUHoursAllocated"], sweep["GPUHoursUsed"]
        assert found == approx((SWEEP_JOBS, allocated, used), rel=1e-6), kind
        met &= seconds < SWEEP_SECONDS
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ads", type=int, default=TARGET_ADS)
    parser.add_argument("--alone", action="store_true", help="don't run condor_history")
    parser.add_argument(
        "--cpu", action="store_true", help="judge by CPU time, halved for the reports' two cores"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        bench = Bench(Path(folder), arguments.cpu)
        targets = {
            f"half of condor_history's time, in {MOST_MIB} MiB": whole_history(
                bench, arguments.ads, arguments.alone
            ),
            f"a sweep of {SWEEP_JOBS:,} jobs in {SWEEP_SECONDS} s": one_sweep(bench),
        }
    for target, met in targets.items():
        print(f"Target, {target}: {'met' if met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
