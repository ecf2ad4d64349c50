"""Reading a history from its watermark, while it grows and rotates. A list stands for its files."""

import classad2
import pytest

from condor_gpu_monitor.pool.archive import schedds
from condor_gpu_monitor.pool.history.job_ad import FINISHED
from condor_gpu_monitor.pool.history.schedds import HELD_A_GPU, History
from tests.pool.reports.ads import job

ATTRIBUTES = ["globaljobid", "enteredcurrentstatus", "clusterid"]


class Files:
    """It answers as `Schedd.history` does. A scan skips the next set in `hidden`, as after a rotation."""

    def __init__(self, *ads):
        self.ads, self.hidden, self.watermark = list(ads), [], None

    def query(self, constraint, attributes, since=None, match=-1):
        hidden = self.hidden.pop(0) if self.hidden and constraint != "true" else ()
        found = []
        for ad in (classad2.ClassAd(ad) for ad in reversed(self.ads) if ad["ClusterId"] not in hidden):
            if len(found) == match or (since is not None and since.eval(ad) is True):
                break
            found += [ad] if classad2.ExprTree(constraint).eval(ad) is True else []
        return found

    def read(self):
        """The clusters of the new ads, and whether nothing is missing before them."""
        scan = schedds.Scan(History(self.query, FINISHED, HELD_A_GPU), self.watermark)
        clusters = {ad["clusterid"] for batch in scan.batches(ATTRIBUTES) for ad in batch}
        self.watermark = scan.new
        return clusters, scan.has_joined


def jobs(first, last, **options):
    return [job(cluster, **{"at": cluster, **options}) for cluster in range(first, last + 1)]


@pytest.mark.parametrize("scan_ads", [1000, 4])
def test_a_job_recorded_late_or_after_a_clock_step_is_read(monkeypatch, scan_ads):
    monkeypatch.setattr(schedds, "SCAN_ADS", scan_ads)
    files = Files(*jobs(1, 20))
    assert files.read() == (set(range(1, 21)), False)
    files.ads += [*jobs(21, 22), *jobs(23, 25, at=-500), job(26, gpus=())]
    clusters, has_joined = files.read()
    assert has_joined and clusters >= {21, 22, 23, 24, 25} and min(clusters) > 20 - schedds.MARGIN_ADS


def test_a_scan_that_a_rotation_cut_short_is_repeated():
    files = Files(*jobs(1, 3))
    files.read()
    files.ads += jobs(4, 9)
    files.hidden = [{6, 7, 8, 9}, {3, 4, 5}]
    clusters, has_joined = files.read()
    assert has_joined and clusters >= set(range(4, 10))
    files.ads += jobs(10, 10)
    files.hidden = [{10}] * schedds.TRIES
    with pytest.raises(RuntimeError, match="kept rotating"):
        files.read()


@pytest.mark.parametrize("left", [0, 2])
def test_a_history_that_rotated_past_the_watermark_does_not_join(left):
    files = Files(*jobs(1, 3))
    files.read()
    files.ads = jobs(8, 7 + left)
    assert files.read() == (set(range(8, 8 + left)), False)
