"""Each file in recordings/ is a regression test: see docs/selftest.md."""

import getpass
import json
import socket
import sys
from pathlib import Path

import pytest
from pytest import approx

from condor_gpu_monitor.admin.selftest import facts
from condor_gpu_monitor.admin.selftest.recording import Recording
from tests.node.devices.readings import mean, peak, spans_of
from tests.support import nvidia
from tests.support.live import command
from tests.support.replay import SAMPLES, Replay, assert_replays_right
from tests.support.selftest_sim import CONTEXT_MIB

RECORDINGS = Path(__file__).with_name("recordings")
SIMULATED = RECORDINGS / "simulated-t4-470.jsonl"


@pytest.mark.parametrize("file", sorted(RECORDINGS.glob("*.jsonl")), ids=lambda file: file.stem)
def test_a_recording_gives_the_figures_of_its_loads(file):
    assert_replays_right(file)


def edited(folder, edit):
    header, *calls = map(json.loads, SIMULATED.read_text().splitlines())
    for call in calls:
        edit(call, header["loads"])
    (folder / "calls").write_text("".join(json.dumps(line) + "\n" for line in (header, *calls)))
    return folder / "calls"


def test_a_recording_with_wrong_answers_fails(tmp_path):
    def halve(call, loads):
        if call["name"] == SAMPLES and call["arguments"][5]:
            for row in call["arguments"][5]["out"]:
                row["sampleValue"] //= 2

    with pytest.raises(AssertionError, match="average"):
        assert_replays_right(edited(tmp_path, halve))


@pytest.mark.parametrize("code, health", [(None, "hung"), (nvidia.GPU_IS_LOST, "lost")])
def test_a_fault_is_replayed_at_its_time(tmp_path, code, health):
    def break_down(call, loads):
        if call["time"] > loads[2]["start"]:
            call.update(code=code, seconds=call["seconds"] if code else 20)

    replay = Replay(edited(tmp_path, break_down))
    device, (_, steady, burst, _) = replay.header["device"], replay.header["loads"]
    assert replay.usage(device, steady["start"], steady["seconds"]).memory == CONTEXT_MIB + steady["mib"]
    assert replay.usage(device, burst["start"], burst["seconds"]).reason == health


@pytest.mark.parametrize("alive_until, hung", [(27.0, [("Second", 20000, ["no answer"])]), (7.2, [])])
def test_a_hung_call_is_told_from_one_that_was_cut_off(tmp_path, alive_until, hung):
    first = {"client": 4242, "number": 0, "name": "First", "time": 5.0, "arguments": [0]}
    second = {**first, "number": 1, "name": "Second", "time": 7.0}
    lines = [first, {**first, "seconds": 1.5, "code": 0}, second, {"client": 4242, "time": alive_until}]
    (tmp_path / "trace").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"client": 42')
    calls = Recording(tmp_path / "trace").calls()
    assert [call.name for call in calls] == ["First", "Second"]
    rows = [(row.call, row.median_ms, row.answers) for row in facts.timings(calls)]
    assert rows == [*hung, ("First", 1500, ["SUCCESS"])]


@pytest.mark.node
def test_diagnose_records_a_node_without_names_and_the_replay_reads_it_alike(tmp_path):
    gpus = nvidia.Gpus(tmp_path, [nvidia.H100, nvidia.sliced(nvidia.H100, 3), nvidia.T4])
    gpus.set(2, error=nvidia.GPU_IS_LOST)
    gpus.load(0, 0.7, 2048, since=nvidia.boot_time() - 20)
    gpus.load(3, 0.3, 512)
    file = tmp_path / "calls.jsonl"
    assert "gpu-lost" in command("diagnose", "--record", file, gpus=gpus).stdout

    for name in getpass.getuser(), socket.gethostname(), str(tmp_path), sys.executable:
        assert f'"{name}' not in file.read_text()
    readings = assert_replays_right(file).readings
    for number, busy, mib in (0, 0.7, 2048), (3, 0.3, 512 + 13):
        found = readings[gpus.uuids[number]]
        assert (mean(spans_of(found)), peak(found)) == approx((busy, mib), abs=0.02)
    assert {reading.health for reading in readings["nvidia:2"]} == {"lost"}
