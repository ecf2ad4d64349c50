"""A million history ads through `report usage`, beside `condor_history` on the same file.

    python -m tests.bench.history [--ads N] [--alone] [--all]

The file takes 4.6 GB under TMPDIR. `condor_history` is the one on PATH, or else the test pool's.
The time is for two otherwise idle cores.
"""

import argparse
import json
import os
import random
import select
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.reports import ads
from tests.support import images

MOST_SECONDS, MOST_MIB, TARGET_ADS = 60, 200, 1_000_000
AD_BYTES = 4600  # HTCondor's 60 MB of history hold about 13,000 ads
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
    devices = [ads.gpu("{average}", Id=f"GPU-{{node:04x}}000{number}") for number in range(gpus)]
    devices = [{**device, "Uuid": device["Id"] + device["Uuid"][12:]} for device in devices]
    detail = {
        "Start": "{start}",
        "Seconds": "{seconds}",
        "Updated": "{end}",
        "Final": True,
        "Backfill": False,
    }
    fields = {
        "GlobalJobId": "ap1#{cluster}.0#1772323200",
        "AssignedGPUs": ",".join(device["Id"] for device in devices),
        "LastRemoteHost": "slot1_1@node{node}",
        "AcctGroup": "group{group}",
        "GPUsDetailUsage": {**detail, "Devices": devices},
        "GPUsAverageUsage": "{summed}",
        "GPUsEnergyUsage": "{energy}",
        **dict.fromkeys(["QDate", "JobStartDate", "JobCurrentStartDate"], "{start}"),
        **dict.fromkeys(["CompletionDate", "EnteredCurrentStatus"], "{end}"),
        **dict.fromkeys(["RemoteWallClockTime", "LastRemoteWallClockTime"], "{seconds}"),
        **{name + suffix: 1234 for name in OTHER_NAMES for suffix in ("", "_RAW", "Peak")},
    }
    ad = {**ads.job("{cluster}", "user{owner}", gpus=[0.0] * gpus), **fields, "Environment": ""}
    ad["Environment"] = "x" * max(AD_BYTES - len(ads.native([ad])), 0)
    text = ads.native([ad]).replace("{ ", "{{ ").replace(" }", " }}")
    for name in "cluster", "start", "seconds", "end", "average", "summed", "energy":
        text = text.replace(f'"{{{name}}}"', f"{{{name}}}")
    return text


def write_history(path, count):
    """Every ad is a GPU job's, which is the worst case. Returns the GPU-hours allocated and used."""
    rng, templates = random.Random(1), {gpus: template(gpus) for gpus in (1, 2, 4)}
    allocated = used = 0.0
    with open(path, "w") as file:
        for cluster in range(1, count + 1):
            gpus, seconds, average = (
                rng.choices((1, 2, 4), (85, 10, 5))[0],
                rng.randrange(60, 9000),
                rng.random(),
            )
            end, owner = ads.MARCH + 10 * cluster, rng.randrange(300)
            times = {"start": end - seconds, "end": end, "seconds": float(seconds)}
            figures = {"average": average, "summed": average * gpus, "energy": seconds * gpus * 200.5}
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
                children = sum(child.memory_full_info().uss for child in parent.children())
                peak = max(peak, parent.memory_info().rss + children)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ads", type=int, default=TARGET_ADS)
    parser.add_argument("--alone", action="store_true", help="don't run condor_history")
    parser.add_argument("--all", action="store_true", help="time the bill and the HTML page too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        history, output, rates = (Path(folder, name) for name in ("history", "output", "rates.csv"))
        rates.write_text("Model,PerHour\n*,1\n")
        expected = write_history(history, arguments.ads)
        print(f"{arguments.ads:,} ads, {history.stat().st_size / 1e9:.1f} GB")

        def timed(label, command):
            seconds, mebibytes, cpu = measure(command, output)
            print(f"{label:<16}{seconds:7.1f} s{cpu:7.1f} s of CPU{mebibytes:6.0f} MiB", flush=True)
            return seconds, mebibytes

        def report(*words):
            command = [
                sys.executable,
                "-m",
                "condor_gpu_monitor",
                "report",
                *words,
                "--history-file",
                history,
            ]
            return timed(f"report {words[0]}", command)

        seconds, mebibytes = report("usage", "--json")
        rows = json.loads(output.read_text())
        for field, total in zip(ads.HOURS, expected):
            assert abs(sum(row[field] for row in rows) / total - 1) < 1e-9, f"{field} is wrong"
        if arguments.all:
            report("cost", "--rates", rates, "--json")
            report("html")
        baseline = not arguments.alone and condor_history(history)
        if baseline:
            timed("condor_history", baseline)
            with open(output) as lines:
                assert sum(1 for _ in lines) == arguments.ads
        elif not arguments.alone:
            print("condor_history  not run: it is not on PATH, and the test pool's needs root")
    met = seconds < MOST_SECONDS * max(arguments.ads / TARGET_ADS, 0.05) and mebibytes < MOST_MIB
    print(f"Target, a million ads in {MOST_SECONDS} s and {MOST_MIB} MiB: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
