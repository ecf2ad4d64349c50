import pytest

from condor_gpu_monitor.admin.diagnose.leases import check_leases
from condor_gpu_monitor.node.startd.config import NodeConfig

NOW = 1_800_000_000
KNOBS = {"STARTD_CRON_JOBLIST": "GPU_ACCOUNTING GPU_LEASES"}
ENFORCING = {
    "name": "slot1@node1",
    "machine": "node1",
    "slottype": "Partitionable",
    "start": "true && GPUsLeaseRefuses =!= true",
    "gpusleasesupdated": NOW - 5,
    "gpusleasesrevision": 3,
    "gpusleases": [
        {"Lease": 1, "Start": NOW - 10, "End": NOW + 10},
        {"Lease": 2, "Start": NOW + 10, "End": NOW + 20},
    ],
}


@pytest.mark.parametrize(
    ("change", "level", "cause", "words"),
    [
        ({}, "ok", None, "enforces 1 active lease"),
        ({"start": "true"}, "FAIL", "leases-not-enforced", "the START of slot1@node1 ignores leases"),
        ({"gpusleasesupdated": NOW - 3600}, "FAIL", "leases-old", "no recent word"),
        ({"gpusleasesproblem": "the file is damaged"}, "FAIL", "leases-old", "the file is damaged"),
        ({"gpusleasesexported": NOW - 3 * 86400}, "note", None, "exported 3.0 days ago"),
        ({"gpusleasesrevision": 0}, "note", None, "missing or empty"),
    ],
)
def test_a_node_that_should_enforce_leases(change, level, cause, words):
    startd = NodeConfig({**KNOBS, "CLAIM_WORKLIFE": "ifThenElse(MY.GPUsLeaseClosesClaim =?= true, 0, 1200)"})
    [finding] = check_leases(startd, [{**ENFORCING, **change}], NOW)
    assert (finding.level, finding.cause) == (level, cause) and words in finding.message


def test_a_later_file_that_sets_claim_worklife_is_a_fault():
    [finding] = check_leases(NodeConfig({**KNOBS, "CLAIM_WORKLIFE": "600"}), [ENFORCING], NOW)
    assert finding.cause == "leases-not-enforced" and "CLAIM_WORKLIFE" in finding.message
