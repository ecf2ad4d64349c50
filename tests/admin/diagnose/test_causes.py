"""The causes that `diagnose` names."""

import json
import re
import sys

import pytest

from condor_gpu_monitor.admin.diagnose.configuration import check_configuration
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import parse_slots
from tests.node.exporters.harness import running
from tests.support.cache import CHECKOUT
from tests.support.live import Standalone, command, environment
from tests.support.nvidia import T4, Gpus

WITH_A_BUG = """
from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.node.runtime.loop import Loop
def planted(): return {}["x"]
run = Loop.run
Loop.run = lambda loop: (loop.post(planted), run(loop))
main()
"""


def test_each_cause_is_documented_and_each_documented_one_is_planted():
    documented = set(re.findall(r"^\| `([a-z-]+)`", (CHECKOUT / "docs/troubleshooting.md").read_text(), re.M))
    source = "".join(file.read_text() for file in CHECKOUT.glob("condor_gpu_monitor/admin/diagnose/*.py"))
    tests = "".join(file.read_text() for file in CHECKOUT.glob("tests/**/test_*.py"))
    assert set(re.findall(r'fail\(\s*"[\w ]+",\s*"([a-z-]+)"', source)) - documented == set()
    assert [cause for cause in documented if not re.search(rf'["\[]{cause}["\]]', tests)] == []


@pytest.mark.parametrize(("ids", "faults"), [({}, ["bare-count"]), ({"assignedgpus": "CUDA0"}, [])])
def test_a_slot_that_counts_its_gpus_must_name_them(ids, faults):
    slots = parse_slots([{"name": "slot1@node1", "gpus": 1, **ids}], [])
    causes = [finding.cause for finding in check_configuration(NodeConfig({}), NodeConfig({}), slots)]
    assert causes == ["not-configured", "no-feature", *faults]


@pytest.mark.node
def test_a_bug_in_a_running_monitor_is_logged_and_diagnosed_while_it_measures_on(tmp_path):
    gpus, state = Gpus(tmp_path, [T4]), tmp_path / "state"
    words = [sys.executable, "-c", WITH_A_BUG, "run", "--standalone", "--state-dir", state]
    with open(tmp_path / "log", "w") as log, running(words, env=environment(gpus), stderr=log) as process:
        monitor = Standalone(process, state)
        monitor.devices(lambda devices: [device["health"] for device in devices] == ["ok"])
        report = json.loads(command("diagnose", "--json", "--state-dir", state, gpus=gpus).stdout)
    [fault] = [finding for finding in report["findings"] if finding["cause"]]
    assert fault["cause"] == "internal-error" and fault["message"].endswith("KeyError: 'x'")
    assert re.search(r"Traceback.*in planted\n +KeyError", monitor.log(), re.S)
