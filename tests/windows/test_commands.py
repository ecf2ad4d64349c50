"""Our commands in a Windows Python under Wine, as a person would type them."""

import csv
import json
import signal
import subprocess
import sys
import time

import pytest

from tests.support.cache import CHECKOUT
from tests.support.nvidia import BUSY_WATTS, GPU_IS_LOST, IDLE_WATTS
from tests.support.waiting import wait_for
from tests.support.wine import COMMAND, PYTHON
from tests.windows.machine import LOADS, ROOT, causes, loaded_machine, snapshot

pytestmark = pytest.mark.platform


@pytest.fixture(scope="module")
def machine():
    with loaded_machine() as machine:
        yield machine


@pytest.fixture(scope="module")
def monitor(machine):
    process = machine.start(COMMAND, "run", "--standalone")
    first = wait_for(lambda: snapshot(machine)["time"], "the first snapshot")
    wait_for(lambda: snapshot(machine)["time"] > first + 15, "some rounds")
    return process


def await_health(machine, *expected):
    def healths():
        return tuple(device["health"] for device in snapshot(machine)["devices"])

    wait_for(lambda: healths() == expected, lambda: f"{expected}, and saw {healths()}", 120)


def test_the_types_hold_in_the_code_that_only_windows_runs(tmp_path):
    options = "--platform", "win32", "--follow-imports", "silent", "--cache-dir", tmp_path
    files = "condor_gpu_monitor/common/host/windows", "condor_gpu_monitor/cli/node/autostart.py"
    done = subprocess.run([sys.executable, "-m", "mypy", *options, *files], cwd=CHECKOUT, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize("arguments", ["configure", "report usage", "run", ""])
def test_what_needs_htcondor_is_refused(machine, arguments):
    done = machine.command(*arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "only on Linux" in done.stderr


def test_diagnose_names_a_missing_driver(machine):
    driver = machine.path(r"C:\windows\system32\nvml.dll")
    away = driver.rename(driver.with_suffix(".away"))
    try:
        done = machine.command("diagnose")
    finally:
        away.rename(driver)
    assert done.returncode == 1
    assert "nvml.dll, was not found" in done.stdout


def test_status_and_samples_show_the_known_loads(machine, monitor):
    lines = machine.command("status").stdout.splitlines()[2:]
    summary = json.loads(machine.command("samples", "--summary", "--json").stdout)
    means = {(row["uuid"], row["metric"]): row["mean"] for row in summary}
    assert len(lines) == len(LOADS)
    for (board, busy, memory), uuid, line in zip(LOADS, machine.gpus.uuids, lines):
        assert board["model"] in line and f"{memory} / {board['memory']}" in line and line.endswith("ok")
        assert means[uuid, "utilization"] == pytest.approx(busy, abs=0.02)
        assert means[uuid, "memory_used"] == memory
        assert means[uuid, "power"] == pytest.approx(IDLE_WATTS + busy * BUSY_WATTS, rel=0.03)
    rows = list(
        csv.DictReader(machine.command("samples", "--csv", "--since", "yesterday").stdout.split("\n"))
    )
    assert {row["uuid"] for row in rows} == set(machine.gpus.uuids)
    assert causes(machine) == []


def test_a_second_monitor_is_refused(machine, monitor):
    done = machine.command("run", "--standalone")
    assert done.returncode == 1
    assert "another monitor" in done.stderr


def test_pause_and_resume(machine, monitor):
    assert machine.command("pause").returncode == 0
    calls, paused = machine.gpus.calls(), snapshot(machine)
    wait_for(lambda: snapshot(machine)["time"] > paused["time"], "a paused round")
    assert (paused["paused"], machine.gpus.calls()) == (True, calls)
    assert machine.command("resume").returncode == 0
    await_health(machine, "ok", "ok")


def test_a_reader_that_holds_the_snapshot_open_only_delays_the_next(machine, monitor):
    code = f"import time; file = open(r'{ROOT}\\state\\snapshot.json'); time.sleep(8)"
    assert machine.run(PYTHON, "-c", code).returncode == 0
    closed = time.time()
    wait_for(lambda: snapshot(machine)["time"] > closed and not snapshot(machine)["problems"], "a good round")
    assert list(machine.path(rf"{ROOT}\state").glob(".*.new")) == []


def test_a_hung_or_lost_gpu_stops_no_other_and_comes_back(machine, monitor):
    machine.gpus.set(0, hang=1)
    await_health(machine, "hung", "ok")
    machine.gpus.set(0, hang=0)
    await_health(machine, "ok", "ok")
    machine.gpus.set(1, error=GPU_IS_LOST)
    await_health(machine, "ok", "lost")
    assert "gpu-lost" in causes(machine)
    machine.gpus.set(1, error=0)
    await_health(machine, "ok", "ok")


def test_ctrl_c_ends_the_monitor_with_its_history_whole(machine, monitor):
    machine.signal_python(monitor, signal.SIGINT)
    log = monitor.communicate(timeout=60)[1].decode()
    last = snapshot(machine)
    assert (monitor.returncode, last["internal_errors"]["count"]) == (0, 0), log
    summary = json.loads(machine.command("samples", "--summary", "--json").stdout)
    assert max(row["latest_time"] or 0 for row in summary) == pytest.approx(last["time"], abs=1)
