"""Machines and GPUs on which many owners' jobs fail."""

import json
import random

import pytest

from condor_gpu_monitor.cli.pool import report_pool
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.allocation.table import allocation_table
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.pool.failures import failure_spots
from condor_gpu_monitor.pool.reports.sources import Sources
from tests.pool.reports.ads import as_json, gpu, job
from tests.pool.reports.slot_ads import NOW, free, node
from tests.pool.reports.test_pool import as_read

RUNS = 320
# By case: the chance of a failure beyond the usual 5%, by GPU, owner and run, and what is to be named.
CASES = {
    "a bad machine, and a bad GPU of another": (
        lambda device, owner, run: 0.8 * (device < 4 or device == 9),
        [("node0", None), ("node2", "GPU-00000009")],
    ),
    "an owner whose jobs fail everywhere, and one whose jobs fail on one machine": (
        lambda device, owner, run: owner == 0 or (owner == 1 and device < 4),
        [],
    ),
    "a machine that has been repaired": (lambda device, owner, run: device < 4 and run < RUNS / 2, []),
}


def history(chance):
    """Five owners' jobs on four machines of four GPUs."""
    rng, ads = random.Random(1), []
    for run in range(RUNS):
        device, owner = run % 16, run % 5
        fails = rng.random() < chance(device, owner, run) + 0.05 * (device >= 4)
        where = {"gpus": [gpu(0.5, device)], "LastRemoteHost": f"slot1@node{device // 4}"}
        ads.append(job(run + 1, f"user{owner}", at=run, ExitCode=int(fails), **where))
    return as_json(ads)


@pytest.mark.parametrize("case", CASES)
def test_what_is_named(command, case):
    chance, expected = CASES[case]
    with allocation_table(Sources(Pool(None), [command.file(history(chance))]).history(Period())) as table:
        assert [spot[:2] for spot in failure_spots(table)] == expected


def test_report_pool_names_them_from_the_archive(command, monkeypatch):
    ads = as_read([ad for number in range(4) for ad in node(f"node{number}", [free])])
    monkeypatch.setattr(report_pool, "survey", lambda pool: ads)
    monkeypatch.setattr(report_pool.time, "time", lambda: NOW)
    file = command.file(history(lambda device, owner, run: device < 4))
    assert command("archive", "update", "--archive", "archive", "--history-file", file).code == 0
    result = command(
        "report", "pool", "--problems", "--json", "--archive", "archive", "--since", "2026-03-01"
    )
    [row] = json.loads(result.out)
    assert result.code == 3 and row["Detail"].startswith("80 of 80 runs failed on node0, for 5 owners")
