"""`diagnose JOB` for a running job, by what its slot says."""

import subprocess
import sys

import pytest

from condor_gpu_monitor.admin.diagnose.job import explain
from condor_gpu_monitor.node.startd.tools import ToolError
from tests.support.live import environment

NOW, TWO_DAYS = 1_800_000_000, 172_800
MONITORED = {"mycurrenttime": NOW, "gpusmonitorupdated": NOW - 5, "gpushealth": "ok"}
FIGURES = {"gpusaverageusage": 0.5, "gpusmemoryusage": 700, "gpusdetailusage": {"Start": NOW - 9}}


@pytest.mark.parametrize(
    ("age", "in_queue", "slot", "causes", "words"),
    [
        (TWO_DAYS, {}, {}, ["node-without-monitor"], "no sign of any GPU monitor"),
        (10, {}, {"devicegpusaverageusage": 0.1}, ["node-without-monitor"], "HTCondor's own GPU monitor"),
        (TWO_DAYS, {}, None, ["node-without-monitor"], "48.0 hours"),
        (10, {}, None, [], "can't be asked: no answer"),
        (10, {}, MONITORED, [], "only starting"),
        (TWO_DAYS, {"transferringinput": True}, MONITORED, [], "only starting"),
        (600, {}, {**MONITORED, "gpusreasonusage": "not-measured"}, ["reason"], "(not-measured)"),
        (10, {}, {**MONITORED, "gpushealth": "no-driver"}, ["reason"], "no working GPU driver"),
        (600, {}, {**MONITORED, **FIGURES}, [], "average 0.50, peak 700 MiB"),
        (TWO_DAYS, {}, {**MONITORED, **FIGURES}, ["not-delivered"], "average 0.50"),
        (TWO_DAYS, FIGURES, {**MONITORED, **FIGURES, "gpusmemoryusage": 900}, [], "peak 900 MiB"),
        (TWO_DAYS, FIGURES, {}, ["monitor-down"], "no longer measured"),
        (600, {}, {**MONITORED, "gpusmonitorupdated": NOW - 200}, ["monitor-down"], "silent for 200 s"),
    ],
)
def test_the_slot_tells_the_cause(age, in_queue, slot, causes, words):
    def ask_slot(_):
        if slot is None:
            raise ToolError("no answer")
        return slot

    job = {"jobstatus": 2, "requestgpus": 1, "servertime": NOW, "jobcurrentstartdate": NOW - age, **in_queue}
    findings = list(explain("1.0", job, ask_slot))
    assert [finding.cause for finding in findings if finding.cause] == causes
    assert words in " ".join(finding.message for finding in findings)


@pytest.mark.node
@pytest.mark.parametrize(
    ("words", "said"),
    [("configure --print", "GPU_MONITOR"), ("diagnose", "[no-driver]"), ("diagnose 1.0", "[no-schedd]")],
)
def test_a_node_needs_none_of_the_reports_libraries(words, said):
    script = "import sys; sys.modules.update(dict.fromkeys(['duckdb', 'openpyxl', 'msgspec', 'jinja2']))\n"
    script += "from condor_gpu_monitor.cli.main import main; main()"
    command = [sys.executable, "-c", script, *words.split()]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert said in done.stdout and "check-failed" not in done.stdout and "Traceback" not in done.stderr
