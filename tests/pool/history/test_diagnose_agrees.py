"""`diagnose` and the reports read a job's figures by the same rule."""

import pytest

from condor_gpu_monitor.admin.diagnose.job import explain
from tests.pool.reports.ads import MARCH, job


def codes(ad):
    return [finding.cause for finding in explain("1.0", {name.lower(): value for name, value in ad.items()})]


@pytest.mark.parametrize("behind, is_left_over", [(90, False), (400, True)])
def test_a_slow_clock_is_no_earlier_run(command, behind, is_left_over):
    ad = job(1, detail={"Start": MARCH - behind})
    assert ("earlier-run" in codes(ad)) == is_left_over
    assert (command.report("job 1", [ad], "--json").json["Reason"] == "left-over") == is_left_over


@pytest.mark.parametrize("status, is_fault", [(2, False), (4, True)])
def test_figures_that_stop_early_are_no_fault_while_the_job_runs(status, is_fault):
    ad = job(1, detail={"Final": False}, GPUsReasonUsage="stops-early", JobStatus=status)
    assert ("reason" in codes(ad)) == is_fault
