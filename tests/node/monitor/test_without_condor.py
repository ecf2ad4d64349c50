"""The monitor and its commands on a machine with no HTCondor."""

import fcntl
import json
import os
import re
import signal
import subprocess
import time

import psutil
import pytest
from pytest import approx

from tests.support.live import COMMAND, command, environment, standalone
from tests.support.nvidia import A100, DRIVER_NOT_LOADED, GPU_IS_LOST, H100, T4, Gpus, sliced
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node


def health(devices):
    return [device["health"] for device in devices]


def test_a_hung_and_a_lost_gpu_cost_only_their_own_figures_and_return(tmp_path):
    gpus = Gpus(tmp_path, [{**T4, "hang": 1}, A100, H100])
    for number in range(3):
        gpus.load(number, 0.5, 100)
    with standalone(gpus, tmp_path) as monitor:
        monitor.devices(lambda devices: sorted(health(devices)) == ["hung", "ok", "ok"])
        gpus.set(1, error=GPU_IS_LOST)
        devices = {device["health"]: device for device in monitor.devices()}
        assert devices["ok"]["metrics"]["utilization"] == approx(0.5, abs=0.01)
        assert devices["lost"]["metrics"] == devices["hung"]["metrics"] == {}
        [worker] = psutil.Process(monitor.process.pid).children()
        assert worker.num_threads() <= 3, "one probe of the hung GPU, however long it hangs"

        gpus.set(0, hang=0)
        gpus.set(1, error=0)
        devices = monitor.devices(after=1)
        assert [device["metrics"]["utilization"] for device in devices] == approx([0.5] * 3, abs=0.01)
        assert monitor.log().count("fallen off the bus") == 1
        monitor.process.kill()
        wait_for(
            lambda: not worker.is_running() or worker.status() == "zombie", "the worker to end with the core"
        )


def test_a_step_of_the_drivers_clock_and_a_frozen_worker(tmp_path):
    gpus = Gpus(tmp_path, [T4], clock="opaque")
    gpus.load(0, 0.9, 100)
    with standalone(gpus, tmp_path) as monitor:
        monitor.devices()
        gpus.set_driver(step=-3600)
        gpus.load(0, 0.2, 100)
        assert monitor.devices(after=1)[0]["metrics"]["utilization"] == approx(0.2, abs=0.02)
        psutil.Process(monitor.process.pid).children()[0].suspend()
        wait_for(lambda: "stopped answering" in monitor.log(), "the cause")
        assert health(monitor.devices(lambda devices: devices[0]["metrics"])) == ["ok"]


def test_status_pause_and_a_second_monitor(tmp_path):
    gpus = Gpus(tmp_path, [T4, sliced(H100, 3)])
    gpus.load(2, 0.75, 2000)
    state = ["--state-dir", tmp_path / "state"]
    assert "has not run here" in command("status", *state).stderr
    with standalone(gpus, tmp_path) as monitor:
        monitor.devices()
        rows = command("status", *state).stdout.splitlines()
        assert re.fullmatch(r"  MIG-\w{8} +3g.30gb +- +- +75% +3[78]% +2013 / 29952 +- +- +ok", rows[-1])
        assert len(json.loads(command("status", "-json", *state).stdout)["devices"]) == 3
        second = command("run", "--standalone", *state, gpus=gpus)
        assert second.returncode == 1 and "another monitor" in second.stderr

        assert command("pause", *state).returncode == 0
        assert psutil.Process(monitor.process.pid).children() == []
        assert command("resume", *state).returncode == 0
        monitor.process.send_signal(signal.SIGSTOP)
        assert "has not answered" in command("pause", *state).stderr
        monitor.process.send_signal(signal.SIGCONT)
        assert command("resume", *state).returncode == 0
        monitor.process.send_signal(signal.SIGHUP)
        assert health(monitor.devices(after=1)) == ["ok"] * 3
    snapshot = tmp_path / "state/snapshot.json"
    snapshot.write_text(json.dumps({**json.loads(snapshot.read_text()), "time": time.time() - 60}))
    old = command("status", *state)
    assert (old.returncode, old.stdout) == (1, "") and "silent since" in old.stderr


