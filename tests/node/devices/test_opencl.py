import json
import subprocess
import sys

import pytest

from tests.support import opencl
from tests.support.cache import CHECKOUT

pytestmark = [
    pytest.mark.node,
    pytest.mark.skipif(not opencl.loader(), reason="needs Debian's ocl-icd-libopencl1"),
]


def enumerated(folder, devices, **variables):
    command = [sys.executable, "-m", "condor_gpu_monitor.node.devices.opencl"]
    environment = {**opencl.install(folder, devices), **variables}
    return json.loads(subprocess.run(command, cwd=CHECKOUT, env=environment, stdout=subprocess.PIPE).stdout)


def test_each_vendors_way_to_tell_an_address_across_platforms(tmp_path):
    devices = [
        "0,khr,18:c3:00.1",
        "0,cpu,0:0:0.0",
        "0,nv,2:3b:01.2,a022333444455667899aabbccddeeff0",
        "0,mute,0:4:0.0",
        "1,amd,0:e3:00.0",
    ]
    assert enumerated(tmp_path, devices) == {
        "OCL0": {"DeviceName": "Simulated GPU 0", "DevicePciBusId": "0018:c3:00.1"},
        "OCL1": {
            "DeviceName": "Simulated GPU 2",
            "DevicePciBusId": "0002:3b:01.2",
            "DeviceUuid": "a0223334-4445-5667-899a-abbccddeeff0",
        },
        "OCL2": {"DeviceName": "Simulated GPU 3"},
        "OCL3": {"DeviceName": "Simulated GPU 4", "DevicePciBusId": "e3:00.0"},
    }


def test_an_inherited_filter_and_a_library_that_prints_change_nothing(tmp_path):
    devices = ["0,khr,0:1:0.0", "0,khr,0:2:0.0"]
    found = enumerated(tmp_path, devices, GPU_DEVICE_ORDINAL="1", SIMULATED_OPENCL_TALKS="1")
    assert [found[name]["DevicePciBusId"] for name in found] == ["0000:01:00.0", "0000:02:00.0"]


def test_no_platform_is_no_device(tmp_path):
    assert enumerated(tmp_path, []) == {}
