"""The sources on files taken from real cards. They are not ours to ship: set GPU_CAPTURES to their folder."""

import os
import shutil
from pathlib import Path

import pytest

from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices import ids
from condor_gpu_monitor.node.devices.amd import metrics as amd_metrics
from condor_gpu_monitor.node.devices.amd import source as source_amdgpu
from condor_gpu_monitor.node.devices.intel import source as source_intel
from tests.support.cache import CHECKOUT

CAPTURES = Path(os.environ.get("GPU_CAPTURES", CHECKOUT.parent / "shared/captures"))

pytestmark = pytest.mark.skipif(not CAPTURES.is_dir(), reason="no captures from real hardware here")


def read(module, sysfs):
    boards = module.open_source(Settings(sysfs=str(sysfs))).boards()
    readings = [reading for board in boards for reading in board.read(True)]
    return [device for board in boards for device in board.devices], readings


def with_cards(sysfs, capture):
    shutil.copytree(CAPTURES / capture, sysfs / "class/drm")
    return sysfs


def with_topology(sysfs, capture, buses, mode=""):
    """The captures of KFD come without their cards."""
    shutil.copytree(CAPTURES / capture, sysfs / "class/kfd/kfd/topology")
    for number, bus in enumerate(buses):
        folder = sysfs / f"class/drm/card{number}/device"
        folder.mkdir(parents=True)
        (folder / "uevent").write_text(f"DRIVER=amdgpu\nPCI_SLOT_NAME=0000:{bus}:00.0\n")
        (folder / "current_compute_partition").write_text(mode)
    return sysfs


def test_rx_6900_xt(tmp_path):
    (device,), (reading,) = read(source_amdgpu, with_cards(tmp_path, "amd-sysfs-rx6900xt"))
    assert (device.pci_address, device.memory_total) == ("0000:0c:00.0", 16368)
    assert device.aliases == ("GPU-94ff73bf-0000-1000-806d-7e1ef9b172dd",)
    expected = {"utilization": 0.03, "power": 36, "temperature": 56, "sm_clock": 500, "memory_activity": 0}
    assert {metric: reading.gauges[metric] for metric in expected} == expected
    assert reading.gauges["memory_free"] == (17163091968 - 668274688) / 2**20


def test_a_radeons_energy_field_is_not_used():
    """In the Instinct's unit it holds 270 J, after 533 s of uptime on a card that idles at 36 W."""
    assert amd_metrics.parse((CAPTURES / "amd-sysfs-rx6900xt/card0/device/gpu_metrics").read_bytes()) is None


def test_eight_mi210_in_kfds_order(tmp_path):
    buses = ["63", "43", "03", "26", "e3", "c3", "83", "a3"]
    devices, _ = read(source_amdgpu, with_topology(tmp_path, "amd-kfd-8xmi210", sorted(buses)))
    assert [ids.resolve(f"GPU{n}", {}, devices, {}).pci_address[5:7] for n in range(8)] == buses


def test_two_mi308_with_four_partitions_each(tmp_path):
    devices, _ = read(
        source_amdgpu, with_topology(tmp_path, "amd-kfd-mi308-partitioned", ["0a", "80"], "CPX")
    )
    assert [device.partitioned for device in devices] == [True, False, False, False, False] * 2
    sixth = ids.resolve("GPU5", {"DevicePciBusId": "0000:80:00.0"}, devices, {})
    assert (sixth.id, sixth.share, sixth.memory_total) == ("AMD-0000:80:00.0/CPX1", 0.25, 48 * 1024)


@pytest.mark.parametrize(
    "capture, gauges",
    [
        ("intel-sysfs-a380-i915", {"energy": 25637.161804, "temperature": 55, "sm_clock": 600}),
        ("intel-sysfs-b580-xe", {"energy": 29523.753173, "temperature": 46, "sm_clock": 400}),
    ],
)
def test_intel_arc(tmp_path, capture, gauges):
    (device,), (reading,) = read(source_intel, with_cards(tmp_path, capture))
    assert device.pci_address == "0000:0b:00.0"
    assert reading.gauges == gauges
    assert reading.reasons == {"memory_used": "no-memory-figure"}
