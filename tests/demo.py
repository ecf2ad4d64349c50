"""`make demo`: the same jobs under our monitor and under the stock one, on real pools with simulated GPUs."""

from condor_gpu_monitor.common.tables.text import format_table
from tests.support.known import average_of, peak_of
from tests.support.nvidia import H100
from tests.support.pool import Pool

JOBS = {
    "2 s at 50%": ("2:0.5:1000", 1),
    "late memory peak": ("8:0.3:500 2:0.9:12000", 1),
    "idle, holding memory": ("10:0:40000", 1),
    "two GPUs, one unused": ("12:1,0:6000,400", 2),
    "30 s at 85%": ("30:0.85:24000", 1),
}


def figures(ad):
    average, peak = ad.get("GPUsAverageUsage"), ad.get("GPUsMemoryUsage")
    return [
        "undefined" if average is None else f"{average:.2f}",
        "undefined" if peak is None else f"{peak:.0f}",
    ]


def main():
    print(
        "Starting two HTCondor pools, each with 8 simulated H100s. The first time takes a few minutes.",
        flush=True,
    )
    with Pool("25-nested", [H100] * 8) as ours, Pool("25-nested", [H100] * 8, monitor=False) as stock:
        ours.wait_for_monitor()
        ours.shell(
            "condor_gpu_monitor lease add --machine node1 --count 1 --owner user2 --reason demo --for 1d"
        )
        ours.shell("condor_gpu_monitor archive update")
        jobs = {
            name: [pool.submit(load, gpus=gpus, user="user1") for pool in (ours, stock)]
            for name, (load, gpus) in JOBS.items()
        }
        print(
            f"Running {len(JOBS)} jobs on {' '.join(ours.shell('condor_version').split()[:2])[1:]}",
            flush=True,
        )
        rows = []
        for name, (our_job, stock_job) in jobs.items():
            known = {"GPUsAverageUsage": average_of(JOBS[name][0]), "GPUsMemoryUsage": peak_of(JOBS[name][0])}
            ads = known, ours.history(our_job), stock.history(stock_job)
            rows.append([our_job, name, *(cell for pair in zip(*map(figures, ads)) for cell in pair)])
        ours.shell("condor_gpu_monitor configure --show gpu_jobs.cpf > gpu_jobs.cpf")
        print("\n$ condor_history -pr gpu_jobs.cpf")
        print(ours.shell("condor_history -pr gpu_jobs.cpf"))
        ours.shell("condor_gpu_monitor archive update")
        hours = ours.shell("condor_gpu_monitor report hours")
    header = "JOB", "LOAD", "TRUE AVERAGE", "OURS", "STOCK", "TRUE PEAK MIB", "OURS", "STOCK"
    print(format_table(header, rows, right=range(2, 8)))
    print(f"\n$ condor_gpu_monitor report hours\n{hours}", end="")


if __name__ == "__main__":
    main()
