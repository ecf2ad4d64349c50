"""A monitor inside a pilot, among the jobs of the batch system outside."""

import pytest

from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.common.model import Device, GpuProcess, Origin, ProcessId
from condor_gpu_monitor.node.monitor import start
from condor_gpu_monitor.node.monitor.tracking.file_slots import FileSlots
from condor_gpu_monitor.node.monitor.tracking.stale import StaleContexts
from condor_gpu_monitor.node.monitor.tracking.tracer import OUTER_RUN, Tracer
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.tools import ToolMissing
from tests.node.accounting.node import T0, Node

STARTD = ProcessId(11, 1.0)
# By pid, the name and the parent. The pilot is the job of starter 10.
TREE = {
    10: ("condor_starter", 0),
    11: ("condor_startd", 10),
    12: ("condor_starter", 11),
    13: ("ours", 12),
    14: ("orphan", 10),
    20: ("condor_starter", 0),
    21: ("theirs", 20),
    30: ("slurmstepd", 0),
    31: ("theirs", 30),
}


@pytest.fixture
def tree(monkeypatch):
    stats = {pid: proc.Stat(ProcessId(pid, 1.0), name, parent, 0) for pid, (name, parent) in TREE.items()}
    monkeypatch.setattr(proc, "stat", stats.get)
    monkeypatch.setattr(proc, "read", lambda path: b"12" if path.endswith("11/children") else None)


def test_only_another_supervisors_processes_are_the_outer_pools(tree):
    origins = Tracer(STARTD.pid, in_pilot=True).trace([13, 14, 21, 31], 2.0)
    assert [origin.run for origin in origins.values()] == ["12@1.00", None, OUTER_RUN, OUTER_RUN]


@pytest.mark.parametrize(("run", "is_stale"), [(None, False), (OUTER_RUN, False), ("9@1.00", True)])
def test_only_what_the_pilots_own_jobs_leave_is_stale(loop, tree, run, is_stale):
    tracer, state = Tracer(STARTD.pid, in_pilot=True), DeviceState(Device("b", "model", "nvidia"), "board")
    tracer.origins[5], state.processes = Origin(run, T0), (GpuProcess(5, 5000, 0.7),)
    found = StaleContexts(loop, loop.log, tracer, Node().ledger).of(state, (), False, T0 + 1)
    assert (len(found.stale), found.misplaced) == (is_stale, [])


def test_a_starter_whose_ads_never_come_is_given_up(loop, tree, tmp_path, monkeypatch):
    slots = FileSlots(loop, loop.log, STARTD, NodeConfig({"EXECUTE": str(tmp_path)}), pytest.fail)
    monkeypatch.setattr(clock, "now", lambda: 100.0)
    assert slots.query(()).unread == [12]
    monkeypatch.setattr(clock, "now", lambda: 130.0)
    assert slots.query(()).unread == []


def test_a_full_install_without_the_tools_logs_why_it_waits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STARTD_CONFIG_VAL", str(tmp_path / "condor_config_val"))
    monkeypatch.setattr(start, "_CONFIG_RETRY", 0)
    with pytest.raises(ToolMissing):
        start._await_config(ProcessId(0, 0.0))
    assert "condor_config_val was not found; a pilot needs" in (tmp_path / "GPUMonitorLog").read_text()
