"""Docker and container universe jobs, on a real Docker engine inside the pool."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.support import images
from tests.support.known import assert_figures, seconds_of
from tests.support.nvidia import A100
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

# A /dev of the pool's own, with the device files that HTCondor passes to a GPU job's container.
DEVICE_FILES = """
mkdir /tmp/dev; mount -t tmpfs -o mode=755 none /tmp/dev
cp -a /dev/null /dev/zero /dev/random /dev/urandom /dev/fd /dev/std* /tmp/dev
for name in ctl -uvm -uvm-tools -modeset 0 1; do cp -a /dev/null /tmp/dev/nvidia$name; done
mkdir -m 1777 /tmp/dev/shm; mount --move /tmp/dev /dev
"""
IMAGE = "localhost/load:1"
CGROUP = f"condor-gpu-monitor-test-{os.getpid()}"
# The simulated GPUs reach a container as a volume.
CONFIG = """
DOCKER_PERFORM_TEST = false
DOCKER_TRUST_LOCAL_IMAGES = true
DOCKER_VOLUMES = SIM
DOCKER_VOLUME_DIR_SIM = /sim
DOCKER_MOUNT_VOLUMES = SIM
DOCKER_EXTRA_ARGUMENTS = --network=none
DOCKER_SKIP_IMAGE_ARCH_CHECK = true
GPU_DISCOVERY_EXTRA = -repeat 2 -packed
"""


def start_engine(pool):
    # Docker hands GPU requests to this program of NVIDIA's.
    pool.write("/usr/bin/nvidia-container-runtime-hook", "#!/bin/sh\n", 0o755)
    pool.shell(DEVICE_FILES + "mount -t cgroup2 none /sys/fs/cgroup")
    offline = ["--iptables=false", "--ip6tables=false", "--bridge=none", "--ip-forward=false"]
    pool.spawn("dockerd", "--storage-driver=vfs", f"--cgroup-parent=/{CGROUP}", *offline)
    wait_for(lambda: pool.run("docker", "info", check=False).returncode == 0, "the Docker engine")
    pool.shell(f"tar c -C /sim/bin gpu_load | docker import - {IMAGE}")


def remove_cgroups():
    for top in Path("/sys/fs/cgroup", CGROUP), Path("/sys/fs/cgroup/unified", CGROUP):
        for folder, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_container_jobs(kind, request):
    request.addfinalizer(remove_cgroups)
    layers = images.with_docker(KINDS[kind][0])
    with Pool(kind, [A100, A100], CONFIG, layers=layers, prepare=start_engine, even=1) as pool:
        pool.wait_for_monitor()
        docker = {"universe": "docker", "docker_image": IMAGE}
        container = {"universe": "container", "container_image": f"docker://{IMAGE}"}
        # The last two are one user's on one GPU, and only their containers differ. 23.9 runs them in turn.
        wanted = [
            (0, "5:0.3:100 2:0.9:4000", container),
            (1, "12:0.6:8192", docker),
            (1, "12:0.2:2048", docker),
        ]
        jobs = [
            pool.submit(f"-d {pool.gpus.uuids[n]} {load}", executable="/gpu_load", **how, **pool.on(n))
            for n, load, how in wanted
        ]
        for job, (gpu, load, _) in zip(jobs, wanted):
            # The run is as long as Docker's client lives, which includes the container's start and removal.
            ad = pool.history(job, 90)
            idle = ad["GPUsDetailUsage"]["Seconds"] - seconds_of(load)
            assert -0.5 < idle < ad["RemoteWallClockTime"] + 1 - seconds_of(load)
            assert_figures(ad, f"{load} {max(0, idle)}:0:0", device_busy=0.8 * gpu)
