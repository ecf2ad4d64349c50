"""Jobs on NVIDIA drivers that mislead as real ones are reported to, from the job to condor_history."""

import pytest
from pytest import approx

from tests.support import known
from tests.support.nvidia import BUSY_WATTS, H100, IDLE_WATTS, T4, UNKNOWN_ERROR
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

OURS = "condor_gpu_monitor"
LOAD = "5:0:1000 5:0.6:2000"
STUCK, MODULE, XID_109, XID_119, DEAD = range(5)


@pytest.mark.parametrize("kind", ["23.9", "25-flat", "25-nested"])
def test_jobs_get_right_figures_or_a_true_reason_and_only_broken_gpus_leave_matching(kind):
    """The clock of every GPU's samples lags by 1.9 s."""

    def prepare(pool):
        for policy in "leases", "quarantine", "idle-hold":
            pool.run(OURS, "configure", "--with", policy)

    boards = [{**T4, "stuck_since": 1}, {**H100, "module_watts": 110}, T4, T4, T4]
    with Pool(kind, boards, prepare=prepare, step=-1.9) as pool:
        gpus = pool.gpus
        pool.wait_for_monitor()
        jobs = [pool.submit(script="sleep 10", **pool.on(STUCK))]
        jobs += [pool.submit(LOAD, **pool.on(number)) for number in (MODULE, XID_109, XID_119, DEAD)]
        pool.wait_until_running(jobs[DEAD])
        gpus.set(DEAD, error=UNKNOWN_ERROR)
        for number, xid, event in (XID_109, 109, 0x8), (XID_119, 119, 0x4000):
            pool.wait_until_running(jobs[number])
            gpus.raise_xid(number, xid, event)
        ads = [pool.history(job) for job in jobs]

        assert [(ad["ExitCode"], ad["NumJobStarts"]) for ad in ads] == [(0, 1)] * 5
        assert (ads[STUCK]["GPUsAverageUsage"], ads[STUCK]["GPUsReasonUsage"]) == (0, None)
        for ad in ads[MODULE:DEAD]:
            known.assert_figures(ad, LOAD)
            joules = IDLE_WATTS * ad["GPUsDetailUsage"]["Seconds"] + BUSY_WATTS * 5 * 0.6
            assert ad["GPUsEnergyUsage"] == approx(joules, rel=0.15)
        assert ads[MODULE]["GPUsDetailUsage"]["Devices"][0]["Reason"] == "energy-estimated"
        assert [ads[number]["GPUsErrorsUsage"] for number in (XID_109, XID_119)] == ["Xid 109", "Xid 119"]
        assert (ads[DEAD]["GPUsAverageUsage"], ads[DEAD]["GPUsReasonUsage"]) == (None, "failing")

        def offline():
            return set(pool.slots(direct=True)[0].get("OfflineGPUs", "").replace(",", " ").split())

        wait_for(lambda: offline() == {gpus.short_id(XID_119), gpus.short_id(DEAD)}, pool._logs, every=1)
        status = pool.run(OURS, "status").stdout
        for words in "100% busy with no process", "s behind", "of its power gauge", "NVML error 999":
            assert words in status
