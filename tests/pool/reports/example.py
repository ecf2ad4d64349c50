"""A made-up March of a small pool, and the February before it, for the manual's examples and docs/report.png.

python -m tests.pool.reports.example FOLDER

writes `history`, `queue`, `rates.csv` and `inventory.csv` there.
"""

import heapq
import random
import sys
from pathlib import Path

from tests.pool.reports.ads import A100, DAY, HOUR, MARCH, T4, gpu, job, long, native

H100 = "NVIDIA H100 80GB HBM3"
# By owner: the accounting group, the usual utilization, and the peak MiB.
HABITS = {
    "user1": ("physics.cms", 0.88, 60000),
    "user2": ("physics.theory", 0.3, 9000),
    "user3": ("biology", 0.7, 30000),
    "user4": ("biology", 0.02, 2000),
    "user5": ("chemistry", 0.55, 12000),
}
# By model: its nodes of four GPUs, its MiB and watts, the demand in March, and each owner's part of it.
MODELS = {
    H100: (["node1", "node2"], 81559, 600, 0.95, [9, 0, 4, 0, 1]),
    A100: (["node3", "node4", "node5", "node6"], 81920, 350, 0.62, [1, 6, 1, 4, 1]),
    T4: (["node7", "node8"], 15360, 65, 0.25, [0, 1, 0, 0, 5]),
}
RATES = """\
Model,PerHour,ReservedPerHour,FreeHours,GramsPerKWh,Currency
H100,2.40,1.20,,350,USD
A100,1.20,0.60,,350,USD
T4,0.30,,200,350,USD
"""
INVENTORY = "Machine,Model,Count\n" + "".join(
    f"{node},{name},4\n"
    for name, (nodes, *_) in zip(("H100", "A100", "T4"), MODELS.values())
    for node in nodes
)
FIRST_HOUR, LAST_HOUR, MEAN_HOURS = -30 * 24, 32 * 24, 6.5


def _jobs_of(model, rng):
    """They arrive at random, fewer at weekends and in February, and each takes the first free GPU."""
    nodes, size, watts, demand, parts = MODELS[model]
    free = [(FIRST_HOUR, node, 4 * int(node[4:]) + number) for node in nodes for number in range(4)]
    submitted = FIRST_HOUR
    while submitted < LAST_HOUR:
        pace = (0.7 if submitted // 24 % 7 in (0, 6) else 1.12) * (0.85 if submitted < 0 else 1)
        submitted += rng.expovariate(demand * pace * len(free) / MEAN_HOURS)
        (owner,), hours = rng.choices(list(HABITS), parts), rng.uniform(1, 2 * MEAN_HOURS - 1)
        group, use, memory = HABITS[owner]
        average = None if rng.random() < 0.03 else min(use * rng.uniform(0.7, 1.2), 1)
        since, node, number = free[0]
        start = max(since, submitted) + rng.uniform(0.005, 0.03)
        heapq.heapreplace(free, (start + hours, node, number))
        attributes = {
            "QDate": MARCH + round(submitted * HOUR),
            "AcctGroup": group,
            "LastRemoteHost": f"slot1@{node}",
            "GPUsEnergyUsage": watts * (0.2 + 0.8 * (average or 0)) * hours * HOUR,
        }
        device = gpu(average, number, model, Memory=float(memory), MemoryTotal=float(size))
        yield job(0, owner, at=start, hours=hours, gpus=[device], transfer=0.15, **attributes)


def month():
    rng = random.Random(3)
    ads = sorted((ad for model in MODELS for ad in _jobs_of(model, rng)), key=lambda ad: ad["CompletionDate"])
    return [{**ad, "ClusterId": n, "GlobalJobId": f"ap1#{n}.0#1"} for n, ad in enumerate(ads, 5001)]


def write(folder):
    waiting = {
        "GlobalJobId": "ap1#19999.0#1",
        "ClusterId": 19999,
        "ProcId": 0,
        "Owner": "user1",
        "JobStatus": 1,
    }
    queue = long([{**waiting, "RequestGPUs": 1, "ServerTime": MARCH + 35 * DAY}])
    files = {"history": native(month()), "queue": queue, "rates.csv": RATES, "inventory.csv": INVENTORY}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_text(content)


if __name__ == "__main__":
    write(sys.argv[1])
