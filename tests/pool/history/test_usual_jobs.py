"""The shortcut for usual jobs gives the rows that the rules give, or leaves the job to them."""

import copy
import random

import pytest

from condor_gpu_monitor.common.attributes.reading import Detail, Gpu, read
from condor_gpu_monitor.pool.allocation.database import temporary_database
from condor_gpu_monitor.pool.allocation.runs import json_rows, json_scan
from condor_gpu_monitor.pool.allocation.usual_jobs import usual_json_rows
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.job_ad import SOURCE_ATTRIBUTES, JobAd
from condor_gpu_monitor.pool.history.records import read_record
from condor_gpu_monitor.pool.history.runs import keyed
from tests.pool.history.test_source_attributes import JUNK, lower
from tests.pool.reports.ads import DAY, HOUR, MARCH, job
from tests.pool.reports.timelines import timed

NUMBERS = (
    *range(-1, 14),
    0.0,
    1e-4,
    0.25,
    1.0,
    1.01,
    2.0,
    300,
    1006,
    HOUR - 9.5,
    HOUR + 9,
    3 * HOUR,
    800 * DAY,
    1e9,
)
TIMES = [MARCH + it for it in (-800 * DAY, -2 * HOUR, -200, -0.5, 0, 9, HOUR, HOUR + 9, 3 * HOUR, 800 * DAY)]
TEXTS = (
    "a.b",
    "slot1@",
    "slot1@glidein_1@n",
    "#1",
    "CUDA0",
    "MIG-1",
    "GPU-1",
    "GPU-0123ABCD-0000-0000-0000-000000000000",
    "slot1@ΟΔΟΣ",
    "1g.10gb",
    "idle-power",
    "SPAWN",
)
VALUES = None, False, *JUNK, *NUMBERS, *TIMES, *TEXTS


def usual(ad):
    extra = {"JobUniverse": 5, "GPUsEnergyUsage": 9000.0, "AcctGroup": "physics", "GPUsSMAverageUsage": 0.25}
    return lower({**ad, **extra, "QDate": MARCH - 100})


ADS = [
    usual(job(1)),
    usual(job(2, gpus=[0.9, 0.2], LastRemoteHost="slot1@glidein_1@node1")),
    usual(timed(3, (10, 0.25, 99), (20, 0.75, 999))),
]


def changed(ad, place, name, value):
    ad = copy.deepcopy(ad)
    detail = ad.get("gpusdetailusage")
    devices = detail.get("Devices") if isinstance(detail, dict) else None
    fields = ad if place is JobAd else detail if place is Detail else devices and devices[-1]
    if isinstance(fields, dict):
        fields[name] = value
        if value is None:
            del fields[name]
    return ad


def takes_the_shortcut(ad):
    return usual_json_rows(read(ad, JobAd), Period()) is not None


def assert_same_rows(ads):
    """As DuckDB reads them, since it derives some of the shortcut's columns."""
    jobs = [read(ad, JobAd) for ad in ads]
    records = [keyed(read_record(it), json_rows) for it in jobs]
    assert [it[:3] for it in records] == [(hash(it.global_job_id), None, True) for it in jobs]
    query = "SELECT * EXCLUDE (run) FROM {} ORDER BY run, position".format
    with temporary_database() as database:
        short = database.rows(
            query(json_scan(database, "short", (usual_json_rows(it, Period()) for it in jobs)))
        )
        by_rules = database.rows(query(json_scan(database, "by_rules", (it[3] for it in records))))
    assert len(short) == len(by_rules) >= len(ads)
    for own, expected in zip(short, by_rules):
        assert own == expected or own == pytest.approx(expected, rel=0, abs=1e-9)


FIELDS = [
    *((JobAd, name) for name in SOURCE_ATTRIBUTES),
    *((Detail, name) for name in Detail.__struct_encode_fields__ if name != "Devices"),
    *((Gpu, name) for name in Gpu.__struct_encode_fields__),
]


def test_any_value_of_any_attribute():
    assert all(map(takes_the_shortcut, ADS))
    rng = random.Random(1)
    ads = [changed(rng.choice(ADS), *it, value) for it in FIELDS for value in VALUES]
    taken = list(filter(takes_the_shortcut, ads))
    assert 1000 < len(taken) < len(ads) - 1000
    assert_same_rows(taken)


def test_several_changes_at_once():
    rng, taken = random.Random(2), []
    for ad in ADS * 10:
        for _ in range(100):
            other = changed(ad, *rng.choice(FIELDS), rng.choice(VALUES))
            if takes_the_shortcut(other):
                ad = other
                taken.append(ad)
    assert len(taken) > 1000
    assert_same_rows(taken)


@pytest.mark.parametrize("since, until, count", [(-9, 0, 0), (-9, 1, 1), (HOUR - 1, DAY, 1), (HOUR, DAY, 0)])
def test_only_a_run_in_the_period_has_rows(since, until, count):
    assert usual_json_rows(read(ADS[0], JobAd), Period(MARCH + since, MARCH + until)).count(b"\n") == count
