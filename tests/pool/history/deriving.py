"""Runs from ads that a test holds as dicts."""

from collections import Counter

from condor_gpu_monitor.common.attributes.reading import read
from condor_gpu_monitor.pool.history.job_ad import JobAd
from condor_gpu_monitor.pool.history.records import Record, SkipReason, read_record
from condor_gpu_monitor.pool.history.runs import each_run_once


def runs_from_ads(ads, skipped=None):
    """Each run once. The counter `skipped` gains the ads that can't be counted."""
    skipped = Counter() if skipped is None else skipped
    records = [read_record(read(ad, JobAd)) for ad in ads]
    skipped.update(it for it in records if isinstance(it, SkipReason))
    return each_run_once((it for it in records if isinstance(it, Record)), skipped)
