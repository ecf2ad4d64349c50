"""An ad's source attributes give the same runs as the whole ad, so an archive need keep no more."""

import json
import random
from collections import Counter

from condor_gpu_monitor.pool.history.job_ad import SOURCE_ATTRIBUTES, source_values
from tests.pool.history.deriving import runs_from_ads
from tests.pool.history.test_odd_ads import HOURS, SET_ASIDE
from tests.pool.history.test_runs import ENDINGS
from tests.pool.reports.ads import HOUR, job, restarted

JUNK = "", "text", True, -1, 1e300, float("nan"), [1], {"A": 1}


def lower(ad):
    return {name.lower(): value for name, value in ad.items()}


def derived(ads):
    skipped = Counter()
    return [run._replace(timeline_checks=()) for run in runs_from_ads(ads, skipped)], skipped


def stored(ad):
    """As typed columns give it back."""
    values = json.loads(json.dumps(source_values(ad), allow_nan=False))
    return {name: value if value == "" else SOURCE_ATTRIBUTES[name](value) for name, value in values.items()}


def test_odd_and_damaged_ads_give_the_same_runs_from_their_source_values():
    rng = random.Random(1)
    ads = [lower(ad) for ad in (*SET_ASIDE.values(), *(ad for ad, _ in (*HOURS.values(), *ENDINGS.values())))]
    damaged = [{**rng.choice(ads), name: junk} for name in SOURCE_ATTRIBUTES for junk in rng.sample(JUNK, 2)]
    for ad in *ads, *damaged:
        assert derived([stored(ad)]) == derived([ad]), ad
    assert "cmd" not in source_values(ads[0])


def test_ads_may_come_in_any_order_and_more_than_once():
    history, epochs = restarted(job(1), job(1, at=2, hours=3))
    ads = [lower(ad) for ad in (history, *epochs, history, epochs[0])]
    for order in ads, ads[::-1]:
        assert [(run.number, run.seconds) for run in runs_from_ads(order)] == [(1, HOUR), (2, 3 * HOUR)]
