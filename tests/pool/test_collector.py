"""What reaches condor_status and condor_q, and what it costs the collector."""

import time

import pytest

from tests.support.known import assert_figures
from tests.support.nvidia import A100, T4
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

RESTLESS = " ".join(f"1:0.5:{1000 + 10 * second}" for second in range(62))
# Only here are the starter and shadow hurried: condor_q would otherwise lag by 20 minutes.
HURRIED = "STARTER_UPDATE_INTERVAL = 5\nSHADOW_QUEUE_UPDATE_INTERVAL = 5"


def busy_slot(pool):
    return next(ad for ad in pool.slots() if ad["SlotType"] == "Dynamic")


def updates_in(pool, seconds):
    before = busy_slot(pool)["UpdateSequenceNumber"]
    time.sleep(seconds)
    return busy_slot(pool)["UpdateSequenceNumber"] - before


@pytest.mark.parametrize("kind", KINDS)
def test_steady_job_is_visible_and_then_costs_nothing(kind):
    with Pool(kind, [T4, A100], HURRIED) as pool:
        pool.wait_for_monitor()
        job = pool.submit("600:0.6:2048", **pool.on(1))
        pool.wait_until_running(job)
        time.sleep(12)
        assert updates_in(pool, 20) == 0
        assert_figures(pool.ads("condor_q", job)[0], "8:0.6:2048", kind)

        [device] = busy_slot(pool)["GPUsStatus"]
        assert (device["Model"], device["Memory"], device["Health"]) == (A100["model"], 2048, "ok")
        assert device["Utilization"] == pytest.approx(0.6, abs=0.06)
        # As with the stock monitor, these cover the startd's whole life.
        pool.run("condor_update_machine_ad", "/dev/stdin", input="Poked = true\n")
        slot = wait_for(lambda: (ad := busy_slot(pool)).get("Poked") and ad, "the update")
        assert slot["DeviceGPUsMemoryPeakUsage"] == 2048
        busy_seconds = slot["DeviceGPUsAverageUsage"] * (slot["MyCurrentTime"] - slot["DaemonStartTime"])
        assert busy_seconds == pytest.approx(0.6 * (slot["GPUsMonitorUpdated"] - slot["JobStart"]), rel=0.25)


@pytest.mark.parametrize("kind", KINDS)
def test_restless_job_keeps_to_the_documented_rate(kind):
    with Pool(kind, [A100]) as pool:
        pool.wait_for_monitor()
        job = pool.submit(RESTLESS)
        pool.wait_until_running(job)
        time.sleep(36)
        # Its burst is spent by now, which leaves one update in 10 s.
        assert updates_in(pool, 20) <= (0 if kind == "25-nested" else 3)
        ad = pool.history(job)
        assert ad["GPUsMemoryUsage"] >= 1600 or ad["GPUsReasonUsage"] == "throttled"
        assert kind != "25-nested" or ad["GPUsReasonUsage"] is None
