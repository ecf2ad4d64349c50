"""A pilot's slots, from its starters' files."""

import os

import pytest

from condor_gpu_monitor.common.model import ProcessId, SlotJob
from condor_gpu_monitor.node.startd.config import NodeConfig, read_node_config
from condor_gpu_monitor.node.startd.starter_files import StarterFiles, parse_log

MACHINE = """AssignedGPUs = "CUDA1"
DetectedGPUs = "CUDA0, CUDA1, CUDA0, CUDA1"
GPUs = 1
GPUs_CUDA1 = [ Id = "CUDA1"; Capability = 9.0; DeviceUuid = "76dd70c1" ]
Name = "slot1_1@glidein@node1"
TotalGPUs = 4
"""
JOB = 'ClusterId = 7\nGlobalJobId = "ap#7.0#1"\nProcId = 0\nUser = "ana@ap"\nWantFTOnCheckpoint = true\n'
STARTER = {ProcessId(99, 5.0): ["condor_starter", "-f", "-a", "slot1_1"]}
BANNER, STARTED = "** PID = 99 RealUID = 2001", "Create_Process succeeded, pid="


def log(*lines, pid=99):
    return "".join(f"12/26/26 21:29:47.123 (pid:{pid}) (D_ALWAYS) {line}\n" for line in lines)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "dir_99").mkdir()
    (tmp_path / "dir_99/.job.ad").write_text(JOB)
    return tmp_path / "dir_99"


@pytest.fixture
def files(tmp_path):
    return StarterFiles(NodeConfig({"EXECUTE": str(tmp_path), "STARTER_LOG": str(tmp_path / "StarterLog")}))


def test_a_slot_is_remembered_after_its_job_has_deleted_the_files(files, folder):
    (folder / ".machine.ad").write_text(MACHINE)
    (folder.parent / "StarterLog.slot1_1").write_text(log(BANNER, f"{STARTED}102"))
    first = files.slots(STARTER, ["CUDA1"])
    slot = first.slots[-1]
    assert slot.job == SlotJob("ap#7.0#1", "7.0", "ana", "slot1_1", False)
    assert (slot.assigned, slot.starter_pid, slot.job_pid, slot.checkpoints) == ("CUDA1", 99, 102, True)
    assert first.copies == {"CUDA0": 2, "CUDA1": 2} and first.properties["CUDA1"]["DeviceUuid"] == "76dd70c1"
    (folder / ".machine.ad").unlink()
    (folder.parent / "StarterLog.slot1_1").unlink()
    assert files.slots(STARTER, ["CUDA1"]) == first
    assert files.slots({ProcessId(99, 60.0): []}, []).unread == [99]


@pytest.mark.parametrize("length", [0, 10, MACHINE.index("@glidein")])
def test_a_half_written_ad_does_not_pass_for_a_job_without_gpus(files, folder, length):
    (folder / ".machine.ad").write_text(MACHINE[:length])
    assert files.slots(STARTER, []).unread == [99]


@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir, lambda path: os.symlink("/dev/zero", path)])
def test_what_a_job_puts_in_an_ads_place_is_not_read(files, folder, plant):
    plant(folder / ".machine.ad")
    assert files.slots(STARTER, []).unread == [99]


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("", {"jobistocome": False}),
        (log(BANNER, f"{STARTED}50", "Suspending all jobs.", BANNER), {"jobistocome": True}),
        (log(BANNER) + log(f"{STARTED}50", pid=990), {"jobistocome": True}),
        (log(BANNER, f"{STARTED}102")[:-2], {"jobistocome": True}),
        (log(BANNER, "About to exec Pre script: x", f"{STARTED}101", f"{STARTED}102"), {"jobpid": 102}),
        (
            log(f"{STARTED}102", "Suspending all jobs.", "Continuing all jobs.", f"{STARTED}7"),
            {"jobpid": 102},
        ),
        (
            log(f"{STARTED}102", "Suspending all jobs."),
            {"jobpid": 102, "activity": "Suspended", "enteredcurrentactivity": 1000},
        ),
    ],
)
def test_the_starters_log_names_the_job_and_its_suspension(text, facts):
    assert parse_log(text, 99, 1000.5) == facts


def test_a_startd_that_hands_over_its_knobs_is_a_pilots(monkeypatch):
    monkeypatch.delenv("_CONDOR_JOB_AD", raising=False)
    assert not NodeConfig({}).is_pilot and NodeConfig({"IS_GLIDEIN": "True"}).is_pilot
    monkeypatch.setenv("PILOT_KNOB_LOG", "/glide/log")
    config = read_node_config()
    assert config.is_pilot and config.log_file == "/glide/log/GPUMonitorLog"
