"""Eight busy GPUs behind one slow lock, from the driver to the history."""

import pytest
from pytest import approx

from tests.support.nvidia import A100, BUSY_WATTS, H100, IDLE_WATTS
from tests.support.pool import Pool

pytestmark = pytest.mark.pool
SECONDS, BUSY, MEMORY = 30, 0.8, 2000


@pytest.fixture(scope="module")
def pool():
    with Pool("25-nested", [A100, H100] * 4) as pool:
        pool.wait_for_monitor()
        yield pool


@pytest.mark.parametrize("latency", [0.003, 0.05])
def test_eight_jobs_behind_one_slow_lock(pool, latency):
    pool.gpus.set_driver(latency=latency)
    cluster = pool.submit(f"{SECONDS}:{BUSY}:{MEMORY}", count=8).partition(".")[0]
    ads = [pool.history(f"{cluster}.{number}") for number in range(8)]
    assert "hung" not in pool.log("GPUMonitorLog")
    joules = SECONDS * (IDLE_WATTS + BUSY * BUSY_WATTS)
    for ad in ads:
        assert ad["GPUsAverageUsage"] == approx(BUSY, abs=0.02 + 0.4 / SECONDS)
        assert ad["GPUsMemoryUsage"] == MEMORY
        # At 50 ms the ring can't be read at each poll, so the ad may lack the last seconds, and says so.
        assert ad["GPUsReasonUsage"] in ((None,) if latency < 0.01 else (None, "partial"))
        assert ad["GPUsEnergyUsage"] == approx(joules, rel=0.03)
