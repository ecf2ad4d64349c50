"""A node's slot ads as the collector has them: a partitionable slot, and a dynamic one for each job."""

import zlib

from condor_gpu_monitor import __version__

NOW = 1_800_000_000
MODEL = "NVIDIA A100-SXM4-80GB"
# What is on a GPU: the members that it adds to GPUsStatus, and whether a job has it.
busy = {"Utilization": 0.9, "Memory": 8192, "Power": 275.5}, True
idle = {"Utilization": 0.0, "Memory": 8192, "Power": 50.0}, True
free = {"Utilization": 0.0, "Memory": 0, "Power": 50.0}, False
lost = {"Health": "lost", "Cause": "the GPU is lost: it has fallen off the bus"}, False


def gpu_id(machine, number):
    return f"GPU-{zlib.crc32(machine.encode()) & 0xFFFFFF:06x}{number:02x}"


def node(machine, gpus, now=NOW, **attributes):
    """`attributes` go into every ad. None leaves one out."""
    ids = [gpu_id(machine, number) for number in range(len(gpus))]
    devices = [
        {"Id": name, "Uuid": f"{name}-0000-4000-8000-000000000000", "Model": MODEL, "Share": 1.0}
        for name in ids
    ]
    statuses = [
        {**device, "Health": "ok", "MemoryTotal": 81920, "StaleContexts": [], **status}
        for device, (status, _) in zip(devices, gpus)
    ]
    common = {
        "MyType": "Machine",
        "Machine": machine,
        "MyAddress": f"<127.0.0.1:9618?sock=startd_{machine}>",
        "MyCurrentTime": now,
        "DaemonStartTime": now - 86400,
        "Start": True,
        "OfflineGPUs": "",
        "GPUs_DeviceName": MODEL,
        "GPUsMonitorUpdated": now - 5,
        "GPUsMonitorVersion": __version__,
    }
    whole = {"Name": f"slot1@{machine}", "PartitionableSlot": True, "State": "Unclaimed", "Activity": "Idle"}
    ads = [{**whole, "AssignedGPUs": ",".join(ids), "GPUsStatus": statuses}]
    for number, (device, status) in enumerate(zip(devices, statuses)):
        if gpus[number][1]:
            ads.append(_claim(machine, number, device, status, now))
    merged = ({**common, **ad, **attributes} for ad in ads)
    return [{name: value for name, value in ad.items() if value is not None} for ad in merged]


def _claim(machine, number, device, status, now):
    use = status.get("Utilization")
    figures = {**device, "Average": use, "Memory": 8192, "MemoryTotal": 81920, "Source": "nvml"}
    detail = {
        "Start": now - 3600,
        "Seconds": 3595.0,
        "Updated": now - 5,
        "Final": False,
        "Devices": [figures],
    }
    return {
        "Name": f"slot1_{number + 1}@{machine}",
        "DynamicSlot": True,
        "State": "Claimed",
        "Activity": "Busy",
        "GlobalJobId": f"ap1#{zlib.crc32(machine.encode())}.{number}#{now - 4000}",
        "RemoteUser": "user1@ap1",
        "AssignedGPUs": device["Id"],
        "GPUs": 1,
        "GPUsStatus": [status],
        "GPUsAverageUsage": use,
        "GPUsDetailUsage": {**detail, **({"IdleSince": now - 3600} if use == 0 else {})},
    }
