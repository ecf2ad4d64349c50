"""Which GPUs may be tested, and who else is on them."""

import htcondor2
import pytest

from condor_gpu_monitor.admin.selftest import permission, submit
from condor_gpu_monitor.admin.selftest.foreign_processes import ForeignProcesses, why_busy
from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.model import Device, GpuProcess, Reading, Span
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import parse_slots
from condor_gpu_monitor.node.startd.tools import ToolError

A, B = "GPU-aaaaaaaa", "GPU-bbbbbbbb"
DEVICES = [Device(f"{name}-0000-0000-0000-000000000000", "T4", "nvidia") for name in (A, B)]


def allowed(found):
    return [device.id[:12] for device in DEVICES if not found.objection(device, DEVICES, {})]


def startd(assigned, offline="", job_on=None):
    ads = [{"name": "slot1@n", "slottype": "Partitionable", "assignedgpus": assigned, "offlinegpus": offline}]
    if job_on:
        ads.append(
            {"name": "slot1_1@n", "slottype": "Dynamic", "assignedgpus": job_on, "globaljobid": "s#1.0#1"}
        )
    return parse_slots(ads, ())


@pytest.mark.parametrize(
    "startds, expected",
    [
        ([], [A, B]),
        ([startd(f"{A},{B}")], []),
        ([startd(f"{A},{B}", offline=B)], [B]),
        ([startd(A, offline=B, job_on=A)], [B]),
        ([startd(A, offline=B, job_on=B)], []),
        ([startd(A, offline=B), startd(B)], []),
        ([startd("")], []),
    ],
)
def test_under_a_startd_only_a_gpu_that_is_offline_and_unheld_is_allowed(startds, expected):
    assert allowed(permission.of_startds(startds)) == expected


def test_a_job_may_test_only_its_own_gpu():
    assert allowed(permission.of_job(f'Cpus = 1\nAssignedGPUs = "{B}"\n')) == [B]
    nested = f'GPUs_CUDA0 = [ DeviceName = "T4"; DeviceUuid = "{DEVICES[1].id[4:]}"; Id = "CUDA0" ]'
    assert allowed(permission.of_job(f'AssignedGPUs = "CUDA0"\n{nested}\n')) == [B]
    assert allowed(permission.of_job('AssignedGPUs = "CUDA0"\n')) == []
    with pytest.raises(UserError, match="has no GPU"):
        permission.of_job("Cpus = 1\n")


@pytest.mark.parametrize(
    "running, words", [([""], "doesn't say"), (["b"], "doesn't say"), (["", ""], "several")]
)
def test_a_startd_that_cannot_be_asked_allows_nothing(monkeypatch, running, words):
    def refuse(name):
        raise ToolError("denied")

    monkeypatch.delenv("_CONDOR_MACHINE_AD", raising=False)
    monkeypatch.setattr(permission, "_local_names", lambda: running)
    monkeypatch.setattr(permission, "read_node_config", refuse)
    with pytest.raises(UserError, match=words):
        permission.find_permission()


def using(*spans):
    return {"spans": {"utilization": spans}}


@pytest.mark.parametrize(
    "fields, words",
    [
        ({}, None),
        ({"processes": (GpuProcess(77, 300),)}, "process 77"),
        ({"processes": None}, "doesn't list"),
        ({"gauges": {"memory_used": 400, "memory_reserved": 448}}, "400 MiB"),
        ({"gauges": {"memory_used": 448}}, None),
        ({"gauges": {"memory_used": 9000, "memory_reserved": 448}, "memory_holds_cache": True}, None),
        (using(Span(10, 12, 0.3)), "30%"),
        (using(Span(8, 9, 0.99), Span(9, 12, 0)), None),
        ({"quirks": {"fabric_down": 1}}, "NVLink fabric"),
        ({"health": "lost", "error": "the GPU is lost"}, "lost"),
    ],
)
def test_a_gpu_is_busy_by_its_processes_its_memory_or_its_use(fields, words):
    reason = why_busy(DEVICES[0], [Reading(A, 12, **{"processes": (), **fields})], since=10)
    assert words in reason if words else reason is None


@pytest.mark.parametrize(("used", "is_busy"), [(107, False), (407, True)])
def test_an_empty_slice_has_more_memory_in_use_than_an_empty_gpu(used, is_busy):
    piece = DEVICES[0]._replace(parent_id=B, share=3 / 7)
    reading = Reading(A, 12, gauges={"memory_used": used, "memory_reserved": 0}, processes=())
    assert bool(why_busy(piece, [reading], since=10)) == is_busy


def test_a_quarantine_is_no_leave_to_test_a_gpu(monkeypatch):
    monkeypatch.delenv("_CONDOR_MACHINE_AD", raising=False)
    on_disk = NodeConfig({"GPU_MONITOR_HAS_QUARANTINE": "true", "OFFLINE_MACHINE_RESOURCE_GPUS": B})
    monkeypatch.setattr(permission, "_local_names", lambda: [""])
    monkeypatch.setattr(permission, "query_slots", lambda *_: startd(f"{A},{B}", f"{A},{B}"))
    for reader in "read_node_config", "read_config":
        monkeypatch.setattr(permission, reader, lambda *_: on_disk)
    assert allowed(permission.find_permission()) == [B]


def test_an_appended_requirement_does_not_cancel_the_machine(tmp_path):
    order = submit.Order(16, None, "gpu07", ["Requirements = TARGET.HasFoo"], 90)
    wanted = htcondor2.Submit(submit._description(order, tmp_path)).expand("requirements")
    assert wanted == '(TARGET.HasFoo) && TARGET.Machine == "gpu07"'


def test_any_process_but_our_loads_is_a_stranger():
    foreign = ForeignProcesses()
    assert foreign.among([7]) == [7]
    foreign.load_began(100)
    assert foreign.among([100]) == [] and foreign.among([100, 7]) == [7]
    foreign.load_ended()
    foreign.load_began(101)
    assert foreign.among([100]) == [] and foreign.among([7]) == [7]


def test_a_load_that_the_driver_knows_by_the_hosts_pid_is_no_stranger():
    foreign = ForeignProcesses()
    foreign.load_began(100)
    assert foreign.among([5000]) == [] and foreign.among([7, 5000]) == [7]
    foreign.load_ended()
    assert foreign.among([5000]) == [] and foreign.among([7]) == [7]


def test_a_stranger_that_came_before_the_load_is_found_once_the_load_is_listed():
    foreign = ForeignProcesses()
    foreign.load_began(100)
    foreign.among([7])
    assert foreign.among([7, 100]) == [7]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["selftest", "--machine", "n1"], "need --submit"),
        (["selftest", "--submit", "--gpu", "0"], "require_gpus"),
        (["diagnose", "1.0", "--record", "calls"], "without a job id"),
        (["diagnose", "--record", "/no/such/folder/calls"], "cannot write the recording"),
        (["diagnose", "--record", "."], "cannot write the recording"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(arguments, words, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(arguments) == 1
    assert words in capsys.readouterr().err
