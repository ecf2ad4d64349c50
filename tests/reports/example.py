"""A made-up month of a small pool, for the page pictured in docs/report.png.

python -m tests.reports.example > history
"""

import random

from tests.reports.ads import A100, T4, gpu, job, native

MODELS = [A100, A100, "NVIDIA H100 80GB HBM3", T4]
# By owner: how many jobs, relatively, and their usual utilization.
HABITS = {"user1": (9, 0.88), "user2": (6, 0.3), "user3": (5, 0.7), "user4": (3, 0.02), "user5": (2, 0.55)}


def month():
    rng, ads = random.Random(3), []
    for number in range(32):
        model, hour = MODELS[number // 8], 0.0
        while hour < 30 * 24 - 12:
            owner = rng.choices(list(HABITS), [weight for weight, _ in HABITS.values()])[0]
            average = None if rng.random() < 0.03 else min(HABITS[owner][1] * rng.uniform(0.7, 1.2), 1)
            hours, where = rng.uniform(1, 12), f"slot1@node{number // 4 + 1}"
            device = gpu(average, number, model)
            ads.append(
                job(0, owner, at=hour, hours=hours, gpus=[device], transfer=0.15, LastRemoteHost=where)
            )
            hour += hours + rng.expovariate(0.15 if hour // 24 % 7 in (0, 6) else 0.8)
    ads.sort(key=lambda ad: ad["CompletionDate"])
    return [{**ad, "ClusterId": n, "GlobalJobId": f"ap1#{n}.0#1"} for n, ad in enumerate(ads, 1)]


if __name__ == "__main__":
    print(native(month()), end="")
