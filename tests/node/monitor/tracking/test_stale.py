"""What is on a GPU besides its jobs, from the startd's ads to `status`."""

import pytest

from condor_gpu_monitor.cli.node.status import render
from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.common.model import Device, GpuProcess, Origin, ProcessId
from condor_gpu_monitor.node.monitor.tracking.stale import StaleContexts
from condor_gpu_monitor.node.monitor.tracking.tracer import Tracer
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.startd.slots import parse_slots
from tests.node.accounting.node import T0, Node
from tests.node.store.snapshots import device, snapshot

# By pid: a job's starter, that of a job without GPUs, and one of the startd's cron jobs.
CHILDREN = {1: "condor_starter", 2: "condor_starter", 3: "health_check"}


def outsiders(loop, monkeypatch, run, offline):
    """Of GPU b, which has one process of `run`. Job 7.0 holds GPU a."""
    children = {pid: proc.Stat(ProcessId(pid, 5.0), name, 0, 0) for pid, name in CHILDREN.items()}
    monkeypatch.setattr(proc, "stat", children.get)
    node, tracer, origin = Node(), Tracer(None), Origin(run, T0, name="train")
    node.run("1@5.00")
    node.read(T0 + 1, 0.7, [(origin, 5000, 0.7)], device="b")
    tracer.origins[node.origins[origin]] = origin
    state = DeviceState(Device("b", "model", "nvidia"), "board")
    state.processes = (GpuProcess(node.origins[origin], 5000, 0.7),)
    contexts = StaleContexts(loop, loop.log, tracer, node.ledger)
    contexts.note_run("1@5.00", "7.0")
    contexts.note_run("9@1.00", "6.0")
    return contexts.of(state, {"1@5.00"}, offline, T0 + 1)


@pytest.mark.parametrize(
    ("run", "offline", "note"),
    [
        ("1@5.00", False, "Wrong GPU: job 7.0 was not given GPU-a0c0ffee, but has {} on it"),
        ("1@5.00", True, "Wrong GPU: job 7.0 was not given GPU-a0c0ffee, but has {} on it"),
        ("2@5.00", False, "Wrong GPU: a job without GPUs was not given GPU-a0c0ffee, but has {} on it"),
        ("3@5.00", False, "Stale on GPU-a0c0ffee: {}"),
        ("9@1.00", False, "Stale on GPU-a0c0ffee: {}, left by job 6.0"),
        (None, False, "Stale on GPU-a0c0ffee: {}"),
        (None, True, None),
    ],
)
def test_a_process_on_a_gpu_that_no_job_holds(loop, monkeypatch, run, offline, note):
    found = outsiders(loop, monkeypatch, run, offline)
    entry = device(stale_contexts=found.stale, wrong_gpu_processes=found.misplaced, offline=found.offline)
    _, _, row, *notes = render(snapshot(T0, [entry])).splitlines()
    assert row.split()[-1] == ("offline" if offline else "ok")
    assert notes == (["", note.format("pid 1 (train) of ?, 5000 MiB, 1 s old")] if note else [])


def test_offline_gpus_are_known_even_when_no_slot_has_any_left():
    ads = [{"name": "slot1@node1", "slottype": "Partitionable", "gpus": 0, "offlinegpus": "GPU-b,GPU-a"}]
    assert parse_slots(ads, ()).offline == ["GPU-a", "GPU-b"]
