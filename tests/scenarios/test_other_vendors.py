"""AMD, Intel, OpenCL ids and DCGM, from the job to condor_history."""

import re

import pytest
from pytest import approx

from tests.support import cards, dcgm, nvidia, opencl
from tests.support.cards import ARC_XE, MI210, MI300, RADEON, Cards
from tests.support.nvidia import A100, T4, sliced
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

SECONDS = 8
KINDS = ["23.9", "25-nested"]
SYSFS = "GPU_MONITOR_SYSFS = /sim/cards/sys"


def run_jobs(pool, programs):
    """By GPU id, a job's history ad. Each id has a `gpu_load` command, a busy part and MiB."""
    wait_for(lambda: pool.snapshot()["devices"], "the monitor's first readings")
    cases = "".join(
        f"{gpu}) exec env {program} {SECONDS}:{busy}:{memory};;\n"
        for gpu, (program, busy, memory) in programs.items()
    )
    script = f"case $_CONDOR_AssignedGPUs in\n{cases}*) exit 3;;\nesac"
    cluster = pool.submit(script=script, count=len(programs)).split(".")[0]
    ads = [pool.history(f"{cluster}.{proc}") for proc in range(len(programs))]
    assert [ad["ExitCode"] for ad in ads] == [0] * len(ads)
    return {ad["AssignedGPUs"]: ad for ad in ads}


def on_card(unit):
    return f"SIMULATED_GPUS=/sim/cards/journal /sim/bin/gpu_load -d {unit}"


def detail(ad):
    (device,) = ad["GPUsDetailUsage"]["Devices"]
    return device


def mean_watts(ad):
    assert ad["GPUsDetailUsage"]["Seconds"] == approx(SECONDS, abs=0.5)
    return ad["GPUsEnergyUsage"] / ad["GPUsDetailUsage"]["Seconds"]


def assert_figures(ad, busy, memory, source, reason=None):
    assert ad["GPUsAverageUsage"] == approx(busy, abs=0.02 + 0.4 / SECONDS)
    assert ad["GPUsMemoryUsage"] == approx(memory, abs=2)
    assert ad["GPUsCoverageUsage"] > 0.9
    assert (ad.get("GPUsReasonUsage"), detail(ad)["Source"]) == (reason, source)


# By HIP id: the busy part and the MiB.
WHOLE_AMD = {"GPU0": (0.6, 8192), "GPU1": (0.35, 1500)}
PARTITIONS = {"GPU2": (0.9, 4096), "GPU3": (0.0, 512), "GPU4": (0.5, 20000), "GPU5": (0.2, 1024)}


@pytest.fixture(scope="module", params=KINDS)
def amd(request):
    """The second card has gauges only. Discovery can't simulate partitions, so a script prints its lines."""
    kinds = [MI300, {**MI300, "dead_counters": "unfilled"}, {**MI300, "partitions": 4}]
    pool = Pool(request.param, config=f"{SYSFS}\nMACHINE_RESOURCE_INVENTORY_GPUs = /sim/discovery")
    loads = {**WHOLE_AMD, **PARTITIONS}
    simulated = Cards(pool.folder / "sim/cards", kinds)
    lines = [f'DetectedGPUs="{", ".join(loads)}"', 'Common=[ DeviceName="AMD Instinct MI300X"; Rocm=6; ]']
    for number in range(len(kinds)):
        place = f'DevicePciBusId="{simulated.address(number).upper()}"'
        lines += [f'GPU{unit}=[ id="GPU{unit}"; {place}; ]' for unit in simulated.units(number)]
    (pool.folder / "sim/discovery").write_text("\n".join(["#!/bin/sh", "cat <<'END'", *lines, "END\n"]))
    (pool.folder / "sim/discovery").chmod(0o755)
    with pool, simulated:
        return run_jobs(pool, {gpu: (on_card(gpu[3:]), *load) for gpu, load in loads.items()})


@pytest.mark.parametrize("gpu", WHOLE_AMD)
def test_a_job_on_an_amd_gpu(amd, gpu):
    busy, memory = WHOLE_AMD[gpu]
    assert_figures(amd[gpu], busy, memory, "amdgpu")
    assert mean_watts(amd[gpu]) == approx(cards.watts(busy), rel=0.1)
    assert detail(amd[gpu])["Model"] == MI300["name"]


@pytest.mark.parametrize("gpu", PARTITIONS)
def test_a_job_on_an_mi300_partition(amd, gpu):
    assert_figures(amd[gpu], *PARTITIONS[gpu], "amdgpu")
    device = detail(amd[gpu])
    assert (device["Share"], device["Profile"], device["Reason"]) == (0.25, "QPX", "energy-estimated")
    assert cards.watts(0) * 0.9 < mean_watts(amd[gpu]) / 0.25 < cards.watts(0.4) * 1.05


