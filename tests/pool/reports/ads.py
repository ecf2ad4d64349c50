"""Job ads with known figures, written in the forms that HTCondor writes."""

import json
from datetime import datetime, timezone
from typing import NamedTuple

import classad2

from condor_gpu_monitor.cli.main import main

HOUR, DAY = 3600, 86400
MARCH = int(datetime(2026, 3, 1, tzinfo=timezone.utc).timestamp())
A100, T4 = "NVIDIA A100-SXM4-80GB", "Tesla T4"
HOURS = "GPUHoursAllocated", "GPUHoursUsed", "GPUHoursIdle", "GPUHoursUnmeasured"


def gpu(average, number=0, model=A100, **fields):
    ids = {"Id": f"GPU-{number:08x}", "Uuid": f"GPU-{number:08x}-0000-0000-0000-000000000000"}
    sizes = {"Share": 1.0, "Memory": 40000.0, "MemoryTotal": 81920.0}
    return {**ids, "Model": model, "Average": average, **sizes, "Source": "nvml", **fields}


def job(cluster, owner="user1", *, at=0, hours=1, gpus=(0.5,), transfer=0, detail=None, **attributes):
    """A finished job, `at` hours into March. `gpus` are averages or `gpu(...)`s. None removes a field."""
    devices = [item if isinstance(item, dict) else gpu(item, number) for number, item in enumerate(gpus)]
    start, end = MARCH + round(at * HOUR), MARCH + round((at + hours) * HOUR)
    averages = [device["Average"] for device in devices]
    began = start + transfer * HOUR
    times = {"Start": began, "Seconds": float(end - began), "Updated": end, "Final": True}
    figures = {
        "RequestGPUs": len(devices),
        "AssignedGPUs": ",".join(device["Id"] for device in devices),
        "GPUsAverageUsage": None if None in averages else sum(averages),
        "GPUsMemoryUsage": max((device["Memory"] for device in devices), default=0),
        "GPUsCoverageUsage": 1.0,
        "GPUsDetailUsage": {**times, "IdleSince": None, "Devices": devices, **(detail or {})},
    }
    ad = {
        "GlobalJobId": f"ap1#{cluster}.0#{MARCH}",
        "ClusterId": cluster,
        "ProcId": 0,
        "Owner": owner,
        "Cmd": "/bin/train",
        "JobStatus": 4,
        "ExitCode": 0,
        "RequestCpus": 2,
        "GpusProvisioned": len(devices),
        "LastRemoteHost": "slot1_1@node1",
        "JobStartDate": start,
        "JobCurrentStartDate": start,
        "CompletionDate": end,
        "EnteredCurrentStatus": end,
        "NumShadowStarts": 1,
        "RemoteWallClockTime": float(end - start),
        "LastRemoteWallClockTime": float(end - start),
        **(figures if devices else {}),
        "WhenToTransferOutput": "ON_EXIT",
        **attributes,
    }
    return {name: value for name, value in ad.items() if value is not None}


def stock(cluster, average, **options):
    """A job that only HTCondor's own monitor saw."""
    return job(cluster, GPUsAverageUsage=average, GPUsDetailUsage=None, GPUsCoverageUsage=None, **options)


def restarted(*runs):
    """From `job(...)`s of one cluster: the history ad, and an epoch ad for each run."""
    epochs, total = [], 0.0
    for number, run in enumerate(runs, 1):
        counts = {"NumShadowStarts": number, "JobStartDate": runs[0]["JobStartDate"]}
        running = {"JobStatus": 2, "RemoteHost": run["LastRemoteHost"], "RemoteWallClockTime": total}
        epoch = {**run, **counts, **running, "EpochWriteDate": run["CompletionDate"]}
        for name in "CompletionDate", "LastRemoteHost", "LastRemoteWallClockTime", "ExitCode":
            del epoch[name]
        epochs.append(epoch)
        total += run["RemoteWallClockTime"]
    return {**runs[-1], **counts, "RemoteWallClockTime": total}, epochs


def _long(ad):
    return classad2.ClassAd(ad).printOld().rstrip("\n") + "\n"


def native(ads):
    def banner(ad):
        if "EpochWriteDate" in ad:
            return f"*** EPOCH ClusterId={ad['ClusterId']} ProcId=0\n"
        return f"*** Offset = 0 ClusterId = {ad['ClusterId']} ProcId = 0\n"

    return "".join(_long(ad) + banner(ad) for ad in ads)


def long(ads):
    return "".join("".join(sorted(_long(ad).splitlines(True), key=str.lower)) + "\n" for ad in ads[::-1])


def as_json(ads):
    return "[\n" + "\n,\n".join(classad2.ClassAd(ad).printJson() for ad in ads[::-1]) + "\n]\n"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def by(self, key, *fields):
        """The JSON's rows by `key`, each as a tuple of `fields`, by default the four kinds of hours."""
        return {row[key]: tuple(row[field] for field in fields or HOURS) for row in self.json}


class Command:
    """Runs `condor_gpu_monitor` in this process, in a folder of its own."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def __call__(self, *arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *self._capsys.readouterr())

    def file(self, content, name="history"):
        content = native(content) if isinstance(content, list) else content
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def report(self, kind, ads, *options):
        return self("report", *kind.split(), *options, "--history-file", self.file(ads))

    def lease(self, owner="user1", gpus="GPU-00000000", start="2026-03-01", end="2026-03-02", *more):
        where = "--machine", "node1", "--gpus", gpus, "--start", start, "--expires", end
        return self("lease", "add", "--owner", owner, "--reason", "a deadline", *where, *more)
