"""selftest passes on sound simulators, and fails on each flawed one in just the checks that it breaks."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import live, nvidia, selftest_sim
from tests.support.cache import CHECKOUT
from tests.support.nvidia import A100, H100, T4, sliced
from tests.support.replay import assert_replays_right

pytestmark = pytest.mark.platform


def case(board=T4, driver=(), variables=(), meanwhile=None, **flaws):
    return board, dict(driver), variables, meanwhile, flaws


AVERAGE, PEAK = ({(figure, "load"), (figure, "nvidia-smi")} for figure in ("average", "peak MiB"))
SOUND = {
    "h100": case(H100),
    "slice": case(sliced(H100, 3, 2)),
    "old-driver": case({**T4, "period": 1 / 4}, {"old_driver": True, "clock": "opaque"}),
    "silent-when-idle": case({**T4, "silent": 1}, {"clock": "boot"}),
    "host-pids": case(pid_mask=1 << 20),
    "no-nvidia-smi": case(variables={"PATH": os.devnull}),
    "stuck": case({**T4, "stuck_since": 1}),
    "ring-clock-lags": case(driver={"step": -1.9}),
    "module-counter": case({**H100, "module_watts": 110}),
    "all-three": case({**H100, "module_watts": 110, "stuck_since": 1}, {"step": -1.9}),
}
FLAWED = {
    "ring-reads-low": (case(ring_scale=0.7), AVERAGE),
    "memory-reads-low": (case(memory_scale=0.9, smi_memory_scale=1 / 0.9), PEAK),
    "smi-sees-more-power": (case(smi_power_scale=2), {("energy J", "nvidia-smi")}),
    "samples-come-late": (case(driver={"late": 0.7}), {("lag s", "load")}),
    "sm-activity-reads-low": (case({**H100, "sm_scale": 0.5}), {("SM activity", "load")}),
    "slice-on-the-boards-scale": (case(sliced({**H100, "sm_scale": 3 / 7}, 3)), {("SM activity", "load")}),
    "smi-sees-less-use": (case(smi_utilization_scale=0.5), {("average", "nvidia-smi")}),
    "smi-sees-more-memory": (case(smi_memory_scale=1.1), {("peak MiB", "nvidia-smi")}),
    "no-utilization": (case(sliced(A100, 3)), {("average", "load"), ("reason", "none")}),
    "xid": (case(meanwhile=lambda gpus: gpus.raise_xid(0, 63)), {("GPU errors", "none")}),
}
STOPPING = {
    "no-compiler": (case(no_compiler=1), "cuModuleLoadData failed with CUDA_ERROR_INVALID_PTX (218)"),
    "fast-timer": (case(timer_scale=0.3), "the GPU's timer is wrong"),
    "lost": (case(meanwhile=lambda gpus: gpus.set(0, error=nvidia.GPU_IS_LOST)), "the GPU is lost"),
    "dead": (case(meanwhile=lambda gpus: gpus.set(0, error=nvidia.UNKNOWN_ERROR)), "(NVML error 999)"),
    "hung": (case(meanwhile=lambda gpus: gpus.set(0, hang=1)), "hung"),
}
CASES = {**SOUND, **{name: found for name, (found, _) in {**FLAWED, **STOPPING}.items()}}


def run_case(folder, board, driver, variables, meanwhile, flaws):
    gpus = nvidia.Gpus(folder, [board], **driver)
    arguments = "--json", "--seconds", 8, "--record", folder / "calls"
    process = selftest_sim.start(gpus, *arguments, variables=variables, **flaws)
    if meanwhile:
        next(line for line in process.stderr if line.startswith("burst"))
        meanwhile(gpus)
    output, errors = process.communicate(timeout=180)
    assert output, errors
    result = json.loads(output)
    assert process.returncode == int(not result["passed"])
    return {**result, "recording": folder / "calls"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each takes 40 s, and mostly waits."""
    with ThreadPoolExecutor(5) as threads:
        started = {n: threads.submit(run_case, tmp_path_factory.mktemp(n), *c) for n, c in CASES.items()}
        yield lambda name: started[name].result()


def checks(result, verdict):
    return {(check["figure"], check["against"]) for check in result["checks"] if check["verdict"] == verdict}