def test_status_names_the_damage_to_a_snapshot(tmp_path):
    with standalone(Gpus(tmp_path, [T4]), tmp_path) as monitor:
        monitor.devices()
    snapshot = tmp_path / "state/snapshot.json"
    whole = snapshot.read_text()
    for pattern, damage, words in [
        (r'"time": [\d.]+', '"time": "x"', "time is no float"),
        (r'"time": [\d.]+', '"time": NaN', "time is no float"),
        (r'"xids": \[\]', '"xids": [null]', "one of xids is no int"),
        ('"model"', '"kind"', "one of devices lacks model"),
    ]:
        snapshot.write_text(re.sub(pattern, damage, whole))
        done = command("status", "--state-dir", snapshot.parent)
        assert done.returncode == 1 and f"is damaged: {words};" in done.stderr


def test_in_a_terminal_it_prints_ads_and_errors_and_ends_when_its_reader_does(tmp_path):
    gpus = Gpus(tmp_path, [{**T4, "error": GPU_IS_LOST}, A100])
    gpus.load(1, 0.5, 1234)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(COMMAND, env=environment(gpus), text=True, **pipes) as process:
        ads = [[process.stdout.readline() for _ in range(4)] for _ in range(2)]
        process.stdout.close()
        errors = process.stderr.read()
    constraint, busy, peak, end = ads[1]
    assert f'StringListMember("{gpus.short_id(1)}", AssignedGPUs)' in constraint
    assert float(busy.removeprefix("UptimeGPUsSeconds = ")) == approx(5, abs=0.6)
    assert (peak, end) == ("UptimeGPUsMemoryPeakUsage = 1234\n", "- GPUsSlot1\n")
    assert "lost" in errors and "stdout: closed" in errors and "Traceback" not in errors


def test_a_blocked_stdout_is_logged_and_polling_goes_on(tmp_path):
    gpus, (reader, writer) = Gpus(tmp_path, [T4]), os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, 1032)))  # F_GETPIPE_SZ
    with subprocess.Popen(
        COMMAND, env=environment(gpus), text=True, stdout=writer, stderr=subprocess.PIPE
    ) as process:
        assert "stdout: blocked" in process.stderr.readline()
        calls = gpus.calls()
        wait_for(lambda: gpus.calls() > calls, "the next poll")
        os.read(reader, 1 << 20)
        assert "working again" in process.stderr.readline()
        process.terminate()


def empty_library(folder):
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda folder: {"LD_LIBRARY_PATH": str(folder)}, "libnvidia-ml.so.1, was not found"),
        (empty_library, "lacks a function"),
        (lambda folder: Gpus(folder, []).environment(), "finds no GPU"),
        (lambda folder: Gpus(folder, [T4], error=DRIVER_NOT_LOADED).environment(), "not loaded"),
    ],
)
def test_diagnose_names_a_missing_driver(tmp_path, plant, words):
    if os.path.exists("/proc/driver/nvidia") and "not found" in words:
        pytest.skip("this machine has the real library")
    done = command("diagnose", **plant(tmp_path), _CONDOR_GPU_MONITOR_SYSFS=str(tmp_path))
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(rf"^FAIL .*{words}.*\[no-driver\]\n +fix: ", done.stdout, re.M)


def test_diagnose_is_content_without_htcondor_or_optional_functions(tmp_path):
    done = command("diagnose", gpus=Gpus(tmp_path, [T4], old_driver=True))
    assert done.returncode == 0 and "FAIL" not in done.stdout
    assert "HTCondor is not installed" in done.stdout and "Tesla T4" in done.stdout


def test_a_gpu_that_leaves_the_list_takes_no_other_with_it(tmp_path):
    gpus = Gpus(tmp_path, [T4, A100, H100])
    with standalone(gpus, tmp_path) as monitor:
        monitor.devices()
        gpus.set(1, present=0)
        devices = monitor.devices(lambda devices: health(devices) == ["ok", "lost", "ok"])
    assert [device["id"] for device in devices] == gpus.uuids
