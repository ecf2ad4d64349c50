import os

import pytest

from condor_gpu_monitor.admin.diagnose.live import check_jobs_are_seen
from condor_gpu_monitor.common.model import SlotJob
from condor_gpu_monitor.node.startd.slots import Slot, Slots
from tests.node.store.snapshots import device, job, snapshot


@pytest.mark.parametrize(
    ("age", "is_known", "causes"), [(60, False, ["job-unseen"]), (60, True, []), (5, False, [])]
)
def test_a_running_job_that_the_monitor_lacks_is_a_fault(age, is_known, causes):
    entry = job()
    slot = Slot(
        "slot1_1",
        "GPU-1",
        SlotJob(entry["global_job_id"], "1.0", "ana", "slot1_1"),
        1000 - age,
        1,
        os.getpid(),
        False,
    )
    findings = check_jobs_are_seen(Slots([slot], {}, {}), snapshot(1000, [device(jobs=[entry] * is_known)]))
    assert [finding.cause for finding in findings] == causes