@pytest.mark.parametrize("name", SOUND)
def test_it_passes_on_a_sound_simulator_and_so_does_the_replay(results, name):
    result = results(name)
    assert result["passed"], (result["stopped"], [c for c in result["checks"] if c["verdict"] != "ok"])
    assert {("average", "load"), ("peak MiB", "load")} <= checks(result, "ok")
    assert bool(checks(result, "unchecked")) == (name == "no-nvidia-smi")
    assert len(assert_replays_right(result["recording"]).header["loads"]) == 4


@pytest.mark.parametrize("name", FLAWED)
def test_it_fails_where_the_simulator_is_wrong(results, name):
    result, broken = results(name), FLAWED[name][1]
    assert not result["passed"] and not result["stopped"]
    # A lag also moves some work out of a short run, and may leave its end unseen.
    may_follow = {*AVERAGE, ("reason", "none")} if name == "samples-come-late" else set()
    assert checks(result, "FAIL") - may_follow == broken


@pytest.mark.parametrize("name", STOPPING)
def test_it_stops_with_the_cause(results, name):
    assert not results(name)["passed"] and STOPPING[name][1] in results(name)["stopped"]


def test_each_kind_of_check_has_a_simulator_that_fails_it(results):
    assert checks(results("h100"), "ok") <= {check for _, broken in FLAWED.values() for check in broken}


@pytest.mark.parametrize(
    "name, question, answer",
    [
        ("h100", "Sample clock", "Unix time; the freshest sample was 0.0"),
        ("ring-clock-lags", "Sample clock", "Unix time; the freshest sample was 1.9"),
        ("ring-clock-lags", "The sample clock is off", "yes: the clock of its utilization samples is 1."),
        ("stuck", "Utilization was stuck", "yes"),
        ("module-counter", "The energy counter is wrong", "yes"),
        ("h100", "The sample clock is off", "not seen"),
        ("h100", "Utilization was stuck", "not seen"),
        ("h100", "The energy counter is wrong", "not seen"),
        ("silent-when-idle", "Sample clock", "time since boot"),
        ("old-driver", "Sample clock", "none of the system's"),
        ("h100", "Sample period", "167 ms"),
        ("old-driver", "Sample period", "250 ms"),
        ("h100", "Sample count for a null buffer", "72"),
        ("h100", "Samples go on while idle", "yes"),
        ("silent-when-idle", "Samples go on while idle", "no"),
        ("h100", "The driver lists our pids", "yes"),
        ("host-pids", "The driver lists our pids", "no"),
        ("h100", "GPM samples 20 ms apart", "INVALID_ARGUMENT"),
        ("host-pids", "GPM is supported", "no"),
        ("slice", "A GPM sample as this user", "SUCCESS"),
        ("slice", "GpmSampleGet on a MIG handle", "INVALID_ARGUMENT"),
        ("slice", "GetName on a MIG handle", "SUCCESS"),
        ("slice", "Full SM activity stands for", "the slice"),
        ("slice-on-the-boards-scale", "Full SM activity stands for", "the whole GPU"),
        ("no-nvidia-smi", "nvidia-smi", "it can't be run"),
    ],
)
def test_it_finds_out_how_the_driver_behaves(results, name, question, answer):
    assert results(name)["facts"][question].startswith(answer)


def test_it_times_each_call(results):
    timings = {row["call"]: row for row in results("h100")["timings"]}
    assert 2.5 <= timings["nvmlDeviceGetTotalEnergyConsumption"]["median_ms"] < 25
    assert timings["nvmlDeviceGetMemoryInfo_v2"]["median_ms"] < 1
    assert any("no answer" in row["answers"] for row in results("hung")["timings"])


@pytest.mark.parametrize(
    "has_gpu, expected, outcome",
    [(False, "", "3 skipped"), (False, "1", "3 errors"), (True, "1", "3 passed")],
)
def test_the_hardware_tests_fail_when_an_expected_gpu_is_missing(tmp_path, has_gpu, expected, outcome):
    variables = selftest_sim.environment(nvidia.Gpus(tmp_path, [H100])) if has_gpu else {}
    words = [*selftest_sim.APART, sys.executable, "-m", "pytest", "-q", "tests/hardware"]
    environment = live.environment(GPU_EXPECTED=expected, **variables)
    done = subprocess.run(words, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert outcome in done.stdout.splitlines()[-1], done.stdout
