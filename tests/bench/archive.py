"""Reports from an archive of a million runs, beside `condor_history` on the same ads, and a routine update.

    python -m tests.bench.archive [--runs N] [--times N] [--cpu] [--alone]

With --times 10, it also reports on one month out of ten times as many runs, which takes half an hour more.
The history file takes 4.6 GB under TMPDIR. The times are for two otherwise idle cores.
"""

import argparse
import gc
import math
import os
import random
import re
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import classad2
from pytest import approx

from condor_gpu_monitor.common.attributes.timeline import encode
from condor_gpu_monitor.common.model import MOST_STEPS, RunSteps
from condor_gpu_monitor.pool.ads.classads import from_classad
from condor_gpu_monitor.pool.archive import states, store
from condor_gpu_monitor.pool.archive.jobs import JobWriter, kept_attributes
from condor_gpu_monitor.pool.archive.sampling import PoolSample, SlotClaim
from tests.bench.history import TARGET_ADS, Bench, condor_history, template, write_history
from tests.pool.archive.made_up import build, state
from tests.pool.reports.ads import MARCH

OF_BASELINE = {"usage": 1 / 30, "cost": 1 / 7, "capacity": 1 / 7, "hours": 1 / 7}
MOST_MB, MOST_MIB = 200, 1024
# Of an update's 5 s, the rest is for its start and its queries.
GPUS, UPDATE_SECONDS = 10_000, 3.8
SIZED_RUNS = 20_000
UPDATE = sys.executable, "-m", "condor_gpu_monitor", "archive", "update", "--history-file"


def load(bench, history, first, count):
    """Returns the GPU-hours allocated and used."""
    hours = write_history(history, count, first)
    bench.timed(f"loading {count:,} ads", [*UPDATE, history, "--archive", bench.folder / "archive"])
    return hours


def bytes_per_run(bench, count):
    """Loads runs that each have a timeline of their own, whose steps vary by 3 points about its average."""
    history, folder, rng = bench.folder / "timelines", bench.folder / "sized", random.Random(1)

    def with_timeline(ad):
        start, seconds = (float(re.search(rf"\b{name} = ([\d.]+)", ad)[1]) for name in ("Start", "Seconds"))
        width, average = 60 if seconds < 60 * MOST_STEPS else 120, rng.random()
        averages = [min(max(rng.gauss(average, 0.03), 0), 1) for _ in range(math.ceil(seconds / width))]
        rest = ([it] * len(averages) for it in (width, rng.randrange(500, 80000)))
        timeline = encode(RunSteps(start, seconds, width, 1, averages, *rest), 0)
        return re.sub("GPUsTimelineUsage = .*", f'GPUsTimelineUsage = "{timeline}"', ad)

    write_history(history, count)
    ads = re.findall(r"(?ms).*?^\*\*\*[^\n]*\n", history.read_text())
    history.write_text("".join(map(with_timeline, ads)))
    bench.timed(f"loading {count:,} timelines", [*UPDATE, history, "--archive", folder])
    return sum(file.stat().st_size for file in folder.glob("*/*")) / count


def reports(bench, *period):
    """Yields the name, seconds and MiB of each."""
    rates, inventory = bench.folder / "rates.csv", bench.folder / "inventory.csv"
    rates.write_text("Model,PerHour\n*,1\n")
    inventory.write_text("Machine,Model,Count\n" + "".join(f"node{n},A100,4\n" for n in range(1000)))
    options = {"usage": [], "cost": ["--rates", rates]}
    for kind in OF_BASELINE:
        words = kind, *options.get(kind, ["--inventory", inventory]), *period
        yield kind, *bench.report(f"report {kind}", *words, "--archive", bench.folder / "archive")


def sampled_reports(bench, gpus):
    """Yields the name, seconds and MiB of each report that reads samples, on a month of a made-up pool."""
    folder = bench.folder / "sampled"
    # A report's peak memory starts from this process's.
    with ProcessPoolExecutor(1) as apart:
        known = apart.submit(build, folder, gpus).result()
    options = "--archive", folder, "--leases", known.leases
    yield "hours", *bench.report(f"hours, {gpus:,} sampled GPUs", "hours", *options)
    assert bench.total("GPUHours") == approx(known.installed, rel=1e-3)
    yield "capacity", *bench.report("capacity, the same", "capacity", *options)
    page = sys.executable, "-m", "condor_gpu_monitor", "report", "html", *options
    yield "html", *bench.timed("html, the same", page)


