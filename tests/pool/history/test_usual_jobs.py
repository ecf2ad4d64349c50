"""The shortcut for usual jobs gives the rows that the rules give, or leaves the job to them."""

import copy
import json
import random
from collections import Counter

import pytest

from condor_gpu_monitor.common.attributes.reading import Detail, Gpu, read
from condor_gpu_monitor.pool.allocation.runs import COLUMNS, RunRow, json_rows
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
    "1g.10gb",
    "idle-power",
    "SPAWN",
)
VALUES = None, False, *JUNK, *NUMBERS, *TIMES, *TEXTS
DEFAULTS = dict(zip(reversed(COLUMNS), reversed(RunRow.__struct_defaults__)))
NAMES = dict(zip(RunRow.__struct_encode_fields__, COLUMNS))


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


def rows(lines):
    found = (json.loads(line, parse_float=lambda it: round(float(it), 9)) for line in lines.splitlines())
    return [{**DEFAULTS, **{NAMES[key]: it for key, it in row.items()}, "run": None} for row in found]


def takes_the_shortcut(ad):
    fields = read(ad, JobAd)
    short = usual_json_rows(fields, Period())
    if short is None:
        return False
    *key, by_rules = keyed(read_record(fields), json_rows)
    assert key == [hash(fields.global_job_id), None, True], ad
    assert rows(short) == rows(by_rules), ad
    return True


FIELDS = [
    *((JobAd, name) for name in SOURCE_ATTRIBUTES),
    *((Detail, name) for name in Detail.__struct_encode_fields__ if name != "Devices"),
    *((Gpu, name) for name in Gpu.__struct_encode_fields__),
]


def test_any_value_of_any_attribute():
    assert all(map(takes_the_shortcut, ADS))
    rng = random.Random(1)
    found = Counter(
        takes_the_shortcut(changed(rng.choice(ADS), *it, value)) for it in FIELDS for value in VALUES
    )
    assert min(found[True], found[False]) > 1000


def test_several_changes_at_once():
    rng, taken = random.Random(2), 0
    for ad in ADS * 10:
        for _ in range(100):
            other = changed(ad, *rng.choice(FIELDS), rng.choice(VALUES))
            if takes_the_shortcut(other):
                ad, taken = other, taken + 1
    assert taken > 1000


@pytest.mark.parametrize("since, until, count", [(-9, 0, 0), (-9, 1, 1), (HOUR - 1, DAY, 1), (HOUR, DAY, 0)])
def test_only_a_run_in_the_period_has_rows(since, until, count):
    assert len(rows(usual_json_rows(read(ADS[0], JobAd), Period(MARCH + since, MARCH + until)))) == count