@pytest.fixture(scope="module", params=KINDS)
def ocl(request):
    """HTCondor's own discovery, over the real ICD loader. Two of the devices don't tell their address."""
    if not opencl.loader():
        pytest.skip("needs Debian's ocl-icd-libopencl1")
    config = f"{SYSFS}\nGPU_DISCOVERY_EXTRA = -opencl\nGPU_MONITOR_DEVICE_MAP = OCL2=0000:a3:00.0"
    pool = Pool(request.param, config=config)
    devices = ["0,khr,0:b3:0.0", "0,cpu,0:0:0.0", "0,mute,0:c3:0.0", "0,mute,0:a3:0.0", "1,khr,0:93:0.0"]
    pool.environment.update(opencl.install(pool.folder / "sim/opencl", devices, "/sim/opencl"))
    programs = {
        "OCL0": (on_card(1), 0.7, 3000),
        "OCL1": (on_card(0), 0.5, 2000),
        "OCL2": (on_card(2), 0.3, 1000),
        "OCL3": (on_card(3), 0.4, 500),
    }
    simulated = Cards(pool.folder / "sim/cards", [MI210, RADEON, MI210, ARC_XE])
    with pool, simulated:
        ads = run_jobs(pool, programs)
        return {**ads, "diagnosis": pool.run("condor_gpu_monitor", "diagnose", check=False).stdout}


def test_diagnose_says_which_card_each_opencl_id_is(ocl):
    places = dict(re.findall(r"(OCL\d) is .*, at 0000:(\w+):00.0", ocl["diagnosis"]))
    assert places == {"OCL0": "b3", "OCL2": "a3", "OCL3": "93"}
    assert "no device is certainly HTCondor's OCL1" in ocl["diagnosis"]


def test_an_opencl_id_is_tied_to_its_card(ocl):
    assert_figures(ocl["OCL0"], 0.7, 3000, "amdgpu")


def test_an_opencl_id_without_an_address_has_no_figures_and_says_why(ocl):
    ad = ocl["OCL1"]
    assert (ad.get("GPUsAverageUsage"), ad.get("GPUsMemoryUsage")) == (None, None)
    assert ad["GPUsReasonUsage"] == "unknown-device"


def test_the_knob_ties_such_an_id_to_its_card(ocl):
    assert_figures(ocl["OCL2"], 0.3, 1000, "amdgpu")


def test_another_users_job_on_an_intel_gpu(ocl):
    ad = ocl["OCL3"]
    assert ad["GPUsAverageUsage"] == approx(0.4, abs=0.02 + 0.4 / SECONDS)
    assert mean_watts(ad) == approx(cards.watts(0.4), rel=0.1)
    assert ad.get("GPUsMemoryUsage") is None
    assert (detail(ad)["Source"], detail(ad)["Reason"]) == ("drm", "awake-time,no-permission")


# By the simulator's number: the busy part, the MiB and where the average comes from.
WITH_DCGM = {1: (0.5, 3000, "nvml"), 2: (0.8, 16000, "dcgm"), 3: (0.25, 2048, "dcgm")}


@pytest.fixture(scope="module", params=KINDS)
def with_dcgm(request):
    config = "GPU_MONITOR_DCGM = true\nGPU_MONITOR_DCGMI = /sim/dcgmi"
    pool = Pool(request.param, [sliced(A100, 3, 2), T4], config)
    dcgm.install(pool.gpus, "/sim", "/usr/bin/python3")
    ids = {number: pool.gpus.short_id(number) for number in WITH_DCGM}
    with pool:
        wait_for(lambda: sum("dmon" in text for _, text in dcgm.events(pool.gpus)) >= 2, "DCGM's watches")
        programs = {ids[n]: (f"/sim/bin/gpu_load -d {ids[n]}", *load[:2]) for n, load in WITH_DCGM.items()}
        ads = run_jobs(pool, programs)
    return {number: ads[gpu] for number, gpu in ids.items()}


@pytest.mark.parametrize("number", WITH_DCGM)
def test_a100_slices_and_a_whole_gpu_with_dcgm(with_dcgm, number):
    ad, (busy, memory, source) = with_dcgm[number], WITH_DCGM[number]
    # Number 2 is the slice that has a smaller one beside it.
    assert_figures(ad, busy, memory, source, "mixed-slices" if number == 2 else None)
    sm_activity = busy * nvidia.SM_PER_BUSY
    assert ad["GPUsSMAverageUsage"] == approx(sm_activity, abs=0.03)
    assert ad["GPUsTensorAverageUsage"] == approx(sm_activity * nvidia.COUNTERS["tensor_activity"], abs=0.02)
