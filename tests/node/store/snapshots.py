"""Hand-made snapshots, and stores filled with them."""

import json
import os

from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.store.bounds import Bounds
from condor_gpu_monitor.node.store.entries import MomentBuilder, finished_run
from condor_gpu_monitor.node.store.writer import Writer

# 2025-06-02 00:00:00 UTC
T0 = 1_748_822_400


def uuid(index):
    return f"GPU-{index + 0xA0:02x}c0ffee-0000-4000-8000-{index:012x}"


def job(job_id="7.0", owner="user1", slot="slot1_1"):
    return {"job_id": job_id, "global_job_id": f"ap.example#{job_id}#1", "owner": owner, "slot": slot}


def run(start, end, devices=(0,), attributes=None, **job_fields):
    ids = [uuid(index) for index in devices]
    return {
        **job(**job_fields),
        "start": start,
        "end": end,
        "device_ids": ids,
        "attributes": attributes or {},
    }


def device(index=0, metrics=None, **fields):
    return {
        "id": uuid(index),
        "model": "NVIDIA H100 80GB HBM3",
        "vendor": "nvidia",
        "index": index,
        "minor": index,
        "pci_address": f"0000:{0x3B + index:02x}:00.0",
        "driver_version": "550.54.15",
        "share": 1.0,
        "parent_id": None,
        "profile": None,
        "instance_id": None,
        "partitioned": False,
        "condor_ids": [uuid(index)[:12]],
        "health": "ok",
        "error": None,
        "source": "nvml",
        "updated": None,
        "metrics": metrics or {},
        "memory_peak": None,
        "reasons": {},
        "xids": [],
        "jobs": [],
        "stale_contexts": [],
        "lists_all_processes": True,
        **fields,
    }


def snapshot(time, devices, **fields):
    return {
        "version": 1,
        "time": time,
        "interval": 5.0,
        "host": "node1.example",
        "pid": 4242,
        "program_version": "0.1.0",
        "mode": "startd",
        "paused": False,
        "sources": {"nvml": {"health": "ok", "error": None}},
        "devices": [{**d, "updated": d["updated"] or time} for d in devices],
        "runs": [],
        "problems": {},
        **fields,
    }


def write_snapshot(folder, content):
    path = os.path.join(folder, "snapshot.json")
    with open(f"{path}.new", "w") as file:
        json.dump(content, file)
    os.replace(f"{path}.new", path)


def fill(folder, snapshots, runs=(), batch=60, **settings):
    """Store snapshots as the recorder's thread does, but without a queue that could overflow."""
    writer = Writer(os.path.join(folder, "history.db"), Bounds.of(Settings(**settings)))
    sampler, moments = MomentBuilder(), []
    for content in snapshots:
        moments.append(sampler.moment(content))
        if len(moments) == batch:
            writer.write(moments, [])
            writer.prune()
            moments = []
    writer.write(moments, [finished_run(entry) for entry in runs])
    writer.prune()
    writer.close()
