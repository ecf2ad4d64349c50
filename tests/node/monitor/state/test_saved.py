"""The saved state. `format_1.json` was written by release 0.1.0, and `format_2.json` by 25f1000.

Each has two runs of 100 s at 200 W, fully busy for the first 25 s, with a peak of 9000 MiB and an Xid 13.
The second one's GPU was lost for 10 s.
"""

import json
import shutil
import sqlite3
import threading
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from condor_gpu_monitor.common.model import (
    Device,
    GpuProcess,
    IdlePeriod,
    Origin,
    ProcessId,
    Reading,
    SlotJob,
    Span,
)
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.accounting.steps import steps_of
from condor_gpu_monitor.node.accounting.usage import usage_of
from condor_gpu_monitor.node.monitor.state import saved as state
from condor_gpu_monitor.node.monitor.state.state_store import StateStore
from condor_gpu_monitor.node.monitor.tracking.entries import run_entry
from condor_gpu_monitor.node.store.writer import Writer
from tests.node.store.snapshots import T0, fill, run

FORMAT_1 = (Path(__file__).parent / "format_1.json").read_bytes()


def encode(saved, lifetime="boot (7, 900.0)"):
    return state.encode(lifetime, saved.time, saved.not_before, *saved[4:])


FORMAT_2 = (Path(__file__).parent / "format_2.json").read_bytes()


@pytest.mark.parametrize(
    "content", [FORMAT_1, FORMAT_2, encode(state.decode(FORMAT_2))], ids=["1", "2", "ours"]
)
def test_a_run_goes_on_from_each_format(content):
    saved = state.decode(content)
    starter, ledger = saved.starters[0], Ledger()
    assert starter.slot.job == SlotJob("ap#1.0#5", "1.0", "user1", "slot1_1")
    assert (starter.slot.gpu_ids, starter.job_process) == (["CUDA0"], ProcessId(80, 1000))
    assert saved.origins[80] == Origin(starter.key, 1000, 2001, None, "train")
    assert (saved.job_ids[starter.key], saved.not_before) == ("1.0", 900)
    device = Device("GPU-0", "Tesla T4", "nvidia", 0, aliases=("CUDA0",))
    assert (saved.devices[0].device, saved.devices[0].busy_seconds) == (device, 25)

    starter.run.note_watched(1106)
    ledger.bind(starter.run, starter.run.holdings[0], device)
    spans = {"utilization": (Span(1098, 1110, 0.0),), "power": (Span(1100, 1110, 200.0),)}
    ledger.add(Reading("GPU-0", 1110, spans, {"memory_used": 10}, (GpuProcess(80, 10),), "nvml"), {})
    usage = usage_of(starter.run, 1110)
    assert (usage.average, usage.recent, usage.energy) == approx((25 / 110, 25 / 110, 22000))
    assert (usage.memory, usage.idle_since, usage.devices[0].xids, usage.reason) == (9000, 1025, (13,), None)
    assert usage_of(saved.starters[1].run, 1100).reason == "lost"
    # Release 0.1.0 had no timeline, and had charged the first 100 s.
    assert steps_of(starter.run, usage, 1110).averages == [None] * 50 + [0] * 5


def test_every_field_of_an_account_comes_back():
    def fields(value):
        if isinstance(value, dict):
            return {name: fields(member) for name, member in value.items() if name != "latest"}
        if isinstance(value, list):
            return list(map(fields, value))
        return fields(vars(value)) if hasattr(value, "__dict__") and not isinstance(value, str) else value

    saved = state.decode(FORMAT_1)
    run = saved.starters[0].run
    Ledger().suspend(run, 1090)
    for part in run, run.timeline, run.holdings[0], run.holdings[0].peak:
        numbers = [
            name for name, value in vars(part).items() if value is None or type(value) in (float, bool)
        ]
        vars(part).update(dict.fromkeys(set(numbers) - {"last_part", "mostly_idle"}, 7.5))
    run.holdings[0].steps.add([Span(1000, 1200, 0.5)])
    run.holdings[0].steps.see(9000, 1150)
    run.holdings[0].steps.see(10, 1151)
    run.holdings[0].mostly_idle = IdlePeriod(1, 2, 3, 4)
    run.mark("one-node")
    assert fields(state.decode(encode(saved)).starters[0].run) == fields(run)