def routine_update(folder, gpus):
    """The CPU seconds that an update takes from the daemons' answers on, with a running job on each GPU.

    One job in twenty ends between two updates. tests.bench.pool times the update's start and its queries.
    """
    gc.set_threshold(100_000)  # as the command does
    attributes, seconds, now = kept_attributes(None), [], int(time.time())
    ad = classad2.parseOne(template(1).format_map(defaultdict(lambda: 1)).rpartition("***")[0])
    ad = classad2.ClassAd({name: ad.lookup(name) for name in ad if name.lower() in attributes})
    began = time.process_time()
    for _ in range(gpus):
        finished = from_classad(ad, attributes)
    converting = time.process_time() - began
    running = {name: it for name, it in finished.items() if name not in ("completiondate", "exitcode")}
    running.update(jobstatus=2, remotehost=running.pop("lastremotehost"), remotewallclocktime=0)

    def with_id(values, cluster):
        dates = dict.fromkeys(["qdate", "jobstartdate", "jobcurrentstartdate"], now - 3600)
        detail = {**values["gpusdetailusage"], "Start": now - 3600, "Seconds": 3600, "Updated": now}
        ids = {"globaljobid": f"ap2#{cluster}.0#{now - 3600}", "clusterid": cluster}
        return {**values, **dates, **ids, "enteredcurrentstatus": now, "gpusdetailusage": detail}

    for step in range(4):
        first, moment = step * gpus // 20, now + 300 * step
        queue = [with_id({**running, "servertime": moment}, it) for it in range(first, first + gpus)]
        ended = {**finished, "completiondate": moment, "remotewallclocktime": moment - now + 3600}
        history = [with_id(ended, it) for it in range(max(first - gpus // 20, 0), first)]
        held = [
            state(
                f"node{n % gpus // 8}",
                f"GPU-{n % gpus:08x}",
                claims=[SlotClaim(1.0, f"ap2#{n}.0#1", "user1")],
            )
            for n in range(first, first + gpus)
        ]
        began = time.process_time()
        with store.writing(str(folder)) as archive:
            states.record_sample(archive, PoolSample(moment, held), [])
            jobs = JobWriter(archive, attributes)
            jobs.add([*queue, *history], is_live=True)
            archive.commit()
        seconds.append(time.process_time() - began)
        assert jobs.changed_jobs == len(queue) + len(history)
    total = converting + max(seconds[1:])
    print(f"{f'an update for {gpus:,} GPUs':<41}{total:7.1f} s of CPU, {converting:.1f} of them on ClassAds")
    return total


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
        command = not arguments.alone and condor_history(history)
        baseline = bench.timed("condor_history", command)[0] if command else float("inf")
        for kind, seconds, _ in reports(bench):
            if kind == "usage":
                found = bench.total("GPUHoursAllocated"), bench.total("GPUHoursUsed")
                assert found == approx(known, rel=1e-6)
            if command:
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
        # Forty of those GPUs have 8,800 runs.
        for kind, seconds, mebibytes in sampled_reports(bench, max(count // 8800, 1) * 40):
            targets[f"{kind} with samples in {MOST_MIB} MiB"] = mebibytes < MOST_MIB
            if command and kind in OF_BASELINE:
                targets[f"{kind} as fast with samples"] = seconds < OF_BASELINE[kind] * baseline
        megabytes = bytes_per_run(bench, min(SIZED_RUNS, count))
        targets[f"a million runs with their timelines in {MOST_MB} MB ({megabytes:.0f})"] = (
            megabytes < MOST_MB
        )
        seconds = routine_update(bench.folder / "archive", min(GPUS, count))
        targets[f"a routine update in {UPDATE_SECONDS} s of CPU"] = seconds < UPDATE_SECONDS
    for target, met in targets.items():
        print(f"Target, {target}: {'met' if met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
