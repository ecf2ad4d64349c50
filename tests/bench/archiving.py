"""How often `tar` of a job's whole folder fails, with our monitor and with HTCondor's, on flat scratch.

Each job archives its folder again and again. Arguments name the kinds of pool, by default both flat ones.
"""

import sys
from collections import Counter

from condor_gpu_monitor.common.tables.text import format_table
from tests.support.nvidia import A100
from tests.support.pool import Pool

JOBS, SECONDS = 8, 25
WAYS = {
    "gzip": "tar czf out/x --exclude=./out .",
    # As to a slow file server: tar is in the middle of some file nearly all the time.
    "slow": "tar cf out/x -b 1 --checkpoint=1 --checkpoint-action=exec='sleep 0.05' --exclude=./out .",
}
# The startd itself changes the folder in a job's first two seconds, and then only after 300 s.
SCRIPT = """
mkdir out; head -c {size} /dev/urandom > data; gpu_load {seconds}:0.5:100 & load=$!
sleep 3
while kill -0 $load 2> /dev/null; do {tar} 2>> out/errors; echo $? >> out/statuses; sleep 0.2; done
cat out/statuses; cat out/errors >&2
"""


def measure(kind, **monitor):
    """By way of archiving: the archives, those that failed, and the jobs that ended with final figures."""
    with Pool(kind, [A100] * JOBS * len(WAYS), **monitor) as pool:
        jobs = [
            (way, pool.submit(script=SCRIPT.format(tar=tar, seconds=SECONDS, size=2**18 * (way == "gzip"))))
            for way, tar in WAYS.items()
            for _ in range(JOBS)
        ]
        counts = {way: Counter() for way in WAYS}
        for way, job in jobs:
            detail = pool.history(job).get("GPUsDetailUsage") or {}
            statuses = (pool.job_folder(job) / "out").read_text().split()
            counts[way].update(
                archives=len(statuses),
                failed=len(statuses) - statuses.count("0"),
                by_append=(pool.job_folder(job) / "err").read_text().count(".update.ad"),
                final=int(detail.get("Final") is True),
            )
        return counts


def main(kinds):
    rows, met = [], True
    for kind in kinds:
        ours, stock = measure(kind), measure(kind, monitor=False)
        for way in WAYS:
            for name, found in ("ours", ours[way]), ("HTCondor's", stock[way]):
                figures = (found[key] for key in ("archives", "failed", "by_append", "final"))
                rows.append([kind, way, name, *map(str, figures)])
            met &= ours[way]["archives"] > 0 and ours[way]["by_append"] <= stock[way]["by_append"]
    header = "POOL", "TAR", "MONITOR", "ARCHIVES", "FAILED", "AT .update.ad", f"OF {JOBS} JOBS, FINAL FIGURES"
    print(format_table(header, rows, right=(3, 4, 5, 6)))
    print(f"Target, no more failures at .update.ad than with HTCondor's: {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["23.9", "25-flat"]))