def test_a_field_that_the_state_lacks_has_its_default_and_an_unknown_one_is_ignored():
    content = json.loads(FORMAT_2)["state"]
    del content["starters"][0]["run"]["marks"], content["starters"][0]["slot"]["interactive"]
    content["starters"][0]["slot"]["novelty"] = 1
    body = json.dumps(content).encode()
    starter = state.decode(b'{"crc32": "%08x", "state": %s}' % (zlib.crc32(body), body)).starters[0]
    assert (starter.run.marks, starter.slot.interactive) == ([], False)


@given(st.integers(0, len(FORMAT_2) - 2), st.binary(max_size=4), st.integers(1, 2000))
def test_any_damage_to_the_state_is_noticed(position, inserted, removed):
    damaged = FORMAT_2[:position] + inserted + FORMAT_2[position + removed :]
    if damaged != FORMAT_2:
        with pytest.raises(ValueError):
            state.decode(damaged)


def stored_after_a_reboot(loop, folder):
    state_store = StateStore(loop, loop.log, Settings(str(folder)), required=True)
    assert state_store.load("another boot") is None
    state_store.close()
    # Closing waits only a second for the store's thread.
    state_store._recorder._thread.join()
    with closing(sqlite3.connect(folder / "history.db")) as store:
        return [json.loads(entry) for (entry,) in store.execute("SELECT entry FROM runs ORDER BY slot")]


def test_a_run_that_has_left_the_state_outlasts_a_kill_while_the_store_is_slow(loop, tmp_path, monkeypatch):
    writing, killed, first = threading.Event(), threading.Event(), tmp_path / "first"
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "write", lambda *_: (writing.set(), killed.wait()))
        state_store = StateStore(loop, loop.log, Settings(str(first)), required=True)
        state_store.add_run(run(T0, T0 + 10))
        writing.wait()
        state_store.save(state.encode("boot", loop.now, 0.0, [], [], {}, {}))
        loop.advance()
        left = shutil.copytree(first, tmp_path / "left", ignore=shutil.ignore_patterns("history.db*"))
        killed.set()
        state_store.close()
    assert [entry["end"] for entry in stored_after_a_reboot(loop, left)] == [T0 + 10]


def test_a_run_is_recorded_once_across_a_restart_and_a_clock_set_back(loop, tmp_path):
    saved, offset = state.decode(FORMAT_1), loop.clock.wall_offset
    saved.starters[0].run.stop(1100)
    saved.starters[0].recorded_offset = offset
    fill(tmp_path, [], [run_entry(saved.starters[0], 1100, offset)])
    loop.step_wall_clock(-20)
    (tmp_path / "state.json").write_bytes(encode(saved._replace(starters=saved.starters[:1])))
    [entry] = stored_after_a_reboot(loop, tmp_path)
    assert (entry["start"], entry["end"]) == (offset + 1000, offset + 1100)


def test_the_runs_of_a_startd_that_has_gone_reach_the_store_once(loop, tmp_path):
    saved, offset = state.decode(FORMAT_1), loop.clock.wall_offset
    (tmp_path / "state.json").write_bytes(encode(saved))
    # The last monitor recorded this one's end, and was killed before it could save that.
    saved.starters[1].run.stop(1101)
    fill(tmp_path, [], [run_entry(saved.starters[1], 1101, offset + 0.01)])
    loop.step_wall_clock(86400)

    cut, whole = stored_after_a_reboot(loop, tmp_path)
    assert (cut["start"], cut["end"], whole["end"]) == approx(
        (offset + 1000, offset + 1100, offset + 1101.01), abs=0.001
    )
    figures = [cut["attributes"][f"GPUs{name}Usage"] for name in ("Average", "Memory", "Reason")]
    assert figures == [0.25, 9000, "stops-early"]


def test_the_store_has_each_run_once_whatever_the_clock_and_whoever_tells_of_it(loop, tmp_path):
    state_store = StateStore(loop, loop.log, Settings(str(tmp_path)), required=True)
    state_store.add_run(run(T0, T0 + 10), "7@5.00")
    state_store.add_run(run(T0 + 3600.4, T0 + 3620), "7@5.00")
    # The startd's history has that run, and the job's next one.
    state_store.add_run(run(T0 + 3600, T0 + 3621), replace=False)
    state_store.add_run(run(T0 + 3621, T0 + 3630), replace=False)
    state_store.close()
    state_store._recorder._thread.join()
    with closing(sqlite3.connect(tmp_path / "history.db")) as store:
        assert [end / 1000 - T0 for (end,) in store.execute("SELECT time FROM runs ORDER BY time")] == [
            3620,
            3630,
        ]
