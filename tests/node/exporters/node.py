"""A node with one of each kind of device, where every metric has a value of its own."""

import time

from tests.node.store.snapshots import device, job, run, snapshot, uuid, write_snapshot

ODD_OWNER = 'user2"} 1\n\\x\udcff'
BASICS = {
    "utilization": 0.61,
    "memory_activity": 0.22,
    "memory_used": 2048,
    "memory_free": 5632,
    "memory_reserved": 512,
    "memory_total": 8192,
    "power": 201.5,
    "energy": 123456,
    "temperature": 57,
    "sm_clock": 1410,
    "ecc_uncorrected": 2,
}
PROFILING = {
    "graphics_activity": 0.62,
    "sm_activity": 0.31,
    "sm_occupancy": 0.03,
    "integer_activity": 0.04,
    "tensor_activity": 0.05,
    "dfma_activity": 0.06,
    "hmma_activity": 0.07,
    "imma_activity": 0.09,
    "bandwidth": 0.10,
    "fp64_activity": 0.11,
    "fp32_activity": 0.12,
    "fp16_activity": 0.13,
    "pcie_tx": 1e6,
    "pcie_rx": 2e6,
    "nvlink_tx": 3e6,
    "nvlink_rx": 4e6,
}
HEALTH = {
    "memory_temperature": 97,
    "power_instant": 233.5,
    "pcie_replays": 17,
    "remapped_corrected": 3,
    "remapped_uncorrected": 4,
    "remap_pending": 1,
    "remap_failed": 0,
    "recovery_action": 2,
    "clock_events": 0x24,
    "throttle_power_cap": 1,
    "throttle_thermal": 1,
    "throttle_hardware": 0,
}
UNFIT = {"code": "recovery-action", "cause": "its driver asks for a reboot", "remedy": "reboot the machine"}
H100, T4, SLICED, LOST, AMD = map(uuid, range(5))
SLICE = "MIG-00000000-1111"


def node(now):
    sharers = [job("8.0", ODD_OWNER, "slot1_2"), job("9.0", "user3", "slot1_3")]
    stale = {"pid": 99, "owner": "user3", "name": "python", "age": 900, "memory": 300, "job_id": "5.0"}
    piece = {"id": SLICE, "parent_id": SLICED, "instance_id": 3, "profile": "1c.3g.40gb", "model": "MIG"}
    sick = {"unfit": UNFIT, "max_memory_temperature": 95}
    devices = [
        device(0, {**BASICS, **PROFILING, **HEALTH}, jobs=[job()], minor=5, xids=[13, 48], **sick),
        device(1, BASICS, model="Tesla T4", jobs=sharers, stale_contexts=[stale]),
        device(2, {"power": 90, "temperature": 40}, partitioned=True),
        device(2, {"utilization": 0.9, "graphics_activity": 0.9, "memory_used": 100}, **piece),
        device(3, health="lost", updated=now - 600),
        device(4, {"utilization": 0.3}, vendor="amd", model="Instinct MI210", lists_all_processes=False),
    ]
    figures = {
        "GPUsAverageUsage": 0.6,
        "RecentGPUsUsage": 0.55,
        "GPUsMemoryUsage": 2048,
        "GPUsEnergyUsage": 5000.0,
        "GPUsIdleTimeUsage": 40.0,
        "GPUsCoverageUsage": 1.0,
        "GPUsDetailUsage": {"IdleSince": None},
    }
    idle = {"GPUsAverageUsage": None, "GPUsDetailUsage": {"IdleSince": now - 3600}}
    runs = [
        run(now - 100, None, attributes=figures),
        run(now - 4000, None, [1], idle, job_id="9.0", owner="user3", slot="slot1_3"),
        run(now - 200, now - 101, attributes=figures, job_id="6.0"),
    ]
    sources = {"nvml": {"health": "ok", "error": None}, "drm": {"health": "absent", "error": None}}
    errors = {"count": 2, "last": "KeyError: 'x'", "time": now - 60}
    problems = {"store": "it is full"}
    quarantine = [{"condor_ids": [LOST[:12]], "cause": "lost", "detail": "it is lost", "since": int(now)}]
    more = {"problems": problems, "internal_errors": errors, "quarantine": quarantine}
    return snapshot(now, devices, runs=runs, sources=sources, **more)


def write_node(folder, age=0):
    write_snapshot(folder, node(time.time() - age))
